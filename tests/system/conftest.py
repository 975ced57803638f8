import pytest

from tests.system.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
