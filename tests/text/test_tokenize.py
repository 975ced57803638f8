"""`ntx tokenize` against llama.cpp's vectors, against llama.cpp itself, and on bad input."""

import json
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from tests.hub.repository import split_on, tokenizer_json
from tests.support.build import IS_SANITIZED
from tests.support.programs import assert_refused
from tests.text.vocabularies import (
    SPECIALS,
    byte_level,
    gemma4,
    random_text,
    relabel,
    sentencepiece,
    write,
)

SEPARATOR = b"\n__ggml_vocab_test__\n"
REAL = ("llama-spm", "llama-bpe", "gpt-2", "qwen2")
# Each with the other names that llama.cpp 9222 gives the same meaning.
ALIASES = {
    "default": "",
    "falcon": "",
    "gpt-2": "phi-2 gigachat mellum mpt olmo trillion exaone4 a.x-4.0 granite-docling jais",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen megrez stablelm2 hunyuan kormo grok-2 solar-open "
    "bailingmoe bailingmoe2 llada-moe",
    "qwen35": "",
    "bloom": "poro-chat gpt3-finnish",
    "viking": "",
    "seed-coder": "",
    "tekken": "",
    "gpt-4o": "llama4 minimax-m2 kanana2",
    "deepseek-coder": "",
    "deepseek-llm": "",
    "deepseek-v3": "joyai-llm hunyuan-dense",
}
FAMILIES = (*ALIASES, "kimi-k2")


def cased_words(ending, number, after_symbols, but=""):
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{w}{ending}" for w in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    )
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*"
    return "|".join((*words, number, symbols, r"\s*[\r\n]+|\s+(?!\S)|\s+"))


ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
MAKERS_PATTERNS = {
    "gpt-4o": cased_words(ENDING, r"\p{N}{1,3}", r"\r\n/"),
    "tekken": cased_words("", r"\p{N}", r"\r\n/"),
    "kimi-k2": r"\p{Han}+|" + cased_words(ENDING, r"\p{N}{1,3}", r"\r\n", r"&&[^\p{Han}]"),
}
TEXT = random_text(seed=1, n_parts=6000)
RUNS = "aaaa    1111\n\n\n\n"
SMALL = {"bpe": byte_level(RUNS), "spm": sentencepiece(RUNS), "gemma4": gemma4(RUNS)}


@pytest.fixture(scope="module")
def made_bpe(tmp_path_factory):
    return write(tmp_path_factory.mktemp("made") / "bpe.gguf", **byte_level(TEXT))


@pytest.fixture
def small(tmp_path):
    """Writes one of SMALL with some keys changed; None removes one."""
    return lambda kind, **changes: write(tmp_path / "small.gguf", **SMALL[kind] | changes)


@pytest.fixture
def assert_as_llama_cpp(llama, tokenize):
    def check(model, *texts):
        with llama.vocabulary(model) as reference:
            for text in texts:
                for options in ({}, {"bos": False, "special": False}):
                    expected = reference.tokenize(text, **options)
                    assert tokenize(model, text, **options) == expected, (model.name, options)

    return check


@pytest.mark.parametrize("name", REAL)
def test_vectors(shared, real_vocabulary, tokenize, name):
    stem = shared / "data" / "tokenizers" / name
    cases = stem.with_suffix(".inp").read_bytes().split(SEPARATOR)[:-1]
    lines = stem.with_suffix(".out").read_text().splitlines()
    assert len(cases) == len(lines) > 40
    for case, line in zip(cases, lines, strict=True):
        ids = tokenize(real_vocabulary(name), case, bos=False, special=False)
        assert ids == [int(word) for word in line.split()], case


@pytest.mark.parametrize(
    ("name", "end"),
    [("qwen35", b"<|im_end|>"), ("gemma-4", b"<eos>"), ("refact", b"<|endoftext|>")],
)
def test_vectors_of_the_newer_families(tokenize, name, end):
    """A control token ends each case, so that the large vocabulary is loaded only twice."""
    path = Path(os.environ.get("NTX_TEST_TEMPLATES", ""), f"ggml-vocab-{name}.gguf")
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"set NTX_TEST_TEMPLATES to a folder that has {path.name}")
    text = Path(f"{path}.inp").read_bytes()
    cases = text.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(cases) == len(lines) > 40
    (end_id,) = tokenize(path, end, bos=False)
    expected = [int(word) for line in lines for word in [*line.split(), end_id]]
    assert tokenize(path, end.join([*cases, b""]), bos=False) == expected


def test_llama_3_groups_digits_and_looks_up_whole_words(real_vocabulary, tokenize):
    model = real_vocabulary("llama-bpe")
    expected = [3923, 374, 220, 8765, 18, 10, 15831, 30]
    assert tokenize(model, "What is 3333+777?") == [128000, *expected]
    assert tokenize(model, " Việt", bos=False) == [101798]


@pytest.mark.parametrize("name", REAL)
def test_real_vocabularies_on_random_text(real_vocabulary, assert_as_llama_cpp, name):
    assert_as_llama_cpp(real_vocabulary(name), random_text(seed=2, n_parts=6000))


def test_smollm2(real_model, assert_as_llama_cpp):
    # Its vocabulary lacks some control bytes. llama.cpp drops those in silence, and we refuse them.
    text = "".join(c for c in TEXT if c >= " " or c in "\t\r\n")
    assert_as_llama_cpp(real_model, f"<|im_start|>user\n{text}<|im_end|>")


def test_synthetic_models(shared, tmp_path, assert_as_llama_cpp):
    model = tmp_path / "synthetic.gguf"
    tool = shared / "tools" / "synth_gguf.py"
    subprocess.run([sys.executable, tool, "tiny", "Q8_0", model, "--layers", "1"], check=True)
    assert_as_llama_cpp(model, "Hello w300 <s> 世界")


@pytest.mark.parametrize("name", REAL[:3])
def test_pieces_and_end_tokens(real_vocabulary, llama, entries, name):
    with llama.vocabulary(real_vocabulary(name)) as reference:
        assert entries(real_vocabulary(name)) == list(reference.entries())


@pytest.mark.parametrize("kind", ["bpe", "spm"])
def test_end_tokens_are_known_by_spelling(small, entries, kind):
    ends = ["<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"]
    tokens = [*SMALL[kind]["tokens"], *ends, "<|start_header_id|>"]
    model = small(kind, tokens=tokens, token_type=None, scores=None)
    found = [token for token, (is_end, _) in zip(tokens, entries(model), strict=True) if is_end]
    assert found == ["</s>", "<|eot_id|>", "<|im_end|>", *ends]


QWEN = "endoftext im_start fim_prefix fim_middle fim_suffix fim_pad repo_name file_sep"
HARMONY = "startoftext endoftext return constrain channel start end message call reserved_200000"


@pytest.mark.parametrize(
    ("pre", "names", "eos", "ends"),
    [
        ("qwen2", QWEN, "endoftext", "endoftext fim_pad repo_name file_sep"),
        ("gpt-4o", HARMONY, "return", "endoftext return call"),
    ],
)
def test_the_special_tokens_of_a_family(small, llama, entries, tokenize, pre, names, eos, ends):
    names, first = names.split(), len(SMALL["bpe"]["tokens"])
    added = [f"<|{name}|>" for name in names]
    model = small(
        "bpe",
        pre=pre,
        tokens=SMALL["bpe"]["tokens"] + added,
        token_type=SMALL["bpe"]["token_type"] + [int(TokenType.CONTROL)] * len(added),
        bos_token_id=first,
        eos_token_id=first + names.index(eos),
    )
    table, text = entries(model), "a".join(added)
    assert [n for n, (end, _) in zip(names, table[first:], strict=True) if end] == ends.split()
    with llama.vocabulary(model) as reference:
        assert table == list(reference.entries())
        assert tokenize(model, text) == reference.tokenize(text)
    assert max(tokenize(model, text, special=False)) < first


def where_llama_cpp_is_right(family):
    if family in MAKERS_PATTERNS:  # it sees case only in ASCII
        return TEXT.encode("ascii", "ignore").decode()
    if family in ("deepseek-llm", "deepseek-coder"):  # its ranges never match a space outside ASCII
        return "".join(c for c in TEXT if c.isascii() or not c.isspace())
    return TEXT.replace("~", "") if family == "deepseek-v3" else TEXT  # no symbol to build 9222


@pytest.mark.parametrize("family", ALIASES)
def test_pre_tokenizers_as_llama_cpp(made_bpe, tmp_path, assert_as_llama_cpp, family):
    for name in (family, *ALIASES[family].split()):
        model = relabel(made_bpe, tmp_path / f"{name}.gguf", name)
        assert_as_llama_cpp(model, where_llama_cpp_is_right(family))


@pytest.mark.parametrize(
    ("name", "like"),
    [
        *[("pixtral", "tekken"), ("mellum2", "smollm"), ("hy_v4", "deepseek-v3")],
        *[("glm4", "llama-bpe"), ("glm5", "llama-bpe"), ("talkie", "gpt-4o")],
        *[("f2llmv2", "qwen2"), ("domyn-edge", "qwen2")],
    ],
)
def test_names_that_later_builds_of_llama_cpp_define(made_bpe, tmp_path, tokenize, name, like):
    ours, theirs = (relabel(made_bpe, tmp_path / f"{pre}.gguf", pre) for pre in (name, like))
    assert tokenize(ours, TEXT, bos=False) == tokenize(theirs, TEXT, bos=False)


def test_an_unknown_pre_tokenizer_is_named(ntx, small):
    result = ntx.run("tokenize", "-m", small("bpe", pre="new-pre"))
    assert_refused(result, "small.gguf", '"new-pre"', *FAMILIES)


def test_llama_3_is_known_without_its_pre_tokenizer(ntx, real_vocabulary, tmp_path, tokenize):
    original, bare = real_vocabulary("llama-bpe"), tmp_path / "bare.gguf"
    bare.write_bytes(original.read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.xxx"))
    assert tokenize(bare, TEXT) == tokenize(original, TEXT)
    assert ntx.ok("tokenize", "-m", bare).stderr == ""


@pytest.mark.parametrize("name", MAKERS_PATTERNS)
def test_words_are_cut_by_their_makers_patterns(made_bpe, tmp_path, tokenize, name):
    """llama.cpp's are not, outside ASCII."""
    values = byte_level(TEXT)
    known = set(values["tokens"])
    merges = [pair for pair in map(str.split, values["merges"]) if known.issuperset(pair)]
    description = tokenizer_json(
        values["tokens"],
        merges,
        [],
        pre_tokenizer=split_on(MAKERS_PATTERNS[name]),
        model={"ignore_merges": name == "tekken"},
    )
    text = TEXT.replace("=-=", "").replace("<tool>", "")  # found even with --no-special
    expected = Tokenizer.from_str(json.dumps(description)).compile().encode(text).ids
    model = relabel(made_bpe, tmp_path / "model.gguf", name)
    assert tokenize(model, text, bos=False, special=False) == list(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True},
        {"scores": None, "bos_token_id": None, "eos_token_id": None, "pre": "ignored"},
        {"bos_token_id": 2**32 - 1, "eot_token_id": 999999, "eos_token_ids": [999999]},
    ],
    ids=str,
)
def test_sentencepiece(tmp_path, assert_as_llama_cpp, changes):
    model = write(tmp_path / "spm.gguf", **sentencepiece(TEXT) | changes)
    assert_as_llama_cpp(model, TEXT, "", " ", "<s> a</s>b")


@pytest.mark.parametrize("changes", [{}, {"add_bos_token": False, "pre": "ignored"}], ids=str)
def test_gemma_4(tmp_path, assert_as_llama_cpp, changes):
    model = write(tmp_path / "gemma4.gguf", **gemma4(TEXT) | changes)
    assert_as_llama_cpp(model, TEXT, "", " ", "<s> a</s>b", "a".join("\n" * n for n in range(9)))


def test_in_gemma_4_the_end_tag_of_html_ends_nothing(small, llama, entries):
    table = entries(small("gemma4"))
    assert table[2] == (False, b"</s>")
    with llama.vocabulary(small("gemma4")) as reference:
        assert table == list(reference.entries())


@pytest.mark.parametrize(
    "changes",
    [
        {"pre": None},
        {"pre": "llama-bpe", "add_bos_token": False},
        {"add_bos_token": True, "add_eos_token": True, "add_space_prefix": True},
    ],
    ids=str,
)
def test_byte_level_keys(small, assert_as_llama_cpp, changes):
    assert_as_llama_cpp(small("bpe", **changes), "aaa 1111111 <s>\n\n", "")


def test_a_missing_pre_tokenizer_is_noted(ntx, small):
    assert (
        "tokenizer.ggml.pre is missing" in ntx.ok("tokenize", "-m", small("bpe", pre=None)).stderr
    )


@pytest.mark.parametrize("kind", SMALL)
def test_no_special_keeps_control_tokens_as_text(small, tokenize, entries, kind):
    model = small(kind, add_space_prefix=False)
    text = "<|eot_id|><tool><|im_end|>"
    assert tokenize(model, text, bos=False) == [3, 5, 4]
    ids, table = tokenize(model, text, bos=False, special=False), entries(model)
    assert [token for token in ids if token < len(SPECIALS)] == [5]
    assert b"".join(table[token][1] for token in ids) == text.encode()


@pytest.mark.parametrize("name", ["spm", "gemma4", *FAMILIES])
def test_any_bytes_survive(small, tokenize, entries, name):
    model = small(name, add_space_prefix=False) if name in SMALL else small("bpe", pre=name)
    table = entries(model)
    for data in (b"\xe6\xad", b"\0", b"a\xe6 b\xef\xbb\xbf\r\n", random.Random(3).randbytes(20000)):
        ids = tokenize(model, data, bos=False, special=False)
        assert b"".join(table[token][1] for token in ids) == data


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def assert_long_runs_are_quick(ntx, model):
    for unit in ("a", "A", " ", "1", "\n", " \n", "<>", "\u0301"):
        before = cpu_seconds()
        ntx.ok("tokenize", "-m", model, input=unit * (1_000_000 // len(unit.encode())))
        assert IS_SANITIZED or cpu_seconds() - before < 1, repr(unit)


@pytest.mark.parametrize("name", ["spm", "gemma4", *FAMILIES])
@pytest.mark.alone
def test_a_megabyte_of_one_character_takes_under_a_second(ntx, small, name):
    assert_long_runs_are_quick(ntx, small(name) if name in SMALL else small("bpe", pre=name))


@pytest.mark.parametrize("name", REAL[:2])
@pytest.mark.alone
def test_so_it_does_with_a_real_vocabulary(ntx, real_vocabulary, name):
    assert_long_runs_are_quick(ntx, real_vocabulary(name))


def test_text_beyond_the_limit_is_refused(ntx, small):
    result = ntx.run("tokenize", "-m", small("spm"), input=b"a" * ((16 << 20) + 1))
    assert_refused(result, "limit is 16")


def replaced(kind, key, index, value):
    values = list(SMALL[kind][key])
    values[index] = value
    return {key: values}


BYTE_Z = len(SPECIALS) + ord("z")
MALFORMED = [
    ("spm", {"model": None}, "no vocabulary"),
    ("spm", {"model": "bert"}, '"bert" is not supported; these are: llama'),
    ("spm", {"tokens": None}, "tokens is missing"),
    ("spm", {"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
    ("spm", {"scores": [0.0] * 3}, "scores has 3 entries"),
    ("spm", replaced("spm", "scores", 20, float("nan")), "NaN for token 20"),
    ("spm", {"token_type": [1] * 999}, "token_type has 999 entries"),
    ("spm", replaced("spm", "token_type", 20, 7), "unknown type 7"),
    ("spm", {"add_bos_token": "yes"}, "add_bos_token"),
    ("spm", replaced("spm", "tokens", 20, "<0xZZ>"), '"<0xZZ>"'),
    ("spm", replaced("spm", "tokens", 5, "x" * 1025), "the limit is 1024"),
    ("spm", replaced("spm", "tokens", BYTE_Z, "<0x00>"), "no token for the byte 0x7A"),
    ("bpe", replaced("bpe", "tokens", BYTE_Z, "zz"), "no token for the byte 0x7A"),
    ("gemma4", {"bos_token_id": None}, "text must start with BOS"),
    ("bpe", {"merges": None}, "merges is missing"),
    ("bpe", {"merges": ["a a", "aa"]}, 'entry 1 ("aa"): not two tokens'),
    ("bpe", {"merges": ["x y"]}, 'entry 0 ("x y"): what it makes is not a token'),
    ("bpe", {"pre": "llama-bpe", "bos_token_id": None}, "bos_token_id is missing"),
    ("bpe", {"pre": "two\nlines"}, "is not supported"),
]


@pytest.mark.parametrize(("kind", "changes", "words"), MALFORMED, ids=[m[2] for m in MALFORMED])
def test_malformed_vocabularies_are_named(ntx, small, kind, changes, words):
    assert_refused(ntx.run("tokenize", "-m", small(kind, **changes), input="z"), words, status=1)
