"""Triton's text model, which must give the proxy's text. tests/fleet runs real clients on it."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from servers import WINGBEAT, oracle, triton
from tensors import UNARY, bare_triton, client, generate, metric, request, stream
from tritonclient.utils import InferenceServerException
from wire import begin, call, complete, eventually, text

GENERATE = "/v2/models/text/generate"
PROMPT = "def área(r):\n    ret"


@pytest.fixture(scope="module")
def server(tiny_flags):
    with triton(*tiny_flags, "--begun-lines=prefix") as running:
        yield running


def http(server):
    return replace(server, url=f"http://{server.http}")


def whole(server, path=GENERATE, **body):
    return call(http(server), path, body).json()


def streamed(server, **body):
    reply = call(http(server), GENERATE + "_stream", body | {"stream": True})
    assert reply.status == 200, reply.body
    return [json.loads(line[6:]) for line in reply.body.split(b"\n\n") if line]


def strings(*values):
    return np.array([values], object)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"suffix": "\r\n\0é", "top_k": -1},
        {"suffix": "\n\nprint(1)\n", "max_tokens": 30},
        {"temperature": 0.9, "seed": 2**63 + 5, "top_p": 0.9, "top_k": 40, "max_tokens": 50},
        {"temperature": 1, "seed": 3, "min_p": 0.05, "presence_penalty": 0.5, "ignore_eos": True},
        {"guided_regex": "[a-f]{12}", "repetition_penalty": 1.3},
    ],
)
def test_the_text_is_the_proxys_whole_and_streamed(server, fields):
    [expected] = complete(server, PROMPT, **fields)["choices"]
    body = {"text_input": PROMPT, "temperature": 0} | fields
    answer, pieces = whole(server, **body), streamed(server, **body)
    assert answer["text_output"] == "".join(it["text_output"] for it in pieces) == expected["text"]
    assert answer["finish_reason"] == pieces[-1]["finish_reason"] == expected["finish_reason"]
    assert expected["text"] and server.log().count("M parameters") == 1


def test_a_suffix_makes_it_an_editors_request(server):
    def count():
        return metric(server, "wingbeat_time_to_first_token_seconds_count", editor="true")

    refreshes = metric(server, "wingbeat_metrics_refreshes_total")
    eventually(lambda: metric(server, "wingbeat_metrics_refreshes_total") > refreshes + 1)
    before = count()
    whole(server, text_input="a = ")
    whole(server, text_input="a = ", suffix="\n")
    eventually(lambda: count() > before)
    assert count() == before + 1


def test_each_clients_way_to_give_the_settings(server):
    full = text(server, PROMPT, max_tokens=40)
    stop = next(full[at : at + 2] for at in range(8, 30) if full[at : at + 2].isascii())
    expected = text(server, PROMPT, max_tokens=40, stop=stop)
    assert expected != full
    usual = {"max_tokens": 40, "temperature": 0}
    as_strings = {"max_tokens": "40", "temperature": "0.0", "stop": [stop], "n": None}
    for body in [
        usual | {"stop_words": [stop, ""], "bad_words": ""},
        usual | {"stop_words": stop, "stop": ""},
        usual | {"stop_words": "", "stop": [stop], "logprobs": False, "return_log_probs": False},
        {"parameters": usual | {"stop": stop, "stream": False}},
        {"sampling_parameters": json.dumps(as_strings), "max_tokens": 3},
        {"max_tokens": 40, "stop": [stop], "top_k": 1, "top_p": 0, "beam_width": 1},
    ]:
        assert whole(server, text_input=PROMPT, **body)["text_output"] == expected, body
    echoed = whole(server, text_input=PROMPT, exclude_input_in_output=False, **usual)
    assert echoed["text_output"] == PROMPT + full
    sampled = whole(server, text_input=PROMPT, top_k=50, top_p=0, random_seed=7)["text_output"]
    assert sampled == text(server, PROMPT, temperature=1, top_k=50, seed=7)


@pytest.mark.parametrize("streams", [False, True])
def test_the_tensors_of_tritons_openai_frontend(server, streams):
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 3, "maxItems": 3}
    numbers = {"temperature": 0.5, "top_p": 0.75, "frequency_penalty": 0, "presence_penalty": 0}
    flags = ["exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens"]
    tensors = {
        "text_input": strings(PROMPT),
        "stream": np.bool_([[streams]]),
        "max_tokens": np.int32([[64]]),
        "seed": np.uint64([[9]]),
        "stop_words": strings("zz", "qq"),
        "guided_decoding_guide_type": strings("json_schema"),
        "guided_decoding_guide": strings(json.dumps(schema)),
        **{name: np.float32([[value]]) for name, value in numbers.items()},
        **dict.fromkeys(flags, np.bool_([[True]])),
    }
    with stream(server, tensors, "text") as responses:
        answers = list(responses)
    expected = complete(server, PROMPT, max_tokens=64, seed=9, guided_json=schema, **numbers)
    written = b"".join(each["text_output"][0] for each in answers).decode()
    assert written == expected["choices"][0]["text"] and len(json.loads(written)) == 3
    assert streams or len(answers) == 1
    usage = expected["usage"]
    assert {each["num_input_tokens"][0] for each in answers} == {usage["prompt_tokens"]}
    assert sum(each["num_output_tokens"][0] for each in answers) == usage["completion_tokens"]


def test_a_bad_request_is_refused_by_name(server):
    for cause, body in [
        ("max_tokens: must be", {"max_tokens": -2}),
        ("top_p: must be", {"top_p": 2}),
        ("beam_width: must be 1", {"beam_width": 4}),
        ("n: must be 1", {"sampling_parameters": '{"n": "2"}'}),
        ("bad_words: is not supported", {"bad_words": "x"}),
        ("return_logprobs: is not supported", {"return_logprobs": True}),
        ("num_return_sequences: must be 1", {"num_return_sequences": 2}),
        ("min_length: must be", {"min_length": -1}),
        ("stop_words: 200 strings", {"stop_words": ["a"] * 200}),
        ("guided_regex: has a regular", {"guided_regex": "("}),
        (
            "guided_decoding_guide: has a regular",
            {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("},
        ),
        ("sampling_parameters: is not JSON", {"sampling_parameters": "{"}),
        ("guided_decoding_guide_type: must be", {"guided_decoding_guide": "{}"}),
        ("text_input: the model's maximum context", {"text_input": "é1 " * 5000}),
        ("timeout: must be", {"timeout": -1}),
    ]:
        reply = call(http(server), GENERATE, {"text_input": "a"} | body)
        assert reply.status == 400 and cause in json.loads(reply.body)["error"], reply.body
    with (
        pytest.raises(InferenceServerException, match="text_input: must be UTF-8"),
        stream(server, {"text_input": strings(b"\xff")}, "text") as responses,
    ):
        list(responses)


def test_a_long_fast_stream_arrives_whole(server):
    """Triton's `/generate_stream` loses events that come in a burst."""
    fields = {"max_tokens": 3000, "temperature": 0, "ignore_eos": True}
    pieces = streamed(server, text_input="a", **fields)
    assert "".join(it["text_output"] for it in pieces) == text(server, "a", **fields)
    assert len(pieces) > 10


def test_a_client_that_leaves_generate_stream_stops_its_request(through_triton):
    def cancelled():
        return metric(through_triton, "wingbeat_requests_finished_total", reason="cancelled")

    refreshes = metric(through_triton, "wingbeat_metrics_refreshes_total")
    eventually(lambda: metric(through_triton, "wingbeat_metrics_refreshes_total") > refreshes + 1)
    before = cancelled()
    body = {"text_input": "a", "stream": True, "max_tokens": 8000, "ignore_eos": True}
    with begin(http(through_triton), GENERATE + "_stream", body) as response:
        assert response.readline().startswith(b"data: ")
    eventually(lambda: cancelled() == before + 1, 20)


def test_a_reload_fails_no_request_and_an_unload_lets_a_stream_finish(tiny_model, tmp_path):
    subprocess.run([WINGBEAT, "init", tmp_path, "--model", tiny_model, "--threads=1"], check=True)
    body = {"text_input": PROMPT, "max_tokens": 100, "temperature": 0, "ignore_eos": True}
    stop = threading.Event()

    def texts():
        found = set()
        while not stop.is_set():
            found.add("".join(it["text_output"] for it in streamed(server, **body)))
        return found

    with (
        bare_triton(
            "--model-control-mode=explicit", "--load-model=text", repository=tmp_path
        ) as server,
        client(server) as control,
        ThreadPoolExecutor(3) as pool,
    ):
        expected = whole(server, **body)["text_output"]
        clients = [pool.submit(texts) for _ in range(3)]
        try:
            for _ in range(4):
                control.load_model("text")
        finally:
            stop.set()
        assert [each.result() for each in clients] == [{expected}] * 3
        assert server.log().count("successfully loaded 'text'") == 5

        long = body | {"max_tokens": 2000, "stream": True}
        with begin(http(server), GENERATE + "_stream", long) as response:
            response.readline()
            control.unload_model("text")
            assert b'"finish_reason":"length"' in response.read()
        eventually(lambda: control.get_model_repository_index().models[2].reason == "unloaded")


def test_init_gives_each_model_a_text_model_with_its_weights_and_settings(tiny_model, tmp_path):
    (tmp_path / "w.toml").write_text(f"""
        kv-cache-size = "4MiB"
        threads = 1
        [[model]]
        name = "code"
        source = "{oracle("tiny-editor")}"
        [[model]]
        name = "chat"
        source = "{tiny_model}"
        temperature = 0
    """)
    for _ in range(2):
        command = [WINGBEAT, "init", tmp_path / "models", "--config", tmp_path / "w.toml"]
        subprocess.run(command, check=True)
    # These weights outrank the config's for all three of the first model's names.
    shutil.copytree(tiny_model, tmp_path / "models" / UNARY / "1", dirs_exist_ok=True)
    # LiteLLM's `/infer` path needs a model that neither batches nor streams.
    (tmp_path / "models/plain/1").mkdir(parents=True)
    config = (tmp_path / "models/chat_text/config.pbtxt").read_text().splitlines()
    dropped = ("name:", "max_batch_size", "model_transaction_policy")
    kept = (line for line in config if not line.startswith(dropped))
    (tmp_path / "models/plain/config.pbtxt").write_text("\n".join(kept))
    with bare_triton(repository=tmp_path / "models") as server:
        first = whole(server, text_input=PROMPT, temperature=0)["text_output"]
        second = whole(server, "/v2/models/chat_text/generate", text_input=PROMPT)["text_output"]
        tensor = {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": [PROMPT]}
        plain = whole(server, "/v2/models/plain/infer", inputs=[tensor])["outputs"][0]["data"]
        assert [first] == [second] == plain


def test_a_checkpoint_with_no_tokenizer_still_serves_token_ids(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with bare_triton(model=tmp_path / "bare") as server:
        assert generate(server, request([[5]], 1))
        reply = call(http(server), GENERATE, {"text_input": "a"})
        assert reply.status != 200 and b"cannot read its tokenizer" in reply.body
