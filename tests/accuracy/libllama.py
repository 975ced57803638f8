"""Runs a model, and its MTP block, in a libllama.so of llama.cpp f5e6915c2."""

import contextlib
from ctypes import (
    CDLL,
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_size_t,
    c_void_p,
)

import numpy as np

CONTEXT_MTP, FLASH_ATTENTION_OFF, DECODE = 1, 0, 1
FLOATS = POINTER(c_float)


# Only the fields that are set here have their names. The others keep their defaults.
class ModelParams(Structure):
    _fields_ = [
        ("_pointers", c_void_p * 2),
        ("_placement", c_int32 * 5),
        ("_more_pointers", c_void_p * 4),
        ("_switches", c_bool * 5),
        ("load_mtp", c_bool),
    ]


class ContextParams(Structure):
    _fields_ = [
        ("_sizes", c_int32 * 7),
        ("n_threads", c_int32),
        ("n_threads_batch", c_int32),
        ("ctx_type", c_int32),
        ("_types", c_int32 * 3),
        ("flash_attn_type", c_int32),
        ("_scaling", c_int32 * 7),
        ("_callbacks_to_samplers", c_void_p * 10),
        ("ctx_other", c_void_p),
    ]


class Embedding(Structure):
    _fields_ = [("data", FLOATS), ("n_rows", c_size_t), ("n_embd", c_size_t)]


SIGNATURES = {  # the result, then the arguments
    "model_default_params": [ModelParams],
    "model_load_from_file": [c_void_p, c_char_p, ModelParams],
    "model_free": [None, c_void_p],
    "context_default_params": [ContextParams],
    "init_from_model": [c_void_p, c_void_p, ContextParams],
    "free": [None, c_void_p],
    "set_embeddings_nextn": [None, c_void_p, c_bool, c_bool],
    "batch_ext_init": [c_void_p, c_void_p],
    "batch_ext_add_token": [c_int32, c_void_p, c_int32, c_int32],
    "batch_ext_set_pos": [c_bool, c_void_p, c_int32, POINTER(c_int32)],
    "batch_ext_set_output_logits": [c_bool, c_void_p, c_int32, c_bool],
    "batch_ext_set_embd_state": [c_bool, c_void_p, c_int32, Embedding],
    "batch_ext_free": [None, c_void_p],
    "process": [c_int32, c_void_p, c_int32, c_void_p],
    "get_logits": [FLOATS, c_void_p],
    "get_embeddings_nextn": [FLOATS, c_void_p],
}


class Library:
    """Has the functions of SIGNATURES as attributes."""

    def __init__(self, path):
        library = CDLL(path)
        for name, (result, *arguments) in SIGNATURES.items():
            function = library[f"llama_{name}"]
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    @contextlib.contextmanager
    def open(self, model, path, is_mtp=False, keeps_states=False, beside=None):
        """Yields a Context on the file at `path`, which the TinyModel `model` wrote."""
        loading, running = self.model_default_params(), self.context_default_params()
        loading.load_mtp, running.ctx_type = is_mtp, CONTEXT_MTP * is_mtp
        running.ctx_other = beside and beside.handle
        running.n_threads = running.n_threads_batch = 1
        # On the CPU it sums in halves, so it is the lesser reference.
        running.flash_attn_type = FLASH_ATTENTION_OFF
        weights = self.model_load_from_file(bytes(path), loading)
        assert weights, f"llama.cpp refuses {path}"
        handle = self.init_from_model(weights, running)
        assert handle
        self.set_embeddings_nextn(handle, bool(model.mtp) or is_mtp or keeps_states, is_mtp)
        yield Context(self, handle, model)
        self.free(handle)
        self.model_free(weights)


class Context:
    def __init__(self, library, handle, model):
        self.library, self.handle, self.model, self.n_tokens = library, handle, model, 0
        self.state_size = model.state_size()

    def feed(self, tokens, states=None):
        """Appends `tokens` and returns their logits. An MTP block takes a state for each."""
        llama, batch = self.library, self.library.batch_ext_init(self.handle)
        for row, token in enumerate(tokens):
            assert llama.batch_ext_add_token(batch, 0, int(token)) == row
            assert llama.batch_ext_set_pos(batch, row, byref(c_int32(self.n_tokens + row)))
            assert llama.batch_ext_set_output_logits(batch, row, True)
            if states is not None:
                state = Embedding(states[row].ctypes.data_as(FLOATS), 1, self.state_size)
                assert llama.batch_ext_set_embd_state(batch, row, state)
        assert llama.process(self.handle, DECODE, batch) == 0
        llama.batch_ext_free(batch)
        self.n_tokens += len(tokens)
        return copy_rows(llama.get_logits(self.handle), len(tokens), self.model.n_vocab)

    def states(self, n_tokens):
        """What the last `feed`, of that many tokens, left for an MTP block."""
        pointer = self.library.get_embeddings_nextn(self.handle)
        return copy_rows(pointer, n_tokens, self.state_size)


def copy_rows(pointer, *shape):
    return np.ctypeslib.as_array(pointer, shape).copy()
