"""Other projects' Triton clients, unchanged, against the text model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from servers import MODEL, TOOLS, triton
from tensors import link_perf_analyzers_libraries
from wire import text

BIN = TOOLS / "triton-clients/bin"
PROMPT = "def fibonacci(n):"


@pytest.fixture(scope="module")
def server():
    with triton("--model", MODEL, "--device=cpu", "--threads=1", "--kv-cache-size=128MiB") as it:
        yield it


def environment(home):
    """With these, no client looks for anything beyond the server under test."""
    offline = {"HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return offline | {"HOME": str(home), "PATH": f"{BIN}:/usr/bin:/bin"}


def run_python(home, source, *arguments):
    command = [BIN / "python", "-c", source, *arguments]
    output = subprocess.check_output(command, env=environment(home), cwd=home, timeout=300)
    return json.loads(output.splitlines()[-1])


# LiteLLM picks a chat template by the model's name, and has this one built in.
LITELLM = """
import json, sys, litellm
from litellm.litellm_core_utils.prompt_templates.factory import prompt_factory
litellm.telemetry = False
model, messages = "wizardlm/wizardcoder", [{"role": "user", "content": sys.argv[2]}]
def ask(**more):
    return litellm.completion(
        f"triton/{model}", messages, api_base=sys.argv[1], max_tokens=12, top_k=1, **more
    )
pieces = [chunk.choices[0].delta.content or "" for chunk in ask(stream=True)]
print(json.dumps([prompt_factory(model, messages), ask().choices[0].message.content, pieces]))
"""


def test_litellm(server, tmp_path):
    url = f"http://{server.http}/v2/models/text/generate"
    prompt, whole, pieces = run_python(tmp_path, LITELLM, url, PROMPT)
    assert whole == "".join(pieces) == text(server, prompt, max_tokens=12) != ""
    assert len(pieces) > 3


LLAMA_INDEX = """
import json, sys
from llama_index.llms.nvidia_triton import NvidiaTriton
llm = NvidiaTriton(server_url=sys.argv[1], model="text", model_name="text", tokens=12)
pieces = [each.delta for each in llm.stream_complete(sys.argv[2])]
print(json.dumps([llm.complete(sys.argv[2]).text, pieces]))
"""


def test_llama_index(server, tmp_path):
    whole, pieces = run_python(tmp_path, LLAMA_INDEX, server.grpc, PROMPT)
    # This client reads at most one response fewer than it asks for tokens.
    expected = [text(server, PROMPT, max_tokens=count) for count in (11, 12)]
    assert whole in expected and "".join(pieces) in expected and len(pieces) > 3


@pytest.mark.parametrize(
    ("backend", "streaming"),
    [("tensorrtllm", ["--streaming"]), ("vllm", ["--streaming"]), ("vllm", [])],
)
def test_genai_perf(server, tmp_path, backend, streaming):
    command = [BIN / "genai-perf", "profile", "--model=text", f"--url={server.grpc}", *streaming]
    command += [f"--backend={backend}", f"--tokenizer={MODEL}", "--request-count=4"]
    command += [f"--server-metrics-url=http://{server.metrics}/metrics"]
    command += ["--synthetic-input-tokens-mean=20", "--num-dataset-entries=4"]
    command += ["--output-tokens-mean=24", "--output-tokens-mean-deterministic"]
    env = environment(tmp_path) | {"HF_HUB_CACHE": HF_HUB_CACHE, "LD_LIBRARY_PATH": tmp_path}
    # It runs the perf_analyzer that comes with this environment's `tritonclient`.
    env["PATH"] += f":{Path(sys.executable).parent}"
    link_perf_analyzers_libraries(tmp_path)
    subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=600)
    [report] = tmp_path.glob("artifacts/*/profile_export_genai_perf.json")
    figures = json.loads(report.read_text())
    assert figures["request_count"]["avg"] == 4
    # It counts tokens by tokenising the text again, so the count is not exact. The default is 16.
    assert 20 <= figures["output_sequence_length"]["avg"] <= 28
    first, whole = (figures[name]["avg"] for name in ("time_to_first_token", "request_latency"))
    assert (first < whole) == bool(streaming)
