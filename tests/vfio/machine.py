"""The guest's drives, and the ioserver on one of them."""

import contextlib
import json
import random
import re

from tests.vfio.guest import Drive

MIB = 1 << 20
ADDRESS = "@io"

# No two blocks are alike, and it ends neither with a page nor with a drive's largest command.
PATTERN = random.Random(1).randbytes(10 * MIB + 1536)
FAR_BLOCK = (1 << 32) + 3
MODEL_BLOCK = 2051

# This takes commands of 4 MiB, and the pattern ends where it does.
PLAIN = Drive("plain", 8, len(PATTERN), mdts=10, contents={0: PATTERN})
SMALL_MDTS = Drive("narrow", 9, 12 * MIB, 4096, mdts=1, contents={4096: PATTERN}, namespace=3)
HUGE = Drive(
    "huge", 10, FAR_BLOCK * 512 + 12 * MIB - 1536, mdts=0, contents={FAR_BLOCK * 512: PATTERN}
)
FAULTY = Drive("faulty", 11, 32 * MIB, contents={0: PATTERN, 20 * MIB: PATTERN})
METADATA = Drive("metadata", 12, MIB, metadata_bytes=8)
# These are blank until a test writes to them.
MODEL_512 = Drive("model512", 13, 32 * MIB, mdts=2)
MODEL_4096 = Drive("model4096", 14, 32 * MIB, 4096, mdts=3)
SPARE = Drive("spare", 15, 4 * MIB)
MIXTURE = Drive("mixture", 16, 8 * MIB)
DRIVES = (PLAIN, SMALL_MDTS, HUGE, FAULTY, METADATA, MODEL_512, MODEL_4096, SPARE, MIXTURE)

# Delete and Create I/O Submission and Completion Queue, Identify, Set Features; and Read.
ADMIN_OPCODES, IO_OPCODES = {0x00, 0x01, 0x04, 0x05, 0x06, 0x09}, {0x02}
UNRECOVERED_READ_ERROR = 0x281
# In the configuration space of QEMU's controller.
COMMAND, MEMORY_ONLY = 0x04, 2
POWER_STATE, D0, D3 = 0x64, 0, 3


def bind(guest, drive):
    link = f"/sys/bus/pci/drivers/vfio-pci/{drive.address}"
    guest.ok(f"[ -e {link} ] || setup_nvme.sh {drive.address}")


def count_resets(trace):
    return len(trace.all("mmio_start_success")) - 1


def count_read_errors(trace):
    completions = trace.all("enqueue_req_completion")
    return sum(completion["status"] == UNRECOVERED_READ_ERROR for completion in completions)


def count_reads_of(trace, offset):
    """On a drive with blocks of 512 bytes."""
    return sum(0 <= offset // 512 - read["lba"] < read["nlb"] for read in trace.all("read"))


def failed_byte(message):
    return int(re.search(r"at byte (\d+):", message)[1])


def write_config(guest, drive, at, byte):
    path = f"/sys/bus/pci/devices/{drive.address}/config"
    guest.ok(f"printf '\\{byte:o}' | dd of={path} bs=1 seek={at} conv=notrunc")


def block_device(guest, drive):
    """Its name under the kernel's driver, which makes it some time after binding."""
    pattern = f"/sys/bus/pci/devices/{drive.address}/nvme/*/nvme*n*"
    return guest.ok(
        "for try in $(seq 600); do\n"
        f"    set -- {pattern}; [ -e /dev/${{1##*/}} ] && break; sleep 0.1\n"
        "done\n"
        "ls /dev/${1##*/}"
    ).strip()


@contextlib.contextmanager
def watching(guest, drive):
    """Binds the drive, and yields a trace. Whatever happens meanwhile must only read the drive,
    break no rule that QEMU knows of, and make the IOMMU refuse nothing."""
    bind(guest, drive)
    guest.ok("dmesg -c")
    trace, before = guest.trace(), drive.fingerprint()
    try:
        yield trace
    finally:
        guest.throttle(drive, 0)
    assert {command["opc"] for command in trace.all("admin_cmd")} <= ADMIN_OPCODES
    assert {command["opc"] for command in trace.all("io_cmd")} <= IO_OPCODES
    assert not [name for name, _ in trace.events() if name.startswith("ub_")]
    assert "DMAR" not in guest.ok("dmesg")
    assert drive.fingerprint() == before


@contextlib.contextmanager
def ioserver(guest, drive, options=""):
    with guest.start(f"ntx-ioserver -v --listen {ADDRESS} --nvme {drive.address} {options}") as job:
        job.await_words("listening on")
        yield job


VERIFY = f"verify_drive {ADDRESS} /tmp/pattern"


def answer(output):
    result = json.loads(output)
    return result["output_ids"], result["logprobs"]
