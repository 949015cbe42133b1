"""As tiny_editor.py, with one recurrent layer and one of attention. A state takes 52 KiB."""

from pathlib import Path

import tiny_editor

LAYERS = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def write(folder: Path) -> None:
    tiny_editor.write(folder, "qwen3_5_text", LAYERS)
