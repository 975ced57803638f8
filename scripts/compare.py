#!/usr/bin/env python3
"""Runs `ntx bench` beside a llama-bench on the same machine, and draws the result.

    scripts/compare.py measure LLAMA_BENCH MODELS_DIR RESULTS.json [--only PATTERN ...]
    scripts/compare.py draw RESULTS.json CHART.svg

MODELS_DIR holds files named as in WORK below; work whose file is missing is left out. Results
are added to those in the file.

llama.cpp has a VRAM cache of experts, but its llama-bench has no option for it. A mixture that
does not fit is measured with that cache if `llama-bench --help` names LLAMA_ARG_MOE_CACHE_MIB. Such
a build must take that variable and LLAMA_ARG_MOE_CACHE_CPU_SHARE as llama-server does. Both
engines then start with no knowledge of the favourite experts, and warm up on as many tokens.
"""

import argparse
import contextlib
import ctypes
import fnmatch
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any

NTX = Path(os.environ.get("NTX_BUILD") or Path(__file__).resolve().parents[1] / "build") / "ntx"
FIT = "-fitt 256 -fitc 4096"  # as many weights in VRAM as leave 256 MiB and 4,096 tokens of context
PINNED = "-lm none"  # weights in pinned memory rather than mapped; `-mmp 0` in older builds
EXPERTS_IN_RAM = f"-ncmoe 99 {PINNED}"
CACHE_MIB, CACHE_CPU_SHARE = "LLAMA_ARG_MOE_CACHE_MIB", "LLAMA_ARG_MOE_CACHE_CPU_SHARE"
CACHE_WARMING_TOKENS = 128  # the repetitions that take so many do not count
CPU_SHARES = 0, 0.6, 0.95  # of the cache's misses; the best counts

# By row and engine, in tokens a second. A mixture's row also has ntx's shares of HITS.
Results = dict[str, dict[str, float]]
HITS = {"vram": "in VRAM", "ram": "in RAM", "storage": "on storage", "cpu": "by the CPU"}


@dataclass(frozen=True)
class Work:
    model: str
    where: str
    prefills: tuple[int, ...] = ()
    n_decoded: int = 0
    depth: int = 0
    repetitions: int = 5
    vram_gib: int = 0  # 0: the whole card
    kept_mib: int = (
        0  # the KV cache that FIT sets aside; ntx would lend it to weights, so gets less
    )
    n_cores: int = 0  # 0: all
    is_busy: bool = False  # another process spins on each core
    ntx: str = ""
    llama: str = ""
    cache_mib: int = 0  # llama.cpp's cache of experts: what the rest of the model leaves

    def row(self, n_prefilled: int) -> str:
        task = f"prefill {n_prefilled}" if n_prefilled else "decode"
        return f"{self.model}, {self.where}, {task}" + f" at depth {self.depth}" * bool(self.depth)

    def sizes(self) -> list[tuple[int, int]]:
        """The tokens that each row prefills and decodes."""
        return [(n, 0) for n in self.prefills] + [(0, self.n_decoded)] * bool(self.n_decoded)

    def count_warmups(self) -> int:
        return CACHE_WARMING_TOKENS // sum(self.sizes()[0]) if self.cache_mib else 0

    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[: self.n_cores or None]


def resident(model: str) -> Iterator[Work]:
    yield Work(model, "resident", (512,), 128)
    yield Work(model, "resident", (), 128, depth=32768, repetitions=3)


def with_six_cores(work: Work) -> Iterator[Work]:
    """The work, and the same with as many cores as a desktop has."""
    yield work
    yield replace(work, where=f"{work.where}, 6 cores", n_cores=6)


def while_busy(work: Work) -> Work:
    return replace(work, where=f"{work.where}, all cores busy", prefills=(), is_busy=True)


def dense_in(model: str, gib: int, kept_mib: int, n_decoded: int) -> Iterator[Work]:
    work = Work(model, f"{gib} GiB", repetitions=2, vram_gib=gib, kept_mib=kept_mib)
    yield from with_six_cores(replace(work, n_decoded=n_decoded, llama=FIT))
    yield replace(work, prefills=(512,), llama=f"{FIT} {PINNED}")


def mixture_in(model: str, gib: int, cache_mib: int) -> Iterator[Work]:
    work = Work(model, f"{gib} GiB", repetitions=3, vram_gib=gib)
    decoding = replace(work, n_decoded=128, llama=FIT, cache_mib=cache_mib)
    yield from with_six_cores(decoding)
    yield while_busy(decoding)
    yield replace(decoding, prefills=(4,), n_decoded=0, repetitions=64)
    yield replace(work, prefills=(8192,), llama=f"{EXPERTS_IN_RAM} -b 4096 -ub 4096")


EIGHT_B = Work("llama-8b-Q4_K_M", "resident", (512,), 128)
WORK = (
    *resident("qwen3.8-27b-Q4_K_M"),
    *dense_in("qwen3.8-27b-Q4_K_M", 12, kept_mib=256, n_decoded=24),
    *resident("qwen3.6-35b-a3b-Q4_K_M"),
    *mixture_in("qwen3.6-35b-a3b-Q4_K_M", 8, cache_mib=5200),
    *resident("flash-next-Q2_0"),
    *mixture_in("flash-next-Q2_0", 12, cache_mib=7200),
    *resident("gemma4-31b-Q4_K_M"),
    *resident("gemma4-26b-a4b-Q4_K_M"),
    *mixture_in("gemma4-26b-a4b-Q4_K_M", 8, cache_mib=4700),
    *resident("glm-4.7-flash-Q4_K_M"),
    *mixture_in("glm-4.7-flash-Q4_K_M", 8, cache_mib=5500),
    *resident("qwen3-30b-a3b-Q4_K_M"),
    *mixture_in("qwen3-30b-a3b-Q4_K_M", 8, cache_mib=5900),
    *dense_in("llama-70b-Q4_K_M", 24, kept_mib=1280, n_decoded=12),
    Work("llama-70b-Q4_K_M", "resident", (), 48, repetitions=2),
    *resident(EIGHT_B.model),
    while_busy(EIGHT_B),
    replace(EIGHT_B, where="resident, INT8", n_decoded=0, ntx="--matmul int8"),
    *(
        replace(EIGHT_B, model=f"llama-8b-{kind}")
        for kind in ("Q8_0", "Q2_0", "IQ1_S", "IQ1_M", "NVFP4")
    ),
    Work(EIGHT_B.model, "CPU", (), 24, repetitions=2, ntx="--backend cpu", llama="-dev none"),
)


@contextlib.contextmanager
def spinning(n_processes: int) -> Iterator[None]:
    processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(n_processes)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def leaving_vram(gib: float) -> Iterator[None]:
    """Holds the rest of the card, since llama.cpp has no budget of its own."""
    if not gib:
        yield
        return
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total, address = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    call("cuInit", 0)
    call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if (size := free.value - int(gib * 2**30)) > 0:
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    try:
        yield
    finally:
        call("cuCtxDestroy_v2", context)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    print("+", *words, file=sys.stderr)
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"that failed:\n{result.stderr[-2000:]}")
    return result.stdout


def run(work: Work, *command: object) -> Any:
    """The JSON that a command prints on the cores of `work`."""
    with spinning(len(work.cores()) * work.is_busy):
        return json.loads(output_of("taskset", "-c", ",".join(map(str, work.cores())), *command))


def run_ntx(work: Work, model: Path) -> Iterator[tuple[str, dict[str, float]]]:
    options = ["--draft-model", "none", "--no-ceilings", "--warmup", str(work.count_warmups())]
    options += work.ntx.split()
    if work.vram_gib:
        options += ["--vram", f"{1024 * work.vram_gib - work.kept_mib}M"]
    for n_prefilled, n_decoded in work.sizes():
        counts = "-p", n_prefilled, "-n", n_decoded, "-d", work.depth, "-r", work.repetitions
        with tempfile.TemporaryDirectory() as state:  # without the use counts of earlier runs
            bench = "env", f"XDG_STATE_HOME={state}", NTX, "bench", "--json"
            answer = run(work, *bench, "-m", model, *counts, *options)
        part, experts = "prefill" if n_prefilled else "decode", answer["experts"]
        if experts:
            print(json.dumps(experts), file=sys.stderr)
        hits = experts[part]["hits"] if experts else {}
        yield work.row(n_prefilled), {"ntx": answer[f"{part}_tok_s"], **hits}


def run_llama(work: Work, model: Path, program: Path) -> Iterator[tuple[str, float]]:
    usage, options, environments = output_of(program, "--help"), work.llama, [list[str]()]
    n_warmups = 0
    if work.cache_mib and CACHE_MIB in usage:
        options, n_warmups = EXPERTS_IN_RAM, work.count_warmups()
        size = f"{CACHE_MIB}={work.cache_mib}"
        environments = [[size, f"{CACHE_CPU_SHARE}={share}"] for share in CPU_SHARES]
    elif work.cache_mib:
        print(f"{program} has no cache of experts, so it is not at its best", file=sys.stderr)
    if "--load-mode" not in usage:
        options = options.replace(PINNED, "-mmp 0")
    prefills, n_runs = ",".join(map(str, work.prefills or [0])), n_warmups + work.repetitions
    counts = "-p", prefills, "-n", work.n_decoded, "-d", work.depth, "-r", n_runs
    common = "-o", "json", "-fa", 1, "-t", len(work.cores()), "-m", model, *counts
    with leaving_vram(work.vram_gib):
        for environment in environments:
            for test in run(work, "env", *environment, program, *common, *options.split()):
                yield work.row(test["n_prompt"]), statistics.mean(test["samples_ts"][n_warmups:])


def measure(llama_bench: Path, models: Path, path: Path, only: list[str]) -> None:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    measured: Results = {}
    for work in WORK:
        model = models / f"{work.model}.gguf"
        rows = [work.row(n_prefilled) for n_prefilled, _ in work.sizes()]
        if not model.exists() or not any(fnmatch.filter(rows, pattern) for pattern in only):
            continue
        for row, figures in run_ntx(work, model):
            measured[row] = {"llama.cpp": 0, **figures}
        for row, rate in run_llama(work, model, llama_bench):
            measured[row]["llama.cpp"] = max(rate, measured[row]["llama.cpp"])
        path.write_text(json.dumps(results | measured, indent=2) + "\n")

    print("| Work | llama.cpp | ntx | Ratio | Hits |\n|---|---|---|---|---|")
    for row, rates in measured.items():
        theirs, ours = rates["llama.cpp"], rates["ntx"]
        hits = ", ".join(f"{rates[key]:.0%} {HITS[key]}" for key in HITS if rates.get(key))
        print(f"| {row} | {figure(theirs)} | {figure(ours)} | {ours / theirs:.2f} | {hits} |")


def figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def draw(results: Results) -> str:
    """A pair of bars for each row, scaled to the longer one."""
    left, width, pitch = 370, 300, 38
    colours = {"llama.cpp": "#9aa0a6", "ntx": "#1a73e8"}
    shapes = ['<text x="10" y="20">tokens a second; each pair has a scale of its own</text>']
    for i, (row, rates) in enumerate(results.items()):
        y = 36 + i * pitch
        shapes.append(f'<text x="{left - 10}" y="{y + 18}" text-anchor="end">{escape(row)}</text>')
        for engine, colour in colours.items():
            length = round(width * rates[engine] / max(rates["llama.cpp"], rates["ntx"]))
            shapes.append(
                f'<rect x="{left}" y="{y}" width="{length}" height="13" fill="{colour}"/>'
            )
            label = f"{figure(rates[engine])} {engine}"
            shapes.append(f'<text x="{left + length + 6}" y="{y + 11}">{label}</text>')
            y += 15
    size = f'width="{left + width + 120}" height="{40 + len(results) * pitch}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    measuring, drawing = commands.add_parser("measure"), commands.add_parser("draw")
    for name in ("llama_bench", "models", "results"):
        measuring.add_argument(name, type=Path)
    measuring.add_argument(
        "--only", nargs="+", default=["*"], help="rows, such as '*8b*resident*' or '*GiB*decode'"
    )
    for name in ("results", "chart"):
        drawing.add_argument(name, type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        measure(args.llama_bench, args.models, args.results, args.only)
    else:
        args.chart.write_text(draw(json.loads(args.results.read_text())))


if __name__ == "__main__":
    main()
