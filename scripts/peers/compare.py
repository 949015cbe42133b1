"""Times servers on the same prompts, and writes results.json, table.md and chart.svg.

Only one server runs at a time, since an idle one may spin. Each round starts every server afresh,
in an order that rotates, so that a drift in the machine's speed favours none of them.

A server's command runs in bash and stays in the foreground. It must serve $MODEL on
127.0.0.1:$PORT with $THREADS threads, and answer /health with 200 once it is ready.
Servers whose names do not begin with "wingbeat" are the peers.

The workload `editing` needs /infill, so vLLM and OpenVINO sit it out. It types the commits of a
repository. Every server gets the same limit on a prompt's tokens, a peer in $EDITOR_PROMPT.
A model that cannot fill in the middle has some special tokens renamed, to stand in for one.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import chart
import figures
from figures import Json

OPTIONS = '--model "$MODEL" --device cpu --threads "$THREADS" --port "$PORT"'
ON_GGUF = f'MODEL=$("$SCRIPTS/peers/gguf" %s); "$WINGBEAT" serve {OPTIONS} --no-speculation'
SERVERS = {
    "wingbeat": f'"$WINGBEAT" serve {OPTIONS}',
    "wingbeat-no-speculation": f'"$WINGBEAT" serve {OPTIONS} --no-speculation',
    "wingbeat-bf16": f'"$WINGBEAT" serve {OPTIONS} --no-speculation --dtype bf16',
    "wingbeat-q8_0": ON_GGUF % "q8_0",
    "wingbeat-q4_k_m": ON_GGUF % "q4_k_m",
    "wingbeat-triton": f'"$SCRIPTS/triton" {OPTIONS} --no-speculation',
    "llama.cpp": '"$SCRIPTS/peers/llama-cpp" bf16',
    "llama.cpp-f16": '"$SCRIPTS/peers/llama-cpp" f16',
    "llama.cpp-q8_0": '"$SCRIPTS/peers/llama-cpp" q8_0',
    "llama.cpp-q4_k_m": '"$SCRIPTS/peers/llama-cpp" q4_k_m',
    "llama.cpp-ngram": '"$SCRIPTS/peers/llama-cpp" f16 --spec-type ngram-mod',
    "openvino-q8_0": '"$SCRIPTS/peers/openvino" q8_0',
    "openvino-q4_k_m": '"$SCRIPTS/peers/openvino" q4_k_m',
    "vllm": '"$SCRIPTS/peers/vllm"',
}
STOP_SECONDS = 30
# Servers' tokenizers may differ by a token here and there.
PROMPT_TOLERANCE = 1.01
# The default model has this on a CPU.
EDITOR_CONTEXT = "2048"


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/compare-peers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "servers",
        nargs="*",
        metavar="NAME[=COMMAND]",
        default=["wingbeat-no-speculation", "wingbeat", "llama.cpp", "vllm"],
        help=f"a command of your own, or one of: {', '.join(SERVERS)} (default: %(default)s)",
    )
    for flag, default, meaning in [
        ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub id or a folder"),
        ("--threads", physical_cores(), "for each server"),
        ("--rounds", 3, "the table gives their median and range"),
        ("--workloads", "editing,burst,single,prefill,typing", "as for `wingbeat bench serving`"),
        ("--repo", Path(__file__).resolve().parents[2], "whose commits `editing` types"),
        ("--revision", "e946cbe", "the last of those commits"),
        ("--commits", 6, "how many it types"),
        ("--windows", "lines,characters,whole", "how much of a file `editing` sends"),
        ("--out", Path("target/comparison"), "the folder for the results and the servers' logs"),
    ]:
        parser.add_argument(
            flag, default=default, type=type(default), help=f"{meaning} (default: %(default)s)"
        )
    parser.add_argument("--chart", metavar="NAME,...", help="draw only these servers")
    parser.add_argument("--redraw", action="store_true", help="run nothing; read results.json")
    options = parser.parse_args()
    named = (server.partition("=") for server in options.servers)
    options.servers = {name: command or SERVERS.get(name) for name, _, command in named}
    for name in (name for name, command in options.servers.items() if not command):
        parser.error(f"there is no server named {name}; give its command as {name}=COMMAND")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def lscpu(*flags: str) -> str:
    return subprocess.check_output(["lscpu", *flags], text=True, env=os.environ | {"LC_ALL": "C"})


def physical_cores() -> int:
    cores = {line for line in lscpu("--parse=CORE").splitlines() if not line.startswith("#")}
    return min(len(cores), len(os.sched_getaffinity(0)))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_ready(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@contextlib.contextmanager
def serving(command: str, settings: dict[str, str], log: Path) -> Iterator[str]:
    """Gives the server's URL. It waits without limit, since a first start installs the server."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        server = subprocess.Popen(
            ["bash", "-c", command],
            env=os.environ | settings | {"PORT": str(port)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while not is_ready(url):
            if server.poll() is not None:
                sys.exit(f"the server stopped before it was ready; see {log}")
            time.sleep(0.25)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def measure(
    name: str, seed: int, options: argparse.Namespace, flags: list[str], **settings: str
) -> Json:
    """Runs `wingbeat bench serving FLAGS` on a server that is started with these variables."""
    settings = {"MODEL": options.model, "THREADS": str(options.threads)} | settings
    stem = options.out / name.replace("/", "-")
    log, result = Path(f"{stem}.log"), Path(f"{stem}.last.json")
    print(f"\nRound {seed} of {options.rounds}: {name} (its log is {log})", flush=True)
    with serving(options.servers[name], settings, log) as url:
        bench = [os.environ["WINGBEAT"], "bench", "serving", "--url", url, "--json", str(result)]
        if subprocess.call([*bench, "--tokenizer", options.model, "--seed", str(seed), *flags]):
            sys.exit(f"the benchmark failed on {name}; see {log}")
    rows = json.loads(result.read_text())["results"]
    result.unlink()
    return {row["workload"]: row for row in rows}


def require_equal(runs: Json, workload: str, count: str, tolerance: float) -> None:
    counts = {name: run[workload][count] for name, run in runs.items()}
    if max(counts.values()) > tolerance * min(counts.values()):
        sys.exit(f"the servers split the prompts of {workload} into unequal tokens: {counts}")


def plain_round(names: list[str], seed: int, options: argparse.Namespace, workloads: str) -> Json:
    runs = {name: measure(name, seed, options, ["--workloads", workloads]) for name in names}
    for workload in runs[names[0]]:
        require_equal(runs, workload, "prompt_tokens", PROMPT_TOLERANCE)
    return runs


def editing_round(names: list[str], seed: int, options: argparse.Namespace, window: str) -> Json:
    stand_in = [f"{os.environ['SCRIPTS']}/peers/stand-in", options.model]
    model = subprocess.check_output(stand_in, text=True).strip()
    flags = ["--workloads=editing", f"--windows={window}", f"--repo={options.repo}"]
    flags += [f"--revision={options.revision}", f"--commits={options.commits}"]
    limits = {"WINGBEAT_EDITOR_CONTEXT": EDITOR_CONTEXT, "EDITOR_PROMPT": EDITOR_CONTEXT}
    return {name: measure(name, seed, options, flags, MODEL=model, **limits) for name in names}


def compare(options: argparse.Namespace, path: Path) -> None:
    """Saves after each round, so that --redraw can use a comparison that was cut short."""
    names, workloads = list(options.servers), options.workloads.lower().split(",")
    results: Json = {
        "model": Path(options.model).name,
        "cpu": lscpu().partition("Model name:")[2].partition("\n")[0].strip(),
        "threads": options.threads,
        "commands": options.servers,
        "rounds": [],
    }
    for index in range(options.rounds):
        first = index % len(names)
        order, parts = names[first:] + names[:first], []
        editors = [name for name in order if not name.startswith(("vllm", "openvino"))]
        if "editing" in workloads and editors:
            windows = options.windows.lower().split(",")
            parts += [editing_round(editors, index + 1, options, window) for window in windows]
        if plain := ",".join(workload for workload in workloads if workload != "editing"):
            parts.append(plain_round(order, index + 1, options, plain))
        runs: Json = {name: {} for name in order}
        for name, rows in (entry for part in parts for entry in part.items()):
            runs[name] |= rows
        results["rounds"].append(runs)
        path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    options = read_options()
    # An exit runs `finally`, which stops the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    path = options.out / "results.json"
    if not options.redraw:
        options.out.mkdir(parents=True, exist_ok=True)
        compare(options, path)
    elif not path.is_file():
        sys.exit(f"there is no {path} to draw")
    results = json.loads(path.read_text())
    rows, caption = figures.rows(results), figures.caption(results)
    table = f"{figures.table(rows)}\n{caption}\n"
    (options.out / "table.md").write_text(table)
    drawn = options.chart.split(",") if options.chart else list(results["commands"])
    if unknown := set(drawn) - set(results["commands"]):
        sys.exit(f"--chart: there are no results for {', '.join(unknown)}")
    (options.out / "chart.svg").write_text(chart.draw(rows, drawn, caption))
    print(f"\n{table}\nThe table and the chart are in {options.out}.")


if __name__ == "__main__":
    main()
