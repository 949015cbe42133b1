"""The yardsticks: the GPU's measured limits, and a step in PyTorch, replayed as one CUDA graph.

PyTorch's step takes cuBLAS for its matmuls, with fused QKV and gate-up matrices, and its own flash
attention over a contiguous cache. It has no server, scheduler or sampling around it.
"""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch.nn import functional

from .shapes import Shape, Step


def seconds(work: Callable[[], object], device: str) -> float:
    """The median time of a replay."""
    if device == "cpu":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    # Libraries set themselves up on first use, which must come before the capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times: list[float] = [start.elapsed_time(end) for start, end in pairwise(marks)]
    return statistics.median(times) / 1e3


def random(device: str, *sizes: int) -> torch.Tensor:
    """A GPU multiplies zeros faster than real data, so nothing is timed on zeros."""
    has_bf16 = device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    return torch.randn(sizes, dtype=dtype, device=device) * sizes[-1] ** -0.5


def limits(device: str) -> tuple[float, float]:
    """The bytes that a copy reads and writes in a second, and the FLOP/s of a large matmul."""
    side = 64 if device == "cpu" else 8192
    source, matrix = random(device, 8 * side, side), random(device, side, side)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: torch.neg(source, out=target), device)
    return bandwidth, 2 * side**3 / seconds(lambda: functional.linear(matrix, matrix), device)


class Decoder:
    """Does a model's arithmetic and memory traffic. Its results mean nothing."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self.embedding = random(device, shape.vocabulary, shape.hidden)
        self.gain = torch.ones_like(self.embedding[0])
        self.layers = [
            [random(device, *sizes) for sizes in shape.matrices()] for _ in range(shape.layers)
        ]

    def seconds(self, step: Step) -> float:
        shape, device = self.shape, self.device
        sizes = (2, step.sequences, shape.kv_heads, step.context + step.rows, shape.head_size)
        caches = [random(device, *sizes) for _ in self.layers]
        rotation = random(device, 2, step.rows, shape.head_size)
        tokens = torch.randint(shape.vocabulary, (step.sequences * step.rows,), device=device)

        def forward() -> torch.Tensor:
            x = self.embedding[tokens]
            for (qkv, output, up, down), cache in zip(self.layers, caches, strict=True):
                attended = self.attend(step, functional.linear(self.norm(x), qkv), rotation, cache)
                x = torch.addmm(x, attended, output.T)
                inner = functional.linear(self.norm(x), up)
                if shape.is_codegen:
                    inner = functional.gelu(inner, approximate="tanh")
                else:
                    inner = functional.silu(inner[:, : shape.inner]) * inner[:, shape.inner :]
                x = torch.addmm(x, inner, down.T)
            last_rows = x[step.rows - 1 :: step.rows]
            return functional.linear(self.norm(last_rows), self.embedding).argmax(-1)

        with torch.no_grad():
            return seconds(forward, device)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, (self.shape.hidden,), self.gain)

    def attend(
        self, step: Step, qkv: torch.Tensor, rotation: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        by_head = qkv.view(step.sequences, step.rows, -1, size).transpose(1, 2)
        rotated, values = by_head.split([heads + kv_heads, kv_heads], 1)
        rotated = torch.addcmul(rotated * rotation[0], rotated.roll(size // 2, -1), rotation[1])
        queries, keys = rotated.split([heads, kv_heads], 1)
        cache[0, :, :, step.context :], cache[1, :, :, step.context :] = keys, values
        if step.context == 0:
            attended = functional.scaled_dot_product_attention(
                queries, cache[0], cache[1], is_causal=True, enable_gqa=True
            )
        else:
            # The heads of a group become rows, so the cache is read once. A few rows go unmasked.
            grouped = queries.reshape(step.sequences, kv_heads, -1, size)
            attended = functional.scaled_dot_product_attention(grouped, cache[0], cache[1])
        return attended.reshape(queries.shape).transpose(1, 2).reshape(-1, heads * size)
