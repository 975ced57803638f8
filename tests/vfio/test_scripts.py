"""The scripts against a real kernel, which knows what is mounted and who has a drive open."""

import re
import struct

import pytest

from tests.support.programs import assert_refused
from tests.vfio.machine import SPARE, bind, block_device, ioserver


def driver(guest):
    return guest.ok(f"basename $(readlink /sys/bus/pci/devices/{SPARE.address}/driver)").strip()


@pytest.fixture
def device(guest):
    """The drive's one partition."""
    (guest.share / "small.gguf").write_bytes(b"GGUF" + bytes(range(256)) * 100)
    table = struct.pack("<446x4xB3xII48xH", 0x83, 2048, 4096, 0xAA55)
    (guest.share / "table").write_bytes(table)
    disk = block_device(guest, SPARE)
    guest.ok(f"dd if=/share/table of={disk} conv=fsync; blockdev --rereadpt {disk}")
    return f"{disk}p1"


@pytest.mark.parametrize(
    ("use", "release", "words"),
    [
        ("mkdosfs {0}; mount -t vfat -o ro {0} /mnt", "umount /mnt", "is mounted on /mnt"),
        ("mkswap {0}; swapon {0}", "swapoff {0}", "swap"),
        ("losetup -r /dev/loop0 {0}", "losetup -d /dev/loop0", "the loop device loop0"),
        (
            "mkdosfs {0}; >/run/ns; /usr/bin/unshare --mount=/run/ns mount -t vfat -r {0} /mnt",
            "/usr/bin/nsenter --mount=/run/ns umount /mnt; umount /run/ns",
            "is claimed by the kernel",
        ),
    ],
    ids=["mounted", "swap", "loop", "mounted in a container"],
)
def test_a_drive_in_use_is_neither_bound_nor_written(guest, device, use, release, words):
    guest.ok(use.format(device))
    before, disk = SPARE.fingerprint(), device.removesuffix("p1")
    try:
        assert_refused(guest.run(f"setup_nvme.sh {SPARE.address}"), disk, words, status=1)
        write = f"echo {SPARE.name} | write_model.sh /share/small.gguf {SPARE.address}"
        assert_refused(guest.run(write), disk, words, status=1)
    finally:
        guest.ok(release.format(device))
    assert driver(guest) == "nvme"
    assert SPARE.fingerprint() == before


def test_a_drive_is_written_bound_read_and_given_back(guest, device):
    write = f"write_model.sh /share/small.gguf {SPARE.address}"
    guest.ok(f"mkdosfs {device}; sync")
    before = SPARE.fingerprint()
    result = guest.run(f"echo wrong | {write}")
    assert result.returncode == 1
    assert re.search(rf'ALL its partitions.*{device}:.* TYPE="vfat"', result.stderr, re.DOTALL)
    guest.ok(f"setup_system.sh --check; setup_nvme.sh --dry-run {SPARE.address}")
    assert (driver(guest), SPARE.fingerprint()) == ("nvme", before)

    guest.ok(f"echo {SPARE.name} | {write}; [ ! -e {device} ]")
    bind(guest, SPARE)
    with ioserver(guest, SPARE) as server:
        guest.ok("verify_drive @io /share/small.gguf")
        assert_refused(guest.run(f"restore_nvme.sh {SPARE.address}"), f"process {server.pid}")
        assert server.end() == 0
    guest.ok(f"restore_nvme.sh {SPARE.address}")
    assert driver(guest) == "nvme"
    block_device(guest, SPARE)
    guest.ok(f"write_model.sh --verify /share/small.gguf {SPARE.address}")
