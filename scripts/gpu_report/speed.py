"""The `speed` stage: requests through Triton and the proxy, beside the GPU's limits and PyTorch."""

import os
import random
import statistics
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import torch_steps
from .checkpoints import CODE, checkpoint
from .report import Report
from .server import Client, serving
from .shapes import CODEGEN, LARGE, SMALL, Shape, Step, release_memory, that_fit, torch_device

# The prompt and new tokens of the six requests in `wingbeat bench serving`'s burst.
BURST = [(674, 500), (1361, 500), (598, 500), (406, 500), (1600, 442), (1377, 500)]


@dataclass
class Timing:
    work: str
    seconds: float
    # The steps that the work takes, and how many of each.
    steps: list[tuple[Step, int]]


class Workloads:
    def __init__(self, report: Report, client: Client, shape: Shape) -> None:
        self.client, self.shape, self.scaled = client, shape, report.scaled
        self.rounds = 1 if report.rehearsal else 3
        self.numbers = random.Random(3)

    def prompts(self, lengths: list[int]) -> list[list[int]]:
        return [self.numbers.choices(range(self.shape.vocabulary), k=count) for count in lengths]

    def send(self, prompts: list[list[int]], counts: list[int], salt: str | None = None) -> float:
        """Each answer has a new seed, so that no earlier one can serve as its draft."""
        seeds = [self.numbers.randrange(1 << 30) for _ in prompts]
        return self.client.generate(prompts, counts, seeds, salt)[1]

    def decoding(self, requests: int) -> Timing:
        """With cached prompts: the time of long answers, less that of answers of one token."""
        context, steps = self.scaled(896), self.scaled(256)
        prompts = self.prompts([context] * requests)

        def send(count: int) -> float:
            return self.send(prompts, [count] * requests, salt="decoding")

        send(self.scaled(32))
        times = [(send(1 + steps) - send(1)) / steps for _ in range(self.rounds)]
        name = "one request, each token" if requests == 1 else f"{requests} requests, each step"
        return Timing(
            name, statistics.median(times), [(Step(requests, 1, context + steps // 2), 1)]
        )

    def prompt(self, tokens: int) -> Timing:
        length = self.scaled(tokens)
        times = [self.send(self.prompts([length]), [1]) for _ in range(self.rounds)]
        step = Step(1, length, 0)
        return Timing(f"a prompt of {tokens:,} tokens", statistics.median(times), [(step, 1)])

    def keystroke(self) -> Timing:
        """An editor's requests, each one character on in a cached file, up to the first token."""
        cursor, times, computed = self.scaled(6000), [], []
        suffix = CODE[cursor + 200 :][: self.scaled(800)]
        for typed in range(self.scaled(100)):
            body = {"prompt": CODE[: cursor + typed], "suffix": suffix, "max_tokens": 1}
            answer, seconds = self.client.post("/v1/completions", body)
            cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            times.append(seconds)
            computed.append((answer["usage"]["prompt_tokens"] - cached, cached))
        rows, context = statistics.median_low(computed[1:])
        name = f"a keystroke's first token ({rows} new tokens after {context:,})"
        return Timing(name, statistics.median(times[1:]), [(Step(1, max(rows, 1), context), 1)])

    def burst(self) -> Timing:
        lengths = [self.scaled(length) for length, _ in BURST]
        counts = [self.scaled(count) for _, count in BURST]
        self.send(self.prompts(lengths), [self.scaled(8)] * len(BURST))
        seconds = self.send(self.prompts(lengths), counts)
        decoding = Step(len(BURST), 1, (sum(lengths) + sum(counts) // 2) // len(BURST))
        steps = [(Step(1, length, 0), 1) for length in lengths] + [(decoding, max(counts) - 1)]
        return Timing("the six-request burst", seconds, steps)

    def all(self) -> Iterator[Timing]:
        if self.shape.is_codegen:
            yield self.burst()
            return
        yield from map(self.decoding, [1, 64])
        yield from map(self.prompt, [2048, 8192])
        yield self.keystroke()


def run(report: Report) -> None:
    device = torch_device(report)
    measured: dict[Shape, list[Timing]] = {}
    # Our own figures are written first, so that a failure of the yardsticks does not lose them.
    for shape in that_fit(report, [SMALL, LARGE, CODEGEN], bytes_per_parameter=2):
        with serving(report, checkpoint(report, shape)) as client:
            report.write("")
            for timing in Workloads(report, client, shape).all():
                report.write(f"- {timing.work}: {timing.seconds * 1e3:.2f} ms")
                measured.setdefault(shape, []).append(timing)

    bandwidth, flops = torch_steps.limits(device)
    report.summarise(f"Limits: {bandwidth / 1e9:.0f} GB/s and {flops / 1e12:.0f} TFLOP/s")
    report.write("\n| Shape | Work | ms | Limit, ms | Share of the limit | PyTorch, ms |")
    report.write("|---|---|---|---|---|---|")
    for shape, timings in measured.items():
        compare(report, shape, timings, bandwidth, flops)
        release_memory()
    report.bench(["matmuls", "steps"], 240, cublas_path())


def compare(
    report: Report, shape: Shape, timings: list[Timing], bandwidth: float, flops: float
) -> None:
    decoder = torch_steps.Decoder(shape, torch_device(report))
    for timing in timings:
        ours = 1e3 * timing.seconds
        least = 1e3 * sum(
            n * step.least_seconds(shape, bandwidth, flops) for step, n in timing.steps
        )
        theirs = 1e3 * sum(n * decoder.seconds(step) for step, n in timing.steps)
        row = f"{ours:.2f} | {least:.2f} | {least / ours:.0%} | {theirs:.2f}"
        report.write(f"| {shape.name} | {timing.work} | {row} |")
        report.summary.append(
            f"{shape.name}, {timing.work}: {ours:.2f} ms, {least / ours:.0%} of the limit; "
            f"PyTorch {theirs:.2f} ms"
        )


def cublas_path() -> dict[str, str]:
    """PyTorch's wheels bring cuBLAS along, in a folder that the loader does not search."""
    found = Path(sysconfig.get_path("platlib")).glob("nvidia/*/lib/libcublas.so*")
    folders = [os.environ.get("LD_LIBRARY_PATH"), *{str(library.parent) for library in found}]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
