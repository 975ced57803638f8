"""What SmolLM2-135M gains as the draft of the 1.7B, which mostly streams. Each test prints its
figures.

models.py names the variables that give the models.
"""

import os
from pathlib import Path

from tests.gpu.models import model_in
from tests.gpu.test_speculation import BACKEND, assert_on_gpu
from tests.spec.models import streaming
from tests.spec.score import PROMPTS
from tests.spec.test_same_output import NEAR_TIE
from tests.support.driver import Worker

VRAM = os.environ.get("NTX_TEST_SPEC_VRAM", "1200M")
TEXTS = [text for texts in PROMPTS.values() for text in texts[:2]]


def chats(ntx, n_tokens, *options):
    return [ntx.json("chat", *options, "-p", text, "-n", n_tokens, "-t", 0) for text in TEXTS]


def speed(results):
    counts = [len(each["output_ids"]) - 1 for each in results]
    stats = [each["stats"] for each in results]
    time_s = sum(n / each["decode_tok_s"] for n, each in zip(counts, stats, strict=True))
    n_passes = sum(each["decode_passes"] for each in stats)
    return {"tok_s": sum(counts) / time_s, "tokens_a_pass": sum(counts) / n_passes}


def share_in(tier, plan):
    return plan["weight_bytes"][tier] / sum(plan["weight_bytes"].values())


def first_difference(worker, one, other):
    """Where two answers part and how far apart the two tokens' logits are there, or None."""
    for i, (a, b) in enumerate(zip(one["output_ids"], other["output_ids"], strict=False)):
        if a != b:
            sequence = worker.sequence()
            (logits,) = sequence.feed(one["prompt_ids"] + one["output_ids"][:i], n_rows=1)
            sequence.close()
            return {"at": i, "gap": abs(float(logits[a] - logits[b]))}
    return None


def test_a_plain_chat_is_twice_as_fast_as_without_a_draft_in_the_same_vram(ntx, show):
    """Each drafted answer starts the daemons afresh, while the others find them warm."""
    target, draft = model_in("NTX_TEST_SPEC_TARGET"), model_in("NTX_TEST_MODEL_Q8_0")
    budget = "--backend", BACKEND, "--vram", VRAM
    with ntx.up(target, *budget, "--draft-model", "none"):
        share, undrafted = share_in("ram", ntx.json("plan")), chats(ntx, 128)

    Path(target).with_name(Path(draft).name).symlink_to(draft)
    chosen = ntx.json("plan", target, *budget)["draft"]["kind"]
    drafted = chats(ntx, 128, target, *budget)
    gain = speed(drafted)["tok_s"] / speed(undrafted)["tok_s"]
    show(f"in {VRAM}", {"streamed": share, "draft": speed(drafted), "none": speed(undrafted)})

    with ntx.up(target, *budget, "--draft-model", "none"), Worker(ntx) as worker:
        plain = chats(ntx, 128, "--no-spec")
        differences = [first_difference(worker, *two) for two in zip(drafted, plain, strict=True)]
    show("gain", {"gain": gain, "no_spec": speed(plain), "differences": differences})
    assert share > 0.5
    assert all(BACKEND == "cuda" and each["gap"] < NEAR_TIE for each in differences if each)
    assert_on_gpu(chosen == "model" and gain >= 2)


def test_a_draft_doubles_the_speed_from_storage(ntx, show):
    """Both runs read the same share of the target, so the draft's VRAM comes on top."""
    target, draft = model_in("NTX_TEST_SPEC_TARGET"), model_in("NTX_TEST_MODEL_Q8_0")

    def decode(placement, speculation):
        budget = "--backend", BACKEND, "-c", 512, "--ram", 0, "--io", "direct"
        with ntx.up(target, *streaming(ntx, target, *budget, *placement, share=0.6)):
            share = share_in("storage", ntx.json("plan"))
            return speed(chats(ntx, 40, *speculation)) | {"streamed": share}

    guessed, plain = decode(["--draft-model", draft], []), decode([], ["--no-spec"])
    gain = guessed["tok_s"] / plain["tok_s"]
    show("from storage", {"draft": guessed, "plain": plain, "gain": gain})
    assert min(guessed["streamed"], plain["streamed"]) > 0.5
    assert_on_gpu(gain >= 2)
