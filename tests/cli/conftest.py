import pytest

from tests.cli.models import write_hollow, write_scripted


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """Says " tick tock" until its context of a million tokens is full."""
    path = tmp_path_factory.mktemp("endless") / "endless.gguf"
    write_scripted(path, [" tick", " tock"], metadata={"llama.context_length": 1 << 20})
    return path


@pytest.fixture(scope="session")
def hollow_model(tmp_path_factory):
    return write_hollow(tmp_path_factory.mktemp("hollow") / "hollow.gguf", n_layers=128)
