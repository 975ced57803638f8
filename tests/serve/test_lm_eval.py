"""lm-eval scores a multiple-choice task with a real model, set up as in the manual."""

import json
import os
import subprocess

import pytest

from tests.conftest import REAL_MODEL
from tests.serve.server import CPU, TEXT, Server
from tests.serve.test_editors import llama_server
from tests.support.programs import TIMEOUT_S

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a kind of cheese"]},
    {"question": "Water freezes when it gets very", "choices": ["loud", "cold", "très chaud"]},
]
TASK = {
    "task": "questions",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": 1,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}

# The command would first read its 14,000 files of tasks.
PROGRAM = """
import json, sys
from lm_eval import simple_evaluate, tasks

model_args, task, output = sys.argv[1:]
manager = tasks.TaskManager(include_defaults=False)
results = simple_evaluate("local-completions", model_args, [json.loads(task)], task_manager=manager)
with open(output, "w") as file:
    json.dump(results["samples"]["questions"], file)
"""


@pytest.fixture
def python():
    if not os.environ.get("NTX_LM_EVAL_PYTHON"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("NTX_LM_EVAL_PYTHON names no Python that has lm-eval")
    return os.environ["NTX_LM_EVAL_PYTHON"]


def evaluate(python, server, folder, cache):
    """What lm-eval logs of each question."""
    data, output = folder / "questions.json", folder / "samples.json"
    data.write_text(json.dumps(QUESTIONS))
    task = json.dumps(TASK | {"dataset_kwargs": {"data_files": str(data)}})
    model_args = f"base_url=http://127.0.0.1:{server.port}{TEXT},model=local"
    model_args += f",tokenizer={REAL_MODEL.removeprefix('hf:')}"
    env = {"HF_HOME": str(cache / "huggingface"), "HF_DATASETS_CACHE": str(folder)}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "no_proxy": "127.0.0.1"}
    command = [python, "-c", PROGRAM, model_args, task, output]
    subprocess.run(command, cwd=folder, env=os.environ | env, timeout=5 * TIMEOUT_S, check=True)
    return json.loads(output.read_text())


def their_score(server, context, continuation):
    """llama-server cannot echo, so it is made to say each token, and tells how likely that was."""
    start, whole = (
        server.ok("/tokenize", {"content": text})["tokens"]
        for text in (context, context + continuation)
    )
    score = 0
    for at in range(len(start), len(whole)):
        forced = {"logit_bias": [[whole[at], 100]], "temperature": 0, "n_predict": 1, "n_probs": 1}
        answer = server.ok("/completion", {"prompt": whole[:at]} | forced)
        (step,) = answer["completion_probabilities"]
        assert step["id"] == whole[at]
        score += step["logprob"]
    return score


def test_its_log_likelihoods_are_llama_cpps(
    ntx, python, llama_cpp, real_model_f16, download_cache, tmp_path
):
    with Server(ntx, "-m", real_model_f16, *CPU) as server:
        samples = evaluate(python, server, tmp_path, download_cache)
    with llama_server(llama_cpp, real_model_f16) as theirs:
        expected = [
            their_score(theirs, item["question"], f" {choice}")
            for item in QUESTIONS
            for choice in item["choices"]
        ]
    scores = [score for sample in samples for score, _ in sample["filtered_resps"]]
    assert scores == pytest.approx(expected, abs=0.02)
    assert [sample["acc"] for sample in samples] == [1, 1]
