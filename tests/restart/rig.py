"""Daemons that a test starts by itself, and what a process holds."""

import contextlib
import os
import socket
import subprocess
import uuid
from pathlib import Path

from tests.support.programs import TIMEOUT_S

CPU = ("--backend", "cpu", "--threads", 1)
FROM_STORAGE = (*CPU, "--ram", 0)


@contextlib.contextmanager
def service_manager():
    """Yields the environment for a service, and a function that waits until it is ready."""
    name = f"ntx-test-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.settimeout(TIMEOUT_S)

        def await_ready():
            assert manager.recv(64) == b"READY=1\n"

        yield {"NOTIFY_SOCKET": f"@{name}"}, await_ready


def start_service(ntx, program, *args):
    """A Popen that has reported itself ready."""
    with service_manager() as (env, await_ready):
        process = ntx.start(*args, program=program, env=env, stdin=subprocess.DEVNULL)
        await_ready()
    return process


def holdings(pid):
    """How many descriptors and shared mappings it has."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return len(os.listdir(f"/proc/{pid}/fd")), sum(line.split()[1][-1] == "s" for line in lines)


def holds_no_more(pid, before):
    return all(now <= then for now, then in zip(holdings(pid), before, strict=True))


def pids(ntx):
    return {name: pid for pid, name in ntx.processes().items()}
