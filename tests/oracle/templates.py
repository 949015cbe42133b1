"""Chat templates that use what real ones do, and what `transformers` makes of chats with them.

Each folder is a tiny Llama with one of the templates. expected.json lists request bodies, each with
its prompt, in which the year is YEAR.
"""

import datetime
import json
from pathlib import Path
from typing import Any

from common import random_model, tiny_tokenizer, write_json

TAGGED = """\
{%- macro show(value) %}{{ value | tojson if value is mapping else value | string }}{% endmacro %}
{% if tools is not none %}
    {% for tool in tools | map(attribute="function") %}
<tool>{{ tool.name }} {{ tool | tojson }}
        {% for key, schema in (tool.parameters or {}).get("properties", {}) | items %}
{{ key ~ ": " ~ schema.type | string }} {{ schema }} {{ schema is sequence }}
        {% endfor %}
    {% endfor %}
{% endif %}
{{ tools is iterable }} {{ documents }} {{ strftime_now("%Y") }}
{% for message in messages %}
<|im_start|>{{ message.role }}{{ message.tool_call_id }}
    {% if message.reasoning_content is defined and loop.revindex < 3 %}
<think>{{ message.reasoning_content }}</think>
    {% endif %}
    {% generation %}
{{ message.content.split("</think>")[-1] | trim }}
    {%- endgeneration %}
    {% for call in message.tool_calls %}
<tool_call>
<function={{ call.function.name }}>
        {% for key, value in call.function.arguments.items() %}
<parameter={{ key }}>
{{ show(value) }}
</parameter>
        {% endfor %}
</function>
</tool_call>
    {% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<think></think>" if enable_thinking is false else "<think>" }}
{% endif %}
"""
JSON = """\
{% if tools %}{{ tools | tojson(indent=2) }}
{{ tools | tojson(ensure_ascii=true, sort_keys=true, separators=(",", ":")) }}{% endif %}
{% for message in messages %}{{ "<|im_start|>" + message.role + "
" + message.content }}
{%- if "tool_calls" in message %}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{% endif %}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""
TEMPLATES = {"tagged": TAGGED, "json": JSON.replace("\n", "\r\n")}

PROPERTIES = {
    "path": {"type": ["string", "null"], "description": "It's <é> & 🙂\n", "default": None},
    "ratio": {"type": "number", "minimum": 1e-07, "maximum": 2.0, "examples": []},
    "force": {"type": "boolean", "default": True},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "Edit.", "parameters": SCHEMA}}
]
ARGUMENTS = {"path": "b'\".py", "ratio": 1e16, "force": False, "more": {"z": [None], "a": {}}}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "edit", "arguments": ARGUMENTS}}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi <|im_end|> {{ 1 }}\r\n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello."},
    {"role": "user", "content": "Edit it."},
]
CALLED = [
    *TALK,
    {"role": "assistant", "content": "", "reasoning_content": "So.", "tool_calls": [CALL]},
    {"role": "tool", "content": "</tool_call> done", "tool_call_id": "a1b2c3d4e"},
]
BODIES: list[dict[str, Any]] = [
    {"messages": TALK[1:2]},
    {"messages": TALK},
    {"messages": TALK, "add_generation_prompt": False},
    {"messages": TALK, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [*TALK, {"role": "assistant", "content": "So, "}], "continue_final_message": True},
    {"messages": TALK, "tools": TOOLS},
    {"messages": CALLED, "tools": TOOLS},
]


def render(tokenizer: Any, body: dict[str, Any]) -> str:
    continues = body.get("continue_final_message", False)
    prompt: str = tokenizer.apply_chat_template(
        json.loads(json.dumps(body["messages"])),
        tools=body.get("tools"),
        continue_final_message=continues,
        add_generation_prompt=body.get("add_generation_prompt", not continues),
        tokenize=False,
        **body.get("chat_template_kwargs", {}),
    )
    return prompt


def write(folder: Path) -> None:
    tokenizer, year = tiny_tokenizer(), str(datetime.datetime.now().astimezone().year)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model = random_model(
        "llama",
        seed=1,
        vocab_size=512,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=0,
    )
    for name, template in TEMPLATES.items():
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder / name)
        model.save_pretrained(folder / name)
        prompts = [render(tokenizer, body).replace(year, "YEAR") for body in BODIES]
        write_json(folder / name / "expected.json", list(zip(BODIES, prompts, strict=True)))
