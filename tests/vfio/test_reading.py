"""Every byte of drives of several kinds arrives, and what cannot be read is refused by name."""

import re

import pytest

from tests.support.programs import assert_refused, wait_until
from tests.vfio.guest import TIMEOUT_S
from tests.vfio.machine import (
    ADDRESS,
    FAR_BLOCK,
    HUGE,
    METADATA,
    MIB,
    PATTERN,
    PLAIN,
    SMALL_MDTS,
    SPARE,
    VERIFY,
    bind,
    ioserver,
    watching,
)

CAP_IPC_LOCK = 1 << 14


@pytest.mark.parametrize(
    ("drive", "block", "largest"),
    [(PLAIN, 0, 4 * MIB), (SMALL_MDTS, 1, 8192), (HUGE, FAR_BLOCK, 4 * MIB)],
    ids=["chained lists", "4096-byte blocks and a small MDTS", "64-bit block numbers"],
)
def test_every_byte_arrives_while_regions_come_and_go(guest, drive, block, largest):
    with watching(guest, drive) as trace, ioserver(guest, drive, f"--nvme-lba {block}") as server:
        assert f"all {len(PATTERN)} bytes are equal" in guest.ok(VERIFY)
        assert server.end() == 0
    reads = trace.all("read")
    assert max(read["count"] for read in reads) == largest
    assert min(read["lba"] for read in reads) == block
    assert {read["nsid"] for read in reads} == {drive.namespace}
    assert len(trace.all("mmio_start_success")) == 1  # so nothing had to be mended
    assert [command["opc"] for command in trace.all("admin_cmd")[-2:]] == [0x00, 0x04]
    assert trace.events()[-1][0] == "mmio_shutdown_set"


def test_a_difference_would_be_found(guest):
    with watching(guest, PLAIN), ioserver(guest, PLAIN):
        (guest.share / "other").write_bytes(PATTERN[: 3 * MIB] + bytes([PATTERN[3 * MIB] ^ 1]))
        result = guest.run(f"verify_drive {ADDRESS} /share/other")
        assert_refused(result, f"differs from the file at byte {3 * MIB}")


def test_it_serves_another_user_with_one_capability_under_seccomp(guest):
    """More is pinned than `ulimit -l` allows, and the loop takes the drive's interrupts."""
    with watching(guest, PLAIN), ioserver(guest, PLAIN, "--user nobody") as server:
        guest.ok(f"prlimit --pid {server.pid} --memlock=0")
        guest.ok(f"/usr/bin/setpriv --reuid nobody --regid nogroup --clear-groups {VERIFY}")
        threads = guest.ok(f"cat /proc/{server.pid}/task/*/status")
        interrupts = re.search(r"(\d+) +IR-PCI-MSI.*vfio-msix", guest.ok("cat /proc/interrupts"))
        unread = f"grep eventfd-count /proc/{server.pid}/fdinfo/* | grep -v ' 0$'"
        assert wait_until(lambda: not guest.run(unread).stdout, TIMEOUT_S)
    assert int(interrupts[1]) > 0
    wanted = {"CapEff": CAP_IPC_LOCK, "CapPrm": CAP_IPC_LOCK, "CapBnd": 0, "NoNewPrivs": 1}
    for name, value in (wanted | {"Seccomp": 2}).items():
        assert {int(found, 16) for found in re.findall(rf"{name}:\s(\w+)", threads)} == {value}


def test_what_cannot_be_read_is_refused_with_the_reason(guest):
    def refused(options, *words, prefix=""):
        result = guest.run(f"{prefix} ntx-ioserver --listen @other --nvme {options}")
        assert_refused(result, *words, status=1)

    refused("00:1e.0", "0000:00:1e.0", "no such PCI device")
    refused("00:00.0", "not an NVMe drive")
    refused(SPARE.address, "bound to nvme", f"setup_nvme.sh {SPARE.address}")
    bind(guest, METADATA)
    refused(METADATA.address, "8 of metadata")
    with watching(guest, PLAIN):
        n_blocks = len(PATTERN) // 512
        refused(f"{PLAIN.address} --nvme-lba {n_blocks}", f"it has {n_blocks} blocks of 512")
        refused(f"{PLAIN.address} /missing", "cannot open /missing")
        refused(PLAIN.address, "use sudo", prefix="/usr/bin/setpriv --reuid nobody")
        with ioserver(guest, PLAIN):
            refused(PLAIN.address, "another process is using it")
