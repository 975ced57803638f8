import hashlib
import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.text import vocabularies
from tests.text.libllama import Llama

QWEN_PACKAGE = "qwen-agent==0.0.34"  # from Qwen's makers; it holds the vocabulary of Qwen 1 to 3
QWEN_SHA256 = "195264f9c1880f60f23781805d69bb3ffadfe944b7b70358f7115a0dd4bc59b7"


@pytest.fixture(scope="session")
def llama(llama_cpp):
    for folder in (llama_cpp, llama_cpp.parent / "lib"):
        if (folder / "libllama.so").exists():
            return Llama(folder / "libllama.so")
    pytest.skip(f"no libllama.so beside {llama_cpp}")


@pytest.fixture
def tokenize(ntx):
    def run(model, text, *, bos=True, special=True):
        flags = ["--no-bos"] * (not bos) + ["--no-special"] * (not special)
        return json.loads(ntx.ok("tokenize", "-m", model, *flags, input=text).stdout)

    return run


@pytest.fixture
def entries(ntx):
    """Gives (ends generation, bytes) for each token of a model."""

    def run(model):
        lines = ntx.ok("vocab", model, program="tests/text/probe").stdout.split()
        return [(line[0] == "1", bytes.fromhex(line[1:])) for line in lines]

    return run


@pytest.fixture(scope="session")
def qwen2(download_cache, tmp_path_factory):
    path = download_cache / "qwen2-vocabulary.gguf"
    if path.exists():
        return path
    folder = tmp_path_factory.mktemp("qwen2")
    download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder
    if subprocess.call([sys.executable, "-m", "pip", *download, QWEN_PACKAGE]) != 0:
        pytest.skip(f"cannot download {QWEN_PACKAGE}")
    (package,) = folder.glob("*.whl")
    assert hashlib.sha256(package.read_bytes()).hexdigest() == QWEN_SHA256
    with zipfile.ZipFile(package) as wheel:
        values = vocabularies.from_tiktoken(wheel.read("qwen_agent/utils/qwen.tiktoken"))
    partial = path.with_suffix(f".{os.getpid()}")
    return vocabularies.write(partial, **values, pre="qwen2").rename(path)


@pytest.fixture
def real_vocabulary(request):
    """Gives the path of llama-spm, llama-bpe, gpt-2 or qwen2."""

    def find(name):
        if name == "qwen2":
            return request.getfixturevalue("qwen2")
        return request.getfixturevalue("shared") / "data" / "tokenizers" / f"{name}.gguf"

    return find
