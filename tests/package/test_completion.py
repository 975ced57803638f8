"""Presses Tab in a real bash."""

import re
import shutil
from pathlib import Path

import pexpect
import pytest

from tests.support.places import BUILD, SOURCE
from tests.support.programs import TIMEOUT_S
from tests.system.machine import DRIVE, Machine

BASH_COMPLETION = Path("/usr/share/bash-completion/bash_completion")
STARTUP = rf"""
. {BASH_COMPLETION}
. '{SOURCE}/scripts/completion.bash'
bind -x '"\C-t": printf "<<%s>>\n" "$READLINE_LINE"; READLINE_LINE='
bind '"\C-o": insert-completions'
PS1='ready '
"""


@pytest.fixture
def type_in_bash(ntx, tmp_path, tiny_model):
    """Gives the line that stands in the editor after some keys."""
    if not BASH_COMPLETION.exists():
        pytest.skip("no bash-completion")
    (tmp_path / "startup").write_text(STARTUP)
    (tmp_path / "my model.gguf").touch()
    (tmp_path / "mydir").mkdir()
    cached = ntx.cache / "v1/models/org/repo"
    cached.mkdir(parents=True)
    shutil.copy(tiny_model, cached / "tiny-Q8_0.gguf")

    env = ntx.env | {"PATH": f"{BUILD}:{ntx.env['PATH']}", "TERM": "dumb", "INPUTRC": "/dev/null"}
    env["NTX_SYSROOT"] = str(Machine(tmp_path).root)
    with pexpect.spawn(
        "bash", ["--rcfile", "startup"], cwd=tmp_path, env=env, encoding="utf-8", timeout=TIMEOUT_S
    ) as bash:
        bash.delaybeforesend = None

        def type_keys(keys):
            bash.expect_exact("ready ")
            bash.send(keys + "\x14")
            bash.expect("<<(.*)>>")
            return bash.match[1]

        yield type_keys


def test_tab_completes_commands_options_and_values(type_in_bash):
    lines = {
        "ntx perp": "ntx perplexity ",
        "ntx -p list se": "ntx -p list serve ",
        "ntx --ignore": "ntx --ignore-eos ",
        "ntx batch --sha": "ntx batch --shard ",
        "ntx -q serve --idle": "ntx -q serve --idle-unload ",
        "ntx chat --sha": "ntx chat --sha",
        "ntx -p batch --sha": "ntx -p batch --sha",
        "ntx --backend cu": "ntx --backend cuda ",
        "ntx --io=di": "ntx --io=direct ",
        "ntx -m my\\ ": "ntx -m my\\ model.gguf ",
        "ntx -m hf:or": "ntx -m hf:org/repo:Q8_0 ",
        "ntx chat ": "ntx chat hf:org/repo:Q8_0 ",
        "ntx plan -q my\\ ": "ntx plan -q my\\ model.gguf ",
        "ntx batch -i st": "ntx batch -i startup ",
        "ntx --run-dir my": "ntx --run-dir mydir/",
        "ntx -p st": "ntx -p st",
        "ntx --nvme ": f"ntx --nvme {DRIVE} ",
        "ntx doctor --nvme 0000:0": f"ntx doctor --nvme {DRIVE} ",
        "ntx --user nobod": "ntx --user nobody ",
        "ntx-frontend status --wor": "ntx-frontend status --worker ",
        "ntx-gpuworker --plan": "ntx-gpuworker --plan-only ",
        "ntx-ioserver --io mmap st": "ntx-ioserver --io mmap startup ",
    }
    assert {typed: type_in_bash(typed + "\t") for typed in lines} == lines


def test_every_command_offers_the_options_of_its_help(ntx, type_in_bash):
    commands = re.findall(r"^  ([a-z]+) ", ntx.ok("--help").stdout, re.MULTILINE)
    assert type_in_bash("ntx \x0f").split()[1:] == sorted(commands)
    for command in commands:
        entries = [line[2:].split("  ")[0] for line in ntx.ok(command, "-h").stdout.splitlines()]
        words = " ".join(e for e in entries if e.startswith("-")).replace(",", "").split()
        offered = type_in_bash(f"ntx {command} -\x0f").split()[2:]
        assert set(offered) == {word for word in words if word.startswith("-")}
