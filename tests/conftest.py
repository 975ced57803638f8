"""The fixtures of every area. One that cannot be had here skips its tests and says why."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import places
from tests.support.build import HAS_CUDA
from tests.support.locks import locked
from tests.support.programs import Ntx
from tests.support.tiny import TinyModel

pytest_plugins = ["tests.support.parallel"]

REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    """NumPy's short-lived arrays then reuse their pages. The programs' heaps are left alone."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 << 20)
    mallopt(M_TRIM_THRESHOLD, 128 << 20)


@pytest.fixture
def ntx(tmp_path_factory):
    """Runs the programs, and afterwards fails the test if they left anything behind."""
    with Ntx(tmp_path_factory.mktemp("ntx")) as runner:
        yield runner


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def backend(request):
    """A value for --backend."""
    if request.param == "cuda":
        if not shutil.which("nvidia-smi") or subprocess.call(["nvidia-smi", "-L"]) != 0:
            pytest.skip("no NVIDIA GPU")
        if (places.BUILD / "Makefile").exists() and not HAS_CUDA:
            pytest.skip("ntx was built without CUDA")
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of TinyModel(), for tests that need just any model and do not change it."""
    return TinyModel().write(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not (places.SHARED / "data").is_dir():
        pytest.skip(f"no reference data in {places.SHARED}; NTX_SHARED names another folder")
    return places.SHARED


@pytest.fixture(scope="session")
def download_cache():
    """A folder that outlives the run."""
    places.CACHE.mkdir(parents=True, exist_ok=True)
    return places.CACHE


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's programs."""
    program = shutil.which("llama-perplexity", path=os.environ.get("NTX_LLAMA_BIN"))
    if not program:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("no llama.cpp: put micromamba or llama.cpp on PATH, or set NTX_LLAMA_BIN")
    return Path(program).resolve().parent


def ready_model(quant):
    path = os.environ.get(f"NTX_TEST_MODEL_{quant}")
    return path and Path(path).resolve(strict=True)


def pull(request, name):
    cache = request.getfixturevalue("download_cache") / "models"
    with Ntx(request.getfixturevalue("tmp_path_factory").mktemp("pull")) as runner:
        return Path(runner.ok("pull", name, env={"NTX_CACHE": cache}, timeout_s=900).stdout.strip())


@pytest.fixture(scope="session")
def real_model(request):
    """The path of SmolLM2-135M-Instruct in Q8_0."""
    return ready_model("Q8_0") or pull(request, REAL_MODEL)


@pytest.fixture(scope="session")
def real_model_f16(request):
    return ready_model("F16") or pull(request, f"{REAL_MODEL}:F16")


@pytest.fixture(scope="session")
def real_model_q4_k_m(request, download_cache):
    """The same model as llama-quantize writes it."""
    if path := ready_model("Q4_K_M"):
        return path
    quantize = request.getfixturevalue("llama_cpp") / "llama-quantize"
    source = request.getfixturevalue("real_model_f16")
    path = download_cache / f"{source.stem}-Q4_K_M.gguf"
    with locked(download_cache):
        if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
            partial = path.with_suffix(".partial")
            subprocess.run([quantize, source, partial, "Q4_K_M"], check=True)
            partial.rename(path)
    return path
