"""With no flags about access, no one else's page or machine can use the server or read a prompt."""

import http.client
import json
import re
import signal
import stat
from pathlib import Path

import pytest
from servers import ROOT, serve, triton
from wire import COMPLETIONS, ENDLESS, begin, call, eventually

BODY = {"prompt": "def", "max_tokens": 1}
# Read from the source, so that a new route is tested without being listed here.
ROUTES = re.findall(r'\.route\("([^"]+)"', (ROOT / "crates/server/src/http/routes.rs").read_text())


def test_beyond_loopback_a_key_is_made_and_kept(tiny_flags, tmp_path):
    keys, env = [], {"HOME": str(tmp_path), "XDG_STATE_HOME": ""}
    for _ in range(2):
        with serve(*tiny_flags, "--host=0.0.0.0", env=env) as server:
            eventually(lambda: "serving" in server.log())
            file = Path(re.search(r"`cat (.*?)`", server.log())[1])
            keys.append(file.read_text().strip())
            assert call(server, COMPLETIONS, BODY).status == 401
            assert call(server, f"/key/{keys[0]}{COMPLETIONS}", BODY).status == 200
            assert keys[0] not in server.log()
    assert keys[0] == keys[1] and file == tmp_path / ".local/state/wingbeat/api-key"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with (
        pytest.raises(RuntimeError, match=r"cannot keep an API key.*--no-auth"),
        serve(*tiny_flags, "--host=0.0.0.0", env={"XDG_STATE_HOME": str(file)}),
    ):
        pass


def test_no_auth_makes_no_key_but_does_not_drop_one_that_is_given(tiny_flags, tmp_path):
    flags, env = (*tiny_flags, "--host=0.0.0.0", "--no-auth"), {"XDG_STATE_HOME": str(tmp_path)}
    with serve(*flags, env=env) as server:
        assert call(server, COMPLETIONS, BODY).status == 200
        assert call(server, COMPLETIONS, BODY, {"Host": "rebound.example"}).status == 403
    with serve(*flags, "--api-key=k", env=env) as server:
        assert call(server, COMPLETIONS, BODY).status == 401
        assert call(server, "/key/k" + COMPLETIONS, BODY, {"Host": "any.example"}).status == 200
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def keyless(tiny_flags):
    with serve(*tiny_flags, "--allow-host=Wingbeat.example:443", "--allow-origin=*") as server:
        yield server


def test_with_no_key_every_route_checks_the_host(keyless):
    assert len(ROUTES) > 25
    for route in [*ROUTES, "/", "/playground/main.js", "/nowhere"]:
        path = re.sub("{.*}", "a", route)
        for method, more in [("GET", {}), ("POST", {}), ("OPTIONS", {"Origin": "http://a.b"})]:
            reply = call(keyless, path, None, {"Host": "rebound.example:5000"} | more, method)
            assert reply.status == 403 and b"--allow-host" in reply.body, (method, path)
    allowed = "10.1.2.3:5000 [::1]:5000 LocalHost a.localhost gpu-box:5000 WINGBEAT.example."
    refused = "localhost.example 127.0.0.1.example a.wingbeat.example tld. a@b.example"
    for hosts, status in [(allowed, 200), (refused, 403)]:
        for host in hosts.split():
            assert call(keyless, "/v1/models", None, {"Host": host}).status == status, host


def test_the_triton_script_keeps_each_of_several_allowed_hosts(tiny_flags):
    with triton(*tiny_flags, "--allow-host", "a.example", "--allow-host=b.example") as server:
        replies = [call(server, "/v1/models", None, {"Host": f"{it}.example"}) for it in "abc"]
    assert [reply.status for reply in replies] == [200, 200, 403]


def test_clients_at_different_addresses_share_no_cache(tiny):
    def cached(source, forwarded=None):
        address = tiny.url.removeprefix("http://")
        connection = http.client.HTTPConnection(address, timeout=60, source_address=(source, 0))
        body = json.dumps({"prompt": list(range(300, 200, -1)), "max_tokens": 1})
        headers = {"X-Forwarded-For": forwarded} if forwarded else {}
        connection.request("POST", COMPLETIONS, body, headers)
        usage = json.load(connection.getresponse())["usage"]
        connection.close()
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(source) for source in ("127.0.0.1", "127.0.0.2", "127.0.0.1")] == [0, 0, 99]
    # A client may send the header too, but the front end adds the last entry.
    hops = ["10.0.0.1", "10.0.0.1, 10.0.0.2", "10.0.0.2, 10.0.0.1"]
    assert [cached("127.0.0.1", forwarded) for forwarded in hops] == [0, 0, 99]


def test_the_log_shows_only_the_segments_of_routes(tiny_flags):
    with serve(*tiny_flags, "--api-key=k", env={"WINGBEAT_LOG": "debug"}) as server:
        call(server, "/keys/correct-horse-staple/v1/completions", BODY)
        call(server, "/key/k/v1/engines/correct-horse/completions", BODY | {"top_p": 2})
        call(server, "/horse/v1/messages/count_tokens?key=horse", BODY)
        eventually(lambda: "POST /***/v1/messages/count_tokens with 401" in server.log())
        assert "POST /***/***/v1/completions with 401" in server.log()
        assert "POST /v1/engines/***/completions with 400" in server.log()
        assert "horse" not in server.log()


def test_sighup_with_no_users_is_logged_and_ends_no_request(tiny):
    with begin(tiny, COMPLETIONS, ENDLESS | {"max_tokens": 1000}) as response:
        tiny.process.send_signal(signal.SIGHUP)
        eventually(lambda: "ignoring SIGHUP" in tiny.log())
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert call(tiny, "/health").status == 200
