"""SmolLM2-135M-Instruct: sensible text, and llama.cpp's perplexity."""

import hashlib
import re
from pathlib import Path

import pytest

from tests.support.llama import PERPLEXITY, run_llama_perplexity

# English prose that has not changed since 2007, and that Debian and Ubuntu always install.
TEXT = Path("/usr/share/common-licenses/GPL-3")
CHUNKS = ("-c", "512", "--chunks", "8")


@pytest.fixture(scope="module", params=["real_model", "real_model_q4_k_m"], ids=["Q8_0", "Q4_K_M"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def llama_perplexity(request, model, download_cache):
    """llama-perplexity is slow, so its output is kept under a digest of its input."""
    if not TEXT.exists():
        pytest.skip(f"no {TEXT}")
    digest = hashlib.sha256(model.read_bytes() + TEXT.read_bytes() + str(CHUNKS).encode())
    log = download_cache / f"llama-perplexity-{digest.hexdigest()[:16]}.log"
    if not log.exists():
        llama_cpp = request.getfixturevalue("llama_cpp")
        log.write_text(run_llama_perplexity(llama_cpp, "-m", model, "-f", TEXT, *CHUNKS))
    return float(re.search(PERPLEXITY, log.read_text())[1])


def test_perplexity_is_within_1_percent_of_llama_cpp(ntx, backend, model, llama_perplexity):
    command = ("perplexity", "-m", model, "-f", TEXT, *CHUNKS, "--backend", backend)
    perplexity = ntx.json(*command, timeout_s=600)["perplexity"]
    print(f"ntx {perplexity:.4f}, llama.cpp {llama_perplexity:.4f}")
    assert perplexity == pytest.approx(llama_perplexity, rel=0.01)


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("The capital of France is", " Paris"),
        ("Monday, Tuesday, Wednesday,", " Thursday, Friday"),
    ],
)
def test_greedy_text_is_sensible(ntx, backend, model, prompt, start):
    answer = ntx.json("run", "-m", model, "-p", prompt, "-n", 8, "--temp", 0, "--backend", backend)
    assert answer["text"].startswith(start)
