"""A large model behind a root ioserver and an unprivileged worker outlives its frontend.

The variables are those of test_large_models.py. It prints how long each stage takes.
"""

import contextlib
import json
import os
import signal
import time

from tests.gpu.models import model_in
from tests.restart.rig import pids
from tests.support.programs import TIMEOUT_S, wait_until
from tests.support.users import NOBODY, assert_unprivileged, needs_root

BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
VRAM = f"{os.environ.get('NTX_TEST_LARGE_VRAM_GIB', 24)}G"
USER = ("--user", NOBODY.pw_name)
ANSWER = ("-p", "The quick brown fox. " * 20, "-t", 0, "--ignore-eos", "--no-spec", *USER)
KV_PAGE = 64


@contextlib.contextmanager
def timed(times, name):
    start = time.monotonic()
    yield
    times[name] = round(time.monotonic() - start, 3)


@needs_root
def test_a_frontend_is_killed_and_restarted(ntx, capsys):
    model, times = model_in("NTX_TEST_LARGE_70B"), {}
    with contextlib.ExitStack() as daemons:
        with timed(times, "up_s"):
            placement = "--backend", BACKEND, "--vram", VRAM, "--cpu-share", 0, "-c", 4096
            daemons.enter_context(ntx.up(model, *placement, *USER))
        before = ntx.json("status")
        assert before["plan"]["weight_bytes"]["ram"] > 0
        assert before["ioserver"]["uid"] == 0
        assert_unprivileged(before["gpuworker"]["pid"])

        with ntx.start(*ANSWER, "-n", -1) as doomed:
            with timed(times, "first_token_uncached_s"):
                first_text = doomed.stdout.read1()
            assert first_text, doomed.stderr.read()
            assert_unprivileged(pids(ntx)["ntx-frontend"])
            os.kill(pids(ntx)["ntx-frontend"], signal.SIGKILL)
        with timed(times, "next_frontend_ready_s"):  # it starts, tokenizes a word and exits
            ntx.ok("tokenize", *USER, input="ready")
        assert wait_until(lambda: ntx.json("status")["gpuworker"]["sequences"] == 0)
        read_before = ntx.json("status")["ioserver"]["read_bytes"]
        with timed(times, "first_token_cached_s"):
            answer = ntx.json(*ANSWER, "-n", 1)
        after = ntx.json("status")

        with ntx.start(*ANSWER, "-n", -1) as orphan:
            assert orphan.stdout.read1()
            os.kill(after["gpuworker"]["pid"], signal.SIGKILL)
            with timed(times, "workers_death_told_s"):
                assert b"ntx-gpuworker" in orphan.communicate(timeout=TIMEOUT_S)[1]

    n_prompt, n_cached = len(answer["prompt_ids"]), answer["stats"]["cached_tokens"]
    read_bytes = after["ioserver"]["read_bytes"] - read_before
    counts = {"prompt_tokens": n_prompt, "cached_tokens": n_cached, "read_bytes": read_bytes}
    with capsys.disabled():
        print("\nrestart:", json.dumps(times | counts))
    assert after["gpuworker"]["pid"] == before["gpuworker"]["pid"]
    assert n_cached >= n_prompt - KV_PAGE > 0
    assert read_bytes == 0
    if BACKEND == "cpu":  # on a GPU the size of a batch moves the logits by rounding
        assert first_text.decode().startswith(answer["text"].rstrip("\ufffd"))
    assert times["next_frontend_ready_s"] < 0.3
    assert times["workers_death_told_s"] < 2
