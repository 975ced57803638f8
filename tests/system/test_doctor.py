"""`ntx doctor` on a stand-in machine, whose nvidia-smi is a script."""

import json
import os
import re
import resource

import pytest

from tests.support.build import HAS_CUDA, IS_SANITIZED
from tests.support.places import BUILD
from tests.system.machine import DRIVE

GPU = "0000:0a:00.0"
BUSY = "P0, 97"  # its power state and utilization


@pytest.fixture
def doctor(ntx, machine):
    def examine(topic, *args, status=0, **options):
        """The findings on that topic, as lines."""
        result = ntx.run("doctor", "--json", *args, env=machine.env, **options)
        report = json.loads(result.stdout)
        assert (result.returncode, report["ok"], result.stderr) == (status, status == 0, "")
        for finding in report["findings"]:
            assert (finding["cure"] is None) == (finding["level"] == "ok"), finding
        return [
            "{level}: {text}; {cure}".format(**finding)
            for finding in report["findings"]
            if finding["topic"] == topic
        ]

    return examine


def assert_found(findings, *patterns):
    assert len(findings) == len(patterns), findings
    for finding, pattern in zip(findings, patterns, strict=True):
        assert re.match(pattern, finding), finding


def link(best, now=None):
    """sysfs's attributes, from (GT/s, lanes)."""
    attributes = {}
    for which, (speed, width) in {"max": best, "current": now or best}.items():
        attributes[f"{which}_link_speed"] = f"{speed:.1f} GT/s PCIe"
        attributes[f"{which}_link_width"] = width
    return attributes


def add_gpu(machine, ports=(), now=None, state=BUSY, driver="590.48.01", capability="8.6"):
    """A card that can do PCIe 4 x16, behind `ports`, the first of them at the CPU."""
    parent = "sys/devices/pci0000:00"
    for bus, port in enumerate(ports):
        parent = machine.add_device(f"0000:0{bus}:01.1", "0x060400", "pcieport", 1, parent, **port)
    machine.add_device(GPU, "0x030000", "nvidia", 2, parent, vendor="0x10de", **link((16, 16), now))
    machine.write("dev/nvidia-uvm")
    answer = f"00000000:0A:00.0, {driver}, {capability}, 23552, {state}, RTX 3090, rev. 2"
    machine.add_program("nvidia-smi", f"echo '{answer}'")


FULL = "ok: RTX 3090, rev. 2 has its full link, PCIe 4 x16 \\(31.5 GB/s\\)"
LINKS = {
    "full": ([link((32, 16), (16, 16))], (16, 16), BUSY, [f"{FULL};"]),
    "idle": (
        [link((16, 16), (2.5, 16))],
        (2.5, 16),
        "P8, 3",
        [f"{FULL}, which it slows while idle"],
    ),
    "woken by the question": ([], (2.5, 16), "P0, 0", [f"{FULL}, which it slows while idle"]),
    "slow at work": (
        *([link((16, 16), (2.5, 16))], (2.5, 16), "P2, 40"),
        [r"warning: .* runs at PCIe 1 x16 \(4.0 GB/s\), though .* PCIe 4 x16 .*; reseat"],
    ),
    "narrow while idle": (
        *([link((16, 16), (2.5, 8))], (2.5, 8), "P8, 3"),
        ["warning: .* runs at PCIe 4 x8 .*; if that stays so while a model is running"],
    ),
    "old slot": (
        *([link((8, 16))], (8, 16), BUSY),
        [r"warning: .* can do PCIe 4 x16 .* only PCIe 3 x16 \(15.8 GB/s\); move it"],
    ),
    "fast but narrow slot": (
        [link((32, 4), (16, 4))],
        (16, 4),
        BUSY,
        ["warning: .* only PCIe 4 x4"],
    ),
    "behind the chipset": (
        *([link((8, 4)), link((8, 4)), link((16, 16))], (16, 16), BUSY),
        ["warning: .* only PCIe 3 x4"],
    ),
    "both faults": (
        *([link((8, 16), (8, 1))], (8, 1), BUSY),
        ["warning: .* runs at PCIe 3 x1 ", "warning: .* only PCIe 3 x16"],
    ),
}


@pytest.mark.parametrize("case", LINKS)
def test_the_link_of_the_gpu(doctor, machine, case):
    *setup, patterns = LINKS[case]
    add_gpu(machine, *setup)
    assert_found(doctor("link"), *patterns)


def test_the_ports_of_a_virtual_machine_are_not_believed(doctor, machine):
    add_gpu(machine, [link((2.5, 1))])
    machine.write("proc/cpuinfo", "flags\t: fpu hypervisor avx2")
    assert_found(doctor("link"), FULL)


@pytest.mark.parametrize(
    ("card", "with_cuda"),
    [({}, "ok: .* 23.0 GiB free"), ({"driver": "440.33"}, "warning: .* 440.33 is too old")],
)
def test_the_driver_must_suit_the_build(doctor, machine, card, with_cuda):
    add_gpu(machine, **card)
    assert_found(doctor("gpu"), with_cuda if HAS_CUDA else "warning: .* built without CUDA")


def test_why_there_is_no_gpu(doctor, machine):
    assert_found(doctor("gpu"), "note: no NVIDIA GPU was found")
    add_gpu(machine, capability="7.5")
    assert_found(doctor("gpu"), "warning: .* compute capability 7.5")
    machine.remove("dev/nvidia-uvm")
    assert_found(doctor("gpu")[1:], "note: /dev/nvidia-uvm is missing.*nvidia-modprobe")
    machine.add_program("nvidia-smi", "echo 'Failed to initialize NVML: a mismatch'; exit 18")
    assert_found(doctor("gpu"), "warning: .*NVML: a mismatch; reboot")
    machine.add_program("nvidia-smi", "exit 127")
    assert_found(doctor("gpu"), "warning: .* there is no nvidia-smi")
    machine.bind(GPU, "nouveau")
    assert_found(doctor("gpu"), f"warning: .* {GPU} has the driver nouveau")


def test_limits_on_memory(doctor, machine, tiny_model):
    assert_found(doctor("memory", "-m", tiny_model), "ok: 32.0 GiB")
    machine.mount("0:30", "/sys/fs/cgroup", "cgroup2", "cgroup2")
    machine.write("proc/self/cgroup", "0::/box")
    machine.write("sys/fs/cgroup/box/memory.max", 1 << 20)
    machine.write("sys/kernel/mm/transparent_hugepage/shmem_enabled", "always never [deny] force")
    assert_found(
        doctor("memory", "-m", tiny_model),
        "warning: a cgroup leaves 1.0 MiB",
        "note: .* huge pages",
        "warning: the model's .* more than VRAM and RAM hold",
    )


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer cannot start under such a limit")
def test_a_limit_on_address_space(doctor):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 46, 1 << 46))

    assert_found(doctor("memory", preexec_fn=limit), "ok", "warning: address space .*ulimit -v")


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("nfs4", "network"), ("fuse.sshfs", "FUSE"), ("fuseblk", "FUSE"), ("tmpfs", "in RAM")],
)
def test_a_model_on_a_slow_file_system(doctor, machine, tiny_model, tmp_path, kind, fault):
    machine.mount("0:50", str(tiny_model.parent)[:-1], "cifs", "//a/namesake")
    machine.mount("0:51", tiny_model.parent, kind, "server:/models")
    (tmp_path / "link.gguf").symlink_to(tiny_model)
    findings = doctor("storage", "-m", tmp_path / "link.gguf")[1:]
    assert_found(findings, f"warning: .* is on {tiny_model.parent} \\({kind}\\), .*{fault}.*; copy")


def test_without_a_model_those_in_the_caches_are_looked_at(doctor, machine, ntx, tiny_model):
    folder = ntx.home / ".lmstudio/models/org/repo"
    folder.mkdir(parents=True)
    for name in ("a-Q8_0.gguf", "b-Q4_0.gguf"):
        os.link(tiny_model, folder / name)
    machine.mount("0:51", ntx.home, "nfs", "server:/home")
    assert_found(doctor("storage")[1:], "warning: .*gguf is on .* a network file system")


def test_the_disks_under_a_model(doctor, machine, tiny_model):
    machine.add_drive("0000:02:00.0", 1, **link((16, 4), (16, 2)))
    disks = {"sda": "ata1/host0", "sdb": "ata2/host1", "sdc": "usb2/2-1"}
    for name, way in disks.items():
        machine.write(f"sys/devices/{way}/{name}/queue/rotational", int(name == "sdb"))
        machine.link(f"sys/devices/virtual/md0/slaves/{name}", f"sys/devices/{way}/{name}")
    machine.link("sys/devices/virtual/md0/slaves/nvme1n1p1", "sys/class/block/nvme1n1p1")
    machine.link("sys/devices/virtual/dm-0/slaves/md0", "sys/devices/virtual/md0")
    machine.write("sys/devices/virtual/dm-0/dm/uuid", "CRYPT-LUKS2-1")
    machine.add_block("sys/devices/virtual/dm-0")
    machine.link("dev/mapper/vault", "dev/dm-0")
    machine.mount("0:40", tiny_model.parent, "btrfs", "/dev/mapper/vault")
    assert_found(
        doctor("storage", "-m", tiny_model)[1:],
        "note: .* dm-crypt",
        "ok: .* is on nvme1n1;",
        "warning: nvme1n1 runs at PCIe 4 x2",
        "warning: .* sda, a SATA drive",
        "warning: .* sdb, a spinning disk",
        "warning: .* sdc, a USB drive",
    )


def test_io_uring_that_is_forbidden(doctor):
    findings = doctor("storage", prefix=[BUILD / "tests/io/without_uring"])
    assert_found(findings, "note: io_uring is not allowed")


def test_wsl2(doctor, machine, tiny_model):
    machine.write("proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2")
    machine.mount("0:60", tiny_model.parent, "9p", "C:\\134")
    assert_found(doctor("system"), "warning: this is WSL2.*wslconfig")
    assert_found(doctor("storage", "-m", tiny_model)[1:], "warning: .*9p.*WSL2's own file system")
    assert_found(doctor("vfio", "--nvme", DRIVE, status=1), "problem: WSL2 has no VFIO")


def test_what_a_drive_lacks(doctor, machine):
    def problems(drive):
        return doctor("vfio", "--nvme", drive, status=1)[1:]

    assert_found(problems("0000:09:00.0"), "problem: there is no NVMe drive")
    assert_found(problems(DRIVE), f"problem: .* not bound .*; sudo .*setup_nvme.sh {DRIVE}")
    machine.ok("setup_nvme.sh", DRIVE)
    assert_found(doctor("vfio", "--nvme", "01:00.0"), "ok: the IOMMU", "ok: .* bound to vfio-pci")
    machine.add_device("0000:03:00.0", "0x020000", "igb", 10)
    assert_found(problems(DRIVE), "ok", "problem: .* group with 0000:03:00.0, .* igb.*; move")
    machine.bind("0000:03:00.0", "vmd")
    assert_found(problems(DRIVE), "ok", "problem: .*; turn VMD off")

    machine.remove("sys/class/iommu/dmar0")
    assert doctor("vfio") == []
    assert_found(
        doctor("vfio", "--nvme", DRIVE, status=1), "problem: the IOMMU is off.*setup_system"
    )


def test_the_table_keeps_a_name_from_steering_the_terminal(ntx, machine, tiny_model, tmp_path):
    model = tmp_path / "a\x1b[2J\nb.gguf"
    os.link(tiny_model, model)
    machine.mount("0:51", tmp_path, "nfs", "server:/models")
    table = ntx.ok("doctor", "-m", model, env=machine.env).stdout
    assert re.search(r"^warning +storage +.*b\.gguf is on .*\n +cure: +copy", table, re.MULTILINE)
    assert "\x1b" not in table


def test_this_machine(ntx):
    topics = {finding["topic"] for finding in ntx.json("doctor")["findings"]}
    assert topics >= {"system", "gpu", "memory", "storage"}
    assert "vfio" not in topics
