"""A mixture's logits keep every bit, whatever the caches hold and whatever they have seen."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.accuracy.reference import distance
from tests.support.budgets import squeeze
from tests.support.driver import Worker, WorkerError, assert_same_bits, chain, serving
from tests.support.programs import Ntx, assert_refused, process_stat, wait_until
from tests.support.tiny import TinyModel

# Many layers, so that the slots which any one layer needs are a small part of a cache.
SHAPE = {"n_layers": 12, "hidden": 512, "ffn": 256, "n_heads": 8, "n_experts": 16, "n_choices": 4}
MODELS = {  # each has slots of two sizes
    "qwen3moe": TinyModel(
        **SHAPE,
        architecture="qwen3moe",
        type="Q4_K",
        types={f"blk.{layer}.ffn_down_exps": "Q6_K" for layer in range(1, 12, 2)},
    ),
    "gpt-oss": TinyModel(
        **SHAPE, architecture="gpt-oss", type="Q4_K", types={"blk.0.ffn_up_exps": "Q5_K"}
    ),
    "qwen35moe": TinyModel(
        **SHAPE,
        architecture="qwen35moe",
        type="Q4_K",
        types={"blk.0.ffn_down_exps": "Q6_K"},
        joined=("ffn_gate_up_exps",),
    ),
    "glm4moe": TinyModel(
        **SHAPE,
        architecture="glm4moe",
        n_dense_layers=2,
        type="Q4_K",
        types={"blk.2.ffn_down_exps": "Q6_K"},
    ),
}
TOKENS = np.random.default_rng(3).integers(512, size=84)
OTHER_TOKENS = np.random.default_rng(4).integers(512, size=84)
PLENTY = 2 << 30
# A page for each size of slot, and what is left of one. That holds an eighth of these experts, and
# the favourite eighth of qwen35moe's gets up to 30% of the choices.
LEAST_GPU_CACHE_BYTES = 3 * (2 << 20)


def generate(worker, tokens=TOKENS):
    """A prompt, a short batch, and single tokens."""
    sequence = worker.sequence()
    rows = [
        sequence.feed(tokens[:70], 4),
        sequence.feed(tokens[70:76]),
        sequence.decode(tokens[76:]),
    ]
    sequence.close()
    return np.concatenate(rows)


class Subject:
    """A model on a back end, its logits when resident, and budgets for caches of several sizes."""

    def __init__(self, ntx, tiny, path, backend):
        self.tiny, self.path, self.backend = tiny, path, backend
        with self.serving(ntx, PLENTY, PLENTY) as worker:
            self.expert_bytes = worker.describe()["expert_bytes"]
            self.dense_bytes = worker.describe()["dense_bytes"]
            whole_bytes = worker.placement()["vram_total_bytes"]
            before = worker.stats()
            self.logits = generate(worker)
            for counter in ("h2d_bytes", "read_bytes"):
                assert worker.stats()[counter] == before[counter]
            self.least_vram, self.least_ram = squeeze(worker, "vram"), squeeze(worker, "ram")
        # On a GPU each of these small units takes whole pages of 2 MiB.
        self.dense_vram = max(self.dense_bytes, whole_bytes - self.least_vram - self.expert_bytes)

    def budgets(self, in_vram, in_ram):
        """For those parts of the experts, beyond the least. VRAM takes the dense weights first."""
        return (
            self.least_vram
            + (self.dense_vram if in_vram else 0)
            + int(in_vram * self.expert_bytes),
            self.least_ram + int(in_ram * self.expert_bytes),
        )

    def serving(self, ntx, vram, ram, *options, cpu_share=0):
        budgets = "--vram", vram, "--ram", ram, "--cpu-share", cpu_share
        return serving(ntx, self.path, "--backend", self.backend, "-c", 256, *budgets, *options)


@pytest.fixture(scope="module", params=MODELS)
def subject(request, backend, tmp_path_factory):
    folder, tiny = tmp_path_factory.mktemp("subject"), MODELS[request.param]
    with Ntx(folder) as ntx:
        return Subject(ntx, tiny, tiny.write(folder / "tiny.gguf"), backend)


one_model = pytest.mark.parametrize("subject", ["qwen3moe"], indirect=True)


@pytest.mark.parametrize(
    ("in_vram", "in_ram", "tiers"),
    [
        (0.4, 2, {"vram", "ram"}),
        (0, 2, {"ram"}),
        (0.3, 0.3, {"vram", "ram", "storage"}),
        (0.4, 0, {"vram", "storage"}),
        (0, 0, {"storage"}),
    ],
)
def test_any_size_and_any_history(ntx, subject, in_vram, in_ram, tiers):
    with subject.serving(ntx, *subject.budgets(in_vram, in_ram)) as worker:
        assert_same_bits(generate(worker), subject.logits)
        generate(worker, OTHER_TOKENS)
        assert_same_bits(generate(worker), subject.logits)
        choices = worker.stats()["choices"]
        if not in_vram:  # what is no expert streams too
            plan = worker.describe()
            cached_bytes = plan["expected_hits"]["vram"] * subject.expert_bytes
            assert plan["weight_bytes"]["vram"] - cached_bytes < subject.dense_bytes / 2
            assert cached_bytes < LEAST_GPU_CACHE_BYTES
    n_layers = subject.tiny.n_layers - subject.tiny.n_dense_layers
    total = 3 * len(TOKENS) * n_layers * subject.tiny.n_choices
    assert sum(choices.values()) == total
    print({tier: round(count / total, 2) for tier, count in choices.items()})
    busy = {tier for tier, count in choices.items() if count > total / 8}
    if subject.backend != "cpu" and not in_vram:
        busy.discard("vram")  # its size is checked above; its hits depend on the routers' skew
    assert busy == tiers
    assert (choices["storage"] > 0) == ("storage" in tiers)


@one_model
@pytest.mark.parametrize(
    ("in_ram", "reads"), [(0, "auto"), (0.5, "host"), (0.5, "device"), (2, "auto")]
)
def test_the_cpu_alone_computes_in_its_cache(ntx, subject, in_ram, reads):
    if subject.backend != "cpu":
        pytest.skip("only the CPU back end can do without VRAM")
    with serving(ntx, subject.path, "--backend", "cpu", "-c", 256, "--reads", reads) as worker:
        worker.replan(ram=squeeze(worker, "ram") + int(in_ram * subject.expert_bytes))
        assert_same_bits(generate(worker), subject.logits)
        assert (worker.stats()["choices"]["storage"] > 0) == (in_ram < 1)
        assert (worker.stats()["guesses"] > 0) == (reads == "device")
        worker.replan(*subject.budgets(0.4, 0.3))
        assert_same_bits(generate(worker), subject.logits)


@pytest.mark.parametrize(
    ("in_vram", "in_ram", "share"), [(0.3, 2, 0.5), (0, 0, 0.5), (0.3, 0.3, 1)]
)
def test_the_cpu_computes_some_misses(ntx, subject, in_vram, in_ram, share):
    options = *subject.budgets(in_vram, in_ram), "--reads", "host"  # the device keeps what it reads
    with subject.serving(ntx, *options, cpu_share=share) as worker:
        sequence = worker.sequence()
        sequence.feed(TOKENS[:70], 1)
        before = worker.stats()
        logits = np.concatenate([sequence.feed(TOKENS[70:76]), sequence.decode(TOKENS[76:])])
        after = worker.stats()
    n_misses = sum(after["choices"][t] - before["choices"][t] for t in ("ram", "storage"))
    assert before["cpu_choices"] == 0
    n_unforeseen = n_misses - after["right_guesses"]
    assert share / 2 * n_unforeseen < after["cpu_choices"] <= min(1, share * 1.5) * n_misses
    if subject.backend == "cpu":
        assert_same_bits(logits, subject.logits[4:])
    else:
        # The two round x to bytes a little differently, which may tip a router's choice.
        rows = zip(logits, subject.logits[4:], strict=True)
        assert 0 < np.median([distance(ours, resident) for ours, resident in rows]) < 0.02


@one_model
@pytest.mark.parametrize("in_ram", [2, 0.3])
def test_the_device_sees_to_the_misses_of_a_few_tokens(ntx, subject, in_ram):
    def in_small_passes(worker):
        sequence = worker.sequence()
        parts = np.split(TOKENS, np.cumsum([16, 1, 2, 1, 1, 13, 4, 1, 3, 5] + [1] * 20 + [2]))
        return np.concatenate([sequence.feed(part) for part in parts])

    with subject.serving(ntx, PLENTY, PLENTY) as worker:
        resident = in_small_passes(worker)
    with subject.serving(ntx, *subject.budgets(0.4, in_ram), "--reads", "device") as worker:
        assert_same_bits(in_small_passes(worker), resident)
        assert_same_bits(generate(worker), subject.logits)
        assert_same_bits(in_small_passes(worker), resident)
        stats = worker.stats()
    assert (stats["choices"]["storage"] > 0) == (in_ram < 1)
    assert 0 < stats["right_guesses"] < stats["guesses"]
    n_choices = 3 * len(TOKENS) * subject.tiny.n_layers * subject.tiny.n_choices
    assert sum(stats["choices"].values()) == n_choices


@one_model
@pytest.mark.parametrize("fault", ["ntx-ioserver", "copy.gguf"])
def test_a_device_that_waits_for_a_read_learns_of_its_failure(ntx, subject, tmp_path, fault):
    path = shutil.copy(subject.path, tmp_path / "copy.gguf")
    vram, ram = subject.budgets(0.4, 0.2)
    options = "--backend", subject.backend, "-c", 256, "--vram", vram, "--ram", ram
    with serving(ntx, path, *options, "--reads", "device") as worker, ThreadPoolExecutor() as pool:
        pid, worker_pid = (worker.stats()[name] for name in ("ioserver_pid", "worker_pid"))

        def decode_until_it_fails():
            while True:
                sequence = worker.sequence()
                sequence.decode(TOKENS)
                sequence.close()

        decoding = pool.submit(decode_until_it_fails)
        time.sleep(0.2)  # then it is most likely within a pass, where nearly all reads are
        os.kill(pid, signal.SIGSTOP)
        assert wait_until(lambda: process_stat(pid)[1] == "T")
        time.sleep(0.2)
        if fault == "copy.gguf":
            os.truncate(path, 4096)
        os.kill(pid, signal.SIGCONT if fault == "copy.gguf" else signal.SIGKILL)
        with pytest.raises(WorkerError, match=fault):
            decoding.result(timeout=2)
        if fault == "ntx-ioserver":
            assert wait_until(lambda: worker_pid not in ntx.processes(), 2)


@one_model
def test_replanning_in_the_middle_of_a_generation(ntx, subject):
    parts = [(0.5, 2), (0, 0), (2, 0), (0.3, 0.3), (0.6, 0.1), (0, 2), (2, 2), (0.2, 0)]
    with subject.serving(ntx, PLENTY, PLENTY) as worker:
        sequence = worker.sequence()
        rows = [sequence.feed(TOKENS[:70], 4), sequence.feed(TOKENS[70:76])]
        for part, token in zip(parts, TOKENS[76:], strict=True):
            vram, ram = subject.budgets(*part)
            plan = worker.replan(vram, ram)
            assert plan["vram_total_bytes"] <= vram
            assert plan["ram_total_bytes"] <= ram
            rows.append(sequence.decode([token]))
        sequence.close()
        worker.unload()
        assert_same_bits(generate(worker), subject.logits)
    assert_same_bits(np.concatenate(rows), subject.logits)


@one_model
def test_a_cancelled_prompt_leaves_the_caches_whole(ntx, subject):
    with subject.serving(ntx, *subject.budgets(0.2, 0.2)) as worker:
        for delay_s in (0, 0.003, 0.01, 0.03):
            with Worker(ntx) as leaver:
                leaver.begin(leaver.open()[0], chain(np.tile(OTHER_TOKENS, 3)), n_keep=0)
                time.sleep(delay_s)
            assert_same_bits(generate(worker), subject.logits)


@one_model
def test_skipped_layers_take_no_room(ntx, subject):
    skipping = "--skip-threshold", 0.001
    with subject.serving(ntx, PLENTY, PLENTY, *skipping) as worker:
        assert worker.placement()["expert_bytes"] == subject.expert_bytes / 3  # 2 at each end
        logits = generate(worker)
    with subject.serving(ntx, *subject.budgets(0.6, 0.2), *skipping) as worker:
        assert worker.placement()["expected_hits"]["vram"] == 1
        assert_same_bits(generate(worker), logits)


@one_model
def test_a_mixture_cannot_draft_for_itself(ntx, subject):
    assert_refused(ntx.run("plan", "-m", subject.path, "--self-spec"), "mixture of experts")
