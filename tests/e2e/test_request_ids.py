"""One request can be followed through the reply, the proxy's log and Triton's trace."""

import json
import re

from servers import triton
from wire import COMPLETIONS, call, eventually


def test_an_id_is_in_the_reply_the_log_and_the_trace(tiny_flags, tmp_path):
    def send(id=None, **fields):
        body = {"prompt": "secret", "max_tokens": 3, "ignore_eos": True} | fields
        reply = call(server, COMPLETIONS, body, {"X-Request-Id": id} if id else {})
        return reply.headers["X-Request-Id"]

    settings = [f"triton,file={tmp_path}/trace.json", "rate=1", "level=TIMESTAMPS"]
    tracing = [f"--trace-config={setting}" for setting in settings]
    with triton(*tiny_flags, "--log-requests", "--", *tracing) as server:
        ids = [send("given-1"), send("given-2", stream=True), send(), send('a"b'), send("x" * 129)]
        assert ids[:2] == ["given-1", "given-2"] and len(set(ids)) == 5
        assert all(re.fullmatch("[0-9a-f]{32}", own) for own in ids[2:])
        assert send("bad-1", top_p=2) == "bad-1"
        eventually(lambda: "not 2 (request bad-1)" in server.log())
        for id in ids:
            assert re.search(
                rf"request {id} from no user to tiny-llama finished .* 3 new", server.log()
            )
        assert "secret" not in server.log()
    traces = json.loads((tmp_path / "trace.json").read_text())
    assert set(ids) <= {trace.get("request_id") for trace in traces}
