"""The guest's Linux: Debian's kernel package, cut down to what boots in a few seconds."""

import fcntl
import lzma
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

# Each is loaded after those that it names as its dependencies.
MODULES = (
    *("virtio_pci", "virtio_console", "9pnet_virtio", "9p"),
    *("vfio_iommu_type1", "vfio-pci", "crct10dif_generic", "nvme"),
    *("loop", "vfat", "nls_cp437", "nls_ascii"),
)


class UnavailableError(Exception):
    pass


def download(folder):
    """Unpacks the package that linux-image-amd64 stands for."""

    def apt(*command):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    def attempt():
        name = re.search(
            r"Depends: (linux-image-\S+)", apt("apt-cache", "depends", "linux-image-amd64")
        )
        if name:
            apt("apt-get", "download", name[1])
        return next(folder.glob("*.deb"), None)

    package = shutil.which("apt-get") and attempt()
    if not package and shutil.which("apt-get") and os.geteuid() == 0:
        apt("apt-get", "update")
        package = attempt()
    if not package:
        raise UnavailableError(
            "cannot download Debian's linux-image-amd64; "
            "NTX_TEST_KERNEL names a folder in which it is unpacked"
        )
    subprocess.run(["dpkg", "-x", package, folder], check=True)


def extract(package, target):
    """Writes `vmlinux`, which needs no unpacking by a slow CPU, and the modules, numbered."""
    image = next(package.glob("boot/vmlinuz-*")).read_bytes()
    (target / "modules").mkdir(parents=True)
    packed = image[image.index(b"\xfd7zXZ\0") :]
    (target / "vmlinux").write_bytes(lzma.LZMADecompressor().decompress(packed))

    paths = {path.name.split(".")[0]: path for path in package.rglob("*.ko*")}
    added = []

    def add(name):
        if name in added or name not in paths:  # then it is built in
            return
        code = paths[name].read_bytes()
        code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
        for dependency in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
            add(dependency)
        (target / "modules" / f"{len(added):02}-{name}.ko").write_bytes(code)
        added.append(name)

    for name in MODULES:
        add(name)


def prepare(cache):
    """A folder with `vmlinux` and `modules/`, made once and then kept in `cache`."""
    unpacked = os.environ.get("NTX_TEST_KERNEL")
    key = zlib.crc32(repr((MODULES, unpacked)).encode())
    target = cache / f"guest-kernel-{key:08x}"
    with (cache / "guest-kernel.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                if not unpacked:
                    download(Path(scratch))
                extract(Path(unpacked or scratch), Path(scratch, "kept"))
                Path(scratch, "kept").rename(target)
    return target
