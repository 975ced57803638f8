import pytest

from tests.hub.mock_hub import MockHub


@pytest.fixture
def hub(ntx):
    """The server that `ntx` pulls from."""
    with MockHub() as server:
        ntx.env |= {"HF_ENDPOINT": server.url, "no_proxy": "127.0.0.1"}
        yield server


@pytest.fixture(scope="session")
def model(tiny_model):
    """The bytes of a GGUF file."""
    return tiny_model.read_bytes()
