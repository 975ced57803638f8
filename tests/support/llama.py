"""Runs llama.cpp's programs."""

import os
import subprocess
import tempfile
from pathlib import Path

PERPLEXITY = r"Final estimate: PPL = (\S+) \+/- (\S+)"
FLUSH_LOG = Path(__file__).with_name("flush_log.c")


def run_llama_perplexity(llama_cpp, *options):
    """All that it prints, in which PERPLEXITY is found."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/flush_log.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, FLUSH_LOG], check=True)
        log = subprocess.check_output(
            [llama_cpp / "llama-perplexity", "--no-warmup", *options],
            env=os.environ | {"LD_PRELOAD": library},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    assert "Final estimate" in log, log
    return log
