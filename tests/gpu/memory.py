"""Watches, from outside, how much memory the processes of an Ntx hold."""

import contextlib
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INTERVAL_S = 0.5


def vram_in_use():
    """Of the whole first card, because in a container nvidia-smi cannot name processes."""
    query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20


def host_memory(pids):
    """Resident private and file pages, plus each shared object once and at its full size.

    smaps would walk gigabytes of page tables, and slow down the run that is being measured.
    """
    resident, shared = 0, {}
    for pid in pids:
        with contextlib.suppress(OSError):  # the process has just ended
            status = Path(f"/proc/{pid}/status").read_text()
            resident += sum(
                int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|File):\s*(\d+)", status)
            )
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if re.search(r" /(dev/shm/|memfd:|dev/zero)", line):
                    span, _, offset, device, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in span.split("-"))
                    size = int(offset, 16) + end - start
                    shared[device, inode] = max(size, shared.get((device, inode), 0))
    return resident + sum(shared.values())


@contextlib.contextmanager
def watching(ntx, has_gpu):
    """Yields a dict that afterwards holds the peaks of "host" and "vram", in bytes."""
    read_vram = vram_in_use if has_gpu else lambda: 0
    vram_of_others = read_vram()
    peaks, done = {"host": 0, "vram": 0}, threading.Event()

    def watch():
        while not done.wait(INTERVAL_S):
            peaks["host"] = max(peaks["host"], host_memory(ntx.processes()))
            peaks["vram"] = max(peaks["vram"], read_vram() - vram_of_others)

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield peaks
        finally:
            done.set()
        watcher.result()
