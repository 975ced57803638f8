"""One guest serves all the tests of this folder."""

import os
import platform
import shutil

import pytest

from tests.vfio import kernel
from tests.vfio.guest import Guest
from tests.vfio.machine import DRIVES, PATTERN


@pytest.fixture(scope="session")
def guest(tmp_path_factory, download_cache):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    if platform.machine() != "x86_64":
        pytest.skip("the guest runs this machine's programs, and is an x86-64")
    for program in "qemu-system-x86_64", "busybox":
        if not shutil.which(program):
            stop(f"no {program}; scripts/test installs it")
    try:
        linux = kernel.prepare(download_cache)
    except kernel.UnavailableError as error:
        stop(str(error))
    with Guest(linux, tmp_path_factory.mktemp("guest"), DRIVES) as running:
        (running.share / "pattern").write_bytes(PATTERN)
        running.await_boot()
        running.ok("/usr/bin/cp /share/pattern /tmp")  # 9p would map it a page at a time
        yield running
