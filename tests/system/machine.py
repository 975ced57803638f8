"""A stand-in for /sys, /proc and /dev, laid out as Linux does, which NTX_SYSROOT points to."""

import os
import shutil
import subprocess

from tests.support.places import SOURCE

DRIVE = "0000:01:00.0"
SERIAL = "S4EW NX0R123456"
DISK_BYTES = 16 << 20

# The scripts learn a device's driver through readlink alone, so this one can play the kernel: it
# first carries out what was written to `unbind` and `drivers_probe`.
READLINK = """
pci=$NTX_SYSROOT/sys/bus/pci
for file in "$pci"/drivers/*/unbind; do
    [[ -s $file ]] && rm "$pci/devices/$(<"$file")/driver" && : >"$file"
done
if [[ -s $pci/drivers_probe ]]; then
    device=$pci/devices/$(<"$pci/drivers_probe")
    driver=$(<"$device/driver_override")
    folder=$pci/drivers/${driver:-nvme}
    [[ ! -d $folder || -e $folder/refuses ]] || ln -s "$folder" "$device/driver"
    : >"$pci/drivers_probe"
fi
exec READLINK "$@"
""".replace("READLINK", shutil.which("readlink"))
MODPROBE = """
[[ -e $NTX_SYSROOT/lib/modules/${!#}.ko ]] || exit 1
[[ $1 == --dry-run ]] || mkdir -p "$NTX_SYSROOT/sys/bus/pci/drivers/$1"
"""
RECORDER = """
echo "${0##*/} $*" >>"$NTX_SYSROOT/commands"
"""


class Machine:
    """It starts with the IOMMU on and one idle drive, DRIVE, whose disk is nvme0n1."""

    def __init__(self, folder):
        self.root, self.bin = folder / "root", folder / "bin"
        self.env = {"NTX_SYSROOT": self.root, "PATH": f"{self.bin}:{os.environ['PATH']}"}
        self.bin.mkdir()
        self.add_program("readlink", READLINK)
        self.add_program("modprobe", MODPROBE)
        self.add_program("update-grub", RECORDER)
        self.add_program("wipefs", RECORDER)
        self.add_program("blkid", 'echo "${!#}: ntfs"')
        self.add_program("nvidia-smi", "exit 127")
        self.write("proc/meminfo", f"MemAvailable: {32 << 20} kB")
        self.write("proc/cmdline", "BOOT_IMAGE=/vmlinuz root=/dev/sda1 ro quiet")
        self.write("proc/sys/kernel/osrelease", "6.1.0-30-amd64")
        self.write("proc/swaps", "Filename\tType\tSize\tUsed\tPriority")
        self.mount("8:1", "/", "ext4", "/dev/sda1")
        self.write("sys/class/iommu/dmar0/uevent")
        self.write("sys/firmware/acpi/tables/DMAR")
        self.write("lib/modules/vfio-pci.ko")
        self.add_drive(DRIVE, 0)

    def add_program(self, name, text):
        (self.bin / name).write_text(f"#!/bin/bash\n{text}")
        (self.bin / name).chmod(0o755)

    def write(self, name, text="", append=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if append else "w") as file:
            print(text, file=file)

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(self.root / target, path.parent.resolve()))

    def remove(self, name):
        path = self.root / name
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def add_device(self, bdf, kind, driver, group, parent="sys/devices/pci0000:00", **attributes):
        """Returns its folder."""
        folder = f"{parent}/{bdf}"
        for name, value in ({"class": kind, "driver_override": ""} | attributes).items():
            self.write(f"{folder}/{name}", value)
        self.link(f"sys/bus/pci/devices/{bdf}", folder)
        self.link(f"sys/kernel/iommu_groups/{group}/devices/{bdf}", folder)
        self.link(f"{folder}/iommu_group", f"sys/kernel/iommu_groups/{group}")
        if driver:
            self.bind(bdf, driver)
        return folder

    def bind(self, bdf, driver):
        (self.root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        self.link(f"sys/bus/pci/devices/{bdf}/driver", f"sys/bus/pci/drivers/{driver}")

    def add_drive(self, bdf, index, multipath=False, block_bytes=512, **attributes):
        """Its disk, nvme{index}n1, has one partition, and the numbers 259:{2 * index} and next."""
        folder = self.add_device(bdf, "0x010802", "nvme", 10 + index, **attributes)
        controller, name = f"{folder}/nvme/nvme{index}", f"nvme{index}n1"
        self.write(f"{controller}/serial", f"{SERIAL}     ")
        self.write(f"{controller}/model", "Acme 980 \x1b[2J          ")
        disk = f"{controller}/{name}"
        if multipath:
            self.write(f"{controller}/nvme{index}c{index}n1/hidden", 1)
            disk = f"sys/devices/virtual/nvme-subsystem/nvme-subsys{index}/{name}"
        self.link(f"sys/block/{name}", disk)
        self.link(f"{controller}/device", folder)
        self.link(f"{disk}/device", controller)
        self.write(f"{disk}/nsid", 1)
        self.write(f"{disk}/size", DISK_BYTES // 512)
        self.write(f"{disk}/queue/logical_block_size", block_bytes)
        self.write(f"{disk}/{name}p1/partition", 1)
        for minor, block in enumerate((disk, f"{disk}/{name}p1"), 2 * index):
            self.write(f"{block}/dev", f"259:{minor}")
            self.add_block(block)

    def add_block(self, folder):
        name = folder.rpartition("/")[2]
        self.link(f"sys/class/block/{name}", folder)
        self.write(f"dev/{name}")

    def mount(self, number, place, kind, source):
        line = f"90 25 {number} / {place} rw,relatime shared:7 - {kind} {source} rw"
        self.write("proc/self/mountinfo", line, append=True)
        self.write("proc/self/mounts", f"{source} {place} {kind} rw 0 0", append=True)

    def open_in_process(self, name):
        self.write("proc/4242/comm", "qemu")
        (self.root / "proc/4242/fd").mkdir()
        (self.root / "proc/4242/fd/7").symlink_to(self.root / name)

    def driver(self, bdf=DRIVE):
        return (self.root / "sys/bus/pci/devices" / bdf / "driver").resolve().name

    def state(self):
        return {
            path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
            for path in self.root.rglob("*")
        }

    def run(self, script, *args, input="", folder=SOURCE / "scripts"):
        argv, env = [folder / script, *map(str, args)], os.environ | self.env
        return subprocess.run(argv, env=env, input=input, capture_output=True, text=True)

    def ok(self, *args, **options):
        result = self.run(*args, **options)
        assert result.returncode == 0, result
        return result

    def run_changing_nothing(self, *args, **options):
        before = self.state()
        result = self.run(*args, **options)
        assert self.state() == before
        return result
