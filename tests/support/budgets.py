"""Finds budgets that put a model where a test wants it."""

import errno
import re

from tests.support.driver import WorkerError
from tests.support.programs import assert_refused

MIB = 1 << 20


def least_vram(ntx, model, *options):
    """The least --vram that works, in bytes, as its refusal names it."""
    result = ntx.run("plan", "-m", model, *options, "--vram", "1M")
    line = assert_refused(result, "the least that works")
    return int(re.search(r"--vram (\d+)M", line).group(1)) * MIB


def squeeze(worker, budget):
    """Bisects for the smallest such budget that the worker takes, and leaves it in force."""
    low, high = 1, 1 << 32
    while high - low > 1:
        size = (low + high) // 2
        try:
            worker.replan(**{budget: size})
            high = size
        except WorkerError as refusal:
            assert refusal.code == errno.ENOMEM
            assert "the least that works" in str(refusal)
            low = size
    return high
