"""A peer that falls silent with its sockets open: Triton, the way to it, or one of its clients."""

import json
import select
import subprocess
import sys
import time
from pathlib import Path

from load import sent
from relay import is_cancellation, relay
from servers import MODEL, WINGBEAT, frozen, serve
from tensors import bare_triton, events, metric
from wire import COMPLETIONS, ENDLESS, begin, call, eventually, text

# The proxy gives up on a call after 10 s without a sign of life.
LONGER_THAN_A_HANG = 12


def test_a_hung_triton_ends_its_requests_and_serves_again_when_it_wakes(tiny_model):
    with (
        bare_triton(model=tiny_model) as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
    ):
        usual = text(proxy, "def")
        with begin(proxy, COMPLETIONS, ENDLESS | {"n": 64}) as response, frozen(server.process):
            with sent(proxy, {"prompt": "def"}) as unstarted:
                assert "does not answer" in call(proxy, "/health").error(503)["message"]
                assert unstarted.getresponse().status == 503
            *pieces, last = events(response)
        assert "does not answer" in last["error"]["message"]
        assert not any(piece["choices"][0]["finish_reason"] for piece in pieces)

        eventually(lambda: call(proxy, "/health").status == 200)
        assert text(proxy, "def") == usual
        eventually(
            lambda: metric(server, "wingbeat_requests_finished_total", reason="cancelled") >= 64
        )
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_slow_triton_is_not_taken_for_hung_even_as_it_drains():
    """At one token a step, a prompt of thousands gives no response for a minute or more."""
    flags = {"max_batch_tokens": 1, "threads": 1, "kv_cache_size": "256MiB"}
    with (
        bare_triton(model=MODEL, **flags) as server,
        serve("--triton", server.grpc, "--model", MODEL) as proxy,
    ):
        with sent(proxy, {"prompt": [7] * 200, "max_tokens": 3, "ignore_eos": True}) as shorter:
            assert json.load(shorter.getresponse())["usage"]["completion_tokens"] == 3
        eventually(lambda: metric(server, "wingbeat_requests_finished_total") == 1)
        eventually(lambda: metric(server, "wingbeat_requests_running") == 0)
        with sent(proxy, {"prompt": [8] * 8000}) as waiting:
            eventually(lambda: metric(server, "wingbeat_requests_running") == 1)
            server.process.terminate()
            assert select.select([waiting.sock], [], [], LONGER_THAN_A_HANG) == ([], [], [])
        server.process.kill()


def test_a_call_carries_one_message_even_if_it_is_silent_and_then_cancelled():
    """Triton can abort on a second one while it drains, and can leak a call that is reset."""
    flags = {"max_batch_tokens": 1, "threads": 1, "kv_cache_size": "256MiB"}
    with (
        bare_triton(model=MODEL, **flags) as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", MODEL) as proxy,
    ):
        with sent(proxy, {"prompt": [8] * 8000}):
            time.sleep(3)
        eventually(lambda: metric(server, "wingbeat_requests_finished_total", reason="cancelled"))
        assert way.cancellations() == 1
        eventually(way.all_calls_ended_cleanly)


def test_a_probe_that_is_answered_late_is_not_reset(tiny_model):
    with (
        bare_triton(model=tiny_model) as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", tiny_model) as proxy,
    ):
        with frozen(server.process):
            assert "does not answer" in call(proxy, "/health").error(503)["message"]
        eventually(way.all_calls_ended_cleanly)


def test_a_proxy_that_stops_cancels_what_it_abandons_and_resets_no_call():
    with (
        bare_triton(model=MODEL, no_speculation=True) as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", MODEL, "--drain-timeout=0") as proxy,
        begin(proxy, COMPLETIONS, ENDLESS | {"max_tokens": 2000, "n": 8}),
    ):
        proxy.process.terminate()
        assert proxy.process.wait(60) == 0
        assert way.cancellations() == 8 and way.all_calls_ended_cleanly()
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_proxy_that_stops_cancels_for_a_client_that_does_not_read(tiny_model):
    with (
        bare_triton(model=tiny_model, kv_cache_size="256MiB") as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", tiny_model, "--drain-timeout=0") as proxy,
        begin(proxy, COMPLETIONS, ENDLESS | {"n": 64, "logprobs": 1}) as response,
    ):
        assert response.status == 200
        # At over 100 bytes a token, this is more than the sockets hold.
        eventually(lambda: metric(server, "wingbeat_generated_tokens_total") > 60_000, 120)
        proxy.process.terminate()
        assert proxy.process.wait(60) == 0
        assert way.cancellations() > 0


def test_the_complete_command_cancels_the_rest_of_its_suggestion():
    with bare_triton(model=MODEL) as server, relay(server.grpc) as way:
        command = [WINGBEAT, "complete", "--triton", way.address, "--model", MODEL, "-"]
        source = b"def square_area(side):\n    return side * side\n\n\ndef circle_area(r):"
        assert b"return" in subprocess.check_output(command, input=source, timeout=120)
        assert way.cancellations() == 1 and way.all_calls_ended_cleanly()


def test_a_connection_that_goes_dead_is_replaced(tiny_model):
    with (
        bare_triton(model=tiny_model) as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", tiny_model) as proxy,
    ):
        usual = text(proxy, "def")
        way.cut()
        assert "does not answer" in call(proxy, "/health").error(503)["message"]
        eventually(lambda: call(proxy, "/health").status == 200)
        assert text(proxy, "def") == usual


def test_a_request_on_a_dead_connection_is_cancelled_over_a_new_one():
    with (
        bare_triton(model=MODEL, no_speculation=True, kv_cache_size="1GiB") as server,
        relay(server.grpc) as way,
        serve("--triton", way.address, "--model", MODEL) as proxy,
        begin(proxy, COMPLETIONS, ENDLESS | {"max_tokens": 8000}) as response,
    ):
        way.cut()
        *_, last = events(response)
        assert "does not answer" in last["error"]["message"]
        eventually(lambda: metric(server, "wingbeat_requests_finished_total", reason="cancelled"))
        calls = (body for each in way.connections if each.works for body in each.calls().values())
        assert any(map(is_cancellation, calls))
        server.process.kill()


CLIENT = """
import sys, time, types, tensors
many = tensors.request([[7]] * 1024, 4000, end_id=600)
with tensors.stream(types.SimpleNamespace(grpc=sys.argv[1]), many):
    time.sleep(600)
"""


def test_a_tensor_client_that_freezes_is_dropped(tiny_model):
    """With the launcher's settings, but for a shorter wait."""
    options = ["--grpc-keepalive-time=500", "--grpc-keepalive-timeout=3000"]
    with bare_triton(*options, model=tiny_model) as server:
        command = [sys.executable, "-B", "-c", CLIENT, server.grpc]
        with subprocess.Popen(command, cwd=Path(__file__).parent) as client:
            try:
                eventually(lambda: metric(server, "wingbeat_requests_running") > 0)
                # More pings than gRPC would by default send with no data between them.
                time.sleep(2)
                assert metric(server, "wingbeat_requests_finished_total", reason="cancelled") == 0
                with frozen(client):
                    eventually(
                        lambda: metric(
                            server, "wingbeat_requests_finished_total", reason="cancelled"
                        )
                    )
            finally:
                client.kill()
        server.process.kill()
