"""Runs llama.cpp's programs."""

import subprocess

PERPLEXITY = r"Final estimate: PPL = (\S+) \+/- (\S+)"


def run_llama_perplexity(llama_cpp, *options):
    """All that it prints, in which PERPLEXITY is found.

    Its log is written by a thread that it does not wait for, so a busy machine can lose the end.
    """
    for _ in range(4):
        command = [llama_cpp / "llama-perplexity", *options]
        log = subprocess.check_output(
            command, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        if "Final estimate" in log:
            return log
    raise AssertionError(f"llama-perplexity gave no estimate:\n{log}")
