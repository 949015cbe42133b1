"""The second half of scripts/check-image: gets a completion from each image that it has built."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LIMIT = 150_000_000
CLONE_NEWNET = 0x40000000
# Nothing listens there, so a health check that goes through the proxy fails.
DEAD_PROXY = "http://127.0.0.1:9"


def output(*command: str, env: dict[str, str] | None = None) -> str:
    return subprocess.check_output(command, text=True, env=env).strip()


def inside(image: str, cache: Path, environment: dict[str, str | None]) -> list[str]:
    """The start of a command that runs in a new container of the image."""
    container = output("buildah", "from", "--pull-never", image)
    variables = [f"--env={name}={value}" for name, value in environment.items() if value]
    volume = f"--volume={cache}:/root/.cache/huggingface"
    return ["buildah", "run", volume, *variables, container, "--"]


@contextlib.contextmanager
def running(command: list[str], health_check: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 120
            while subprocess.run(health_check, capture_output=True).returncode:
                assert process.poll() is None and time.monotonic() < deadline, "it is not healthy"
                time.sleep(1)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def complete(prefix: str = "") -> str:
    body = json.dumps({"prompt": "def fibonacci(n):", "max_tokens": 16, "temperature": 0}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:5000{prefix}/v1/completions", body) as response:
        return str(json.load(response)["choices"][0]["text"])


def services(compose: str) -> dict[str, Any]:
    settings = {"WINGBEAT_MODEL": MODEL, "TRITON_HOST": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    settings |= {"http_proxy": DEAD_PROXY, "HTTPS_PROXY": DEAD_PROXY}
    command = [compose, "--env-file=/dev/null", "--file=docker/compose.cpu.yaml", "config"]
    return dict(json.loads(output(*command, "--format=json", env=settings))["services"])


def main(compose: str, scratch: str) -> None:
    cache = Path(scratch) / "models"
    cache.mkdir()
    small = json.loads(output("buildah", "inspect", "--type=image", "wingbeat-small"))
    folder = output("buildah", "mount", output("buildah", "from", "--pull-never", "wingbeat-small"))
    size = int(output("du", "--summarize", "--bytes", folder).split()[0])
    assert size < SMALL_LIMIT, f"the small image has {size} bytes"
    config = small["OCIv1"]["config"]
    container = inside("wingbeat-small", cache, {})
    program = container + config["Entrypoint"]
    subprocess.run([*program, "pull", MODEL], check=True)

    # In a network of their own, the containers keep their ports and nobody else can reach them.
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0, "cannot make a network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with contextlib.ExitStack() as stack:
        for _, service in sorted(services(compose).items(), key=lambda each: each[0] != "triton"):
            start = inside(service["image"], cache, service["environment"])
            health_check = start + service["healthcheck"]["test"][1:]
            stack.enter_context(running(start + service["command"], health_check))
        through_triton = complete()
    health_check = ["curl", "--fail", "--noproxy", "*", "http://127.0.0.1:5000/health"]
    while subprocess.run(health_check, capture_output=True).returncode != 7:
        time.sleep(0.2)
    with running([*program, *config["Cmd"], "--model", MODEL], health_check):
        key = output(*container, "cat", "/root/.local/state/wingbeat/api-key")
        alone = complete(f"/key/{key}")
    assert alone == through_triton and alone.strip(), (alone, through_triton)
    print(f"Both images wrote {alone!r}. The small one has {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
