"""Triton's `priority` and `timeout`, with a KV cache that fits one request at a time."""

import contextlib
import json
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from servers import ROOT
from tensors import PATIENCE, STREAMING, UNARY, bare_triton, client, inputs, metric, request
from wire import call, eventually

LEVELS = "dynamic_batching { priority_levels: 3 default_priority_level: 1 }"
POLICY = """dynamic_batching {
    priority_levels: 3 default_priority_level: 2
    priority_queue_policy { key: 3 value { default_timeout_microseconds: 1000 } }
}"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    repository = shutil.copytree(ROOT / "model_repository", tmp_path_factory.mktemp("it") / "m")
    shipped = shutil.copytree(repository / "text", repository / "shipped") / "config.pbtxt"
    shipped.write_text(shipped.read_text().replace('name: "text"', 'name: "shipped"'))
    for model, lines in [(UNARY, LEVELS), ("text", LEVELS), (STREAMING, POLICY)]:
        with open(repository / model / "config.pbtxt", "a") as config:
            config.write(lines)
    settings = {"dtype": "f32", "threads": 1, "no_speculation": True, "no_prefix_cache": True}
    with bare_triton(
        repository=repository, model=tiny_model, kv_cache_size="2MiB", **settings
    ) as it:
        assert 2400 < metric(it, "wingbeat_kv_cache_capacity_tokens") < 4200
        yield it


def long_request(model):
    """Its prompt takes more than half of the cache."""
    if model != "text":
        return request([[7] * 2100], 300, end_id=600)
    prompt = np.array([["<|im_start|>" * 2100]], object)
    lengths = dict.fromkeys(["max_tokens", "min_length"], np.int32([[300]]))
    return {"text_input": prompt} | lengths


@contextlib.contextmanager
def sender(server, model):
    """Gives a function that sends a request, and a queue of each one's name and error."""
    ended = queue.Queue()
    with contextlib.ExitStack() as stack:

        def send(name, **options):
            def arrived(result, error):
                if error or result.get_response().parameters["triton_final_response"].bool_param:
                    ended.put((name, error and str(error)))

            triton = stack.enter_context(client(server))
            triton.start_stream(arrived)
            triton.async_stream_infer(model, inputs(long_request(model)), **options)

        yield send, ended


@pytest.mark.parametrize("model", [UNARY, "text"])
def test_an_urgent_request_overtakes_and_a_late_one_is_refused(server, model):
    with sender(server, model) as (send, ended):
        for number in range(12):
            send(number, priority=3)
        send("late", priority=3, timeout=1000)
        send("urgent", priority=1, timeout=600_000_000)
        outcomes = dict(ended.get(timeout=PATIENCE) for _ in range(14))
    order = list(outcomes)
    assert "timeout expired" in outcomes.pop("late") and not any(outcomes.values())
    # In order of arrival, these two would be the last.
    assert order.index("late") < 10 and order.index("urgent") < 10, order


@pytest.mark.parametrize(
    ("usual", "urgent"),
    [
        ({"priority": 3}, {"priority": 2}),
        ({"parameters": {"priority": 2}}, {}),
        ({"sampling_parameters": json.dumps({"priority": "1"})}, {}),
        # Of a request's two priorities, the lower one applies.
        ({"priority": 2, "sampling_parameters": json.dumps({"priority": 5})}, {"priority": 3}),
    ],
)
def test_a_priority_in_the_body_needs_no_line_in_the_config(server, usual, urgent):
    http, order = replace(server, url=f"http://{server.http}"), []

    def send(name, fields):
        body = {"text_input": "<|im_start|>" * 2100, "max_tokens": 300, "min_length": 300}
        assert call(http, "/v2/models/shipped/generate", body | fields).status == 200
        order.append(name)

    with ThreadPoolExecutor(13) as pool:
        sent = [pool.submit(send, number, usual) for number in range(12)]
        eventually(lambda: order)
        send("urgent", urgent)
    for each in sent:
        each.result()
    # In order of arrival, it would be the last.
    assert order.index("urgent") < 10, order


def test_generate_and_a_configs_queue_policy_give_timeouts_too(server):
    with sender(server, STREAMING) as (send, ended):
        for number in range(8):
            send(number)
        send("late", priority=3)
        body = {"text_input": "<|im_start|>" * 2100, "priority": 9, "timeout": 1000}
        reply = call(replace(server, url=f"http://{server.http}"), "/v2/models/text/generate", body)
        outcomes = dict(ended.get(timeout=PATIENCE) for _ in range(9))
    assert reply.status != 200 and b"timeout expired" in reply.body
    assert "timeout expired" in outcomes.pop("late") and not any(outcomes.values())


def test_a_timeout_needs_no_line_in_the_config(through_triton):
    with client(through_triton) as triton, pytest.raises(Exception, match="timeout expired"):
        triton.infer(UNARY, inputs(request([[7]], 1)), timeout=1)
