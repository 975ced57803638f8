"""`make install` and the Debian package, from the build under test. .ci/run does the tarball."""

import shutil
import subprocess

import pytest

from tests.package.model import write_model
from tests.support.build import IS_SANITIZED
from tests.support.places import BUILD, SOURCE

COMMON_FILES = {
    "include/ntx.h",
    "share/man/man3/libntx.3",
    "share/bash-completion/completions/ntx",
    "share/doc/ntx/docs/reference.md",
    "share/ntx/scripts/setup_nvme.sh",
    "lib/systemd/system/ntx-ioserver.service",
    "lib/sysusers.d/ntx.conf",
    *(f"share/man/man1/ntx{name}.1" for name in ("", "-frontend", "-gpuworker", "-ioserver")),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("package") / "tiny.gguf")


def run(ntx, *argv, cwd=None, **env):
    env = ntx.env | {name: str(value) for name, value in env.items()}
    result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_install_use_and_uninstall(ntx, tmp_path, model):
    make = ("make", "-C", BUILD, f"prefix={tmp_path}")
    run(ntx, *make, "install")
    assert files_under(tmp_path) > COMMON_FILES
    run(ntx, *make, "installcheck", f"MODEL={model}")
    run(ntx, *make, "uninstall")
    assert files_under(tmp_path) == set()


@pytest.mark.skipif(IS_SANITIZED, reason="a build with sanitizers is not for packaging")
@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="no dpkg-dev")
def test_the_debian_package_unpacks_and_runs(ntx, tmp_path, model):
    quickly = {"DPKG_DEB_COMPRESSOR_LEVEL": 0}
    package = run(ntx, SOURCE / "scripts/deb", BUILD, cwd=tmp_path, **quickly).strip()
    version = run(ntx, "dpkg-deb", "--field", package, "Version")
    assert ntx.ok("--version").stdout == f"ntx {version}"
    depends = run(ntx, "dpkg-deb", "--field", package, "Depends")
    assert [
        name for name in ("libc6", "libuv1", "liburing", "libcurl") if name not in depends
    ] == []

    root = tmp_path / "root"
    run(ntx, "dpkg-deb", "--raw-extract", package, root)
    run(ntx, "md5sum", "--check", "DEBIAN/md5sums", cwd=root)
    assert {name.removesuffix(".gz") for name in files_under(root / "usr")} > COMMON_FILES
    libdir = root / "usr/lib" / run(ntx, "dpkg-architecture", "-qDEB_HOST_MULTIARCH").strip()
    folders = (root / "usr/bin", libdir, root / "usr/share/doc/ntx")
    run(ntx, SOURCE / "tests/package/installed.sh", *folders, model, PKG_CONFIG_SYSROOT_DIR=root)
