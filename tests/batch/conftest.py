import pytest

from tests.support.tiny import TinyModel

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny model with a chat template."""
    path = tmp_path_factory.mktemp("batch") / "model.gguf"
    return TinyModel(metadata={"tokenizer.chat_template": TEMPLATE}).write(path)
