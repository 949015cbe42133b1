"""The playground, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import install, serve

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    install("command -v chromium >/dev/null || debian_packages chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def test_type_see_ghost_text_and_accept_it(page, in_process):
    page.goto(in_process.url)
    page.select_option("#extent", "line")
    page.fill("#code", "import numpy as np\nimport matplotlib.")
    page.keyboard.type("pypl")
    expect(page.locator("#ghost")).to_have_text("ot as plt")
    page.keyboard.press("Control+ArrowRight")
    expect(page.locator("#ghost")).to_have_text(" as plt")
    page.keyboard.press("Tab")
    expect(page.locator("#code")).to_have_value(
        "import numpy as np\nimport matplotlib.pyplot as plt"
    )
    for figure in ("#latency", "#cached"):
        expect(page.locator(figure)).not_to_be_empty()
    expect(page.locator("#model")).to_contain_text("SmolLM2")
    settings = json.loads(page.inner_text("#settings"))
    assert settings["github.copilot.advanced"]["debug.overrideProxyUrl"] == in_process.url


def test_markup_in_a_suggestion_is_shown_and_not_run(page, in_process):
    markup = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
    chunk = json.dumps({"choices": [{"text": markup}]})
    page.route("**/v1/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    page.goto(in_process.url)
    expect(page.locator("#ghost")).to_have_text(markup)
    page.keyboard.press("Tab")
    expect(page.locator("#before")).to_contain_text(markup)
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_it_asks_for_the_key_and_puts_it_in_the_settings(page, tiny_flags):
    with serve(*tiny_flags, "--api-key", "sesame") as server:
        page.goto(server.url)
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#latency")).not_to_be_empty()
        for index in range(page.locator("#editor option").count()):
            page.select_option("#editor", index=index)
            expect(page.locator("#settings")).to_contain_text("/key/sesame")
        page.goto(f"{server.url}/key/sesame")
        expect(page.locator("#model")).to_contain_text("tiny-llama")
