"""A peer that wrongs either daemon is dropped, while a frontend's passes go on through both."""

import contextlib

import pytest

from tests.support.driver import Worker, assert_same_bits, chain
from tests.support.programs import TIMEOUT_S, wait_until

DAEMONS = ["ioserver", "gpuworker"]
DEEDS = {
    "noise": "broke its channel",
    "tail": "broke its channel",
    "size": "broke its channel",
    "head": "stopped reading",
    "deaf": "stopped reading",
}
TOKENS = range(300, 400)


@pytest.fixture
def logs(ntx, tiny_model, tmp_path):
    """Starts the daemons, with every weight in storage."""
    words = {"ioserver": [tiny_model], "gpuworker": ["--backend", "cpu", "--ram", 0]}
    with contextlib.ExitStack() as stack:
        for name in DAEMONS:
            log = stack.enter_context((tmp_path / name).open("w"))
            daemon = ntx.start("-v", *words[name], program=f"ntx-{name}", stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
            assert wait_until((ntx.run_dir / f"{name}.sock").exists, TIMEOUT_S)
        yield tmp_path


def wrong(ntx, daemon, deed):
    ntx.ok(daemon, ntx.run_dir / f"{daemon}.sock", deed, program="tests/fuzz/rogue")


@pytest.mark.parametrize("daemon", DAEMONS)
def test_a_rogue_is_dropped_while_others_go_on(ntx, logs, daemon):
    with Worker(ntx) as worker:
        expected = worker.sequence().feed(TOKENS, 1)
        for deed, cause in DEEDS.items():
            n_before = (logs / daemon).read_text().count(cause)
            sequence, _ = worker.open()
            finish = worker.begin(sequence, chain(TOKENS), rows=[len(TOKENS) - 1])
            wrong(ntx, daemon, deed)
            assert (logs / daemon).read_text().count(cause) == n_before + 1, deed
            assert_same_bits(finish(), expected)
            assert_same_bits(worker.sequence().feed(TOKENS, 1), expected)


@pytest.mark.parametrize("daemon", DAEMONS)
def test_a_full_ring_does_not_keep_another_peer_waiting(ntx, logs, daemon):
    wrong(ntx, daemon, "hog")
    before_the_hog, is_dropped, _ = (logs / daemon).read_text().partition("broke its channel")
    assert is_dropped
    assert "unwanted descriptor" in before_the_hog
