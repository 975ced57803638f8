"""Locks between the processes that run tests."""

import contextlib
import fcntl
import os


@contextlib.contextmanager
def locked(folder, mode=fcntl.LOCK_EX):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
