"""Runs programs under a limit on their memory, page cache included."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_limit(size_bytes):
    """Yields the words that run a command in a child of this process's memory cgroup."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        limit = {"memory": "memory.limit_in_bytes", "": "memory.max"}.get(controllers)
        folder = Path(f"/sys/fs/cgroup/{controllers}{own}") / f"ntx-test-{uuid.uuid4().hex}"
        if not limit or not os.access(folder.parent / "cgroup.procs", os.W_OK):
            continue
        folder.mkdir()
        try:
            if (folder / limit).exists():
                (folder / limit).write_text(str(size_bytes))
                yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"
                return
        finally:
            folder.rmdir()
    pytest.skip("cannot make a memory cgroup")
