"""A call reaches the client as the model wrote it."""

import json

import openai
import pytest
from scripted import write_scripted
from servers import serve, triton

REPLIES = {
    "answer": ["Done."],
    "reordered": [
        '<tool_call>\n{"name": "reordered", "arguments": {"path": "a',
        '.txt", "limit": 50, "offset": 200}}\n</tool_call>',
    ],
    "fenced": [
        '```json\n{\n  "name": "fen',
        'ced",\n  "arguments": {\n    "path": "a.txt", "limit": 50,',
        '\n    "offset": 200\n  }\n}\n``',
        "`\n",
    ],
}
COUNT = {"type": "integer"}
READ = {"properties": {"path": {"type": "string"}, "offset": COUNT, "limit": COUNT}}


@pytest.fixture(scope="module", params=[serve, triton])
def completions(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    write_scripted(folder, REPLIES)
    flags = ["--model", folder, "--device=cpu", "--threads=1", "--kv-cache-size=16MiB"]
    with request.param(*flags) as server:
        yield openai.OpenAI(base_url=server.url + "/v1", api_key="none").chat.completions


@pytest.mark.parametrize("name", ["reordered", "fenced"])
def test_a_call_keeps_every_argument_whole_and_streamed(completions, name):
    tools = [{"type": "function", "function": {"name": name, "parameters": READ}}]
    fields = {"model": "any", "messages": [{"role": "user", "content": "Read."}], "tools": tools}
    [whole] = completions.create(**fields, temperature=0).choices
    with completions.stream(**fields, temperature=0) as stream:
        [joined] = stream.get_final_completion().choices
    for choice in (whole, joined):
        [made] = choice.message.tool_calls
        assert (choice.finish_reason, made.function.name) == ("tool_calls", name)
        assert json.loads(made.function.arguments) == {"path": "a.txt", "limit": 50, "offset": 200}
        assert not choice.message.content
