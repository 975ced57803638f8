"""The installed units under this machine's systemd, in a QEMU guest with an NVMe drive."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.places import BUILD
from tests.support.programs import wait_until
from tests.vfio import kernel
from tests.vfio.guest import Drive, Guest

pytestmark = pytest.mark.skipif(
    not os.environ.get("NTX_TEST_SYSTEMD"),
    reason="it takes a minute or two; set NTX_TEST_SYSTEMD=1",
)

PROMPT = "-p Hello -n 4 -t 0 --ignore-eos --json"
# systemd becomes the first process of a namespace, on a root that has only /usr and our files.
BOOT = """
mkdir /new && mount -t tmpfs -o mode=755 new /new && cd /new
mkdir -p usr proc sys dev run tmp var home etc/default
mount --bind /host usr && mount -t tmpfs local usr/local && cp -r /share/usr/local usr
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
mount --rbind /sys sys && mount --rbind /dev dev && mount -t cgroup2 none sys/fs/cgroup
cp /etc/passwd /etc/group etc && cp /share/settings etc/default/ntx
mkdir -m 700 home/me && cp /share/model.gguf 'home/me/my model.gguf' && chown -R nobody home/me
systemd-machine-id-setup --root=/new
container=test unshare --pid --fork --mount sh -c \\
    'mount --move /new / && exec chroot . /lib/systemd/systemd --unit=basic.target' &
until [ -S /proc/$(pgrep -xo systemd)/root/run/systemd/private ]; do sleep 0.2; done
"""


class System:
    def __init__(self, guest):
        self._guest = guest

    def run(self, command):
        enter = (
            "nsenter -t $(pgrep -xo systemd) -p -m -r -w /usr/bin/env PATH=/usr/local/bin:/usr/bin"
        )
        return self._guest.run(f"{enter} sh -ec '{command}'")

    def ok(self, command):
        result = self.run(command)
        assert result.returncode == 0, f"{result}\n{self.run('journalctl -n 30').stdout}"
        return result.stdout

    def generate(self, user):
        attach = f"ntx --run-dir /run/ntx {PROMPT}"
        return json.loads(self.ok(f"setpriv {user} --clear-groups {attach}"))["output_ids"]

    def pids(self):
        return self.ok("systemctl show -P MainPID ntx-ioserver ntx-gpuworker ntx-frontend").split()

    def is_up_with_new(self, old_pid):
        states = self.run("systemctl is-active ntx-ioserver ntx-gpuworker ntx-frontend").stdout
        return states.split() == ["active"] * 3 and not {old_pid, "0"} & set(self.pids())


def test_the_units_serve_a_file_and_a_drive(ntx, tmp_path, tiny_model, download_cache, monkeypatch):
    monkeypatch.setattr("tests.vfio.guest.TIMEOUT_S", 180)
    expected = json.loads(ntx.ok("-m", tiny_model, "--backend", "cpu", *PROMPT.split()).stdout)
    drive = Drive("model", 8, 8 << 20, contents={0: tiny_model.read_bytes()})
    member = "--reuid nobody --regid ntx"
    with Guest(kernel.prepare(download_cache), tmp_path, [drive]) as guest:
        install = ("install-strip", f"DESTDIR={guest.share}", "prefix=/usr/local")
        subprocess.run(["make", "-s", "-C", BUILD, *install], check=True, capture_output=True)
        (guest.share / "model.gguf").write_bytes(tiny_model.read_bytes())
        (guest.share / "settings").write_text(
            "NTX_SOURCE=\"'/home/me/my model.gguf'\"\nNTX_WORKER_OPTIONS=--ram 0 -c 64\n"
        )
        guest.await_boot()
        guest.ok(BOOT)
        system = System(guest)

        system.ok("systemctl start basic.target; systemd-sysusers; systemctl start ntx-frontend")
        assert system.generate(member) == expected["output_ids"]
        assert system.run("setpriv --reuid nobody ntx status --run-dir /run/ntx").returncode == 1
        before = system.pids()
        system.ok("systemctl restart ntx-frontend")
        assert [a == b for a, b in zip(before, system.pids(), strict=True)] == [True, True, False]
        for n_spared, name in enumerate(("ioserver", "gpuworker")):
            before = system.pids()
            system.ok(f"systemctl kill -s KILL ntx-{name}")
            assert wait_until(functools.partial(system.is_up_with_new, before[n_spared]), 120)
            assert system.pids()[:n_spared] == before[:n_spared]
            assert system.generate(member) == expected["output_ids"]

        system.ok(f"echo NTX_SOURCE=--nvme {drive.address} >>/etc/default/ntx; rm -r /home/me")
        system.ok(f"systemctl start ntx-nvme@{drive.address}; systemctl restart ntx-ioserver")
        system.ok("systemctl start ntx-frontend")
        assert system.generate(member) == expected["output_ids"]
        system.ok(f"systemctl stop ntx-ioserver ntx-nvme@{drive.address}")
        driver = system.ok(f"readlink /sys/bus/pci/devices/{drive.address}/driver")
        assert Path(driver.strip()).name == "nvme"
        print(system.ok("journalctl -u ntx-* --no-pager"))
        assert system.ok("systemctl list-units --failed --no-legend ntx-*") == ""
