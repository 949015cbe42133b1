"""For tests that put the engine under load: its figures, and clients that hang up."""

import collections
import contextlib
import http.client
import json
import os
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from servers import Server
from wire import COMPLETIONS, Json, eventually


def figures(server: Server) -> dict[str, float]:
    """The engine's metrics, wherever it runs, without `wingbeat_`. A reason follows a space."""
    url = f"http://{server.metrics}" if server.metrics else server.url
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    totals: dict[str, float] = collections.defaultdict(float)
    for sample in (sample for family in families for sample in family.samples):
        name = f"{sample.name.removeprefix('wingbeat_')} {sample.labels.get('reason', '')}"
        totals[name.rstrip()] += sample.value
    return dict(totals)


def await_refreshes(server: Server, count: int) -> None:
    """Triton is given the figures on a timer. The proxy's own are always current."""
    if server.metrics:
        wanted = figures(server)["metrics_refreshes_total"] + count
        eventually(lambda: figures(server)["metrics_refreshes_total"] >= wanted)


def settled(server: Server) -> dict[str, float]:
    """The figures, once no request is left and no page is held."""
    # The first refresh may have begun before this call.
    await_refreshes(server, 2)
    gauges = ["requests_running", "requests_queued", "kv_cache_held_tokens"]
    eventually(lambda: not any(figures(server)[name] for name in gauges))
    # The gauges may have come from a refresh that had yet to reach the counters.
    await_refreshes(server, 1)
    return figures(server)


def processes(server: Server) -> Iterator[Path]:
    """The folders in /proc of the server's processes."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(path.name)) == server.process.pid:
                yield path


def process_total(server: Server, *fields: int) -> int:
    """Sums fields of /proc/PID/stat, numbered as in its manual, over the server's processes."""
    total = 0
    for path in processes(server):
        with contextlib.suppress(OSError):
            after_name = (path / "stat").read_text().rpartition(")")[2].split()
            total += sum(int(after_name[field - 3]) for field in fields)
    return total


def await_sleep(server: Server) -> None:
    """Returns once Wingbeat's threads are all asleep, and none has woken since the last look."""
    looks: list[dict[Path, str]] = [{}]

    def has_slept() -> bool:
        now = {}
        for path in (each for process in processes(server) for each in process.glob("task/*")):
            with contextlib.suppress(OSError):
                lines = (path / "status").read_text().splitlines()
                kept = ("Name", "State", "voluntary_ctxt", "nonvoluntary_ctxt")
                if lines[0].split()[1].startswith(("wingbeat", "compute")):
                    now[path] = " ".join(line for line in lines if line.startswith(kept))
        assert any("wingbeat-engine" in status for status in now.values())
        looks.append(now)
        return now == looks[-2] and all("(sleeping)" in status for status in now.values())

    eventually(has_slept)


def cpu_seconds(server: Server) -> float:
    return process_total(server, 14, 15) / os.sysconf("SC_CLK_TCK")


@dataclass
class Work:
    """How much a server computes during a block. Unlike a wait, it does not grow on a busy machine.

    It does grow on a slow one, so it is only ever compared with the work of another block.
    """

    server: Server
    amount: float = 0

    def __enter__(self) -> Self:
        self.amount -= cpu_seconds(self.server)
        return self

    def __exit__(self, *_: object) -> None:
        self.amount += cpu_seconds(self.server)


def resident_bytes(server: Server) -> int:
    return process_total(server, 24) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def sent(server: Server, body: Json) -> Iterator[http.client.HTTPConnection]:
    """Asks for a completion without waiting for an answer. Leaving the block hangs up."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    with contextlib.closing(connection):
        connection.request("POST", COMPLETIONS, json.dumps(body))
        yield connection
