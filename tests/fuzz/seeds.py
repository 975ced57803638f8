"""Where the fuzzers start: valid inputs, with the words of peer.h for the daemons."""

import struct

import gguf

from tests.support.tiny import MIN_VOCAB, TinyModel, write_gguf

SEND, WAIT, OWN, SCRIBBLE, HANG_UP = (bytes([action]) for action in range(5))
PAGE = 4096


def small_model(**options):
    shape = {"hidden": 32, "ffn": 64, "n_heads": 2, "n_kv_heads": 1, "n_vocab": MIN_VOCAB + 1}
    return TinyModel(**shape | options)


def small_hybrid(**options):
    layers = {"n_layers": 2, "attention_interval": 2, "mtp": "inside"}
    heads = {"n_key_heads": 1, "n_value_heads": 1}
    return small_model(**{"architecture": "qwen35"} | layers | heads | options)


def headers(folder):
    def vocabulary(kind, tokens, **more):
        entries = {"model": kind, "tokens": tokens, "token_type": [2, 3, 3, 4, 1, 1, 1, 1]} | more
        return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}

    pieces = ["<unk>", "<s>", "</s>", "cat", "t", "h", "th"]
    by_score = vocabulary("llama", [*pieces, "▁"], scores=[-1.0] * 8)
    by_merge = vocabulary("gpt2", [*pieces, "Ġ"], scores=None, merges=["t h"], pre="llama-bpe")
    yarn = {"rope_scale": 4, "yarn_ctx_size": 64}
    models = (
        small_model(n_layers=1, metadata=by_score, rope_freqs=True),
        small_model(n_layers=2, metadata=by_merge, tied=True, type="F16", rope_scale=2),
        small_model(architecture="gpt-oss", n_experts=2, metadata=by_score, **yarn),
        small_model(architecture="granite", n_layers=1, joined=("attn_qkv",), metadata=by_score),
        small_hybrid(architecture="qwen35moe", n_experts=2, metadata=by_score),
    )
    path = folder / "seed.gguf"
    for model in models:
        write_gguf(path, model.all_metadata(), model.all_tensors(), alignment=64)
        yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def words(*values):
    def encode(value):
        if -16 <= value < 0xA0:
            return bytes([value if value >= 0 else 0xDF - value])
        if value % PAGE == 0 and value < 32 * PAGE:
            return bytes([0xA0 + value // PAGE])
        return b"\xf0" + struct.pack("<I", value)

    return b"".join(map(encode, values))


def send(kind, *fields, times=1):
    return SEND + words(2 + len(fields), kind, times - 1, *fields)


def ioserver_scripts():
    describe, source, new, free, read = range(1, 6)
    regions = send(new, 4 * PAGE, 0, 0) + send(new, PAGE, 0, 1) + WAIT
    reads = send(read, 0, 0, PAGE, 0, PAGE, 0, 2 * PAGE, 1, times=3)
    last_page = send(read, 0, 1, 5 << 20, 0, 0, 0, PAGE)
    yield send(describe) + send(source, 0)
    yield regions + reads + last_page + OWN + words(1, 1) + send(free, 0) + WAIT + send(free, 1)
    yield regions + reads + OWN + words(0, 0) + send(new, PAGE, times=3) + HANG_UP
    yield regions + send(read, 0, 0, 0, 0, 0, 0, PAGE, times=200) + OWN + words(0, 0) + reads * 20
    yield send(describe) + SCRIBBLE + words(4, 2000)
    gather, room = 8, send(new, (1 << 20) + 4 * PAGE, 0, 1) + WAIT
    rows = send(gather, 0, 0, PAGE - 1, 0, 90, 150)
    yield room + rows + OWN + words(0, 0) + send(free, 0) + WAIT
    yield room + rows + OWN + words(1, 1) + rows + HANG_UP


def worker_scripts():
    describe, stats, cancel, loaded, open_, close, step, replan, _measure, unload = range(1, 11)
    root, no_commit, rows_at, logits_at = -1, -2, 4 * PAGE, 8 * PAGE

    def fill(at, n_pairs, first, growth):
        return OWN + words(at, n_pairs, *first, *growth)

    def evaluate(sequence, commit, n_nodes, n_rows, n_top, n_guesses=0, is_for_mtp=0):
        fields = n_nodes, 0, n_guesses, n_nodes, is_for_mtp, n_rows, rows_at, n_top, 1, logits_at
        return send(step, sequence, commit, *fields)

    rows = fill(rows_at, 2, (0, 1), (2, 2))
    chain, fan = (fill(0, 150, (5, root), (1, growth)) + rows for growth in (1, 0))
    opening = send(open_) + WAIT
    prompt = chain + opening + evaluate(0, root, 70, 1, 4) + WAIT
    yield send(describe) + send(stats) + send(loaded) + send(unload) + send(loaded)
    yield prompt + evaluate(0, 69, 1, 1, 0) + WAIT + send(close, 0) + prompt
    yield fan + opening + evaluate(0, root, 9, 4, 2, 9) + WAIT + evaluate(0, 3, 2, 2, 0, 2)
    yield prompt + evaluate(0, 69, 1, 1, 4, 1, is_for_mtp=1) + WAIT + evaluate(0, root, 5, 2, 1, 4)
    yield prompt + evaluate(0, no_commit, 0, 2, 3) + WAIT + evaluate(0, 20, 0, 0, 0)
    yield chain + opening + evaluate(0, root, 100, 1, 1) + send(cancel, 1) + WAIT + send(close, 0)
    yield chain + opening + evaluate(0, root, 100, 1, 1) + HANG_UP
    crowd = send(open_, 0, 0, 1, times=2) + send(open_, times=2) + WAIT
    yield chain + crowd + b"".join(evaluate(i, root, 110, 1, 1) + WAIT for i in range(4))
    # A prefix is shared with an open sequence; then it is pushed out, and found again.
    same = fill(0, 150, (5, root), (0, 1)) + fill(2 * PAGE, 50, (5, 5), (0, 0)) + opening
    same += evaluate(0, root, 100, 0, 0) + WAIT + evaluate(0, 99, 0, 0, 0) + WAIT
    finding = send(open_, 90, 2 * PAGE) + WAIT
    yield same + finding + evaluate(1, root, 2, 0, 0) + evaluate(0, root, 2, 0, 0)
    marked = fill(3 * PAGE, 1, (30, 70), (0, 0)) + send(open_, 90, 2 * PAGE, 0, 0, 2, 3 * PAGE)
    marked += WAIT + evaluate(1, root, 20, 0, 0) + WAIT + send(close, 1) + WAIT
    yield same + send(close, 0) + marked + finding + evaluate(2, root, 2, 0, 0) + WAIT
    pushing = b"".join(opening + evaluate(i, root, 150, 0, 0) + WAIT for i in (1, 2))
    yield same + send(close, 0) + chain + pushing + send(close, 1) + WAIT + finding
    yield chain + send(open_, 0, 0, 0, 1) + WAIT + evaluate(0, root, 5, 2, 3)
    yield prompt + send(replan, -1, -1, 0, 0) + evaluate(0, 69, 1, 1, 1) + WAIT
    yield send(replan, -1, -1, 64 << 20, 0) + prompt
    yield send(stats) + SCRIBBLE + words(0, 2000)
