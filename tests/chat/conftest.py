import pytest

from tests.chat.models import ENDLESS, GREETING, THINKING, write_talker


@pytest.fixture(scope="session")
def greeter(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("chat") / "greeter.gguf", GREETING)


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("chat") / "thinker.gguf", THINKING)


@pytest.fixture(scope="session")
def rambler(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("chat") / "rambler.gguf", ENDLESS)
