"""A tiny random Llama for tests that count an editor's tokens; the folder is the checkpoint.

It has a context of 16,384 tokens and SmolLM2's tokenizer, so that code takes as many tokens as it
really would. Five of the special tokens are renamed to Qwen's markers.
"""

from pathlib import Path

from common import Json, random_model
from huggingface_hub import hf_hub_download

RENAMED = {
    "<jupyter_start>": "<|fim_prefix|>",
    "<jupyter_text>": "<|fim_suffix|>",
    "<jupyter_code>": "<|fim_middle|>",
    "<repo_name>": "<|repo_name|>",
    "<file_sep>": "<|file_sep|>",
}


def write(folder: Path, model_type: str = "llama", layers: Json | None = None) -> None:
    source = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = Path(source).read_text()
    for name, marker in RENAMED.items():
        tokenizer = tokenizer.replace(f'"{name}"', f'"{marker}"')
    (folder / "tokenizer.json").write_text(tokenizer)
    random_model(
        model_type,
        seed=1,
        vocab_size=49152,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=16384,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        **(layers or {"num_hidden_layers": 1}),
    ).bfloat16().save_pretrained(folder)
