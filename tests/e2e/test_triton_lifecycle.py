"""Repositories, loading and unloading, faults and shutdown, in real Triton."""

import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from servers import MODEL, WINGBEAT, free_ports, serve, triton, wait_until_ready
from tensors import (
    PATIENCE,
    STREAMING,
    UNARY,
    bare_triton,
    client,
    events,
    expected,
    generate,
    metric,
    new_tokens,
    request,
    stream,
)
from wire import COMPLETIONS, ENDLESS, begin, call, complete, eventually

PROMPT = [11, 12, 13, 14]


def init(*arguments, cwd=None):
    return subprocess.run([WINGBEAT, "init", *arguments], cwd=cwd, capture_output=True, text=True)


def check_both_models(server):
    run = expected("tiny-llama")["greedy"][0]
    tensors = request([run["prompt"]], 40, end_id=600)
    assert generate(server, tensors) == [run["tokens"]]
    with stream(server, tensors) as responses:
        answers = [new_tokens(tensors, answer) for answer in responses]
    assert len(answers) == 40 and answers[-1] == [run["tokens"]]


def test_init_writes_a_repository_that_triton_loads_as_it_is(tiny_model, tmp_path):
    (tmp_path / "l'été").symlink_to(tiny_model)
    flags = ["--model", "l'été", "--dtype", "f32", "--device", "cpu", "--no-speculation"]
    assert init("models", *flags, "--kv-cache-size=16MiB", cwd=tmp_path).returncode == 0
    with triton(
        "--repository", tmp_path / "models", "--", "--disable-auto-complete-config"
    ) as server:
        check_both_models(server)
        assert (
            complete(server, "x = ", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"]
            == 3
        )
        assert metric(server, "wingbeat_drafted_tokens_total") == 0


def test_init_replaces_a_config_only_when_forced_and_checks_the_model(tiny_model, tmp_path):
    assert init(tmp_path, "--model", tiny_model).returncode == 0
    assert "--force" in init(tmp_path, "--model", tiny_model, "--threads=1").stderr
    assert init(tmp_path, "--model", tiny_model, "--threads=1", "--force").returncode == 0
    assert "config.json" in init(tmp_path / "other", "--model", tmp_path / UNARY / "1").stderr
    assert not (tmp_path / "other").exists()


def short_configs(repository, model, more=""):
    for name in (UNARY, STREAMING):
        (repository / name / "1").mkdir(parents=True)
        parameter = f'parameters {{ key: "model" value {{ string_value: "{model}" }} }}'
        (repository / name / "config.pbtxt").write_text(f'backend: "wingbeat"\n{parameter}\n{more}')
    return repository


def test_a_config_with_only_the_backend_and_the_model_is_completed(tiny_model, tmp_path):
    shutil.copytree(short_configs(tmp_path, tiny_model) / STREAMING, tmp_path / "chat_stream")
    with bare_triton(repository=tmp_path, dtype="f32") as server:
        check_both_models(server)
        with stream(server, request([PROMPT], 5, end_id=600), "chat_stream") as responses:
            assert len(list(responses)) == 5


def test_comments_and_either_quote_are_read_as_triton_reads_them(tiny_model, tmp_path):
    repository = tmp_path / "models"
    (repository / UNARY / "1").mkdir(parents=True)
    (tmp_path / "no. #1").symlink_to(tiny_model)
    (repository / UNARY / "config.pbtxt").write_text(f"""backend: "wingbeat"
        parameters {{
          key: 'model'  # it's ours
          value {{ string_value: "{tmp_path}/no. #1" }}
        }}  # parameters {{ key: "model" value {{ string_value: "old/model" }} }}
        parameters: [{{ key: "dtype", value: {{ string_value: 'f32' }} }}]
    """)
    with triton("--repository", repository, "--device=cpu", "--kv-cache-size=16MiB") as server:
        check_both_models(server)
        assert complete(server, "x = ", max_tokens=1)["model"] == "no. #1"
        assert server.log().count("M parameters") == 1


def test_a_misspelt_parameter_stops_the_load_with_a_suggestion(tiny_model, tmp_path):
    short_configs(tmp_path, tiny_model, 'parameters { key: "dtyp" value { string_value: "f32" } }')
    with pytest.raises(RuntimeError, match="similar.*'dtype'"), bare_triton(repository=tmp_path):
        pass


def test_unloading_frees_the_memory_and_loading_again_works():
    def resident_mib():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10

    options = ["--model-control-mode=explicit"]
    with (
        bare_triton(*options, model=MODEL, dtype="bf16") as server,
        client(server) as triton_client,
    ):
        empty, answers = resident_mib(), []
        for _ in range(2):
            triton_client.load_model(UNARY)
            answers.append(generate(server, request([PROMPT], 4)))
            assert resident_mib() > empty + 200
            triton_client.unload_model(UNARY)
            eventually(lambda: resident_mib() < empty + 50)
        assert answers[0] == answers[1]


def test_the_proxy_reports_a_triton_that_is_down_and_recovers_by_itself(tiny_model):
    ports = free_ports(3)
    address = f"127.0.0.1:{ports[0]}"

    def check_down():
        bodies = [{"prompt": PROMPT}, {"prompt": PROMPT, "stream": True}]
        for reply in [*(call(proxy, COMPLETIONS, body) for body in bodies), call(proxy, "/health")]:
            assert f"Triton at {address} is unavailable" in reply.error(503)["message"]

    with serve("--triton", address, "--model", tiny_model, ready="/metrics") as proxy:
        texts = []
        for _ in range(2):
            check_down()
            with bare_triton(model=tiny_model, ports=ports) as server:
                wait_until_ready(proxy)
                texts.append(
                    complete(proxy, PROMPT, max_tokens=8, ignore_eos=True)["choices"][0]["text"]
                )
                server.process.kill()
        assert texts[0] == texts[1]


def long_stream(server, count):
    return begin(
        server,
        COMPLETIONS,
        {"prompt": PROMPT, "max_tokens": count, "ignore_eos": True, "stream": True},
    )


def test_a_stream_that_loses_triton_ends_with_an_error():
    with (
        bare_triton(model=MODEL) as server,
        serve("--triton", server.grpc, "--model", MODEL) as proxy,
        long_stream(proxy, 1000) as response,
    ):
        next(events(response))
        server.process.kill()
        *pieces, last = events(response)
    assert "Triton" in last["error"]["message"]
    assert not any(piece["choices"][0]["finish_reason"] for piece in pieces)


@pytest.mark.parametrize("stopped", ["the script", "Triton alone"])
def test_sigterm_drains_and_exits_0(stopped):
    def check(process, proxy):
        with long_stream(proxy, 60) as response:
            next(events(response))
            process.terminate()
            *_, last = events(response)
        assert last["choices"][0]["finish_reason"] == "length"
        assert process.wait(60) == 0

    if stopped == "the script":
        with triton("--model", MODEL, "--device", "cpu", "--kv-cache-size", "64MiB") as server:
            check(server.process, server)
    else:
        with (
            bare_triton(model=MODEL) as server,
            serve("--triton", server.grpc, "--model", MODEL) as proxy,
        ):
            check(server.process, proxy)


@pytest.mark.parametrize("seconds_of_load", [0.1, 0.15, 0.2])
def test_clients_that_hang_up_while_triton_drains_harm_no_other(tiny_model, seconds_of_load):
    def come_and_go():
        """Until Triton refuses, so that cancellations are on their way as it begins to drain."""
        status = 200
        while status == 200:
            with begin(proxy, COMPLETIONS, ENDLESS | {"max_tokens": 100, "n": 8}) as response:
                status = response.status
            under_load.set()
        return status

    under_load = threading.Event()
    with (
        bare_triton(model=tiny_model, no_speculation=True) as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
        long_stream(proxy, 3000) as kept,
    ):
        with ThreadPoolExecutor(8) as pool:
            others = [pool.submit(come_and_go) for _ in range(8)]
            under_load.wait(PATIENCE)
            time.sleep(seconds_of_load)
            server.process.terminate()
        assert {other.result() for other in others} == {503}
        *_, last = events(kept)
        assert server.process.wait(60) == 0, server.log()
        assert last["choices"][0]["finish_reason"] == "length"


def test_cancellations_that_race_completion_leave_triton_able_to_exit(tiny_model):
    def glance(count):
        with long_stream(proxy, 1 + count % 20) as response:
            next(events(response))

    with (
        bare_triton(model=tiny_model) as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
    ):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(glance, range(1500)))
        eventually(lambda: metric(server, "wingbeat_requests_finished_total") == 1500)
        server.process.terminate()
        assert server.process.wait(60) == 0
