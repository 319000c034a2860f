"""The chat page's jobs, done in Chromium against one server with real weights and an API key."""

import base64
import json
import re
import threading
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from pflash.compression.placement import PlacedScorer
from support.browsers import chromium
from support.pdfs import pdf_of
from support.scripted import scripted_server

pytestmark = pytest.mark.hub

KEY = "open-sesame"
MARKUP = '</pre><script>document.title = "ran"</script><img src=/loaded onerror=document.title="ran">'
FACT = "The password of the greenhouse is marigold."
LINES = [f"On day {day}, the gardener watered row {day * 7 % 31} and swept the path." for day in range(1, 23)]
NOTES = "\n\n".join([f"{MARKUP} Grüße 🙂", *LINES[:11], FACT, *LINES[11:]]) + "\n"
CODE = 'if a < b:\n    print("</code><script>")'
HOSTILE_REPLY = f"""# Title

{MARKUP}

![tracker](ORIGIN/loaded.png) [run](javascript:document.title='ran') [fine](ORIGIN/health) **bold**

<iframe src=/loaded></iframe><style>@import "/loaded";</style><meta http-equiv=refresh content="0;url=/loaded">

| a | b |
|---|--:|
| <svg onload=alert(1)> | 2 |

```python
{CODE}
```"""
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
OWN_PATHS = re.compile(r"/(page/(static/|catch-up/|markdown|text).*|props|v1/models|v1/chat/completions|#.*)?")
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""

PASTE_AND_DROP = """(bytes) => {
  const carried = new DataTransfer();
  carried.items.add(new File([new Uint8Array(bytes)], "image.png", { type: "image/png" }));
  document.querySelector("#draft").dispatchEvent(new ClipboardEvent("paste", { clipboardData: carried }));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer: carried, bubbles: true }));
}"""


class Browser:
    def __init__(self, playwright, profile, url):
        self._playwright, self._profile, self.url = playwright, profile, url
        self.fetched, self.faults = [], []

    def start(self):
        self.context = self._playwright.chromium.launch_persistent_context(
            self._profile, permissions=["clipboard-read", "clipboard-write"], **chromium()
        )
        self.context.on("request", lambda request: self.fetched.append(request))
        self.page = page = self.context.pages[0]
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))
        page.goto(self.url)
        return page


@pytest.fixture(scope="module")
def server(smollm):
    flags = {"threshold": 250, "keep_ratio": 0.3, "catch_up": "on", "max_context": 2048, "api_key": KEY}
    with scripted_server(smollm("135M"), compresses=True, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser(server, tmp_path_factory):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = Browser(playwright, tmp_path_factory.mktemp("profile"), server.url)
        page = browser.start()
        expect(page.get_by_text("This server needs an API key")).to_be_visible()
        page.keyboard.type(KEY)
        page.get_by_label("Temperature").fill("0")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(server.service.settings.model_name)
        yield browser
        browser.context.close()
    expect.set_options(timeout=None)


@pytest.fixture
def page(browser):
    """A new chat. Whatever happens in it, nothing runs and nothing else is fetched."""
    button(browser.page, "New chat").press("Enter")
    expect(browser.page.locator("#welcome")).to_be_visible()
    yield browser.page
    strays = [it.url for it in browser.fetched if not OWN_PATHS.fullmatch(it.url.removeprefix(browser.url))]
    assert not strays and not browser.faults and browser.page.title() != "ran"


@pytest.fixture
def says(server, monkeypatch):
    """says(text) has the model write that, a token at a time. With `then_waits`, it never ends."""

    def script(text, then_waits=False):
        def decode(_prefilled, _sampling, _limit, cancellation, *_):
            for token in server.service.renderer.verbatim(text + "<|im_end|>" * (not then_waits)).tokens.tolist():
                time.sleep(0.002)
                yield token
            cancellation.wait()
            cancellation.check()

        monkeypatch.setattr(server.service.target.engine, "decode", decode)
        monkeypatch.setattr(server.service, "catch_up", None)

    return script


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished(page, count=1):
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)
    return page.locator(".reply").last


def test_a_dropped_document_is_shortened_shown_caught_up_and_read_whole(server, page, monkeypatch):
    score, was_shown = PlacedScorer.score, threading.Event()  # or scoring may end between two reports of progress
    monkeypatch.setattr(PlacedScorer, "score", lambda *given: (score(*given), was_shown.wait(60))[0])
    page.evaluate(DROP, ["<b>notes.txt", list(NOTES.replace("\n", "\r\n").encode("utf-16"))])
    server.may_prefill.clear()
    send(page, "What is the password of the greenhouse?")
    expect(page.locator(".progress")).to_contain_text(re.compile(r"Scoring \d+ of \d+ tokens"))
    was_shown.set()
    expect(page.locator(".progress")).to_contain_text(re.compile(r"Reading \d+ tokens \(the \d+% that was kept\)"))
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
    server.may_prefill.set()
    reply = finished(page)
    assert "marigold" in reply.locator(".markdown").inner_text().lower()
    expect(reply.locator(".facts")).to_have_text(re.compile(r"First token in .*s\d\d% of \d+ tokens keptCaught up"))

    button(page, "Show what was kept").click()
    assert NOTES.strip() in "".join(page.locator("#reader-text pre").all_text_contents())
    marked = "".join(page.locator("#reader-text mark").all_text_contents())
    assert FACT in marked and not all(line in marked for line in LINES)
    assert [line in marked for line in LINES] == [line in server.prompts[-1] for line in LINES]
    page.get_by_label("Fold what was left out").check()
    expect(page.locator("#reader-text [data-state=dropped] pre").first).to_be_hidden()
    button(page, "Close").click()

    button(page, "Ask again with all of it").click()
    expect(page.locator(".pager")).to_have_text("2/2")
    assert "100% of" in finished(page).inner_text() and NOTES.strip() in server.prompts[-1]


def test_a_hostile_reply_is_text(server, page, says):
    says(HOSTILE_REPLY.replace("ORIGIN", server.url))
    send(page, MARKUP)
    reply = finished(page).locator(".markdown")
    assert MARKUP in reply.inner_text() and page.locator(".question > p").inner_text() == MARKUP
    assert page.locator("main, nav").locator("script, img, iframe, style, meta, [onload], [onerror]").count() == 0
    links = reply.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert links == [server.url + "/loaded.png", server.url + "/health"]
    assert reply.locator("h1, strong, td").all_inner_texts() == ["Title", "bold", "<svg onload=alert(1)>", "2"]
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def test_reasoning_is_folded_and_a_broken_reply_says_so(page):
    deltas = [{"reasoning_content": MARKUP}, {"content": "So far"}]
    stream = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    send(page, "Think")
    reply = finished(page)
    page.unroute_all()
    assert MARKUP not in reply.inner_text() and re.search(r"So far\s+The reply broke off", reply.inner_text())
    reply.get_by_text("Reasoning").press("Enter")
    assert MARKUP in reply.inner_text()


@pytest.mark.long
def test_pasted_and_dropped_images_reach_the_model(browser, seeing):
    model, projector = seeing("tiny-qwen35")
    with scripted_server(model, projector=projector) as server:
        page = browser.context.new_page()
        page.goto(server.says("A dot.").url)
        page.evaluate(PASTE_AND_DROP, list(base64.b64decode(DOT)))
        expect(page.locator("#attached img")).to_have_count(2)
        send(page, "What is this?")
        assert "A dot." in finished(page).inner_text() and page.locator(".question img").count() == 2
        assert re.search(r"\|#+\|\|#+\|What is this\?", server.prompts[-1])
        page.close()
    browser.fetched.clear()


def test_refusals_keep_the_draft(page):
    page.evaluate(DROP, ["program.exe", list(b"MZ\x90\0\3\0\0\0\4\0\0\0\xff\xff\0\0\xb8")])
    expect(page.locator("#problem")).to_contain_text("Not attached: program.exe is not plain text")
    files = {"dot.png": ("image/png", base64.b64decode(DOT)), "a.pdf": ("application/pdf", pdf_of(FACT))}
    page.set_input_files(
        "#picker", [{"name": it, "mimeType": kind, "buffer": data} for it, (kind, data) in files.items()]
    )
    send(page, "What is this?")
    expect(page.locator("#problem")).to_contain_text("image")
    expect(page.locator("#draft")).to_have_value("What is this?")
    assert page.locator("#attached span").all_inner_texts() == list(files) and not page.locator("article").count()
    page.get_by_title("a.pdf", exact=True).press("Enter")
    expect(page.locator("#reader-text")).to_contain_text(FACT)
    page.keyboard.press("Escape")
    for name in files:
        button(page, f"Remove {name}").press("Enter")


def test_stop_edit_and_regenerate_by_keyboard_outlast_a_restart(server, browser, page, says):
    says("A **growing** reply", then_waits=True)
    send(page, "First")
    expect(page.locator(".reply strong")).to_have_text("growing")
    page.keyboard.press("Escape")
    assert "Stopped." in finished(page).inner_text()
    while server.service.monitor.live:
        time.sleep(0.01)

    says("Another")
    button(page, "Regenerate").press("Enter")
    expect(page.locator(".reply[aria-busy=false] .markdown")).to_have_text("Another")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(", edited")
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_text("First, edited2/2")
    finished(page)
    send(page, "Second")
    finished(page, 2)
    assert re.findall("First.*edited|First|growing|Another|Second", server.prompts[-1]) == [
        "First, edited",
        "Another",
        "Second",
    ]

    browser.context.close()
    page = browser.start()
    page.get_by_role("link", name="First", exact=True).press("Enter")
    finished(page, 2)
    for shown in ("Another", "A growing reply"):
        button(page, "Previous version").press("Enter")
        expect(page.locator(".markdown")).to_have_text([shown])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete First").press("Enter")
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.get_by_role("link", name="First", exact=True)).to_have_count(0)


def test_a_long_block_is_rendered_in_linear_time(browser, page):
    line, lines = "x = 1  # one of many lines\n", 600
    del browser.fetched[:]
    shown = page.evaluate(
        """async ([line, lines]) => {
          const view = new (await import("./page/static/markdown.js")).MarkdownView();
          const [fetch, setTimeout] = [window.fetch, window.setTimeout];
          let answered;
          window.fetch = (...given) => {
            const ended = new Promise((resolve) => (window.setTimeout = (next) => resolve(next())));
            answered = ended;
            return fetch(...given);
          };
          for (const piece of ["```\\n", ...Array(lines).fill(line)]) {
            view.append(piece);
            await answered;
          }
          Object.assign(window, { fetch, setTimeout });
          return view.element.querySelector("code").textContent;
        }""",
        [line, lines],
    )
    sent = sum(len(it.post_data_json["text"]) for it in browser.fetched if it.url.endswith("/markdown"))
    assert shown == line * lines and len(shown) < sent < 12 * len(shown)


def test_it_fits_a_phone_in_light_and_dark(page, says):
    says(f"{'w' * 60}\n\n```\n{'long line ' * 12}\n```")
    page.set_viewport_size({"width": 320, "height": 600})
    send(page, "W" * 80)
    finished(page)
    assert page.evaluate("[document.documentElement, scroller].every((it) => it.scrollWidth <= it.clientWidth)")
    for scheme, colour in {"light": "rgb(255, 255, 255)", "dark": "rgb(27, 27, 29)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    button(page, "Chats").click()
    button(page, "New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#sidebar")).to_be_hidden()
    page.set_viewport_size({"width": 1280, "height": 720})
