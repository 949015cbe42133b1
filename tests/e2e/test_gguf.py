"""A GGUF serves an editor, wherever it is kept."""

import hashlib
import json
import subprocess

import pytest
from scripted import write_scripted
from servers import WINGBEAT, oracle, serve, triton
from wire import call, complete

FLAGS = ("--device=cpu", "--threads=1", "--kv-cache-size=4MiB")


@pytest.fixture(scope="module")
def gguf():
    """The first of two parts, with every quantised type."""
    return oracle("gguf-files") / "gguf-qwen2/tiny-00001-of-00002.gguf"


def suggestion(server):
    reply = complete(server, "def total(xs):\n    retu", suffix="\n", logprobs=0, ignore_eos=True)
    return reply["choices"]


def test_it_gives_an_editor_the_same_in_process_and_through_triton(gguf, tmp_path):
    with serve("--model", gguf, *FLAGS) as server:
        expected = suggestion(server)
        assert expected[0]["text"] and "1 threads, int" in server.log()
        assert call(server, "/v1/models/m").json()["fill_in_the_middle"].startswith("Qwen")
    # As in the hub cache, each part is a link to a file of another name.
    for part in gguf.parent.glob("*.gguf"):
        (tmp_path / part.name.replace("tiny", "linked")).symlink_to(part)
    init = [WINGBEAT, "init", "repository", "--model", "linked-00001-of-00002.gguf", *FLAGS]
    subprocess.run(init, cwd=tmp_path, check=True)
    with triton("--repository", tmp_path / "repository") as server:
        assert suggestion(server) == expected


def keep(store, path, **layers):
    """Puts a model with these layers in a store of Ollama's."""
    manifest, listed = store / "manifests" / path, []
    for folder in (manifest.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        digest, kind = hashlib.sha256(content).hexdigest(), f"application/vnd.ollama.image.{kind}"
        (store / f"blobs/sha256-{digest}").write_bytes(content)
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"layers": listed}))


@pytest.mark.parametrize("start", [serve, triton])
def test_a_model_file_brings_its_own_settings(start, tmp_path):
    source = oracle("gguf-files") / "gguf-qwen2-iq3/tiny.gguf"
    model, home = source.read_bytes(), "ollama.example/library"
    params = json.dumps({"temperature": 1.5, "presence_penalty": 1, "stop": ["e"], "num_ctx": 9})
    keep(tmp_path, f"{home}/tuned/v1", model=model, params=params.encode(), system=b"Be brief.")
    plain = (oracle("gguf-files") / "gguf-gpt2/tiny.gguf").read_bytes()
    plain = plain.replace(b"tokenizer.chat_template", b"tokenizer.none_template")
    keep(tmp_path, f"{home}/plain/v1", model=plain, template=b"{{ .System }} {{ .Prompt }}")
    models = [f"file={source}", "tuned=ollama:tuned:v1", "plain=ollama:plain:v1"]
    (tmp_path / "models.toml").write_text(f"model = {json.dumps(models)}")
    flags = ["--config", tmp_path / "models.toml", *FLAGS[:2], "--kv-cache-size=16MiB"]

    def answers(model, **fields):
        body = {"model": model, "prompt": "def", "max_tokens": 40, "n": 8, "seed": 1}
        return call(server, "/v1/completions", body | fields).json()["choices"]

    def prompt(*roles):
        messages = [{"role": role, "content": "Hi"} for role in roles]
        return call(server, "/apply-template", {"model": "tuned", "messages": messages}).json()

    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    own = {"temperature": 0.75, "top_k": 20, "min_p": 0.125, "repetition_penalty": 1.25}
    tuned = own | {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 1, "stop": "e"}
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    with start(*flags, env={"OLLAMA_MODELS": str(tmp_path)}) as server:
        assert answers("file") == answers("file", **off | own) != answers("file", **off)
        assert answers("tuned") == answers("file", **tuned) != answers("tuned", stop="never")
        assert answers("plain") == answers("plain", **off | usual) != answers("plain", **off)
        assert "Be brief." in prompt("user")["prompt"]
        assert "Be brief." not in prompt("system", "user")["prompt"]
        assert "plain:v1 has only Ollama's own chat template" in server.log()
        props = call(server, "/props?model=plain").json()
        assert (props["model_alias"], props["chat_template"]) == ("plain", "")


def test_a_models_own_stops_cut_neither_its_thoughts_nor_its_calls(tmp_path):
    # The folder's tokenizer has a template with thoughts and tools, and a token for each piece.
    pieces = ["<think>", "END"]
    write_scripted(tmp_path / "text", {"answer": pieces})
    ids = json.loads((tmp_path / "text/tokenizer.json").read_text())["model"]["vocab"]
    model = (oracle("gguf-files") / "gguf-qwen3/tiny.gguf").read_bytes()
    params = json.dumps({"stop": pieces}).encode()
    keep(tmp_path, "ollama.example/library/imported/latest", model=model, params=params)

    def ending(piece, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
        body["logit_bias"] = {ids[piece]: 1000}
        reply = call(server, "/v1/messages", body | fields).json()
        return reply["stop_reason"], reply["usage"]["output_tokens"]

    flags = ["--model=ollama:imported", "--tokenizer", tmp_path / "text", *FLAGS]
    with serve(*flags, env={"OLLAMA_MODELS": str(tmp_path)}) as server:
        assert ending("END") == ("end_turn", 1)
        assert ending("<think>") == ending("END", tools=[{"name": "run"}]) == ("max_tokens", 3)
        assert ending("<think>", stop_sequences=["<think>"]) == ("stop_sequence", 1)


def test_ollamas_store_is_read_and_listed(tmp_path):
    def run(*words):
        variables = {"OLLAMA_MODELS": str(tmp_path), "HF_HOME": str(tmp_path / "none")}
        variables["HF_HUB_OFFLINE"] = "1"
        return subprocess.run(
            [WINGBEAT, *words], env=variables, input="a", capture_output=True, text=True
        )

    def answer(model):
        return run("complete", "-", "--max-tokens=4", "--model", model, *FLAGS)

    source = oracle("gguf-files") / "gguf-qwen3/tiny.gguf"
    model = source.read_bytes()
    keep(tmp_path, "ollama.example/library/coder/latest", template=b"{{ .Prompt }}", model=model)
    keep(tmp_path, "ollama.example/library/tuned/v1", model=model, adapter=b"")
    keep(tmp_path, "hub.example/owner/coder/Q8_0", model=model)
    names = [line.split()[0] for line in run("models").stdout.splitlines()[1:]]
    assert names == ["ollama:hub.example/owner/coder:Q8_0", "ollama:coder:latest"]
    expected = answer(source).stdout
    assert expected and all(answer(name).stdout == expected for name in [*names, "ollama:Coder"])
    assert "an Ollama model; name it as ollama:coder\n" in answer("coder").stderr
    assert "LoRA" in answer("ollama:tuned:v1").stderr
    assert "wingbeat models" in answer("ollama:coder:7b").stderr
