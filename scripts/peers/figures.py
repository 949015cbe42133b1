"""Picks the figures that matter out of a comparison's results, and sets them in a table."""

from dataclasses import dataclass
from statistics import median
from typing import Any

Json = dict[str, Any]

# By workload: what is timed, and where a result has it. The others go by their `seconds`.
WHOLE = ("whole completion", "latency_ms", "median")
FIRST = ("first token", "ttft_ms", "median")
PER_TOKEN = ("per output token", "tpot_ms", "mean")
MEASURES = {
    "typing": [WHOLE, FIRST],
    "sweep": [WHOLE, ("first token, P99", "ttft_ms", "p99")],
    "copying": [PER_TOKEN],
    "lines": [WHOLE, PER_TOKEN],
    "noise": [PER_TOKEN],
}
MEANINGS = {
    "editing-lines": "real commits typed, as llama.vim asks",
    "editing-characters": "the same, as minuet asks",
    "editing-whole": "the same, with the whole file",
    "burst": "six long requests at once",
    "single": "one request, 500 new tokens",
    "prefill": "a prompt of 1,600 tokens",
}


@dataclass
class Row:
    workload: str
    measure: str
    unit: str
    # For each server that ran the workload, a time for each round.
    times: dict[str, list[float]]

    def median(self, server: str) -> float:
        return median(self.times[server])

    def label(self, server: str) -> str:
        return f"{number(self.median(server))} {self.unit}"


def is_ours(server: str) -> bool:
    return server.startswith("wingbeat")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def rows(results: Json) -> list[Row]:
    found = []
    first = results["rounds"][0]
    for workload in max(first.values(), key=len):
        runs = {
            server: [each[server][workload] for each in results["rounds"]]
            for server in results["commands"]
            if workload in first[server]
        }
        measures = MEASURES.get(workload.partition("-")[0], [])
        for measure, key, statistic in measures:
            times = {server: [run[key][statistic] for run in runs[server]] for server in runs}
            found.append(Row(workload, measure, "ms", times))
        if not measures:
            times = {server: [run["seconds"] for run in runs[server]] for server in runs}
            found.append(Row(workload, MEANINGS.get(workload, "in all"), "s", times))
    return found


def caption(results: Json) -> str:
    rounds = len(results["rounds"])
    return (
        f"{results['model']} on {results['threads']} threads of {results['cpu']}. "
        f"Median of {rounds} round{'s' * (rounds > 1)}; lower is better."
    )


def table(rows: list[Row]) -> str:
    """Wingbeat's speed is given against the fastest peer, or with none against the first server."""
    servers = list(max(rows, key=lambda row: len(row.times)).times)
    lines = [["Workload", *servers], ["---"] * (1 + len(servers))]
    for row in rows:
        peers = [server for server in row.times if not is_ours(server)] or list(row.times)[:1]
        best, cells = min(map(row.median, peers)), {}
        for server, times in row.times.items():
            spread = f" ({number(min(times))} to {number(max(times))})" * (len(times) > 1)
            ratio = f", **{best / row.median(server):.2f}×**" * (server not in peers)
            cells[server] = row.label(server) + spread + ratio
        lines.append([f"`{row.workload}`: {row.measure}", *(cells.get(s, "") for s in servers)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
