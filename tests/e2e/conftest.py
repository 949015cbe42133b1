"""Servers that tests share. A test that stops a server, or needs other flags, starts its own."""

import pytest
from servers import MODEL, serve, triton

FLAGS = ("--model", MODEL, "--device", "cpu", "--kv-cache-size", "512MiB")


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
