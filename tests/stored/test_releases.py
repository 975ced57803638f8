"""What each release stored opens, whole, in this build.

A folder here holds what that release itself wrote: a cache with a converted model and an unfinished
download, a batch that was cut short, and a saved conversation. Never write its files again.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.batch.jobs import CPU, jsonl, records
from tests.chat.chat import Chat
from tests.hub.mock_hub import NAME, MockHub
from tests.support.programs import assert_refused

RELEASES = sorted(path for path in Path(__file__).parent.glob("[0-9]*") if path.is_dir())
BATCH = ("batch", "-m", NAME, "--offline", "-i", "requests.jsonl", "-o", "results.jsonl", *CPU)
BATCH_OPTIONS = ("-n", 4, "--stop", "zz", "--temp", 0.5)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def home(request, ntx):
    shutil.copytree(request.param, ntx.home, dirs_exist_ok=True)
    with tarfile.open(request.param / "cache.tar.gz") as archive:
        archive.extractall(ntx.cache)
    return ntx.home


@pytest.mark.usefixtures("home")
def test_the_cache_needs_no_download(ntx):
    assert [model["name"] for model in ntx.json("list")["models"]] == [f"{NAME}:Q8_0"]
    result = ntx.ok("run", "-m", NAME, "--offline", "-p", "a", "-n", 3, "--json", *CPU)
    assert len(json.loads(result.stdout)["output_ids"]) == 3
    assert "cannot ask" not in result.stderr


@pytest.mark.usefixtures("home")
def test_the_unfinished_download_goes_on(ntx):
    data = Path(ntx.json("pull", NAME, "--offline")["path"]).read_bytes()
    with MockHub() as hub:
        hub.files = {"repo-Q4_0.gguf": data}
        env = {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
        assert Path(ntx.json("pull", f"{NAME}:Q4_0", env=env)["path"]).read_bytes() == data
    assert [start for _, start in hub.downloads() if start] == [2000]


def test_the_conversation_is_saved_again_byte_for_byte(ntx, home):
    with Chat(ntx, NAME, "--offline") as chat:
        assert "loaded 5 messages" in chat.enter("/load chat.json")
        chat.enter("/save again.json")
    assert (home / "again.json").read_bytes() == (home / "chat.json").read_bytes()


@pytest.mark.parametrize("added", [[], [{"custom_id": "new", "prompt": "more"}]], ids=len)
def test_the_batch_is_finished_and_keeps_its_records(ntx, home, added):
    before = (home / "results.jsonl").read_bytes()
    with open(home / "requests.jsonl", "a") as requests:
        requests.write(jsonl(added))
    for _ in range(2):
        result = ntx.run(*BATCH, *BATCH_OPTIONS, "-q", cwd=home)
        assert_refused(result, f"1 of {6 + len(added)} lines failed", status=3)
    assert (home / "results.jsonl").read_bytes().startswith(before)
    names = [record["custom_id"] for record in records(home / "results.jsonl")]
    assert names == ["text", "bad", "chat", "r0", "r1", "r2", *(a["custom_id"] for a in added)]


def test_the_batch_retries_its_failed_line_and_keeps_its_answers(ntx, home):
    failed, *answered = (home / "results.jsonl").read_text().splitlines()
    for _ in range(2):
        result = ntx.run(*BATCH, *BATCH_OPTIONS, "--retry-failed", "-q", cwd=home)
        assert_refused(result, "1 of 6 lines failed", status=3)
    lines = (home / "results.jsonl").read_text().splitlines()
    assert (lines[:2], len(records(home / "results.jsonl"))) == (answered, 6)
    assert failed not in lines


def test_the_batch_still_refuses_other_weights_and_requests(ntx, home):
    model = Path(ntx.json("pull", NAME, "--offline")["path"])
    data = model.read_bytes()
    (home / "tuned.gguf").write_bytes(data[:-2000] + bytes(2000))
    result = ntx.run(*BATCH, *BATCH_OPTIONS, "-m", "tuned.gguf", cwd=home)
    assert_refused(result, "different model", status=1)
    (home / "requests.jsonl").write_text(jsonl([{"prompt": "other"}] * 9))
    assert_refused(ntx.run(*BATCH, *BATCH_OPTIONS, cwd=home), "different input", status=1)
