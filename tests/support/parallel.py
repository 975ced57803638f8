"""Who may run beside whom, when pytest-xdist has several workers.

A file's tests go to one worker, in their order, so its fixtures are made once. Tests marked `alone`
come last, and wait until no other runs. Where there is a GPU that holds for every test, since a
worker takes all the VRAM that it finds.
"""

import fcntl
import os
import shutil
from pathlib import Path

import pytest

from tests.support.locks import locked

# Files that must share a worker, or that take so long that they should start first.
GROUPS = {"guest": ("tests/vfio/",), "chaos": ("tests/restart/test_chaos.py",)}
HAS_GPU = shutil.which("nvidia-smi") is not None


def _is_worker(config):
    return hasattr(config, "workerinput")


def _group(item):
    if HAS_GPU or item.get_closest_marker("alone"):
        return "alone"
    path = item.nodeid.partition("::")[0]
    return next((name for name, starts in GROUPS.items() if path.startswith(starts)), path)


def pytest_configure(config):
    """The workers inherit this. NumPy's and llama.cpp's threads would spin on busy cores."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not _is_worker(config):
        return (yield)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    result = yield  # in which pytest sorts them by their fixtures
    items.sort(key=lambda item: (_group(item) == "alone", _group(item) not in GROUPS))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not _is_worker(item.config):
        return (yield)
    run_folder = Path(item.config.option.basetemp).parent
    with locked(run_folder, fcntl.LOCK_EX if _group(item) == "alone" else fcntl.LOCK_SH):
        return (yield)
