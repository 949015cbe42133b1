"""The real model in real Triton, against `transformers`."""

import queue

import numpy as np
import pytest
from servers import MODEL, triton
from tensors import (
    PATIENCE,
    UNARY,
    as_fauxpilot,
    client,
    events,
    expected,
    generate,
    infer,
    inputs,
    metric,
    request,
    stream,
    word_list,
)
from wire import COMPLETIONS, begin, eventually

END = 2
SHORT, SHORT_PENALISED, LONG, LONG_PENALISED = range(4)


@pytest.fixture(scope="module")
def server():
    flags = ["--model", MODEL, "--device=cpu", "--dtype", "f32", "--kv-cache-size", "512MiB"]
    with triton(*flags) as server:
        yield server


@pytest.fixture(scope="module")
def runs():
    return expected("real", "smollm2.json")["greedy"]


def endless(runs):
    """Thousands of tokens, so that it is still running whenever a test looks."""
    return request([runs[SHORT]["prompt"]], 4000, min_length=4000, runtime_top_p=1.0)


@pytest.mark.parametrize("case", [SHORT, SHORT_PENALISED, LONG, LONG_PENALISED])
def test_fauxpilots_tensors_give_the_greedy_tokens_of_transformers(server, runs, case):
    run = runs[case]
    prompt, settings = run["prompt"], {"repetition_penalty": run["repetition_penalty"]}
    answer = infer(server, as_fauxpilot([prompt], 40, END, **settings))
    assert answer.keys() == {"output_ids", "sequence_length", "response_input_lengths"}
    assert (answer["output_ids"].dtype, answer["sequence_length"].dtype) == (np.uint32, np.int32)
    assert answer["output_ids"].tolist() == [[prompt + run["tokens"]]]
    assert answer["sequence_length"].tolist() == [[len(prompt) + 40]]


@pytest.mark.parametrize("case", [SHORT, LONG])
def test_the_proxy_streams_those_tokens_decoded(server, runs, case):
    body = {"prompt": runs[case]["prompt"], "max_tokens": 40, "temperature": 0, "stream": True}
    with begin(server, COMPLETIONS, body) as response:
        pieces = [event["choices"][0]["text"] for event in events(response)]
    assert "".join(pieces) == runs[case]["text"]
    assert len(pieces) > 2


def test_stop_words_end_the_output_where_fastertransformer_would(server, runs):
    prompt, tokens = runs[SHORT]["prompt"], runs[SHORT]["tokens"]
    whole = prompt + tokens
    words = [tokens[6:8], [prompt[-1], tokens[0]], prompt[:2], [tokens[3], END]]

    def kept(word):
        ends = range(len(prompt) + 1, len(prompt) + 13)
        return next((end for end in ends if whole[end - len(word) : end] == word), ends[-1])

    stops = word_list([[word] for word in words])
    answer = infer(server, as_fauxpilot([prompt] * 4, 12, END, stop_words_list=stops))
    lengths = [kept(word) for word in words]
    assert [length - len(prompt) for length in lengths] == [8, 1, 12, 12]
    assert answer["sequence_length"][:, 0].tolist() == lengths
    for row, length in zip(answer["output_ids"][:, 0].tolist(), lengths, strict=True):
        assert row == whole[:length] + [END] * (len(prompt) + 12 - length)


def test_a_short_request_overtakes_a_long_one(server, runs):
    prompt, done = runs[SHORT]["prompt"], queue.Queue()
    eventually(lambda: metric(server, "wingbeat_requests_running") == 0)
    with client(server) as triton_client:
        long = inputs(endless(runs))
        call = triton_client.async_infer(UNARY, long, lambda result, error: done.put(result))
        eventually(lambda: metric(server, "wingbeat_requests_running") == 1)
        assert generate(server, request([prompt], 4)) == [runs[SHORT]["tokens"][:4]]
        assert done.empty()
        call.cancel()
        done.get(timeout=PATIENCE)


def cancel_unary(server, runs):
    with client(server) as triton_client:
        call = triton_client.async_infer(UNARY, inputs(endless(runs)), lambda result, error: None)
        eventually(lambda: metric(server, "wingbeat_requests_running") == 1)
        call.cancel()


def cancel_stream(server, runs):
    with stream(server, endless(runs)) as responses:
        next(responses)


def leave_the_proxy(server, runs):
    body = {"prompt": runs[SHORT]["prompt"], "max_tokens": 4000, "ignore_eos": True}
    with begin(server, COMPLETIONS, body | {"stream": True}) as response:
        next(events(response))


@pytest.mark.parametrize("cancel", [cancel_unary, cancel_stream, leave_the_proxy])
def test_a_cancelled_request_stops_and_gives_back_its_pages(server, runs, cancel):
    def cancelled():
        return metric(server, "wingbeat_requests_finished_total", reason="cancelled")

    eventually(lambda: metric(server, "wingbeat_requests_running") == 0)
    before = cancelled()
    cancel(server, runs)
    eventually(lambda: cancelled() == before + 1)
    eventually(lambda: metric(server, "wingbeat_kv_cache_held_tokens") == 0)


def test_both_models_share_one_copy_of_the_weights(server):
    assert server.log().count("M parameters") == 1
