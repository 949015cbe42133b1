"""Measures `wingbeat lsp` from an editor's side. Each command prints one JSON object."""

import argparse
import contextlib
import http.client
import json
import math
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from lsp_client import Editor, Json, editor, stand_in
from lsp_samples import samples
from servers import WINGBEAT

ARRIVALS = ("open_file", "jump", "switch_file")


def spread(values: Sequence[float]) -> Json:
    ordered = sorted(values)
    ranks = {"median": 0.5, "p90": 0.9, "p99": 0.99, "most": 1}
    figures = {name: ordered[math.ceil(rank * len(ordered)) - 1] for name, rank in ranks.items()}
    return {"count": len(ordered), **{name: round(value, 2) for name, value in figures.items()}}


def computed_tokens(client: Editor) -> int:
    """What the suggestions since the last call have computed. Typing through one computes none."""
    lines = [it["params"]["message"] for it in client.received if it.get("method") == "$/logTrace"]
    client.received.clear()
    return sum(map(int, re.findall(r"suggestion: computed (\d+)", "\n".join(lines))))


def pause(client: Editor) -> None:
    """Waits until the prompt for the cursor has been computed ahead, if that was needed."""
    with contextlib.suppress(TimeoutError):
        client.told("$/logTrace", "precompute", seconds=10)


def replay(options: argparse.Namespace) -> Json:
    """Types a repository's commits, and counts the prompt tokens that each suggestion waits for."""
    command = [WINGBEAT, "bench", "edits", "--repo", options.repo, "--commits", options.commits]
    steps = subprocess.check_output([str(part) for part in command], text=True).split("\n")[:-1]
    waited = defaultdict(list)
    with editor("--url", options.url) as client:
        for step in map(json.loads, steps):
            path, before, after = options.repo / step["path"], step["before"], step["after"]
            if step["action"] == "open_file" and path in client.texts:
                client.close(path)
            if not options.no_pause:
                client.move(path, before, after)
                if step["action"] in ARRIVALS:
                    pause(client)
            client.suggestion(path, before, after)
            waited[step["action"]].append(computed_tokens(client))
    return {action: spread(counts) for action, counts in waited.items()}


def quality(options: argparse.Namespace) -> Json:
    """Counts exact matches of the rest of a line, with and without other files."""
    outcomes: Counter[tuple[bool, ...]] = Counter()
    with (
        editor("--url", options.url) as full,
        editor("--url", options.url, "--no-other-files") as bare,
    ):
        for sample in samples(options.repo, options.samples, options.seed):
            is_exact = []
            for client in (full, bare):
                # Other files are chosen as the cursor arrives, before any of the line is typed.
                indent = sample.typed[: len(sample.typed) - len(sample.typed.lstrip())]
                client.move(sample.path, sample.above + indent, sample.below)
                pause(client)
                text = client.suggestion(sample.path, sample.above + sample.typed, sample.below)
                is_exact.append(text.split("\n")[0].rstrip() == sample.expected.rstrip())
                client.close(sample.path)
                client.received.clear()
            outcomes[tuple(is_exact)] += 1
    gained, lost, both = outcomes[True, False], outcomes[False, True], outcomes[True, True]
    tail = sum(math.comb(gained + lost, count) for count in range(min(gained, lost) + 1))
    return {
        "lines": outcomes.total(),
        "with_other_files": both + gained,
        "without": both + lost,
        "only_with": gained,
        "only_without": lost,
        "sign_test_p": round(min(1, 2 * tail / 2 ** (gained + lost)), 4),
    }


def overhead(options: argparse.Namespace) -> Json:
    """Times keystrokes in a file through LSP, and the same requests sent straight to the server."""
    text = options.file.read_text()
    at = text.index("\n", len(text) // 2)
    through, direct = [], []
    with stand_in() as server, editor("--url", server.url, trace="off") as client:
        server.suggestion = "()"
        client.move(options.file, text[:at], text[at:])
        time.sleep(1)
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
        place = client.place(options.file, text[:at])
        for _ in range(500):
            here = dict(place["position"])
            place["position"]["character"] += 1
            change = {"range": {"start": here, "end": here}, "text": "x"}
            started = time.perf_counter()
            client.notify("textDocument/didChange", {**place, "contentChanges": [change]})
            client.call("textDocument/inlineCompletion", place)
            through.append(1000 * (time.perf_counter() - started))

            body = json.dumps(server.requests.pop()).encode()
            started = time.perf_counter()
            connection.request("POST", "/infill", body)
            connection.getresponse().read()
            direct.append(1000 * (time.perf_counter() - started))
    added = statistics.median(through) - statistics.median(direct)
    return {"lsp_ms": spread(through), "direct_ms": spread(direct), "added_ms": round(added, 2)}


def large_repository(options: argparse.Namespace) -> Json:
    """Writes 100,000 files of random Python, and reports the waits and the memory among them."""
    chance = random.Random(0)
    words = [f"name_{number}" for number in range(200_000)]
    lines = ["{} = {}({}, {})\n".format(*chance.sample(words, 4)) for _ in range(100_000)]
    with tempfile.TemporaryDirectory() as folder, stand_in() as server:
        (Path(folder) / ".git").mkdir()
        for number in range(100_000):
            path = Path(folder, f"package_{number // 100}", f"module_{number}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(chance.choices(lines, k=75)))

        def wait_ms(path: Path) -> float:
            text, started = path.read_text(), time.perf_counter()
            client.suggestion(path, text)
            return 1000 * (time.perf_counter() - started)

        def memory_mib() -> float:
            status = Path(f"/proc/{client.process.pid}/status").read_text()
            return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024

        with editor("--url", server.url) as client:
            first, started = wait_ms(path), time.perf_counter()
            # A cursor that rests during the first scan is computed ahead again when that ends.
            client.move(path.with_name("new.py"), "")
            client.received.clear()
            for _ in range(2):
                client.told("$/logTrace", "precompute")
            scan = time.perf_counter() - started
            later = [wait_ms(other) for other in sorted(path.parent.iterdir())[:20]]
            return {
                "first_suggestion_ms": round(first, 1),
                "scan_seconds": round(scan, 1),
                "at_a_new_place_ms": spread(later),
                "peak_memory_mib": round(memory_mib()),
            }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/lsp-bench", description=__doc__)
    subparsers, commands = parser.add_subparsers(required=True), {}
    for run in (replay, quality, overhead, large_repository):
        commands[run] = subparsers.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        commands[run].set_defaults(run=run)

    def absolute(path: str) -> Path:
        return Path(path).resolve(strict=True)

    for run in (replay, quality):
        commands[run].add_argument("--url", default="http://localhost:5000", help="the server")
        commands[run].add_argument("--repo", type=absolute, required=True, help="a Git checkout")
    commands[replay].add_argument("--commits", type=int, default=5)
    commands[replay].add_argument(
        "--no-pause", action="store_true", help="report no moves of the cursor, and ask at once"
    )
    commands[quality].add_argument("--samples", type=int, default=150)
    commands[quality].add_argument("--seed", type=int, default=0)
    commands[overhead].add_argument("file", type=absolute)
    options = parser.parse_args()
    print(json.dumps(options.run(options)))


if __name__ == "__main__":
    main()
