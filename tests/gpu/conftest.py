"""Lets a test print its figures past pytest's capture."""

import json

import pytest


@pytest.fixture
def show(capsys):
    def print_figures(name, figures):
        with capsys.disabled():
            print(f"\n{name}:", json.dumps(figures))

    return print_figures
