"""Under `scripts/test --sanitize` each target is fuzzed; other builds only replay its seeds."""

import os
import re
import shutil

from tests.fuzz import seeds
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
    assert result.returncode == 0, log[-6000:]
    print(f"\n{target}:", *re.findall(r"^#\d+\tDONE.*|^Done .*", log, re.MULTILINE), sep="\n")
    if shutil.which("llvm-symbolizer"):
        reached = set(re.findall(r"^COVERED_FUNC: .* (\w+) /", log, re.MULTILINE))
        assert must_reach - reached == set()


def test_gguf(ntx, tmp_path):
    must_reach = {"shards_untaken", "tokenizer_encode"}
    fuzz(ntx, tmp_path, "gguf", seeds.headers(tmp_path), must_reach, "-max_len=8192")


def test_ioserver(ntx, tmp_path):
    must_reach = {"region_reserve", "region_release", "on_read_done"}
    fuzz(ntx, tmp_path, "ioserver", seeds.ioserver_scripts(), must_reach, "-max_len=512")


def test_worker(ntx, tmp_path):
    model = seeds.small_model().write(tmp_path / "model.gguf")
    socket = ntx.run_dir / "ioserver.sock"
    words = f"--ioserver {socket} --backend cpu --threads 1 --vram 64M -c 256"
    must_reach = {"pass_eval", "pass_logits", "runner_replan", "runner_unload", "engine_cancel"}
    # Its caches grow from one input to the next, so leaks are looked for only at the end.
    flags = "-max_len=512", "-detect_leaks=0"
    with ntx.start(model, program="ntx-ioserver", stderr=None) as ioserver:
        try:
            assert wait_until(socket.exists, TIMEOUT_S)
            scripts, env = seeds.worker_scripts(), {"NTX_FUZZ_WORKER": words}
            fuzz(ntx, tmp_path, "worker", scripts, must_reach, *flags, env=env)
        finally:
            ioserver.terminate()
