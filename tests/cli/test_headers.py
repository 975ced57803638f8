"""ntx takes the keys, tensors and types of published files, and places all their weights."""

import re
from collections import Counter

import pytest

from tests.cli.headers import HEADERS
from tests.cli.test_plan import CARD, written
from tests.support.tiny import NGRAM_TABLE


@pytest.mark.parametrize("name", HEADERS)
def test_plan(ntx, tmp_path, name):
    header = HEADERS[name]
    tensors = header.all_tensors()
    counts = Counter(tensor.type for tensor in tensors.values())
    sizes = {name: tensor.data.nbytes for name, tensor in tensors.items()}
    assert len(tensors) == header.n_tensors
    assert {type: counts[type] for type in header.counts} == header.counts
    if header.size_bytes:
        assert sum(sizes.values()) == pytest.approx(header.size_bytes, rel=0.003)
    if header.billions:
        n_decimals = len(header.billions.partition(".")[2])
        assert f"{header.n_weights() / 1e9:.{n_decimals}f}" == header.billions

    with written(header, tmp_path) as path:
        options = *CARD, "--ram", "64G", "--draft-model", "none"
        plan = ntx.json("plan", "-m", path, *options, env={"CUDA_VISIBLE_DEVICES": ""})
    unplaced = NGRAM_TABLE, f"blk.{header.model.n_layers}."
    sizes = {name: size for name, size in sizes.items() if not re.match(header.unused, name)}
    placed_bytes = sum(size for name, size in sizes.items() if not name.startswith(unplaced))
    assert sum(plan["weight_bytes"].values()) == pytest.approx(placed_bytes, rel=1e-4)
