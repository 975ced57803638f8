"""Limits that the shell sets, and a run directory that a logout removes."""

import shutil

import pytest

from tests.support.build import IS_SANITIZED
from tests.support.programs import assert_refused, wait_until

RUN = ("run", "--backend", "cpu", "-p", "a", "-n", 1, "-q", "-m")


@pytest.mark.parametrize("count", [12, 16, 20, 24])
def test_too_few_open_files_are_named(ntx, tiny_model, count):
    result = ntx.run(*RUN, tiny_model, prefix=("prlimit", f"--nofile={count}"))
    assert_refused(result, f"`ulimit -n` allows {count}", status=1)


@pytest.mark.parametrize("limit", ["16:1024", "64"])
def test_a_low_soft_limit_is_raised(ntx, tiny_model, limit):
    ntx.ok(*RUN, tiny_model, prefix=("prlimit", f"--nofile={limit}"))


@pytest.mark.skipif(IS_SANITIZED, reason="ASan cannot start under a limit on addresses")
def test_a_limit_on_addresses_is_named(ntx, hollow_model):
    result = ntx.run(*RUN, hollow_model, "--vram", "4G", prefix=("prlimit", f"--as={1 << 30}"))
    assert_refused(result, "`ulimit -v` allows 1.0 GiB", status=1)


def test_so_is_one_on_files_which_bounds_shared_memory_too(ntx, tiny_model):
    result = ntx.run(*RUN, tiny_model, prefix=("prlimit", f"--fsize={100 << 10}"))
    assert_refused(result, "`ulimit -f` allows 100 KiB", status=1)


def test_daemons_that_nobody_can_reach_end_after_their_last_user(ntx, endless_model):
    ntx.ok("up", "--detach", "-m", endless_model, "--backend", "cpu", "--threads", 1)
    with ntx.start("run", "-p", "a", "-n", -1) as user:
        assert user.stdout.read(5)
        daemons = set(ntx.processes())
        shutil.rmtree(ntx.run_dir)
        has_ended_early = wait_until(lambda: set(ntx.processes()) != daemons, timeout_s=2.5)
        user.terminate()
        user.communicate()
    assert not has_ended_early
    assert wait_until(lambda: not ntx.processes())
