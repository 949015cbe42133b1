"""Real editing hits the cache. These tests count tokens, so a tiny random model will do."""

import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from editing import (
    ask,
    copilot,
    infill,
    laid_out,
    llama_vim,
    minuet,
    mistral,
    module,
    replay,
    type_lines,
    vscode_fauxpilot,
    writing,
)
from load import figures, sent, settled
from servers import oracle, serve, triton
from wire import COMPLETIONS, call, complete, eventually

WINDOWS = [llama_vim, minuet, infill]
CHUNKS = [
    {"filename": f"other{index}.py", "text": "".join(module(5)[64 * index :][:64])}
    for index in range(16)
]


def flags(context=2048, model=None):
    return "--model", model or oracle("tiny-editor"), "--device=cpu", "--editor-context", context


@pytest.fixture(scope="module")
def editor():
    with serve(*flags()) as server:
        yield server


@pytest.fixture(scope="module")
def editor_with_room():
    with serve(*flags(8192)) as server:
        yield server


def assert_cheap(cost, prompts_worth=7):
    assert cost.prompts_worth <= prompts_worth, cost
    assert cost.usual <= 32, cost
    assert cost.median_prompt >= 1200, cost


@pytest.mark.parametrize(
    ("start", "context", "prompts_worth"), [(serve, 8192, 9), (triton, 2048, 7)]
)
def test_writing_in_each_window(start, context, prompts_worth):
    with start(*flags(context)) as server:
        for plugin, variant in itertools.product(WINDOWS, range(2)):
            assert_cheap(replay(server, plugin, writing(variant)), prompts_worth)


@pytest.mark.parametrize("size", [5000, 7777, 11_111])
def test_writing_in_a_window_of_any_size_that_fits(editor_with_room, size):
    def plugin(before, after):
        return infill(before[-size:], after[: size // 3])

    cost = replay(editor_with_room, plugin, writing(0))
    assert cost.prompts_worth <= 12 and cost.usual <= 32, cost


def test_writing_with_recurrent_layers():
    # This is as many states as Qwen3.5-0.8B has by default.
    with serve(*flags(model=oracle("tiny-hybrid")), "--kv-cache-size=12MiB") as server:
        for plugin, variant in itertools.product(WINDOWS, range(4)):
            assert_cheap(replay(server, plugin, writing(variant)))


@pytest.mark.parametrize("plugin", [copilot, mistral, laid_out])
def test_writing_by_the_other_routes(editor, plugin):
    assert_cheap(replay(editor, plugin, writing(4)))


def test_writing_with_vscode_fauxpilot_which_sends_little(editor):
    _, body = vscode_fauxpilot(*next(writing(4)))
    tokens_sent, _ = ask(editor, COMPLETIONS, body)
    cost = replay(editor, vscode_fauxpilot, writing(4))
    assert cost.prompts_worth <= 7 and cost.usual <= 32, cost
    assert cost.median_prompt >= 0.6 * tokens_sent, cost


def test_writing_with_a_model_that_cannot_fill_in_the_middle(tmp_path):
    model = shutil.copytree(oracle("tiny-editor"), tmp_path / "model")
    tokenizer = model / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|fim_", "<|unused_"))
    with serve(*flags(model=model)) as server:
        assert call(server, "/v1/models").json()["data"][0]["fill_in_the_middle"] is None
        for plugin in (minuet, copilot, laid_out):
            assert_cheap(replay(server, plugin, writing(1)))


@pytest.mark.parametrize("plugin", WINDOWS)
def test_backspacing(editor, plugin):
    typed = list(type_lines(module(1), range(600, 612), 12, random.Random(1)))
    assert_cheap(replay(editor, plugin, reversed(typed)), prompts_worth=4)


@pytest.mark.parametrize("plugin", WINDOWS)
def test_a_cursor_that_walks_down_computes_little_more_than_its_suffix(editor, plugin):
    # Each line that the cursor passes leaves the suffix's start, so the suffix cannot stay cached.
    lines = module(2)
    cursors = [("".join(lines[:at])[:-1], "\n" + "".join(lines[at:])) for at in range(600, 630)]
    cost = replay(editor, plugin, cursors)
    assert cost.median_prompt >= 1200 and cost.prompts_worth <= len(cursors) / 2, cost


def test_writing_with_sixteen_chunks_of_other_files(editor):
    for variant in range(3):
        assert_cheap(replay(editor, llama_vim, writing(variant), input_extra=CHUNKS))


def test_a_warm_up_leaves_what_the_next_keystroke_needs(editor):
    extra = {"input_extra": CHUNKS, "cache_salt": "warm-up"}
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0}
    warmed, _ = ask(editor, "/infill", empty | extra)
    route, body = llama_vim(*next(writing(0)))
    prompt, computed = ask(editor, route, body | extra | {"n_predict": 128})
    # The warm-up ends with the suffix's marker and the middle's, which a keystroke has later.
    assert warmed > 600 and prompt - computed == warmed - 2


def test_six_people_edit_at_once_in_a_default_cache(editor):
    with ThreadPoolExecutor(6) as pool:
        costs = pool.map(lambda who: replay(editor, WINDOWS[who % 3], writing(who)), range(6))
    for cost in costs:
        assert_cheap(cost)


def test_a_cold_prompt_that_each_keystroke_cancels_keeps_its_progress(server):
    fields = {"max_tokens": 500, "ignore_eos": True, "cache_salt": "cancelled"}
    *cancelled, last = (minuet(*cursor)[1] | fields for cursor in itertools.islice(writing(0), 3))
    for body in cancelled:
        steps = settled(server)["steps_total"]
        with sent(server, body):
            eventually(lambda steps=steps: figures(server)["steps_total"] >= steps + 2)
    settled(server)
    prompt, computed = ask(server, COMPLETIONS, last | {"max_tokens": 1})
    # No CPU has fewer than 64 rows in a step.
    assert prompt - computed >= len(cancelled) * 2 * 64


def test_the_size_of_the_cache_does_not_change_an_answer_that_fits():
    lines, answers = module(3), []
    bytes_per_token = 2 * 32 * 4
    for tokens in (1024, 4096, 65536):
        size = f"--kv-cache-size={tokens * bytes_per_token // 1024}KiB"
        with serve(*flags(), "--dtype=f32", size) as server:
            limit = call(server, "/v1/models").json()["data"][0]["max_model_len"]
            assert limit == min(tokens, 16384)
            fields = {"suffix": "".join(lines[330:340]), "logprobs": 1, "max_tokens": 16}
            replies = [complete(server, "".join(lines[at:330]), **fields) for at in (322, 290)]
            # With no limit on its output, a request fits as long as a suggestion has room.
            open_ended = {"input_prefix": "".join(lines[250:330]), "input_suffix": "\n"}
            length, _ = ask(server, "/infill", open_ended | {"stop_token_ids": list(range(16_384))})
            assert 512 < length < 768
            answers.append(json.dumps([length, *(reply["choices"] for reply in replies)]))
    assert len(set(answers)) == 1
