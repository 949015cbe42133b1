"""`--idle-timeout` and `--exit-when-idle`."""

import re
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from load import resident_bytes
from servers import oracle, serve, triton
from wire import call, complete, eventually, metrics

MIB = 1 << 20
RELEASED = "released the KV cache"


def cached_and_answer(server, prompt):
    reply = complete(server, prompt, max_tokens=4, logprobs=1)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


@pytest.mark.parametrize("model", ["tiny-llama", "tiny-hybrid"])
def test_an_idle_cache_gives_its_memory_back_and_answers_stay_the_same(model):
    flags = ["--model", oracle(model), "--device=cpu", "--dtype=f32", "--threads=1"]
    prompts = [[first] + [7, 8, 9] * 400 for first in range(10, 74)]
    with serve(*flags, "--kv-cache-size=128MiB", "--idle-timeout=1") as server:
        before = cached_and_answer(server, prompts[0])
        empty = resident_bytes(server)
        complete(server, prompts, max_tokens=1)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 > empty + 30 * MIB
        # Asking for the metrics does not keep the cache.
        eventually(lambda: metrics(server)["wingbeat_kv_cache_reusable_tokens"] == 0)
        eventually(lambda: resident_bytes(server) < empty + 10 * MIB)
        assert cached_and_answer(server, prompts[0]) == before


def test_the_cache_is_released_inside_triton_too(tiny_flags):
    with triton(*tiny_flags, "--idle-timeout=1") as server:
        before = cached_and_answer(server, [7, 8, 9] * 100)
        eventually(lambda: RELEASED in server.log())
        assert cached_and_answer(server, [7, 8, 9] * 100) == before


def test_it_exits_only_once_no_client_has_been_connected_for_the_time(tiny_flags):
    with serve(*tiny_flags, "--exit-when-idle=2", "--idle-timeout=0") as server:
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)):
            complete(server, [7, 8, 9] * 100)
            time.sleep(2.5)
            assert cached_and_answer(server, [7, 8, 9] * 100)[0] > 0
        last = time.monotonic()
        assert call(server, "/v1/models").status == 200
        assert server.process.wait(60) == 0 and time.monotonic() - last >= 2
        assert "--exit-when-idle" in server.log()
