"""The model that answers is the one that was named, with the weights that were last loaded."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servers import ROOT, WINGBEAT, free_ports, oracle, serve, triton
from tensors import STREAMING, UNARY, bare_triton, client, inputs, metric, outputs, request
from wire import COMPLETIONS, call, complete, eventually

SMALL = ("--device=cpu", "--threads=1", "--kv-cache-size=16MiB")
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
PROMPT = list(range(11, 31))
HELLO = [{"role": "user", "content": "Hello"}]


def fine_tuned(model, folder, tensor):
    """A copy with the same config and tokenizer, in which one bf16 tensor is negated."""
    shutil.copytree(model, folder)
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    first, end = json.loads(data[8:start])[tensor]["data_offsets"]
    np.frombuffer(data, np.uint8)[start + first + 1 : start + end : 2] ^= 0x80
    (folder / "model.safetensors").write_bytes(data)
    return folder


def answer(server, **fields):
    """What tells two models apart: the fingerprint and the log-probabilities."""
    reply = complete(server, PROMPT, max_tokens=4, ignore_eos=True, logprobs=0, **fields)
    return reply["system_fingerprint"], tuple(reply["choices"][0]["logprobs"]["token_logprobs"])


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root, tensor = tmp_path_factory.mktemp("models"), "model.layers.{}.mlp.down_proj.weight"
    return [fine_tuned(tiny_model, root / name, tensor.format(at)) for at, name in enumerate("AB")]


@pytest.fixture(scope="module")
def both(folders):
    with serve("--model", f"code={folders[0]}", "--model", f"chat={folders[1]}", *SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def right(both):
    """The answers of A and of B, in process."""
    first, second = answer(both, model="code"), answer(both, model="chat")
    assert first[0] != second[0] and first[1] != second[1]
    return first, second


def init(*arguments):
    subprocess.run([WINGBEAT, "init", *arguments], check=True)


@pytest.fixture(scope="module")
def serving_both(folders, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    init(repository, "--model", f"code={folders[0]}", "--model", f"chat={folders[1]}", *SMALL)
    with bare_triton(repository=repository) as server:
        yield server


def test_the_proxy_finds_its_models_by_name_in_any_order(serving_both, folders, right):
    code, chat = ("--model", f"code={folders[0]}"), ("--model", f"chat={folders[1]}")
    with serve("--triton", serving_both.grpc, *chat) as proxy:
        assert answer(proxy) == right[1]
        assert call(proxy, "/v1/models/chat").json()["fingerprint"] == right[1][0]
    with serve("--triton", serving_both.grpc, *chat, *code) as proxy:
        assert (answer(proxy, model="code"), answer(proxy, model="chat")) == right
    command = [WINGBEAT, "complete", "-", *chat, *SMALL]
    texts = [
        subprocess.check_output([*command, *more], input="def f(a, b):", text=True)
        for more in ([], ["--triton", serving_both.grpc])
    ]
    assert texts[0] == texts[1]


def test_the_proxy_is_ready_while_any_of_its_models_is(serving_both, folders, right, tiny_model):
    def statuses(*models):
        with serve("--triton", serving_both.grpc, *models, ready="/health/live") as proxy:
            return [call(proxy, path).status for path in ("/health", "/health/ready")]

    absent, code = f"--model=other={tiny_model}", f"--model=code={folders[0]}"
    assert statuses(absent, code) == [503, 200] and statuses(absent) == [503, 503]


def test_a_config_may_have_one_model_here_and_one_behind_triton(
    serving_both, folders, right, tmp_path
):
    (tmp_path / "w.toml").write_text(f"""
        [[model]]
        name = "code"
        source = "{folders[0]}"
        [[model]]
        name = "chat"
        source = "{folders[1]}"
        triton = "{serving_both.grpc}"
    """)
    with serve("--config", tmp_path / "w.toml", *SMALL) as proxy:
        assert (answer(proxy, model="code"), answer(proxy, model="chat")) == right


def test_a_model_that_triton_does_not_serve_is_refused_with_both_names(
    serving_both, folders, right, tiny_model, tmp_path
):
    def refusals(model):
        with serve("--triton", serving_both.grpc, "--model", model, ready="/") as proxy:
            replies = call(proxy, "/health"), call(proxy, COMPLETIONS, {"prompt": "a"})
        return [reply.error(503)["message"] for reply in replies]

    for message in refusals(f"chat={tiny_model}"):
        assert f"chat_stream is chat=B ({right[1][0]})" in message and "chat=tiny-llama" in message
    # A proxy needs no weights. The name then tells apart models that have the same config.
    bare = tmp_path / "bare"
    shutil.copytree(folders[1], bare, ignore=shutil.ignore_patterns("*.safetensors"))
    for message in refusals(f"other={bare}"):
        assert "is code=A" in message and "other=bare" in message
    with serve("--triton", serving_both.grpc, "--model", f"chat={bare}") as proxy:
        assert answer(proxy) == right[1]
        eventually(lambda: "by its config alone" in proxy.log())


def test_a_triton_that_comes_back_with_another_model_does_not_answer_once(folders, right):
    ports = free_ports(3)
    with serve("--triton", f"127.0.0.1:{ports[0]}", "--model", folders[0], ready="/") as proxy:
        with bare_triton(model=folders[0], ports=ports):
            assert answer(proxy) == right[0]
        # The proxy still believes its last probe.
        with bare_triton(model=folders[1], ports=ports):
            refusal = call(proxy, COMPLETIONS, {"prompt": "a", "stream": True}).error(503)
            assert right[0][0] in refusal["message"] and right[1][0] in refusal["message"]


@contextlib.contextmanager
def under_load(proxy):
    """Gives the set of all answers that two clients get in the meantime. None may fail."""
    seen, done = set(), threading.Event()

    def keep_asking():
        while not done.wait(0.002):
            seen.add(answer(proxy))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            eventually(lambda: seen or clients[0].done())
            yield seen
        finally:
            done.set()
        for each in clients:
            each.result()


def reload(server):
    with client(server) as triton_client:
        for name in {model.name for model in triton_client.get_model_repository_index().models}:
            triton_client.load_model(name)


def logprobs(server, model=UNARY, version=""):
    tensors = request([PROMPT], 4, end_id=600, is_return_log_probs=True)
    with client(server) as triton_client:
        result = triton_client.infer(model, inputs(tensors), model_version=version)
    return pytest.approx(tuple(outputs(result)["output_log_probs"].ravel()), abs=1e-6)


def test_a_load_serves_new_weights_at_the_same_path_with_no_failed_request(
    folders, right, tmp_path
):
    model = shutil.copytree(folders[0], tmp_path / "model")
    init(tmp_path / "models", "--model", model, *SMALL)
    with triton("--repository", tmp_path / "models", "--", *EXPLICIT) as server:
        capacity = "wingbeat_kv_cache_capacity_tokens"
        tokens = metric(server, capacity)
        reload(server)
        assert server.log().count("M parameters") == 1, "nothing changed, so the engine stays"
        with under_load(server) as seen:
            for index in (1, 0, 1):
                shutil.copy(folders[index] / "model.safetensors", model / "upload")
                (model / "upload").rename(model / "model.safetensors")
                reload(server)
                assert answer(server) == right[index] and right[index][1] == logprobs(server)
        assert seen <= set(right) and server.log().count("M parameters") == 4
        # Three reloads later, the gauges are those of the one engine that is left.
        eventually(lambda: metric(server, "wingbeat_model_info") == 1)
        assert metric(server, "wingbeat_model_info", fingerprint=right[1][0]) == 1
        assert metric(server, capacity) == tokens


def short_config(folder, *lines):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text("\n".join(['backend: "wingbeat"', *lines]))


def model_parameter(value):
    return f'parameters {{ key: "model" value {{ string_value: "{value}" }} }}'


def test_versions_are_served_from_their_folders_side_by_side(folders, right, tmp_path):
    """One copy of each checkpoint serves the unary model and the streaming one."""
    shutil.copytree(folders[0], tmp_path / UNARY / "1")
    for name in (UNARY, STREAMING):
        short_config(tmp_path / name, "version_policy { all {} }")
    offline = {"HF_HUB_OFFLINE": "1"}
    with triton("--repository", tmp_path, *SMALL, "--", *EXPLICIT, env=offline) as server:
        with under_load(server):
            assert answer(server) == right[0]
            shutil.copytree(folders[1], tmp_path / UNARY / "2")
            (tmp_path / STREAMING / "2").mkdir()
            reload(server)
            assert answer(server) == right[1]
        assert [each[1] for each in right] == [logprobs(server, version=n) for n in "12"]
        assert server.log().count("M parameters") == 2
        flags = [f"--model={name}={tmp_path / UNARY / n}" for name, n in ["a1", "b2"]]
        with serve("--triton", server.grpc, *flags) as proxy:
            assert (answer(proxy, model="a"), answer(proxy, model="b")) == right


def test_each_way_to_put_a_checkpoint_in_a_repository(folders, right, tmp_path):
    short_config(tmp_path / UNARY, model_parameter("weights"))
    shutil.copytree(folders[0], tmp_path / UNARY / "weights")
    short_config(tmp_path / "named", 'default_model_filename: "weights"')
    shutil.copytree(folders[1], tmp_path / "named/1/weights")
    short_config(tmp_path / "outranking", model_parameter(folders[0]))
    shutil.copytree(folders[1], tmp_path / "outranking/2")
    with bare_triton(repository=tmp_path) as server:
        found = [logprobs(server, name) for name in (UNARY, "named", "outranking")]
        assert [right[0][1], right[1][1], right[1][1]] == found
        assert server.log().count("M parameters") == 2, "equal weights share an engine"


def test_a_version_folder_with_no_usable_checkpoint_fails_to_load(tmp_path):
    short_config(tmp_path / UNARY)
    (tmp_path / UNARY / "1/model.onnx").touch()
    with pytest.raises(RuntimeError, match=r"1 has no config\.json"):
        bare_triton(repository=tmp_path).__enter__()


def test_a_checkpoint_one_folder_too_deep_is_not_passed_over(folders, tmp_path):
    """`cp -r B 1` puts it there, since `init` has made `1`."""
    init(tmp_path, "--model", folders[0], *SMALL)
    shutil.copytree(folders[1], tmp_path / UNARY / "1/B")
    with pytest.raises(RuntimeError, match=r"1/B holds a checkpoint, but other weights"):
        bare_triton(repository=tmp_path).__enter__()


def test_a_change_to_one_small_tensor_of_a_large_file_is_noticed(tiny_model, tmp_path):
    """A merged LoRA is like that. The file is so large that evenly spread samples miss it."""
    base = shutil.copytree(tiny_model, tmp_path / "base")
    data = (base / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, padding = json.loads(data[8:start]), 1 << 28
    # Old checkpoints have this tensor, and the model does not read it.
    offsets = [len(data) - start, len(data) - start + padding]
    unread = {"dtype": "F32", "shape": [padding // 4], "data_offsets": offsets}
    text = json.dumps(header | {"model.layers.0.self_attn.rotary_emb.inv_freq": unread}).encode()
    small = len(text).to_bytes(8, "little") + text + data[start:]
    (base / "model.safetensors").write_bytes(small)
    merged = fine_tuned(base, tmp_path / "merged", "model.layers.1.self_attn.v_proj.weight")
    for folder in (base, merged):
        os.truncate(folder / "model.safetensors", len(small) + padding)
    init(tmp_path / "models", "--model", base, *SMALL)
    with triton("--repository", tmp_path / "models", "--", *EXPLICIT) as server:
        before = answer(server)
        with serve("--triton", server.grpc, "--model", merged, ready="/") as proxy:
            assert before[0] in call(proxy, "/health").error(503)["message"]
        (merged / "model.safetensors").rename(base / "model.safetensors")
        reload(server)
        after = answer(server)
    assert before[0] != after[0] and before[1] != after[1]


def test_a_fauxpilot_folder_may_have_a_second_version(tmp_path):
    shutil.copytree(oracle("fauxpilot") / "gptj-80-fp32-1gpu", tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / UNARY / "1", tmp_path / UNARY / "2")
    head = tmp_path / UNARY / "2/1-gpu/model.lm_head.weight.bin"
    (-np.fromfile(head, np.float32)).tofile(head)
    with open(tmp_path / UNARY / "config.pbtxt", "a") as config:
        config.write("version_policy { all {} }")
    with bare_triton(repository=tmp_path) as server:
        assert logprobs(server, version="1").expected != logprobs(server, version="2")
        assert server.log().count("M parameters") == 2


def test_a_chat_for_an_unknown_model_is_refused_where_there_are_several(both, tiny):
    body = {"model": "chta", "messages": HELLO, "input": "Hi", "max_tokens": 1, "stream": False}
    refusal = call(both, "/v1/chat/completions", body).error(404)
    assert refusal["code"] == "model_not_found" and "code, chat" in refusal["message"]
    for path in ("/api/chat", "/v1/responses", "/v1/messages", "/apply-template"):
        reply = call(both, path, body)
        assert reply.status == 404 and b"code, chat" in reply.body, path
    assert call(tiny, "/v1/chat/completions", body).status == 200
    assert call(both, "/v1/chat/completions", body | {"model": None}).status == 200
    assert complete(both, "a", model="chta", suffix="b", max_tokens=1)["model"] == "code"


def test_a_teams_repository_and_config_file_from_0_1_0_still_serve(folders, right, tmp_path):
    """`wingbeat init` of that release wrote the four Triton configs from the config file."""
    stored, repository = ROOT / "tests/data/released-0.1.0-team", tmp_path / "models"
    for name, folder in zip(["first", "second"], folders, strict=True):
        shutil.copytree(folder, tmp_path / name)
    (tmp_path / "users.txt").write_text("first key-1")
    config = shutil.copy(stored / "wingbeat.toml", tmp_path)
    for file in stored.glob("*.pbtxt"):
        (repository / file.stem / "1").mkdir(parents=True)
        text = file.read_text().replace("/FOLDER", str(tmp_path))
        (repository / file.stem / "config.pbtxt").write_text(text)

    def answers(server):
        path = "/key/key-1" + COMPLETIONS
        return [answer(server, path=path, model=name) for name in ("code", "chat")]

    with serve("--config", config) as server:
        expected = answers(server)
    assert expected[0] == right[0] and expected[1][0] == right[1][0]
    as_written = ("--", "--disable-auto-complete-config")
    with triton("--repository", repository, *as_written) as server:
        assert answers(server) == expected
        with serve("--triton", server.grpc, "--config", config) as proxy:
            assert answers(proxy) == expected
    init(repository, "--upgrade")
    for file in stored.glob("*.pbtxt"):
        assert "response_input_lengths" in (repository / file.stem / "config.pbtxt").read_text()
    # The command that wrote the repository needs no --force to write it again.
    init(repository, "--config", config)
