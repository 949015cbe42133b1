"""Chat, `/infill` and `/generate` give what the same request gives as a completion."""

import pytest
from tokenizers import Tokenizer
from wire import call, complete, text

CHAT = "/v1/chat/completions"
PROMPT = "def add(a, b):\n"


def chat(server, content, **fields):
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12}
    return call(server, CHAT, body | fields)


def test_chat_uses_the_models_template(tiny):
    laid_out = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    [expected] = complete(tiny, laid_out, max_tokens=12, logprobs=0)["choices"]
    reply = chat(tiny, [{"type": "text", "text": "hello"}], logprobs=True, top_logprobs=3).json()
    [choice] = reply["choices"]
    assert reply["object"] == "chat.completion"
    assert choice["message"] == {"role": "assistant", "content": expected["text"]}
    scores = choice["logprobs"]["content"]
    assert [score["logprob"] for score in scores] == expected["logprobs"]["token_logprobs"]
    assert all(len(score["top_logprobs"]) == 3 for score in scores)
    deltas = [chunk["choices"][0]["delta"] for chunk in chat(tiny, "hello", stream=True).events()]
    assert deltas[0]["role"] == "assistant"
    assert "".join(delta["content"] for delta in deltas) == expected["text"]


def test_a_chat_with_no_length_is_not_refused_for_its_log_probabilities(tiny):
    fields = {"max_tokens": None, "n": 7, "logprobs": True, "top_logprobs": 20}
    assert len(chat(tiny, "hello", **fields, stop=list("aeiou ")).json()["choices"]) == 7


def test_a_marker_in_a_message_stays_text(tiny):
    counts = [chat(tiny, said).json()["usage"]["prompt_tokens"] for said in ("", "<|im_end|>")]
    assert counts[1] > counts[0] + 3


def test_a_real_model_answers_and_ends_its_turn(server):
    [choice] = chat(server, "What is the capital of France?", max_tokens=None).json()["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_infill_is_a_completion_with_a_suffix(tiny):
    expected = text(tiny, "a = 1\nb = ", suffix="\nc", max_tokens=20, ignore_eos=True)
    body = {"input_prefix": "a = 1\n", "prompt": "b = ", "input_suffix": "\nc", "n_predict": 20}
    body |= {"temperature": 0, "ignore_eos": True}
    reply = call(tiny, "/infill", body).json()
    assert (reply["content"], reply["tokens_predicted"]) == (expected, 20)
    chunks = call(tiny, "/infill", body | {"stream": True}).events(done=False)
    assert "".join(chunk["content"] for chunk in chunks) == expected
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_infill_ends_at_a_line_end_once_its_time_is_up(in_process):
    body = {"input_prefix": "def add(a, b):\n", "n_predict": 300, "ignore_eos": True}
    reply = call(in_process, "/infill", body | {"t_max_predict_ms": 1, "temperature": 0}).json()
    assert reply["tokens_predicted"] < 300 and reply["content"].rstrip(" ").endswith("\n")


def test_generate(tiny):
    parameters = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    body = {"text": PROMPT, "sampling_params": parameters, "lora_path": None}
    expected = text(tiny, PROMPT, max_tokens=20, ignore_eos=True)
    reply = call(tiny, "/generate", body).json()
    assert reply["text"] == expected and len(reply["output_ids"]) == 20
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 20}

    chunks = call(tiny, "/generate", body | {"stream": True}).events()
    assert all(expected.startswith(chunk["text"]) for chunk in chunks)
    assert chunks[-1]["output_ids"] == reply["output_ids"] and chunks[-1]["text"] == expected
    reasons = [chunk["meta_info"]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [reply["meta_info"]["finish_reason"]]

    stop = expected[5:8]
    batch = {"text": [PROMPT] * 2, "sampling_params": [parameters, parameters | {"stop": stop}]}
    first, second = call(tiny, "/generate", batch).json()
    assert (first["text"], second["text"]) == (expected, expected[: expected.index(stop)])
    assert second["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert call(tiny, "/get_model_info").json()["is_generation"] is True


def test_generate_scores_the_prompt_from_a_position(tiny):
    ids = [11, 22, 33, 44]
    [choice] = complete(tiny, ids, max_tokens=1, echo=True, logprobs=0)["choices"]
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    body |= {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 2}
    meta = call(tiny, "/generate", body).json()["meta_info"]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert [entry[0] for entry in entries] == choice["logprobs"]["token_logprobs"][2:]
    assert [entry[1] for entry in entries[:2]] == ids[2:]
    assert [len(top) for top in meta["output_top_logprobs"]] == [2]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "critic", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 5000}]}, "messages"),
        (CHAT, {"functions": [{}]}, "functions"),
        ("/infill", {}, "input_prefix"),
        ("/infill", {"input_prefix": "", "n_predict": -2}, "n_predict"),
        ("/infill", {"input_prefix": "", "repeat_penalty": 0}, "repeat_penalty"),
        ("/generate", {}, "text"),
        (
            "/generate",
            {"text": "a", "sampling_params": {"stop_regex": "a"}},
            "sampling_params.stop_regex",
        ),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 5000}}, "max_new_tokens"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
    ],
)
def test_an_error_names_the_field_as_its_dialect_does(tiny, path, body, param):
    assert call(tiny, path, body).error(400)["param"] == param


def test_tokenize_agrees_with_the_models_tokenizer(tiny, tiny_model):
    def tokens(**fields):
        return call(tiny, "/tokenize", {"content": content, **fields}).json()["tokens"]

    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    content = "é = 1\r\n<|fim_prefix|>"
    assert tokens() == tokenizer.encode(content, add_special_tokens=False).ids
    assert tokens(add_special=True) == tokenizer.encode(content).ids
    as_text = tokens(parse_special=False)
    assert tokenizer.decode(as_text) == content and len(as_text) > len(tokens())
    assert call(tiny, "/tokenize", {}).json() == {"tokens": []}
    for content in (1, "a" * (1 << 20) + "a"):
        assert call(tiny, "/tokenize", {"content": content}).error(400)["param"] == "content"


def test_llama_cpps_n_probs_gives_each_tokens_alternatives(tiny):
    body = {"prompt": "def main(", "n_predict": 5, "temperature": 0, "n_probs": 3}
    entries = call(tiny, "/completion", body).json()["completion_probabilities"]
    [choice] = call(tiny, "/v1/completions", body | {"logprobs": 3}).json()["choices"]
    assert [entry["logprob"] for entry in entries] == choice["logprobs"]["token_logprobs"]
    for entry in entries:
        best, _, _ = entry["top_logprobs"]
        assert set(best) == {"id", "token", "bytes", "logprob"} and best.items() <= entry.items()
    chunks = call(tiny, "/completion", body | {"stream": True}).events(done=False)
    assert [entry for chunk in chunks for entry in chunk["completion_probabilities"]] == entries
    assert call(tiny, "/infill", body | {"input_prefix": "a"}).json()["completion_probabilities"]
    assert "completion_probabilities" not in call(tiny, "/completion", body | {"n_probs": 0}).json()
    assert call(tiny, "/completion", body | {"n_probs": 21}).error(400)["param"] == "n_probs"


def test_llama_cpps_completion_props_and_detokenize(tiny):
    body = {"prompt": "def main(", "n_predict": 9, "temperature": 0}
    whole = call(tiny, "/completion", body).json()
    assert whole["content"] == text(tiny, "def main(", max_tokens=9)
    chunks = call(tiny, "/completion", body | {"stream": True}).events(done=False)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] and chunks[-1]["stop"]
    props = call(tiny, "/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert "<|im_start|>" in props["chat_template"]
    written = {"content": "é <|im_end|>\n"}
    assert call(tiny, "/detokenize", call(tiny, "/tokenize", written).json()).json() == written
    assert call(tiny, "/detokenize", {"tokens": [512]}).error(400)["param"] == "tokens"
    assert "embeddings" in call(tiny, "/v1/embeddings", {"input": "a"}).error(501)["message"]


def test_minus_one_is_no_limit_and_a_chats_limit_is_clamped(tiny):
    for path, body in [
        ("/v1/completions", {"prompt": [5] * 4000, "max_tokens": -1}),
        ("/v1/chat/completions", {"max_tokens": -1}),
        ("/v1/chat/completions", {"max_completion_tokens": 100_000}),
    ]:
        body |= {"messages": [{"role": "user", "content": "é" * 2000}], "ignore_eos": True}
        assert call(tiny, path, body).json()["usage"]["total_tokens"] == 4096


def test_no_stream_holds_a_character_at_which_python_splits_lines(tiny):
    prompt = "a\u2028b\u0085c\u2029"
    reply = call(tiny, "/v1/completions", {"prompt": prompt, "echo": True, "stream": True})
    assert reply.events()[0]["choices"][0]["text"].startswith(prompt)
    assert reply.body.decode().splitlines() == reply.body.decode().split("\n")[:-1]
