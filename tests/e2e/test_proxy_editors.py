"""Suggestions at a cursor, and each editor's request replayed with what it needs back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import ROOT
from tokenizers import Tokenizer
from wire import COMPLETIONS, call, complete, eventually, joined, metrics, text

ENGINE = "/v1/engines/gpt-41-copilot/completions"
SAMPLE = ROOT / "tests/oracle/sample.txt"
FIM = "<|fim_prefix|>total = <|fim_suffix|>\nprint(total)<|fim_middle|>"
SHAPES = "import math\n\n\ndef square_area(side):\n    return side * side\n\n\n"


@pytest.fixture(scope="module")
def token(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json")).token_to_id


@pytest.mark.parametrize(
    ("before", "start"),
    [
        ("import numpy as np\nimport matplotlib.pypl", "ot as plt"),
        ("def double(x):\n    retu", "rn "),
        ("if __name__ == '__ma", "in__':"),
    ],
)
def test_a_cursor_inside_a_token_is_healed(server, before, start):
    for path, fields in [(COMPLETIONS, {"suffix": ""}), (ENGINE, {})]:
        reply = complete(server, before, path, max_tokens=6, logprobs=2, **fields)
        [choice] = reply["choices"]
        assert choice["text"].startswith(start)
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
        assert reply["usage"]["completion_tokens"] == 6
    plain = text(server, before, max_tokens=6)
    assert text(server, before, ENGINE, max_tokens=6, token_healing=False) == plain
    assert text(server, before, ENGINE, max_tokens=6, echo=True) == before + plain


def test_a_suggestion_ends_with_its_block_and_crlf_gets_the_same(server):
    before = SHAPES + "def circle_area(radius):"
    fields = {"suffix": "", "max_tokens": 400, "extra": {"trim_by_indentation": True}}
    reply = complete(server, before, ENGINE, **fields)
    [choice] = reply["choices"]
    assert choice["finish_reason"] == "stop" and reply["usage"]["completion_tokens"] < 40
    assert choice["text"].startswith("\n    return ") and choice["text"].count("\n") == 1
    crlf = text(server, "\ufeff" + before.replace("\n", "\r\n"), ENGINE, **fields)
    assert crlf == choice["text"].replace("\n", "\r\n")


def test_the_end_of_a_block_ends_the_generation(in_process):
    earlier = metrics(in_process)["wingbeat_generated_tokens_total"]
    fields = {"max_tokens": 2000, "ignore_eos": True, "extra": {"trim_by_indentation": True}}
    complete(in_process, SHAPES + "def cube_volume(side):", ENGINE, **fields)
    eventually(lambda: metrics(in_process)["wingbeat_requests_running"] == 0)
    assert metrics(in_process)["wingbeat_generated_tokens_total"] - earlier < 500


def test_the_prompt_is_in_the_models_own_format(tiny):
    laid_out = "<|fim_prefix|>a = 1\n<|fim_suffix|>\nprint(b)<|fim_middle|>b = ("
    fields = {"token_healing": False, "begun_lines": "middle", "ignore_eos": True, "logprobs": 0}
    expected = complete(tiny, laid_out, **fields)["choices"]
    assert complete(tiny, "a = 1\nb = (", suffix="\nprint(b)", **fields)["choices"] == expected
    written = "<|fim_prefix|>a = 1\nb = (<|fim_suffix|>\nprint(b)<|fim_middle|>"
    assert complete(tiny, written, ENGINE, **fields)["choices"] == expected


def test_a_clients_own_prompt_is_trimmed_around_its_cursor(tiny):
    def answer(preamble, after):
        written = f"{preamble}<|fim_prefix|>b = (<|fim_suffix|>{after}<|fim_middle|>"
        return complete(tiny, written, ENGINE, **fields)["choices"]

    fields = {"token_healing": False, "ignore_eos": True, "logprobs": 0}
    other, long = "<|im_start|>k.py\nK = 1\n", "y = 2\n" * 2000
    laid_out = f"{other}<|fim_prefix|>b = (<|fim_suffix|>c<|fim_middle|>"
    assert answer(other, ")c") == complete(tiny, laid_out, **fields)["choices"]
    trimmed = answer(other, long)
    assert trimmed == answer(other, long + "z = 3\n") != answer("", long)
    assert answer("", long) == complete(tiny, "b = (", suffix=long, **fields)["choices"]


def test_a_marker_ends_a_suggestion_unseen(tiny, token):
    marker = {"logit_bias": {token("<|fim_middle|>"): 100}, "token_healing": False}
    for prompt, fields in [("a", {"suffix": ""}), (FIM, {}), ("a", {"stop": "<|fim_middle|>"})]:
        reply = complete(tiny, prompt, **marker, **fields)
        assert [reply["choices"][0][key] for key in ("text", "finish_reason")] == ["", "stop"]
        assert reply["usage"]["completion_tokens"] == 1


def test_a_long_file_is_trimmed_and_typing_in_it_stays_cached(tiny):
    long, line = SAMPLE.read_text() * 8, "total = sum(fees)"
    error = call(tiny, COMPLETIONS, {"prompt": long}).error(400)
    assert error["param"] == "prompt" and "context length is 4096" in error["message"]
    fields = {"suffix": "\n" + long, "max_tokens": 500, "stop": list("aeiou \n")}
    usages = [complete(tiny, long + line[:end], ENGINE, **fields)["usage"] for end in range(17)]
    assert all(2000 < usage["prompt_tokens"] <= 4096 - 500 for usage in usages)
    computed = [u["prompt_tokens"] - u["prompt_tokens_details"]["cached_tokens"] for u in usages]
    assert sum(count > 40 for count in computed) <= 2, computed


def test_copilot(tiny):
    extra = {"language": "python", "next_indent": 0, "trim_by_indentation": True}
    body = {
        "prompt": "# Path: geo.py\ndef area(r):\n",
        "suffix": "print(area(2))\n",
        "extra": extra | {"force_indent": -1, "prompt_tokens": 12, "context": ["PI = 3.14"]},
        **{"max_tokens": 500, "temperature": 0.2, "top_p": 1, "n": 3, "logprobs": 2},
        **{"stop": ["\n"], "stream": True, "nwo": "acme/geo", "code_annotations": False},
    }
    reply = call(tiny, ENGINE, body)
    choices = joined(reply.events())
    assert len(choices) == 3 and all("\n" not in choice["text"] for choice in choices)
    assert {*choices[0]["logprobs"]} == {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
    assert int(reply.headers["openai-processing-ms"]) >= 0
    assert call(tiny, ENGINE, body | {"n": 0}).headers["x-github-request-id"]
    assert {*call(tiny, "/copilot_internal/v2/token").json()} == {
        "token",
        "expires_at",
        "refresh_in",
    }


def test_vscode_fauxpilot(tiny):
    body = {"model": "fastertransformer", "prompt": "def area(r):\r\n    ", "max_tokens": 200}
    for stop in (["\n"], []):
        reply = call(tiny, "/v1/engines/codegen/completions", body | {"stop": stop, "seed": 1})
        assert "\n" not in reply.json()["choices"][0]["text"].replace("\r\n", "")


def test_continue(tiny):
    stop = ["<|endoftext|>", "<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>", "<|im_end|>"]
    body = {"model": "qwen2.5-coder", "max_tokens": 128, "temperature": 0, "stop": stop}
    body |= {"stream": True}
    [choice] = joined(call(tiny, COMPLETIONS, body | {"prompt": FIM}).events())
    assert choice["text"] and "<|" not in choice["text"]
    native = body | {"prompt": "total = ", "suffix": "\nprint(total)"}
    chunks = call(tiny, "/v1/fim/completions", native).events()
    [choice] = joined(call(tiny, COMPLETIONS, native).events())
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == choice["text"]


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/engines/wingbeat/completions"])
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "total = ", "suffix": None, "max_tokens": 64, "presence_penalty": 0.0},
        {"prompt": "<PRE> total =  <SUF>\n <MID>", "max_tokens": 512},
        {"prompt": ["a b c"], "max_tokens": 128},
        {"prompt": "a b c", "best_of": 1, "max_tokens": 128, "ignore_eos": True},
    ],
    ids=["tabby", "twinny", "genai-perf and aiperf", "sglang bench_serving"],
)
def test_clients_that_need_a_choice_in_each_chunk_and_a_reason_in_the_last(tiny, path, body):
    chunks = call(tiny, path, body | {"model": "m", "temperature": 0.1, "stream": True}).events()
    assert chunks[-1]["choices"][0]["finish_reason"] and len(joined(chunks)) == 1


def test_llama_vim_and_llama_vscode(tiny):
    body = {
        **{"input_prefix": "def area(r):\n", "prompt": "    return ", "input_suffix": "\n"},
        **{"input_extra": [{"filename": "k.py", "text": "PI = 3.14\n" * 20}], "n_indent": 4},
        **{"n_predict": 128, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]},
        **{"stream": False, "cache_prompt": True, "t_max_predict_ms": 1000, "id_slot": 0},
    }
    assert call(tiny, "/infill", body | {"n_predict": 0}).json()["content"] == ""
    wanted = ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"]
    reply = call(tiny, "/infill", body | {"response_fields": wanted})
    assert b'"content":"' in reply.body and list(reply.json()) == wanted
    assert reply.json()["tokens_cached"] > 100 > reply.json()["timings/prompt_n"]
    several = call(tiny, "/infill", body | {"n_cmpl": 3}).json()
    assert [isinstance(result["content"], str) for result in several] == [True] * 3


def test_minuet(tiny):
    body = {"prompt": "total = ", "suffix": "\nprint(total)", "stream": True, "max_tokens": 56}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: call(tiny, COMPLETIONS, body), range(8))
        assert len({joined(reply.events())[0]["text"] for reply in replies}) > 1


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/engines/wingbeat/completions"])
def test_zed(tiny, path):
    stop = ["<|endoftext|>", "<|fim_pad|>", "<PRE>", "[SUFFIX]", *(f"<{n}>" for n in range(10))]
    reply = call(tiny, path, {"model": "m", "prompt": FIM, "max_tokens": 64, "stop": stop}).json()
    assert {*reply} == {
        "id",
        "object",
        "created",
        "model",
        "system_fingerprint",
        "choices",
        "usage",
    }
    assert {*reply["usage"]} >= {"prompt_tokens", "completion_tokens", "total_tokens"}


def test_lm_evaluation_harness(tiny, token):
    prompts, fields = [[11, 22, 33], [11, 44]], {"max_tokens": 1, "logprobs": 1, "echo": True}
    for bias in ({}, {token("<|endoftext|>"): 100}):
        choices = complete(tiny, prompts, seed=1234, logit_bias=bias, **fields)["choices"]
        assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [4, 3]
    scores = complete(tiny, prompts, **fields)["choices"][0]["logprobs"]
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


@pytest.mark.parametrize("continuous", [False, True], ids=["vllm bench serve", "guidellm"])
def test_benchmarks_that_read_usage(tiny, continuous):
    body = json.loads('{"prompt":"a b c","repetition_penalty":1.0,"logprobs":null,"stop":null}')
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    body |= {"max_tokens": 128, "ignore_eos": True, "stream": True, "stream_options": options}
    *chunks, last = call(tiny, COMPLETIONS, body).events()
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 128
    assert all(("usage" in chunk) == continuous for chunk in chunks)
    assert all(chunk["choices"][0]["text"] for chunk in chunks[:-1])
