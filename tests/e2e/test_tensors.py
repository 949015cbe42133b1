"""The tensor contract and its limits, on a tiny model in real Triton."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from load import Work
from tensors import (
    UNARY,
    as_fauxpilot,
    bare_triton,
    client,
    expected,
    generate,
    infer,
    inputs,
    metric,
    new_tokens,
    request,
    stream,
    word_list,
)
from tritonclient.utils import InferenceServerException
from wire import eventually

# An id that the model cannot produce.
NEVER = 600
PROMPT = [11, 12, 13, 14]
SAMPLED = {"runtime_top_p": 1.0, "temperature": 3.0, "random_seed": 7, "end_id": NEVER}


@pytest.fixture(scope="module")
def server(tiny_model):
    with bare_triton(model=tiny_model, dtype="f32", max_requests=1100) as server:
        yield server


@pytest.fixture(scope="module")
def run():
    return expected("tiny-llama")["greedy"][0]


def one(server, count=24, prompt=PROMPT, **settings):
    return generate(server, request([prompt], count, **{"end_id": NEVER} | settings))[0]


def test_log_probs_are_the_models_own(server, run):
    tensors = as_fauxpilot([run["prompt"]] * 2, 40, NEVER, is_return_log_probs=True)
    answer = infer(server, tensors)
    assert new_tokens(tensors, answer) == [run["tokens"]] * 2
    assert answer["output_log_probs"].shape == (2, 1, 40)
    np.testing.assert_allclose(answer["output_log_probs"][1, 0], run["logprobs"], atol=1e-3)
    np.testing.assert_allclose(answer["cum_log_probs"], [[sum(run["logprobs"])]] * 2, atol=1e-2)


def test_a_row_gives_the_same_output_alone_and_in_a_ragged_batch(server):
    prompts = [list(range(10, 10 + length)) for length in (70, 1, 33, 5)]
    counts = [9, 30, 1, 17]
    settings = {
        "runtime_top_k": [1, 0, 5, 40],
        "runtime_top_p": [0.0, 0.9, 0.0, 0.7],
        "temperature": [1.0, 0.8, 1.5, 2.0],
        "repetition_penalty": [1.3, 1.0, 0.0, 1.1],
        "presence_penalty": [0.0, 0.5, 0.0, 0.0],
        "random_seed": [1, -2, 3, 4],
        "end_id": [NEVER, NEVER + 1, NEVER + 2, NEVER + 3],
        "is_return_log_probs": [True] * 4,
    }
    together = infer(server, request(prompts, counts, **settings))
    assert together["output_ids"].shape == (4, 1, 100)
    for row, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        own = {name: values[row] for name, values in settings.items()}
        alone, length = infer(server, request([prompt], count, **own)), len(prompt) + count
        padded = alone["output_ids"][0, 0].tolist() + [own["end_id"]] * (100 - length)
        assert together["output_ids"][row, 0].tolist() == padded
        assert together["sequence_length"][row, 0] == length
        assert (together["output_log_probs"][row, 0, :count] == alone["output_log_probs"]).all()


def test_the_end_token_is_kept_and_min_length_holds_it_back(server):
    free = one(server)
    assert one(server, end_id=free[2]) == free[: free.index(free[2]) + 1]
    held = one(server, end_id=free[2], min_length=10)
    assert len(held) > 10 and free[2] not in held[:10]


def test_bad_words_are_never_completed(server):
    free = one(server)
    assert free[0] not in one(server, bad_words_list=word_list([[free[:1]]]))
    avoided = one(server, bad_words_list=word_list([[free[:3]]]))
    assert avoided[:2] == free[:2] and avoided[2] != free[2]


def test_the_presence_penalty_counts_the_prompt(server):
    prompt = PROMPT + one(server, 60)
    assert set(one(server, 60, prompt)) & set(prompt)
    penalised = one(server, 60, prompt, presence_penalty=100.0)
    assert len(set(penalised)) == 60 and not set(penalised) & set(prompt)


def test_top_p_decays_to_greedy_and_starts_over_on_its_reset_token(server):
    decaying = SAMPLED | {"top_p_decay": 1e-6, "top_p_min": 1e-9}
    first, *rest = one(server, **decaying)
    assert rest == one(server, 23, [*PROMPT, first])
    free = one(server, **SAMPLED)
    assert free[0] == first and free[1] != rest[0]
    assert one(server, **decaying, top_p_reset_ids=first)[:2] == free[:2]


def test_the_seed_alone_decides_a_sample(server):
    settings = SAMPLED | {"random_seed": [7, 8, 7]}
    first, second, third = generate(server, request([PROMPT] * 3, 24, **settings))
    assert first == third != second


def test_an_empty_prompt_begins_from_the_start_token(server):
    assert one(server, prompt=[], start_id=9) == one(server, prompt=[9])


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0.0},
        {"stop_words_list": np.array([[[0], [0]]], np.int32)},
        {"runtime_top_k": 0, "runtime_top_p": 0.0},
        {"runtime_top_k": 2**32 - 1, "temperature": 0.0},
        {"runtime_top_k": 65, "temperature": 1e-38},
    ],
    ids=str,
)
def test_values_that_broke_fastertransformer_are_plain_greedy(server, settings):
    assert one(server, **settings) == one(server)


def test_a_stream_repeats_the_whole_output_with_one_more_token(server, run):
    tensors = as_fauxpilot([run["prompt"]], 40, NEVER)
    with stream(server, tensors) as responses:
        answers = list(responses)
    assert [new_tokens(tensors, a) for a in answers] == [
        [run["tokens"][: n + 1]] for n in range(40)
    ]
    assert {a["output_ids"].shape for a in answers} == {(1, 1, len(run["prompt"]) + 40)}


def test_only_the_outputs_asked_for_are_returned(server):
    with client(server) as triton:
        wanted = [grpc.InferRequestedOutput("sequence_length")]
        result = triton.infer(UNARY, inputs(request([PROMPT], 2)), outputs=wanted)
    assert [output.name for output in result.get_response().outputs] == ["sequence_length"]


def test_plain_json_over_http_works(server):
    body = {"input_ids": PROMPT, "input_lengths": 4, "request_output_len": 24, "end_id": NEVER}
    url = f"{server.url}/v2/models/{UNARY}/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=60) as response:
        assert json.load(response)["output_ids"] == PROMPT + one(server)


def test_statistics_count_requests_rows_and_failures(server):
    def counts():
        with client(server) as triton:
            [model] = triton.get_inference_statistics(UNARY).model_stats
        times = model.inference_stats
        executed = [model.inference_count, model.execution_count]
        return np.array([times.success.count, times.fail.count, *executed, times.compute_infer.ns])

    before = counts()
    generate(server, request([PROMPT] * 3, 4))
    with pytest.raises(InferenceServerException):
        generate(server, request([[NEVER]], 4))
    *added, nanoseconds = (counts() - before).tolist()
    assert added == [1, 1, 3, 1]
    assert 0 < nanoseconds < 120e9


def test_the_engines_figures_are_on_the_metrics_port(tiny_model):
    prompt = list(range(10, 110))
    with bare_triton(model=tiny_model) as server:
        for _ in range(2):
            one(server, 30, prompt)
        eventually(lambda: metric(server, "wingbeat_inter_token_latency_seconds_count") == 58)
        assert metric(server, "wingbeat_time_to_first_token_seconds_count") == 2
        assert metric(server, "wingbeat_time_to_first_token_seconds_sum") > 0
        assert metric(server, "wingbeat_requests_finished_total", reason="length") == 2
        assert metric(server, "wingbeat_generated_tokens_total", model="tiny-llama") == 60
        assert metric(server, "wingbeat_prompt_tokens_total") == 200
        assert 64 <= metric(server, "wingbeat_cached_prompt_tokens_total") < 100
        assert metric(server, "wingbeat_kv_cache_capacity_tokens") > 4096


def words(ids, ends):
    return np.array([[ids, ends]], np.int32)


BAD = [
    ("input_ids: token id 512 is outside", request([[1, 512]], 4)),
    (
        "input_ids: the model's maximum context length is 4096 tokens, and the prompt has 5000",
        request([[1] * 5000], 4),
    ),
    ("input_lengths: 5 exceeds", request([PROMPT], 4, input_lengths=5)),
    (
        "request_output_len: the model's maximum context length is 4096 tokens",
        request([PROMPT], 2**32 - 1),
    ),
    ("request_output_len: must have one value", request([PROMPT], np.ones((1, 2), np.uint32))),
    ("temperature: must be a finite", request([PROMPT], 4, temperature=np.nan)),
    ("temperature: must be a finite", request([PROMPT] * 2, 4, temperature=[1.0, -1.0])),
    ("runtime_top_p: must be from 0 to 1", request([PROMPT], 4, runtime_top_p=1.5)),
    ("repetition_penalty: must be", request([PROMPT], 4, repetition_penalty=np.inf)),
    ("min_length: must be from 0", request([PROMPT], 4, min_length=-1)),
    ("beam_width: must be from 1 to 64", request([PROMPT], 4, beam_width=0)),
    ("beam_width: must be from 1 to 64", request([PROMPT], 4, beam_width=65)),
    ("beam_width: must be the same", request([PROMPT] * 2, 4, beam_width=[1, 2])),
    ("output_ids: would hold", request([PROMPT] * 1024, 4000, beam_width=64)),
    ("stop_words_list: the offset 9", request([PROMPT], 4, stop_words_list=words([1], [9]))),
    ("bad_words_list: token id 600", request([PROMPT], 4, bad_words_list=words([NEVER], [1]))),
    (
        "stop_words_list: 16385 tokens exceed",
        request([PROMPT], 4, stop_words_list=word_list([[[1] * 16385]])),
    ),
    # Triton refuses these itself.
    ("batch-size must be <= 1024", request([[1]] * 1025, 1)),
    ("batch size does not match", request([PROMPT], 4, end_id=np.ones((2, 1), np.uint32))),
    ("'temperature' data-type", request([PROMPT], 4, temperature=np.ones((1, 1), np.int32))),
    ("request_prompt_type", request([PROMPT], 4, request_prompt_type=np.ones((1, 1), np.uint32))),
]


def cost_of_refusal(server, message, tensors):
    with Work(server) as work, pytest.raises(InferenceServerException, match=message) as refusal:
        infer(server, tensors)
    assert "INVALID_ARGUMENT" in refusal.value.status(), message
    return work.amount


def check_refusals(server):
    """None costs as much as 10,000 new tokens do."""
    with Work(server) as allowed:
        for _ in range(20):
            one(server, 500)
    for message, tensors in BAD:
        assert cost_of_refusal(server, message, tensors) < allowed.amount, message
    # The upload is not the backend's doing. It is measured with a request that Triton refuses.
    huge = request([[1]], 4) | {"input_ids": np.ones((1, 17 << 20), np.uint32)}
    upload = cost_of_refusal(server, "unknown", huge | {"unknown": huge["input_lengths"]})
    assert cost_of_refusal(server, "limit of 64 MiB", huge) < 2 * upload + allowed.amount


def test_bad_tensors_are_named_at_once_and_harm_no_other_request(tiny_model):
    cap = ["prlimit", f"--data={4 << 30}"]
    with bare_triton(model=tiny_model, under=cap) as server:
        usual, refusing = one(server, 500), True

        def keep_generating():
            answers = [one(server, 500)]
            while refusing:
                answers.append(one(server, 500))
            return answers

        with ThreadPoolExecutor() as pool:
            beside = pool.submit(keep_generating)
            try:
                check_refusals(server)
            finally:
                refusing = False
        assert all(answer == usual for answer in beside.result())


def test_1024_long_rows_are_queued_and_the_next_1024_refused(server):
    many = request([[row % 500] * 2000 for row in range(1024)], 2000, end_id=NEVER)
    with client(server) as triton:
        call = triton.async_infer(UNARY, inputs(many), lambda result, error: None)
        eventually(lambda: metric(server, "wingbeat_requests_queued") > 500)
        with pytest.raises(InferenceServerException, match="UNAVAILABLE.*queue is full"):
            infer(server, many)
        call.cancel()
    eventually(lambda: metric(server, "wingbeat_requests_queued") == 0)
    assert len(one(server)) == 24
