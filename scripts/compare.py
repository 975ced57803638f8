#!/usr/bin/env python3
"""Runs `ntx bench` beside a llama-bench on the same machine, and draws the result.

    scripts/compare.py measure LLAMA_BENCH MODELS_DIR RESULTS.json [--only PATTERN]
    scripts/compare.py draw RESULTS.json CHART.svg

MODELS_DIR holds files named as in WORK below; work whose file is missing is left out. Where a
row is in it twice, llama.cpp's better settings count. Results are added to those in the file.
"""

import argparse
import contextlib
import ctypes
import fnmatch
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

NTX = Path(os.environ.get("NTX_BUILD") or Path(__file__).resolve().parents[1] / "build") / "ntx"
FIT = "-fitt 256 -fitc 4096"
MIXTURE = "qwen3-30b-a3b-Q4_K_M"
IN_8_GIB = "-ncmoe 32"  # about what the other 16 layers' experts take, with the rest of the model
# A 70B's KV cache for 4,096 tokens. llama.cpp sets it aside, while ntx would lend it to weights,
# so it is taken off ntx's budget.
CONTEXT_MIB = 1280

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
    ntx: str = ""
    llama: str = ""

    def row(self, n_prefilled: int) -> str:
        task = f"prefill {n_prefilled}" if n_prefilled else "decode"
        return f"{self.model}, {self.where}, {task}" + f" at depth {self.depth}" * bool(self.depth)


WORK = (
    Work("llama-70b-Q4_K_M", "24 GiB", (16,), 12, repetitions=2, vram_gib=24, llama=FIT),
    Work(
        "llama-70b-Q4_K_M",
        "24 GiB",
        (16, 512, 2048),
        repetitions=2,
        vram_gib=24,
        llama="-ngl 42 -mmp 0 -ub 2048",
    ),
    Work("llama-70b-Q6_K", "24 GiB", (), 8, repetitions=2, vram_gib=24, llama=FIT),
    Work("llama-70b-Q4_K_M", "resident", (), 48, repetitions=2),
    Work("llama-8b-Q4_K_M", "resident", (512,), 128),
    Work("llama-8b-Q4_K_M", "resident", (), 128, depth=8192, repetitions=3),
    Work("llama-8b-Q8_0", "resident", (512,), 128),
    Work("llama-8b-Q4_K_M", "CPU", (), 24, repetitions=2, ntx="--backend cpu", llama="-dev none"),
    Work(MIXTURE, "resident", (512,), 128),
    Work(MIXTURE, "8 GiB", (512,), 128, repetitions=3, ntx="--vram 8G", llama=IN_8_GIB),
    Work(MIXTURE, "8 GiB", (512,), 128, repetitions=3, llama=f"{IN_8_GIB} -mmp 0"),
    # llama.cpp's experts are fixed, so its rate is the same for any routing.
    Work(
        MIXTURE,
        "8 GiB, uniform routing",
        (),
        128,
        repetitions=3,
        ntx="--vram 8G --routing uniform",
        llama=IN_8_GIB,
    ),
)


@contextlib.contextmanager
def leaving_vram(gib: int) -> Iterator[None]:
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
    if free.value > gib << 30:
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(free.value - (gib << 30)))
    try:
        yield
    finally:
        call("cuCtxDestroy_v2", context)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    print("+", *words, file=sys.stderr)
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def run_ntx(work: Work, model: Path, done: Results) -> Iterator[tuple[str, dict[str, float]]]:
    options = work.ntx.split()
    if work.vram_gib:
        options += ["--vram", f"{1024 * work.vram_gib - CONTEXT_MIB}M"]
    sizes = [(n, 0) for n in work.prefills] + [(0, work.n_decoded)] * bool(work.n_decoded)
    for n_prefilled, n_decoded in sizes:
        if work.row(n_prefilled) in done:
            continue
        counts = "-p", n_prefilled, "-n", n_decoded, "-d", work.depth, "-r", work.repetitions
        answer = json.loads(output_of(NTX, "bench", "--json", "-m", model, *counts, *options))
        part, experts = "prefill" if n_prefilled else "decode", answer["experts"]
        if experts:
            print(json.dumps(experts), file=sys.stderr)
        hits = experts[part]["hits"] if experts else {}
        yield work.row(n_prefilled), {"ntx": answer[f"{part}_tok_s"], **hits}


def run_llama(work: Work, model: Path, program: Path) -> Iterator[tuple[str, float]]:
    prefills = ",".join(map(str, work.prefills or [0]))
    counts = "-p", prefills, "-n", work.n_decoded, "-d", work.depth, "-r", work.repetitions
    common = "-o", "json", "-fa", 1, "-t", len(os.sched_getaffinity(0)), "-m", model, *counts
    with leaving_vram(work.vram_gib):
        tests = json.loads(output_of(program, *common, *work.llama.split()))
    return ((work.row(test["n_prompt"]), test["avg_ts"]) for test in tests)


def measure(llama_bench: Path, models: Path, path: Path, only: str) -> None:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    measured: Results = {}
    for work in WORK:
        model = models / f"{work.model}.gguf"
        if not model.exists() or not fnmatch.fnmatch(f"{work.model}, {work.where}", only):
            continue
        for row, figures in run_ntx(work, model, measured):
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
    shapes = ['<text x="10" y="20">tokens a second</text>']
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
    measuring.add_argument("--only", default="*", help="such as '*8b*resident' or 'qwen3*'")
    for name in ("results", "chart"):
        drawing.add_argument(name, type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        measure(args.llama_bench, args.models, args.results, args.only)
    else:
        args.chart.write_text(draw(json.loads(args.results.read_text())))


if __name__ == "__main__":
    main()
