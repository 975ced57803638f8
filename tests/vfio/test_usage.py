"""Options for a drive that are refused before any device is looked at."""

import pytest

from tests.support.programs import assert_refused


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--nvme nvme0n1", "'nvme0n1' is not a PCI address"),
        ("--nvme-lba 8 model.gguf", "need --nvme"),
        ("--nvme-lba -1", "--nvme-lba"),
        ("--nvme-timeout 0", "--nvme-timeout"),
    ],
)
def test_wrong_usage_is_named(ntx, arguments, words):
    assert_refused(ntx.run(*arguments.split(), program="ntx-ioserver"), words, status=2)
