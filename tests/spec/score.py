"""Scores a drafter: the tokens that each pass of the target would yield, on the prompts of
prompts.json, with a tree and with a chain of unlimited length.

    python3 -m tests.spec.score TARGET.gguf --draft-model DRAFT.gguf
    python3 -m tests.spec.score TARGET.gguf --self-spec --vram 1G
    python3 -m tests.spec.score TARGET.gguf --lookup

An answer does not depend on the drafter, so the target answers once, without one, and never sees a
tree. Options that are not listed below go to `ntx up`.
"""

import argparse
import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.programs import Ntx

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_text())
TEMPERATURES = (0, 0.7)
TIMEOUT_S = 7200


def in_parallel(function, items, n_at_once=None):
    """At once, so that they share the worker's passes."""
    with ThreadPoolExecutor(n_at_once or len(items)) as pool:
        return list(pool.map(function, items))


def answer_all(ntx, n_tokens):
    prompts = [(kind, text) for kind, texts in PROMPTS.items() for text in texts]

    def answer(case):
        seed, temperature = case
        kind, text = prompts[seed]
        sampling = ("-t", temperature, "--top-k", 40, "--top-p", 0.9, "--seed", seed)
        options = ("-p", text, "-n", n_tokens, "--no-spec", *sampling)
        result = ntx.json("chat", *options, timeout_s=TIMEOUT_S)
        ids = {key: result[key] for key in ("prompt_ids", "output_ids")}
        return {"kind": kind, "temperature": temperature} | ids

    return in_parallel(answer, [(i, t) for t in TEMPERATURES for i in range(len(prompts))])


def count_passes(ntx, answer, *, lookup=False, nodes=0, depth=0):
    """After the answer's first token. Without `nodes`, for the chain."""
    case = json.dumps(answer | {"lookup": int(lookup), "nodes": nodes, "depth": depth})
    socket = ntx.run_dir / "gpuworker.sock"
    return int(ntx.ok(socket, program="tests/spec/scorer", input=case, timeout_s=TIMEOUT_S).stdout)


def print_table(answers, trees, chains):
    print("| Temperature | Prompts | Tokens | Tree | Chain | Ratio |\n|---|---|---|---|---|---|")
    for temperature in TEMPERATURES:
        for kind in ("all", *PROMPTS):
            rows = [
                (len(answer["output_ids"]) - 1, tree, chain)
                for answer, tree, chain in zip(answers, trees, chains, strict=True)
                if answer["temperature"] == temperature and kind in ("all", answer["kind"])
            ]
            tokens, tree, chain = map(sum, zip(*rows, strict=True))
            figures = f"{tokens / tree:.2f} | {tokens / chain:.2f} | {chain / tree:.2f}"
            print(f"| {temperature} | {kind} | {tokens} | {figures} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("target")
    parser.add_argument("--lookup", action="store_true", help="in place of the worker's draft")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--nodes", type=int, default=256)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument(
        "--at-once",
        type=int,
        help="answers to score: a large KV cache costs\nthe self-draft layers",
    )
    parser.add_argument("--answers", type=Path, help="keeps this target's answers for later runs")
    args, placement = parser.parse_known_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        Ntx(Path(folder)) as ntx,
        ntx.up(args.target, "-c", 1024, "--kv-size", 32768, *placement),
    ):
        kept = args.answers or Path(folder, "answers.json")
        if not kept.exists():
            kept.write_text(json.dumps(answer_all(ntx, args.tokens)))
        answers = json.loads(kept.read_text())
        for answer in answers:
            del answer["output_ids"][args.tokens :]

        def count_all(**shape):
            count = functools.partial(count_passes, ntx, lookup=args.lookup, **shape)
            return in_parallel(count, answers, args.at_once)

        print_table(answers, count_all(nodes=args.nodes, depth=args.depth), count_all())


if __name__ == "__main__":
    main()
