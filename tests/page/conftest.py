import os
import shutil

import pytest

from tests.page.browser import Browser
from tests.serve.conftest import scripted, small, small_model, ticking, ticking_model

__all__ = ["scripted", "small", "small_model", "ticking", "ticking_model"]


def find_program(*names):
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]}")
    return program


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = find_program("chromium", "chromium-browser")
    with Browser(program, tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture(scope="session")
def cmark():
    """GitHub's own reader of Markdown."""
    return find_program("cmark-gfm")
