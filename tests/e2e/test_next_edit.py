"""Next-edit prompts, predicted outputs, and the settings that their clients rely on."""

import subprocess

import pytest
from servers import ROOT, WINGBEAT, oracle, serve, triton
from tokenizers import Tokenizer
from wire import COMPLETIONS, call, complete, joined, text

ENGINE = "/v1/engines/wingbeat/completions"
CHAT = "/v1/chat/completions"
SAMPLE = (ROOT / "tests/oracle/sample.txt").read_text()
WINDOW = "a = 1\nb = <|user_cursor|>\n"
# Each is longer than the editor context below, and has markers of the test's model.
PROMPTS = {
    "sweep": f"<|file_sep|>m.py\n{SAMPLE}<|file_sep|>original/m.py\na = 0\n"
    "<|file_sep|>current/m.py\na = 1\n<|file_sep|>updated/m.py\n",
    "zeta 2": f"<[fim-suffix]>{SAMPLE}<[fim-prefix]><filename>m.py\n"
    f"<<<<<<< CURRENT\n{WINDOW}=======\n<[fim-middle]>",
    "zeta 2 on qwen": f"<|fim_prefix|>{SAMPLE}<|fim_suffix|>z\n<|fim_middle|>"
    f"<<<<<<< CURRENT\n{WINDOW}=======\n",
    "instinct": f"<|im_start|>user\n{SAMPLE}<|editable_region_start|>\n"
    "b = <|user_cursor_is_here|>\n<|editable_region_end|><|im_end|>\n<|im_start|>assistant\n",
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(oracle("tiny-editor") / "tokenizer.json"))


@pytest.fixture(scope="module", params=[serve, triton])
def editor(request):
    flags = ["--device=cpu", "--threads=1", "--kv-cache-size=16MiB", "--editor-context=256"]
    with request.param("--model", oracle("tiny-editor"), *flags, "--temperature=1.5") as server:
        yield server


@pytest.mark.parametrize("name", PROMPTS)
def test_a_next_edit_prompt_passes_whole_and_is_greedy_on_every_address(editor, tokenizer, name):
    ids = tokenizer.encode(PROMPTS[name]).ids
    expected = text(editor, ids, max_tokens=8)
    for path in (COMPLETIONS, ENGINE, "/v1/fim/completions"):
        # This is all that Zed sends.
        body = {"model": "m", "prompt": PROMPTS[name], "max_tokens": 8, "stop": ["<|file_sep|>"]}
        reply = call(editor, path, body).json()
        [choice] = reply["choices"]
        assert choice.get("message", {}).get("content", choice.get("text")) == expected
        assert reply["usage"]["prompt_tokens"] == len(ids)
        assert sum(reply["usage"]["completion_tokens_details"].values()) > 0


def test_continues_next_edit_comes_as_a_chat(tiny):
    region = "<|editable_region_start|>\nb = <|user_cursor_is_here|>\n<|editable_region_end|>"
    body = {"messages": [{"role": "user", "content": region}], "max_tokens": 8}
    reply = call(tiny, CHAT, body).json()
    assert reply["choices"] == call(tiny, CHAT, body | {"temperature": 0}).json()["choices"]
    assert sum(reply["usage"]["completion_tokens_details"].values()) > 0


def test_a_file_that_only_mentions_the_markers_is_an_editors(editor):
    for prompt in PROMPTS.values():
        reply = complete(editor, f"PROMPT = '''{prompt}'''\n{SAMPLE}", ENGINE, max_tokens=1)
        assert reply["usage"]["prompt_tokens"] <= 256


def test_markers_are_shown_on_request_and_in_a_next_edit(editor, tokenizer):
    marker = "<|im_start|>"
    fields = {"max_tokens": 2, "logit_bias": {tokenizer.token_to_id(marker): 100}}
    for prompt, skip, expected in [
        ("a", None, ""),
        ("a", False, marker * 2),
        (PROMPTS["zeta 2"], None, marker * 2),
        (PROMPTS["zeta 2"], True, ""),
    ]:
        assert text(editor, prompt, skip_special_tokens=skip, **fields) == expected
    assert text(editor, "a", skip_special_tokens=False, stop=marker, **fields) == ""
    scores = complete(editor, "a", skip_special_tokens=False, logprobs=0, **fields)
    assert scores["choices"][0]["logprobs"]["text_offset"] == [0, len(marker)]


def test_the_temperature_flag_is_the_default(editor):
    for fields in ({}, {"suffix": ""}):

        def answer(temperature, fields=fields):
            return text(editor, "a", seed=1, temperature=temperature, **fields)

        assert answer(None) == answer(1.5) not in (answer(1), answer(0.2))
    refused = subprocess.run([WINGBEAT, "serve", "--temperature", "-1"], capture_output=True)
    assert refused.returncode == 2 and b"0 or more" in refused.stderr


def test_a_prediction_saves_steps_and_changes_nothing(editor, tokenizer):
    words = " red green blue black white north south east west left right one two three four"
    bias = dict.fromkeys(tokenizer.encode(words).ids, 100)
    body = {"prompt": "a", "max_tokens": 300, "temperature": 50, "seed": 1, "logit_bias": bias}
    body |= {"top_k": len(bias), "logprobs": 0}
    plain = call(editor, COMPLETIONS, body).json()
    assert "completion_tokens_details" not in plain["usage"]
    answer = plain["choices"][0]["text"].split(" ")
    content = " ".join([*answer[:150], "purple", "orange", *answer[153:]])
    parts = [{"type": "text", "text": part} for part in (content[:100], content[100:])]
    for salt, given in [("whole", content), ("parts", parts)]:
        body |= {"prediction": {"type": "content", "content": given}, "cache_salt": salt}
        reply = call(editor, COMPLETIONS, body).json()
        assert reply["choices"] == plain["choices"]
        counts = {"accepted_prediction_tokens": 297, "rejected_prediction_tokens": 2}
        assert reply["usage"]["completion_tokens_details"] == counts
    body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "stream"}
    *chunks, last = call(editor, COMPLETIONS, body).events()
    assert joined(chunks) == plain["choices"] and last["usage"] == reply["usage"]
    # Each step sends one chunk, and the first is the prompt's.
    assert len(chunks) <= 1 + 12


def test_a_real_models_rewrite_is_drafted_from_its_window(in_process):
    window = "".join(SAMPLE.splitlines(keepends=True)[:30])
    begun = window[: window.index(" who")]
    block = "<|file_sep|>{}/m.py\n"
    prompt = window.join(block.format(name) for name in ("original", "current", "updated"))
    body = {"prompt": prompt + begun, "max_tokens": 120, "stream": True}
    chunks = call(in_process, ENGINE, body).events()
    [choice] = joined(chunks)
    assert choice["finish_reason"] == "length" and len(chunks) <= 5
    assert all(line in window for line in choice["text"].split("\n"))


def test_a_prediction_at_a_healed_cursor_counts_in_full(in_process):
    before, fields = "import numpy as np\r\nimport matplotlib.pypl", {"suffix": "", "max_tokens": 6}
    suggestion = text(in_process, before, **fields)
    reply = complete(in_process, before, prediction={"content": suggestion}, **fields)
    assert reply["choices"][0]["text"] == suggestion
    counts = {"accepted_prediction_tokens": 6, "rejected_prediction_tokens": 0}
    assert reply["usage"]["completion_tokens_details"] == counts


@pytest.mark.parametrize(
    ("prediction", "field"),
    [
        ("text", "prediction"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"content": 1}, "prediction.content"),
        ({"content": [{"type": "image"}]}, "prediction.content[0].type"),
    ],
)
def test_a_bad_prediction_is_refused_by_name(tiny, prediction, field):
    body = {"prompt": "a", "prediction": prediction}
    assert call(tiny, COMPLETIONS, body).error(400)["param"] == field


def test_only_the_start_of_a_huge_prediction_is_read(tiny):
    reply = complete(tiny, "a", prediction={"content": "é🐦 " * 200_000})
    assert reply["choices"] == complete(tiny, "a")["choices"]
    assert sum(reply["usage"]["completion_tokens_details"].values()) == 16_384


def test_llama_vims_warm_up_on_the_chat_route_generates_nothing(tiny):
    body = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    assert complete(tiny, "a", n_predict=-2)["choices"] == complete(tiny, "a")["choices"]
    for asked in (0, 3):
        reply = call(tiny, CHAT, body | {"n_predict": asked}).json()
        assert reply["usage"]["completion_tokens"] == asked
