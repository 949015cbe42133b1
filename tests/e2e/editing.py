"""A replay of someone who edits two long files, and the requests that each plugin makes of it."""

import random
import statistics
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from servers import Server
from wire import COMPLETIONS, Json, call

ENGINE = "/v1/engines/wingbeat/completions"
# Each of these modules of the standard library has over 900 lines.
MODULES = (
    *("_pydecimal", "pydoc", "typing", "zipfile", "datetime", "enum"),
    *("dataclasses", "pathlib", "locale", "turtle", "ssl", "platform"),
)

# The text before a cursor, and the text after it.
Cursor = tuple[str, str]
# Gives the route and the body with which a plugin asks at a cursor.
Plugin = Callable[[str, str], tuple[str, Json]]


def module(index: int) -> list[str]:
    path = Path(sysconfig.get_path("stdlib"), f"{MODULES[index % len(MODULES)]}.py")
    return path.read_text("utf-8").splitlines(keepends=True)


def type_lines(lines: list[str], gap: range, count: int, keys: random.Random) -> Iterator[Cursor]:
    """Types the first `count` lines of a gap in the file, asking every few keys."""
    after = "\n" + "".join(lines[gap.stop :])
    for index in gap[:count]:
        above, line = "".join(lines[:index]), lines[index]
        column = len(line) - len(line.lstrip(" "))
        while column < len(line):
            yield above + line[:column], after
            column += keys.randint(4, 14)


def writing(variant: int) -> Iterator[Cursor]:
    """Twelve lines, three further up, three in another file, and three at the first place."""
    first, second, keys = module(2 * variant), module(2 * variant + 1), random.Random(variant)
    main, other = keys.randint(560, 640), keys.randint(360, 440)
    yield from type_lines(first, range(main, main + 15), 12, keys)
    so_far = first[: main + 12] + first[main + 15 :]
    yield from type_lines(so_far, range(main - 60, main - 57), 3, keys)
    yield from type_lines(second, range(other, other + 3), 3, keys)
    yield from type_lines(first, range(main + 12, main + 15), 3, keys)


def by_lines(before: str, after: str) -> Cursor:
    return "\n".join(before.split("\n")[-257:]), "\n".join(after.split("\n")[:65]) + "\n"


def infill(before: str, after: str) -> tuple[str, Json]:
    above, line_end, line = before.rpartition("\n")
    body = {"input_prefix": above + line_end, "prompt": line, "input_suffix": after}
    return "/infill", body | {"n_predict": 4}


def llama_vim(before: str, after: str) -> tuple[str, Json]:
    return infill(*by_lines(before, after))


def minuet(before: str, after: str) -> tuple[str, Json]:
    heading = "# language: python\n# indentation: use 4 spaces for a tab\n"
    body = {"prompt": heading + before[-12_000:], "suffix": after[:4000], "max_tokens": 4}
    return COMPLETIONS, body


def copilot(before: str, after: str) -> tuple[str, Json]:
    before, after = by_lines(before, after)
    return ENGINE, {"prompt": f"# Path: app.py\n{before}", "suffix": after, "max_tokens": 4}


def mistral(before: str, after: str) -> tuple[str, Json]:
    return "/v1/fim/completions", {"prompt": before, "suffix": after, "max_tokens": 4}


def laid_out(before: str, after: str) -> tuple[str, Json]:
    before, after = by_lines(before, after)
    prompt = f"<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>"
    return ENGINE, {"prompt": prompt, "max_tokens": 4}


def vscode_fauxpilot(before: str, _after: str) -> tuple[str, Json]:
    lines = before.split("\n")
    return ENGINE, {"prompt": "\n".join(lines[:32] + lines[-120:]), "max_tokens": 4}


def ask(server: Server, route: str, body: Json) -> tuple[int, int]:
    """The tokens of a request's prompt, and how many of them were computed."""
    reply = call(server, route, body | {"temperature": 0}).json()
    if route == "/infill":
        return reply["tokens_evaluated"], reply["timings"]["prompt_n"]
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens"] - cached


@dataclass
class Cost:
    median_prompt: float
    # The tokens computed in all, as a multiple of the median prompt.
    prompts_worth: float
    # Four requests in five computed at most this many tokens.
    usual: int


def replay(server: Server, plugin: Plugin, cursors: Iterable[Cursor], **fields: Json) -> Cost:
    """Nothing is cached as it starts."""
    fields["cache_salt"] = uuid.uuid4().hex
    requests = (plugin(*cursor) for cursor in cursors)
    counts = [ask(server, route, body | fields) for route, body in requests]
    median = statistics.median(prompt for prompt, _ in counts)
    computed = sorted(computed for _, computed in counts)
    return Cost(median, sum(computed) / median, computed[len(computed) * 4 // 5])
