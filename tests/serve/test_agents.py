"""Agents: two frameworks with their default settings, and the requests of three coding agents."""

import asyncio
import json

import pytest

from tests.grammar.families import real_template
from tests.grammar.test_lark import PATCH
from tests.serve.agent import ANSWER, ARGUMENTS, SCHEMA, called, say, write_agent
from tests.serve.server import CHAT, MESSAGES, RESPONSES, lasting_server, process_status
from tests.support.build import IS_SANITIZED

N_TURNS = 20


@pytest.fixture
def weather(agent, monkeypatch):
    """The tool. The clients find the server through their usual variables."""
    url = f"http://127.0.0.1:{agent.port}"
    settings = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "no_proxy": "*"}
    settings |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    settings |= {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # or it uploads each run
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    def weather(city: str) -> str:
        """Says how the weather is."""
        weather.calls.append({"city": city})
        return "Sunny"

    weather.calls = []
    return weather


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(weather, api):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI() as client:
            model = getattr(agents, api)("any", client)
            agent = agents.Agent("a", model=model, tools=[agents.function_tool(weather)])
            plain = await agents.Runner.run(agent, "How is it?")
            streamed = agents.Runner.run_streamed(agent, "How is it?")
            assert [event async for event in streamed.stream_events()]
            return [plain.final_output, streamed.final_output]

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()) == [ANSWER] * 2
    assert weather.calls == [ARGUMENTS] * 2


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(weather, api):
    import pydantic_ai

    async def take(_context, events):
        seen.extend([event async for event in events])

    async def run():
        async with pydantic_ai.Agent(f"{api}:any", tools=[weather]) as agent:
            plain = await agent.run("How is it?")
            streamed = await agent.run("How is it?", event_stream_handler=take)
            return [plain.output, streamed.output]

    seen = []
    assert asyncio.run(run()) == [ANSWER] * 2
    assert weather.calls == [ARGUMENTS] * 2 and seen


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize("is_beside", [False, True])
@pytest.mark.usefixtures("weather")
def test_pydantic_ai_goes_on_after_a_tool_returns_an_image(api, is_beside):
    import pydantic_ai

    def weather(city: str):
        image = pydantic_ai.BinaryContent(city.encode(), media_type="image/png")
        return pydantic_ai.ToolReturn("Sunny", content=[image]) if is_beside else image

    async def run():
        async with pydantic_ai.Agent(f"{api}:any", tools=[weather]) as agent:
            return (await agent.run("How is it?")).output

    assert asyncio.run(run()) == ANSWER


# Each of these keeps its history as the program does. `step` streams one answer, adds it and the
# tool's result, and returns the counts of the prompt's tokens, those cached and those generated.
# Claude Code 2.1 and Codex 0.173 follow requests that they sent; OpenCode, the source of the
# package @ai-sdk/openai-compatible that it uses.


def text(words, kind="text", **more):
    return {"type": kind, "text": words} | more


class ClaudeCode:
    CACHE = {"cache_control": {"type": "ephemeral"}}

    def __init__(self):
        question = [text("<system-reminder>\nBe brief.\n</system-reminder>"), text("Go")]
        self.messages = [say("user", question), say("system", [text("# Environment")])]

    def step(self, server, result):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.messages):05x};"
        *earlier, last = self.messages
        moved = last | {"content": [*last["content"][:-1], last["content"][-1] | self.CACHE]}
        body = {
            "model": "claude-opus-5",
            "system": [text(billing), text("You are an agent.", **self.CACHE)],
            "messages": [*earlier, moved],
            "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
            "metadata": {"user_id": "{}"},
            "max_tokens": 128000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "medium"},
        }
        events = server.named_events(f"{MESSAGES}?beta=true", body)
        blocks = [event["content_block"] for event in events if "content_block" in event]
        for event in (event for event in events if event["type"] == "content_block_delta"):
            (key, more), block = [*event["delta"].items()][1], blocks[event["index"]]
            block[key] = block.get(key, "") + more
        blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
        answer = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
        self.messages += [say("assistant", blocks), say("user", [answer])]
        usage = events[-2]["usage"]
        n_cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + n_cached, n_cached, usage["output_tokens"]


class Codex:
    def __init__(self):
        said = [("developer", "You are an agent."), ("developer", "<permissions>")]
        said += [("user", "<environment_context>"), ("user", "Go")]
        self.items = [say(role, [text(w, "input_text")], type="message") for role, w in said]

    def step(self, server, result):
        function = {"type": "function", "name": "weather", "strict": False, "parameters": SCHEMA}
        grammar = {"type": "grammar", "syntax": "lark", "definition": PATCH}
        body = {
            "model": "local",
            "input": self.items,
            "tools": [
                function,
                {
                    "type": "custom",
                    "name": "apply_patch",
                    "description": "Edits.",
                    "format": grammar,
                },
                {"type": "namespace", "name": "agents", "tools": [function | {"name": "wait"}]},
                {"type": "web_search", "external_web_access": False},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "01a2c423",
            "text": {"verbosity": "low"},
            "client_metadata": {"turn_id": str(len(self.items))},
        }
        events = server.named_events(RESPONSES, body)
        self.items += [e["item"] for e in events if e["type"] == "response.output_item.done"]
        answer = {"call_id": self.items[-1]["call_id"], "output": result}
        self.items.append({"type": "function_call_output"} | answer)
        usage = events[-1]["response"]["usage"]
        n_cached = usage["input_tokens_details"]["cached_tokens"]
        return usage["input_tokens"], n_cached, usage["output_tokens"]


class OpenCode:
    def __init__(self):
        self.messages = [say("system", "You are an agent."), say("user", [text("Go"), text("on")])]

    def step(self, server, result):
        parameters = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | SCHEMA
        function = {"name": "weather", "description": "Tells it.", "parameters": parameters}
        body = {
            "model": "local",
            "max_tokens": 32000,
            "messages": self.messages,
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "auto",
            "stream_options": {"include_usage": True},
        }
        *chunks, last = server.stream(CHAT, body)
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        said = {k: "".join(d.get(k, "") for d in deltas) for k in ("content", "reasoning_content")}
        pieces = [piece for delta in deltas for piece in delta.get("tool_calls", [])]
        arguments = json.loads("".join(piece["function"]["arguments"] for piece in pieces))
        compact = json.dumps(arguments, separators=(",", ":"), ensure_ascii=False)
        call = {"id": pieces[0]["id"], "type": "function"}
        call["function"] = {"name": "weather", "arguments": compact}
        self.messages.append({"role": "assistant", "tool_calls": [call]} | said)
        self.messages.append(say("tool", result, tool_call_id=call["id"]))
        usage = last["usage"]
        n_cached = usage["prompt_tokens_details"]["cached_tokens"]
        return usage["prompt_tokens"], n_cached, usage["completion_tokens"]


@pytest.fixture(scope="module")
def tireless(tmp_path_factory):
    """Behind Qwen 3's template the model never gets the token that makes it answer."""
    template = real_template("Qwen-Qwen3-0.6B").read_text()
    model = write_agent(tmp_path_factory.mktemp("tireless") / "m.gguf", template=template)
    with lasting_server(tmp_path_factory, "-m", model, "-t", 0) as server:
        yield server


@pytest.mark.parametrize("program", [ClaudeCode, Codex, OpenCode])
def test_a_coding_agent_never_has_a_token_computed_twice(tireless, program):
    agent, n_known = program(), 0
    for turn in range(N_TURNS):
        n_prompt, n_cached, n_generated = agent.step(tireless, f"result {turn}")
        assert n_cached >= n_known, turn
        assert not turn or n_prompt - n_cached < 80
        n_known = n_prompt + n_generated - 1  # the end token is never fed to the model
    assert "unknown field" not in tireless.log()


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer keeps freed memory")
def test_a_long_history_leaves_no_memory_behind(tireless):
    frontend = tireless.pids()["ntx-frontend"]
    before = process_status(frontend, "VmRSS")
    rounds = [called(), say("tool", "Sunny", tool_call_id="call1")] * 8000
    refusal = tireless.post(CHAT, {"messages": [say("user", "Go"), *rounds]})
    refusal.assert_error(400, code="context_length_exceeded")
    peak, after = (process_status(frontend, field) - before for field in ("VmHWM", "VmRSS"))
    assert after < peak / 2
