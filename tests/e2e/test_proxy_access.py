"""The API key, cross-origin requests, and what reaches the log."""

import re
import subprocess

import pytest
from servers import WINGBEAT, serve
from wire import COMPLETIONS, call, eventually

KEY = "open/sesame+1"
BEARER = {"Authorization": f"Bearer {KEY}"}
BODY = {"prompt": "my secret code", "max_tokens": 1}
GUARDED = {
    COMPLETIONS: BODY,
    "/v1/engines/codegen/completions": BODY,
    "/v1/fim/completions": BODY,
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "secret"}], "max_tokens": 1},
    "/infill": {"input_prefix": "my secret code", "n_predict": 1},
    "/generate": {"text": "my secret code"},
    "/v1/models": None,
    "/v1/models/m": None,
    "/v1/engines/codegen/models": None,
    "/get_model_info": None,
    "/model_info": None,
    "/metrics": None,
}


@pytest.fixture(scope="module")
def keyed(tiny_flags):
    environment = {"WINGBEAT_API_KEY": KEY + "\r\n", "WINGBEAT_LOG": "trace"}
    with serve(*tiny_flags, "--allow-origin", "https://IDE.example/", env=environment) as server:
        yield server


@pytest.mark.parametrize("path", GUARDED)
def test_the_key_guards_the_model(keyed, path):
    def status(prefix="", **headers):
        return call(keyed, prefix + path, GUARDED[path], headers).status

    assert call(keyed, path, GUARDED[path]).error(401)["code"] == "invalid_api_key"
    for wrong in ("", "secret-token", KEY[:-1], KEY + "1", KEY.upper()):
        assert status(Authorization=f"Bearer {wrong}") == 401
    assert status("/key/wrong") == status("/health/..") == status("/") == 401
    assert status(**BEARER) == status(authorization=f"bearer {KEY}") == 200
    assert status(**{"X-Api-Key": KEY}) == 200
    assert status("/key/open%2Fsesame+1", Authorization="Bearer secret-token") == 200


def test_the_open_routes_say_nothing_of_the_model(keyed):
    for path in ("/", "/health", "/copilot_internal/v2/token"):
        reply = call(keyed, path)
        assert (
            reply.status == 200 and b"tiny-llama" not in reply.body and b"sesame" not in reply.body
        )


def test_no_prompt_key_or_token_is_logged_or_counted(keyed):
    for path in (COMPLETIONS, "/astray", "/secret-1", "/v1/engines/secret-1/completions?secret"):
        for body in (BODY, BODY | {"n": "secret"}, b"secret"):
            call(keyed, "/key/open%2Fsesame+1" + path, body, {"Authorization": "Bearer secret"})
    counts = call(keyed, "/metrics", None, BEARER).body.decode()
    # The log is written a little later, and in order.
    eventually(lambda: re.search(r"/metrics: 200 OK\n\Z", keyed.log()))
    for record in (keyed.log(), counts):
        assert COMPLETIONS in record and "secret" not in record and "sesame" not in record
    assert "POST /*** with 404" in keyed.log() and "astray" not in counts + keyed.log()


def test_only_the_servers_own_page_may_call_it(tiny):
    def reply(origin, **headers):
        return call(tiny, COMPLETIONS, BODY, {"Origin": origin, **headers})

    assert reply(tiny.url).status == reply("vscode-file://vscode-app").status == 200
    assert "Access-Control-Allow-Origin" not in reply(tiny.url).headers
    for refused in (reply("https://other.example"), reply("null"), reply("http://localhost:1")):
        assert "--allow-origin" in refused.error(403)["message"]
    assert reply("http://rebound.example", Host="rebound.example").status == 403


def test_an_allowed_origin_may_call_it(keyed):
    origin = {"Origin": "https://ide.example"}
    asking = origin | {"Access-Control-Request-Headers": "authorization"}
    preflight = call(keyed, COMPLETIONS, None, asking, "OPTIONS")
    assert preflight.status == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    for headers, status in [(origin | BEARER, 200), (origin, 401)]:
        reply = call(keyed, COMPLETIONS, BODY, headers)
        assert reply.status == status
        assert reply.headers["Access-Control-Allow-Origin"] == origin["Origin"]
    assert call(keyed, COMPLETIONS, BODY, BEARER | {"Origin": "https://a.example"}).status == 403


def test_neither_help_nor_an_error_shows_the_key():
    environment = {"WINGBEAT_API_KEY": "open sesame"}
    for flags in (["--help"], []):
        command = [WINGBEAT, "serve", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert "key" in done.stdout + done.stderr and "sesame" not in done.stdout + done.stderr
