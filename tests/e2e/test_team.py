"""Two models and two users on one server, with the real clients."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ollama
import openai
import pytest
from servers import MODEL, ROOT, TOOLS, WINGBEAT, free_ports, install, oracle, serve, triton
from tensors import metric
from wire import COMPLETIONS, ENDLESS, begin, call, eventually, metrics

USERS = "\ufeff# name key\r\nfirst key-1\r\nsecond key-2  # on leave\r\n"
HELLO = [{"role": "user", "content": "Say hello."}]
BEFORE, AFTER = "def add(a, b):\n    ", "\n\nprint(add(1, 2))\n"
INSTALL_TABBY = """
install_tabby() {
    mkdir -p "$tools/tabby" && cd "$tools/tabby" && cp "$1" . &&
        npm install --ignore-scripts --no-audit --no-fund
}
package=$root/tests/e2e/tabby/package.json
once tabby "$(sha256sum <"$package")" install_tabby "$package"
"""


def key(number):
    return {"Authorization": f"Bearer key-{number}"}


def openai_client(server, number=1):
    return openai.OpenAI(base_url=server.url + "/v1", api_key=f"key-{number}", max_retries=0)


def ollama_client(server, number=2):
    return ollama.Client(server.url, headers=key(number))


@pytest.fixture(scope="module", params=[serve, triton])
def team(request, tmp_path_factory):
    """The chat model is first, so that a request at a cursor has to be led to the other."""
    folder = tmp_path_factory.mktemp("team")
    (folder / "users.txt").write_text(USERS)
    (folder / "code").symlink_to(oracle("tiny-editor"))
    (folder / "team.toml").write_text(f"""
        users = "users.txt"
        device = "cpu"
        kv-cache-size = "256MiB"
        [[model]]
        name = "chat"
        source = "{MODEL}"
        [[model]]
        source = "code"
        editor_context = 512
        max-batch-tokens = 32
        # Tabby's agent drops a suggestion that repeats itself, as a random model's likeliest does.
        temperature = 3
    """)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config", folder / "team.toml", "--metrics-address", address, "--api-key=key-0"]
    with request.param(*flags) as server:
        server.prometheus = replace(server, url=f"http://{address}")
        server.users = folder / "users.txt"
        yield server


def test_each_model_has_its_own_flags_and_half_of_the_cache(team):
    chat, code = call(team, "/v1/models", None, key(1)).json()["data"]
    assert [(each["id"], each["editor_context"]) for each in (chat, code)] == [
        ("chat", 4096),
        ("code", 512),
    ]
    assert call(team, "/v1/models/code", None, key(1)).json()["context_length"] == 16384
    # A token takes 30 layers of 3 keys and values of 64 two-byte numbers.
    tokens = (128 << 20) // (30 * 2 * 3 * 64 * 2) // 64 * 64
    assert chat["context_length"] == tokens
    name = "wingbeat_kv_cache_capacity_tokens"
    if team.metrics:
        eventually(lambda: metric(team, name, model="chat") == tokens)
    else:
        assert metrics(team.prometheus)[f"{name} chat"] == tokens


def test_a_name_picks_a_model_and_an_unknown_one_gets_the_first_that_suits(team):
    def answering(path, **fields):
        body = {"prompt": "a", "input_prefix": "a", "messages": HELLO, "max_tokens": 1}
        return call(team, path, body | fields, key(1)).json()["model"]

    for name, expected in [("code", "code"), ("CODE:latest", "code"), (MODEL, "chat"), (7, "chat")]:
        assert answering(COMPLETIONS, model=name) == expected
    assert answering(COMPLETIONS, model="gpt-4", suffix="") == answering("/infill") == "code"
    assert answering(COMPLETIONS, prompt="<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>") == "code"
    assert answering("/v1/chat/completions") == "chat"
    assert answering("/v1/engines/copilot-codex/completions") == "code"
    assert answering(f"/v1/engines/{MODEL}/completions", model="code") == "chat"
    refused = call(team, "/v1/chat/completions", {"model": "code", "messages": HELLO}, key(1))
    assert "no chat template" in refused.error(400)["message"]


def test_two_users_get_from_two_models_at_once_what_each_gets_alone(team):
    first, second = openai_client(team), ollama_client(team)
    assert [model.id for model in first.models.list()] == ["chat", "code"]
    assert [model.model for model in second.list().models] == ["chat", "code"]

    def chat():
        fields = {"max_tokens": 24, "seed": 1, "logprobs": True}
        return first.chat.completions.create(model="chat", messages=HELLO, **fields).choices

    def suggestion():
        options = {"num_predict": 12, "seed": 1}
        return second.generate("code", BEFORE, suffix=AFTER, options=options).response

    alone = chat(), suggestion()
    with ThreadPoolExecutor() as pool:
        chatting, suggestions = pool.submit(chat), {suggestion()}
        while not chatting.done():
            suggestions.add(suggestion())
    assert (chatting.result(), *suggestions) == alone and all(alone)


def test_users_share_no_cache_and_have_their_own_counts(team):
    def cached(number, **fields):
        body = {"model": "code", "prompt": list(range(100, 200)), "max_tokens": 3} | fields
        usage = call(team, COMPLETIONS, body, key(number)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def counts():
        now = metrics(team.prometheus)
        kinds = ["requests", "prompt_tokens", "generated_tokens"]
        return [now.get(f"wingbeat_proxy_user_{kind}_total second", 0) for kind in kinds]

    before = counts()
    assert [cached(1), cached(1), cached(2), cached(2, cache_salt="first")] == [0, 99, 0, 0]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 200, 6]


def test_a_key_shows_no_other_users_counts(team):
    for number in (1, 2):
        call(team, COMPLETIONS, {"model": "code", "prompt": "a", "max_tokens": 1}, key(number))
    everything, own = metrics(team.prometheus), metrics(team, key(1))
    assert own == {name: count for name, count in everything.items() if name.endswith(" first")}
    assert len(own) == 3 and everything["wingbeat_proxy_user_requests_total second"] > 0
    totals = metrics(team, key(0))
    assert totals and not any("_user_" in name for name in totals)
    assert call(team.prometheus, COMPLETIONS, {"prompt": "a"}).status == 404
    assert call(team.prometheus, "/metrics", None, {"Host": "rebound.example"}).status == 403


def test_one_users_backlog_neither_fills_the_queue_nor_holds_up_another(team):
    def in_engine():
        names = [f"wingbeat_requests_{state}" for state in ("running", "queued")]
        if team.metrics:
            return sum(metric(team, name, model="code") for name in names)
        now = metrics(team.prometheus)
        return sum(now[f"{name} code"] for name in names)

    wide = ENDLESS | {"model": "code", "n": 256, "max_tokens": 16000}
    short = {"model": "code", "prompt": "b", "max_tokens": 4}
    with ThreadPoolExecutor() as pool, begin(team, COMPLETIONS, wide, key(1)):
        # The user's next request ranks behind all of that one, and another user's does not.
        behind = pool.submit(call, team, COMPLETIONS, short | {"n": 256}, key(1))
        eventually(lambda: in_engine() == 512)
        assert call(team, COMPLETIONS, short, key(2)).json()["usage"]["completion_tokens"] == 4
        assert "512 sequences" in call(team, COMPLETIONS, short, key(1)).error(503)["message"]
        assert call(team, COMPLETIONS, short | {"suffix": ""}, key(1)).status == 200
        assert not behind.done()
    assert behind.result().status == 200


def test_sighup_revokes_a_key_and_a_bad_file_changes_nothing(team):
    def statuses():
        return [call(team, "/v1/models", None, key(number)).status for number in (1, 2, 3)]

    def reread(text, logged):
        seen = team.log().count(logged)
        team.users.write_text(text)
        team.process.send_signal(signal.SIGHUP)
        eventually(lambda: team.log().count(logged) > seen)

    assert statuses() == [200, 200, 401]
    reread("first key-1\nthird key-3\n", "reread the users")
    assert statuses() == [200, 401, 200]
    reread("first key-1\nkey-2\n", "users.txt, line 2: expected a name and a key")
    assert statuses() == [200, 401, 200]
    reread("", "users.txt has no keys")
    assert statuses() == [200, 401, 200]
    many = "".join(f"user-{number} key-{number}\n" for number in range(2, 30_002))
    reread(many, "who have 30000 keys")
    assert statuses() == [401, 200, 200]
    reread(USERS, "reread the users")
    assert "key-" not in team.log()


def test_a_changed_users_file_is_reread_with_no_signal(tiny_flags, tmp_path):
    """Kubernetes updates a Secret by pointing a link at a new folder."""

    def publish(version):
        (tmp_path / str(version)).mkdir()
        (tmp_path / f"{version}/users.txt").write_text(f"first key-{version}\n")
        (tmp_path / "next").symlink_to(str(version))
        (tmp_path / "next").replace(tmp_path / "data")

    publish(1)
    (tmp_path / "users.txt").symlink_to("data/users.txt")
    with serve(*tiny_flags, "--users", tmp_path / "users.txt") as server:
        assert call(server, "/v1/models", None, key(1)).status == 200
        publish(2)
        eventually(lambda: call(server, "/v1/models", None, key(2)).status == 200)
        assert call(server, "/v1/models", None, key(1)).status == 401
        assert [call(server, f"/health/{kind}").status for kind in ("live", "ready")] == [200, 200]


def test_the_log_explains_a_refusal_with_no_key_or_code_and_at_a_bounded_rate(team):
    forwarded = {"X-Forwarded-For": "10.1.2.3"}
    call(team, "/key/key-2/infill", {"input_prefix": "secret_code", "top_p": 2}, forwarded)
    call(team, "/v1/key/key-1/completions", {}, forwarded)
    for _ in range(30):
        call(team, "/key-1/v1/completion", {}, key(1) | forwarded)
    call(team, "/v1/models", {}, key(1) | forwarded)
    eventually(lambda: "POST /v1/models with 405" in team.log())
    client = "10.1.2.3 through 127.0.0.1"
    assert f"refused POST /infill with 400 for second at {client}: top_p: must be" in team.log()
    assert f"POST /v1/key/***/completions with 401 for no user at {client}: the API" in team.log()
    assert team.log().count("POST /***/v1/completion with 404 for first") == 10
    assert "secret_code" not in team.log() and "key-" not in team.log()


def test_ollamas_client_chats_and_generates(team):
    client, options = ollama_client(team), {"temperature": 0, "num_predict": 12}
    fields = {"model": "chat", "messages": HELLO, "temperature": 0, "max_tokens": 12}
    expected = openai_client(team).chat.completions.create(**fields)
    text = expected.choices[0].message.content
    whole = client.chat("chat:latest", HELLO, options=options)
    assert (whole.model, whole.message.content, whole.done) == ("chat", text, True)
    assert (whole.prompt_eval_count, whole.eval_count) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )
    parts = list(client.chat("chat", HELLO, options=options, stream=True))
    assert "".join(part.message.content for part in parts) == text
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert client.generate("chat", "Say hello.", options=options).response == text

    fields = {"prompt": BEFORE, "temperature": 0, "max_tokens": 12}
    for model, own, theirs in [
        ("chat", {}, {"raw": True}),
        ("code", {}, {}),
        ("code", {"suffix": AFTER}, {"suffix": AFTER}),
        ("code", {"suffix": ""}, {"suffix": ""}),
        ("code", {}, {"suffix": "", "template": "", "system": ""}),
    ]:
        [choice] = openai_client(team).completions.create(model=model, **fields, **own).choices
        parts = list(client.generate(model, BEFORE, options=options, stream=True, **theirs))
        assert "".join(part.response for part in parts) == choice.text
        assert parts[-1].done_reason == choice.finish_reason


def test_ollamas_client_learns_of_the_models_and_of_its_mistakes(team):
    client = ollama_client(team)
    assert (
        ".Suffix" in client.show("code").template and "insert" in client.show("code").capabilities
    )
    assert ".Suffix" not in client.show("chat").template
    assert client.show("code").modelinfo["llama.context_length"] == 16384
    assert len(client.ps().models) == 2
    assert call(team, "/api/version", None, key(1)).json()["version"].count(".") == 2
    assert client.generate("code").done_reason == client.chat("chat").done_reason == "load"
    assert [part.done for part in client.generate("code", stream=True)] == [True]
    for attempt, status, cause in [
        (lambda: ollama_client(team, 9).list(), 401, "the API key"),
        (lambda: client.generate("code", "a", options={"top_p": 2}), 400, "top_p: must be"),
        (lambda: client.generate("code", "a", template="{{ .Prompt }}"), 400, "template: is not"),
        (lambda: client.embed("code", "a"), 501, "Wingbeat does not compute embeddings"),
    ]:
        with pytest.raises(ollama.ResponseError) as raised:
            attempt()
        assert raised.value.status_code == status and raised.value.error.startswith(cause)


def test_tabbys_agent_gets_a_suggestion_and_its_events_are_counted(team, tmp_path):
    install(INSTALL_TABBY)
    env = {"PATH": os.environ["PATH"], "HOME": tmp_path, "NODE_PATH": TOOLS / "tabby/node_modules"}
    command = ["node", ROOT / "tests/e2e/tabby/suggest.cjs", team.url, "key-1", BEFORE, AFTER]
    # The agent sends no seed, and it drops some of what a random model can draw.
    attempts = (subprocess.check_output(command, env=env, timeout=120) for _ in range(4))
    found = next(filter(None, map(json.loads, attempts)))
    assert found["status"] == "ready" and found["text"].strip()
    assert (found["health"]["model"], found["health"]["chat_model"]) == ("code", "chat")
    counts = metrics(team.prometheus)
    for event in ("shown", "accepted"):
        assert counts[f"wingbeat_proxy_suggestions_total {event}"] == 1


def test_tabbys_segments_are_a_cursor_with_other_files(team):
    def used(path, body):
        name = "wingbeat_proxy_user_prompt_tokens_total second"
        before = metrics(team, key(2)).get(name, 0)
        reply = call(team, path, body | {"temperature": 0, "max_tokens": 2}, key(2)).json()
        return metrics(team, key(2))[name] - before, reply

    segments = {"prefix": BEFORE, "suffix": AFTER}
    segments["declarations"] = [{"filepath": "a.py", "body": "def sub(a, b): ..."}]
    tokens, reply = used(COMPLETIONS, {"language": "python", "segments": segments})
    extra = [{"filename": "a.py", "text": "def sub(a, b): ..."}]
    same = used("/infill", {"input_prefix": BEFORE, "input_suffix": AFTER, "input_extra": extra})
    assert (tokens, reply["choices"]) == (same[0], [{"index": 0, "text": same[1]["content"]}])


def test_repeated_flags_and_init_give_triton_the_same_models(tiny_model, tmp_path):
    def texts(server):
        body = {"prompt": "def", "temperature": 0, "max_tokens": 4}
        replies = [call(server, COMPLETIONS, body | {"model": name}).json() for name in names]
        return [(reply["model"], reply["choices"][0]["text"]) for reply in replies]

    names = ["tiny-llama", "owner/code:1b"]
    flags = ["--model", tiny_model, "--model", f"{names[1]}={oracle('tiny-editor')}", "--threads=1"]
    with serve(*flags) as server:
        expected = texts(server)
    assert [name for name, _ in expected] == names and expected[0][1] != expected[1][1]
    subprocess.run([WINGBEAT, "init", tmp_path, *flags], check=True)
    folders = ["fastertransformer", "fastertransformer_stream", "owner-code-1b"]
    others = ["owner-code-1b_stream", "owner-code-1b_text", "text"]
    assert sorted(os.listdir(tmp_path)) == folders + others
    with triton(*flags) as server:
        assert texts(server) == expected
    with triton("--repository", tmp_path) as server:
        assert texts(server) == expected
        with serve("--triton", server.grpc, *flags) as proxy:
            assert texts(proxy) == expected
    subprocess.run([WINGBEAT, "init", tmp_path, "--force", *flags[:2]], check=True)
    assert sorted(os.listdir(tmp_path)) == [*folders[:2], "text"]


def test_models_whose_gpus_overlap_are_refused(tiny_model, tmp_path):
    table = '[[model]]\nname = "{}"\nsource = "{}"\ndevice = "{}"\n'.format
    config = tmp_path / "wingbeat.toml"
    config.write_text(table("a", tiny_model, "cuda:0") + table("b", tiny_model, "cuda:0,1"))
    command = [WINGBEAT, "init", tmp_path / "repository", "--config", config]
    refusal = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refusal.returncode != 0 and "would meet on one GPU" in refusal.stderr
