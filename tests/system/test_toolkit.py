"""Which CUDA Toolkit the build takes, among made-up ones."""

import shutil
import subprocess

import pytest

from tests.support.places import SOURCE

TOOLS = "awk bash dirname echo nproc readlink realpath sed sort tail uniq xargs"


@pytest.fixture
def choose(tmp_path):
    """Gives what scripts/run would configure with, the compiler's folder, and what it says."""

    def program(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / path).chmod(0o755)

    def run(toolkits, driver="13.0", card="8.6"):
        (tmp_path / "usr/bin").mkdir(parents=True)
        for tool in TOOLS.split():  # so that no real nvcc is on PATH
            (tmp_path / "usr/bin" / tool).symlink_to(shutil.which(tool))
        program("usr/bin/nvidia-smi", f'[ $# = 0 ] && echo "CUDA Version: {driver}" || echo {card}')
        for folder, release in toolkits.items():
            answers = f'echo "tools, release {release}, V{release}.1" || printf "sm_86\\nsm_90\\n"'
            program(f"{folder}/bin/nvcc", f'[ "$1" = --version ] && {answers}')
        result = subprocess.run(
            ["/bin/bash", "-c", '. "$0"; cuda_option; find_nvcc', SOURCE / "scripts/common.sh"],
            env={"PATH": f"{tmp_path}/usr/bin", "NTX_SYSROOT": tmp_path, "NTX_BUILD": tmp_path},
            capture_output=True,
            text=True,
            check=False,
        )
        option, nvcc = result.stdout.splitlines()
        return option, nvcc.removeprefix(f"{tmp_path}/").removesuffix("/bin/nvcc"), result.stderr

    return run


def test_the_newest_is_taken_wherever_it_is(choose):
    toolkits = {"usr": "11.5", "usr/local/cuda-12.10": "12.10", "usr/local/cuda-12.9": "12.9"}
    assert choose(toolkits) == ("--with-cuda-arch=86", "usr/local/cuda-12.10", "")


def test_one_that_the_driver_cannot_run_comes_last(choose):
    assert choose({"usr": "12.0", "opt/cuda": "13.0"}, driver="12.4")[1] == "usr"


def test_too_old_a_one_is_named(choose):
    option, _, said = choose({"usr": "11.5"})
    assert option == "--without-cuda"
    assert "nvcc is CUDA 11.5, and ntx needs 12.0" in said


def test_a_card_newer_than_the_toolkit_is_told_of(choose):
    option, _, said = choose({"usr": "12.4"}, card="12.0")
    assert option == "--with-cuda-arch=90"
    assert "its driver will compile" in said
