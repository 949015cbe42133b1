"""Times PyTorch's decode step as one CUDA graph, at the shapes of `wingbeat bench gpu`."""

import argparse
import time
from collections.abc import Callable

import torch
from torch.nn import functional

# Vocabulary, hidden size, MLP size, layers, heads and KV heads.
SHAPES = {
    "Qwen2.5-Coder-1.5B": (151_936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-Coder-7B": (152_064, 3584, 18_944, 28, 28, 4),
}
CONTEXT = 1024


def decoder(shape: tuple[int, ...], device: str) -> Callable[[], None]:
    """One greedy step of one sequence, with fused QKV and gate-up matrices and a static cache."""
    vocabulary, hidden, inner, count, heads, kv_heads = shape
    size = hidden // heads

    def random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=device) * sizes[-1] ** -0.5

    def norm(x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, (hidden,), gain)

    embedding, gain = random(vocabulary, hidden), random(hidden)
    cos, sin = random(size), random(size)
    matrices: list[tuple[int, ...]] = [(hidden + 2 * kv_heads * size, hidden), (hidden, hidden)]
    matrices += [(2 * inner, hidden), (hidden, inner), (2, 1, kv_heads, CONTEXT + 1, size)]
    layers = [[random(*sizes) for sizes in matrices] for _ in range(count)]
    token = torch.zeros(1, dtype=torch.long, device=device)

    def step() -> None:
        x = embedding[token]
        for qkv, output, gate_up, down, cache in layers:
            projected = functional.linear(norm(x), qkv).view(-1, size)
            turned, value = projected.split([heads + kv_heads, kv_heads])
            turned = torch.addcmul(turned * cos, turned.roll(size // 2, -1), sin)
            cache[0, 0, :, -1], cache[1, 0, :, -1] = turned[heads:], value
            query = turned[:heads].view(1, kv_heads, -1, size)
            attended = functional.scaled_dot_product_attention(query, cache[0], cache[1])
            x = torch.addmm(x, attended.reshape(1, hidden), output.T)
            gate, up = functional.linear(norm(x), gate_up).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        token.copy_(functional.linear(norm(x), embedding).argmax(-1))

    return step


def milliseconds(step: Callable[[], None], on_gpu: bool) -> float:
    repeats = 100 if on_gpu else 1
    step()
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graph.replay()
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        graph.replay() if on_gpu else step()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU")
    on_gpu = not parser.parse_args().rehearse
    shapes = SHAPES if on_gpu else {"rehearsal": (200, 64, 96, 2, 4, 2)}
    print("| Shape | Step | ms |\n|---|---|---|")
    with torch.inference_mode():
        for name, shape in shapes.items():
            step = decoder(shape, "cuda" if on_gpu else "cpu")
            print(f"| {name} | decode 1 | {milliseconds(step, on_gpu):.3f} |", flush=True)


if __name__ == "__main__":
    main()
