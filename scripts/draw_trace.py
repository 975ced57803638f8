#!/usr/bin/env python3
"""Draws the last passes of a file from `ntx --trace` as an SVG picture, with a close-up below.

Each column of pixels is filled by the shares of its time, so spans thinner than a pixel add up to
what they are together. The row for storage shows when any read was in flight.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

TRACE_VERSION = 1
LEFT, COLUMNS, RIGHT, ROW, GAP = 90, 840, 30, 26, 6
ROWS = ("storage", "link", "device", "CPU's share", "sampler")

# A span whose name is not here is computing.
COLOURS = {
    "read": "#7b4fa3",
    "copy from storage": "#2b7bba",
    "copy from RAM": "#8ec1e3",
    "computing": "#1b8a5a",
    "wait for the link": "#f6d58a",
    "wait for storage": "#eba79b",
    "wait for the CPU": "#c4c4c4",
    "sample": "#222222",
}


class Span(NamedTuple):
    row: str
    name: str
    start_ms: float
    end_ms: float


def read(path: Path) -> tuple[dict[str, Any], list[Span]]:
    """What the trace says about itself, and its spans."""
    text = path.read_text()
    if not text.endswith("]\n"):  # the run was killed, perhaps in the middle of a line
        text = text.rpartition(",\n")[0] + "]"
    events = json.loads(text)
    if events[0]["name"] != "ntx_trace" or events[0]["args"]["version"] != TRACE_VERSION:
        raise ValueError(f"it is not version {TRACE_VERSION} of ntx's format")
    rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    ends = {e["id2"]["local"]: e["ts"] for e in events if e["ph"] == "e"}
    spans = []
    for e in events:
        if e["ph"] in ("X", "b"):
            end = e["ts"] + e["dur"] if e["ph"] == "X" else ends.get(e["id2"]["local"], e["ts"])
            spans.append(Span(rows[e["tid"]], e["name"], e["ts"] / 1000, end / 1000))
    return events[0]["args"], sorted(spans, key=lambda span: span.start_ms)


def shares(spans: list[Span], start_ms: float, end_ms: float) -> dict[str, list[float]]:
    """For each name in COLOURS, how much of each column it covers. Overlaps count once."""
    covered = {name: [0.0] * COLUMNS for name in COLOURS}
    scale, reached = COLUMNS / (end_ms - start_ms), 0.0
    for span in spans:
        left = max((span.start_ms - start_ms) * scale, reached)
        right = min((span.end_ms - start_ms) * scale, COLUMNS)
        if right <= left:
            continue
        columns = covered.get(span.name, covered["computing"])
        for x in range(int(left), min(int(right) + 1, COLUMNS)):
            columns[x] += min(right, x + 1) - max(left, x)
        reached = right
    return covered


def label(x: float, y: float, words: str, anchor: str = "start") -> str:
    words = escape(re.sub(r"[\x00-\x1f\ufffe\uffff]", "?", words))  # XML has no way to write those
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def draw_row(spans: list[Span], start_ms: float, end_ms: float, top: int) -> Iterator[str]:
    yield f'<rect x="{LEFT}" y="{top}" width="{COLUMNS}" height="{ROW}" fill="#f4f4f4"/>'
    layers, filled = [], [0.0] * COLUMNS
    for name, columns in shares(spans, start_ms, end_ms).items():
        if not any(columns):
            continue
        if name == "sample":  # it takes microseconds, and would not be seen
            columns = [float(share > 0) for share in columns]
        filled = [below + share for below, share in zip(filled, columns, strict=True)]
        heights = [round(top + ROW * (1 - share)) for share in filled]
        steps = [f"H{LEFT + x}V{y}" for x, y in enumerate(heights) if x == 0 or y != heights[x - 1]]
        outline = f"M{LEFT} {top + ROW}{''.join(steps)}H{LEFT + COLUMNS}V{top + ROW}Z"
        layers.append(f'<path d="{outline}" fill="{COLOURS[name]}"/>')
    yield from reversed(layers)


def draw_axis(origin_ms: float, start_ms: float, end_ms: float, y: int) -> Iterator[str]:
    steps = (digit * 10.0**power for power in range(-4, 9) for digit in (1, 2, 5))
    step = next(step for step in steps if (end_ms - start_ms) / step <= 10)
    for tick in range(-int((origin_ms - start_ms) // step), int((end_ms - origin_ms) // step) + 1):
        x = LEFT + COLUMNS * (origin_ms + tick * step - start_ms) / (end_ms - start_ms)
        yield f'<path d="M{x:.1f} {y}v4" stroke="#555"/>'
        yield label(x, y + 17, f"{tick * step:g} ms", "middle")


def draw(about: dict[str, Any], spans: list[Span], n_passes: int, zoom: float) -> Iterator[str]:
    passes = [span for span in spans if span.name == "pass"][-n_passes:]
    if not passes:
        raise ValueError("it holds no pass")
    origin_ms = passes[0].start_ms
    length_ms = 1.005 * (passes[-1].end_ms - origin_ms)  # with room for the last sampling
    middle_ms = (passes[-1].start_ms + passes[-1].end_ms) / 2
    whole = origin_ms, origin_ms + length_ms
    close_up = middle_ms - length_ms / zoom / 2, middle_ms + length_ms / zoom / 2
    spans = [span for span in spans if span.end_ms > whole[0] and span.start_ms < whole[1]]
    rows = {row: found for row in ROWS if (found := [span for span in spans if span.row == row])}
    panel_height = len(rows) * (ROW + GAP) + 40

    def x_of(time_ms: float) -> float:
        return LEFT + COLUMNS * (time_ms - origin_ms) / length_ms

    size = f'width="{LEFT + COLUMNS + RIGHT}" height="{2 * panel_height + 76}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield label(LEFT, 20, f"{Path(about['model']).name} on {about['device']}")
    for each in passes:
        x = x_of(each.start_ms)
        yield f'<path d="M{x:.1f} 32v18" stroke="#555"/>'
        yield label(x + 5, 44, f"a pass of {each.end_ms - each.start_ms:.4g} ms")
    for top, window in ((50, whole), (50 + panel_height, close_up)):
        for i, (row, found) in enumerate(rows.items()):
            yield label(LEFT - 8, top + i * (ROW + GAP) + 17, row, "end")
            yield from draw_row(found, *window, top + i * (ROW + GAP))
        yield from draw_axis(origin_ms, *window, top + len(rows) * (ROW + GAP) - GAP)

    left, right = map(x_of, close_up)
    bottom, below = 50 + len(rows) * (ROW + GAP) - GAP, 50 + panel_height
    frame = f"M{LEFT} {below}L{left:.1f} {bottom + 22}V48H{right:.1f}V{bottom + 22}"
    yield f'<path d="{frame}L{LEFT + COLUMNS} {below}" fill="none" stroke="#555"/>'

    x, y = float(LEFT), 2 * panel_height + 50
    shown = {s.name if s.name in COLOURS else "computing" for row in rows.values() for s in row}
    for name in filter(shown.__contains__, COLOURS):
        yield f'<rect x="{x:.0f}" y="{y}" width="10" height="10" fill="{COLOURS[name]}"/>'
        yield label(x + 13, y + 10, name)
        x += 24 + 6.6 * len(name)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--passes", type=int, default=2, help="how many, from the end (2)")
    parser.add_argument("--zoom", type=float, default=16, help="of the close-up (16)")
    args = parser.parse_args()
    if args.passes < 1 or not 1 <= args.zoom <= 1e6:
        parser.error("--passes must be at least 1, and --zoom from 1 to a million")
    if args.picture.suffix != ".svg":
        parser.error("the picture's name must end in .svg")
    try:
        lines = list(draw(*read(args.trace), args.passes, args.zoom))
        args.picture.write_text("\n".join(lines) + "\n")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"{parser.prog}: cannot draw {args.trace} as a trace: {error}")


if __name__ == "__main__":
    main()
