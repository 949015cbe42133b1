"""The playground, in headless Chromium."""

import contextlib
import json
import shutil
from urllib.parse import urlsplit

import pytest
from manual import ADDRESS, MODEL_NAME, documented_settings
from playground import Playground
from playwright.sync_api import expect, sync_playwright
from servers import WINGBEAT, free_ports, frozen, install, running, serve
from wire import call, eventually, metrics

expect.set_options(timeout=60_000)

KEY = "o/pen's%100"
KEY_IN_A_PATH = "/key/o%2Fpen%27s%25100"
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
ABOVE, BELOW = "def first():\n    one = ", ")\nalpha = 1\nbravo = 2\ncharlie = 3\n"
BLOCK = "sum(\n        xs,\n        ys,\n    "


def numbered(count):
    return "".join(f'value_{n} = compute({n}, "text")  # note\n' for n in range(count))


@pytest.fixture(scope="module")
def browser():
    install("command -v chromium >/dev/null || debian_packages chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, request):
    """A test may give the browser's options. No script may fail, or break the page's policy."""
    errors = []
    with browser.new_context(**getattr(request, "param", {})) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        yield context.new_page()
    assert errors == []


@pytest.fixture(scope="module")
def unkeyed(tiny_flags):
    with serve(*tiny_flags) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tiny_flags):
    with serve(*tiny_flags, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def editor(page, unkeyed):
    return Playground(page, unkeyed.url)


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
    page.select_option("#editor", "GitHub Copilot")
    settings = json.loads(page.inner_text("#settings"))
    assert settings["github.copilot.advanced"]["debug.overrideProxyUrl"] == in_process.url


def test_markup_in_a_suggestion_is_shown_and_not_run(page, editor):
    markup = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
    editor.suggest("html = ", markup)
    editor.press("Tab")
    expect(page.locator("#before")).to_contain_text(markup)
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_each_file_has_its_own_history_and_caret(page, editor):
    shapes = editor.code.input_value()
    editor.press("Control+a", "Delete")
    editor.open("cart.js")
    cart = editor.code.input_value()
    editor.press("Control+z")
    assert editor.code.input_value() == cart
    editor.press("Control+Home")
    page.keyboard.type("let tax")

    editor.open("shapes.py")
    assert editor.code.input_value() == ""
    editor.press("Control+z")
    assert (editor.code.input_value(), editor.selection()) == (shapes, [0, len(shapes)])

    editor.open("cart.js")
    assert editor.selection() == [7, 7]
    for key, typed in [("z", "let"), ("z", ""), ("z", ""), ("Shift+z", "let"), ("y", "let tax")]:
        editor.press(f"Control+{key}")
        assert editor.code.input_value() == typed + cart


def test_undo_goes_back_through_every_kind_of_edit(page, editor):
    editor.suggest("if a:", " pass", "\n😀😁\n")
    texts = []
    for key in ["Tab", "Enter", "a", "Backspace", "Control+a", "Tab", "Control+x", "Control+v"]:
        text = editor.code.input_value()
        editor.press(key)
        texts += [text] * (key != "Control+a")
    last = editor.code.input_value()
    for text in reversed(texts):
        editor.press("Control+z")
        assert editor.code.input_value() == text
    editor.press(*["Control+y"] * len(texts))
    assert editor.code.input_value() == last


def test_a_click_near_a_suggestion_lands_where_it_was_made(page, editor):
    # Each click is some pixels to the right of a drawn text's start.
    for drawn, further, old, new in [
        ("bravo", 0, "bravo", "!bravo"),
        ("harlie", 0, "harlie", "!harlie"),
        ("alpha", 300, "alpha = 1", "alpha = 1!"),
        ("one", 0, "one", "!one"),
        ("first", 0, "first", "!first"),
        ("sum(", 300, "one = ", "one = !"),
        ("xs,", 300, "one = ", "one = !"),
        ("    )", 300, "= )", "= )!"),
    ]:
        editor.suggest(ABOVE, BLOCK, BELOW)
        x, y = editor.start_of(drawn)
        page.mouse.click(x + further, y)
        page.keyboard.type("!")
        assert editor.code.input_value() == (ABOVE + BELOW).replace(old, new)


def test_a_drag_that_begins_below_a_suggestion_selects(page, editor):
    editor.suggest(ABOVE, BLOCK, BELOW)
    page.mouse.move(*editor.start_of("bravo"))
    page.mouse.down()
    page.mouse.move(*editor.start_of("charlie"))
    page.mouse.up()
    page.mouse.move(*editor.start_of("alpha"))
    editor.press("Delete")
    assert editor.code.input_value() == (ABOVE + BELOW).replace("bravo = 2\n", "")


@pytest.mark.parametrize("unit", ["    ", "  ", "\t"])
def test_tab_indents_the_selected_lines_as_the_file_does(editor, unit):
    text = f"a\n\nb:\n{unit}c\nd"
    editor.paste(text)
    editor.select(0, len(text) - 1)
    editor.press("Tab", "Tab", "Shift+Tab")
    assert editor.code.input_value() == f"{unit}a\n\n{unit}b:\n{unit * 2}c\nd"
    editor.press("Shift+Tab")
    assert (editor.code.input_value(), editor.selection()) == (text, [0, len(text) - 1])


def test_edits_outlast_a_reload_until_they_are_reset(page, editor):
    editor.paste("")
    editor.open("words.rs")
    sample = editor.code.input_value()
    editor.press("Control+Home")
    page.keyboard.type("// mine")
    page.reload()
    expect(editor.code).to_be_focused()
    assert (editor.code.input_value(), editor.selection()) == ("// mine" + sample, [7, 7])
    page.click("#reset")
    assert editor.code.input_value() == sample
    editor.press("Control+z")
    assert editor.code.input_value() == "// mine" + sample
    editor.open("shapes.py")
    assert editor.code.input_value() == ""


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_finger_can_undo_a_reset_even_after_a_reload(page, editor):
    sample = editor.code.input_value()
    expect(page.locator("#undo")).to_be_disabled()
    editor.paste("mine")
    for button, text in [("#reset", sample), ("#undo", "mine"), ("#redo", sample)]:
        page.tap(button)
        expect(editor.code).to_have_value(text)
    expect(page.locator("#redo")).to_be_disabled()
    page.tap("#reset")
    page.reload()
    page.tap("#undo")
    expect(editor.code).to_have_value("mine")


@pytest.mark.parametrize("target", ["alpha", "delta"])
def test_one_undo_takes_back_a_whole_drag_and_drop(page, editor, target):
    text = "alpha\n(bravo)\ncharlie\ndelta\n"
    moved = text.replace("bravo", "").replace(target, "bravo" + target)
    editor.paste(text)
    editor.select(7, 12)
    page.mouse.move(*editor.start_of("avo"))
    page.mouse.down()
    page.mouse.move(*editor.start_of(target), steps=5)
    page.mouse.up()
    expect(editor.code).to_have_value(moved)
    editor.press("Control+z")
    assert (editor.code.input_value(), editor.selection()) == (text, [7, 12])
    editor.press("Control+y")
    assert editor.code.input_value() == moved


def test_page_up_and_down_move_the_caret_and_keep_it_in_view(page, editor):
    text = numbered(100)
    editor.paste(text)
    editor.press("Control+Home", *["ArrowRight"] * 3, "PageDown")
    caret, _ = editor.selection()
    rows = text.count("\n", 0, caret)
    assert 0 <= page.locator("#scroller").bounding_box()["height"] // 23 - rows <= 2
    assert caret == text.index(f"value_{rows} ") + 3
    editor.press("Shift+PageDown")
    assert editor.selection() == [caret, text.index(f"value_{2 * rows} ") + 3]
    assert editor.in_view(f"value_{2 * rows} ")
    editor.press("Shift+PageUp", "Shift+PageUp")
    assert editor.selection() == [3, caret]
    editor.press("PageUp")
    assert editor.selection() == [0, 0]
    editor.press(*["PageDown"] * 8)
    assert editor.selection() == [len(text)] * 2
    assert editor.in_view("value_99 ") and editor.code.input_value() == text


def test_the_block_and_line_menu_keeps_the_focus(page, editor):
    text = editor.code.input_value()
    page.focus("#extent")
    for key, stop in [("ArrowDown", "\n"), ("ArrowUp", "\n\n\n")]:
        with page.expect_request(
            lambda it, stop=stop: (it.post_data_json or {}).get("stop") == stop
        ):
            editor.press(key)
        expect(page.locator("#extent")).to_be_focused()
    assert editor.code.input_value() == text


def test_waiting_an_empty_answer_and_a_failure_look_different(page, editor):
    def shows(label):
        expect(activity).to_have_text(label)
        colours.add(activity.evaluate("node => getComputedStyle(node).color"))

    activity, colours, held = page.locator("#activity"), set(), []
    editor.suggest("x = ", "1")
    expect(activity).to_be_empty()
    editor.press("y")
    shows("No suggestion")

    page.route("**/v1/completions", lambda route: held.append(route))
    for answer, problem in [
        ({"status": 503, "json": {"error": {"message": "the queue is full"}}}, "the queue is full"),
        ({"body": 'data: {"choices": [{"text": "half"}]}\n\n'}, "The answer was cut short"),
    ]:
        editor.press("z")
        shows("Suggesting…")
        eventually(lambda: page.title() and held)
        held.pop().fulfill(**answer)
        shows("Request failed")
        expect(page.locator("#problem")).to_have_text(problem)
        expect(editor.ghost).to_be_empty()
    assert len(colours) == 3

    editor.press("z")
    shows("Suggesting…")
    editor.press("Escape")
    expect(activity).to_be_empty()


def test_a_second_tab_does_not_write_over_the_first(page, editor, unkeyed):
    other = Playground(page.context.new_page(), unkeyed.url)
    other.paste("theirs")
    expect(editor.code).to_have_value("theirs")


def test_it_says_when_edits_cannot_be_kept(page, editor):
    expect(page.locator("#unsaved")).to_be_hidden()
    page.evaluate("""() => {
      for (let size = 1 << 23; size; size >>= 1) {
        try { localStorage.setItem(size, "x".repeat(size)); } catch {}
      }
    }""")
    editor.paste("more than is left " * 10)
    expect(page.locator("#unsaved")).to_be_visible()


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_finger_can_accept_dismiss_and_place_the_caret(page, editor):
    for target, accepted in [("#accept", BLOCK), ("#accept-word", "sum"), ("#dismiss", "")]:
        editor.suggest(ABOVE, BLOCK, BELOW)
        page.tap(target)
        expect(editor.code).to_have_value(ABOVE + accepted + BELOW)
        expect(editor.code).to_be_focused()
    expect(editor.ghost).to_be_empty()

    editor.suggest(ABOVE, BLOCK, BELOW)
    page.touchscreen.tap(*editor.start_of("xs"))
    expect(editor.code).to_have_value(ABOVE + BLOCK + BELOW)

    editor.suggest(ABOVE, BLOCK, BELOW)
    page.touchscreen.tap(*editor.start_of("harlie"))
    expect(editor.ghost).to_be_empty()
    assert editor.selection() == [(ABOVE + BELOW).index("harlie")] * 2
    expect(page.locator("#leave")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_tap_keeps_the_word_that_the_keyboard_was_composing(page, editor):
    editor.paste("")
    editor.suggestions = {"he": "llo"}
    composition = {"text": "he", "selectionStart": 2, "selectionEnd": 2}
    page.context.new_cdp_session(page).send("Input.imeSetComposition", composition)
    expect(editor.ghost).to_have_text("llo")
    editor.ghost.tap()
    expect(editor.code).to_have_value("hello")
    page.keyboard.insert_text("!")
    assert editor.code.input_value() == "hello!"


def test_a_long_file_costs_no_more_drawing_than_a_short_one(page, editor):
    def nodes_added(lines, key):
        half = numbered(lines // 2)
        editor.suggest(half + "x = ", "call(\n" + "    1,\n" * 8 + ")", "\n" + half)
        page.evaluate("""() => {
          const size = node => [...node.childNodes].reduce((sum, child) => sum + size(child), 1);
          window.added = 0;
          window.observer?.disconnect();
          window.observer = new MutationObserver(records => {
            for (const record of records) for (const node of record.addedNodes) added += size(node);
          });
          observer.observe(document.getElementById("scroller"), { childList: true, subtree: true });
        }""")
        editor.press(key)
        return page.evaluate("added")

    # A scroll draws once more, and a file that was drawn whole would add 20,000 nodes at a time.
    for key in ("z", "Tab"):
        assert 0 < nodes_added(2000, key) <= min(3 * nodes_added(200, key), 3000)


def test_what_is_drawn_follows_the_scroll_of_a_long_file(page, editor):
    text = '"""\n' + numbered(2000)
    editor.paste(text)
    page.locator("#scroller").evaluate("scroller => scroller.scrollTop = scroller.scrollHeight / 2")
    expect(page.locator("#shown .string")).to_contain_text("value_1005 ")
    assert editor.in_view("value_1005 ")
    page.mouse.click(*editor.start_of("value_1005 "))
    assert editor.selection() == [text.index("value_1005 ")] * 2


def test_the_rest_of_a_suggestion_stays_as_words_are_accepted_or_typed(page, editor):
    editor.suggest("def area(r", "adius):\n    return pi * radius**2")
    editor.press(*["Control+ArrowRight"] * 4)
    assert editor.code.input_value() == "def area(radius):\n    return"
    editor.press("Space", "p", "Tab")
    assert editor.code.input_value() == "def area(radius):\n    return pi * radius**2"


def test_a_suggestion_on_the_last_line_in_view_is_brought_into_view(page, editor):
    for below in ("", "\n" + numbered(50)):
        before = numbered(30) + "total = "
        editor.suggestions = {}
        editor.paste(before[:-1] + below)
        editor.press("Control+Home", *["ArrowDown"] * 30, "End")
        editor.suggestions = {before: "add(\n" + "    1,\n" * 6 + "    last)"}
        editor.press("Space")
        expect(editor.ghost).to_contain_text("last)")
        assert editor.in_view("total = ") and editor.in_view("last)")
    editor.suggest("x = " + "1 + " * 60, "the_end")
    assert editor.in_view("the_end")


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_the_suggestion_stays_in_view_when_a_keyboard_takes_half_the_screen(page, editor):
    editor.suggest(numbered(30) + "total = ", "add(\n    last)")
    page.set_viewport_size(PHONE["viewport"] | {"height": 420})
    eventually(lambda: editor.in_view("total = ") and editor.in_view("last)"))


def test_it_says_how_the_keyboard_leaves_the_editor_and_it_does(page, editor):
    expect(editor.code).to_have_accessible_description("Esc then Tab leaves the editor")
    expect(page.locator("#leave")).to_be_visible()
    for key, reached in [("Tab", "#copy"), ("Shift+Tab", "#extent")]:
        editor.suggest("    x = ", "1")
        editor.press("Escape", key)
        expect(page.locator(reached)).to_be_focused()
        assert editor.code.input_value() == "    x = "


@pytest.mark.parametrize("page", [{"forced_colors": "active"}], indirect=True)
def test_high_contrast_shows_the_text_once_and_marks_the_suggestion(page, editor):
    def style(selector, name):
        return page.locator(selector).evaluate(f"node => getComputedStyle(node).{name}")

    def picture():
        return page.locator("#scroller").screenshot()

    editor.suggest(ABOVE, BLOCK, BELOW)
    editor.code.blur()
    with_text_area = picture()
    editor.code.evaluate("code => code.style.visibility = 'hidden'")
    assert picture() == with_text_area
    assert style("#code", "caretColor") == style("#before", "color") != style("#ghost", "color")
    assert style("#ghost", "textDecorationLine") == "underline"
    assert style("[aria-pressed=true]", "borderColor") != style("#files :last-child", "borderColor")


def test_a_wrong_key_is_called_wrong_and_the_right_one_works(page, keyed):
    def enter(key):
        page.fill("#key", key)
        page.keyboard.press("Enter")

    status = page.locator("#model")
    page.goto(keyed.url)
    for wrong in ("sesame", "ключ", "clé", "two words"):
        expect(status).to_have_text("Enter this server's API key")
        enter(wrong)
        expect(status).to_have_text("That key is wrong")
        expect(page.locator("#copy")).to_be_disabled()
        enter("")
    enter(KEY)
    expect(status).to_contain_text("tiny-llama")
    expect(page.locator("#latency")).not_to_be_empty()
    expect(page.locator("#code")).to_be_focused()
    expect(page.locator("#settings")).to_contain_text(keyed.url + KEY_IN_A_PATH)
    expect(page.locator("#copy")).to_be_enabled()
    assert "pen" not in page.evaluate("Object.values(localStorage).join()")


def test_a_key_that_is_typed_at_once_never_reaches_the_file(page, keyed):
    held = []
    page.route("**/health", lambda route: held.append(route), times=1)
    page.goto(keyed.url)
    sample = page.input_value("#code")
    page.keyboard.type("early")
    eventually(lambda: page.title() and held)
    held[0].continue_()
    for key, status in [("sesame", "That key is wrong"), (KEY, "tiny-llama")]:
        expect(page.locator("#key")).to_be_focused()
        expect(page.locator("#copy")).to_be_disabled()
        page.keyboard.type(key)
        page.get_by_role("button", name="Connect").click()
        expect(page.locator("#model")).to_contain_text(status)
    assert page.input_value("#code") == sample
    assert page.evaluate("Object.keys(localStorage)") == ["wingbeat:open"]


def test_a_tab_that_waits_for_a_key_is_refused_only_once(page, keyed):
    refused = []
    page.on("response", lambda it: it.status == 401 and refused.append(it.url))
    page.clock.install()
    page.goto(keyed.url)
    expect(page.locator("#key")).to_be_focused()
    page.focus("#code")
    for _ in range(4):
        with page.expect_response("**/health"):
            page.clock.fast_forward(2000)
    page.keyboard.type("x")
    expect(page.locator("#code")).to_be_focused()
    assert refused == [keyed.url + "/v1/models"]


def test_a_key_in_the_address_is_taken_or_called_wrong(page, keyed, unkeyed):
    for address, status in [
        (keyed.url + KEY_IN_A_PATH, "tiny-llama"),
        (keyed.url + KEY_IN_A_PATH + "/?from=mail", "tiny-llama"),
        (keyed.url + "/key/100%/", "That key is wrong"),
        (keyed.url + "/key/ключ", "That key is wrong"),
        (unkeyed.url + "/key/100%/", "tiny-llama"),
    ]:
        page.goto(address)
        expect(page.locator("#model")).to_contain_text(status)


def test_it_shows_the_manuals_settings_with_this_server_in_them(page, keyed):
    documented, address = documented_settings(), keyed.url + KEY_IN_A_PATH
    page.goto(address)
    expect(page.locator("#model")).to_contain_text("tiny-llama")
    expect(page.locator("#editor option")).to_have_text(list(documented))
    model = json.dumps(call(keyed, KEY_IN_A_PATH + "/v1/models").json()["data"][0]["id"])
    documented["twinny"] = (
        documented["twinny"]
        .replace("localhost", "127.0.0.1")
        .replace("5000", str(urlsplit(keyed.url).port))
        .replace("/v1", KEY_IN_A_PATH + "/v1")
    )
    for plugin, settings in documented.items():
        page.select_option("#editor", plugin)
        shown = page.text_content("#settings")
        assert shown == settings.replace(ADDRESS, address).replace(MODEL_NAME, model)
        assert KEY_IN_A_PATH in shown


def test_the_status_and_the_settings_follow_the_server(page, tiny_flags, tiny_model, tmp_path):
    [port] = free_ports(1)
    status, settings = page.locator("#model"), page.locator("#settings")

    @contextlib.contextmanager
    def serving(name):
        model = shutil.copytree(tiny_model, tmp_path / name)
        command = [WINGBEAT, "serve", "--port", port, "--model", model, *tiny_flags[2:]]
        with running(command, port, None, "/health") as server:
            yield server

    with serving("first-model") as server:
        page.goto(server.url)
        page.select_option("#editor", "Tabby")
        expect(settings).to_contain_text("first-model")
        with frozen(server.process):
            expect(status).to_have_text("The server is not answering")
            expect(status).to_contain_class("down")
        expect(status).to_contain_text("first-model")
    page.press("#code", "x")
    expect(status).to_have_text("The server cannot be reached")
    expect(page.locator("#problem")).to_be_empty()
    with serving("second-model"), page.expect_response("**/v1/completions"):
        expect(status).to_contain_text("second-model")
        expect(status).not_to_contain_class("down")
        expect(settings).to_contain_text("second-model")


def test_an_error_page_of_a_proxy_in_front_is_put_into_words(page, editor):
    page.route("**/health", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.route("**/v1/completions", lambda route: route.abort())
    editor.press("x")
    expect(page.locator("#model")).to_have_text("The server answered with error 502")


def test_only_the_pages_own_files_are_open_and_no_inline_code_runs(keyed):
    assert "unsafe" not in call(keyed, "/").headers["Content-Security-Policy"]
    script = call(keyed, "/playground/main.js", None, {"Origin": "http://other.example"})
    assert script.status == 200 and script.headers["Content-Type"].startswith("text/javascript")
    for path in ("/playground/mod.rs", "/playground/../v1/models"):
        assert call(keyed, path).status == 401
        assert call(keyed, KEY_IN_A_PATH + path).status == 404
    counted = metrics(keyed, {"X-Api-Key": KEY})
    assert not [series for series in counted if "main.js" in series]
