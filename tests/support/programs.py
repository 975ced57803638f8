"""Runs the built programs as a user would, apart from the user's files and from other tests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from tests.support.places import BUILD

TIMEOUT_S = 120
MARKER = "NTX_TEST_MARKER"
# Through these a program would find the models, daemons or account of whoever runs the tests.
PERSONAL = (
    *("NTX_", "XDG_", "GPUNVME_", "SUDO_", "NOTIFY_SOCKET", "OLLAMA_", "LLAMA_CACHE"),
    *(
        "HF_HOME",
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "HF_TOKEN",
        "HUGGING_FACE_",
        "HF_HUB_OFFLINE",
    ),
)


def process_stat(pid):
    """Its name, the letter of its state, and when it started."""
    stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    name, _, rest = stat.partition("(")[2].rpartition(")")
    return name, rest.split()[0], rest.split()[19]


@contextlib.contextmanager
def stopped(pid):
    """A negative number means that process's group."""
    os.kill(pid, signal.SIGSTOP)
    try:
        assert wait_until(lambda: process_stat(abs(pid))[1] == "T")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def wait_until(condition, timeout_s=TIMEOUT_S):
    """Whether `condition()` came true in time."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def assert_refused(result, *words, status=(1, 2)):
    """Bad input gets one line on standard error, holding all `words`, and an orderly exit.

    `result` is from Ntx.run, and `status` one number or several. Returns the line.
    """
    assert result.returncode in ((status,) if isinstance(status, int) else status), result
    assert result.stdout == "", result
    lines = result.stderr.splitlines()
    assert len(lines) == 1, result
    for word in words:
        assert str(word) in lines[0]
    return lines[0]


def _ended_pipe():
    """One that is closed only after a program starts may look to it as if text were to come."""
    reader, writer = os.pipe()
    os.close(writer)
    return open(reader, "rb")


def _shm_names():
    return {path.name for path in Path("/dev/shm").glob("*ntx*")}


class Ntx:
    """A private home, cache and run directory, and the processes started in them."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.home.mkdir()
        self.cache = folder / "cache"
        # Not under `folder`, because a socket's path holds only 107 bytes.
        self.run_dir = Path(tempfile.mkdtemp(prefix="ntx-test-"))
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(PERSONAL)} | {
            "HOME": str(self.home),
            "NTX_CACHE": str(self.cache),
            "OLLAMA_MODELS": str(self.home / ".ollama/models"),  # and not the system's stores
            "NTX_RUN_DIR": str(self.run_dir),
            MARKER: uuid.uuid4().hex,
        }
        self._shm_before = _shm_names()
        self._known = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def start(self, *args, program="ntx", prefix=(), env=None, **options):
        """A Popen in a session of its own, with binary pipes unless `options` say otherwise.

        `prefix` is a command to run the program under. A None in `env` unsets that variable.
        """
        argv = [a if isinstance(a, bytes) else str(a) for a in (*prefix, BUILD / program, *args)]
        env = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(argv, env=env, **{"start_new_session": True} | pipes | options)

    def run(self, *args, input=b"", timeout_s=TIMEOUT_S, binary=False, **options):
        """A CompletedProcess with any status. Unless `binary`, its output must be valid UTF-8."""
        with (
            _ended_pipe() as ended,
            self.start(*args, **({} if input else {"stdin": ended}) | options) as process,
        ):
            data = input.encode() if isinstance(input, str) else input
            try:
                outputs = process.communicate(data if process.stdin else None, timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
                raise
        if not binary:
            outputs = [(output or b"").decode() for output in outputs]
        return subprocess.CompletedProcess(process.args, process.returncode, *outputs)

    def ok(self, *args, **options):
        """As `run`, for a command that must succeed."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result

    def json(self, *args, **options):
        """The answer of a command that must succeed, with --json added."""
        return json.loads(self.ok(*args, "--json", **options).stdout)

    @contextlib.contextmanager
    def up(self, model, *args, **options):
        """Keeps the daemons up with `model` for the length of a `with` block."""
        self.ok("up", "--detach", "-m", model, *args, **options)
        try:
            yield
        finally:
            self.run("down")

    def processes(self):
        """{pid: name} of the living processes that descend from this object's commands."""
        marker = f"{MARKER}={self.env[MARKER]}".encode()
        found = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                # A process has no environment in the middle of an exec, or of an exit, in which
                # it still holds its sockets and locks.
                name, state, start = process_stat(pid)
                is_known = (pid, start) in self._known and state not in "ZX"
                if is_known or marker in Path(f"/proc/{pid}/environ").read_bytes():
                    self._known.add((pid, start))
                    found[pid] = name
        return found

    def close(self):
        """Asserts that nothing was left behind, and ends what was."""
        wait_until(lambda: not self.processes())
        strays = self.processes()
        for pid in strays:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.run_dir, ignore_errors=True)
        assert not strays, "processes were left running"

        # Programs of other tests unlink their objects at once, so a name that lasts is a leak.
        new_names = _shm_names() - self._shm_before
        assert wait_until(lambda: not new_names & _shm_names()), f"left in /dev/shm: {new_names}"
