"""Runs real Triton with the backend on the GPU, and the proxy in front of it, on loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .report import KIT, WINGBEAT, Report, StageFailed
from .shapes import release_memory

LOOPBACK = "127.0.0.1"
START_SECONDS = 180
REQUEST_SECONDS = 150


class Client:
    """Keeps one connection open, as an editor does."""

    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection(LOOPBACK, port, timeout=REQUEST_SECONDS)

    def is_healthy(self) -> bool:
        try:
            self.connection.request("GET", "/health")
            return self.connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            self.connection.close()

    def post(self, route: str, body: dict[str, Any]) -> tuple[Any, float]:
        """The answer, and the seconds until all of it had arrived."""
        encoded = json.dumps(body).encode()
        started = time.perf_counter()
        self.connection.request("POST", route, encoded, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        text = response.read()
        seconds = time.perf_counter() - started
        if response.status != 200:
            raise StageFailed(f"{route} answered {response.status}: {text.decode()}")
        return json.loads(text), seconds

    def generate(
        self,
        prompts: Sequence[list[int]],
        new_tokens: Sequence[int],
        seeds: Sequence[int],
        salt: str | None = None,
        **fields: Any,
    ) -> tuple[list[Any], float]:
        """Sends sampled requests together. Without a `salt`, they get no cache hits."""
        sampling = {"temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
        body = {
            "input_ids": list(prompts),
            "sampling_params": [
                sampling | {"max_new_tokens": count, "sampling_seed": seed}
                for count, seed in zip(new_tokens, seeds, strict=True)
            ],
            "cache_salt": salt or uuid.uuid4().hex,
        }
        answers, seconds = self.post("/generate", body | fields)
        if [len(answer["output_ids"]) for answer in answers] != list(new_tokens):
            raise StageFailed("an answer does not have the number of tokens that was asked for")
        return answers, seconds


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in bound]


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def serving(report: Report, model: Path) -> Iterator[Client]:
    """Both programs log to servers.log in the report's folder."""
    # The server's cache takes the memory that is free.
    release_memory()
    grpc, triton_http, metrics, port = free_ports(4)
    triton = ["triton", "--allow-gpu-metrics=false"]
    for kind, own_port in [("grpc", grpc), ("http", triton_http), ("metrics", metrics)]:
        triton += [f"--{kind}-address={LOOPBACK}", f"--{kind}-port={own_port}"]
    proxy = ["proxy", f"--triton={LOOPBACK}:{grpc}", f"--host={LOOPBACK}", f"--port={port}"]
    path = report.folder / "servers.log"

    with ExitStack() as stack:
        log = stack.enter_context(open(path, "ab"))
        start = log.tell()
        variables = {
            "WINGBEAT_MODEL": str(model),
            "WINGBEAT_DEVICE": "cuda",
            "PATH": f"{KIT}/tritonserver/pytriton/tritonserver/bin:{os.environ['PATH']}",
            "TMPDIR": stack.enter_context(tempfile.TemporaryDirectory()),
        }
        processes = []
        for words in [triton, proxy]:
            command, environment = [WINGBEAT, "launch", *words], report.environment(variables)
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(stop, processes[-1])

        def logged() -> str:
            return path.read_bytes()[start:].decode(errors="replace")

        client, deadline = Client(port), time.monotonic() + START_SECONDS
        stack.callback(client.connection.close)
        while not client.is_healthy():
            if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
                errors = re.findall(r"(?:failed to load '.*?' version|^error:).*", logged(), re.M)
                cause = errors[0] if errors else "it was not ready in time"
                raise StageFailed(f"the server of {model.name} did not start: {cause}; see {path}")
            time.sleep(0.1)
        loaded = re.search(r'loaded .* on .*\(CUDA, [^"\n]*', logged())
        if not loaded or ("Emulated" in loaded[0]) != report.rehearsal:
            raise StageFailed(f"Triton did not load {model.name} on the GPU; see {path}")
        report.write(f"\nTriton {loaded[0]}")
        yield client
