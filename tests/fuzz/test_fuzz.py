"""Under `scripts/test --sanitize` each target is fuzzed; other builds only replay its seeds."""

import bisect
import os
import re
import shutil

import pytest

from tests.fuzz import requests, seeds
from tests.support.budgets import MIB, least_vram
from tests.support.build import IS_SANITIZED
from tests.support.places import BUILD
from tests.support.programs import TIMEOUT_S, wait_until

SECONDS = int(os.environ.get("NTX_TEST_FUZZ_S", "5"))


def fuzz(ntx, folder, target, inputs, must_reach, *flags, env=None):
    """`must_reach` are functions that show the inputs to get past the first checks."""
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, data in enumerate(inputs):
        (corpus / f"seed{number}").write_bytes(data)
    options = {"program": f"tests/fuzz/{target}", "env": env, "binary": True}
    if not IS_SANITIZED:
        ntx.ok(*sorted(corpus.iterdir()), **options)
        return

    flags += (f"-max_total_time={SECONDS}", "-timeout=60", "-print_coverage=1")
    flags += (f"-artifact_prefix={BUILD}/{target}-", "-print_funcs=0")
    result = ntx.run(*flags, corpus, timeout_s=SECONDS + TIMEOUT_S, **options)
    log = result.stderr.decode(errors="replace")
    assert result.returncode == 0, re.sub(r"(?m)^( *(UN)?COVERED_|#\d+\t).*\n", "", log)
    print(f"\n{target}:", *re.findall(r"^#\d+\tDONE.*|^Done .*", log, re.MULTILINE), sep="\n")
    if not shutil.which("llvm-symbolizer"):
        pytest.skip("no fault was found, but without llvm-symbolizer its reach is unknown")
    reached = set(re.findall(r"^COVERED_FUNC: .* (\w+) /", log, re.MULTILINE))
    assert must_reach - reached == set()


def test_gguf(ntx, tmp_path):
    must_reach = {"shards_untaken", "tokenizer_encode"}
    fuzz(ntx, tmp_path, "gguf", seeds.headers(tmp_path), must_reach, "-max_len=16384")


def test_api(ntx, tmp_path):
    must_reach = {"messages_read", "responses_read", "transcript_add_call", "should_stop"}
    env = {"NTX_FUZZ_MODEL": requests.write_model(tmp_path / "model.gguf")}
    fuzz(ntx, tmp_path, "api", requests.seeds(), must_reach, "-max_len=2048", env=env)


def test_ioserver(ntx, tmp_path):
    must_reach = {"region_reserve", "region_release", "on_read_done"}
    fuzz(ntx, tmp_path, "ioserver", seeds.ioserver_scripts(), must_reach, "-max_len=512")


def tight_vram(ntx, model, *options):
    """The model is smaller than the step of least_vram."""

    def works(size):
        return ntx.run("plan", "-m", model, *options, "--vram", size).returncode == 0

    enough = least_vram(ntx, model, *options)
    sizes = range(enough - MIB, enough + 1, MIB // 32)
    return sizes[bisect.bisect(sizes, False, key=works)]


@pytest.mark.parametrize("drafter", ["model", "self", "mtp"])
def test_worker(ntx, tmp_path, drafter):
    """Its VRAM is so tight that a growing KV cache moves weights, and its cache so small that
    sequences are evicted and prefixes spilled."""
    models = [seeds.small_model(n_layers=8, n_heads=1, ffn=384).write(tmp_path / "target.gguf")]
    words = "--backend cpu --threads 1 -c 256 --kv-size 384 --cache-ram 1M"
    must_reach = {"pass_eval", "pass_logits", "runner_replan", "engine_cancel", "weights_acquire"}
    if drafter == "model":
        models.append(seeds.small_model(n_layers=2, ffn=384).write(tmp_path / "draft.gguf"))
        vram = tight_vram(ntx, models[0], *words.split(), "--draft-model", models[1])
        words += " --draft-source 1"
    elif drafter == "mtp":
        models = [seeds.small_hybrid(n_layers=8, ffn=384).write(tmp_path / "hybrid.gguf")]
        vram = tight_vram(ntx, models[0], *words.split(), "--draft-model", "mtp")
        vram += MIB // 2  # the least budget has no room for guesses
        words += " --mtp on"
        must_reach |= {"schedule_delta_commit", "marks_choose"}
    else:
        words += " --self-spec --kv-type q8_0"
        vram = tight_vram(ntx, models[0], *words.split())
    socket = ntx.run_dir / "ioserver.sock"
    env = {"NTX_FUZZ_WORKER": f"--ioserver {socket} {words}", "NTX_FUZZ_VRAM": vram}
    must_reach |= {"runner_unload", "page_unshare"}
    # Its caches grow from one input to the next, so leaks are looked for only at the end.
    flags = "-max_len=512", "-detect_leaks=0"
    with ntx.start(*models, program="ntx-ioserver", stderr=None) as ioserver:
        try:
            assert wait_until(socket.exists, TIMEOUT_S)
            fuzz(ntx, tmp_path, "worker", seeds.worker_scripts(), must_reach, *flags, env=env)
        finally:
            ioserver.terminate()
