"""Who runs as whom under sudo, whose files they make, and who may attach."""

import grp
import json
import os
import signal
from pathlib import Path

import pytest

from tests.chat.models import GREETING, write_talker
from tests.hub.mock_hub import NAME, MockHub
from tests.restart.rig import pids
from tests.serve.server import Server
from tests.support.places import BUILD
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import TinyModel
from tests.support.users import (
    NOBODY,
    assert_unprivileged,
    needs_root,
    process_status,
    public_folder,
)

pytestmark = needs_root

SUDO = {"SUDO_UID": NOBODY.pw_uid, "SUDO_GID": NOBODY.pw_gid, "SUDO_USER": NOBODY.pw_name}
GREEDY = ("-p", "the cat", "-n", 8, "-t", 0)
TEAM = grp.getgrnam("daemon")
STRANGER = 4242


@pytest.fixture
def public():
    with public_folder() as folder:
        yield folder


@pytest.fixture
def theirs(public):
    """A folder that belongs to nobody."""
    (public / "theirs").mkdir()
    os.chown(public / "theirs", NOBODY.pw_uid, NOBODY.pw_gid)
    return public / "theirs"


def attach_as(ntx, user, *groups, gid=STRANGER):
    """Runs a frontend through a descriptor, since the build may be out of that user's reach."""
    with (BUILD / "ntx-frontend").open() as program:
        identity = {"user": user, "group": gid, "extra_groups": groups}
        path = f"/proc/self/fd/{program.fileno()}"
        return ntx.run(*GREEDY, program=path, pass_fds=[program.fileno()], **identity)


@pytest.mark.parametrize(("options", "env"), [((), SUDO), (("--user", "nobody"), {})])
def test_only_the_ioserver_stays_root(ntx, tiny_model, options, env):
    words = "-m", tiny_model, "-n", 4, "--ram", 0, *options
    with ntx.start(*words, env=env, prefix=["setpriv", "--inh-caps=+net_raw"]) as run:
        assert wait_until(lambda: "ntx-frontend" in pids(ntx))  # which waits for its prompt
        processes = pids(ntx)
        assert process_status(processes.pop("ntx-ioserver"))["Uid"] == ["0"] * 4
        assert processes.keys() == {"ntx", "ntx-gpuworker", "ntx-frontend"}
        for pid in processes.values():
            assert_unprivileged(pid)
        run.communicate(b"a", TIMEOUT_S)
    assert run.returncode == 0


def test_a_server_of_several_models_keeps_no_root_at_all(ntx, public):
    TinyModel().write(public / "tiny.gguf")
    with Server(ntx, "--models-dir", public, "--backend", "cpu", env=SUDO) as server:
        server.text(model="tiny", max_tokens=1)
        assert "ntx-ioserver" in pids(ntx)
        for pid in ntx.processes():
            assert_unprivileged(pid)


def test_the_user_keeps_their_groups(ntx, tiny_model, public):
    (public / "group").write_text(f"video:x:44:{NOBODY.pw_name}\nrender:x:109:{NOBODY.pw_name}\n")
    script = 'mount --bind "$0" /etc/group && exec "$@"'
    with_groups = ["unshare", "--mount", "sh", "-c", script, public / "group"]
    if ntx.run("--version", prefix=with_groups).returncode != 0:
        pytest.skip("no mount namespace can be made here")
    with ntx.up(tiny_model, env=SUDO, prefix=with_groups):
        groups = process_status(pids(ntx)["ntx-gpuworker"])["Groups"]
    assert set(map(int, groups)) == {44, 109, NOBODY.pw_gid}


@pytest.mark.parametrize("has_modprobe", [True, False])
def test_root_makes_the_gpus_device_files_first(ntx, tiny_model, public, theirs, has_modprobe):
    """On a machine just booted, whose /dev and /usr/local/sbin are the test's own."""
    tools = {"nvidia-smi": "touch /dev/nvidiactl /dev/nvidia0", "nvidia-modprobe": "false"}
    if has_modprobe:
        tools["nvidia-modprobe"] = "touch /dev/nvidia-uvm"
    for name, deed in tools.items():
        for folder in (public, theirs):
            (folder / name).write_text(f"#!/bin/sh\necho $(id -u) $0 $*$HOME >>/dev/calls; {deed}")
            (folder / name).chmod(0o755)
    script = """set -e; mount --bind "$0" /usr/local/sbin; mount -t tmpfs none /dev
        mknod -m 666 /dev/null c 1 3; : >/dev/null; mkdir -m 1777 /dev/shm; touch /dev/calls
        "$@" >&2; "$@" >&2; cat /dev/calls"""
    booted = ["unshare", "--mount", "sh", "-c", script, public]
    if ntx.run("--version", prefix=booted).returncode != 0:
        pytest.skip("no /dev of our own can be made here")

    env = SUDO | {"PATH": f"{theirs}:{os.environ['PATH']}"}
    twice = ntx.ok("-m", tiny_model, *GREEDY, env=env, prefix=booted)
    modprobe = ["0 /usr/local/sbin/nvidia-modprobe -u -c 0"] * (1 if has_modprobe else 2)
    assert twice.stdout.splitlines() == ["0 /usr/local/sbin/nvidia-smi -L", *modprobe]
    assert ("CUDA needs /dev/nvidia-uvm" in twice.stderr) != has_modprobe
    on_cpu = ntx.ok("-m", tiny_model, *GREEDY, "--backend", "cpu", env=env, prefix=booted)
    assert on_cpu.stdout == ""


def test_the_user_finds_without_sudo_what_sudo_has_loaded(ntx, tiny_model, theirs):
    ntx.env |= {"NTX_RUN_DIR": None, "XDG_RUNTIME_DIR": theirs}
    ntx.ok("up", "--detach", "-m", tiny_model, env=SUDO)
    assert attach_as(ntx, NOBODY.pw_uid).returncode == 0
    assert ntx.json("down", env=SUDO) == {"stopped": True}


def test_a_model_that_only_root_can_read_gives_the_same_answer(ntx, tmp_path):
    tmp_path.chmod(0o700)
    first = TinyModel().write(tmp_path / "m.gguf", n_shards=3)
    last = str(first).replace("00001-of", "00003-of")
    expected = ntx.json("-m", first, *GREEDY)["output_ids"]
    assert ntx.json("-m", last, *GREEDY, env=SUDO)["output_ids"] == expected
    assert_refused(ntx.run("-m", tmp_path / "absent.gguf", *GREEDY, env=SUDO), "No such file")


def test_a_link_to_a_file_of_root_is_not_served(ntx, tmp_path, theirs):
    (tmp_path / "secret").write_text("root:hash\n" * 1000)
    (tmp_path / "secret").chmod(0o600)
    (theirs / "m.gguf").symlink_to(tmp_path / "secret")
    result = ntx.run("-m", theirs / "m.gguf", *GREEDY, env=SUDO)
    assert "hash" not in assert_refused(result, "m.gguf", "GGUF", status=1)


def test_files_are_read_and_written_as_the_user(ntx, tiny_model, public, theirs):
    requests = public / "in.jsonl"
    requests.write_text(json.dumps({"prompt": "the", "max_tokens": 2}) + "\n")
    batch = "batch", "-m", tiny_model, "-i", requests, "-o"
    ntx.ok(*batch, theirs / "out.jsonl", env=SUDO)
    assert (theirs / "out.jsonl").stat().st_uid == NOBODY.pw_uid
    assert_refused(ntx.run(*batch, public / "out.jsonl", env=SUDO), "Permission denied")
    requests.chmod(0o600)
    assert_refused(ntx.run("-m", tiny_model, "-f", requests, env=SUDO), "Permission denied")


def test_downloads_belong_to_the_user(ntx, tiny_model, theirs):
    with MockHub() as hub:
        hub.files["m-Q8_0.gguf"] = tiny_model.read_bytes()
        env = SUDO | {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "NTX_CACHE": None}
        ntx.ok("-m", NAME, *GREEDY, env=env | {"XDG_CACHE_HOME": theirs})
    assert [path.name for path in theirs.rglob("*.gguf")] == ["m-Q8_0.gguf"]
    assert {path.stat().st_uid for path in theirs.rglob("*")} == {NOBODY.pw_uid}


def test_the_home_is_the_users_and_not_roots(ntx, tiny_model, public):
    with ntx.up(tiny_model, env=SUDO | {"XDG_CACHE_HOME": public}):
        environment = Path(f"/proc/{pids(ntx)['ntx-gpuworker']}/environ").read_text().split("\0")
        assert f"HOME={NOBODY.pw_dir}" in environment
        assert f"XDG_CACHE_HOME={public}" not in environment


@pytest.mark.parametrize("stopper", [SUDO, {}])
def test_up_and_down_under_sudo(ntx, tiny_model, public, stopper):
    ntx.env["NTX_RUN_DIR"] = run_dir = public / "run"
    ntx.ok("up", "--detach", "-m", tiny_model, "--backend", "cpu", env=SUDO)
    assert run_dir.stat().st_uid == NOBODY.pw_uid
    status = ntx.json("status")
    assert (status["ioserver"]["uid"], status["gpuworker"]["uid"]) == (0, NOBODY.pw_uid)
    assert_unprivileged(pids(ntx)["ntx"])

    assert attach_as(ntx, NOBODY.pw_uid).returncode == 0
    ntx.ok("-m", tiny_model, *GREEDY, env=SUDO)
    assert ntx.json("status")["gpuworker"]["passes"] >= status["gpuworker"]["passes"] + 16
    assert ntx.json("down", env=stopper) == {"stopped": True}
    assert "ntx-ioserver" not in pids(ntx)
    assert list(run_dir.iterdir()) == []


def test_a_folder_of_roots_that_is_in_use_or_linked_to_stays_roots(ntx, tiny_model, public, theirs):
    (public / "empty").mkdir()
    (theirs / "link").symlink_to(public / "empty")
    for run_dir in (public, theirs / "link", theirs / "link/run"):
        result = ntx.run("up", "--detach", "-m", tiny_model, "--run-dir", run_dir, env=SUDO)
        assert_refused(result, "Permission denied", status=1)
    assert public.stat().st_uid == (public / "empty").stat().st_uid == 0
    assert list((public / "empty").iterdir()) == []


def test_a_named_group_may_attach_and_no_one_else(ntx, tiny_model):
    with ntx.up(tiny_model, "--group", TEAM.gr_name, env=SUDO):
        assert attach_as(ntx, STRANGER, 7777, TEAM.gr_gid).returncode == 0
        assert attach_as(ntx, STRANGER, gid=TEAM.gr_gid).returncode == 0
        assert_refused(attach_as(ntx, STRANGER, 7777), "does not admit this user", status=1)
    with ntx.up(tiny_model, env=SUDO):
        (ntx.run_dir / "gpuworker.sock").chmod(0o666)
        assert_refused(attach_as(ntx, STRANGER, TEAM.gr_gid), "does not admit", status=1)


def test_a_worker_of_another_user_in_a_public_folder_is_not_trusted(ntx, tiny_model, public):
    public.chmod(0o1777)
    where = "--run-dir", public
    ntx.ok("up", "--detach", "-m", tiny_model, *where, env=SUDO)
    assert_refused(ntx.run(*GREEDY, *where), f"belongs to user {NOBODY.pw_uid}", status=1)
    ntx.ok("down", *where, env=SUDO)


def test_a_program_under_sudo_can_use_the_library(ntx, tmp_path):
    model = write_talker(tmp_path / "m.gguf", GREETING)
    expected = ntx.ok(model, "hi", program="tests/libntx/example").stdout
    assert ntx.ok(model, "hi", program="tests/libntx/example", env=SUDO).stdout == expected != ""


def test_unknown_names_are_refused(ntx, tiny_model):
    assert_refused(ntx.run("status", "--user", "no-one"), "no user named 'no-one'", status=2)
    assert_refused(ntx.run("up", "-m", tiny_model, "--group", "none!"), "no group named 'none!'")
    assert_refused(ntx.run("status", "--user", "nobody", program="ntx-frontend"), "--user")


def test_user_root_keeps_root(ntx, tiny_model):
    with ntx.up(tiny_model, "--user", "root", env=SUDO):
        assert ntx.json("status")["gpuworker"]["uid"] == 0


def test_an_attached_command_keeps_no_process_of_root(ntx, tiny_model):
    with ntx.up(tiny_model, env=SUDO):
        before = ntx.processes()
        with ntx.start("-m", tiny_model, env=SUDO) as run:
            assert wait_until(lambda: "ntx-frontend" in pids(ntx))
            for pid in ntx.processes().keys() - before.keys():
                assert_unprivileged(pid)
            run.communicate(b"a", TIMEOUT_S)


def test_the_ioserver_of_root_ends_with_a_launcher_that_is_killed(ntx, tiny_model):
    ntx.ok("up", "--detach", "-m", tiny_model, env=SUDO)
    os.kill(pids(ntx)["ntx"], signal.SIGKILL)
    assert wait_until(lambda: not ntx.processes())
    assert list(ntx.run_dir.glob("*.sock")) == []
