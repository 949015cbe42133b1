"""A GGUF serves an editor, wherever it is kept."""

import json
import subprocess

import pytest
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


def test_ollamas_store_is_read_and_listed(tmp_path):
    def keep(path, *layers):
        kinds = [f"application/vnd.ollama.image.{kind}" for kind in layers]
        manifest = tmp_path / "manifests" / path
        manifest.parent.mkdir(parents=True, exist_ok=True)
        listed = [{"mediaType": kind, "digest": f"sha256:{'ab' * 32}"} for kind in kinds]
        manifest.write_text(json.dumps({"layers": listed}))

    def run(*words):
        variables = {"OLLAMA_MODELS": str(tmp_path), "HF_HOME": str(tmp_path / "none")}
        return subprocess.run(
            [WINGBEAT, *words], env=variables, input="a", capture_output=True, text=True
        )

    def answer(model):
        return run("complete", "-", "--max-tokens=4", "--model", model, *FLAGS)

    source = oracle("gguf-files") / "gguf-qwen3/tiny.gguf"
    (tmp_path / "blobs").mkdir()
    (tmp_path / f"blobs/sha256-{'ab' * 32}").symlink_to(source)
    keep("ollama.example/library/coder/latest", "template", "model")
    keep("ollama.example/library/tuned/v1", "model", "adapter")
    keep("hub.example/owner/coder/Q8_0", "model")
    names = [line.split()[0] for line in run("models").stdout.splitlines()[1:]]
    assert names == ["ollama:hub.example/owner/coder:Q8_0", "ollama:coder:latest"]
    expected = answer(source).stdout
    assert expected and all(answer(name).stdout == expected for name in [*names, "ollama:Coder"])
    assert "LoRA" in answer("ollama:tuned:v1").stderr
    assert "wingbeat models" in answer("ollama:coder:7b").stderr
