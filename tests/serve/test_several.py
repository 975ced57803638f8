"""`ntx serve` without a model: it lists the local ones, and loads those that requests name."""

import contextlib
import dataclasses
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.models import write_scripted
from tests.serve.conftest import WITH_TEMPLATE
from tests.serve.server import (
    CHAT,
    CPU,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEXT,
    Server,
    events,
    process_status,
    read_response,
)
from tests.support.programs import TIMEOUT_S, assert_refused, stopped, wait_until
from tests.support.tiny import TinyModel

NAMES = ["ant", "bee", "cat"]
GREEDY = (*CPU, "-t", 0)
UNLOADED = {"loaded": False}
SMALL = TinyModel(n_layers=1, hidden=64, ffn=128, n_heads=1, n_kv_heads=1)
TOKEN_BYTES = 2 * 64 * 2  # in all these models: a key and a value, of 16-bit numbers
# Each then needs 98 MiB, nearly all for a context that takes minutes to fill.
ENDLESS = ("-c", 390000)
ROOM_FOR_ONE, ROOM_FOR_TWO = ("--vram", "150M"), ("--vram", "250M")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Each model says its name over and over."""
    folder = tmp_path_factory.mktemp("zoo")
    metadata = WITH_TEMPLATE | {"llama.context_length": 1 << 20}
    for name in NAMES:
        write_scripted(folder / f"{name}.gguf", [f" {name}"], metadata=metadata)
    return folder


@pytest.fixture
def folder(zoo, tmp_path):
    """A copy, to change."""
    return Path(shutil.copytree(zoo, tmp_path / "models"))


def serve(ntx, folder, *args, **options):
    return Server(ntx, "--models-dir", folder, *GREEDY, *ENDLESS, *args, **options)


def listed(server):
    return {model["id"]: model["loaded"] for model in server.get("/v1/models").json["data"]}


def loaded(server):
    return [name for name, is_loaded in listed(server).items() if is_loaded]


def ask(server, *names):
    for name in names:
        assert server.text(model=name, max_tokens=2) == f" {name}" * 2


def workers(ntx):
    return [pid for pid, name in ntx.processes().items() if name == "ntx-gpuworker"]


@contextlib.contextmanager
def endless_stream(server, name):
    with server.send(TEXT, {"model": name, "prompt": "a", "stream": True}) as connection:
        response = connection.getresponse()
        with contextlib.closing(response):
            stream = events(response)
            assert next(stream)["model"] == name
            yield stream


def short_request(server, name):
    return server.send(TEXT, {"model": name, "prompt": "a", "max_tokens": 1})


def await_waiting(server, name, count=1):
    line = f"ntx_choices_waiting {count}\n".encode()
    assert wait_until(lambda: line in server.get(f"/metrics?model={name}").body, TIMEOUT_S)


def test_every_api_loads_the_model_that_it_names(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_ONE, "-n", 1) as server:
        assert server.announcement["model"] is None
        assert listed(server) == dict.fromkeys(NAMES, False)
        assert not workers(ntx)
        client = server.client()
        assert [model.id for model in client.models.list()] == NAMES
        assert [model.id for model in server.anthropic().models.list()] == NAMES

        chat = client.chat.completions.create(model="ant", messages=HELLO)
        assert (chat.model, chat.choices[0].message.content.strip()) == ("ant", "ant")
        message = server.anthropic().messages.create(model="bee", messages=HELLO, max_tokens=1)
        assert (message.model, message.content[0].text.strip()) == ("bee", "bee")
        response = client.responses.create(model="cat", input="Hello")
        assert (response.model, response.output_text.strip()) == ("cat", "cat")
        assert loaded(server) == ["cat"]

        token = server.ok("/tokenize", {"model": "cat", "content": "a"})["tokens"]
        assert server.ok("/detokenize?model=ant", {"tokens": token})["content"].strip() == "a"
        assert loaded(server) == ["ant"]
        assert server.metrics()["generated_tokens_total"] == 3


def test_only_listed_names_lead_to_a_model(ntx, folder, tmp_path):
    outside = shutil.copy(folder / "ant.gguf", tmp_path / "outside.gguf")
    with serve(ntx, folder, "--offline") as server:
        for name in (outside, folder / "ant.gguf", "ant.gguf", "../outside", "an", "hf:a/b"):
            response = server.post(CHAT, {"model": str(name), "messages": HELLO})
            response.assert_error(404, "ant, bee, cat", code="model_not_found", param="model")
        response = server.post(MESSAGES, {"model": "dog", "messages": HELLO})
        assert (response.status, response.json["error"]["type"]) == (404, "not_found_error")
        server.post(RESPONSES, {"input": "a"}).assert_error(400, "ant, bee, cat", param="model")
        for name in (1, ["ant"], "ant\0"):
            server.post(TEXT, {"model": name, "prompt": "a"}).assert_error(400, param="model")
        server.post(TEXT, b"{").assert_error(400, code="invalid_json")
        for path in ("/v1/models/dog", "/props?model=dog", "/status?model=dog"):
            server.get(path).assert_error(404, code="model_not_found")
        assert not workers(ntx)


def test_the_list_follows_the_disk(ntx, folder):
    with serve(ntx, folder) as server:
        repository = ntx.home / ".lmstudio/models/org/repo"
        repository.mkdir(parents=True)
        (folder / "bee.gguf").rename(repository / "bee-Q8_0.gguf")
        answer = server.complete(model="org/repo:Q8_0", max_tokens=1)
        assert (answer["model"], answer["choices"][0]["text"]) == ("hf:org/repo:Q8_0", " bee")

        (folder / "more").mkdir()
        (folder / "cat.gguf").rename(folder / "more/Cat 2.GGUF")
        shutil.copy(folder / "ant.gguf", os.fsdecode(bytes(folder) + b"/\xff.gguf"))
        shutil.copy(folder / "ant.gguf", folder / "mmproj-ant.gguf")
        assert list(listed(server)) == ["ant", "hf:org/repo:Q8_0", "more/Cat 2", "\ufffd"]
        assert server.get("/v1/models/more/Cat%202").json["id"] == "more/Cat 2"
        assert server.text(model="\ufffd", max_tokens=1) == " ant"


def test_a_lone_model_needs_no_name(ntx, zoo, tmp_path):
    (tmp_path / "lone").mkdir()
    (tmp_path / "lone/ant.gguf").symlink_to(zoo / "ant.gguf")
    with serve(ntx, tmp_path / "lone") as server:
        assert server.text(max_tokens=1) == " ant"
        server.post(TEXT, {"model": "bee", "prompt": "a"}).assert_error(404)


def test_a_model_is_described_alike_whether_or_not_it_is_loaded(ntx, zoo):
    def describe():
        return server.get("/props?model=bee").json, server.get("/v1/models/bee").json

    with Server(ntx, "--models-dir", zoo, *CPU, "--kv-size", 512, "--top-k", 7) as server:
        props, entry = describe()
        assert props["default_generation_settings"]["params"]["top_k"] == 7
        assert (props["model_alias"], entry["max_model_len"]) == ("bee", 512)
        assert server.get("/status").json == server.get("/status?model=bee").json == UNLOADED
        assert not workers(ntx)
        server.text(model="bee", max_tokens=1)
        assert describe() == (props, entry | {"loaded": True})
        assert server.get("/props").json == props
        assert server.get("/status?model=bee").json["plan"]["model"] == "bee"
        assert server.get("/status?model=ant").json == UNLOADED


@pytest.mark.parametrize("budget", [ROOM_FOR_TWO, ("--ram", "250M")])
def test_the_least_recently_used_makes_room(ntx, zoo, budget):
    with serve(ntx, zoo, *budget) as server:
        ask(server, "ant", "bee", "ant")
        assert loaded(server) == ["ant", "bee"]
        server.get("/status?model=bee")  # which is no use of it
        ask(server, "cat")
        assert loaded(server) == ["ant", "cat"]
        assert len(workers(ntx)) == 2

        (status,) = ntx.json("status", "--interval", 0.01)["servers"]
        assert status["base_url"] == server.announcement["base_url"]
        assert [model["name"] for model in status["loaded"]] == ["cat", "ant"]
        for model in status["loaded"]:
            assert model["plan"]["ctx_size"] == ENDLESS[1]
            assert model["plan"]["weight_bytes"]["storage"] == 0
        text = ntx.ok("status", "--interval", 0.01).stdout
        assert "2 of 3 models loaded" in text
        assert "\nloaded     ant\n" in text
        assert "cat.gguf" in ntx.ok("top", "-d", 0.01).stdout
    assert list(ntx.run_dir.iterdir()) == []
    assert_refused(ntx.run("status"), "no daemons")


def test_models_that_share_memory_cannot_outgrow_it_together(ntx, zoo):
    """What a worker lets all its sequences hold follows from its budget."""

    def capacities():
        (status,) = ntx.json("status", "--interval", 0.01)["servers"]
        return [model["plan"]["kv_tokens"] * TOKEN_BYTES for model in status["loaded"]]

    with serve(ntx, zoo, *ROOM_FOR_TWO) as server:
        ask(server, "ant")
        assert capacities()[0] > 240 << 20
        ask(server, "bee")
        assert 220 << 20 < sum(capacities()) < 250 << 20


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe", "gpt-oss"])
def test_a_model_that_is_cut_to_its_need_keeps_its_place_and_its_answers(
    ntx, folder, architecture, backend
):
    TinyModel(architecture=architecture).write(folder / "first.gguf")
    question = {"model": "first", "prompt": list(range(3, 300)), "max_tokens": 8, "logprobs": 1}

    def look():
        choices = server.ok(TEXT, question | {"cache_prompt": False})["choices"]
        plan = server.get("/status?model=first").json["plan"]
        return plan["kv_tokens"], (choices, plan["weight_bytes"], plan["ctx_size"])

    options = "--backend", backend, "--threads", 1, "-t", 0, "-c", 320, "--vram", "4G"
    with Server(ntx, "--models-dir", folder, *options) as server:
        kv_tokens, alone = look()
        ask(server, "ant")
        assert loaded(server) == ["ant", "first"]
        fewer_tokens, beside = look()
        assert 32768 <= fewer_tokens < kv_tokens
        assert beside == alone


def test_a_model_is_unloaded_after_its_requests_and_takes_no_new_ones(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_ONE) as server, contextlib.ExitStack() as later:
        ask(server, "bee")  # so that its need is known
        with endless_stream(server, "ant") as stream:
            first = later.enter_context(short_request(server, "bee"))
            await_waiting(server, "bee")
            second = later.enter_context(short_request(server, "ant"))
            await_waiting(server, "ant")
            assert {next(stream)["choices"][0]["text"] for _ in range(100)} == {" ant"}
            assert loaded(server) == ["ant"]
        assert read_response(first).json["choices"][0]["text"] == " bee"
        assert read_response(second).json["choices"][0]["text"] == " ant"
        assert server.metrics()["unloads_total"] == 3


def test_of_two_busy_models_one_drains_to_the_end(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_TWO) as server, contextlib.ExitStack() as later:
        ask(server, "cat")  # so that its need is known
        with endless_stream(server, "ant"):
            with endless_stream(server, "ant"):
                later.enter_context(endless_stream(server, "bee"))
                first = later.enter_context(short_request(server, "cat"))
                await_waiting(server, "cat")
                second = later.enter_context(short_request(server, "ant"))
                await_waiting(server, "ant")
            server.await_metrics(choices_running=2)
            assert b"ntx_choices_waiting 1\n" in server.get("/metrics?model=ant").body
        assert read_response(first).json["choices"][0]["text"] == " cat"
        assert read_response(second).json["choices"][0]["text"] == " ant"


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_prefixes_outlast_an_unloading_and_stay_their_models_own(ntx, tmp_path, architecture):
    (tmp_path / "models").mkdir()
    for seed, name in enumerate(NAMES[:2]):
        TinyModel(architecture=architecture, seed=seed).write(tmp_path / f"models/{name}.gguf")
    prompt = [3 + i % 250 for i in range(1000)]

    def answer(name):
        found = server.complete(prompt, model=name, max_tokens=4, logprobs=1)
        assert loaded(server) == [name]
        return found["choices"], found["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server(ntx, "--models-dir", tmp_path / "models", *GREEDY, "--vram", "24M") as server:
        first = {name: answer(name) for name in NAMES[:2]}
        for name, (choices, n_cached) in first.items():
            again, n_found = answer(name)
            assert (again, n_cached) == (choices, 0)
            assert n_found >= 0.95 * len(prompt)
    assert not ntx.cache.exists() or not list(ntx.cache.rglob("*"))


def test_a_client_that_gives_up_waiting_unloads_nothing(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_ONE) as server:
        ask(server, "bee")
        with endless_stream(server, "ant"):
            with short_request(server, "bee"):
                await_waiting(server, "bee")
            ask(server, "ant")
        assert (loaded(server), server.metrics()["unloads_total"]) == (["ant"], 1)


def test_all_else_goes_on_during_a_load(ntx, zoo):
    """A launcher that is stopped stands for a load that takes long."""
    with serve(ntx, zoo, *ROOM_FOR_TWO) as server, endless_stream(server, "ant") as stream:
        with contextlib.ExitStack() as later:
            with stopped(server.process.pid):
                waiting = later.enter_context(short_request(server, "bee"))
                await_waiting(server, "bee")
                assert server.get("/health").json == {"status": "ok"}
                ask(server, "ant")
                assert len([next(stream) for _ in range(2000)]) == 2000
            assert read_response(waiting).json["choices"][0]["text"] == " bee"
        assert loaded(server) == ["ant", "bee"]


def test_a_model_that_cannot_load_fails_alone(ntx, folder):
    (folder / "torn.gguf").write_bytes((folder / "ant.gguf").read_bytes()[:100])
    TinyModel(metadata={"general.architecture": "mamba"}).write(folder / "odd.gguf")
    dataclasses.replace(SMALL, metadata={"tokenizer.ggml.model": "bert"}).write(
        folder / "mute.gguf"
    )
    with serve(ntx, folder, *ROOM_FOR_TWO) as server, endless_stream(server, "ant") as stream:
        for name, cause in ("torn", "torn.gguf"), ("odd", "mamba"), ("mute", "bert"):
            for _ in range(2):
                response = server.post(TEXT, {"model": name, "prompt": "a", "stream": True})
                response.assert_error(500, f"cannot load {name}", cause, code="model_load_failed")
        server.get("/props?model=torn").assert_error(500, "torn.gguf")
        assert next(stream)["choices"][0]["text"] == " ant"
        shutil.copy(folder / "bee.gguf", folder / "torn.gguf")
        assert server.text(model="torn", max_tokens=1) == " bee"


def test_a_model_that_fits_nowhere_says_so(ntx, zoo):
    with serve(ntx, zoo, "--vram", "10M") as server:
        response = server.post(TEXT, {"model": "ant", "prompt": "a"})
        response.assert_error(500, "the least that works is --vram")


@pytest.mark.parametrize("daemon", ["ntx-gpuworker", "ntx-ioserver"])
def test_a_model_that_dies_fails_alone_and_loads_again(ntx, zoo, daemon):
    with serve(ntx, zoo, *ROOM_FOR_TWO) as server:
        with server.send(TEXT, {"model": "ant", "prompt": "a"}) as doomed:
            server.await_metrics(choices_running=1)
            victim = server.pids()[daemon]
            with endless_stream(server, "bee") as stream:
                os.kill(victim, signal.SIGKILL)
                read_response(doomed).assert_error(500)
                ask(server, "ant", "bee")
                assert next(stream)["choices"][0]["text"] == " bee"
        assert f"ant has stopped: {daemon} was killed by signal 9" in server.log()


def test_idle_models_leave_with_their_daemons(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_TWO, "--idle-unload", 1) as server:
        with endless_stream(server, "ant"):
            ask(server, "bee")
            assert wait_until(lambda: len(workers(ntx)) == 1, TIMEOUT_S)
            assert loaded(server) == ["ant"]
        assert wait_until(lambda: not workers(ntx), TIMEOUT_S)
        assert_refused(ntx.run("top"), "no model loaded")
        ask(server, "ant")


def test_sigterm_to_all_lets_those_who_wait_be_served(ntx, zoo):
    with serve(ntx, zoo, *ROOM_FOR_ONE) as server, contextlib.ExitStack() as later:
        with endless_stream(server, "ant"):
            waiting = later.enter_context(short_request(server, "bee"))
            await_waiting(server, "bee")
            os.killpg(server.process.pid, signal.SIGTERM)
            assert wait_until(lambda: "stopping within" in server.log(), TIMEOUT_S)
        assert read_response(waiting).json["choices"][0]["text"] == " bee"
        assert server.wait() == 0
        assert not ntx.processes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_daemon_outlives_the_server(ntx, zoo, number):
    with serve(ntx, zoo, *ROOM_FOR_ONE) as server, endless_stream(server, "ant"):
        with short_request(server, "bee") as waiting:
            await_waiting(server, "bee")
            server.process.send_signal(number)
            if number == signal.SIGINT:
                read_response(waiting).assert_error(503, code="shutting_down")
            assert server.wait() == (130 if number == signal.SIGINT else -number)
        assert wait_until(lambda: not ntx.processes(), TIMEOUT_S)
    assert_refused(ntx.run("status"), "no daemons")
    assert list(ntx.run_dir.iterdir()) == []


def test_what_cannot_work_is_refused_at_the_start(ntx, zoo, tmp_path):
    def refusal(*args):
        return ntx.run("serve", "--port", 0, *args)

    (tmp_path / "empty").mkdir()
    assert_refused(refusal(), "no model was found", "--models-dir", status=2)
    assert_refused(refusal("--models-dir", tmp_path / "empty"), tmp_path / "empty", status=2)
    assert_refused(refusal("--models-dir", tmp_path / "absent"), "No such file")
    assert_refused(refusal("--models-dir", zoo / "ant.gguf"), "Not a directory")
    for words in ("-m", zoo / "ant.gguf"), ("--alias", "a"), ("--chat-template-kwargs", "1"):
        assert_refused(refusal("--models-dir", zoo, *words), words[0], status=2)
    assert_refused(refusal("--models-dir", zoo, "--template", "absent"), "absent")


def test_a_server_still_attaches_to_what_is_up(ntx, zoo):
    with ntx.up(zoo / "ant.gguf", *CPU), Server(ntx, "-t", 0) as server:
        assert server.text(model="bee", max_tokens=1) == " ant"
        assert listed(server) == {"ant.gguf": True}


def test_sixteen_clients_share_three_models_with_memory_for_one(ntx, tmp_path):
    """The right answers are those of a server that has only that model."""
    n_clients, n_turns, n_rounds = 16, 3, 4
    options = (*GREEDY, *ENDLESS, *ROOM_FOR_ONE)
    fields = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}
    (tmp_path / "models").mkdir()
    right = {}
    for seed, name in enumerate(NAMES):
        path = dataclasses.replace(SMALL, seed=seed).write(tmp_path / f"models/{name}.gguf")
        with Server(ntx, "-m", path, *options) as alone:
            for client in range(n_clients):
                right[name, client] = alone.complete(f"client {client}", **fields)["choices"]
    assert len({str(choices) for choices in right.values()}) == len(right)

    def converse(client, n_answered):
        """It goes on until all have had their turns, so that none gets one only by being last."""
        try:
            while min(n_answered) < n_turns:
                name = NAMES[(client + n_answered[client]) % len(NAMES)]
                answer = server.complete(f"client {client}", model=name, **fields)
                assert (answer["model"], answer["choices"]) == (name, right[name, client])
                n_answered[client] += 1
        finally:
            n_answered[client] = max(n_answered[client], n_turns)

    with Server(ntx, "--models-dir", tmp_path / "models", *options) as server:
        sizes_kib, descriptors = [], []
        for _ in range(n_rounds):
            with ThreadPoolExecutor(n_clients) as clients:
                list(clients.map(converse, range(n_clients), [[0] * n_clients] * n_clients))
            assert len(workers(ntx)) == 1
            server.await_metrics(connections=1)
            pids = ntx.processes()
            sizes_kib.append(
                sum(process_status(pid, kind) for pid in pids for kind in ("RssAnon", "RssShmem"))
            )
            descriptors.append(sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids))
        assert server.metrics()["unloads_total"] >= n_rounds * (n_turns - 1)
    assert sizes_kib[-1] < sizes_kib[0] + 4096
    assert descriptors[-1] < descriptors[0] + n_rounds
