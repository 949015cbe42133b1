"""What a hung engine and the largest requests do to a server."""

import contextlib
import ctypes
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from load import processes, sent
from servers import oracle, serve, triton
from wire import COMPLETIONS, call, complete, eventually

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000


def ptrace(request, thread):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.ptrace(request, thread, None, None) == 0, os.strerror(ctypes.get_errno())


@contextlib.contextmanager
def engine_stopped(server):
    """Stops the engine's thread, and no other."""
    threads = (thread for process in processes(server) for thread in process.glob("task/*"))
    [engine] = (int(t.name) for t in threads if (t / "comm").read_text() == "wingbeat-engine\n")
    ptrace(PTRACE_SEIZE, engine)
    ptrace(PTRACE_INTERRUPT, engine)
    os.waitpid(engine, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH, engine)


def test_health_fails_while_the_engines_thread_hangs(tiny_flags):
    with serve(*tiny_flags) as alone, triton(*tiny_flags) as behind:
        servers = (alone, behind)
        with engine_stopped(alone), engine_stopped(behind), contextlib.ExitStack() as stack:
            for server in servers:
                stack.enter_context(sent(server, {"prompt": "def"}))
                assert call(server, "/health").status == 200
            eventually(lambda: all(call(server, "/health").status == 503 for server in servers))
            for server in servers:
                assert "stopped making steps" in call(server, "/health").error(503)["message"]
        eventually(lambda: all(call(server, "/health").status == 200 for server in servers))
        assert all(complete(server, "def")["choices"] for server in servers)


def test_wide_requests_with_long_prompts_are_served_in_a_gibibyte(tmp_path):
    model = shutil.copytree(oracle("tiny-editor"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131_072}))
    body = {"prompt": list(range(40_000)) * 3, "n": 256, "max_tokens": 2}
    flags = ("--model", model, "--device=cpu", "--kv-cache-size=64MiB")
    with serve(*flags, under=("prlimit", f"--data={1 << 30}")) as server:
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda _: call(server, COMPLETIONS, body), range(8)))
        assert [len(reply.json()["choices"]) for reply in replies] == [256] * 8


def test_exactly_as_many_stop_token_ids_as_the_limit_are_taken(tiny):
    for fields in ({}, {"suffix": ""}):
        body = {"prompt": "def", "stop_token_ids": list(range(16_384))} | fields
        assert call(tiny, COMPLETIONS, body).json()["choices"][0]["finish_reason"] == "stop"
        body["stop_token_ids"].append(0)
        assert call(tiny, COMPLETIONS, body).error(400)["param"] == "stop_token_ids"
