"""The `check` stage: `wingbeat check` as it is, with each tiling, and on several GPUs."""

import os
import re
import shutil
from collections.abc import Sequence

from .report import WINGBEAT, Report, StageFailed

MATRICES = ["MLP", "experts (", "deep", "int4 weights (", "int8 weights ("]
TILES = "stream_rows=0,small_tiles=0"
# Tiny models would not reach these code paths on their own. Each has the checks to run with it.
FORCED = {
    "small_tiles=1000000,large_tiles=1000000": MATRICES,
    TILES: MATRICES,
    f"{TILES},large_tiles=0": MATRICES,
    f"{TILES},large_tiles=0,split_warps=0": MATRICES,
    "shared_runs=2,specialised_loops=0": MATRICES,
    "whole_tiles=0,attention_split=1000000": ["MLP", "deep", "long"],
}
EVERY_KERNEL = ["sampling", "launched", "RMS", "LayerNorm", "learned", "experts (", "act-order"]


def run(report: Report) -> None:
    if shutil.which("nvidia-smi") and not report.rehearsal:
        report.run(
            ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"], 20
        )
    output = check(report, "cuda", "", ["MLP", "start", "dense"] if report.rehearsal else [])
    device = re.findall(r"^Checking (.*) against", output, re.MULTILINE)[0]
    if "Emulated" in device and not report.rehearsal:
        raise StageFailed("the emulated driver is on the library path, so no GPU was checked")
    report.summarise(f"{device}: {output.splitlines()[-1]}")

    cut = 1 if report.rehearsal else None
    for tuning, words in FORCED.items():
        check(report, "cuda", tuning, words[:cut])
    # One GPU can play two. Where there are more, the links between them are checked too.
    for devices, tuning in [("cuda:0,0", ""), ("cuda:0,0", "peer_copies=0"), ("cuda:all", "")]:
        check(report, devices, tuning, ["start", *EVERY_KERNEL][:cut])


def check(report: Report, device: str, tuning: str, words: Sequence[str]) -> str:
    tuning = ",".join(filter(None, [os.environ.get("WINGBEAT_CUDA_TUNING"), tuning]))
    variables = {"WINGBEAT_CUDA_TUNING": tuning} if tuning else {}
    command = [WINGBEAT, "check", "--device", device]
    result = report.run([*command, *words], 45 if words else 180, variables)
    if not result.problem:
        return result.output
    name = first_failure(result.output)
    if name is None:
        raise StageFailed(result.problem)

    # These findings are what the next attempt needs, and the GPU may be gone by then.
    plain = ",".join(filter(None, [tuning, "overlap=0,graph_rows=0"]))
    still_fails = report.run([*command, name], 45, {"WINGBEAT_CUDA_TUNING": plain}).problem
    verdict = "also fails" if still_fails else "passes"
    report.summarise(f'"{name}" {verdict} without overlapping kernels and CUDA graphs')
    if shutil.which("compute-sanitizer"):
        for tool in ["memcheck", "racecheck"]:
            options = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "10"]
            found = report.run(["compute-sanitizer", *options, *command, name], 60, variables)
            totals = re.findall(r"\w+ SUMMARY: .*", found.output) or [found.problem or "no summary"]
            report.summarise(f"compute-sanitizer's {tool}: {totals[-1]}")
    else:
        report.summarise("compute-sanitizer is not on the PATH, so it was not run")
    raise StageFailed(f'"{name}" failed: {result.problem}')


def first_failure(output: str) -> str | None:
    """The first check that started and did not pass. It failed, crashed or hung."""
    passed = re.findall(r"^ok    (.*?)  ", output, re.MULTILINE)
    started: list[str] = re.findall(r"^run   (.*)$", output, re.MULTILINE)
    return next((name for name in started if name not in passed), None)
