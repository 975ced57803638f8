"""Downloading GGUF files from a server that may be slow, broken or dishonest."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.hub.mock_hub import NAME, REPO, MockHub
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import TinyModel, companion_path, shard_paths
from tests.support.tiny_assistant import TinyAssistant
from tests.support.tiny_gemma import TinyGemma

FILE = "m-Q4_K_M.gguf"
PART = 100_000


def pull(ntx, name=NAME, *args, **options):
    return Path(ntx.ok("pull", name, *args, **options).stdout.rstrip("\n"))


def published(ntx):
    return sorted(path.name for path in ntx.cache.rglob("*.gguf"))


def start_held_pull(ntx, hub):
    """A pull that has stored PART bytes and waits for the rest."""
    hub.hold_at = PART
    process = ntx.start("pull", NAME)
    assert wait_until(lambda: [p.stat().st_size for p in ntx.cache.rglob("*.part")] == [PART])
    return process


def leave_part(ntx, hub, stop=signal.SIGKILL):
    with start_held_pull(ntx, hub) as process:
        process.send_signal(stop)
        process.wait(TIMEOUT_S)
    hub.release.set()
    return process.returncode


def test_pulls_into_the_versioned_cache_once(ntx, hub, model):
    hub.files = {FILE: model}
    path = pull(ntx)
    assert path == ntx.cache / "v1/models" / REPO / FILE
    assert path.read_bytes() == model
    hub.requests.clear()
    assert pull(ntx) == pull(ntx, "hf:ORG/Repo:q4_k_m") == pull(ntx, NAME, "--offline") == path
    assert hub.requests == []


@pytest.mark.parametrize(("xdg", "folder"), [(None, ".cache/ntx"), ("xdg", "xdg/ntx")])
def test_default_cache(ntx, hub, model, xdg, folder):
    hub.files = {FILE: model}
    path = pull(ntx, env={"NTX_CACHE": None, "XDG_CACHE_HOME": xdg and ntx.home / xdg})
    assert path.is_relative_to(ntx.home / folder)


VARIANTS = [
    "mmproj-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m-f16-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "my.q4_k_m.gguf",
    "sub/a b#?%é.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("", "my.q4_k_m.gguf"),
        (":Q8_0", "m-f16-Q8_0.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":sub/a b#?%é.gguf", "sub/a b#?%é.gguf"),
    ],
)
def test_chooses_a_file_from_all_pages(ntx, hub, model, quant, expected):
    hub.files, hub.page_size = dict.fromkeys(VARIANTS, model), 2
    assert pull(ntx, NAME + quant) == ntx.cache / "v1/models" / REPO / expected
    assert hub.downloads() == [(expected, 0)]


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "mmproj"])
def test_unknown_quant_lists_those_there_are(ntx, hub, model, quant):
    hub.files = dict.fromkeys(VARIANTS, model)
    line = assert_refused(ntx.run("pull", f"{NAME}:{quant}"), f"no {quant}")
    assert line.endswith("it has BF16, Q8_0, Q4_K_M, sub/a b#?%é.gguf")


@pytest.mark.parametrize("name", ["gpt-oss-20b-MXFP4.gguf", "m-MTP-F16.gguf"])
def test_draft_heads_are_not_taken_for_the_model(ntx, hub, model, name):
    heads = "eagle3-gpt-oss-20b-BF16.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "MTP/mtp-m-Q4_0.gguf"
    hub.files = dict.fromkeys([*heads, name], model)
    assert pull(ntx).name == name


def offer_hybrid(hub, folder, name, companions, mtp="companion"):
    """A repository with a model, and an MTP layer for it under each of those names."""
    apart = TinyModel(architecture="qwen35", mtp="companion").write(folder / "apart.gguf")
    path = TinyModel(architecture="qwen35", mtp=mtp).write(folder / "model.gguf")
    hub.files = dict.fromkeys(companions, companion_path(apart).read_bytes())
    hub.files[name] = path.read_bytes()


@pytest.mark.parametrize(("above", "beside"), [("", ""), ("", "MTP/"), ("Q4_K_M/", "")])
def test_the_mtp_companion_comes_along(ntx, hub, tmp_path, above, beside):
    names = ["mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf", "mtp-other-Q4_K_M.gguf", "dflash-m-Q4_0.gguf"]
    offer_hybrid(hub, tmp_path, above + FILE, [beside + name for name in names])
    path = pull(ntx)
    assert published(ntx) == [FILE, "mtp-m-Q8_0.gguf"]
    plan = ntx.json("plan", "-m", NAME, "--backend", "cpu", "--draft-model", "mtp")
    assert plan["draft"]["path"] == str(path.with_name("mtp-m-Q8_0.gguf"))


def test_a_model_with_its_own_mtp_layer_needs_no_companion(ntx, hub, tmp_path):
    offer_hybrid(hub, tmp_path, FILE, ["mtp-m-Q8_0.gguf"], mtp="inside")
    pull(ntx)
    assert {name for name, _ in hub.downloads()} == {FILE}


def test_a_damaged_companion_is_left_to_the_next_pull(ntx, hub, tmp_path):
    offer_hybrid(hub, tmp_path, FILE, [name := "mtp-m-Q8_0.gguf"])
    hub.listed[name] = {"lfs": {"oid": "0" * 64, "size": len(hub.files[name])}}
    assert "going on without the model's MTP layer" in ntx.ok("pull", NAME).stderr
    assert published(ntx) == [FILE]

    hub.listed.clear()
    hub.requests.clear()
    ntx.ok("plan", "-m", NAME, "--backend", "cpu")
    pull(ntx, NAME, "--offline")
    assert hub.requests == []
    pull(ntx)
    assert hub.downloads() == [(name, 0)]
    hub.requests.clear()
    pull(ntx)
    assert hub.requests == []


def test_a_later_pull_brings_gemmas_assistant(ntx, hub, tmp_path):
    target = TinyGemma(n_layers=2)
    hub.files = {FILE: target.write(tmp_path / FILE).read_bytes()}
    pull(ntx)
    assistant = TinyAssistant.of(target).write(tmp_path / "assistant.gguf")
    hub.files["MTP/mtp-m-Q8_0.gguf"] = assistant.read_bytes()
    pull(ntx)
    assert published(ntx) == [FILE, "mtp-m-Q8_0.gguf"]


def test_bare_name_keeps_its_meaning(ntx, hub, model):
    hub.files = {"m-Q6_K.gguf": model, "m-Q8_0.gguf": model}
    other = pull(ntx, f"{NAME}:Q8_0")
    offline = ntx.ok("pull", NAME, "--offline")
    assert offline.stdout == f"{other}\n"
    assert "using" in offline.stderr
    assert pull(ntx).name == "m-Q6_K.gguf"
    hub.requests.clear()
    assert pull(ntx).name == "m-Q6_K.gguf"
    assert hub.requests == []


def test_split_model_in_a_subfolder(ntx, hub, tmp_path):
    TinyModel().write(tmp_path / "m.gguf", n_shards=3, bare_first_shard=True)
    shards = {f"Q4_K_M/{p.name}": p.read_bytes() for p in shard_paths(tmp_path / "m.gguf", 3)}
    first, second, _ = shards
    hub.files = {name: data for name, data in shards.items() if name != second}
    assert_refused(ntx.run("pull", NAME), "lacks", second)

    hub.files = shards
    folder = ntx.cache / "v1/models" / REPO
    assert pull(ntx) == folder / first
    (folder / second).unlink()
    hub.requests.clear()
    pull(ntx)
    assert hub.downloads() == [(second, 0)]
    assert {name: (folder / name).read_bytes() for name in shards} == shards


@pytest.mark.parametrize("ignores_range", [False, True])
def test_goes_on_after_broken_connections(ntx, hub, model, ignores_range):
    hub.files, hub.cuts, hub.ignores_range = {FILE: model}, [PART, 7], ignores_range
    assert pull(ntx).read_bytes() == model
    assert [start for _, start in hub.downloads()] == [0, PART, 7 if ignores_range else PART + 7]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_resumes_after_being_stopped(ntx, hub, model, stop, status):
    hub.files = {FILE: model}
    assert leave_part(ntx, hub, stop) == status
    assert published(ntx) == []
    assert pull(ntx).read_bytes() == model
    assert hub.downloads() == [(FILE, 0), (FILE, PART)]


def test_starts_again_if_the_part_is_damaged(ntx, hub, model):
    hub.files = {FILE: model}
    leave_part(ntx, hub)
    next(ntx.cache.rglob("*.part")).write_bytes(bytes(PART))
    assert pull(ntx).read_bytes() == model


def test_does_not_resume_into_a_newer_version(ntx, hub, model):
    hub.files = {FILE: model}
    leave_part(ntx, hub)
    hub.files = {FILE: model + b"newer"}
    assert pull(ntx).read_bytes() == model + b"newer"
    assert hub.downloads() == [(FILE, 0), (FILE, 0)]


def test_two_pulls_download_once(ntx, hub, model):
    hub.files = {FILE: model}
    with start_held_pull(ntx, hub) as first, ntx.start("pull", NAME) as second:
        note = second.stderr.readline()
        hub.release.set()
        assert first.communicate()[0] == second.communicate()[0]
    assert b"waiting for another pull" in note
    assert (first.returncode, second.returncode) == (0, 0)
    assert hub.downloads() == [(FILE, 0)]


@pytest.mark.parametrize(
    ("lie", "words"),
    [
        ({"lfs": {"oid": "0" * 64}}, "SHA-256"),
        ({"size": 1000}, "more than the 1000 bytes"),
        ({"size": -1}, "no valid size"),
        ({"size": 2**46}, "not enough disk space: 64.0 TiB"),
    ],
)
def test_keeps_nothing_of_a_file_that_is_not_as_listed(ntx, hub, model, lie, words):
    hub.files, hub.listed = {FILE: model}, {FILE: lie}
    assert_refused(ntx.run("pull", NAME), words, status=1)
    assert sum(p.stat().st_size for p in ntx.cache.rglob("*") if p.is_file()) <= 1000
    assert published(ntx) == []


def test_token_stays_with_the_endpoint(ntx, hub, model):
    with MockHub() as storage:
        hub.files = storage.files = {FILE: model}
        hub.redirect_to, storage.cuts = storage.url, [PART]
        assert pull(ntx, env={"HF_TOKEN": "secret\n"}).read_bytes() == model
    assert {request.authorization for request in hub.requests} == {"Bearer secret"}
    assert {request.authorization for request in storage.requests} == {None}
    assert storage.downloads() == [(FILE, 0), (FILE, PART)]


@pytest.mark.parametrize(
    ("place", "env"),
    [
        (".cache/huggingface/token", {}),
        ("hf/token", {"HF_HOME": "hf"}),
        ("mine", {"HF_TOKEN_PATH": "mine"}),
    ],
)
@pytest.mark.parametrize("is_expanded", [True, False])
def test_the_token_of_a_login_is_used(ntx, hub, model, place, env, is_expanded):
    (ntx.home / place).parent.mkdir(parents=True, exist_ok=True)
    (ntx.home / place).write_text("stored\n")
    hub.files = {FILE: model}
    pull(
        ntx,
        env={name: f"{ntx.home if is_expanded else '~'}/{value}" for name, value in env.items()},
    )
    assert {request.authorization for request in hub.requests} == {"Bearer stored"}


@pytest.mark.parametrize("header", [{"Retry-After": "2"}, {"RateLimit": '"api";r=0;t=2'}], ids=str)
def test_waits_as_long_as_the_server_asks(ntx, hub, model, header):
    hub.files, hub.statuses, hub.refusal_headers = {FILE: model}, [429], header
    start = time.monotonic()
    assert "wait 2 s" in ntx.ok("pull", NAME).stderr
    assert time.monotonic() - start >= 2


def test_a_wait_of_hours_is_left_to_the_user(ntx, hub):
    hub.statuses, hub.refusal_headers = [429], {"Retry-After": "7200"}
    assert_refused(ntx.run("pull", NAME), "429", "in 120 minutes")


def test_a_huge_file_is_asked_for_in_ranges(ntx, hub, model):
    size = 17 << 30
    if shutil.disk_usage(ntx.home).free < size:
        pytest.skip("ntx would rightly find the disk too small")
    hub.files, hub.listed = {FILE: model}, {FILE: {"size": size}}
    with ntx.start("pull", NAME) as process:
        assert wait_until(lambda: hub.downloads() and hub.downloads()[-1][1] == len(model))
        process.kill()
    assert all(r.last and r.last - r.start < 16 << 30 for r in hub.requests if r.name)


def test_refuses_a_token_of_two_lines_without_showing_it(ntx, hub):
    line = assert_refused(ntx.run("pull", NAME, env={"HF_TOKEN": "secret\r\nX: y"}), "HF_TOKEN")
    assert "secret" not in line
    assert hub.requests == []


@pytest.mark.parametrize(
    ("statuses", "words"),
    [
        ([401], "needs a token in HF_TOKEN"),
        ([403], "accept the model's terms"),
        ([404], "check the name"),
        ([503] * 3, "try again later"),
        ([200], "not a list of files"),
    ],
)
def test_explains_a_refusal(ntx, hub, statuses, words):
    hub.statuses = list(statuses)
    assert_refused(ntx.run("pull", NAME), NAME, words, status=1)
    assert len(hub.requests) == len(statuses)


def test_names_from_the_server_stay_in_the_cache(ntx, hub, model, tmp_path):
    names = ["../../../../a.gguf", "b/../../b.gguf", f"{tmp_path}/c.gguf", "d\n.gguf", ".e.gguf"]
    hub.files = dict.fromkeys(names, model)
    for name in (NAME, f"{NAME}:{names[0]}"):
        assert_refused(ntx.run("pull", name), "neither a GGUF model nor safetensors")
    assert hub.downloads() == []


@pytest.mark.parametrize("name", ["hf:", "hf:a", "hf:../b", "hf:a/b/c", "hf:a/b?c", "hf:a/b:"])
def test_refuses_a_malformed_name(ntx, hub, name):
    assert_refused(ntx.run("pull", name), "hf:ORG/REPO")
    assert hub.requests == []


def test_offline_never_asks(ntx, hub, model):
    hub.files = {FILE: model}
    assert_refused(ntx.run("pull", NAME, "--offline"), NAME, "--offline")
    assert_refused(ntx.run("pull", NAME, env={"HF_HUB_OFFLINE": "True"}), "HF_HUB_OFFLINE")
    assert hub.requests == []


def test_names_an_unusable_cache(ntx, hub, model):
    hub.files = {FILE: model}
    ntx.cache.touch()
    assert_refused(ntx.run("pull", NAME), ntx.cache, "NTX_CACHE")
