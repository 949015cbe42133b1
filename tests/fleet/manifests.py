"""Reads the shipped Kubernetes manifests, and runs the programs that the checks need."""

import contextlib
import functools
import socket
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from servers import ROOT, TOOLS
from wire import eventually

BIN = TOOLS / "kubernetes/bin"
FOLDER = ROOT / "deploy/kubernetes"


@functools.cache
def objects(fleet: str) -> list[Any]:
    return list(
        yaml.safe_load_all(subprocess.check_output([BIN / "kubectl", "kustomize", FOLDER / fleet]))
    )


def find(fleet: str, kind: str, name: str) -> Any:
    """Kustomize adds a hash to a ConfigMap's name, so `name` need only be its start."""
    [found] = (
        each
        for each in objects(fleet)
        if each["kind"] == kind and each["metadata"]["name"].startswith(name)
    )
    return found


def container(kind: str, name: str) -> Any:
    [found] = find("cpu", kind, name)["spec"]["template"]["spec"]["containers"]
    return found


def variables(container: Any) -> dict[str, str]:
    return {each["name"]: each["value"] for each in container["env"] if "value" in each}


def is_listening(port: int, host: str = "127.0.0.1") -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextlib.contextmanager
def daemon(
    *command: object, port: int, log: Path, host: str = "127.0.0.1", env: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` until the block ends. The block begins once the port is open."""
    words = [str(word) for word in command]
    with (
        log.open("a") as output,
        subprocess.Popen(words, stdout=output, stderr=output, env=env) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or is_listening(port, host), 180)
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            process.kill()
