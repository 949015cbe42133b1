"""A tiny random Llama for cheap end-to-end tests; the folder itself is the checkpoint.

It has a context of 4,096 tokens, and a byte-level tokenizer with Qwen's fill-in-the-middle and
chat tokens. The vocabulary is padded past the tokenizer. expected.json is laid out as in real.py.
"""

from pathlib import Path

from common import SAMPLE, greedy, load, random_model, scored, tiny_tokenizer, write_json


def write(folder: Path) -> None:
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    random_model(
        "llama",
        seed=1,
        vocab_size=512,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=0,
    ).bfloat16().save_pretrained(folder)

    sample, model = tokenizer.encode(SAMPLE), load(folder)
    runs = [
        greedy(model, sample[:size], 40, penalty) for size in (9, 700) for penalty in (1.0, 1.3)
    ]
    assert all(run["margin"] > 1e-4 for run in runs), "rounding could change a greedy token"
    scores = scored(folder, {"short": sample[:32], "long": sample[:700]})
    write_json(folder / "expected.json", {"scored": scores, "greedy": runs})
