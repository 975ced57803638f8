import pytest

pytest.register_assert_rewrite("tests.template.reference")


@pytest.fixture
def save(tmp_path):
    """Writes a template and returns its path."""

    def write(source):
        path = tmp_path / "template.jinja"
        path.write_bytes(source.encode() if isinstance(source, str) else source)
        return path

    return write
