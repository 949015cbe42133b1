"""`wingbeat status` and `wingbeat complete --url`."""

import json
import os
import subprocess

import pytest
from lsp_client import stand_in
from servers import WINGBEAT, free_ports, serve
from wire import COMPLETIONS, ENDLESS, begin, call, eventually

SECRET = "def secret_function(secret_argument):\n    return " * 8


def run(*words, status=0, stdin=b"", **variables):
    command = [WINGBEAT, *map(str, words)]
    done = subprocess.run(
        command, env=os.environ | variables, input=stdin, capture_output=True, timeout=120
    )
    assert done.returncode == status, done.stderr
    return (done.stderr if status else done.stdout).decode()


def requests(server, headers=()):
    return call(server, "/status", None, dict(headers)).json()["requests"]


@pytest.fixture(scope="module")
def team(tiny_flags, tmp_path_factory):
    users = tmp_path_factory.mktemp("status") / "users"
    users.write_text("first key-1\nsecond key-2\n")
    with serve(*tiny_flags, "--users", users) as server:
        yield server


def test_it_shows_what_each_request_cost_and_no_code(tiny):
    body = {"prompt": SECRET, "suffix": "", "max_tokens": 3, "ignore_eos": True}
    route, agent = "/v1/engines/secret/completions", {"User-Agent": "plugin/1.2 (secret)"}
    usages = [call(tiny, route, body, agent).json()["usage"] for _ in range(2)]
    call(tiny, COMPLETIONS, body | {"top_p": 2}, {"User-Agent": "caf\x9b2J"}).error(400)
    call(tiny, COMPLETIONS, body | {"max_tokens": 0}).json()

    shown, raw = run("status", "--url", tiny.url), run("status", "--json", WINGBEAT_URL=tiny.url)
    assert "secret" not in shown + raw
    assert "tiny-llama\n  ready on " + ("Triton" if tiny.grpc else "the CPU") in shown
    assert "MiB of memory" in shown and ("tokens in use" in shown) == (not tiny.grpc)
    ahead, refused, warm, cold = json.loads(raw)["requests"][:4]
    assert (refused["client"], refused["result"]) == ("caf", "invalid_value")
    assert ahead["result"] == "precomputed"
    assert warm["computed_tokens"] < 64 < cold["computed_tokens"]
    rows = [line.split() for line in shown.partition("RESULT\n")[2].splitlines()]
    for request, row, usage in zip([cold, warm], [rows[3], rows[2]], usages, strict=True):
        prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        assert row[1:3] == ["plugin/1.2", "/v1/engines"]
        assert row[-4:] == [str(prompt), str(prompt - cached), "3", "done"]
        assert 0 < request["wait_ms"] <= request["total_ms"]


def test_a_request_is_running_and_then_cancelled(tiny):
    with begin(tiny, COMPLETIONS, ENDLESS | {"n": 64}):
        assert requests(tiny)[0]["result"] == "running"
    eventually(lambda: requests(tiny)[0]["result"] == "cancelled")
    assert requests(tiny)[0]["generated_tokens"] > 0
    assert requests(tiny, {"X-Forwarded-For": "192.0.2.1"}) == []


def test_a_user_sees_only_their_own_requests_and_no_totals(team):
    run("complete", "-", "--url", team.url, "--api-key=key-1", stdin=b"def")
    own = run("status", "--url", team.url + "/key/key-1/v1/")
    assert "wingbeat/" in own and "key-1" not in own
    other = run("status", "--url", team.url.removeprefix("http://"), WINGBEAT_API_KEY="key-2")
    assert "no requests" in other and "memory" not in other and "in use" not in other


def test_a_servers_text_cannot_control_the_terminal():
    text = "a\x1b[2J\x9b\rb"
    model, request = {"name": text, "problem": text}, {"client": text}
    with stand_in() as server:
        server.about = {"version": text, "models": [model], "requests": [request]}
        assert run("status", "--url", server.url).count("a [2J  b") == 4


def test_complete_gives_the_same_text_from_a_server_as_by_itself(tiny, tiny_flags, tmp_path):
    file = tmp_path / "a.py"
    file.write_text("def área(r):\r\n    x = 1\r\n    return x\r\n", "utf-8-sig")
    texts = []
    for words in ([file], [f"{file}:2:7", "--temperature=0.7", "--seed=5", "--max-tokens=20"]):
        texts += [run("complete", *words, "--url", tiny.url)]
        assert texts[-1] == run("complete", *words, *tiny_flags)
    assert any(texts)


@pytest.mark.parametrize("command", [["status"], ["complete", "-"]])
def test_each_failure_says_what_to_do_and_shows_no_key(team, command):
    [port] = free_ports(1)
    for url, advice in [
        (f"127.0.0.1:{port}/key/sesame", "start one with `wingbeat serve`"),
        (team.url, "set WINGBEAT_API_KEY"),
        (team.url + "/key/sesame", "missing or wrong"),
        (team.url + "/key/key-1/sesame", "check --url"),
        ("ftp://127.0.0.1/key/sesame", "such as http://"),
    ]:
        # Kubernetes sets such a variable beside a service that is named wingbeat.
        error = run(*command, "--url", url, status=1, WINGBEAT_PORT=f"tcp://127.0.0.1:{port}")
        assert advice in error and "sesame" not in error


def test_complete_refuses_a_model_flag_that_a_server_would_ignore(team):
    assert "WINGBEAT_URL" in run("complete", "-", "--model=a/b", status=1, WINGBEAT_URL=team.url)
