"""Finds budgets that put a model where a test wants it."""

import re

from tests.support.programs import assert_refused

MIB = 1 << 20


def least_vram(ntx, model, *options):
    """The least --vram that works, in bytes, as its refusal names it."""
    result = ntx.run("plan", "-m", model, *options, "--vram", "1M")
    line = assert_refused(result, "the least that works")
    return int(re.search(r"--vram (\d+)M", line).group(1)) * MIB
