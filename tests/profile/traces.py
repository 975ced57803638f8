"""Reads a file from --trace, holding it to the rules of Chrome's Trace Event Format."""

import bisect
import json
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Span:
    name: str
    start: int  # nanoseconds
    end: int
    args: dict


def _ns(microseconds):
    return round(1000 * microseconds)


def _assert_nested(spans):
    open_ends = []
    for span in spans:
        while open_ends and open_ends[-1] <= span.start:
            open_ends.pop()
        assert not open_ends or span.end <= open_ends[-1], span
        open_ends.append(span.end)


class Trace:
    def __init__(self, path):
        events = json.loads(path.read_text())
        self.about, self.ending = events[0]["args"], events[-1]["args"]
        self.pids = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
        names = {
            (e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"
        }
        self.tracks, begun, overlapping = defaultdict(list), {}, set()
        for e in events:
            track = names[e["pid"], e["tid"]]
            if e["ph"] == "X":
                start = _ns(e["ts"])
                self.tracks[track].append(Span(e["name"], start, start + _ns(e["dur"]), e["args"]))
            elif e["ph"] == "b":
                assert begun.setdefault((e["pid"], e["cat"], e["id2"]["local"]), e) is e
            elif e["ph"] == "e":
                b = begun.pop((e["pid"], e["cat"], e["id2"]["local"]))
                self.tracks[track].append(Span(b["name"], _ns(b["ts"]), _ns(e["ts"]), b["args"]))
                overlapping.add(track)
            else:
                assert e["ph"] == "M"
        assert not begun
        for track, spans in self.tracks.items():
            spans.sort(key=lambda span: (span.start, -span.end))
            assert all(span.start <= span.end for span in spans)
            if track not in overlapping:
                _assert_nested(spans)

    def spans(self, track, name=None):
        return [span for span in self.tracks[track] if name in (None, span.name)]

    def within(self, outer, track, name=None):
        return [s for s in self.spans(track, name) if outer.start <= s.start < outer.end]

    def worst_disorder_ns(self):
        """By how much any effect comes before its cause, across the clocks that were used."""
        passes, reads = self.spans("engine", "pass"), sorted(s.end for s in self.spans("storage"))
        starts, early = [each.start for each in passes], [0]
        for sample in self.spans("sampler"):  # of a single sequence
            early.append(passes[bisect.bisect(starts, sample.start) - 1].end - sample.start)
        for copy in self.spans("link", "copy from storage")[:1]:
            early.append(reads[0] - copy.start)

        # The copies of a pass bring its streamed products their weights, in the same order.
        copies = iter(s for s in self.spans("link") if s.start >= starts[0])
        device = [s for s in self.spans("device") if s.start >= starts[0]]
        for before, kernel in zip(device, device[1:], strict=False):
            missing = kernel.args["bytes"] if before.name == "wait for the link" else 0
            while missing:
                copy = next(copies)
                assert copy.args["layer"] == kernel.args["layer"]
                missing -= copy.args["bytes"]
                early.append(copy.end - kernel.start)
        return max(early)
