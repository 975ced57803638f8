"""The large models, which variables of the environment name."""

import os

import pytest


def model_in(variable):
    """The path in the variable. Without one, the test skips."""
    return os.environ.get(variable) or pytest.skip(f"{variable} names no model")
