"""OpenAI's completions, in process and through Triton."""

import json
import random
import shutil

import pytest
from servers import serve
from tokenizers import Tokenizer
from wire import COMPLETIONS, call, complete, joined, text

PROMPT = "def add(a, b):\n"
SAMPLED = {"temperature": 1, "ignore_eos": True, "max_tokens": 24}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def texts(reply):
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(reply["choices"])))
    return [choice["text"] for choice in reply["choices"]]


def test_text_and_scores_are_those_of_transformers(tiny, tiny_model, tokenizer):
    expected = json.loads((tiny_model / "expected.json").read_text())
    for run in expected["greedy"]:
        fields = {"repetition_penalty": run["repetition_penalty"], "ignore_eos": True}
        body = {
            "prompt": run["prompt"],
            "max_tokens": 40,
            "temperature": 0,
            "logprobs": 0,
            **fields,
        }
        [choice] = joined(call(tiny, COMPLETIONS, body | {"stream": True}).events())
        assert choice["text"].rstrip("�") == tokenizer.decode(run["tokens"]).rstrip("�")
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(run["logprobs"], abs=1e-3)

    scored = expected["scored"]["long"]
    [choice] = complete(tiny, scored["tokens"], max_tokens=0, echo=True, logprobs=2)["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == tokenizer.decode(scored["tokens"]) == "".join(scores["tokens"])
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(scored["f32"], abs=1e-3)
    columns = (scores[name] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"))
    for token, score, top, offset in list(zip(*columns, strict=True))[1:]:
        assert top[token] == score and len(top) in (2, 3)
        assert choice["text"].startswith(token, offset)


def test_an_echo_before_a_suffix_has_the_offsets_of_its_own_text(tiny):
    body = {"suffix": "\nprint(a)\n", "echo": True, "logprobs": 0, "max_tokens": 0}
    prompt = PROMPT + "    return a"
    [choice] = complete(tiny, prompt, **body)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    shown = [prompt[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    suffix, middle = tokens.index("<|fim_suffix|>"), tokens.index("<|fim_middle|>")
    assert choice["text"] == prompt == "".join(shown)
    assert shown == ["", *tokens[1:suffix], *[""] * (middle + 1 - suffix), *tokens[middle + 1 :]]


def test_a_whole_reply_has_every_field(tiny, tokenizer):
    reply = complete(tiny, PROMPT, model="anything", ignore_eos=True, user=None, unknown={"a": 1})
    count = len(tokenizer.encode(PROMPT).ids)
    assert reply["id"].startswith("cmpl-") and isinstance(reply["created"], int)
    assert (reply["object"], reply["model"]) == ("text_completion", "tiny-llama")
    assert reply["choices"][0]["finish_reason"] == "length"
    assert 0 <= reply["usage"].pop("prompt_tokens_details")["cached_tokens"] < count
    assert reply["usage"] == {
        "prompt_tokens": count,
        "completion_tokens": 16,
        "total_tokens": count + 16,
    }


def test_every_form_of_prompt_gives_the_same_answer(tiny, tokenizer):
    prompts = [PROMPT, "<|fim_prefix|>x = é"]
    ids = [tokenizer.encode(prompt).ids for prompt in prompts]
    alone = [text(tiny, prompt) for prompt in prompts]
    assert texts(complete(tiny, prompts)) == texts(complete(tiny, ids)) == alone
    assert texts(complete(tiny, prompts, n=2)) == [alone[0], alone[0], alone[1], alone[1]]
    assert text(tiny, ids[0]) == alone[0]
    assert text(tiny, PROMPT, echo=True) == PROMPT + alone[0]
    assert complete(tiny, "", ignore_eos=True)["usage"]["total_tokens"] == 17


def test_samples_differ_unless_seeded(tiny):
    unseeded = [texts(complete(tiny, PROMPT, n=3, **SAMPLED)) for _ in range(2)]
    assert len({*unseeded[0], *unseeded[1]}) == 6
    seeded = texts(complete(tiny, PROMPT, n=3, seed=7, **SAMPLED))
    assert seeded == texts(complete(tiny, PROMPT, n=3, seed=7, **SAMPLED))
    assert len(set(seeded)) == 3 and text(tiny, PROMPT, seed=7, **SAMPLED) == seeded[0]


def test_best_of_keeps_the_likeliest(tiny):
    drawn = complete(tiny, PROMPT, n=5, seed=1, logprobs=0, **SAMPLED)["choices"]
    drawn.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = complete(tiny, PROMPT, n=2, best_of=5, seed=1, **SAMPLED)
    assert texts(best) == [choice["text"] for choice in drawn[:2]]
    assert best["choices"][0]["logprobs"] is None and best["usage"]["completion_tokens"] == 5 * 24


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(tiny, narrowing):
    greedy = text(tiny, PROMPT, **SAMPLED | {"temperature": 0})
    assert text(tiny, PROMPT, **SAMPLED, **narrowing) == greedy


def test_the_models_sampling_defaults_are_logged_and_used(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"temperature": 0.7, "top_k": 5, "top_p": 0.8, "repetition_penalty": 1.5}
    (model / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))
    with serve("--model", model, "--device=cpu") as server:
        assert all(f"{name} {value}" in server.log() for name, value in defaults.items())
        fields = SAMPLED | {"seed": 1, "temperature": None}
        usual = text(server, PROMPT, **fields)
        assert usual == text(server, PROMPT, **fields | defaults)
        assert usual != text(server, PROMPT, **fields, top_k=-1, top_p=1, repetition_penalty=1)


def test_bias_and_penalties_take_effect(tiny, tokenizer):
    a, b, end = (tokenizer.token_to_id(token) for token in ("a", "b", "<|endoftext|>"))
    biased = {"logit_bias": {a: 200, b: 100}, "max_tokens": 4}
    assert text(tiny, PROMPT, **biased) == "aaaa"
    assert text(tiny, PROMPT, **biased, presence_penalty=150) == "abaa"
    assert text(tiny, PROMPT, **biased, frequency_penalty=60) == "aaba"
    assert text(tiny, PROMPT, **biased, stop_token_ids=[a]) == ""
    [choice] = complete(tiny, PROMPT, logit_bias={end: 200, a: 100}, min_tokens=2)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aa", "stop")


def test_a_stream_joins_to_the_whole_reply_and_stops_on_text(tiny):
    draws = random.Random(0)
    for seed in range(25):
        body = {"prompt": PROMPT, "seed": seed, "logprobs": 1, **SAMPLED}
        full = text(tiny, **body)
        start = draws.randrange(len(full) - 1)
        stop = full[start : start + draws.randint(1, 6)]
        body |= {"stop": ["never", stop], "n": 2, "echo": seed % 2 == 0}
        whole = call(tiny, COMPLETIONS, body).json()["choices"]
        assert joined(call(tiny, COMPLETIONS, body | {"stream": True}).events()) == whole
        assert whole[0]["text"] == PROMPT * body["echo"] + full[: full.index(stop)]
        assert whole[0]["finish_reason"] == "stop"


def test_a_character_is_whole_or_dropped(tiny, tokenizer):
    first, second = tokenizer.encode("é").ids
    forced = {"logit_bias": {first: 200, second: 100}, "frequency_penalty": 150, "logprobs": 0}
    body = {"prompt": PROMPT, "temperature": 0, "stream": True, **forced}
    for count, expected in [(1, ""), (2, "é"), (3, "é")]:
        [choice] = joined(call(tiny, COMPLETIONS, body | {"max_tokens": count}).events())
        assert choice["text"] == expected and choice["logprobs"]["tokens"][0] == "bytes:\\xc3"


def test_usage_follows_a_stream_only_when_asked_for(tiny):
    body = {"prompt": "x = 1\n" * 60, "stream": True, "cache_salt": "usage", **SAMPLED}
    assert all("usage" not in chunk for chunk in call(tiny, COMPLETIONS, body).events())
    body["stream_options"] = {"include_usage": True}
    *chunks, last = call(tiny, COMPLETIONS, body).events()
    usage = last["usage"]
    assert joined(chunks) and last["choices"] == [] and usage["completion_tokens"] == 24
    assert usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] * 0.8


def test_a_salt_keeps_cached_prompts_apart(tiny):
    def cached(salt):
        usage = complete(tiny, "y = 2\n" * 60, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in ("ann", "ann", "bob", "bob")] == [False, True, False, True]


def test_models_and_health(tiny):
    [model] = call(tiny, "/v1/models").json()["data"]
    assert (model["id"], model["object"], model["max_model_len"]) == ("tiny-llama", "model", 4096)
    assert call(tiny, "/v1/models/any/name").json()["id"] == "tiny-llama"
    assert call(tiny, "/health").json() == {"status": "ok"}
