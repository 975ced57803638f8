"""The set-up scripts on a stand-in machine. tests/vfio runs them on a real kernel."""

import os
import random
import subprocess

import pytest

from tests.support.places import SOURCE
from tests.support.programs import assert_refused
from tests.system.machine import DISK_BYTES, DRIVE, SERIAL

SCRIPTS = ("setup_system.sh", "setup_nvme.sh", "restore_nvme.sh", "write_model.sh")
PARTITION = "sys/block/nvme0n1/nvme0n1p1"


@pytest.fixture
def model(tmp_path):
    """Longer than one of dd's chunks, ending inside a block, and with an awkward name."""
    path = tmp_path / "my $model's *.gguf"
    path.write_bytes(b"GGUF" + random.Random(1).randbytes((4 << 20) + 1001))
    return path


def blank_disk(machine, name="nvme0n1"):
    path = machine.root / "dev" / name
    path.write_bytes(b"\xee" * DISK_BYTES)
    return path


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_wrong_usage(machine, script):
    assert machine.ok(script, "--help").stdout.startswith(f"Usage: {script} [")
    assert_refused(machine.run_changing_nothing(script, "--force", DRIVE), "--force", status=2)
    assert_refused(machine.run_changing_nothing(script, "a", "b", "c"), "--help", status=2)


def test_binding_and_restoring(machine):
    machine.add_drive("0000:02:00.0", 1)
    machine.mount("259:3", "/home", "ext4", "/dev/nvme1n1p1")
    for _ in range(2):
        machine.ok("setup_nvme.sh", "01:00.0")
        assert (machine.driver(), machine.driver("0000:02:00.0")) == ("vfio-pci", "nvme")
    for _ in range(2):
        machine.ok("restore_nvme.sh", DRIVE)
        assert machine.driver() == "nvme"


def test_a_drive_that_vfio_turns_down_goes_back(machine):
    machine.write("sys/bus/pci/drivers/vfio-pci/refuses")
    assert_refused(machine.run("setup_nvme.sh", DRIVE), "did not take", status=1)
    assert machine.driver() == "nvme"


def test_a_dry_run_shows_the_changes_and_makes_none(machine, model):
    def shown(*args):
        result = machine.run_changing_nothing(*args, "--dry-run")
        assert result.returncode == 0, result
        return result.stdout

    assert "would run: modprobe vfio-pci" in shown("setup_system.sh")
    assert "would run: dd if=" in shown("write_model.sh", model, DRIVE)
    assert f"would write '{DRIVE}' to" in shown("setup_nvme.sh", DRIVE)
    machine.bind(DRIVE, "vfio-pci")
    assert "drivers_probe" in shown("restore_nvme.sh", DRIVE)


def mount_by_alias(machine):
    machine.link("dev/disk/by-label/data", "dev/nvme0n1p1")
    machine.mount("0:35", "/my\\040data", "btrfs", "/dev/disk/by-label/data")


USES = {
    "is mounted on /mnt": lambda m: m.mount("259:0", "/mnt", "xfs", "/dev/nvme0n1"),
    "p1 is mounted on /": lambda m: m.mount("259:1", "/", "ext4", "/dev/root"),
    "p1 is mounted on /my data": mount_by_alias,
    "btrfs": lambda m: m.link("sys/fs/btrfs/0a1b/devices/nvme0n1p1", PARTITION),
    "swap": lambda m: m.write("proc/swaps", "/dev/nvme0n1p1 partition 8 0 -2", append=True),
    "LVM": lambda m: m.write(f"{PARTITION}/holders/dm-0/dm/uuid", "LVM-abc"),
    "dm-crypt": lambda m: m.write(f"{PARTITION}/holders/dm-0/dm/uuid", "CRYPT-LUKS2-abc"),
    "RAID": lambda m: m.write("sys/block/nvme0n1/holders/md127/dev", "9:127"),
    "bcache0": lambda m: m.write(f"{PARTITION}/holders/bcache0/dev", "252:0"),
    "loop7": lambda m: m.write("sys/block/loop7/loop/backing_file", "/dev/nvme0n1p1"),
    "process 4242 (qemu)": lambda m: m.open_in_process("dev/nvme0n1"),
    "in process 4242": lambda m: m.open_in_process("dev/nvme0"),
    "open in process": lambda m: m.open_in_process("dev/ng0n1"),
}


@pytest.mark.parametrize("use", USES)
def test_a_drive_in_use_is_refused(machine, model, use):
    USES[use](machine)
    for args in (("setup_nvme.sh",), ("setup_nvme.sh", "--dry-run"), ("write_model.sh", model)):
        result = machine.run_changing_nothing(*args, DRIVE, input=SERIAL)
        assert_refused(result, DRIVE, "/dev/nvme0n1", use, status=1)


def test_the_disk_behind_a_multipath_controller_is_found(machine):
    machine.add_drive("0000:02:00.0", 1, multipath=True)
    machine.mount("259:3", "/home", "ext4", "/dev/nvme1n1p1")
    assert_refused(machine.run_changing_nothing("setup_nvme.sh", "0000:02:00.0"), "/home")


@pytest.mark.parametrize("script", ["setup_nvme.sh", "restore_nvme.sh"])
def test_a_drive_is_not_taken_from_a_driver_whose_users_cannot_be_seen(machine, script):
    machine.bind(DRIVE, "uio_pci_generic")
    assert_refused(machine.run_changing_nothing(script, DRIVE), "uio_pci_generic", status=1)


def test_a_bound_drive_keeps_its_power(machine):
    allowed = f"sys/bus/pci/devices/{DRIVE}/d3cold_allowed"
    machine.write(allowed, 1)
    machine.ok("setup_nvme.sh", DRIVE)
    assert (machine.root / allowed).read_text() == "0\n"


def test_a_drive_is_not_taken_from_a_running_ioserver(machine):
    machine.bind(DRIVE, "vfio-pci")
    machine.open_in_process("dev/vfio/10")
    assert_refused(machine.run_changing_nothing("restore_nvme.sh", DRIVE), "process 4242")


@pytest.mark.parametrize(
    ("address", "words"),
    [("00:02.0", "not an NVMe"), ("09:00.0", "no PCI device"), ("../../x", "not a PCI address")],
)
def test_a_wrong_address_gets_the_list_of_drives(machine, address, words):
    machine.add_device("0000:00:02.0", "0x030000", "i915", 1)
    result = machine.run_changing_nothing("setup_nvme.sh", address)
    assert result.returncode == 1
    assert words in result.stderr
    assert result.stderr.splitlines()[1:] == [f"  {DRIVE}  nvme       Acme 980 [2J"]


def test_binding_needs_the_iommu_and_a_group_without_other_drivers(machine):
    machine.add_device("0000:00:1c.0", "0x060400", "pcieport", 10)
    machine.ok("setup_nvme.sh", "--dry-run", DRIVE)
    machine.add_device("0000:03:00.0", "0x020000", "igb", 10)
    assert_refused(machine.run_changing_nothing("setup_nvme.sh", DRIVE), "0000:03:00.0", "igb")
    machine.add_device("0000:00:0e.0", "0x010400", "vmd", 10)
    assert_refused(machine.run_changing_nothing("setup_nvme.sh", DRIVE), "Turn VMD off")
    machine.remove("sys/class/iommu/dmar0")
    assert_refused(machine.run_changing_nothing("setup_nvme.sh", DRIVE), "setup_system.sh")


@pytest.mark.parametrize(("block_bytes", "lba"), [(512, 0), (512, 2048), (4096, 3)])
def test_a_model_is_written_where_asked_and_verified(machine, model, block_bytes, lba):
    machine.add_drive("0000:02:00.0", 1, block_bytes=block_bytes)
    disk, args = blank_disk(machine, "nvme1n1"), ("--lba", lba, model, "0000:02:00.0")
    result = machine.ok("write_model.sh", *args, input=f"{SERIAL}\n")
    assert SERIAL not in result.stderr
    wanted = bytearray(
        (b"\xee" * lba * block_bytes + model.read_bytes()).ljust(DISK_BYTES, b"\xee")
    )
    assert disk.read_bytes() == wanted
    assert (machine.root / "commands").exists() == (lba == 0), "only then is a GPT wiped"
    assert machine.run_changing_nothing("write_model.sh", "--verify", *args).returncode == 0

    wanted[lba * block_bytes + model.stat().st_size - 1] ^= 1
    disk.write_bytes(wanted)
    result = machine.run_changing_nothing("write_model.sh", "--verify", "--dry-run", *args)
    assert (result.returncode, "does not hold" in result.stderr) == (1, True)


@pytest.mark.parametrize("lba", [0, 2048])
def test_what_would_be_lost_is_shown_before_the_question(machine, model, lba):
    result = machine.run_changing_nothing("write_model.sh", "--lba", lba, model, DRIVE)
    warning, _ = result.stderr.split("Type the drive's serial")
    assert "/dev/nvme0n1p1: ntfs" in warning
    assert ("ALL its partitions" in warning) == (lba == 0)


def give_the_name_to_another_drive(machine, model):
    machine.remove(f"sys/devices/pci0000:00/{DRIVE}/nvme")
    machine.add_drive(DRIVE, 1)
    machine.add_drive("0000:02:00.0", 0)


@pytest.mark.parametrize(
    "change",
    [
        give_the_name_to_another_drive,
        lambda machine, model: os.truncate(model, 8 << 20),
        lambda machine, model: machine.mount("259:1", "/mnt", "ext4", "/dev/nvme0n1p1"),
    ],
    ids=["the disk's name", "the model's size", "a mount"],
)
def test_nothing_is_written_if_things_change_during_the_question(machine, model, change):
    argv, pipe = [SOURCE / "scripts/write_model.sh", model, DRIVE], subprocess.PIPE
    with subprocess.Popen(argv, env=os.environ | machine.env, stdin=pipe, stderr=pipe) as script:
        said = b""
        while b"serial number" not in said:
            said += (more := script.stderr.read1())
            assert more, said
        change(machine, model)
        before = machine.state()
        script.communicate(f"{SERIAL}\n".encode())
    assert (script.returncode, machine.state() == before) == (1, True)


@pytest.mark.parametrize("answer", ["", "\n", "yes\n", "*\n", SERIAL[:-1]])
def test_nothing_is_written_without_the_serial_number(machine, model, answer):
    result = machine.run_changing_nothing("write_model.sh", model, DRIVE, input=answer)
    assert (result.returncode, "nothing was written" in result.stderr) == (1, True)


def test_what_cannot_be_written_is_refused_before_the_question(machine, model, tmp_path):
    def attempt(*args):
        return machine.run_changing_nothing("write_model.sh", *args, DRIVE, input=SERIAL)

    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "m-00001-of-00010.gguf").symlink_to(model)
    assert_refused(attempt(tmp_path / "page.gguf"), "not a GGUF")
    assert_refused(attempt(tmp_path / "m-00001-of-00010.gguf"), "--merge")
    assert_refused(attempt(tmp_path), "not a file")
    assert_refused(attempt("--lba", (DISK_BYTES - model.stat().st_size) // 512 + 1, model), "fit")
    assert_refused(attempt("--lba", 2**55, model), "--lba", status=2)
    machine.bind(DRIVE, "vfio-pci")
    assert_refused(attempt(model), "restore_nvme.sh")


def test_a_ready_machine_passes_the_check(machine):
    result = machine.run_changing_nothing("setup_system.sh", "--check")
    assert (result.returncode, DRIVE in result.stdout) == (0, True)
    machine.ok("setup_system.sh")
    assert "vfio-pci is loaded" in machine.ok("setup_system.sh", "--check").stdout


@pytest.mark.parametrize(
    ("words", "spoil"),
    [
        ("needs intel_iommu=on", lambda m: m.remove("sys/class/iommu")),
        ("firmware", lambda m: (m.remove("sys/class/iommu"), m.remove("sys/firmware"))),
        (
            "dmesg",
            lambda m: (m.remove("sys/class/iommu"), m.write("proc/cmdline", "intel_iommu=on")),
        ),
        ("remove amd_iommu=off", lambda m: m.write("proc/cmdline", "ro amd_iommu=off")),
        ("CONFIG_VFIO_PCI", lambda m: m.remove("lib/modules")),
        ("WSL2", lambda m: m.write("proc/sys/kernel/osrelease", "5.15.1-microsoft-standard-WSL2")),
    ],
)
def test_the_check_says_what_is_missing(machine, words, spoil):
    spoil(machine)
    result = machine.run_changing_nothing("setup_system.sh", "--check")
    assert (result.returncode, words in result.stdout + result.stderr) == (1, True)


def test_the_iommu_is_turned_on_for_the_next_boot(machine):
    machine.remove("sys/class/iommu")
    assert "update-grub" in machine.run_changing_nothing("setup_system.sh", "--dry-run").stdout
    result = machine.run("setup_system.sh")
    assert (result.returncode, "reboot" in result.stderr) == (1, True)
    assert (machine.root / "commands").read_text() == "update-grub \n"
    assert (machine.root / "etc/default/grub.d/ntx.cfg").read_text() == (
        'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX intel_iommu=on iommu=pt"\n'
    )
