"""As qwen_shaped.py, at the size of Qwen/Qwen2.5-Coder-1.5B. Only benchmarks read it."""

from pathlib import Path

import qwen_shaped

SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "max_window_layers": 28,
    "num_attention_heads": 12,
    "num_hidden_layers": 28,
}


def write(folder: Path) -> None:
    qwen_shaped.write(folder, qwen_shaped.CONFIG | SIZES, 1_543_714_304)
