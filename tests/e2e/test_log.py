"""A log that nobody reads holds up no request, and loses no line unsaid."""

import contextlib
import os
import re
import subprocess
import time

import pytest
from servers import WINGBEAT, serve
from tensors import bare_triton, generate, request
from wire import call, complete, eventually

# A busy engine logs its load this often.
LOG_SECONDS = 5


class Pipe:
    """A server's standard output and error, when it runs `under` this."""

    def __init__(self, path):
        os.mkfifo(path)
        self.end, self.text = os.open(path, os.O_RDWR | os.O_NONBLOCK), ""
        self.under = ["sh", "-c", 'exec "$@" >"$0" 2>&1', path]

    def fill(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(self.end, b"\0")

    def read(self):
        """Gives all that the server has written so far."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self.text += os.read(self.end, 1 << 16).replace(b"\0", b"").decode(errors="replace")
        return self.text


@pytest.fixture
def pipe(tmp_path):
    pipe = Pipe(tmp_path / "log")
    yield pipe
    os.close(pipe.end)


def check_the_engine_goes_on(pipe, ask):
    """Keeps the engine busy until it has had a line to write."""
    pipe.read()
    pipe.fill()
    usual, due = ask(), time.monotonic() + LOG_SECONDS
    while time.monotonic() < due:
        assert ask() == usual
    assert [ask(), ask()] == [usual] * 2
    pipe.text = ""
    eventually(lambda: "tokens/s computed" in pipe.read())


def test_the_engine_goes_on_in_process(pipe, tiny_flags):
    with serve(*tiny_flags, under=pipe.under) as server:
        check_the_engine_goes_on(pipe, lambda: complete(server, "def", max_tokens=50)["choices"])


def test_the_engine_goes_on_inside_triton(pipe, tiny_model):
    with bare_triton(model=tiny_model, threads=1, under=pipe.under) as server:
        check_the_engine_goes_on(pipe, lambda: generate(server, request([[11, 12]], 50)))
        server.process.terminate()
        eventually(lambda: pipe.read() and server.process.poll() is not None)
        assert server.process.returncode == 0


def test_dropped_lines_are_counted_and_the_newest_are_kept(pipe, tiny_flags):
    with serve(*tiny_flags, under=pipe.under, env={"WINGBEAT_LOG": "debug"}) as server:
        eventually(lambda: "/health: 200" in pipe.read())
        pipe.fill()
        for _ in range(1500):
            call(server, "/v1/models").json()
        call(server, "/metrics")
        eventually(lambda: "/metrics: 200" in pipe.read())
    dropped = sum(map(int, re.findall(r"dropped (\d+) lines", pipe.text)))
    assert dropped > 0 and dropped + pipe.text.count("/v1/models: 200") == 1500
    assert "stopping once the requests" in pipe.read()


def test_a_server_starts_and_stops_with_a_full_log(pipe, tiny_flags):
    pipe.fill()
    with serve(*tiny_flags, under=pipe.under) as server:
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("is_full", [False, True])
def test_a_fatal_error_ends_the_server_and_is_said_if_it_can_be(pipe, is_full):
    if is_full:
        pipe.fill()
    command = [*pipe.under, WINGBEAT, "serve", "--host=127.0.0.1:1"]
    assert subprocess.run(command, env={"WINGBEAT_LOG": "off"}, timeout=60).returncode == 1
    assert pipe.read().startswith("error: --host takes") != is_full
