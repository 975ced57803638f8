"""A QEMU guest with an IOMMU and NVMe drives, in which the tests run shell commands as root."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.places import BUILD, SOURCE
from tests.support.programs import wait_until

TIMEOUT_S = 180
# An emulator pays for a fifth level of page tables, and for each byte of a `rep movsb`. It also
# translates a library's code anew for each address at which that is mapped.
CPU = "max,la57=off,erms=off,fsrm=off"
THRIFT = "mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests"
PROGRAMS = (
    *("ntx", "ntx-ioserver", "ntx-gpuworker", "ntx-frontend"),
    *("tests/vfio/lose_pages", "tests/vfio/verify_drive", "tests/vfio/watch_ring"),
)
EVENTS = (
    *("admin_cmd", "io_cmd", "read", "enqueue_req_completion", "irq_msix"),
    *("mmio_start_success", "mmio_shutdown_set", "ub_*"),
)


@dataclass
class Drive:
    name: str  # its serial number too
    slot: int
    size_bytes: int
    block_bytes: int = 512
    mdts: int = 7
    contents: dict = field(default_factory=dict)  # bytes, by offset
    namespace: int = 1
    metadata_bytes: int = 0

    @property
    def address(self):
        return f"0000:00:{self.slot:02x}.0"

    def fingerprint(self):
        """Of every byte of the image that is not in a hole, and of where those are."""
        digest, end = hashlib.sha256(), 0
        with self.image.open("rb", buffering=0) as image, contextlib.suppress(OSError):
            while True:
                start = image.seek(end, os.SEEK_DATA)  # fails when there is no more
                end = image.seek(start, os.SEEK_HOLE)
                digest.update(b"%d" % start + os.pread(image.fileno(), end - start, start))
        return digest.hexdigest(), self.image.stat().st_mtime_ns

    def create(self, folder):
        """Writes the image, and returns QEMU's options."""
        self.image = folder / f"{self.name}.img"
        with self.image.open("wb") as image:
            image.truncate(self.size_bytes)
            for offset, data in self.contents.items():
                os.pwrite(image.fileno(), data, offset)
        return (
            *("-blockdev", f"file,node-name={self.name}-image,filename={self.image}"),
            *("-blockdev", f"raw,node-name={self.name},file={self.name}-image"),
            "-device",
            f"nvme,id={self.name},serial={self.name},addr={self.slot:x}.0,mdts={self.mdts}",
            "-device",
            f"nvme-ns,id={self.name}-ns,bus={self.name},drive={self.name},nsid={self.namespace},"
            f"logical_block_size={self.block_bytes},physical_block_size={self.block_bytes},"
            f"ms={self.metadata_bytes}",
        )


def make_initramfs(kernel, folder):
    root = folder / "root"
    shutil.copytree(kernel / "modules", root / "modules")
    shutil.copytree(SOURCE / "scripts", root / "ntx/scripts")
    for program in PROGRAMS:
        subprocess.run(
            ["strip", "-go", root / "ntx" / Path(program).name, BUILD / program], check=True
        )
    for name in "boot", "etc":
        (root / name).mkdir()
    shutil.copy("/etc/ld.so.cache", root / "etc")
    shutil.copy(shutil.which("busybox"), root / "boot")
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    pack = "chmod -R a+rX . && find . | busybox cpio -o -H newc -R 0:0 >../initramfs"
    subprocess.run(pack, shell=True, cwd=root, check=True, stderr=subprocess.DEVNULL)
    return folder / "initramfs"


class Job:
    """A program in the guest's background."""

    def __init__(self, guest, name, command):
        self._guest = guest
        self._log, self._status, pid = (guest.share / f"{name}.{s}" for s in ("log", "end", "pid"))
        guest.run(
            f"({command} >/share/{name}.log 2>&1 & echo $! >/share/{name}.pid\n"
            f"wait $!; echo $? >/share/{name}.end) &"
        )
        self.pid = self._await_number(pid)

    @staticmethod
    def _await_number(path):
        assert wait_until(lambda: path.exists() and path.read_text(), TIMEOUT_S)
        return int(path.read_text())

    def log(self):
        """All that it has printed."""
        return self._log.read_text() if self._log.exists() else ""

    def await_words(self, words):
        wait_until(lambda: words in self.log() or self._status.exists(), TIMEOUT_S)
        assert words in self.log()

    def wait(self):
        return self._await_number(self._status)

    def end(self, signal="TERM"):
        """Returns its exit status."""
        if not self._status.exists():
            self._guest.run(f"kill -{signal} {self.pid}")
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.end("KILL")


class Trace:
    """What the emulated drives see from now on, by QEMU's own account."""

    def __init__(self, path):
        self._path, self._start = path, path.stat().st_size

    def events(self):
        """(name, its numbers by name), in order."""
        with self._path.open() as file:
            file.seek(self._start)
            return [
                (name, {k: int(v, 0) for k, v in re.findall(r"(\w+) (\d\w*)", details)})
                for name, details in re.findall(r"pci_nvme_(\w+) (.*)\n", file.read())
            ]

    def all(self, wanted):
        return [numbers for name, numbers in self.events() if name == wanted]

    def in_flight(self):
        """How many reads were under way, after each that began or ended."""
        steps = (
            1 if name == "io_cmd" else -1
            for name, numbers in self.events()
            if name == "io_cmd" or (name == "enqueue_req_completion" and numbers["cqid"] == 1)
        )
        return list(itertools.accumulate(steps, initial=0))


class Guest:
    def __init__(self, kernel, folder, drives):
        self.share = folder / "share"  # the guest's /share
        self.share.mkdir()
        self.share.chmod(0o755)
        self._console, self._trace = folder / "console", folder / "trace"
        self._numbers = itertools.count()
        (shell, its_shell), (monitor, its_monitor) = socket.socketpair(), socket.socketpair()
        fds = its_shell.fileno(), its_monitor.fileno()
        # Always emulated, so that the tests are the same with and without KVM.
        command = [
            "qemu-system-x86_64",
            *("-machine", "q35", "-accel", "tcg", "-cpu", CPU, "-m", "2048"),
            *("-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", kernel / "vmlinux", "-initrd", make_initramfs(kernel, folder)),
            *("-append", f"console=ttyS0 quiet panic=-1 intel_iommu=on no_timer_check {THRIFT}"),
            *("-serial", f"file:{self._console}", "-device", "intel-iommu,intremap=on"),
            *(
                "-virtfs",
                "local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap",
            ),
            *("-virtfs", f"local,path={self.share},mount_tag=share,security_model=none"),
            *("-chardev", f"socket,id=shell,fd={fds[0]}", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=shell"),
            *("-chardev", f"socket,id=monitor,fd={fds[1]}", "-mon", "monitor,mode=control"),
            *(word for drive in drives for word in drive.create(folder)),
            *(word for event in EVENTS for word in ("-trace", f"pci_nvme_{event}")),
            *("-D", self._trace),
        ]
        self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds)
        for end in its_shell, its_monitor:
            end.close()
        for end in shell, monitor:
            end.settimeout(TIMEOUT_S)
        with shell, monitor:
            self._shell, self._monitor = shell.makefile("rw"), monitor.makefile("rw")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._qemu.kill()
        self._qemu.wait()

    def _answer(self):
        try:
            line = self._shell.readline()
        except TimeoutError:
            line = ""
        assert line, f"the guest has stopped:\n{self._console.read_text()}"
        return line

    def await_boot(self):
        self._answer()
        self._ask_qemu("qmp_capabilities")

    def run(self, script):
        """A CompletedProcess with any status. What it starts in the background goes on."""
        number = next(self._numbers)
        (self.share / f"{number}.sh").write_text(script)
        print(number, file=self._shell, flush=True)
        status = int(self._answer())
        outputs = [(self.share / f"{number}.{name}").read_text() for name in ("out", "err")]
        return subprocess.CompletedProcess(script, status, *outputs)

    def ok(self, script):
        """The output of a script in which every command must succeed."""
        result = self.run(f"set -e\n{script}")
        assert result.returncode == 0, result
        return result.stdout

    def start(self, command):
        return Job(self, f"job{next(self._numbers)}", command)

    def _ask_qemu(self, command, **arguments):
        print(
            json.dumps({"execute": command, "arguments": arguments}), file=self._monitor, flush=True
        )
        while "return" not in (answer := json.loads(self._monitor.readline())):
            assert "error" not in answer, answer
        return answer["return"]

    def throttle(self, drive, reads_a_second):
        """0 lifts the limit."""
        limits = dict.fromkeys(("bps", "bps_rd", "bps_wr", "iops", "iops_wr"), 0)
        limits["iops_rd"] = reads_a_second
        self._ask_qemu("block_set_io_throttle", id=f"{drive.name}-ns", **limits)

    @contextlib.contextmanager
    def _reading_from(self, drive, node):
        """Meanwhile that block node of QEMU's stands in for the drive's image."""

        def connect(file):
            options = {"driver": "raw", "node-name": drive.name, "file": file}
            self._ask_qemu("blockdev-reopen", options=[options])

        name = {"node-name": f"{drive.name}-fault"}
        self._ask_qemu("blockdev-add", **name, **node)
        connect(name["node-name"])
        try:
            yield
        finally:
            connect(f"{drive.name}-image")
            self._ask_qemu("blockdev-del", **name)

    def bad_blocks(self, drive, offsets, once=False):
        """A context in which reads of these bytes fail: always, or only the first of each."""
        rules = [{"event": "read_aio", "sector": at // 512, "once": once} for at in offsets]
        node = {"driver": "blkdebug", "image": f"{drive.name}-image", "inject-error": rules}
        return self._reading_from(drive, node)

    def losing_data(self, drive):
        """A context in which reads succeed and write nothing."""
        node = {"driver": "null-co", "size": drive.size_bytes, "read-zeroes": False}
        return self._reading_from(drive, node)

    def trace(self):
        return Trace(self._trace)
