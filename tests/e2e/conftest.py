"""Servers that tests share. A test that stops a server, or needs other flags, starts its own."""

import signal

import pytest
from servers import MODEL, oracle, serve, triton

pytest.register_assert_rewrite("wire")

# Under `nohup`, the scripts that tests start could not catch this signal.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Some tests know what the model writes with its own weights. test_engine.py runs the default, int8.
FLAGS = ("--model", MODEL, "--device", "cpu", "--dtype", "bf16", "--kv-cache-size", "512MiB")


@pytest.fixture(scope="session")
def in_process():
    with serve(*FLAGS) as server:
        yield server


@pytest.fixture(scope="session")
def through_triton():
    with triton(*FLAGS) as server:
        yield server


@pytest.fixture(scope="session", params=["in_process", "through_triton"])
def server(request):
    """The proxy over the real model, once with each generator."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model():
    """A random Llama with fill-in-the-middle and chat tokens, which costs next to nothing."""
    return oracle("tiny-llama")


@pytest.fixture(scope="session")
def tiny_flags(tiny_model):
    return (
        "--model",
        tiny_model,
        "--device=cpu",
        "--dtype=f32",
        "--threads=1",
        "--kv-cache-size=64MiB",
    )


@pytest.fixture(scope="session", params=[serve, triton])
def tiny(request, tiny_flags):
    """The proxy over the tiny model, once with each generator."""
    with request.param(*tiny_flags) as server:
        yield server
