"""Converting safetensors, checked against the gguf and tokenizers packages and llama.cpp."""

import json
import re
import subprocess
import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, TokenType
from tokenizers import Tokenizer

from tests.hub import repository
from tests.hub.mock_hub import NAME
from tests.hub.repository import HEAD_SIZE, TEXT, Repository
from tests.support.llama import PERPLEXITY, run_llama_perplexity
from tests.support.programs import assert_refused

NORM = "model.norm.weight"
HEAD = "lm_head.weight"


def convert(ntx, hub, files, quant=""):
    hub.files = files
    return Path(ntx.ok("pull", NAME + quant).stdout.rstrip("\n"))


class QuickReader(gguf.GGUFReader):
    """A vocabulary takes many slices, and those of a plain array cost far less than a memmap's."""

    def _get(self, *args, **options):
        self.data = np.asarray(self.data)
        return super()._get(*args, **options)


def metadata(path):
    return {key: field.contents() for key, field in QuickReader(path).fields.items()}


def tokenize(ntx, path, text):
    return json.loads(ntx.ok("tokenize", "-m", path, input=text).stdout)


@pytest.fixture(params=["1.0", "2.0"])
def in_format(request):
    """Gives a tokenizer.json of version 1.0 as it is, or as the tokenizers package saves it."""

    def resave(tokenizer):
        saved = json.loads(Tokenizer.from_str(json.dumps(tokenizer)).to_str())
        assert saved["version"] == request.param
        return saved

    return resave if request.param == "2.0" else dict


def reference_tokens(tokenizer, text):
    return list(Tokenizer.from_str(json.dumps(tokenizer)).compile().encode(text).ids)


def expected_tensors(repo, dtype, target, architecture=gguf.MODEL_ARCH.LLAMA):
    """{GGUF name: (type, bytes)} from the gguf package's names and quantizers."""
    names, source, expected = gguf.get_tensor_name_map(architecture, 2), dtype, {}
    parts = {}
    for name, exact in repo.tensors.items():
        if "input_linear" in name:
            stem = name.replace("block_sparse_moe.input_linear", "mlp.experts.{}_proj")
            parts[stem.format("gate")], parts[stem.format("up")] = np.split(exact, 2, axis=1)
        else:
            parts[name] = exact
    is_paired = architecture in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE_MOE)
    for name, exact in parts.items():
        values = gguf.dequantize(gguf.quantize(exact, source), source)
        if is_paired and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, HEAD_SIZE // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = target if values.ndim > 1 and "router" not in name else GGMLQuantizationType.F32
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
            stored = GGMLQuantizationType.F16
        data = gguf.quantize(values, stored).tobytes()
        expected[names.get_name(name, (".weight", ".bias"))] = (stored, data)
    return expected


@pytest.mark.parametrize(
    ("dtype", "quant", "n_shards", "tied"),
    [
        ("BF16", "", 1, True),
        ("F16", "Q8_0", 3, False),
        ("F32", "Q8_0", 1, False),
        ("BF16", "F16", 2, False),
        ("F32", "BF16", 1, True),
        ("F16", "F32", 1, False),
    ],
)
def test_tensors_equal_the_gguf_packages(ntx, hub, dtype, quant, n_shards, tied):
    repo = Repository(tie_word_embeddings=tied)
    repo.tensors["model.embed_tokens.weight"][0] = 0
    path = convert(ntx, hub, repo.files(dtype, n_shards), quant and f":{quant}")
    tensors = {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}
    types = GGMLQuantizationType[dtype], GGMLQuantizationType[quant or "Q8_0"]
    assert tensors == expected_tensors(repo, *types)
    assert list(ntx.cache.rglob("*.part")) == []


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3"])
def test_qwen_converts_to_what_llama_cpp_runs_alike(ntx, hub, llama_cpp, tmp_path, family):
    repo = Repository(
        repository.byte_level_tokenizer("qwen2"),
        architectures=[f"{family}ForCausalLM"],
        num_attention_heads=repository.HIDDEN // HEAD_SIZE,  # as llama.cpp requires of qwen2
        rope_scaling={"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
    )
    for values in repo.tensors.values():  # or rounding would decide where attention goes
        values /= values.shape[1] ** 0.5 if values.ndim == 2 else 1
    path = convert(ntx, hub, repo.files(), ":F16")

    tensors = {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}
    types = GGMLQuantizationType.BF16, GGMLQuantizationType.F16
    assert tensors == expected_tensors(repo, *types, gguf.MODEL_ARCH[family.upper()])
    found, keys = metadata(path), ("type", "factor", "original_context_length")
    assert [found[f"{family.lower()}.rope.scaling.{key}"] for key in keys] == ["yarn", 4, 128]

    text = tmp_path / "text"
    text.write_text(TEXT * 8)
    options = ("-m", path, "-f", text, "-c", "128", "--chunks", "1")
    theirs = re.search(PERPLEXITY, run_llama_perplexity(llama_cpp, *options, "-t", "1"))[1]
    ours = ntx.json("perplexity", *options, "--backend", "cpu")["perplexity"]
    assert ours == pytest.approx(float(theirs), rel=0.001)  # both round to halves, at 0.0005


def test_granite_is_laid_out_as_llama_cpp_reads_it(ntx, hub, llama_cpp, tmp_path):
    repo = Repository(
        architectures=["GraniteMoeForCausalLM"],
        num_attention_heads=repository.HIDDEN // HEAD_SIZE,
        num_local_experts=4,
        num_experts_per_tok=2,
        attention_multiplier=0.125,
        embedding_multiplier=12,
        residual_multiplier=0.25,
        logits_scaling=6,
    )
    path = convert(ntx, hub, repo.files())
    tensors = {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}
    types = GGMLQuantizationType.BF16, GGMLQuantizationType.Q8_0
    assert tensors == expected_tensors(repo, *types, gguf.MODEL_ARCH.GRANITE_MOE)
    keys = (
        "expert_count expert_used_count attention.scale embedding_scale residual_scale logit_scale"
    )
    found = metadata(path)
    assert [found[f"granitemoe.{key}"] for key in keys.split()] == [4, 2, 0.125, 12, 0.25, 6]
    (tmp_path / "text").write_text(TEXT * 8)
    options = ("-m", path, "-f", tmp_path / "text", "-c", "128", "--chunks", "1", "-t", "1")
    assert re.search(PERPLEXITY, run_llama_perplexity(llama_cpp, *options))


def with_generation(repo, **settings):
    return repo.files() | {"generation_config.json": json.dumps(settings).encode()}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (
            {
                "temperature": 0.6,
                "top_k": 20,
                "top_p": 0.95,
                "min_p": 0.1,
                "repetition_penalty": 1.05,
            },
            "--temp 0.6 --top-k 20 --top-p 0.95 --min-p 0.1 --repeat-penalty 1.05",
        ),
        ({"do_sample": False, "temperature": 1, "top_k": -1, "num_beams": 1}, "--temp 0 --top-k 0"),
    ],
)
def test_the_makers_sampling_is_the_default(ntx, hub, settings, options):
    path = convert(ntx, hub, with_generation(Repository(), **settings))
    assert options in ntx.ok("run", "-m", path, "-p", "a", "-n", 1, "-v", "--backend", "cpu").stderr


@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"suppress_tokens": [5]}, {"guidance_scale": 3}, {"top_p": 2}]
)
def test_sampling_that_cannot_be_kept_is_named(ntx, hub, setting):
    hub.files = with_generation(Repository(), **setting)
    assert_refused(ntx.run("pull", NAME), "generation_config.json", *setting, status=1)


def test_every_end_token_ends(ntx, hub):
    ends = [1, 2, 0, 40, 50]
    path = convert(ntx, hub, with_generation(Repository(), eos_token_id=ends))
    lines = ntx.ok("vocab", path, program="tests/text/probe").stdout.split()
    assert [token for token, line in enumerate(lines) if line[0] == "1"] == sorted(ends)


def test_the_context_ends_with_mistrals_window(ntx, hub):
    repo = Repository(architectures=["MistralForCausalLM"], sliding_window=64)
    path = convert(ntx, hub, repo.files())
    assert_refused(ntx.run("run", "-m", path, "-p", "z" * 80, "--backend", "cpu"), "holds 64")


@pytest.mark.parametrize(("given", "size"), [({}, 4096), ({"sliding_window": None}, 9000)])
def test_mistral_has_a_window_unless_it_is_null(ntx, hub, given, size):
    repo = Repository(architectures=["MistralForCausalLM"], max_position_embeddings=9000, **given)
    assert metadata(convert(ntx, hub, repo.files()))["llama.context_length"] == size


def test_metadata(ntx, hub):
    repo = Repository(
        architectures=["MistralForCausalLM"], rope_scaling={"type": "linear", "factor": 4}
    )
    files = repo.files() | {"generation_config.json": b'{"eos_token_id": [1, 2]}'}
    found = metadata(convert(ntx, hub, files))
    expected = {
        "general.architecture": "llama",
        "llama.context_length": 512,
        "llama.attention.head_count_kv": repository.KV_HEADS,
        "llama.attention.key_length": HEAD_SIZE,
        "llama.attention.layer_norm_rms_epsilon": np.float32(1e-5),
        "llama.rope.freq_base": 500000,
        "llama.rope.scaling.type": "linear",
        "llama.rope.scaling.factor": 4,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.eot_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": repository.TEMPLATE,
    }
    assert {key: found[key] for key in expected} == expected
    types = found["tokenizer.ggml.token_type"]
    assert types[:4] == [TokenType.CONTROL] * 3 + [TokenType.NORMAL]
    assert types[-4:] == [TokenType.NORMAL] + [TokenType.UNUSED] * 3


def test_chat_template_file_comes_first(ntx, hub):
    path = convert(ntx, hub, Repository().files() | {"chat_template.jinja": b"{{ own }}\n"})
    assert metadata(path)["tokenizer.chat_template"] == "{{ own }}\n"


@pytest.mark.parametrize("is_in_file", [False, True])
def test_the_template_for_tools_is_kept(ntx, hub, is_in_file):
    repo, files = Repository(), {}
    if is_in_file:
        files = {
            "chat_template.jinja": b"plain",
            "additional_chat_templates/tool_use.jinja": b"calls",
        }
    else:
        named = {"tool_use": "calls", "default": "plain"}
        repo.settings["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    path = convert(ntx, hub, repo.files() | files)
    request = {"messages": [{"role": "user", "content": "a"}]}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    for body, expected in (request, "plain"), (request | tools, "calls"):
        assert ntx.ok("template", "-m", path, input=json.dumps(body)).stdout == expected


def test_tokens_that_only_the_settings_add(ntx, hub):
    repo = Repository()
    first = repo.config["vocab_size"] - 3
    repo.settings["added_tokens_decoder"] = {
        first: {"content": "<turn>", "special": True},
        first + 1: {"content": "<think>", "special": False},
    }
    path = convert(ntx, hub, repo.files())
    assert tokenize(ntx, path, "<turn><think>") == [first, first + 1]
    types = metadata(path)["tokenizer.ggml.token_type"][first:]
    assert types == [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_becomes_rope_freqs(ntx, hub, key):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    repo = Repository(**{key: scaling | {"original_max_position_embeddings": 8192}})
    reader = gguf.GGUFReader(convert(ntx, hub, repo.files()))
    (divisors,) = (t.data for t in reader.tensors if t.name == "rope_freqs.weight")
    # The wavelengths are 6, 167, 4443 and 118,143 tokens: only the third is in the blended band.
    smooth = (8192 / (2 * np.pi * 500000**0.5) - 1) / 3
    assert list(divisors) == [1, 1, np.float32(1 / ((1 - smooth) / 8 + smooth)), 8]


@pytest.mark.parametrize("pre", repository.PRE_TOKENIZERS)
def test_byte_level_tokens_equal_the_tokenizers_packages(ntx, hub, in_format, pre):
    tokenizer = repository.byte_level_tokenizer(pre)
    text, bos = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
    )
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    path = convert(ntx, hub, Repository(in_format(tokenizer)).files())
    assert metadata(path)["tokenizer.ggml.pre"] == pre
    text = TEXT + unicodedata.normalize("NFD", TEXT) + "</s>"
    assert tokenize(ntx, path, text) == reference_tokens(tokenizer, text)


def sentencepiece_tokenizer(vocab, scores):
    """What Transformers makes of a SentencePiece model: a merge for every split of every piece."""
    known = set(vocab)
    merges = [
        [piece[:at], piece[at:]]
        for _, piece in sorted(zip(scores, vocab, strict=True), key=lambda pair: -pair[0])
        for at in range(1, len(piece))
        if piece[:at] in known and piece[at:] in known
    ]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    return repository.tokenizer_json(
        vocab,
        merges,
        vocab[:3],
        normalizer={"type": "Sequence", "normalizers": steps},
        model={"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
    )


def test_llama2_vocabulary_passes_llama_cpps_vectors(ntx, hub, shared):
    stem = shared / "data/tokenizers/llama-spm"
    original = metadata(stem.with_suffix(".gguf"))
    vocab, scores = original["tokenizer.ggml.tokens"], original["tokenizer.ggml.scores"]
    path = convert(ntx, hub, Repository(sentencepiece_tokenizer(vocab, scores)).files())
    cases = stem.with_suffix(".inp").read_bytes().split(b"\n__ggml_vocab_test__\n")[:-1]
    for case, line in zip(cases, stem.with_suffix(".out").read_text().splitlines(), strict=True):
        assert tokenize(ntx, path, case) == [int(word) for word in line.split()]


@pytest.mark.parametrize("prepend", [None, "first", "never"])
def test_sentencepiece_needs_every_merge(ntx, hub, in_format, prepend):
    pieces = ["bc", "ab", "▁a", "abc", "▁abc", "▁", "a", "b", "c"]
    vocab = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokenizer = sentencepiece_tokenizer(vocab, range(0, -len(vocab), -1))
    if prepend:
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend}
        tokenizer |= {"normalizer": None, "pre_tokenizer": metaspace | {"split": False}}
    path, text = convert(ntx, hub, Repository(in_format(tokenizer)).files()), "abc cab  abbc é"
    assert tokenize(ntx, path, text) == reference_tokens(tokenizer, text)

    tokenizer["model"]["merges"].remove(["a", "bc"])
    hub.files = Repository(tokenizer).files()
    assert_refused(ntx.run("pull", f"{NAME}:F16"), "made from a SentencePiece model")


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("config", {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel (supported: Llama"),
        ("config", {"quantization_config": {"bits": 4}}, "already quantized"),
        ("config", {"attention_bias": True}, "attention_bias"),
        ("config", {"hidden_act": "gelu"}, "gelu"),
        ("config", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ("config", {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 8}}, "beta_fast"),
        ("config", {"architectures": ["Qwen3MoeForCausalLM"]}, "look for a GGUF version"),
        ("config", {"use_sliding_window": True}, "use_sliding_window"),
        ("config", {"num_attention_heads": 0}, "num_attention_heads"),
        ("config", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("config", {"vocab_size": 10}, "vocab_size"),
        ("tokenizer", {"model": {"type": "Unigram"}}, "Unigram"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("tokenizer", {"pre_tokenizer": repository.split_on(r"\w+")}, r"Split(\w+)"),
    ],
)
def test_refuses_before_downloading_weights(ntx, hub, part, change, words):
    repo = Repository()
    getattr(repo, part).update(change)
    hub.files = repo.files()
    assert_refused(ntx.run("pull", NAME), words, status=1)
    assert all(name.endswith(".json") for name, _ in hub.downloads())


def test_names_the_types_it_can_write(ntx, hub):
    hub.files = Repository().files()
    assert_refused(ntx.run("pull", f"{NAME}:Q4_K_M"), "Q8_0, F16, BF16 or F32")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors: tensors.pop(HEAD), f"{HEAD} is missing"),
        (lambda tensors: tensors.update({NORM: tensors[NORM][:32]}), "shape"),
        (lambda tensors: tensors.update({"lm_head.bias": tensors[NORM]}), "lm_head.bias"),
        (lambda tensors: tensors[HEAD].put(5, np.nan), "NaN"),
        (lambda tensors: tensors[HEAD].put(5, 1e9), ":BF16"),
    ],
)
def test_refuses_unfit_weights(ntx, hub, damage, words):
    repo = Repository()
    damage(repo.tensors)
    hub.files = repo.files()
    assert_refused(ntx.run("pull", NAME), words, status=1)
    assert list(ntx.cache.rglob("*.gguf")) == []


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("size", [0, 20, -1])
def test_refuses_a_cut_file(ntx, hub, name, size):
    hub.files = Repository().files()
    hub.files[name] = hub.files[name][:size]
    assert_refused(
        ntx.run("pull", NAME), "outside the file" if size < 0 and "model" in name else name
    )


def test_converts_from_the_hugging_face_cache_offline(ntx, hub):
    snapshot = ntx.home / ".cache/huggingface/hub/models--org--repo/snapshots/abc"
    snapshot.mkdir(parents=True)
    files = Repository().files(n_shards=2)
    for name, data in files.items():
        assert_refused(ntx.run("pull", NAME, "--offline"), "not on this machine")
        (snapshot / name).write_bytes(data)
    assert ntx.ok("pull", NAME, "--offline").stdout.endswith("/repo-Q8_0.gguf\n")
    assert {path.name for path in snapshot.iterdir()} == set(files)
    assert hub.requests == []


def test_llama_cpp_continues_sensibly_with_the_real_model(real_model, llama_cpp):
    command = [
        llama_cpp / "llama-completion",
        "-m",
        real_model,
        "-no-cnv",
        "--temp",
        "0",
        "-n",
        "3",
    ]
    output = subprocess.check_output(
        [*command, "-t", "1", "-p", "The capital of France is"], stdin=subprocess.DEVNULL
    )
    assert b"France is Paris" in output
