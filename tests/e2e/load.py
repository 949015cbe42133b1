"""For tests that put the engine under load: its figures, and clients that hang up."""

import collections
import contextlib
import http.client
import json
import os
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from servers import Server
from wire import COMPLETIONS, Json, eventually

# Triton is given the figures twice a second.
TRITON_LAG = 0.7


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


def settled(server: Server) -> dict[str, float]:
    """The figures, once no request is left and no page is held."""
    time.sleep(TRITON_LAG if server.metrics else 0)
    gauges = ["requests_running", "requests_queued", "kv_cache_held_tokens"]
    eventually(lambda: not any(figures(server)[name] for name in gauges))
    return figures(server)


def process_total(server: Server, *fields: int) -> int:
    """Sums fields of /proc/PID/stat, numbered as in its manual, over the server's processes."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(path.parent.name)) == server.process.pid:
                after_name = path.read_text().rpartition(")")[2].split()
                total += sum(int(after_name[field - 3]) for field in fields)
    return total


def cpu_seconds(server: Server) -> float:
    return process_total(server, 14, 15) / os.sysconf("SC_CLK_TCK")


def resident_bytes(server: Server) -> int:
    return process_total(server, 24) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def sent(server: Server, body: Json) -> Iterator[http.client.HTTPConnection]:
    """Asks for a completion without waiting for an answer. Leaving the block hangs up."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    with contextlib.closing(connection):
        connection.request("POST", COMPLETIONS, json.dumps(body))
        yield connection
