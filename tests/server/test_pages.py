"""Metrics, and the pages in a real browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from support.browsers import chromium
from support.prompts import conversation
from support.servers import run_module
from support.talks import document

MARKUP = '</pre><script>document.title = "ran"</script><img src=x> &amp;'
TEXT = f"{MARKUP}\n{document(150)}"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(**chromium()).new_page()
        page.fetched = []
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page


def texts_of(page, selector):
    return "".join(page.locator(f"{selector} pre").all_text_contents())


def test_metrics_and_props_add_up(scripted):
    server = scripted(compresses=True, threshold=999).says("12")
    first, _ = (server.ask(TEXT).usage for _ in range(2))
    server.send("/v1/messages", {})
    with server.open("/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}

    assert values["pflash_requests_total", "/v1/chat/completions", "200"] == 2
    assert values["pflash_requests_total", "/v1/messages", "400"] == values[("pflash_cache_hits_total",)] == 1
    assert values["pflash_tokens_total", "prompt"] == 2 * first.prompt_tokens
    assert values["pflash_tokens_total", "cached"] == first.timings["effective_prompt_tokens"]
    properties = server.send("/props")[1]
    assert (properties["pflash"]["unified"], properties["prefix_cache"]["hits"]) == ({"region": 1, "repeat": 1}, 1)
    assert server.send(f"/status/requests/{server.ask(TEXT).id}")[0] == 404


@pytest.mark.setting("inspect")
def test_text_is_shown_only_on_request(scripted):
    server = scripted(inspect=1)
    with server.open(f"/status/requests/{server.ask('A private word').id}") as response:
        assert b"A private word" in response.read()
    assert "private" not in str([server.send("/status/json"), server.send("/props")])


def test_the_status_page_follows_a_request_and_shows_what_was_kept(scripted, page):
    server = scripted(compresses=True, threshold=1000, inspect=1).says("x")
    messages = conversation("user", f"{TEXT}\n\nWhich?")
    page.goto(server.url + "/status")
    server.may_prefill.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(server.ask, messages)
        try:
            expect(page.locator("#live td").nth(2)).to_have_text("prefill", timeout=60000)
        finally:
            server.may_prefill.set()
    missing = next(line for line in document(150).splitlines()[70:] if line not in server.prompts[-1])
    server.ask(messages + conversation("assistant", "x", "user", "And?"), extra_body={"pflash_required": missing})
    expect(page.locator("#hits")).to_have_text("50%")

    page.get_by_role("link", name="inspect").first.click()
    assert texts_of(page, ".unit").startswith(messages[0]["content"]) and page.title() != "ran"
    assert missing in texts_of(page, "[data-state=recalled]")
    assert texts_of(page, "[data-state=dropped]").splitlines()[1] not in server.prompts[-1]
    assert all(url.startswith(server.url + "/status") for url in page.fetched)


def test_compress_writes_the_same_view_to_a_file(synthetic, tmp_path, page):
    flags = ["--drafter", synthetic("tiny-llama"), "--keep-ratio", "0.2", "--html", tmp_path / "kept.html"]
    result = run_module("pflash_tools", "compress", "--question", MARKUP, *flags, input=TEXT)
    page.goto((tmp_path / "kept.html").as_uri())
    assert texts_of(page, ".unit") == TEXT + MARKUP and page.title() != "ran"
    assert "".join(texts_of(page, "[data-state=kept]").split()) == "".join(
        (result.stdout.replace("[omitted]\n", "") + MARKUP).split()
    )
    assert page.locator("[data-state=dropped]").first.get_attribute("data-reason") == "low score"
    assert len(page.fetched) == 1 and page.locator(".unit:not(.shade0)").count() > 0
