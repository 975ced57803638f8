"""Inputs for `ntx batch`, and what to compare of its outputs."""

import json

CPU = ("--backend", "cpu", "--threads", 1)


def requests(count, max_tokens=8):
    """Seeded, so that each has one right answer."""
    fixed = {"max_tokens": max_tokens, "ignore_eos": True}
    return [{"custom_id": f"r{i}", "prompt": f"é😀 {i}", "seed": i} | fixed for i in range(count)]


def jsonl(lines):
    return "".join(
        (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)) + "\n"
        for line in lines
    )


def write(path, lines):
    path.write_text(jsonl(lines), encoding="utf-8")
    return path


def records(path):
    """In the order of the input. No line may have two, and the file must end with a whole one."""
    *lines, rest = path.read_bytes().split(b"\n")
    assert rest == b""
    found = sorted(map(json.loads, lines), key=lambda record: record["line"])
    assert len({record["line"] for record in found}) == len(found)
    return found


def answers(path):
    return [(each["custom_id"], each["response"]["body"]["choices"]) for each in records(path)]


def n_records(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
