"""End-to-end tests. Run them with scripts/test, or without a network with `python3 -m pytest`.

conftest.py has the fixtures. Files run in parallel, and support/parallel.py says how to keep tests
apart. NTX_SYSROOT points the set-up scripts and `ntx doctor` at a made-up /sys, /proc and /dev.
gpu/models.py lists the variables for large models, and these are the others:

CI                        if set, a missing program or template fails a test instead of skipping it
NTX_BUILD                 the build folder: build/
NTX_CONFIGURE_FLAGS       for configure; a folder that was configured by hand keeps its options
NTX_JOBS                  for make -j
NTX_LINT_NODES            states that clang's analyzer explores in a function: 225000
NTX_TEST_JOBS             tests at once: cores + 1, up to 8; 1 with arguments for pytest or a GPU
NTX_TEST_QUICK            1 runs only a few small cases of the kernels
NTX_TEST_CACHE            keeps Python packages, SmolLM2 and llama.cpp: ~/.cache/ntx-tests
NTX_LLAMA_BIN             llama.cpp's programs; else conda-forge's by micromamba, or those on PATH
NTX_LM_EVAL_PYTHON        a Python with lm-eval; else scripts/test installs serve/lm-eval.txt
NTX_TEST_MODEL_Q8_0       a local SmolLM2-135M-Instruct; likewise _F16 and _Q4_K_M
NTX_TEST_MODEL_QWEN2      a real model whose perplexity is compared; likewise _QWEN3, and _GRANITE
                          for hf:ibm-granite/granite-3.1-1b-a400m-instruct:F16
NTX_TEST_MODEL_TOOLS      a real model that can call tools, such as SmolLM2-1.7B-Instruct
NTX_SHARED                the folder whose data/ has tokenizer vectors and templates: ../shared
NTX_TEST_TEMPLATES        llama.cpp's models/templates/* and models/ggml-vocab-*; else downloaded
NTX_TEST_FUZZ_S           seconds for each fuzzer: 5. It keeps a bad input in build/address/
NTX_TEST_SOAK_S           seconds for the server's soak test: 15
NTX_TEST_KILL_ROUNDS      rounds of random kills: 200; NTX_TEST_KILL_SEED is their seed: 1
NTX_TEST_KERNEL           an unpacked linux-image-*-amd64 of Debian's for QEMU; else one is fetched
NTX_TEST_SYSTEMD          1 also boots the systemd units in that guest
"""

import os

# NumPy's idle threads spin, and would take the cores from the programs under test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
