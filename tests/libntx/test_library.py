"""libntx.so from outside: its symbols, its header, and programs that use it."""

import re
import shutil
import subprocess

import pytest

from tests.chat.models import ENDLESS, GREETING, THINKING, write_talker
from tests.cli.models import write_hollow
from tests.support.places import BUILD, SOURCE
from tests.support.programs import wait_until

LIBRARY = BUILD / "libntx.so.0"
HEADER = SOURCE / "frontend/libntx/ntx.h"
EXAMPLE = "tests/libntx/example"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libntx")
    scripts = {"greeter": GREETING, "thinker": THINKING, "rambler": ENDLESS}
    return {name: write_talker(folder / f"{name}.gguf", script) for name, script in scripts.items()}


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_every_call(ntx, models):
    with ntx.up(models["greeter"], "-c", 256, "--threads", 1):
        result = ntx.run(*models.values(), program="tests/libntx/host", cwd=ntx.home)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line for line in (result.stdout + result.stderr).splitlines() if line[0] != "["] == []


def test_it_exports_the_headers_functions_alone_and_with_a_version():
    declared = set(re.findall(r"^\w[\w *]*?\b(ntx_\w+)\(", HEADER.read_text(), re.MULTILINE))
    symbols = output_of("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY).split()
    assert set(symbols) == {f"{name}@@NTX_0.1" for name in declared} | {"NTX_0.1"}
    assert "[libntx.so.0]" in output_of("readelf", "-d", LIBRARY)
    manual = (SOURCE / "docs/reference.md").read_text()
    assert [name for name in declared if f"`{name}" not in manual] == []


@pytest.mark.parametrize(("compiler", "language"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(compiler, language, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    flags = (
        "-x",
        language.rstrip("0123456789"),
        f"-std={language}",
        "-pedantic",
        "-Wall",
        "-Werror",
    )
    source = "#include <ntx.h>\nint main(void) { return !ntx_version(); }\n"
    output_of(
        compiler, *flags, "-I", HEADER.parent, "-c", "-o", tmp_path / "a.o", "-", input=source
    )
    assert "ntx_version" in output_of("nm", "-u", tmp_path / "a.o").split()


def test_the_example_answers_as_ntx_chat_does(ntx, models, real_model):
    assert "Paris" in ntx.ok(real_model, program=EXAMPLE).stdout
    with ntx.up(models["greeter"]):
        n_prompt = len(ntx.json("chat", "-p", "hi")["prompt_ids"])
        result = ntx.ok("-", "hi", program=EXAMPLE)
    assert (result.stdout, result.stderr) == ("Hello there.\n", f"{n_prompt} tokens in, 3 out\n")


def test_a_killed_host_leaves_nothing(ntx, tmp_path):
    hollow_model = write_hollow(tmp_path / "hollow.gguf", n_layers=64)  # slow to load
    with ntx.start(hollow_model, program=EXAMPLE) as host:
        assert wait_until(lambda: "ntx-gpuworker" in ntx.processes().values(), 60)
        host.kill()
    assert wait_until(lambda: not ntx.processes(), 60)
    assert list(ntx.run_dir.iterdir()) == []


def test_the_program_is_found_by_the_prefix_or_on_path(ntx, models, tmp_path):
    (tmp_path / "usr/lib").mkdir(parents=True)
    shutil.copy(LIBRARY, tmp_path / "usr/lib")

    def run(path):
        env = {"LD_LIBRARY_PATH": tmp_path / "usr/lib", "PATH": path}
        return ntx.run(models["greeter"], program=EXAMPLE, env=env)

    assert "put it on PATH" in run(tmp_path).stderr
    assert run(BUILD).stdout == "Hello there.\n"
    (tmp_path / "usr/bin").mkdir()
    (tmp_path / "usr/bin/ntx").symlink_to(BUILD / "ntx")
    assert run(tmp_path).stdout == "Hello there.\n"
