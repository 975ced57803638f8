"""No drafter changes a token. Trees have a fixed size here, so that right guesses do not depend on
timing, and each test checks that there were some."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batch import jobs
from tests.generate.scenes import CPU, alone, crowd, play, role
from tests.serve.server import Server
from tests.spec.models import streaming
from tests.support.driver import Worker

LOOKUP_ON, LOOKUP_OFF = 1, 2
DRAFTERS = ["draft-model", "self-spec", "lookup", "draft-model+lookup"]
TREE = ("--draft-nodes", 12, "--draft-k", 5)

# In a log-probability, between a GPU's kernels for few and for many tokens: 2.5% of this model's
# highest logits. Nodes that attend to the wrong ancestors exceed it.
NEAR_TIE = 0.25


@pytest.fixture
def up(ntx, target, draft):
    """Brings the target up with what a drafter needs."""

    def start(drafter, *options):
        options = ("-c", 512, *options)
        if drafter == "self-spec":
            return ntx.up(target, *streaming(ntx, target, "--self-spec", *options))
        return ntx.up(target, *options, *(("--draft-model", draft) * (drafter != "lookup")))

    return start


def lookup_of(drafter):
    return LOOKUP_ON if "lookup" in drafter else LOOKUP_OFF


def tokens_a_pass(scene):
    return sum(len(each) - 1 for each in scene.answers) / sum(end["passes"] for end in scene.ends)


@pytest.mark.parametrize("drafter", DRAFTERS[:3])
def test_run_gives_the_output_of_no_spec(ntx, up, drafter):
    def both(*options):
        common = ("-p", "hello", "-n", 500, "--ignore-eos", "--logprobs", 2, *options)
        plain = ntx.json(*common, "--no-spec")
        guessed = ntx.json(*common, *TREE, *["--lookup"] * (drafter == "lookup"))
        assert plain.pop("stats")["decode_passes"] == len(plain["output_ids"]) - 1
        assert guessed.pop("stats")["decode_passes"] < 0.95 * len(plain["output_ids"])
        assert guessed == plain
        return plain

    with up(drafter, *CPU):
        assert len(both("-t", 0)["output_ids"]) == 500
        sampled = ("-t", 0.7, "--seed", 5, "--repeat-penalty", 1.05)
        text = both(*sampled)["text"]
        stop = next(text[i : i + 9] for i in range(len(text) // 4, len(text)) if is_new(text, i))
        assert both(*sampled, "--stop", stop)["finish_reason"] == "stop"


def is_new(text, start):
    """Whether 9 characters, which span tokens, come here first and can be typed."""
    piece = text[start : start + 9]
    return text.find(piece) == start and piece.isascii() and piece.isprintable()


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("n_nodes", [7, 0], ids=["fixed", "adapting"])
def test_a_sequence_in_a_batch_equals_the_same_alone(ntx, up, drafter, n_nodes):
    fields = {"name": {"type": "string", "maxLength": 30}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.1, "n_top": 3},
        {"temperature": 0.7},
        {"temperature": 0.7, "top_k": 0},  # whole rows
        {"temperature": 0.5, "top_k": 3, "schema": schema, "ban": 0},
        {"temperature": 0.3, "background": 1},
    ]
    roles = [role(seed, 1 + 9 * seed, 45, **kinds[seed % len(kinds)]) for seed in range(12)]
    with up(drafter, *CPU):
        scene = play(ntx, roles, n_nodes=n_nodes, lookup=lookup_of(drafter))
        assert scene.answers == alone(ntx, roles)
    assert scene.sequences == 0
    assert not n_nodes or tokens_a_pass(scene) > 1.05


@pytest.mark.parametrize("drafter", DRAFTERS[:3])
def test_any_difference_is_at_a_near_tie(ntx, up, backend, drafter):
    roles = [role(seed, 30, 60, temperature=seed % 2 * 0.7, n_top=2) for seed in range(16)]
    with up(drafter, "--backend", backend, "--threads", 1):
        n_nodes = 16 if backend == "cpu" else 100
        scene = play(ntx, roles, n_nodes=n_nodes, lookup=lookup_of(drafter))
        references = alone(ntx, roles)
    n_same = 0
    for each, answer, reference in zip(roles, scene.answers, references, strict=True):
        for ours, theirs in zip(answer, reference, strict=True):
            (_, best), (_, second) = theirs["top"]
            assert [p for _, p in ours["top"]] == pytest.approx([best, second], abs=NEAR_TIE)
            if ours["token"] != theirs["token"]:
                assert each["temperature"] > 0 or best - second < NEAR_TIE
                break
            n_same += 1
    assert n_same >= 500
    assert tokens_a_pass(scene) > 1.1


def test_frontends_that_guess_in_a_full_cache_get_the_right_answers(ntx, up):
    casts = [crowd(10 * i, 2, background=i % 2, temperature=0.3) for i in range(2)]
    with up("draft-model", *CPU, "--kv-size", 512), ThreadPoolExecutor(len(casts)) as pool:
        scenes = list(pool.map(lambda roles: play(ntx, roles, n_nodes=9, lookup=LOOKUP_ON), casts))
        assert [scene.answers for scene in scenes] == [alone(ntx, roles) for roles in casts]
    assert any(scene.preemptions > 0 for scene in scenes)


def test_trees_shrink_to_the_end_of_the_context(ntx, target, draft):
    with ntx.up(target, "--draft-model", draft, "-c", 64, *CPU):
        plain, guessed = (
            ntx.json("-p", "hello", "-t", 0, "--ignore-eos", *options)
            for options in (["--no-spec"], ["--draft-nodes", 1024, "--draft-k", 64, "--lookup"])
        )
    assert len(plain["prompt_ids"] + plain["output_ids"]) == 64
    assert guessed["output_ids"] == plain["output_ids"]
    assert guessed["stats"]["decode_passes"] < 40


def test_pausing_and_stopping_take_effect_within_a_tree(ntx, up):
    pause = {str(n): [["pause", 0]] for n in range(2, 30, 3)}
    resume = {str(n): [["resume", 0]] for n in range(1, 400)} | {"end": [["cancel", 0]]}
    roles = [role(0, 20, 30, cues=pause), role(1, 20, 400, cues=resume)]
    roles += [
        role(n, 20, 99, cues={str(n): [["cancel", n], ["cancel", n + 6]]}) for n in range(2, 8)
    ]
    roles += [role(n, 20, 400) for n in range(8, 14)]  # cancelled in the middle of whatever
    roles = [each | {"temperature": 0} for each in roles]
    with up("draft-model", *CPU):
        scene = play(ntx, roles, n_nodes=12)
        references = alone(ntx, [each | {"max_tokens": 30, "cues": {}} for each in roles[:8]])
    assert scene.answers[0] == references[0]
    assert scene.answers[2:8] == [references[n][:n] for n in range(2, 8)]
    assert {end["end"] for end in scene.ends[2:]} == {"cancelled"}
    assert scene.sequences == 0


def test_an_answer_stays_cached_whatever_path_it_took(ntx, up):
    with up("draft-model", *CPU):
        for seed in range(8):
            first = role(seed, 70, 12, temperature=0.7)
            answer = [each["token"] for each in play(ntx, [first], n_nodes=40).answers[0]]
            second = first | {"prompt": first["prompt"] + answer + [5], "max_tokens": 1}
            assert play(ntx, [second], off=1).ends[0]["cached"] >= 70 + 11


def test_every_command_guesses_unless_told_not_to(ntx, up, tmp_path):
    requests = [each | {"temperature": 0.2} for each in jobs.requests(3, max_tokens=40)]
    source = jobs.write(tmp_path / "in.jsonl", requests)

    def chat(*options):
        return ntx.json("chat", "-p", "hi", "-n", 40, "-t", 0, "--ignore-eos", *options)["text"]

    def serve(*options):
        with Server(ntx, *options) as server:
            return server.complete(max_tokens=40, seed=1, n=2, logprobs=1)["choices"]

    def batch(*options):
        ntx.ok("batch", "-i", source, "-o", tmp_path / "out.jsonl", "--overwrite", *options)
        return jobs.answers(tmp_path / "out.jsonl")

    def draft_passes():
        with Worker(ntx) as worker:
            return worker.stats()["draft_passes"]

    with up("draft-model", *CPU):
        for command in (chat, serve, batch):
            before = draft_passes()
            plain = command("--no-spec")
            assert draft_passes() == before
            assert command() == plain
            assert draft_passes() > before
