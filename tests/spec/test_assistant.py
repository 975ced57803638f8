"""Gemma 4's assistant changes no token, and drafts by default."""

from dataclasses import replace

import numpy as np
import pytest

from tests.spec.models import streaming
from tests.spec.test_hybrids import assert_drafts_and_changes_nothing, draft_line
from tests.support.tiny_assistant import TinyAssistant
from tests.support.tiny_gemma import TinyGemma


def write_pair(path, **fields):
    """With only a few likely tokens, even random layers guess right now and then."""
    target = TinyGemma(hidden=128, ffn=64, n_vocab=320, tied=False, **{"n_layers": 5} | fields)
    assistant = TinyAssistant.of(target)
    is_likely = (np.arange(320) // 5 == 21)[:, None]
    tensors = {
        "token_embd.weight": 5 * is_likely * assistant.weights()["token_embd.weight"].values()
    }
    replace(assistant, tensors=tensors).write_beside(path)
    tensors = {"output.weight": 10 * is_likely * target.weights()["output.weight"].values()}
    uncapped = {"gemma4.final_logit_softcapping": 100.0}
    return replace(target, tensors=tensors, metadata=uncapped).write(path)


@pytest.mark.parametrize("n_experts", [0, 8])
def test_it_changes_no_token(ntx, tmp_path, n_experts):
    model = write_pair(tmp_path / "model.gguf", n_experts=n_experts)
    options = streaming(ntx, model, "--draft-model", "mtp", "-c", 512, "--backend", "cpu")
    assert_drafts_and_changes_nothing(ntx, model, *options)


def test_it_is_found_beside_the_model(ntx, tmp_path):
    model = write_pair(tmp_path / "gemma-4-it-Q8_0.gguf", n_layers=29)
    (tmp_path / "mtp-gemma-4-it-Q8_0.gguf").rename(tmp_path / "mtp-gemma-4-it.gguf")
    assert "MTP" in draft_line(ntx, model)[0]
