"""What real editing costs: this repository's commits are typed, and the computed tokens counted.

The counts do not depend on the weights, so a tiny random model will do. It gets the
`--editor-context` that the default model has on a CPU.
"""

import functools
import itertools
import json
import statistics
import subprocess
import time
import uuid

import pytest
from editing import ask, infill, llama_vim, minuet, module
from load import figures, settled
from servers import ROOT, WINGBEAT, oracle, serve, triton
from wire import COMPLETIONS, call

RELEASE = "e946cbe"
SEEDS = (0, 1, 2)
# What release 0.2.0 computes for the edits of all the seeds.
RELEASED_TOKENS = {llama_vim: 264_014, minuet: 265_655, infill: 261_063}


def flags(*more):
    return "--model", oracle("tiny-editor"), "--device=cpu", "--editor-context=2048", *more


@functools.cache
def edits(seed):
    known = subprocess.run(["git", "-C", ROOT, "cat-file", "-e", f"{RELEASE}~40"], check=False)
    if known.returncode:
        pytest.skip("the commit replay needs the repository's history: run `git fetch --unshallow`")
    command = [WINGBEAT, "bench", "edits", "--repo", ROOT, "--revision", RELEASE, f"--seed={seed}"]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def await_quiet(server):
    """Waits out a pause: until the server has computed ahead all that it is going to."""
    deadline = time.monotonic() + 60
    while b"\nwingbeat_proxy_precomputing 0\n" not in call(server, "/metrics").body:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def quiet_figures(server):
    """The figures, once what earlier requests had computed ahead is counted."""
    await_quiet(server)
    return settled(server)


class Editor:
    """One user, with a cache of their own."""

    def __init__(self, server, plugin=llama_vim, pauses=False):
        self.server, self.plugin, self.pauses = server, plugin, pauses
        self.fields = {"cache_salt": uuid.uuid4().hex, "max_tokens": 1, "n_predict": 1}
        self.prompts = []

    def computed(self, before, after, **fields):
        route, body = self.plugin(before, after)
        prompt, count = ask(self.server, route, body | self.fields | fields)
        self.prompts.append(prompt)
        if self.pauses:
            await_quiet(self.server)
        return count

    def replay(self, edits):
        return [(edit["action"], self.computed(edit["before"], edit["after"])) for edit in edits]


def counts_of(costs, *actions):
    return sorted(count for action, count in costs if action in actions)


@pytest.fixture(scope="module")
def plain():
    with serve(*flags("--no-precompute")) as server:
        yield server


@pytest.fixture(scope="module", params=[serve, triton])
def precomputing(request):
    with request.param(*flags()) as server:
        yield server


@pytest.mark.parametrize("plugin", RELEASED_TOKENS)
def test_the_prompts_of_real_commits_are_cheap(plain, plugin):
    editors = {seed: Editor(plain, plugin) for seed in SEEDS}
    costs = [cost for seed, editor in editors.items() for cost in editor.replay(edits(seed))]
    # The saving must not come from a shorter prefix. With llama.vim's window, 0.2.0's prompts have
    # 1,645 tokens on average, and its suffix is about twice as long.
    assert statistics.mean(size for editor in editors.values() for size in editor.prompts) >= 1500
    assert sum(count for _, count in costs) <= 0.55 * RELEASED_TOKENS[plugin]
    typing = counts_of(costs, "type", "bracket", "backspace", "new_line")
    assert len(counts_of(costs, "bracket")) > 50 and typing[len(typing) * 95 // 100] <= 16
    assert statistics.median(counts_of(costs, "move", "delete_line", "edit_line")) <= 350
    assert figures(plain)["precomputed_tokens_total"] == 0


def test_pauses_are_used_and_add_at_most_half_to_the_tokens(plain):
    unaided = sum(count for _, count in Editor(plain).replay(edits(0)))
    with serve(*flags()) as server:
        costs = Editor(server, pauses=True).replay(edits(0))
        ahead = settled(server)["precomputed_tokens_total"]
    waited = sum(count for _, count in costs)
    assert waited < 0.9 * unaided and waited + ahead <= 1.5 * unaided
    for action in ("move", "delete_line"):
        repeated = [
            now for (was, _), (kind, now) in itertools.pairwise(costs) if was == kind == action
        ]
        assert len(repeated) >= 3 and statistics.median(repeated) <= 64, (action, repeated)


def line_ends(lines, numbers):
    return [("".join(lines[:at])[:-1], "\n" + "".join(lines[at:])) for at in numbers]


@pytest.mark.parametrize("plugin", [llama_vim, minuet])
def test_the_next_line_is_ready_while_the_user_goes_down(precomputing, plugin):
    lines = [f"    total_{number} = add(total, {number}, 'é')\r\n" for number in range(900)]
    text = "".join(lines)
    starts = [text.index(f"    total_{number} ") for number in range(600, 606)]
    at_ends = [(text[: start - 2], text[start - 2 :]) for start in starts]
    in_a_column = [(text[: start + 17], text[start + 17 :]) for start in starts]
    deleting = [(text[: starts[0] + 4], text[start + 4 :]) for start in starts]
    for cursors in (at_ends, in_a_column, deleting):
        editor = Editor(precomputing, plugin, pauses=True)
        _, second, *later = (editor.computed(*cursor) for cursor in cursors)
        assert second > 200 and max(later) <= 2, later


def test_llama_vims_request_for_an_accepted_suggestion_does_not_hide_a_move(precomputing):
    editor, counts = Editor(precomputing), []
    for before, after in line_ends(module(2), range(600, 606)):
        counts.append(editor.computed(before, after))
        editor.computed(f"{before} + 1\n        more()", after)
        await_quiet(precomputing)
    assert statistics.median(counts[2:]) <= 2, counts


def test_no_new_line_waits_for_the_suffix(precomputing):
    lines, editor = module(1), Editor(precomputing, infill, pauses=True)
    above, after = "".join(lines[:40]), "\n" + "".join(lines[600:])
    typed = [f"    step_{number}()\n" for number in range(28)]
    counts = [editor.computed(above + "".join(typed[:count]), after) for count in range(28)]
    assert max(counts[2:]) <= 16, counts


@pytest.mark.parametrize("layout", [{"begun_lines": "prefix"}, {"token_healing": False}])
def test_no_suffix_is_computed_behind_text_that_is_yet_to_be_typed(precomputing, layout):
    [(before, after)] = line_ends(module(1), [600])
    editor, earlier = Editor(precomputing, pauses=True), quiet_figures(precomputing)
    counts = [editor.computed(before + " + 1" * count, after, **layout) for count in range(6)]
    assert min(counts) > 200
    assert (
        quiet_figures(precomputing)["precomputed_tokens_total"]
        == earlier["precomputed_tokens_total"]
    )


def test_the_keystroke_after_a_warm_up_is_ready(precomputing):
    chunks = [{"filename": f"{at}.py", "text": "".join(module(5)[at:][:32])} for at in (0, 40, 80)]
    [(before, after)] = line_ends(module(0), [600])
    editor, stranger = (Editor(precomputing, pauses=True) for _ in range(2))
    for each in (editor, stranger):
        each.computed(before, after, input_extra=chunks[:2])
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0}
    ask(
        precomputing,
        "/infill",
        empty | {"input_extra": chunks, "cache_salt": editor.fields["cache_salt"]},
    )
    await_quiet(precomputing)
    assert editor.computed(before + " x", after, input_extra=chunks) <= 16
    assert stranger.computed(before + " x", after, input_extra=chunks) > 900

    # With nothing more asked, nothing more is computed.
    steps = quiet_figures(precomputing)["steps_total"]
    time.sleep(0.1)
    assert quiet_figures(precomputing)["steps_total"] == steps


def test_a_client_can_have_a_cursors_prompt_computed_ahead(precomputing):
    lines = module(3)
    route, body = llama_vim("".join(lines[:500]) + "    retu", "\n" + "".join(lines[500:]))
    body |= {"temperature": 0, "n_predict": 8, "min_tokens": 8}

    def text(salt, **fields):
        return call(precomputing, route, body | {"cache_salt": salt} | fields).json()["content"]

    salt, earlier = uuid.uuid4().hex, quiet_figures(precomputing)
    assert text(salt, precompute=True) == ""
    now = quiet_figures(precomputing)
    assert now["precomputed_tokens_total"] - earlier["precomputed_tokens_total"] > 1000
    for name in ("generated_tokens_total", "prompt_tokens_total"):
        assert now[name] == earlier[name]
    assert ask(precomputing, route, body | {"cache_salt": salt})[1] == 1
    assert text(salt) == text(uuid.uuid4().hex) != ""


def test_a_prompt_that_is_no_editors_is_computed_ahead_as_an_ordinary_request(precomputing):
    body = {"prompt": "".join(module(3)[:40]), "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    earlier = quiet_figures(precomputing)
    reply = call(precomputing, COMPLETIONS, body | {"precompute": True}).json()
    assert reply["choices"][0]["text"] == ""
    # Idle work, which this counts, would have been allowed to evict editors' prompts.
    assert (
        quiet_figures(precomputing)["precomputed_tokens_total"]
        == earlier["precomputed_tokens_total"]
    )
    assert ask(precomputing, COMPLETIONS, body)[1] == 1
