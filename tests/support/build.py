"""How the programs under test were built."""

from tests.support.places import BUILD

_MAKEFILE = (BUILD / "Makefile").read_text() if (BUILD / "Makefile").exists() else ""

HAS_CUDA = "-DHAVE_CUDA" in _MAKEFILE
# Then they are slow, keep freed memory, and cannot start under a limit on memory.
IS_SANITIZED = "-DNTX_SANITIZE" in _MAKEFILE
