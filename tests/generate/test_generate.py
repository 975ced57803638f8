"""The generator, through tests/generate/player, on the CPU back end, where answers are exact."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from subprocess import TimeoutExpired

import numpy as np
import pytest

from tests.generate.scenes import CPU, PLAYER, alone, crowd, play, role
from tests.support.driver import Worker
from tests.support.tiny import BOS, TinyModel


def test_generations_share_passes_and_each_token_takes_one(ntx, tiny_model):
    roles = [role(seed, max_tokens=50) for seed in range(8)]
    with ntx.up(tiny_model, *CPU):
        together = play(ntx, roles)
        single = play(ntx, [role(99, max_tokens=50)])
        assert together.answers == alone(ntx, roles)
    assert together.nodes == 8 * (20 + 49)
    assert together.passes < 8 * 50
    assert single.passes - together.passes == 50


def test_more_generations_than_calls_in_flight(ntx, tiny_model):
    roles = [role(seed, 3, 4) for seed in range(300)]
    with ntx.up(tiny_model, "--kv-size", 8192, *CPU):
        scene = play(ntx, roles)
        assert scene.answers == alone(ntx, roles)
    assert scene.sequences == 0


def test_more_whole_rows_than_the_arena_holds(ntx, tmp_path):
    shape = {"n_layers": 1, "hidden": 32, "ffn": 32, "n_heads": 1, "n_kv_heads": 1, "head_size": 64}
    model = TinyModel(**shape, n_vocab=200_000, tied=True).write(tmp_path / "wide.gguf")
    roles = [role(seed, 2, 2, top_k=2000) for seed in range(50)]
    with ntx.up(model, *CPU):
        assert play(ntx, roles).answers == alone(ntx, roles)


@pytest.mark.parametrize("background", [0, 1])
def test_preemption_changes_no_answer_and_spares_the_oldest(ntx, tiny_model, background):
    roles = crowd(0, 6, background=background, n_top=2)
    with ntx.up(tiny_model, "--kv-size", 512, *CPU):
        scene = play(ntx, roles)
        assert scene.answers == alone(ntx, roles)
    assert scene.preemptions > 0
    assert scene.ends[0]["preemptions"] == 0
    assert scene.sequences == 0


def test_frontends_that_fight_for_the_cache_all_finish(ntx, tiny_model):
    casts = [crowd(10 * i, 3, background=i % 2) for i in range(4)]
    with ntx.up(tiny_model, "--kv-size", 512, *CPU), ThreadPoolExecutor(len(casts)) as pool:
        scenes = list(pool.map(lambda roles: play(ntx, roles), casts))
        assert [scene.answers for scene in scenes] == [alone(ntx, roles) for roles in casts]
    assert any(scene.preemptions > 0 for scene in scenes)


def test_waits_for_room_that_an_older_frontend_holds(ntx, tiny_model):
    roles = [role(1, 60, 30)]
    with ntx.up(tiny_model, "--kv-size", 128, *CPU), Worker(ntx) as other:
        held, _ = other.open()
        other.step(held, [(BOS, -1)])
        with ntx.start(ntx.run_dir / "gpuworker.sock", program=PLAYER) as player:
            player.stdin.write(json.dumps(roles).encode())
            player.stdin.close()
            lines = [player.stdout.readline() for _ in range(5)]  # the sixth needs a second page
            for _ in range(6):  # for longer than one that has stalled is waited for
                other.step(held)
                with pytest.raises(TimeoutExpired):
                    player.wait(0.4)
            other.close(held)
            *tokens, end, _ = map(json.loads, lines + player.stdout.readlines())
        assert [tokens] == alone(ntx, roles)
    assert end["preemptions"] == 0


def test_foreground_overtakes_the_background(ntx, tiny_model):
    roles = [role(1, 200, 50, background=1, cues={"5": [["start", 2]]})]
    roles += [role(2, 200, 50, background=1), role(3, 200, 50, late=1)]
    with ntx.up(tiny_model, "--kv-size", 256, *CPU):
        scene = play(ntx, roles)
        assert scene.answers == alone(ntx, roles)
    assert scene.end_order == [2, 0, 1]


@pytest.mark.parametrize("verb", ["cancel", "abandon"])
def test_stopping_at_any_moment_ends_the_work_and_closes_the_sequence(ntx, tiny_model, verb):
    roles = [
        role(0, cues={"prefill": [[verb, 5]], "7": [[verb, 3]]}),
        role(1, 3000, 500, cues={"prefill": [[verb, 1]]}),
        role(2, 5, 500, cues={"3": [[verb, 2]]}),
        role(3, 5, 500),
        role(4, 5, 500, cues={"2": [["pause", 4], [verb, 4]]}),
        role(5, 4000, 50),
    ]
    with ntx.up(tiny_model, *CPU):
        scene = play(ntx, roles)
        assert scene.answers[:1] == alone(ntx, roles[:1])
    assert [len(scene.answers[i]) for i in (1, 2, 4, 5)] == [0, 3, 2, 0]
    assert [end and end["end"] for end in scene.ends[1:]] == [
        "cancelled" if verb == "cancel" else None
    ] * 5
    assert scene.sequences == 0
    assert scene.nodes < 3000


def test_a_paused_generation_is_silent_and_gives_up_its_room(ntx, tiny_model):
    roles = [
        role(1, 200, 40, cues={"10": [["pause", 0], ["start", 1]]}),
        role(2, 200, 40, late=1, cues={"end": [["resume", 0]]}),
    ]
    with ntx.up(tiny_model, "--kv-size", 256, *CPU):
        scene = play(ntx, roles)
        assert scene.answers == alone(ntx, roles)
    speakers = [event["who"] for event in scene.events if "token" in event]
    assert speakers == [0] * 10 + [1] * 40 + [0] * 30


def test_a_paused_generation_does_not_hold_up_another_frontend(ntx, tiny_model):
    with (
        ntx.up(tiny_model, "--kv-size", 256, *CPU),
        ntx.start(ntx.run_dir / "gpuworker.sock", program=PLAYER) as sleeper,
    ):
        sleeper.stdin.write(json.dumps([role(1, 200, cues={"1": [["pause", 0]]})]).encode())
        sleeper.stdin.close()
        sleeper.stdout.readline()
        try:
            assert play(ntx, [role(2, 200)]).ends[0]["end"] == "length"
        finally:
            sleeper.kill()


def test_a_continuation_finds_a_cancelled_answer_cached(ntx, tiny_model):
    first = role(1, 100, cues={"5": [["cancel", 0]], "end": [["start", 1]]})
    second = role(2, late=1) | {"prompt": [*first["prompt"], 300]}
    with ntx.up(tiny_model, *CPU):
        assert play(ntx, [first, second]).ends[1]["cached"] == 100


def test_limits_of_the_context(ntx, tiny_model):
    roles = [
        role(1, 127),
        role(2, 128),
        role(3, 120, 8),
        role(4, 10, 0),
        role(5) | {"prompt": [512]},
    ]
    with ntx.up(tiny_model, "--kv-size", 128, *CPU):
        scene = play(ntx, roles)
    ends = ["context full", "refused", "length", "length", "refused"]
    assert [end["end"] for end in scene.ends] == ends
    assert [len(answer) for answer in scene.answers] == [1, 0, 8, 0, 0]


@pytest.mark.parametrize("top_k", [40, 0])
def test_logprobs_are_those_before_the_sampler(ntx, tiny_model, top_k):
    cast = role(1, max_tokens=8, n_top=3, top_k=top_k, temperature=1.9, repeat_penalty=2)
    with ntx.up(tiny_model, *CPU), Worker(ntx) as worker:
        answer = play(ntx, [cast]).answers[0]
        rows = worker.sequence().feed(cast["prompt"] + [each["token"] for each in answer])
    for each, logits in zip(answer, rows[19:-1].astype(np.float64), strict=True):
        expected = logits - np.logaddexp.reduce(logits)
        # The worker may sum the exponentials in floats, which carry seven digits.
        assert each["logprob"] == pytest.approx(expected[each["token"]], abs=1e-5)
        assert [token for token, _ in each["top"]] == list(np.argsort(-logits, kind="stable")[:3])


@pytest.mark.parametrize("top_k", [1, 5, 40])
def test_a_grammar_gives_what_masking_the_whole_row_would(ntx, tmp_path, top_k):
    """Asking for more log-probabilities than a step's top can hold forces whole rows."""
    model = TinyModel(n_vocab=1100).write(tmp_path / "model.gguf")
    fields = {"name": {"type": "string", "maxLength": 40}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    schema["additionalProperties"] = False
    roles = [role(seed, max_tokens=300, top_k=top_k, schema=schema, ban=0) for seed in range(3)]
    with ntx.up(model, *CPU):
        by_top = play(ntx, roles).answers
        by_row = play(ntx, [each | {"n_top": 1025} for each in roles]).answers
    for answer, reference in zip(by_top, by_row, strict=True):
        assert [each["token"] for each in answer] == [each["token"] for each in reference]
        assert set(json.loads("".join(each["text"] for each in answer))) == set(fields)


def test_a_lost_worker_fails_the_running_and_the_waiting(ntx, tiny_model):
    roles = [role(seed, 3000, 1000, n_top=50) for seed in range(3)]
    with ntx.up(tiny_model, *CPU):
        worker = ntx.json("status")["gpuworker"]["pid"]
        with ntx.start(ntx.run_dir / "gpuworker.sock", program=PLAYER) as player:
            player.stdin.write(json.dumps(roles).encode())
            player.stdin.close()
            player.stdout.readline()
            os.kill(worker, signal.SIGKILL)
            events = [json.loads(line) for line in player.stdout]
    assert [event["end"] for event in events if "end" in event] == ["failed"] * 3
