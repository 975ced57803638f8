"""Who shares a pass with whom, through a real worker."""

import errno

import numpy as np
import pytest

from tests.support.driver import Worker, assert_same_bits, serving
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
        decoder.decode([5])
        assert_same_bits(beside.feed(TOKENS[:1024], n_rows=1), expected)
        assert worker.stats()["passes"] > 2 + 1 + 2  # 16 chunks, unless the decoder seems gone


def test_the_background_rides_along_before_a_long_foreground_ends(ntx, tmp_path):
    """The long prompt takes 18 passes, of which the 16th takes the short one too."""
    model = TinyModel(
        n_layers=4, hidden=32, ffn=32, n_heads=1, n_kv_heads=1, head_size=8, type="F16"
    )
    options = "--backend", "cpu", "--ram", 0, "-c", 10000
    with serving(ntx, model.write(tmp_path / "model.gguf"), *options) as worker:
        long, short = worker.open()[0], worker.open(background=True)[0]
        with storage_stalled(worker):
            steps = [begin_prompt(worker, TOKENS, sequence=long)]
            steps.append(begin_prompt(worker, TOKENS[:20], sequence=short))
            worker.stats()
        for finish in steps:
            finish()
        assert worker.stats()["passes"] == 18


def test_small_requests_do_not_keep_a_large_one_out_of_a_full_cache(ntx, tiny_model):
    options = "--backend", "cpu", "-c", 512, "--kv-size", 512
    with serving(ntx, tiny_model, *options) as busy, Worker(ntx) as patient:
        running, newcomer, large = busy.sequence(), busy.sequence(), patient.sequence()
        running.feed(TOKENS[:200], n_rows=0)
        assert refusal(large.feed, TOKENS[:400], n_rows=0).code == errno.ENOSPC
        failure = refusal(newcomer.feed, [1])
        assert failure.code == errno.ENOSPC
        assert "an earlier request" in str(failure)
        running.feed(TOKENS[:100], n_rows=0)
        running.close()
        patient.sequence().feed(TOKENS[:400], n_rows=0)
        busy.sequence().feed([1])
