"""Real clients against the proxy: Copilot's completion code, and both generations of `openai`."""

import json
import os
import subprocess

import openai
import pytest
from servers import MODEL, ROOT, TOOLS, install, serve
from wire import text

PROMPT = "def add(a, b):\n"
# The one install script that is needed copies the library's parsers and tokenizers into place.
INSTALL_COPILOT = """
install_copilot() {
    mkdir -p "$tools/copilot" && cd "$tools/copilot" && cp "$1" . &&
        npm install --ignore-scripts --no-audit --no-fund &&
        node_modules/.bin/tsx node_modules/@vscode/chat-lib/script/postinstall.js
}
package=$root/tests/e2e/copilot/package.json
once copilot "$(sha256sum <"$package")" install_copilot "$package"
"""
OLD_CLIENT = """
import json, sys, openai
openai.api_base, openai.api_key = sys.argv[1] + "/v1", "dummy"
fields = {"prompt": sys.argv[2], "max_tokens": 8, "temperature": 0, "frequency_penalty": 0}
texts = [openai.Completion.create(model="codegen", **fields).choices[0].text]
chunks = openai.Completion.create(model="codegen", stream=True, stop="###", **fields)
texts.append("".join(chunk.choices[0].text for chunk in chunks))
texts.append(openai.Completion.create(engine="codegen", **fields).choices[0].text)
try:
    openai.Completion.create(model="codegen", n=0, **fields)
except openai.error.InvalidRequestError as error:
    print(json.dumps([*texts, error.param]))
"""


def ask_copilot(url, before, after):
    install(INSTALL_COPILOT)
    command = ["node", ROOT / "tests/e2e/copilot/suggest.cjs", url, before, after]
    environment = os.environ | {"NODE_PATH": str(TOOLS / "copilot/node_modules")}
    return json.loads(subprocess.check_output(command, env=environment, timeout=120))


def test_copilots_own_code_gets_a_suggestion_through_a_key_in_its_address():
    flags = ("--model", MODEL, "--device", "cpu", "--api-key", "sesame")
    with serve(*flags, env={"WINGBEAT_LOG": "trace"}) as server:
        before = "import math\n\n\ndef circle_area(radius):\n    return math.p"
        result = ask_copilot(f"{server.url}/key/sesame", before, "\n")
        # Its log is complete only once it has exited.
        server.process.terminate()
        server.process.wait(60)
        assert "token-from-github" not in server.log()
    assert result["requests"][0]["address"].endswith("/v1/engines/wingbeat/completions")
    assert result["suggestions"][0].startswith("i * "), result


@pytest.mark.parametrize(
    ("before", "added", "after"),
    [
        # Copilot replaces the closers after the cursor with the suggestion's own.
        ("print(len(apples))\nprint(len(plu", "ms", "))\n"),
        # It sends the next line's closer as if it followed the cursor.
        ("sizes = (\n    len(apples),\n    len(plu", "ms),", "\n)\n"),
        (
            "def first(f):\n    data = f.read()\n    f.close()\n    return data\n\n\n"
            "def second(f):\n    ",
            "data = f.read()",
            "\n    f.close()\n    return data\n",
        ),
    ],
)
def test_the_file_comes_out_right_when_copilot_trims_too(in_process, before, added, after):
    result = ask_copilot(in_process.url, before, after)
    assert result["files"] == [before + added + after], result


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_current_openai_package(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy")
    [model] = client.models.list()
    fields = {"model": model.id, "max_tokens": 8, "temperature": 0}
    expected = text(server, PROMPT, max_tokens=8)
    assert client.completions.create(prompt=PROMPT, **fields).choices[0].text == expected
    chunks = client.completions.create(prompt=PROMPT, stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected

    fields["messages"] = [{"role": "user", "content": "Say hello."}]
    said = client.chat.completions.create(**fields).choices[0].message.content
    with client.chat.completions.stream(**fields) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == said
    predicted = client.chat.completions.create(
        prediction={"type": "content", "content": said}, **fields
    )
    assert predicted.choices[0].message.content == said
    details = predicted.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 1 > details.rejected_prediction_tokens
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="m", prompt=PROMPT, top_p=2)
    assert refusal.value.param == "top_p"


def test_openai_0_28(server):
    install("python_env openai-0.28")
    command = [TOOLS / "openai-0.28/bin/python", "-c", OLD_CLIENT, server.url, PROMPT]
    plain = text(server, PROMPT, max_tokens=8)
    healed = text(server, PROMPT, max_tokens=8, suffix="")
    assert json.loads(subprocess.check_output(command)) == [plain, plain, healed, "n"]
