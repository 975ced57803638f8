"""Scenes of generations for tests/generate/player."""

import json
import random
from types import SimpleNamespace

from tests.support.tiny import BOS, EOS, FIRST_BYTE

CPU = ("--backend", "cpu", "--threads", 1)
PLAYER = "tests/generate/player"


def role(seed, n_prompt=20, max_tokens=30, **more):
    """One generation. `late` holds it back until it is started by a cue. `cues` maps a moment
    ("prefill", a count of tokens, "end") to [verb, index of a role] pairs."""
    rng = random.Random(seed)
    prompt = [BOS] + [rng.randrange(FIRST_BYTE, 512) for _ in range(n_prompt - 1)]
    return {"prompt": prompt, "max_tokens": max_tokens, "seed": seed, "ban": EOS} | more


def play(ntx, roles, **speculation):
    """`speculation` may hold off, lookup and n_nodes, as in struct spec_settings."""
    socket = ntx.run_dir / "gpuworker.sock"
    output = ntx.ok(socket, json.dumps(speculation), program=PLAYER, input=json.dumps(roles)).stdout
    *events, stats = map(json.loads, output.rstrip("\n").split("\n"))
    mine = [[event for event in events if event["who"] == i] for i in range(len(roles))]
    return SimpleNamespace(
        **stats,
        events=events,
        answers=[[event | {"who": 0} for event in each if "token" in event] for each in mine],
        ends=[next((event for event in each if "end" in event), None) for each in mine],
        end_order=[event["who"] for event in events if "end" in event],
        preemptions=sum(event.get("preemptions", 0) for event in events),
    )


def alone(ntx, roles):
    """The tokens, text and log-probabilities of each, one after another and without guesses."""
    chain = [each | {"late": 1, "cues": {"end": [["start", i]]}} for i, each in enumerate(roles, 1)]
    chain[0]["late"], chain[-1]["cues"] = 0, {}
    scene = play(ntx, chain, off=1)
    assert scene.preemptions == 0
    return scene.answers


def crowd(seed, count, **more):
    """Long answers to short prompts, so that a context of 512 overflows."""
    rng = random.Random(seed)
    return [
        role(seed + i, rng.randrange(1, 60), rng.randrange(200, 400), repeat_penalty=1.3, **more)
        for i in range(count)
    ]
