"""Remakes granite.routing with a build of llama.cpp f5e6915c2.

python3 -m tests.worker.record_routing PATH/libllama.so MODEL.gguf TEXT ...

It holds the experts that hf:ibm-granite/granite-3.1-1b-a400m-instruct:F16 chose for the first 384
tokens of each text: a little-endian word for each token and layer, with a bit for each expert. The
texts were docs/architecture.md, gpuworker/pass/dispatch.c, GnuPG's help.de.txt without its
comments, and the GPL 3.
"""

import sys
from ctypes import CDLL, CFUNCTYPE, c_bool, c_char_p, c_int32, c_size_t, c_void_p, cast
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.accuracy.libllama import Context, Library

N_TOKENS, N_LAYERS, N_EXPERTS, N_CHOICES = 384, 24, 32, 8
RANKING = b"ffn_moe_argsort-"  # and the layer: each token's experts, the best first
CALLBACK_AT = 4  # cb_eval, in pointers after flash_attn_type


def tokenize(library, weights, text):
    library.llama_model_get_vocab.restype = c_void_p
    vocabulary = c_void_p(library.llama_model_get_vocab(c_void_p(weights)))
    tokens = (c_int32 * len(text))()
    count = library.llama_tokenize(vocabulary, text, len(text), tokens, len(text), False, False)
    assert count >= N_TOKENS
    return tokens[:N_TOKENS]


def record(library_path, weights, text):
    llama, library = Library(library_path), CDLL(library_path)
    library.ggml_get_name.restype = c_char_p
    masks = np.zeros((N_TOKENS, N_LAYERS), "<u4")

    @CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
    def on_tensor(tensor, is_asking, _):
        name = library.ggml_get_name(c_void_p(tensor))
        if is_asking:
            return name.startswith(RANKING)
        ranks = np.zeros((N_TOKENS, N_EXPERTS), np.int32)
        data, size = c_void_p(ranks.ctypes.data), c_size_t(ranks.nbytes)
        library.ggml_backend_tensor_get(c_void_p(tensor), data, c_size_t(0), size)
        masks[:, int(name[len(RANKING) :])] = (1 << ranks[:, :N_CHOICES].astype(np.uint32)).sum(1)
        return True

    running = llama.context_default_params()
    running.n_threads = running.n_threads_batch = 1
    running._rest[CALLBACK_AT] = cast(on_tensor, c_void_p)
    handle = llama.init_from_model(weights, running)
    Context(llama, handle, SimpleNamespace(n_vocab=1)).feed(tokenize(library, weights, text))
    llama.free(handle)
    assert masks.all()
    return masks.tobytes()


def main(library_path, model_path, *text_paths):
    llama = Library(library_path)
    weights = llama.model_load_from_file(model_path.encode(), llama.model_default_params())
    traces = [record(library_path, weights, Path(path).read_bytes()) for path in text_paths]
    Path(__file__).with_name("granite.routing").write_bytes(b"".join(traces))


if __name__ == "__main__":
    main(*sys.argv[1:])
