"""Where the tests find what they do not make themselves."""

import os
from pathlib import Path


def _folder(variable, default):
    return Path(os.environ.get(variable) or default).resolve()


SOURCE = Path(__file__).resolve().parents[2]
BUILD = _folder("NTX_BUILD", SOURCE / "build")
SHARED = _folder("NTX_SHARED", SOURCE.parent / "shared")
CACHE = _folder("NTX_TEST_CACHE", _folder("XDG_CACHE_HOME", Path.home() / ".cache") / "ntx-tests")
