"""Drives the playground in a browser, with suggestions that a test chooses."""

import json
from typing import Any

from playwright.sync_api import Page, Route, expect

# The window's box around the first `text` that is drawn, which may lie in several nodes.
BOX_OF = """text => {
  const shown = document.getElementById("shown"), range = new Range();
  const walker = document.createTreeWalker(shown, NodeFilter.SHOW_TEXT);
  const start = shown.textContent.indexOf(text), end = start + text.length;
  if (start < 0) throw new Error(`${text} is not drawn`);
  for (let node, at = 0; (node = walker.nextNode()) && at < end; at += node.length) {
    if (at <= start) range.setStart(node, Math.min(start - at, node.length));
    range.setEnd(node, Math.min(end - at, node.length));
  }
  return range.getBoundingClientRect().toJSON();
}"""


class Playground:
    """The server gives the page and its status. `suggestions` maps a prompt's end to the answer."""

    def __init__(self, page: Page, url: str) -> None:
        self.page = page
        self.code = page.locator("#code")
        self.ghost = page.locator("#ghost")
        self.suggestions: dict[str, str] = {}
        page.route("**/v1/completions", self._answer)
        page.goto(url)
        expect(page.locator("#model")).to_contain_text("tokens")

    def _answer(self, route: Route) -> None:
        prompt = route.request.post_data_json["prompt"]
        text = next((text for end, text in self.suggestions.items() if prompt.endswith(end)), "")
        route.fulfill(body=f"data: {json.dumps({'choices': [{'text': text}]})}\n\ndata: [DONE]\n\n")

    def suggest(self, before: str, suggestion: str, after: str = "") -> None:
        """Pastes a file, types the last character of `before`, and waits for the suggestion."""
        self.paste(before[:-1] + after)
        self.select(len(before) - 1, len(before) - 1)
        self.suggestions = {before: suggestion}
        self.page.keyboard.type(before[-1])
        expect(self.ghost).to_have_js_property("textContent", suggestion)

    def paste(self, text: str) -> None:
        """Takes the place of the whole file."""
        self.code.focus()
        self.code.evaluate(
            """(code, text) => {
              code.value = text;
              code.dispatchEvent(new InputEvent("input", { inputType: "insertFromPaste" }));
            }""",
            text,
        )

    def select(self, start: int, end: int) -> None:
        self.code.evaluate("(code, range) => code.setSelectionRange(...range)", [start, end])

    def selection(self) -> Any:
        return self.code.evaluate("code => [code.selectionStart, code.selectionEnd]")

    def press(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)

    def open(self, name: str) -> None:
        self.page.get_by_role("button", name=name).click()

    def start_of(self, text: str) -> tuple[float, float]:
        """A point just inside the first character of `text`, as it is drawn."""
        box = self.page.evaluate(BOX_OF, text)
        return box["left"] + 1, box["top"] + box["height"] / 2

    def in_view(self, text: str) -> bool:
        box, view = self.page.evaluate(BOX_OF, text), self.page.locator("#scroller").bounding_box()
        across = view["x"] <= box["left"] and box["right"] <= view["x"] + view["width"]
        return bool(
            across and view["y"] <= box["top"] <= box["bottom"] <= view["y"] + view["height"]
        )
