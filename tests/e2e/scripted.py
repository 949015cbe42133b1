"""A checkpoint that writes given replies, so that a test knows what the server must make of them.

It is a real Llama whose next token depends only on the last. Each piece of a reply is one token,
which leads to the next piece. The chat template picks a reply by ending the prompt with its cue.
"""

import itertools
import json
import struct
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|im_end|>"
WIDTH = 64
# A chat that lists a tool with a reply of its name gets that reply, until it has a result.
TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("Too late.") }}{% endif %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% set called = (tools or []) | map(attribute="function.name") | select("in", REPLIES) | list %}
{% set has_result = "tool" in messages | map(attribute="role") | list %}
{% if add_generation_prompt %}
<|im_start|>assistant {{ enable_thinking }} {{ reasoning_effort }}
<|{{ called[0] if called and not has_result else "answer" }}|>
{%- endif %}
"""


def write_scripted(folder: Path, replies: dict[str, list[str]], context: int = 4096) -> None:
    """`replies` has the pieces of each tool's reply, and of the `answer`. No two may be equal.

    A grammar spells what it forces in its own tokens, so a call's pieces should end inside strings.
    """
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    chains = [
        [f"<|{name}|>", *(spelling.pre_tokenize_str(piece)[0][0] for piece in pieces), END]
        for name, pieces in replies.items()
    ]
    plain = sorted(spelling.alphabet()) + [piece for chain in chains for piece in chain[1:-1]]
    assert len(set(plain)) == len(plain)
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(plain)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spelling, decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|im_start|>", *(chain[0] for chain in chains)])
    ids = tokenizer.get_vocab()

    # Each token of a reply has its own dimension. All others share one, which leads to the end.
    embedding, head = np.zeros((2, len(ids), WIDTH), np.float32)
    embedding[:, 0], head[ids[END], 0] = 1, 8
    steps = (step for chain in chains for step in itertools.pairwise(chain))
    for dimension, (token, following) in enumerate(steps, 1):
        embedding[ids[token]] = np.eye(WIDTH)[dimension]
        head[ids[following], dimension] = 8
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH)
    for name in [f"self_attn.{it}" for it in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH))

    header: dict[str, object] = {}
    data = b""
    for name, values in weights.items():
        start, data = len(data), data + values.astype("<f4").tobytes()
        entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
    table = json.dumps(header).encode()
    config = {
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": context,
        "bos_token_id": None,
        "eos_token_id": ids[END],
    }
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(table)) + table + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("REPLIES", str(list(replies))))
    tokenizer.save(str(folder / "tokenizer.json"))
