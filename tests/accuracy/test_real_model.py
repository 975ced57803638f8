"""SmolLM2-135M-Instruct: sensible text, and llama.cpp's perplexity. Other models on request."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import gguf
import pytest

from tests.support.llama import PERPLEXITY, run_llama_perplexity

# English prose that has not changed since 2007, and that Debian and Ubuntu always install.
TEXT = Path("/usr/share/common-licenses/GPL-3")
CHUNKS = ("-c", "512", "--chunks", "8")


@pytest.fixture(scope="module", params=["real_model", "real_model_q4_k_m"], ids=["Q8_0", "Q4_K_M"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def check_perplexity(request, ntx, backend, download_cache):
    if not TEXT.exists():
        pytest.skip(f"no {TEXT}")

    def llama_perplexity(model, chunks):
        """llama-perplexity is slow, so its output is kept under a digest of its input."""
        with model.open("rb") as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 20):
                digest.update(block)
        digest.update(TEXT.read_bytes() + str(chunks).encode())
        log = download_cache / f"llama-perplexity-{digest.hexdigest()[:16]}.log"
        if not log.exists():
            llama_cpp = request.getfixturevalue("llama_cpp")
            log.write_text(run_llama_perplexity(llama_cpp, "-m", model, "-f", TEXT, *chunks))
        return float(re.search(PERPLEXITY, log.read_text())[1])

    def check(model, chunks=CHUNKS, options=()):
        theirs = llama_perplexity(model, chunks)
        command = ("perplexity", "-m", model, "-f", TEXT, *chunks, "--backend", backend)
        ours = ntx.json(*command, *options, timeout_s=600)["perplexity"]
        print(f"ntx {ours:.4f}, llama.cpp {theirs:.4f}")
        assert ours == pytest.approx(theirs, rel=0.01)
        return ours

    return check


def test_perplexity_is_within_1_percent_of_llama_cpp(check_perplexity, model):
    check_perplexity(model)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("matmul", ["int8", "f16"])
def test_perplexity_on_either_kind_of_tensor_core(check_perplexity, model, matmul):
    check_perplexity(model, options=("--matmul", matmul))


def named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no model")
    return Path(os.environ[variable]).resolve(strict=True)


@pytest.mark.parametrize("variable", ["NTX_TEST_MODEL_QWEN2", "NTX_TEST_MODEL_QWEN3"])
def test_perplexity_of_qwen(check_perplexity, variable):
    """Meant for GGUF files of Qwen/Qwen2.5-0.5B-Instruct and Qwen/Qwen3-0.6B."""
    check_perplexity(named_by(variable))


def test_perplexity_of_granite(ntx, backend):
    """Of hf:ibm-granite/granite-3.1-1b-a400m-instruct:F16. The figure is llama.cpp f5e6915c2's."""
    options = "-m", named_by("NTX_TEST_MODEL_GRANITE"), "-f", TEXT, "-c", 512, "--chunks", 4
    ours = ntx.json("perplexity", *options, "--backend", backend, timeout_s=600)["perplexity"]
    print(f"ntx {ours:.4f}")
    assert ours == pytest.approx(2.0646, rel=0.01)


def rewrite_as_qwen2(path):
    """In place, since both names have five letters. Only the pairs that RoPE turns differ."""
    reader = gguf.GGUFReader(path, "r+")
    head_size = reader.fields["llama.attention.key_length"].contents()
    reader.fields["general.architecture"].parts[-1][:] = list(b"qwen2")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            field.parts[1][:5] = list(b"qwen2")
    for tensor in reader.tensors:
        if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            pairs = tensor.data.reshape(-1, head_size // 2, 2, tensor.data.shape[1])
            tensor.data[:] = pairs.swapaxes(1, 2).reshape(tensor.data.shape)
    reader.data.flush()


@pytest.fixture(scope="module")
def real_model_as_qwen2(real_model, download_cache):
    path = download_cache / f"{real_model.stem}-as-qwen2.gguf"
    if not path.exists() or path.stat().st_mtime < real_model.stat().st_mtime:
        partial = shutil.copyfile(real_model, path.with_suffix(f".{os.getpid()}"))
        rewrite_as_qwen2(partial)
        partial.rename(path)
    return path


def test_trained_weights_in_the_form_of_qwen2(check_perplexity, real_model_as_qwen2):
    # With the wrong pairs turning it would be in the hundreds.
    assert check_perplexity(real_model_as_qwen2, ("-c", "512", "--chunks", "1")) < 30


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
