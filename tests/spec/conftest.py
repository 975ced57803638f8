import pytest

from tests.spec.models import write_target, write_useless_draft


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("spec") / "target.gguf")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("spec") / "draft.gguf", n_layers=3)


@pytest.fixture(scope="session")
def useless_draft(tmp_path_factory):
    return write_useless_draft(tmp_path_factory.mktemp("spec") / "useless.gguf")
