"""Who shares a pass with whom, through a real worker."""

import errno

import numpy as np
import pytest

from tests.support.driver import assert_same_bits, serving
from tests.support.programs import stopped
from tests.support.tiny import TinyModel
from tests.worker.test_lifecycle import begin_prompt, refusal, storage_stalled

TOKENS = np.random.default_rng(4).integers(TinyModel.n_vocab, size=9000).tolist()


@pytest.mark.alone
def test_on_resident_weights_a_prompt_comes_in_chunks_while_another_decodes(ntx, tiny_model):
    with serving(ntx, tiny_model, "--backend", "cpu") as worker:
        alone, beside, decoder = (worker.sequence() for _ in range(3))
        expected = alone.feed(TOKENS[:1024], n_rows=1)
        assert worker.stats()["passes"] == 2
        alone.close()
        with stopped(worker.stats()["worker_pid"]):  # so that the two come together
            decoder.begin([5])
            beside.begin(TOKENS[:1024], n_rows=1)
        decoder.finish()
        assert_same_bits(beside.finish(), expected)
        assert worker.stats()["passes"] > 2 + 1 + 2  # 16 chunks, unless the decoder seems gone


def test_the_background_rides_along_before_a_long_foreground_ends(ntx, tmp_path):
    """The long prompt takes 18 passes, of which the 16th takes the short one too."""
    model = TinyModel(
        n_layers=4, hidden=32, ffn=32, n_heads=1, n_kv_heads=1, head_size=8, type="F16"
    )
    options = "--backend", "cpu", "--ram", 0, "-c", 10000, "--pass-tokens", 512
    with serving(ntx, model.write(tmp_path / "model.gguf"), *options) as worker:
        long, short = worker.open()[0], worker.open(background=True)[0]
        with storage_stalled(worker):
            steps = [begin_prompt(worker, TOKENS, sequence=long)]
            steps.append(begin_prompt(worker, TOKENS[:20], sequence=short))
            worker.stats()
        for finish in steps:
            finish()
        assert worker.stats()["passes"] == 18


FULL = "--backend", "cpu", "-c", 512, "--kv-size", 512


def test_small_requests_do_not_keep_a_large_one_out_of_a_full_cache(ntx, tiny_model):
    with serving(ntx, tiny_model, *FULL) as worker:
        running, large, newcomer = (worker.sequence() for _ in range(3))
        running.feed(TOKENS[:200], n_rows=0)
        large.begin(TOKENS[:400], n_rows=0)
        newcomer.begin([1])
        running.feed(TOKENS[:100], n_rows=0)
        assert worker.stats()["nodes"] == 300
        running.close()
        large.finish()
        newcomer.finish()


def test_the_older_takes_the_room_of_the_youngest_whose_number_stays_its_own(ntx, tiny_model):
    with serving(ntx, tiny_model, *FULL) as worker:
        oldest, middle, youngest = (worker.sequence() for _ in range(3))
        for sequence, first, end in (oldest, 0, 128), (middle, 200, 328), (youngest, 400, 656):
            sequence.feed(TOKENS[first:end], n_rows=0)
        oldest.feed([1])
        middle.feed([1])
        heir = worker.sequence()
        assert refusal(youngest.feed, [1]).code == errno.ESTALE
        youngest.close()
        heir.feed([1])


def test_a_step_that_waits_can_be_cancelled_and_lets_the_next_start(ntx, tiny_model):
    with serving(ntx, tiny_model, *FULL) as worker:
        running, large, small = (worker.sequence() for _ in range(3))
        running.feed(TOKENS[:200], n_rows=0)
        large.begin(TOKENS[:400], n_rows=0)
        small.begin([1])
        assert refusal(large.finish, cancel=True).code == errno.ECANCELED
        small.finish()
        running.feed([1])
