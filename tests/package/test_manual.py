"""The manual pages are well formed, and say what the programs' --help says."""

import re
import shutil
import subprocess

import pytest

from tests.support.places import BUILD, SOURCE

PAGES = {
    "ntx": BUILD / "ntx.1",
    "ntx-frontend": BUILD / "ntx-frontend.1",
    "ntx-gpuworker": SOURCE / "docs/man/ntx-gpuworker.1",
    "ntx-ioserver": SOURCE / "docs/man/ntx-ioserver.1",
    "libntx": SOURCE / "docs/man/libntx.3",
}
OPTION = r"(?<![\w-])--?[a-z][a-z-]*"


def mandoc(*args):
    if not shutil.which("mandoc"):
        pytest.skip("no mandoc")
    return subprocess.run(["mandoc", *args], capture_output=True, text=True)


def shown(name):
    """The page as plain text, with no line broken."""
    return re.sub(".\b", "", mandoc("-Tascii", "-Owidth=1000", PAGES[name]).stdout)


def options_in(text, indent):
    """The options that begin the lines of a list."""
    entries = re.findall(rf"^{indent}((?:{OPTION}(?:, )?)+)", text, re.MULTILINE)
    return set(re.findall(OPTION, " ".join(entries)))


def options_in_page(name):
    return options_in(shown(name), " {5,7}")


def options_in_help(ntx, *command, program="ntx"):
    return options_in(ntx.ok(*command, "--help", program=program).stdout, "  ")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_well_formed(name):
    result = mandoc("-Tlint", "-Wwarning", PAGES[name])
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert not re.search("@[A-Z]+@", shown(name))


def test_ntx_has_every_command_and_option(ntx):
    commands = re.findall(r"^  ([a-z]+) ", ntx.ok("--help").stdout, re.MULTILINE)
    assert re.findall(r"^   ntx ([a-z]+)", shown("ntx"), re.MULTILINE) == commands
    options = set().union(*(options_in_help(ntx, command) for command in commands))
    assert {"-m", "--shard", "--n-predict"} < options < options_in_page("ntx")


def test_the_frontend_has_the_options_that_ntx_lacks(ntx):
    own = options_in_help(ntx, program="ntx-frontend") - options_in_page("ntx")
    assert "--worker" in own
    assert options_in_page("ntx-frontend") == own


@pytest.mark.parametrize("daemon", ["ntx-gpuworker", "ntx-ioserver"])
def test_a_daemon_has_exactly_its_options(ntx, daemon):
    assert "--listen" in options_in_page(daemon)
    assert options_in_page(daemon) == options_in_help(ntx, program=daemon)


def test_libntx_has_the_declarations_and_constants_of_its_header():
    header = re.sub(r"(?s)/\*.*?\*/", "", (SOURCE / "frontend/libntx/ntx.h").read_text())
    synopsis = shown("libntx").partition("DESCRIPTION")[0]

    def declarations(text):
        return {" ".join(found.split()) for found in re.findall(r"\w[\w *]*\([^;{]*\);", text)}

    assert "void ntx_free(struct ntx *ntx);" in declarations(header)
    assert declarations(synopsis.partition("<ntx.h>")[2]) == declarations(header)
    assert set(re.findall(r"NTX_\w+", shown("libntx"))) == set(re.findall(r"(NTX_\w+) =", header))
