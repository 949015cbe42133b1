"""A proxy, a backend and a repository that do not match: in their release, or in their model."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from servers import MODEL, ROOT, WINGBEAT, free_ports, oracle, serve
from tensors import (
    STREAMING,
    UNARY,
    bare_triton,
    client,
    expected,
    generate,
    infer,
    inputs,
    request,
)
from tritonclient.utils import InferenceServerException
from wire import COMPLETIONS, call, text

AS_WRITTEN = "--disable-auto-complete-config"
# Field 3, `is_editor`, is true, and field 4, `priority`, is 2.
HINTS = bytes([3 << 3, 1, 4 << 3, 2])


@pytest.fixture(params=["0.1.0", "0.2.0"])
def released(request, tmp_path):
    """What that release wrote for `wingbeat init DIR --threads 1 --kv-cache-size 1MiB`."""
    for name in (UNARY, STREAMING):
        (tmp_path / name / "1").mkdir(parents=True)
        config = ROOT / f"tests/data/released-{request.param}/{name}.pbtxt"
        shutil.copy(config, tmp_path / name / "config.pbtxt")
    return tmp_path


def init(*arguments):
    return subprocess.run([WINGBEAT, "init", *arguments], capture_output=True, text=True)


def check_tensors(server, **more):
    run = expected("tiny-llama")["greedy"][0]
    assert generate(server, request([run["prompt"]], 40, end_id=600, **more)) == [run["tokens"]]


def with_hints():
    return {"wingbeat_fields": np.array([[HINTS]], object)}


def suggestion(proxy):
    return text(proxy, "def f(", suffix=")", max_tokens=8, ignore_eos=True)


@pytest.mark.parametrize("options", [[], [AS_WRITTEN]])
def test_a_released_repository_is_served_as_it_is(released, tiny_model, options):
    with (
        bare_triton(*options, repository=released, model=tiny_model, dtype="f32") as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
    ):
        check_tensors(server)
        check_tensors(server, **with_hints())
        assert suggestion(proxy)
        check_probes_and_events(server)
        check_an_earlier_proxys_request(server)
        assert generate_text(server).json()["text_output"] == text(proxy, "def f(", max_tokens=8)
        assert server.log().count("M parameters") == 1


def check_an_earlier_proxys_request(server):
    with pytest.raises(InferenceServerException, match="0.2.0 or earlier.*upgrade the proxy"):
        client(server).infer(UNARY, inputs(request([[0]], 1)), request_id="wingbeat-heartbeats")


def check_probes_and_events(server):
    """The documented tensors, as a client other than the proxy uses them."""
    run, yes = expected("tiny-llama")["greedy"][0], np.array([[True]])
    probed = infer(server, request([[0]], 0, is_probe=yes))
    assert list(probed) == ["bounds"] and probed["bounds"].min() > 0
    two = np.array([[2]], np.uint32)
    asked = {"is_return_events": yes, "num_top_log_probs": two, "num_prompt_top_log_probs": two}
    event = infer(server, request([run["prompt"]], 40, end_id=600, **asked))
    assert event["new_ids"].tolist() == event["new_top_ids"][:, :, 0].tolist() == [run["tokens"]]
    assert event["prompt_top_ids"].shape == (1, len(run["prompt"]) - 1, 2)
    assert event["finish_reason"].item() == b"length"


def generate_text(server, model="text"):
    body = {"text_input": "def f(", "temperature": 0, "max_tokens": 8}
    return call(replace(server, url=f"http://{server.http}"), f"/v2/models/{model}/generate", body)


def test_an_earlier_proxy_is_told_to_upgrade_by_a_new_repository_too(through_triton):
    check_an_earlier_proxys_request(through_triton)


def test_an_upgrade_keeps_all_that_a_config_says(released, tiny_model):
    config = released / UNARY / "config.pbtxt"
    own = config.read_text() + 'parameters { key: "dtype" value { string_value: "f32" } }  # ours'
    config.write_text(own)
    assert "takes no others" in init(released, "--upgrade", "--threads=2").stderr
    assert init(released, "--upgrade").stdout.count("upgraded") == 2
    assert init(released, "--upgrade").stdout.count("up to date") == 2
    assert config.read_text().startswith(own)
    with bare_triton(AS_WRITTEN, repository=released, model=tiny_model) as server:
        check_tensors(server, **with_hints())


@pytest.mark.parametrize("upgrades", [True, False], ids=["init --upgrade", "launch"])
def test_an_added_text_model_shares_its_unary_models_engine(tiny_model, tmp_path, upgrades):
    """The first model's weights are in the folder of its version 2, under a name of their own."""
    models = ["--model", f"code={tiny_model}", "--model", f"chat={oracle('tiny-editor')}"]
    assert init(tmp_path, *models, "--threads=1", "--kv-cache-size=4MiB").returncode == 0
    for name in ("text", "chat_text"):
        shutil.rmtree(tmp_path / name)
    shutil.copytree(oracle("tiny-editor"), tmp_path / UNARY / "2/weights")
    for name in (UNARY, STREAMING):
        (tmp_path / name / "2").mkdir(exist_ok=True)
        with open(tmp_path / name / "config.pbtxt", "a") as config:
            config.write('default_model_filename: "weights"')
    if upgrades:
        assert init(tmp_path, "--upgrade").stdout.count("wrote") == 2
        assert "wrote" not in init(tmp_path, "--upgrade").stdout
    with bare_triton(repository=tmp_path) as server:
        first, second = (generate_text(server, name).json() for name in ("text", "chat_text"))
        assert first["text_output"] == second["text_output"] != ""
        assert server.log().count("M parameters") == 2, "six models share two engines"


def test_no_text_model_is_added_where_the_operator_loads_the_models(released, tiny_model):
    explicit = ["--model-control-mode=explicit", "--load-model=*"]
    with bare_triton(*explicit, repository=released, model=tiny_model) as server:
        assert b"unknown model" in generate_text(server).body


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_the_command_that_wrote_a_released_repository_can_be_run_again(released, is_upgraded):
    if is_upgraded:
        assert init(released, "--upgrade").returncode == 0
    assert "--force" in init(released, "--threads=2", "--kv-cache-size=1MiB").stderr
    assert init(released, "--threads=1", "--kv-cache-size=1MiB").returncode == 0


def test_an_upgrade_leaves_fauxpilots_config_alone(tmp_path):
    assert "there is no" in init(tmp_path, "--upgrade").stderr
    (tmp_path / UNARY).mkdir()
    shutil.copy(
        oracle("fauxpilot") / "gptj-80-fp32-1gpu" / UNARY / "config.pbtxt", tmp_path / UNARY
    )
    assert "up to date" in init(tmp_path, "--upgrade").stdout
    assert list(tmp_path.iterdir()) == [tmp_path / UNARY]


def with_tokenizer(model, folder, swapped):
    """A copy whose tokenizer is written in another order, and may have two ids exchanged."""
    shutil.copytree(model, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    if swapped:
        ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, sort_keys=True))
    return folder


def test_another_model_with_as_many_tokens_is_refused(tiny_model, tmp_path):
    same = with_tokenizer(tiny_model, tmp_path / "same", swapped=False)
    other = with_tokenizer(tiny_model, tmp_path / "other", swapped=True)
    ports = free_ports(3)
    triton = ("--triton", f"127.0.0.1:{ports[0]}")
    with serve(*triton, "--model", same, ready="/") as proxy:
        with bare_triton(model=tiny_model, ports=ports):
            suggestion(proxy)
            for model, tokenizer in [(same, other), (other, same)]:
                with serve(*triton, "--model", model, "--tokenizer", tokenizer) as overridden:
                    suggestion(overridden)
        # The first request comes before any probe has seen the new model.
        with bare_triton(model=other, ports=ports):
            for reply in (call(proxy, COMPLETIONS, {"prompt": "a"}), call(proxy, "/health")):
                assert "another tokenizer" in reply.error(503)["message"]


def test_the_editors_context_follows_from_the_engine_wherever_it_runs(server):
    """SmolLM2 has 135 M parameters, and 2^40 over that is 8,175."""
    assert call(server, f"/v1/models/{MODEL}").json()["editor_context"] == 4096
    # Triton's text model logs this too, and Triton puts its lines in quotes.
    assert server.log().count("gets at most 4096 tokens (--editor-context)\n") == 1


def test_the_proxys_flag_outranks_the_backends_editor_context(through_triton):
    with serve("--triton", through_triton.grpc, "--model", MODEL, "--editor-context=300") as proxy:
        assert call(proxy, "/v1/models").json()["data"][0]["editor_context"] == 300
