"""Runs ntx on a pseudo-terminal, as a person would."""

import contextlib
import fcntl
import os
import select
import struct
import termios
import time

from tests.support.programs import TIMEOUT_S


class Terminal:
    def __init__(self, ntx, *args, columns=80, **options):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.modes_at_start = self.modes()
        self.process = ntx.start(
            *args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **options,
        )
        os.close(slave)
        self.received = b""
        self._passed = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def _read(self, deadline):
        """False once every process has closed the terminal."""
        ready, _, _ = select.select([self._master], [], [], max(deadline - time.monotonic(), 0))
        assert ready, self.received[-500:]
        with contextlib.suppress(OSError):
            self.received += os.read(self._master, 65536)
            return True
        return False

    def expect(self, text):
        deadline = time.monotonic() + TIMEOUT_S
        while text.encode() not in self.received:
            assert self._read(deadline), self.received[-500:]

    def read_until(self, text):
        """What came between the last call's text and this one's."""
        deadline = time.monotonic() + TIMEOUT_S
        while (at := self.received.find(text.encode(), self._passed)) < 0:
            assert self._read(deadline), self.received[-500:]
        between, self._passed = self.received[self._passed : at], at + len(text.encode())
        return between.decode().replace("\r\n", "\n")

    def type(self, keys):
        """Reads meanwhile, since the echo of a long text would fill the terminal's buffer."""
        rest = keys.encode() if isinstance(keys, str) else keys
        while rest:
            readable, writable, _ = select.select([self._master], [self._master], [], TIMEOUT_S)
            if readable or not writable:
                assert self._read(0)
            else:
                rest = rest[os.write(self._master, rest[:256]) :]

    def press_ctrl_c(self):
        os.write(self._master, b"\x03")

    def modes(self):
        return termios.tcgetattr(self._master)

    def finish(self, timeout_s=TIMEOUT_S):
        """The exit status."""
        deadline = time.monotonic() + timeout_s
        while self._read(deadline):
            pass
        return self.process.wait(timeout_s)

    def screen(self):
        """The lines that stay visible. ntx erases the rest of a line whenever it draws over it."""
        lines = self.received.decode().replace("\r\n", "\n").split("\n")
        return [line.rpartition("\r")[2].replace("\x1b[K", "") for line in lines]
