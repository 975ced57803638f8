"""The command line: help, spellings and refusals."""

import json
import re

import pytest

from tests.cli.terminal import Terminal
from tests.support.places import SOURCE
from tests.support.programs import assert_refused

COMMANDS = [
    *("run", "chat", "serve", "batch", "up", "down", "status", "top", "plan", "replan", "bench"),
    *("perplexity", "tokenize", "template", "pull", "list", "show", "rm", "doctor"),
]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("frobnicate", ["unknown command", "frobnicate"]),
        ("--frobnicate 3", ["unknown option", "--frobnicate"]),
        ("run a stray", ["stray", "-p TEXT"]),
        ("chat stray -m a", ["stray", "-m", "-p"]),
        ("plan -hf a/b stray", ["stray", "-hf"]),
        ("status stray", ["stray"]),
        ("run --worker @a", ["unknown option"]),
        ("-m", ["-m needs a value"]),
        ("--ignore-eos=1", ["takes no value"]),
        ("-n many", ["-n", "many"]),
        ("-n -2", ["-n", "-1"]),
        ("-n 99999999999999999999", ["-n"]),
        ("--top-p 1.5", ["--top-p", "0 to 1"]),
        ("--temp nan", ["--temp"]),
        ("--temp -1", ["--temp"]),
        ("--repeat-penalty 0", ["--repeat-penalty"]),
        ("chat -f a --file b", ["--file", "only once"]),
        ("batch -i a -i b -o c", ["-i", "only once"]),
        ("--vram 24Q", ["--vram", "24G"]),
        ("--ram -1", ["--ram"]),
        ("--backend metal", ["auto|cuda|cpu"]),
        ("--backend auto|cuda", ["--backend"]),
        ("--io fast", ["mmap"]),
        ("--threads 0", ["--threads"]),
        ("--cpu-share 1.5", ["--cpu-share", "auto", "0 to 1"]),
        ("--cpu-share half", ["--cpu-share", "auto", "0 to 1"]),
        ("-c 2000000", ["-c", "1048576"]),
        ("-t 8", ["--threads", "--temp"]),
        ("bench -t 16", ["--threads"]),
        ("perplexity -t 2", ["--threads"]),
        ("-ngl 20", ["-ngl", "--vram"]),
        ("-ngl 0", ["--backend cpu"]),
        ("-ngl", ["-ngl needs a value"]),
        ("ps", ["ntx status"]),
        ("plan --think=false", ["--think", "--reasoning", "does not apply"]),
        ("--prompt-cache a.bin", ["--prompt-cache", "--cache-disk"]),
        ("serve --slot-save-path slots", ["--slot-save-path", "--cache-disk", "--cache-dir"]),
        ("-ctk q8_0", ["-ctv", "--kv-type q8_0"]),
        ("-ctk q8_0 -ctv f16", ["one type"]),
        ("-ctk f16 -ctv f16 --kv-type q8_0", ["one type"]),
        ("-ctk q4_0 -ctv q4_0", ["-ctk", "f16|q8_0"]),
        ("--mirostat 2", ["--mirostat", "--top-p"]),
        ("--dry-multiplier=0.8", ["--dry-multiplier", "lacks"]),
        ("--typical 1x", ["--typical", "lacks"]),
        ("serve --no-jinja", ["--template"]),
        ("serve --rope-scale 4", ["--rope-scale", "file"]),
        ("serve --reasoning-format none", ["reasoning_content"]),
        ("run -a name", ["-a", "--alias", "does not apply"]),
        ("--draft-max 99", ["--draft-max", "--draft-k", "64"]),
        ("batch --overwrite --retry-failed", ["give one"]),
        ("-ot exps=CPU", ["--vram"]),
        ("bench -ncmoe 3", ["experts", "--vram"]),
        ("serve --n-cpu-moe=3", ["experts", "--vram"]),
        ("-cmoe", ["experts", "--vram"]),
        ("chat --cpu-moe", ["experts", "--vram"]),
        ("-m a -hf b/c", ["-m", "-hf"]),
        ("--model=", ["empty"]),
        ("-p a --logprobs 2", ["--json"]),
        ("-p a --stop=", ["--stop"]),
        ("-p a" + " --stop x" * 65, ["64"]),
        ("-p a", ["ntx run MODEL", "ntx up"]),
        ("list --top-k 3", ["--top-k", "list"]),
        ("up", ["MODEL"]),
        ("replan", ["--vram", "--ram"]),
        ("bench -p 0 -n 0", ["nothing"]),
        ("bench --parallel 65", ["64"]),
        ("perplexity --chunks 0", ["--chunks"]),
        ("pull a b", ["'b'"]),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(ntx, line, words):
    assert assert_refused(ntx.run(*line.split()), *words, status=2).startswith("ntx: ")


def test_json_errors_stay_valid_whatever_the_text(ntx):
    result = ntx.run("--bad", "--json")
    assert result.returncode == 2
    assert result.stderr == f"ntx: {json.loads(result.stdout)['error']}\n"

    result = ntx.run("-m", b'/no/"caf\xe9\\\n\x1b.gguf', "-p", "a", "--json", binary=True)
    assert result.returncode == 1
    assert '"caf\ufffd\\??.gguf' in json.loads(result.stdout.decode())["error"]
    assert result.stderr.count(b"\n") == 1


def test_a_value_may_look_like_an_option_or_a_command(ntx, tiny_model):
    for prompt in ("--json", "status"):
        ids = json.loads(ntx.ok("tokenize", "-m", tiny_model, input=prompt).stdout)
        assert ntx.json("-p", prompt, "-m", tiny_model, "run", "-n=1")["prompt_ids"] == ids


def test_other_programs_spellings(ntx, tiny_model):
    common = ("-m", tiny_model, "-p", "the", "--ignore-eos")
    ours = ntx.json(*common, "--n-tokens", 8, "--seed", 5, "--temperature", 1.5)
    theirs = ntx.json(*common, "--n-predict", 8, "-s", 5, "-t", 1.5, "--streaming", "--no-spec")
    assert ours["output_ids"] == theirs["output_ids"]
    assert ntx.json("--benchmark", "-m", tiny_model, "-n", 2, "-p", 0, "--cpu-share", 0)["pass_ms"]
    assert_refused(ntx.run("-hf", "org/repo", "--offline", "-p", "a"), "org/repo", status=1)


def test_a_command_line_of_llama_cpp_works(ntx, tiny_model):
    common = ("-p", "the", "--ignore-eos", "--backend", "cpu", "-s", 5, "--logprobs", 1, "--json")
    ours = json.loads(ntx.ok("run", tiny_model, *common, "-n", 9, "--top-k", 3).stdout)
    line = "-ngl 99 -fa on --jinja -b 2048 -ub=512 --mirostat 0 --typical 1.0 --top_k 3 --predict 9"
    result = ntx.ok("--mlock", "run", *line.split(), "-fa", tiny_model, *common)
    assert json.loads(result.stdout)["logprobs"] == ours["logprobs"]
    assert "ignoring --mlock, -ngl, -fa, --jinja, -b, -ub, --mirostat," in result.stderr

    def logprobs(*options):
        return json.loads(ntx.ok("run", tiny_model, *common, "-n", 9, *options).stdout)["logprobs"]

    assert logprobs("-ctk", "q8_0", "-ctv", "q8_0") == logprobs("--kv-type", "q8_0") != logprobs()
    assert "8192M" in ntx.ok("plan", tiny_model, "--cache-ram", 8192).stderr


def test_the_overview_fits_two_screens_and_names_real_options(ntx):
    text = ntx.ok("--help").stdout
    assert len(text.splitlines()) <= 48
    assert max(map(len, text.splitlines())) <= 80
    pattern = r"(?<![\w-])--?[a-z][a-z-]*"
    common = set(re.findall(pattern, text.partition("Common options")[2]))
    assert {"--vram"} < common < set(re.findall(pattern, ntx.ok("run", "-h").stdout))


def test_a_bare_ntx_does_not_wait_for_the_keyboard(ntx):
    with Terminal(ntx) as terminal:
        assert terminal.finish() == 2
    assert "--help" in terminal.screen()[0]


@pytest.mark.parametrize("program", ["ntx", "ntx-frontend"])
def test_version_and_help(ntx, program):
    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\n", ntx.ok("--version", program=program).stdout)
    lines = ntx.ok("--help", program=program).stdout.splitlines()
    assert lines[0].startswith(f"Usage: {program} ")
    assert max(map(len, lines)) <= 100


def test_the_drive_of_the_environment_stands_for_the_options(ntx):
    drive = {"GPUNVME_PCI_BDF": "no-address"}
    assert_refused(ntx.run("-p", "a", env=drive), "no-address", status=2)
    assert_refused(ntx.run("-p", "a", env=drive | {"GPUNVME_GGUF_LBA": "x"}), "GPUNVME_GGUF_LBA")
    assert_refused(ntx.run("-p", "a", "--nvme", "given", env=drive), "given", status=2)
    ntx.ok("list", env=drive)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (("--nvme-lba", 8), "needs --nvme"),
        (("-md", "d.gguf", "--self-spec"), "give one"),
        (("--kv-type", "q4_0"), "f16|q8_0"),
        (("--draft-nodes", 1025), "1024"),
        (("--skip-threshold", 0), "--skip-threshold"),  # this one is the worker's to refuse
    ],
)
def test_daemon_and_draft_options_are_checked(ntx, tiny_model, options, word):
    assert_refused(ntx.run("-m", tiny_model, "-p", "a", *options), word, status=2)


def test_a_commands_help_has_its_own_options(ntx):
    text = ntx.ok("bench", "--help").stdout
    assert "--parallel" in text
    assert "--stop" not in text


def test_the_manual_covers_every_command_and_option(ntx):
    manual = (SOURCE / "docs/reference.md").read_text()
    text = ntx.ok("--help").stdout
    assert re.findall(r"^  ([a-z]+) ", text, re.MULTILINE) == COMMANDS
    assert [command for command in COMMANDS if f"`ntx {command}" not in manual] == []
    text += "".join(ntx.ok(command, "--help").stdout for command in COMMANDS)
    pattern = r"(?<![\w-])--?[a-z][a-z-]*"
    assert set(re.findall(pattern, text)) - set(re.findall(pattern, manual)) == set()
