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
    def __init__(self, ntx, *args, columns=80):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.process = ntx.start(
            *args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.received = b""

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

    def press_ctrl_c(self):
        os.write(self._master, b"\x03")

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
