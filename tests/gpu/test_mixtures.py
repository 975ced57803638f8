"""Mixtures larger than their budgets: the same bits, caches that adapt, and budgets that hold.

models.py names the variables that give the models. Each test prints its figures.
"""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.gpu.memory import watching
from tests.gpu.models import model_in
from tests.support.driver import assert_same_bits, serving

GIB = 1 << 30
BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
VRAM = int(float(os.environ.get("NTX_TEST_MIXTURE_VRAM_GIB", 8)) * GIB)
EACH_BUDGET = int(float(os.environ.get("NTX_TEST_MIXTURE_EACH_GIB", 16)) * GIB)
N_PROMPT, N_DECODED = 40, 8
DISK_GB_S = 2.1


def decode(ntx, model, n_tokens, *options):
    sizes = "-p", 0, "-n", n_tokens, "-r", 1
    return ntx.json("bench", "-m", model, "--backend", BACKEND, *sizes, *options, timeout_s=300)


def logits_and_choices(ntx, model, *options):
    """The same tokens twice, so that the second time finds other experts in the cache."""
    with serving(ntx, model, "--backend", BACKEND, "--cpu-share", 0, *options) as worker:
        n_vocab = worker.describe()["n_vocab"]
        tokens = np.random.default_rng(5).integers(n_vocab, size=N_PROMPT + N_DECODED)
        rows = []
        for sequence in (worker.sequence(), worker.sequence()):
            rows += [sequence.feed(tokens[:N_PROMPT], n_rows=2), sequence.decode(tokens[N_PROMPT:])]
        return np.concatenate(rows), worker.stats()["choices"]


def test_logits_equal_the_resident_ones(ntx, show):
    model = model_in("NTX_TEST_LARGE_30B_A3B")
    resident, resident_choices = logits_and_choices(ntx, model)
    cached, choices = logits_and_choices(ntx, model, "--vram", VRAM)
    show("choices, resident and cached", [resident_choices, choices])
    assert max(resident_choices.values()) == sum(resident_choices.values()) == sum(choices.values())
    assert choices["vram"] > 0 < choices["ram"]
    assert len(np.unique(resident, axis=0)) == 2 + N_DECODED
    assert_same_bits(cached, resident)


def test_a_long_prompt_takes_larger_passes_within_the_budget(ntx, show):
    model = model_in("NTX_TEST_LARGE_30B_A3B")

    def run(*options):
        with serving(ntx, model, "--backend", BACKEND, "--cpu-share", 0, *options) as worker:
            tokens = np.random.default_rng(5).integers(worker.describe()["n_vocab"], size=8300)
            return worker.sequence().feed(tokens, n_rows=4), worker.stats()["passes"]

    with watching(ntx, BACKEND == "cuda") as peaks:
        cached, n_passes = run("--vram", VRAM)
    resident, n_resident_passes = run()
    show("passes, cached and resident", [n_passes, n_resident_passes])
    assert n_passes < n_resident_passes
    assert peaks["vram"] <= VRAM
    assert_same_bits(cached, resident)


def test_the_cache_beats_fixed_experts_when_the_favourites_shift(ntx, show):
    command = model_in("NTX_TEST_LARGE_30B_A3B"), 256, "--vram", VRAM, "--routing", "skewed"
    cached, fixed = decode(ntx, *command), decode(ntx, *command, "--fixed-experts")
    show("skewed, cached", cached)
    show("skewed, fixed", fixed)
    cached_hits, fixed_hits = (run["experts"]["decode"]["hits"]["vram"] for run in (cached, fixed))
    assert 1 - fixed_hits >= 1.5 * (1 - cached_hits)
    if BACKEND == "cuda":  # on the CPU, computing is slower than a miss
        assert cached["decode_tok_s"] >= 1.5 * fixed["decode_tok_s"]


def disk_gb_s(path):
    """Of direct reads of the file's first 2 GiB, eight at a time."""
    piece_bytes, n_readers = 8 << 20, 8
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:

        def read(reader):
            buffer = mmap.mmap(-1, piece_bytes)
            offsets = range(reader * piece_bytes, 2 * GIB, n_readers * piece_bytes)
            return sum(os.preadv(file.fileno(), [buffer], offset) for offset in offsets)

        start_ns = time.monotonic_ns()
        with ThreadPoolExecutor(n_readers) as pool:
            return sum(pool.map(read, range(n_readers))) / (time.monotonic_ns() - start_ns)


def test_a_model_larger_than_ram_decodes_within_its_budgets(ntx, show):
    model = model_in("NTX_TEST_LARGE_235B_A22B")
    # Without --io direct a model that was just written would come from the page cache.
    options = "--vram", EACH_BUDGET, "--ram", EACH_BUDGET, "--io", "direct", "--routing", "uniform"
    with watching(ntx, has_gpu=BACKEND == "cuda") as peaks:
        bench = decode(ntx, model, 16, *options)
    read_gb = bench["experts"]["decode"]["storage_bytes_per_token"] / 1e9
    # A faster disk earns nothing: its reads are charged at the stated rate.
    ceiling = max(disk_gb_s(model), bench["storage_gb_s"])
    surcharge_s = max(read_gb / DISK_GB_S - read_gb / ceiling, 0)
    rate = 1 / (1 / bench["decode_tok_s"] + surcharge_s)
    show("larger than RAM", bench | {"peaks": peaks, "disk_gb_s": ceiling, "charged_tok_s": rate})
    assert 0 < read_gb <= 1.6
    assert rate >= 1
    if BACKEND == "cuda":  # on the CPU, the host holds both
        assert EACH_BUDGET / 2 < peaks["vram"] <= EACH_BUDGET
        assert EACH_BUDGET / 2 < peaks["host"] <= EACH_BUDGET + GIB  # the programs come on top
