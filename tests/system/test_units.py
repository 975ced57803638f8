"""The units and scripts as `make install` leaves them."""

import re
import shutil
import subprocess

import pytest

from tests.support.places import BUILD
from tests.system.machine import DRIVE

UNITS = "lib/systemd/system"
SERVICES = [f"ntx-{name}.service" for name in ("ioserver", "gpuworker", "frontend")]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["make", "-s", "-C", BUILD, f"prefix={folder}", "install"], check=True)
    return folder


def analyze(*words):
    if not shutil.which("systemd-analyze"):
        pytest.skip("no systemd-analyze")
    return subprocess.run(["systemd-analyze", *words], capture_output=True, text=True)


def test_systemd_has_no_complaint(prefix):
    units = (prefix / UNITS / name for name in (*SERVICES, "ntx-nvme@.service"))
    result = analyze("verify", "--man=no", *units)
    assert result.returncode == 0, result.stderr
    assert "ntx" not in result.stdout + result.stderr
    for unit in (prefix / UNITS).glob("*.service"):
        assert not re.search("@[a-z]+@", unit.read_text())


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_is_hardened(prefix, service):
    """On systemd's scale of exposure from 0 to 100, a plain service has 96."""
    result = analyze("security", "--offline=yes", "--threshold=30", prefix / UNITS / service)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_installed_script_needs_nothing_of_the_sources(prefix, machine):
    machine.ok("setup_nvme.sh", DRIVE, folder=prefix / "share/ntx/scripts")
    assert machine.driver() == "vfio-pci"
