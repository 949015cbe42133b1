"""A grammar's cost is bounded and falls on its own client, on a server that is capped at 1 GiB."""

import contextlib
import http.client
import json
import re
import select
import shutil
import time
from pathlib import Path

import pytest
from servers import oracle, serve, triton
from wire import COMPLETIONS, begin, call, eventually

CHAT = "/v1/chat/completions"
# The server has no users, as by default, so it tells these two apart by their addresses.
ALICE, BOB = ({"X-Forwarded-For": address} for address in ("192.0.2.1", "192.0.2.2"))
ASK = {"messages": [{"role": "user", "content": "Go on."}], "think": False, "seed": 1}
MODE = {"properties": {"mode": {"enum": ["read", "write"]}}, "required": ["mode"]}


@pytest.fixture(scope="module", params=[serve, triton])
def capped(request, tmp_path_factory):
    """Its template lists only the tools' names, so that the largest schema fits the context."""
    model = tmp_path_factory.mktemp("grammars") / "model"
    shutil.copytree(oracle("templates") / "tagged", model)
    template = model / "chat_template.jinja"
    listing = re.compile(r"{{ tool \| tojson }}|{{ key ~ .*")
    template.write_text(listing.sub("", template.read_text()))
    flags = ["--model", model, "--device=cpu", "--threads=1", "--kv-cache-size=64MiB"]
    with request.param(*flags, under=("prlimit", f"--data={1 << 30}")) as server:
        yield server


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def patterns(count):
    keys = (f"^a{index}_.*x$" for index in range(count))
    return {"type": "object", "patternProperties": {key: {} for key in keys}}


def serve_bob(server):
    """His tool is new each time, so that it must be compiled."""
    name = f"open{time.monotonic_ns()}"
    body = ASK | {"tools": [tool(name, MODE)], "tool_choice": "required"}
    [choice] = call(server, CHAT, body | {"parallel_tool_calls": False}, BOB).json()["choices"]
    [made] = choice["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"])["mode"] in ("read", "write")


@contextlib.contextmanager
def unanswered(server, path, body):
    """One of Alice's requests, on which she hangs up when the block ends."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    with contextlib.closing(connection):
        connection.request("POST", path, json.dumps(body), ALICE)
        yield connection.sock


def busy_threads(server, name):
    """How many threads of that name are computing, in the server's processes."""
    count = 0
    for stat in Path("/proc").glob("[0-9]*/task/*/stat"):
        with contextlib.suppress(OSError):
            own_name, rest = stat.read_text().split("(", 1)[1].rsplit(") ", 1)
            state, _, _, session = rest.split()[:4]
            count += (own_name, state, int(session)) == (name[:15], "R", server.process.pid)
    return count


def comes_to_rest(server, name):
    eventually(lambda: not any(busy_threads(server, name) or time.sleep(0.05) for _ in range(6)))


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "(?s:.*)[aeiou](?s:.){20}!!"}, {"grammar": "root ::= root root | [^x]"}],
)
def test_costly_masks_leave_the_server_to_others_and_stop_with_their_client(capped, constraint):
    body = {"prompt": "x", "n": 256, "max_tokens": 2000, "seed": 1, "stream": True} | constraint
    with begin(capped, COMPLETIONS, body, ALICE) as response:
        assert response.status == 200
        for _ in range(3):
            assert all(b'"error"' not in response.readline() for _ in range(1000))
            serve_bob(capped)
        eventually(lambda: busy_threads(capped, "wingbeat-masks"))
    comes_to_rest(capped, "wingbeat-masks")


@pytest.mark.parametrize(
    ("lead", "threads"), [('"x"', "wingbeat-compile"), ('/[ab]{3}/ "x"', "wingbeat-masks")]
)
def test_many_endless_requests_from_one_address_hold_up_nobody_else(capped, lead, threads):
    endless = f'start: {lead} a::0x0\na::_ : a::incr(_) "x" | "y"'
    with contextlib.ExitStack() as stack:
        # A salt of its own does not make a request another client's.
        bodies = ({"prompt": "x", "grammar": endless, "cache_salt": str(at)} for at in range(12))
        sockets = [stack.enter_context(unanswered(capped, COMPLETIONS, body)) for body in bodies]
        eventually(lambda: busy_threads(capped, threads) >= 4)
        for _ in range(3):
            serve_bob(capped)
        assert not select.select(sockets, [], [], 0)[0]
    comes_to_rest(capped, threads)


def test_a_tool_with_thousands_of_references_is_served(capped):
    properties = {f"p{at}": {"$ref": f"#/$defs/d{at % 1000}"} for at in range(2000)}
    definition = {"type": "object", "properties": {"id": {"type": "integer"}}}
    parameters = {"properties": properties, "$defs": {f"d{at}": definition for at in range(1000)}}
    for is_strict in (False, True):
        tools = [tool("wide", parameters, strict=is_strict)]
        body = ASK | {"tools": tools, "tool_choice": "required", "max_tokens": 60}
        [choice] = call(capped, CHAT, body, ALICE).json()["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["name"] == "wide"
    serve_bob(capped)


def test_a_schema_that_would_take_hours_is_refused_by_its_size(capped):
    for count in (150, 8000, 8000):
        body = {"prompt": "x", "json_schema": patterns(count)}
        assert "too complex" in call(capped, COMPLETIONS, body, ALICE).error(400)["message"]
    serve_bob(capped)


def test_a_batch_of_slow_grammars_holds_up_nobody_and_stops_with_its_client(capped):
    # Each takes half a second or more, so these would outlast the wait below.
    regexes = [{"regex": f"(?i){index}" + r"[\s\S]" * 150} for index in range(256)]
    batch = {"text": ["x"] * 256, "sampling_params": regexes}
    with unanswered(capped, "/generate", batch), unanswered(capped, "/generate", batch):
        eventually(lambda: busy_threads(capped, "wingbeat-compile"))
        serve_bob(capped)
        eventually(lambda: busy_threads(capped, "wingbeat-compile"))
    comes_to_rest(capped, "wingbeat-compile")
