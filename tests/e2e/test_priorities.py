"""A keystroke goes first, in process and through Triton. Its wait is counted in steps."""

import contextlib
import random
import uuid

import pytest
from editing import ENGINE, module
from load import await_refreshes, figures, sent, settled
from servers import oracle, serve, triton
from wire import COMPLETIONS, call, complete, eventually, metrics

# The cache has 8,192 tokens. Without drafts, a request's own steps do not depend on the cache.
FLAGS = ("--device=cpu", "--dtype=f32", "--kv-cache-size=2MiB", "--no-speculation")
ENDLESS = {"ignore_eos": True, "temperature": 0}
KEYSTROKE = {"prompt": "def area(r):\n    return ", "suffix": "\n"}
NEW_FILE = {"prompt": "".join(module(0)[:230]), "suffix": "".join(module(0)[230:])}


def prompts(count, length):
    return [random.Random(seed).choices(range(100, 40_000), k=length) for seed in range(count)]


@pytest.fixture(scope="module", params=[serve, triton])
def small(request):
    flags = ("--model", oracle("tiny-editor"), "--editor-context=2600", "--max-requests=256")
    with request.param(*flags, *FLAGS) as server:
        assert figures(server)["kv_cache_capacity_tokens"] == 8192
        yield server


@contextlib.contextmanager
def loaded(server, body, sequences):
    def count():
        now = figures(server)
        return now["requests_running"] + now["requests_queued"]

    with sent(server, body | ENDLESS | {"temperature": 1}):
        eventually(lambda: count() > sequences * 0.9 and figures(server)["requests_running"])
        yield
        assert count() > sequences / 4, "the load ended too soon to be one"
    settled(server)


def suggest(server, body, **fields):
    """The steps that an editor waits for with nothing cached, and its answer."""
    await_refreshes(server, 2)
    before = figures(server)["editor_steps_total"]
    fields |= {"max_tokens": 12, "logprobs": 1, "cache_salt": uuid.uuid4().hex}
    reply = complete(server, path=ENGINE, **body, **ENDLESS, **fields)
    await_refreshes(server, 2)
    return figures(server)["editor_steps_total"] - before, reply["choices"]


@pytest.mark.parametrize("n", [128, 256])
def test_a_wide_request_costs_a_keystroke_at_most_four_steps(small, n):
    # With 256, the request also fills the queue.
    idle, answer = suggest(small, KEYSTROKE)
    with loaded(small, {"prompt": "x", "n": n, "max_tokens": 2000}, n):
        eventually(lambda: figures(small)["requests_queued"] > 0)
        busy, same = suggest(small, KEYSTROKE)
    assert 12 <= busy <= idle + 4 and same == answer


@pytest.mark.parametrize(
    ("count", "length", "max_tokens"),
    [(256, 1000, 400), (64, 6500, 1600)],
    ids=["many prompts", "long answers that hold the pages"],
)
def test_a_new_file_takes_at_most_half_as_long_again(small, count, length, max_tokens):
    idle, answer = suggest(small, NEW_FILE)
    with loaded(small, {"prompt": prompts(count, length), "max_tokens": max_tokens}, count):
        busy, same = suggest(small, NEW_FILE)
    assert 20 <= busy <= 1.5 * idle and same == answer


def test_a_wide_request_counts_as_one_client_among_its_equals(small):
    finished = settled(small)["requests_finished_total length"]
    with loaded(small, {"prompt": prompts(128, 3000), "max_tokens": 1000}, 128):
        complete(small, prompts(200, 4000)[-1], max_tokens=1)
    assert settled(small)["requests_finished_total length"] - finished < 64


def test_which_requests_rank_as_an_editors(small):
    counts = [settled(small)["editor_steps_total"]]

    def is_editors(path, body):
        # With one token, no step is left for after the reply.
        assert call(small, path, {"max_tokens": 1, "token_healing": False} | body).status == 200
        await_refreshes(small, 2)
        counts.append(figures(small)["editor_steps_total"])
        return counts[-1] > counts[-2]

    laid_out = {"prompt": "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"}
    assert is_editors(COMPLETIONS, laid_out)
    for change in ({"n": 10}, {"priority": -5}, {"priority": "high"}):
        assert is_editors(COMPLETIONS, KEYSTROKE | change), change
    for change in ({"priority": 1}, {"n": 17}, {"max_tokens": 0}, {"suffix": None}):
        assert not is_editors(COMPLETIONS, KEYSTROKE | change), change
    assert is_editors("/generate", {"text": laid_out["prompt"]})
    assert not is_editors("/generate", {"text": laid_out["prompt"], "priority": 3})


def test_a_request_is_an_editors_in_every_form_that_asks_for_a_middle():
    middle = "<|fim_prefix|>a = <|fim_suffix|>\n<|fim_middle|>"
    with serve("--model", f"m={oracle('tiny-editor')}", *FLAGS) as server:

        def is_editors(route, **body):
            name = "wingbeat_proxy_time_to_first_token_seconds_count m true"
            before = metrics(server)[name]
            body |= {"max_tokens": 2, "options": {"num_predict": 2}, "stream": False}
            assert call(server, route, body).status == 200
            return metrics(server)[name] > before

        assert is_editors(COMPLETIONS, **KEYSTROKE) and is_editors(COMPLETIONS, prompt=middle)
        assert is_editors("/api/generate", prompt=middle)
        assert not is_editors("/api/generate", prompt="a = ")
        assert not is_editors(COMPLETIONS, prompt="a = ")
        assert not is_editors(COMPLETIONS, **KEYSTROKE, n=17)
