"""llama.cpp's tokenizer and samplers, through its C interface."""

import contextlib
import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
SILENCE = LOG_CALLBACK(lambda *_: None)


class ModelParams(ctypes.Structure):
    _fields_ = (("before", c_int64 * 8), ("vocab_only", c_bool), ("after", c_bool * 7))


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class Bias(ctypes.Structure):
    _fields_ = (("token", c_int32), ("bias", c_float))


# The result, then the arguments.
PROTOTYPES = {
    "log_set": (None, LOG_CALLBACK, c_void_p),
    "model_default_params": (ModelParams,),
    "model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "model_free": (None, c_void_p),
    "model_get_vocab": (c_void_p, c_void_p),
    "vocab_n_tokens": (c_int32, c_void_p),
    "vocab_is_eog": (c_bool, c_void_p, c_int32),
    "tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "token_to_piece": (c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool),
    "sampler_init_logit_bias": (c_void_p, c_int32, c_int32, POINTER(Bias)),
    "sampler_init_penalties": (c_void_p, c_int32, c_float, c_float, c_float),
    "sampler_init_top_k": (c_void_p, c_int32),
    "sampler_init_top_p": (c_void_p, c_float, c_size_t),
    "sampler_init_min_p": (c_void_p, c_float, c_size_t),
    "sampler_init_temp": (c_void_p, c_float),
    "sampler_accept": (None, c_void_p, c_int32),
    "sampler_apply": (None, c_void_p, POINTER(Candidates)),
    "sampler_free": (None, c_void_p),
}


class Llama:
    def __init__(self, path):
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in PROTOTYPES.items():
            function = getattr(library, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.log_set(SILENCE, None)

    @contextlib.contextmanager
    def vocabulary(self, path):
        params = self.model_default_params()
        params.vocab_only = True
        model = self.model_load_from_file(bytes(path), params)
        assert model, f"llama.cpp cannot load {path}"
        try:
            yield Vocabulary(self, self.model_get_vocab(model))
        finally:
            self.model_free(model)

    def probabilities(self, case):
        """Of each token, after the chain of samplers that llama.cpp's programs build."""
        n_vocab = len(case["logits"])
        array = np.array([(i, logit, 0) for i, logit in enumerate(case["logits"])], CANDIDATE)
        candidates = Candidates(array.ctypes.data, n_vocab, -1, False)
        for sampler in (
            self.sampler_init_logit_bias(n_vocab, 1, Bias(case["bias_token"], case["bias"])),
            self.sampler_init_penalties(64, case["repeat"], case["frequency"], case["presence"]),
            self.sampler_init_top_k(case["top_k"]),
            self.sampler_init_top_p(case["top_p"], 0),
            self.sampler_init_min_p(case["min_p"], 0),
            self.sampler_init_temp(case["temperature"]),
        ):
            for token in case["history"]:
                self.sampler_accept(sampler, token)
            self.sampler_apply(sampler, candidates)
            self.sampler_free(sampler)
        kept = array[: candidates.size]
        weights = np.zeros(n_vocab)
        weights[kept["id"]] = np.exp(kept["logit"].astype(float) - kept["logit"].max())
        return weights / weights.sum()


class Vocabulary:
    def __init__(self, llama, handle):
        self._llama, self._handle = llama, handle

    def tokenize(self, text, *, bos=True, special=True):
        data = text.encode()
        ids = (c_int32 * (3 * len(data) + 8))()
        count = self._llama.tokenize(self._handle, data, len(data), ids, len(ids), bos, special)
        assert count >= 0
        return ids[:count]

    def entries(self):
        """(ends generation, bytes) for each token."""
        piece = ctypes.create_string_buffer(1024)
        for token in range(self._llama.vocab_n_tokens(self._handle)):
            size = self._llama.token_to_piece(self._handle, token, piece, len(piece), 0, False)
            yield self._llama.vocab_is_eog(self._handle, token), piece[:size]
