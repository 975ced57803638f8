import pytest

from tests.cli.models import write_scripted
from tests.serve.agent import write_agent
from tests.serve.server import CPU, TEMPLATE, Server, lasting_server
from tests.support.tiny import TinyModel

WITH_TEMPLATE = {"tokenizer.chat_template": TEMPLATE}


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Random weights, a chat template and very quick passes."""
    model = TinyModel(hidden=64, ffn=128, n_heads=1, n_kv_heads=1, metadata=WITH_TEMPLATE)
    return model.write(tmp_path_factory.mktemp("small") / "small.gguf")


@pytest.fixture(scope="session")
def ticking_model(tmp_path_factory):
    """Says " tick tock" until its context of a million tokens is full."""
    path = tmp_path_factory.mktemp("ticking") / "ticking.gguf"
    metadata = WITH_TEMPLATE | {"llama.context_length": 1 << 20}
    write_scripted(path, [" tick", " tock"], metadata=metadata)
    return path


@pytest.fixture(scope="module")
def small(tmp_path_factory, small_model):
    with lasting_server(tmp_path_factory, "-m", small_model, "--kv-size", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A server whose model calls a tool, and answers once it has the result."""
    model = write_agent(tmp_path_factory.mktemp("agent") / "agent.gguf")
    with lasting_server(tmp_path_factory, "-m", model, "-t", 0) as server:
        yield server


@pytest.fixture
def ticking(ntx, ticking_model):
    """Starts a server on that model. Filling its context would take minutes."""

    def start(*args, **options):
        sizes = ("-c", 200000, "--kv-size", 200000)
        return Server(ntx, "-m", ticking_model, *sizes, "-t", 0, *CPU, *args, **options)

    return start


@pytest.fixture
def scripted(ntx, tmp_path):
    """Starts a server whose model says this script."""

    def start(script, *args, metadata=None):
        path = tmp_path / "scripted.gguf"
        write_scripted(path, script, metadata=WITH_TEMPLATE | (metadata or {}))
        return Server(ntx, "-m", path, "-t", 0, *CPU, *args)

    return start
