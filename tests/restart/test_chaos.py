"""Rounds of killing a random process at a random moment.

Three services stay up, and are started again when they die: an ioserver, a worker that streams its
weights, and an HTTP frontend. Each round gives them a request and a command to work on.
"""

import collections
import contextlib
import functools
import http.client
import os
import random
import signal
import subprocess
import time

from tests.restart.rig import FROM_STORAGE, holdings, holds_no_more, start_service
from tests.serve.server import TEXT, free_endpoint, read_response
from tests.support.build import IS_SANITIZED
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel
from tests.support.users import process_status

ROUNDS = int(os.environ.get("NTX_TEST_KILL_ROUNDS", 200))
SEED = int(os.environ.get("NTX_TEST_KILL_SEED", 1))
HANG_S = 30
N_TOKENS = 24
PROMPTS = ["the cat " * 20, "the cat " * 20 + "sat", "on a mat"]
PLACEMENT = (*FROM_STORAGE, "-c", 512, "--kv-size", 1024, "--cache-ram", 0)
SERVICES = ["ioserver", "worker", "server"]  # each dies with those before it
COMMANDS = ["attached", "private", "up"]  # any process of one may be the victim
# The KV cache, half a MiB here, is touched only as it fills; the rest is the allocator's slack.
GROWTH_KIB = 1536


def generate(seed):
    return "-p", PROMPTS[seed], "-n", N_TOKENS, "--seed", seed, "--ignore-eos", "-q"


def private_kib(pid):
    """0 under AddressSanitizer, which keeps freed memory, and finds leaks by itself."""
    return 0 if IS_SANITIZED else int(process_status(pid)["RssAnon"][0])


class Arena:
    def __init__(self, ntx, model, up_dir):
        self.ntx, self.model, self.up_dir = ntx, model, up_dir
        self.rng = random.Random(SEED)
        self.services, self.at_rest = {}, {}
        self.kills, self.growth_kib = collections.Counter(), collections.Counter()
        self.slowest_s = 0

        start = time.monotonic()
        self.expected = [
            ntx.ok("-m", model, *generate(seed), *PLACEMENT, "--no-spec").stdout
            for seed in range(len(PROMPTS))
        ]
        self.command_s = (time.monotonic() - start) / len(PROMPTS)

    def revive(self):
        """Starts the services that are missing, and notes what they hold once they have worked."""
        missing = [name for name in SERVICES if name not in self.services]
        if not missing:
            return
        self.endpoint = free_endpoint()
        arguments = {
            "ioserver": ("ntx-ioserver", self.model),
            "worker": ("ntx-gpuworker", *PLACEMENT),
            "server": ("ntx-frontend", "serve", "--port", self.endpoint.port),
        }
        for name in missing:
            self.services[name] = start_service(self.ntx, *arguments[name], "-q")
        with self.request(0) as connection:
            self.check_response(connection, 0, must_succeed=True)
            # The server's count includes this connection, so it may leak one descriptor unseen.
            for name in missing:
                pid = self.services[name].pid
                self.at_rest[name] = holdings(pid), private_kib(pid)

    def request(self, seed):
        body = {"prompt": PROMPTS[seed], "max_tokens": N_TOKENS, "seed": seed, "ignore_eos": True}
        return self.endpoint.send(TEXT, body)

    def check_response(self, connection, seed, must_succeed):
        try:
            response = read_response(connection)
        except (OSError, http.client.HTTPException) as error:
            assert not must_succeed
            assert not isinstance(error, TimeoutError)
            return
        if response.status == 200 or must_succeed:
            assert response.json["choices"][0]["text"] == self.expected[seed]

    def check_command(self, process, expected, must_succeed):
        output, errors = (data.decode() for data in process.communicate(timeout=HANG_S))
        if process.returncode == 0 or must_succeed:
            assert (process.returncode, output, errors) == (0, expected, "")
        assert expected.startswith(output.rstrip("\ufffd"))  # a character may have been cut
        if process.returncode not in (0, -signal.SIGKILL, 128 + signal.SIGTERM):
            status = 2 if "no daemons are up" in errors else 1
            assert (process.returncode, len(errors.splitlines())) == (status, 1), errors

    def start_command(self, kind, seed):
        """Returns the process and its right output."""
        # LeakSanitizer waits for ever if the process that helps it at the exit is the victim.
        env = {"LSAN_OPTIONS": "detect_leaks=0"}
        if kind == "up":
            words = "up", "-q", "-m", self.model, *PLACEMENT, "--run-dir", self.up_dir
            return self.ntx.start(*words, env=env), ""
        private = ("-m", self.model, *PLACEMENT, "--run-dir", self.up_dir)
        words = *generate(seed), *(private if kind == "private" else ())
        return self.ntx.start(*words, env=env), self.expected[seed]

    def kill_one_of(self, command, kind):
        """Does nothing if the command has ended."""
        family = {}
        for pid, name in sorted(self.ntx.processes().items()):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == command.pid:
                    family[pid] = name
        with contextlib.suppress(ProcessLookupError, IndexError):
            pid = self.rng.choice(list(family))
            os.kill(pid, signal.SIGKILL)
            self.kills[f"{kind} {family[pid]}"] += 1
            if kind == "up" and pid != command.pid and family[pid] in ("ntx", "ntx-frontend"):
                command.terminate()  # its frontend may have just finished, and up would then stay

    def kill_service(self, victim):
        self.services[victim].kill()
        self.kills[victim] += 1
        for name in SERVICES[SERVICES.index(victim) :]:
            service = self.services.pop(name)
            errors = service.communicate(timeout=HANG_S)[1]
            assert name == victim or (service.returncode == 1 and b"has gone" in errors), errors

    def play(self, victim):
        self.revive()
        kind = victim if victim in COMMANDS else "attached"
        first, second = (self.rng.randrange(len(PROMPTS)) for _ in range(2))
        command, expected = self.start_command(kind, first)
        with command, contextlib.ExitStack() as stack:
            stack.callback(command.kill)
            connection = stack.enter_context(self.request(second))
            time.sleep(self.rng.uniform(0, self.command_s))
            start = time.monotonic()
            if victim in COMMANDS:
                self.kill_one_of(command, kind)
            else:
                self.kill_service(victim)
            self.check_command(command, expected, must_succeed=victim == "server")
            self.check_response(connection, second, must_succeed=victim in COMMANDS)
            self.slowest_s = max(self.slowest_s, time.monotonic() - start)
        self.check_survivors()

    def check_survivors(self):
        alive = {service.pid for service in self.services.values()}
        assert wait_until(lambda: self.ntx.processes().keys() == alive, HANG_S)
        assert list(self.up_dir.iterdir()) == []
        for name, service in self.services.items():
            most, kib = self.at_rest[name]
            has_let_go = functools.partial(holds_no_more, service.pid, most)
            assert wait_until(has_let_go, HANG_S), (name, holdings(service.pid), most)
            self.growth_kib[name] = max(self.growth_kib[name], private_kib(service.pid) - kib)
            assert self.growth_kib[name] <= GROWTH_KIB, name

    def close(self):
        statuses = []
        for service in reversed(self.services.values()):
            service.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                service.communicate(timeout=HANG_S)
            statuses.append(service.returncode)
        return statuses


def test_rounds_of_killing(ntx, tmp_path):
    model = TinyModel(hidden=128, ffn=256, n_heads=2, n_kv_heads=1, n_vocab=2048)
    (tmp_path / "up").mkdir()
    arena = Arena(ntx, model.write(tmp_path / "model.gguf"), tmp_path / "up")
    try:
        while (n_kills := arena.kills.total()) < ROUNDS:
            # Each quarter spares one more service, so that a slow leak has time to show.
            n_spared = 4 * n_kills // ROUNDS
            arena.play(arena.rng.choice(SERVICES[n_spared:] + COMMANDS))
    finally:
        statuses = arena.close()
    assert statuses == [0] * len(SERVICES)
    assert list(ntx.run_dir.iterdir()) == []
    print(f"\nkills: {dict(sorted(arena.kills.items()))}")
    print(f"every client had its answer or error within {arena.slowest_s:.2f} s of a kill")
    print(f"most growth of private memory, in KiB: {dict(arena.growth_kib)}")
