"""The large models, which variables of the environment name. Random weights will do.

Nothing else may use the card, and the resident cases need one that holds the whole model.

NTX_TEST_LARGE_70B, NTX_TEST_LARGE_70B_Q6_K       a Llama 70B in Q4_K_M, and in Q6_K
NTX_TEST_LARGE_1B                                 a 1B with its vocabulary
NTX_TEST_LARGE_8B                                 a Llama 8B in Q8_0
NTX_TEST_LARGE_VRAM_GIB, NTX_TEST_LARGE_RAM_GIB   their budgets: 24 and 12
NTX_TEST_LARGE_30B_A3B                            Qwen3-30B-A3B in Q4_K_M
NTX_TEST_MIXTURE_VRAM_GIB                         its budget: 8
NTX_TEST_LARGE_235B_A22B                          36 layers of Qwen3-235B-A22B in Q4_K_M, on a disk
NTX_TEST_MIXTURE_EACH_GIB                         its --vram and its --ram: 16
NTX_TEST_LARGE_FLASH_NEXT                         Flash-Next in Q2_0 with even routing, on a disk
NTX_TEST_LARGE_GLM_5, ..._GLM_5_FLASH             some layers of GLM-5.2 and GLM-5.3-Flash, likewise
NTX_TEST_LARGE_DEEPSEEK_V4                        and of DeepSeek-V4-Flash
NTX_TEST_STORAGE_SCALE                            a factor on test_storage.py's sizes: 1
NTX_TEST_LLAMA_BENCH                              llama.cpp's, as for scripts/compare.py
NTX_TEST_LARGE_27B                                Qwen3.8-27B in Q4_K_M, with its MTP layer
NTX_TEST_HYBRID_VRAM_GIB                          its budget: 12
NTX_TEST_SPEC_TARGET, NTX_TEST_MODEL_Q8_0         SmolLM2-1.7B-Instruct and the 135M, in Q8_0
NTX_TEST_SPEC_VRAM                                their budget: 1200M
NTX_TEST_LARGE_CONTEXT                            the long prompt's length
NTX_TEST_TRACE                                    where to keep the 70B's trace
NTX_TEST_LARGE_BACKEND                            cuda, or cpu to try the tests on a small model
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest


def model_in(variable):
    """The model in the variable, linked into a folder of its own, where no smaller one drafts for
    it unasked. Without one, the test skips."""
    path = Path(os.environ.get(variable) or pytest.skip(f"{variable} names no model")).absolute()
    folder = Path(tempfile.mkdtemp(prefix="ntx-model-"))
    atexit.register(shutil.rmtree, folder)
    folder.chmod(0o755)  # some tests run as another user
    shards = path.name.split("-00001-of-")[0] + "-0"
    for each in path.parent.iterdir():
        if each == path or each.name.startswith(("mtp-", shards)):
            (folder / each.name).symlink_to(each)
    return str(folder / path.name)
