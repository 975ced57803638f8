"""Acting as other users, which takes root."""

import contextlib
import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

NOBODY = pwd.getpwnam("nobody")
NO_CAPABILITIES = "0" * 16

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


@contextlib.contextmanager
def public_folder():
    """Unlike pytest's own folders, anyone can enter it."""
    folder = Path(tempfile.mkdtemp(prefix="ntx-public-"))
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def process_status(pid):
    """/proc/PID/status as {name: words}."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}


def assert_unprivileged(pid, user=NOBODY):
    status = process_status(pid)
    assert status["Uid"] == [str(user.pw_uid)] * 4
    assert status["Gid"] == [str(user.pw_gid)] * 4
    assert set(map(int, status["Groups"])) == set(os.getgrouplist(user.pw_name, user.pw_gid))
    for kind in ("CapInh", "CapPrm", "CapEff", "CapAmb"):
        assert status[kind] == [NO_CAPABILITIES]
    assert status["NoNewPrivs"] == ["1"]
