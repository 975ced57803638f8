"""The reference agrees with llama.cpp's recordings, and would not with any plausible mistake."""

from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy import faults, faults_sparse
from tests.accuracy.recorded import LAYOUTS, MODELS, recording

FAULTS = faults.FAULTS | faults_sparse.FAULTS
MTP_FAULTS = faults.MTP_FAULTS | faults_sparse.MTP_FAULTS


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_agrees_with_llama_cpp(name, tmp_path):
    recorded = recording(name)
    for layout in LAYOUTS[name]:
        recorded.write(layout, tmp_path)
    recorded.target.check(recorded.target.exact)
    if recorded.model.mtp:
        recorded.mtp.check(recorded.mtp.exact)


def assert_rejected(mistakes, model, expected):
    excesses = {
        name: min(expected.excess(expected.compute(f(model)))) for name, f in mistakes.items()
    }
    print({name: round(float(excess), 1) for name, excess in excesses.items()})
    assert [name for name, excess in excesses.items() if not excess > 2] == []


@pytest.mark.parametrize("name", FAULTS)
def test_the_tolerance_rejects_each_fault(name):
    assert_rejected(FAULTS[name], MODELS[name], recording(name).target)


@pytest.mark.parametrize("name", MTP_FAULTS)
def test_the_tolerance_rejects_each_fault_of_the_mtp_block(name):
    assert_rejected(MTP_FAULTS[name], MODELS[name], recording(name).mtp)


def test_a_changed_model_does_not_pass_for_the_recorded_one(monkeypatch, tmp_path):
    recorded = recording("granite")
    changed = replace(MODELS["granite"], tensors={"output_norm.weight": np.ones(128)})
    monkeypatch.setitem(MODELS, "granite", changed)
    with pytest.raises(AssertionError, match="granite .* has changed"):
        recorded.write("apart", tmp_path)
