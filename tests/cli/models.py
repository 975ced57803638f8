"""Models whose behaviour is known in advance."""

import dataclasses

import gguf
import numpy as np
from gguf import GGUFValueType, TokenType

from tests.support.tensors import finish_with_hole
from tests.support.tiny import FIRST_BYTE, MIN_VOCAB, TinyModel

N_VOCAB = 320
# RMSNorm turns a one-hot embedding into this, which is then the scripted token's logit.
SCRIPTED_LOGIT = (1 / N_VOCAB + 1e-5) ** -0.5


@dataclasses.dataclass(frozen=True)
class Control:
    name: str


def byte_tokens(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def write_scripted(path, script, n_padding=0, metadata=None):
    """A model that says `script` over and over, whatever the prompt. Returns the script's ids.

    An entry is a new token's text, a Control, or an id; none may occur twice. The layers add
    nothing, so the output matrix alone maps each token to the next. The tokenizer lacks the last
    `n_padding` ids.
    """
    texts, types = map(list, zip(*TinyModel(n_vocab=N_VOCAB).vocabulary(), strict=True))
    ids = []
    for token, entry in enumerate(script, MIN_VOCAB):
        ids.append(entry if isinstance(entry, int) else token)
        if isinstance(entry, Control):
            texts[token], types[token] = entry.name, TokenType.CONTROL
        elif isinstance(entry, str):
            texts[token] = entry.replace(" ", "▁")
    assert len(set(ids)) == len(ids)
    successors = np.full(N_VOCAB, ids[0])
    successors[ids[:-1]] = ids[1:]

    n_tokens = N_VOCAB - n_padding
    vocabulary = {
        "tokenizer.ggml.tokens": texts[:n_tokens],
        "tokenizer.ggml.scores": [0.0] * n_tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in types[:n_tokens]],
    }
    tensors = {
        "token_embd.weight": np.eye(N_VOCAB),
        "blk.0.attn_output.weight": np.zeros((N_VOCAB, 64)),
        "blk.0.ffn_down.weight": np.zeros((N_VOCAB, 64)),
        "output_norm.weight": np.ones(N_VOCAB),
        "output.weight": np.eye(N_VOCAB)[:, successors],
    }
    shape = {"n_layers": 1, "hidden": N_VOCAB, "ffn": 64, "n_heads": 1, "n_kv_heads": 1}
    TinyModel(
        **shape,
        head_size=64,
        n_vocab=N_VOCAB,
        metadata=vocabulary | (metadata or {}),
        tensors=tensors,
    ).write(path)
    return ids


def write_hollow(path, n_layers, **fields):
    """A model of 15 MiB a layer whose weights are a hole: slow to load, but quick to make."""
    model = TinyModel(n_layers=1, hidden=512, ffn=2048, n_heads=8, type="F32", **fields)
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (model.all_metadata() | {"llama.block_count": n_layers}).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        if key != "general.architecture":
            writer.add_key_value(key, value, kind)
    size = writer.data_alignment
    for name, tensor in model.all_tensors().items():
        for alias in dict.fromkeys(name.replace("blk.0", f"blk.{n}") for n in range(n_layers)):
            writer.add_tensor_info(alias, tensor.data.shape, tensor.data.dtype, tensor.data.nbytes)
            size += tensor.data.nbytes
    return finish_with_hole(writer, path, size)
