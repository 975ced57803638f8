"""Speaks the worker's protocol (shared/ipc/work_proto.h) through tests/tools/driver.

with serving(ntx, model, "--backend", backend) as worker:
    logits = worker.sequence().feed([1, 300, 301])
"""

import contextlib
import json
import threading

import numpy as np

from tests.support.programs import TIMEOUT_S

ROOT, NO_COMMIT, SIZE_AUTO = -1, -2, -1
CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32)])


class WorkerError(Exception):
    """A request that failed. `code` is an errno."""

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Worker:
    """One connection to the worker that `ntx` has up. Several may be open at once."""

    def __init__(self, ntx):
        socket = ntx.run_dir / "gpuworker.sock"
        self._process = ntx.start(socket, program="tests/tools/driver", stderr=None)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.__exit__(*exception)

    def kill(self, signal):
        self._process.send_signal(signal)

    def describe(self):
        """The fields of struct work_model, with weight_bytes as in `ntx plan --json`."""
        return self._call("describe")

    def placement(self):
        """As `describe`, but as of now rather than of connecting. It waits for loading."""
        return self._call("await")

    def stats(self):
        return self._call("stats")

    def replan(self, vram=SIZE_AUTO, ram=SIZE_AUTO):
        """Takes bytes, and answers as `describe` does."""
        return self._call("replan", vram=vram, ram=ram)

    def unload(self):
        self._call("unload")

    def open(self, tokens=(), *, background=False, draft=False, salt=0, marks=()):
        """(sequence, n_cached)"""
        tokens = [int(token) for token in tokens]
        answer = self._call(
            "open",
            tokens=tokens,
            background=int(background),
            model=int(draft),
            salt=salt,
            marks=list(marks),
        )
        return answer["sequence"], answer["n_cached"]

    def close(self, sequence):
        self._call("close", sequence=sequence)

    def step(self, *args, **options):
        """Sends a step as `begin` does, and waits for its logits."""
        return self.begin(*args, **options)()

    def begin(
        self,
        sequence,
        nodes=(),
        *,
        commit=NO_COMMIT,
        rows=(),
        n_keep=None,
        n_top=0,
        n_certain=0,
        mtp=False,
        cancel=False,
    ):
        """Sends a step that commits and then evaluates `nodes`, which are (token, parent).

        Returns a function that waits for the logits of `rows`. They are float32[row][token]; or
        with `n_top` a pair of CANDIDATE[row][n_top] and each row's log-sum-exp. `n_keep` defaults
        to all nodes. Those after the first `n_certain` are guesses. With `mtp` they run on
        the MTP layer. `cancel` cancels the step once sent, as does that of the function.
        """
        ticket = self._call(
            "begin",
            sequence=sequence,
            commit=int(commit),
            nodes=[int(value) for node in nodes for value in node],
            n_keep=len(nodes) if n_keep is None else n_keep,
            rows=[int(row) for row in rows],
            n_top=n_top,
            mtp=int(mtp),
            n_guesses=len(nodes) - n_certain,
            cancel=int(cancel),
        )["ticket"]
        return lambda cancel=False: self._finish(ticket, len(rows), n_top, cancel)

    def _finish(self, ticket, n_rows, n_top, cancel):
        payload = self._call("finish", ticket=ticket, cancel=int(cancel))["payload"]
        if n_top:
            log_sums = np.frombuffer(payload, np.float64, n_rows)
            return np.frombuffer(payload[log_sums.nbytes :], CANDIDATE).reshape(-1, n_top), log_sums
        return np.frombuffer(payload, np.float32).reshape(n_rows, -1 if payload else 0)

    def sequence(self, *, background=False, draft=False):
        """A new Sequence, which takes nothing from the prefix cache."""
        return Sequence(self, background, draft)

    def _call(self, command, **arguments):
        watchdog = threading.Timer(TIMEOUT_S, self._process.kill)
        watchdog.start()
        try:
            self._process.stdin.write(json.dumps({"command": command} | arguments).encode() + b"\n")
            self._process.stdin.flush()
            line = self._process.stdout.readline()
            assert line, f"the driver died or timed out in {command}"
            answer = json.loads(line)
            if "payload_bytes" in answer:
                answer["payload"] = self._process.stdout.read(answer["payload_bytes"])
        finally:
            watchdog.cancel()
        if "code" in answer:
            raise WorkerError(answer["code"], answer["error"])
        return answer


class Sequence:
    """A plain run of tokens, without branches."""

    def __init__(self, worker, background, draft):
        self.worker = worker
        self.id, _ = worker.open(background=background, draft=draft)
        self._last_node = NO_COMMIT

    def begin(self, tokens, n_rows=None):
        """Appends `tokens` in one step, whose logits `finish` returns: all, or the last few."""
        count = len(tokens)
        rows = range(0 if n_rows is None else count - n_rows, count)
        commit, self._last_node = self._last_node, count - 1
        self.finish = self.worker.begin(
            self.id, chain(tokens), commit=commit, rows=rows, n_keep=len(rows), n_certain=count
        )

    def feed(self, tokens, n_rows=None):
        self.begin(tokens, n_rows)
        return self.finish()

    def decode(self, tokens):
        """Appends `tokens` one step at a time, and returns the logits of each."""
        return np.concatenate([self.feed([token]) for token in tokens])

    def close(self):
        self.worker.close(self.id)


def chain(tokens, first_node=0):
    """Nodes that follow one another, the first of them after node `first_node - 1`."""
    return [(token, first_node + i - 1) for i, token in enumerate(tokens)]


@contextlib.contextmanager
def serving(ntx, model, *options):
    """Brings the daemons up with `model`, and yields a Worker."""
    with ntx.up(model, *options), Worker(ntx) as worker:
        yield worker


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)
