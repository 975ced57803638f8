"""No drafter changes a token of a recurrent model, and its MTP layer drafts by default."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.generate.scenes import CPU, alone, crowd, play
from tests.spec.models import SHAPE, streaming, write_target
from tests.support.programs import assert_refused
from tests.support.tiny import TinyModel, companion_path
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_inkling import TinyInkling
from tests.support.tiny_sparse import TinyDeepSeek4, TinyGlm, TinyGlmFlash

HYBRID = {"architecture": "qwen35", "n_layers": 4, "mtp": "inside"}
SMALL = {"hidden": 128, "ffn": 64, "n_heads": 2, "type": "F32"}
TREE = ("--draft-nodes", 12, "--draft-k", 5)
RUN = ("-p", "hello", "-n", 120, "--ignore-eos", "--logprobs", 2, "-c", 512, *CPU)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("hybrid") / "hybrid.gguf", **HYBRID)


def assert_drafts_and_changes_nothing(ntx, model, *options):
    for sampling in (("-t", 0), ("-t", 0.7, "--seed", 5)):
        plain = ntx.json("-m", model, *RUN, *sampling, "--no-spec")
        guessed = ntx.json("-m", model, *RUN, *sampling, *TREE, *options)
        assert plain.pop("stats")["decode_passes"] == len(plain["output_ids"]) - 1
        assert guessed.pop("stats")["decode_passes"] < 0.95 * len(plain["output_ids"])
        assert guessed == plain


@pytest.mark.parametrize(
    "architecture", ["qwen35", "qwen35moe", "qwen3next", "qwen4exp", "glm4moe"]
)
def test_the_mtp_layer(ntx, tmp_path, architecture):
    experts = {} if architecture == "qwen35" else {"n_experts": 8, "shared_ffn": 64}
    if architecture == "glm4moe":
        experts |= {"ffn": 64, "n_dense_layers": 1}
    fields = HYBRID | experts | {"architecture": architecture}
    model = write_target(tmp_path / "model.gguf", **fields)
    assert_drafts_and_changes_nothing(ntx, model, "--draft-model", "mtp")


@pytest.mark.parametrize("family", [TinyDeepSeek, TinyGlm, TinyGlmFlash, TinyDeepSeek4])
def test_the_mtp_layer_with_latent_attention(ntx, tmp_path, family):
    shape = family(**SMALL, n_experts=8, shared_ffn=64, mtp="inside")
    model = write_target(tmp_path / "model.gguf", shape)
    assert_drafts_and_changes_nothing(ntx, model, "--draft-model", "mtp")


def test_a_smaller_hybrid(ntx, hybrid, tmp_path):
    draft = write_target(tmp_path / "draft.gguf", **HYBRID | {"n_layers": 2, "mtp": None})
    assert_drafts_and_changes_nothing(ntx, hybrid, "--draft-model", draft)


def test_lookup(ntx, hybrid):
    assert_drafts_and_changes_nothing(ntx, hybrid, "--draft-model", "none", "--lookup")


def test_trees_over_the_convolutions_of_a_looped_model(ntx, tmp_path):
    shape = {"hidden": 64, "ffn": 32, "n_vocab": 320}
    looped = TinyInkling(architecture="inkling2_loop", group_size=1, **shape)
    # With only a few likely tokens, even an unrelated draft guesses right now and then.
    output = looped.weights()["output.weight"].values()
    output[:100] = output[108:] = 0
    looped.metadata = {"inkling2_loop.final_logit_softcapping": None}
    looped.tensors = {"output.weight": 10 * output}
    model = looped.write(tmp_path / "model.gguf")
    draft = TinyModel(**shape, tensors={"output.weight": 5 * output[:320]})
    draft = draft.write(tmp_path / "draft.gguf")
    assert_drafts_and_changes_nothing(ntx, model, "--draft-model", draft)


def test_its_own_resident_layers(ntx, hybrid):
    options = streaming(ntx, hybrid, "--self-spec", "-c", 512, "--backend", "cpu")
    assert_drafts_and_changes_nothing(ntx, hybrid, *options)


# Flash-Next loses its n-grams, and GLM-5 the indexer whose choice its last layer takes.
@pytest.mark.parametrize("architecture", ["qwen35", "qwen4exp", "glm-dsa", "deepseek4"])
def test_skipped_layers_and_the_mtp_layer(ntx, tmp_path, architecture):
    experts = {} if architecture == "qwen35" else {"n_experts": 8, "shared_ffn": 64}
    shape = {
        "glm-dsa": TinyGlm(**SMALL, sharing_layers=(3,)),
        "deepseek4": TinyDeepSeek4(**SMALL, block_sizes=(4, 128)),
    }.get(architecture, SHAPE)
    fields = HYBRID | experts | {"architecture": architecture}
    model = write_target(tmp_path / "model.gguf", shape, **fields)
    options = "-m", model, *RUN, "-t", 0, "--skip-threshold", 0.01, "--json"
    guessed = ntx.run(*options, "--draft-model", "mtp", *TREE)
    assert "skipping 2 of 4 layers" in guessed.stderr
    plain = ntx.ok(*options, "--no-spec")
    assert json.loads(guessed.stdout)["output_ids"] == json.loads(plain.stdout)["output_ids"]


@pytest.mark.parametrize("n_nodes", [7, 0], ids=["fixed", "adapting"])
def test_batches_and_preemption(ntx, hybrid, n_nodes):
    casts = [crowd(10 * i, 2, background=i % 2, temperature=0.3, n_top=1) for i in range(2)]
    with ntx.up(hybrid, *CPU, "-c", 512, "--kv-size", 512, "--draft-model", "mtp"):
        expected = [alone(ntx, roles) for roles in casts]
        with ThreadPoolExecutor(len(casts)) as pool:
            scenes = list(pool.map(lambda roles: play(ntx, roles, n_nodes=n_nodes), casts))
    assert [scene.answers for scene in scenes] == expected


def draft_line(ntx, model, *options):
    result = ntx.ok("plan", "-m", model, "--backend", "cpu", *options)
    return "".join(
        line for line in result.stdout.splitlines() if line.startswith("draft")
    ), result.stderr


def test_it_drafts_by_default_where_the_plan_expects_a_gain(ntx, tmp_path):
    deep = TinyModel(architecture="qwen35", n_layers=16, mtp="inside")
    path = deep.write(tmp_path / "deep.gguf")
    assert "MTP" in draft_line(ntx, path)[0]
    assert not draft_line(ntx, path, "--draft-model", "none")[0]

    # A draft would take as long as a pass.
    shallow = dataclasses.replace(deep, n_layers=1).write(tmp_path / "shallow.gguf")
    assert not draft_line(ntx, shallow)[0]
    assert "MTP" in draft_line(ntx, shallow, "--draft-model", "mtp")[0]


def test_a_companion_is_found_beside_the_model(ntx, tmp_path):
    model = TinyModel(architecture="qwen35", n_layers=16, mtp="companion")
    path = model.write(tmp_path / "Tiny-1B-UD-Q8_0.gguf")
    assert "MTP" in draft_line(ntx, path)[0]
    assert_refused(ntx.run("plan", "-m", companion_path(path)), "only a model's MTP layer")

    published = companion_path(path).rename(tmp_path / "mtp-Tiny-1B-Q4_0.gguf")
    assert "MTP" in draft_line(ntx, path)[0]
    anothers = published.rename(tmp_path / "mtp-Tiny-2B-Q4_0.gguf")
    assert not draft_line(ntx, path)[0]
    assert "MTP" in draft_line(ntx, path, "--draft-model", anothers)[0]
    assert_refused(ntx.run("plan", "-m", path, "--draft-model", "mtp"), "no MTP layer")


def test_a_companion_that_does_not_fit_is_named_and_left(ntx, tmp_path):
    model = TinyModel(architecture="qwen35", mtp="companion")
    path = model.write(tmp_path / "model.gguf")
    wrong = {"blk.4.nextn.enorm.weight": np.ones(8)}
    other = dataclasses.replace(model, tensors=wrong).write(tmp_path / "other.gguf")
    companion = companion_path(other).rename(companion_path(path))
    line, notes = draft_line(ntx, path)
    assert not line
    assert "nextn.enorm" in notes
    assert_refused(ntx.run("plan", "-m", path, "--draft-model", companion), "nextn.enorm")
