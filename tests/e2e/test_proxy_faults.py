"""Stopping, failing to start, and the figures that tell an operator what happened."""

import json
import signal
import subprocess

from load import figures
from servers import WINGBEAT, serve
from wire import COMPLETIONS, ENDLESS, Reply, begin, call, complete, eventually, joined, metrics


def rest_of(response):
    return Reply(response.status, response.headers, response.read())


def assert_cut_short(response, cause):
    *chunks, last = rest_of(response).events(done=False)
    assert cause in last["error"]["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_sigterm_lets_a_stream_finish_and_exits_0(tiny_flags):
    with serve(*tiny_flags) as server:
        with begin(server, COMPLETIONS, ENDLESS | {"max_tokens": 2000, "n": 2}) as response:
            server.process.terminate()
            choices = joined(rest_of(response).events())
        assert [choice["finish_reason"] for choice in choices] == ["length"] * 2
        assert server.process.wait(20) == 0


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(tiny_flags):
    with serve(*tiny_flags, "--drain-timeout", 0) as server:
        with begin(server, COMPLETIONS, ENDLESS | {"n": 64}) as response:
            server.process.send_signal(signal.SIGINT)
            assert_cut_short(response, "stopping")
        assert server.process.wait(20) == 0


def test_a_proxy_with_another_model_than_triton_says_so(through_triton, tiny_model):
    with serve("--triton", through_triton.grpc, "--model", tiny_model, ready="/") as proxy:
        for reply in (call(proxy, "/health"), call(proxy, COMPLETIONS, {"prompt": "a"})):
            assert "same --model" in reply.error(503)["message"]


def test_a_proxy_given_tritons_http_port_says_so(through_triton, tiny_model):
    with serve("--triton", through_triton.http, "--model", tiny_model, ready="/") as proxy:
        assert "gRPC port" in call(proxy, "/health").error(503)["message"]


def test_a_start_that_cannot_work_says_what_to_change(tiny, tiny_flags):
    def failure(*flags):
        command = [WINGBEAT, "serve", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode != 0
        return done.stderr

    assert "--port" in failure(*tiny_flags, "--port", tiny.url.rsplit(":", 1)[1])
    assert "--tokenizer /no/such" in (refusal := failure(*tiny_flags, "--tokenizer", "/no/such"))
    assert "loaded" not in refusal
    assert "no port" in failure("--host", "127.0.0.1:5000")
    assert "--api-key" in failure("--apikey", "k")
    assert "https://" in failure("--allow-origin", "example.com")


def test_triton_shows_the_same_engine_figures_as_the_proxy(in_process, through_triton):
    def engine_series(server):
        return {name for name in figures(server) if not name.startswith(("proxy_", "nv_"))}

    own = engine_series(in_process)
    assert engine_series(through_triton) == own | {"metrics_refreshes_total", "model_info"}
    assert own > {"requests_queued"}


def test_metrics_count_what_happened(tiny_flags):
    with serve(*tiny_flags) as server:
        body = {"prompt": "z = 3\n" * 40, "max_tokens": 50, "ignore_eos": True}
        usages = [complete(server, **body)["usage"] for _ in range(2)]
        call(server, COMPLETIONS, {"prompt": "a", "n": 0})
        series = metrics(server)
        expected = {
            "wingbeat_prompt_tokens_total": 2 * usages[0]["prompt_tokens"],
            "wingbeat_cached_prompt_tokens_total": usages[1]["prompt_tokens_details"][
                "cached_tokens"
            ],
            "wingbeat_generated_tokens_total": 100,
            "wingbeat_requests_finished_total length": 2,
            "wingbeat_requests_queued": 0,
            "wingbeat_time_to_first_token_seconds_bucket +Inf tiny-llama false": 2,
            "wingbeat_inter_token_latency_seconds_count tiny-llama false": 98,
            "wingbeat_proxy_responses_total /v1/completions 200": 2,
            "wingbeat_proxy_responses_total /v1/completions 400": 1,
            "wingbeat_proxy_choices_total length": 2,
            "wingbeat_proxy_time_to_first_token_seconds_count tiny-llama false": 2,
            "wingbeat_proxy_time_to_first_token_seconds_count tiny-llama true": 0,
            "wingbeat_proxy_request_duration_seconds_count tiny-llama false": 2,
        }
        assert {name: series[name] for name in expected} == expected
        drafted = series["wingbeat_drafted_tokens_total"]
        assert drafted >= series["wingbeat_accepted_draft_tokens_total"]

        with begin(server, COMPLETIONS, ENDLESS | {"n": 64}) as response:
            assert json.loads(response.readline().removeprefix(b"data: "))["choices"]
        eventually(lambda: metrics(server)["wingbeat_requests_finished_total cancelled"] == 64)
