"""The source keeps the shape that docs/architecture.md describes."""

import re
from collections import defaultdict

import pytest

from tests.support.places import SOURCE


def sources(*folders):
    paths = (path for folder in folders for path in (SOURCE / folder).rglob("*"))
    return [path for path in paths if path.suffix in {".c", ".h", ".cu", ".cuh"}]


def test_a_folder_includes_only_those_below_it():
    manual = (SOURCE / "docs/architecture.md").read_text()
    table = manual.split("| Folder | Job |")[1].split("\n\n")[0]
    folders = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert set(folders) == {p.name for p in (SOURCE / "gpuworker").iterdir() if p.is_dir()}
    for place, folder in enumerate(folders):
        for path in sources(f"gpuworker/{folder}"):
            included = set(re.findall(r'#include "gpuworker/(\w+)/', path.read_text()))
            assert included <= set(folders[place:]), path


@pytest.mark.parametrize("folders", [("gpuworker", "kernels"), ("frontend",), ("ioserver",)])
def test_a_struct_tag_means_one_thing_in_a_program(folders):
    files = defaultdict(list)
    for path in sources(*folders, "shared"):
        for tag in re.findall(r"\bstruct (\w+) \{", path.read_text()):
            files[tag].append(path.name)
    assert len(files) > 20
    assert {tag: names for tag, names in files.items() if len(names) > 1} == {}
