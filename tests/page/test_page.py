"""The page at /, in Chromium. It is one file so that one browser serves all of it."""

import html.parser
import json
import re
import select
import signal
import socket
import subprocess

import pytest

from tests.cli.models import Control, write_scripted
from tests.page.browser import SHIFT
from tests.serve.conftest import WITH_TEMPLATE
from tests.serve.server import CHAT, CPU, Server
from tests.support.places import SOURCE
from tests.support.programs import TIMEOUT_S, wait_until
from tests.support.tiny import EOS, TinyModel

FILES = SOURCE / "frontend/server/web"
THINKER = [Control("<think>"), "Hmm.", Control("</think>"), "It is", " **so**.", EOS]


def url(server):
    return f"http://127.0.0.1:{server.port}/"


def say(tab, text):
    tab.wait_for("#model:has(option)")
    tab.click("#question")
    tab.type(text)
    tab.press("Enter")


def ask(tab, text):
    """The answer, once it has ended."""
    n_turns = len(tab.texts(".turn"))
    say(tab, text)
    tab.wait_for(f".turn:nth-child({n_turns + 1})[aria-busy=false]")
    return tab.evaluate("document.querySelector('.turn:last-child .answer').innerText")


def chats(tab):
    """The bodies of the page's requests for an answer."""
    return [json.loads(r["postData"]) for r in tab.requests() if r["url"].endswith(CHAT)]


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_each_file_is_served_as_it_is_without_the_key(ticking):
    files = [path for path in FILES.iterdir() if path.suffix in {".html", ".svg", ".css", ".js"}]
    assert len(files) > 5
    with ticking("--api-key", "k") as server:
        for path in files:
            response = server.get("/" if path.name == "index.html" else f"/web/{path.name}")
            assert (response.status, response.body) == (200, path.read_bytes()), path
            assert response.headers["Content-Security-Policy"].startswith("default-src 'none';")
            assert f"web/{path.name}" in (FILES / "local.mk").read_text()
        server.post("/", {}).assert_error(405)
        server.get("/web/local.mk", {"Authorization": "Bearer k"}).assert_error(404)


def test_a_conversation_with_reasoning_retry_reload_and_a_new_start(browser, scripted):
    with scripted(THINKER) as server, browser.open(url(server)) as tab:
        assert ask(tab, "Is it?") == "It is so."
        assert tab.texts(".answer strong") == ["so"]
        assert re.fullmatch(r"scripted.gguf · \d tokens · .* tok/s", tab.wait_for("footer small"))
        assert tab.texts(".reasoning div") == []
        tab.click(".reasoning summary")
        assert tab.wait_for(".reasoning div") == "Hmm."

        tab.click("#question")
        tab.type("Für")
        tab.press("Enter", SHIFT)
        ask(tab, "  真?")
        tab.click(".retry")
        tab.wait_for(".retry")
        _, second, again = chats(tab)
        assert again == second
        assert contents(second) == ["Is it?", "It is **so**.", "Für\n  真?"]
        assert second["messages"][1]["reasoning_content"] == "Hmm."

        before = tab.texts(".question, .answer")
        tab.load()
        assert tab.texts(".question, .answer") == before
        assert len(before) == 4
        tab.click("#new-chat")
        ask(tab, "Anew")
        assert contents(chats(tab)[-1]) == ["Anew"]


def test_an_answer_streams_until_it_is_stopped(browser, ticking):
    with ticking() as server, browser.open(url(server)) as tab:
        say(tab, "Go")
        start = tab.wait_for(".answer", "tick tock")
        assert wait_until(lambda: len(tab.wait_for(".answer")) > len(start), TIMEOUT_S)
        tab.wait_for("#load", "1 running")
        assert wait_until(lambda: float(tab.wait_for("#tok-s")) > 0, TIMEOUT_S)
        tab.click("#stop")
        tab.wait_for("footer small", "stopped")
        server.await_metrics(choices_running=0)
        assert tab.wait_for(".answer").startswith(start)
        assert (tab.texts(".error"), tab.texts("#composer button")) == ([], ["Send"])

        say(tab, "On")
        tab.wait_for(".turn + .turn .answer", "tick")
        tab.press("Escape")
        tab.wait_for(".turn + .turn footer small", "stopped")


def test_a_key_is_asked_for_until_it_is_right(browser, scripted):
    with scripted(THINKER, "--api-key", "sesame") as server, browser.open(url(server)) as tab:
        tab.wait_for("#unlock", "needs its API key")
        assert tab.texts("#wrong-key, #app") == []
        tab.type("barley")
        tab.press("Enter")
        tab.wait_for("#wrong-key")
        tab.type(" sesame ")
        tab.press("Enter")
        assert ask(tab, "Is it?") == "It is so."
        tab.load()
        tab.wait_for("#advice", "bottleneck")
        assert [r["url"] for r in tab.requests() if "sesame" in r["url"]] == []


def test_a_choice_among_models_loads_only_the_one_that_is_asked(browser, ntx, tmp_path):
    def options():
        return tab.evaluate("[...document.querySelector('#model').options].map(o => o.text)")

    odd = "b<b>é & #1+"
    for name, word in {"ant": "Ant.", odd: "Bee."}.items():
        write_scripted(tmp_path / f"{name}.gguf", [word, EOS], metadata=WITH_TEMPLATE)
    with (
        Server(ntx, "--models-dir", tmp_path, "-t", 0, *CPU) as server,
        browser.open(url(server)) as tab,
    ):
        assert f"open {url(server).removesuffix('/')}\n" in server.log()
        tab.wait_for("#advice", "not loaded")
        assert options() == ["ant", odd]
        tab.evaluate("document.querySelector('#model').focus()")
        tab.press("ArrowDown")
        assert ask(tab, "Who?") == "Bee."
        tab.wait_for("#advice", "bottleneck")
        assert wait_until(lambda: options() == ["ant", f"{odd} (loaded)"]), options()

        tab.evaluate("document.querySelector('#model').focus()")
        tab.press("ArrowUp")
        tab.wait_for("#advice", "not loaded")
        tab.load()
        assert ask(tab, "And you?") == "Ant."
        assert [text.split(" · ")[0] for text in tab.texts("footer small")] == [odd, "ant"]


def test_what_a_model_says_stays_text_and_fetches_nothing(browser, scripted):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        far = f"http://127.0.0.1:{trap.getsockname()[1]}"
        texts = [
            "<script>window.ran = 1</script>",
            f"![a cat]({far}/cat.png)",
            "![ours](/leak.png)",
            f'<img src="{far}/a.png" onerror="window.ran = 1">',
            f'<link rel="stylesheet" href="{far}/a.css">',
            "[run](javascript:window.ran=1)",
            f"{far}/bare.png",
        ]
        script = [*THINKER[:1], "<b>Hmm</b>", THINKER[2], *(f"{text}\n\n" for text in texts)]
        script += [f"[![inner]({far}/b.png)]({far}/page)", EOS]
        with scripted(script) as server, browser.open(url(server)) as tab:
            ask(tab, texts[3])
            tab.click(".reasoning summary")
            assert tab.texts(".question, .reasoning div") == [texts[3], "<b>Hmm</b>"]
            assert tab.texts(".answer p") == [*texts, f"![inner]({far}/b.png)"]
            assert set(tab.each(".answer *", "e => e.localName")) == {"p", "a"}
            assert tab.each(".answer a", "e => [e.href, e.rel]") == [[f"{far}/page", "noreferrer"]]
            assert tab.evaluate("window.ran") is None
            ours = re.escape(url(server)) + r"(web/\w+\.\w+|v1/models|v1/chat/\w+|status\?.*)?"
            assert [r["url"] for r in tab.requests() if not re.fullmatch(ours, r["url"])] == []
            assert [e for e in tab.events("Log.entryAdded") if e["entry"]["level"] == "error"] == []

            # Were the page to slip, its policy would hold.
            slip = "try { document.body.innerHTML = '<b>' } catch (error) { error.message }"
            assert "TrustedHTML" in tab.evaluate(slip)
            tab.evaluate(
                f"new Promise(r => Object.assign(new Image, {{onerror: r, src: '{far}'}}))"
            )
        assert select.select([trap], [], [], 0)[0] == []


def test_a_failure_is_named_and_does_not_spoil_the_conversation(browser, scripted):
    with scripted(THINKER, "-c", 256) as server, browser.open(url(server)) as tab:
        assert ask(tab, "xyzzy " * 200) == ""
        assert "context" in tab.wait_for(".turn .error")
        assert ask(tab, "Is it?") == "It is so."
        assert contents(chats(tab)[-1]) == ["Is it?"]


def test_a_server_that_ends_leaves_the_text_and_no_old_figures(browser, ticking):
    with ticking() as server, browser.open(url(server)) as tab:
        say(tab, "Go")
        tab.wait_for(".answer", "tick tock")
        tab.wait_for("#vram")
        server.process.send_signal(signal.SIGINT)
        server.wait()
        tab.wait_for(".turn .error", "Failed: ")
        tab.wait_for("#advice", "the server does not answer")
        assert tab.texts(".tier") == []
        assert "tick tock" in tab.wait_for(".answer")


def test_the_picture_shows_the_plan_and_the_paths(browser, ntx, tmp_path):
    model = TinyModel(n_layers=24, hidden=256, ffn=1024, n_heads=4, type="F32")
    sizes = ("-c", 256, "--vram", "40M", "--ram", "48M", "--cpu-share", 0)
    with (
        Server(ntx, "-m", model.write(tmp_path / "wide.gguf"), *sizes, *CPU) as server,
        browser.open(url(server)) as tab,
    ):
        tab.wait_for("#advice", "Nothing has run yet")
        server.complete(max_tokens=4)
        tab.wait_for("#advice", "so far the bottleneck was")
        weights = server.get("/status").json["plan"]["weight_bytes"]
        assert all(weights.values())
        for tier, size in weights.items():
            mib, percent = re.findall(r"[\d.]+", tab.wait_for(f"#{tier} .figure", "MiB"))
            assert float(mib) == pytest.approx(size / 2**20, abs=0.05)
            assert int(percent) == pytest.approx(100 * size / sum(weights.values()), abs=0.5)
            assert tab.each(f"#{tier} i", "e => e.style.width") == [f"{percent}%"]
        for path in ("reads", "link"):
            assert re.fullmatch(r"[\d.]+ of [\d.]+ GB/s", tab.wait_for(f"#{path} .figure"))


def test_a_narrow_window_in_light_and_dark(browser, scripted):
    wide = [
        "```\n" + "code " * 30 + "\n```\n",
        "|a" * 30 + "\n",
        "|-" * 30 + "\n\n",
        "w" * 150,
        EOS,
    ]
    with scripted(wide) as server, browser.open(url(server), width=340, height=600) as tab:

        def overflowing():
            sticks_out = "e => e.scrollWidth > e.clientWidth && e.outerHTML"
            return list(filter(None, tab.each("html, header, #scroller, #monitor", sticks_out)))

        ask(tab, "q" * 150)
        assert len(tab.texts(".answer :is(pre, table)")) == 2
        assert (overflowing(), tab.texts("#monitor")) == ([], [])
        assert tab.each("#send", "e => e.getBoundingClientRect().bottom <= innerHeight") == [True]
        tab.click("#show-monitor")
        tab.wait_for("#vram")
        assert (overflowing(), tab.texts("#composer")) == ([], [])

        def is_paper_lighter_than_ink():
            colours = "e => ['backgroundColor', 'color'].map(name => getComputedStyle(e)[name])"
            paper, ink = (
                sum(map(int, re.findall(r"\d+", c))) for c in tab.each("body", colours)[0]
            )
            return paper > ink

        assert is_paper_lighter_than_ink()
        tab.set_scheme("dark")
        assert not is_paper_lighter_than_ink()


# Markdown

SAMPLES = (SOURCE / "tests/page/markdown.txt").read_text().split("\n%%\n")


class Outline(html.parser.HTMLParser):
    """The tags and texts of HTML, less what is only there for the looks."""

    IGNORED = frozenset({"div", "small", "button", "p", "tbody"})

    def __init__(self):
        super().__init__()
        self.parts = []

    def handle_starttag(self, tag, attributes):
        defaults = {("start", "1"), ("align", "left")}
        kept = {a for a in attributes if a[0] in {"href", "start", "align"}} - defaults
        if tag not in self.IGNORED:
            self.parts.append((tag, *kept))

    def handle_startendtag(self, tag, attributes):
        self.handle_starttag(tag, attributes)

    def handle_endtag(self, tag):
        if tag not in self.IGNORED:
            self.parts.append((f"/{tag}",))

    def handle_data(self, data):
        self.parts += filter(None, [data.strip("\n")])


def outline(markup):
    reader = Outline()
    reader.feed(markup)
    reader.close()
    return reader.parts


def render(tab, texts):
    """The HTML of each text, as the page would show it, but for the title bars of code."""
    return tab.evaluate(f"""import('./web/markdown.js').then(({{ renderMarkdown }}) =>
        {json.dumps(texts)}.map(text => {{
            const box = document.createElement('div');
            for (const node of renderMarkdown(text)) box.append(node);
            for (const bar of box.querySelectorAll('.code > div')) bar.remove();
            return box.innerHTML;
        }}))""")


def test_markdown_agrees_with_githubs(browser, small, cmark):
    assert len(SAMPLES) > 20
    with browser.open(url(small)) as tab:
        for text, ours in zip(SAMPLES, render(tab, SAMPLES), strict=True):
            argv = [cmark, "-e", "table", "-e", "strikethrough"]
            theirs = subprocess.check_output(argv, input=text, text=True)
            assert outline(ours) == outline(theirs), text


def test_markdown_as_models_write_it(browser, small):
    sloppy = "1. a\n  - b\n2. \\(x\\)"
    runaway = [unit * 5000 for unit in ("> ", "- ", "*a ", "**a _", "[", "[a](", "` ``", "|-\n")]
    cut = [text[:size] for text in SAMPLES for size in range(len(text))]
    with browser.open(url(small)) as tab:
        assert outline(render(tab, [sloppy])[0]) == outline(
            "<ol><li>a<ul><li>b</li></ul></li><li>\\(x\\)</li></ol>"
        )
        assert all("end" in markup for markup in render(tab, [f"{text}end" for text in runaway]))
        assert len(render(tab, cut)) == len(cut)  # an answer may be anywhere, and nothing throws
