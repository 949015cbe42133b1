"""`wingbeat pull`, `wingbeat models` and the hub client, against a stand-in for the hub."""

import json
import os
import subprocess
import time

import pytest
from hub import ID, running_hub, socks_proxy
from servers import WINGBEAT, oracle

WEIGHTS = "model.safetensors"


@pytest.fixture
def files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()}


@pytest.fixture
def hub(files):
    with running_hub() as hub:
        hub.commit(files)
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    """Runs the program with only these variables, and gives all that it printed."""

    def run(*words, status=0, **variables):
        own = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.port}"}
        environment = {"PATH": os.environ["PATH"], **own, **variables}
        done = subprocess.run(
            [WINGBEAT, *words], env=environment, input="a", capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def complete(run, model, **variables):
    flags = ["--device=cpu", "--kv-cache-size=4MiB", "--max-tokens=4", "--model", model]
    return run("complete", "-", *flags, **variables)


def stored(hub):
    return [path for path, _ in hub.requests if path.startswith("/store")]


def test_a_first_run_that_cannot_download_says_what_to_do(hub, run):
    def refused(*words, **variables):
        hub.refusals[:] = [(403, {})]
        return run(*words, status=1, **variables)

    serve = ["serve", "--port=0", "--device=cpu"]
    assert "already on this machine" not in refused(*serve)
    hub.refusals.clear()
    run("pull", ID)
    for error in (refused(*serve), refused(*serve, HF_HUB_OFFLINE="1")):
        for advice in (
            "Qwen2.5-Coder-0.5B",
            "default model",
            "--model",
            "HF_ENDPOINT",
            f"\n  {ID}",
        ):
            assert advice in error
        assert "check the name" not in error

    error = refused(*serve, "--model=owner/typo")
    assert "check the name" in error and f"\n  {ID}" in error and "default model" not in error
    for words in ([*serve, "--model"], ["pull"]):
        error = refused(*words, "qwen2.5-coder:1.5b")
        assert "`ollama pull qwen2.5-coder:1.5b`" in error and "ollama:qwen2.5-coder:1.5b" in error
    assert "Ollama" not in refused(*serve, "--model=owner/typo:Q8_0")


def test_a_pulled_model_is_listed_and_needs_no_network(hub, run, files):
    assert "holds no model" in run("models")
    assert hub.revisions["main"][:7] in run("pull", ID)
    hub.requests.clear()
    complete(run, ID)
    assert hub.requests == []
    name, size, unit, revision, folder = run("models").splitlines()[1].split()
    assert (name, revision) == (ID, "main") and os.path.isdir(folder)
    listed = float(size) * {"KiB": 1 << 10, "MiB": 1 << 20}[unit]
    assert len(files[WEIGHTS]) <= listed <= 1.01 * sum(map(len, files.values()))


def test_only_a_pull_updates_and_only_to_a_commit_that_can_be_served(hub, run, files, tmp_path):
    reference = tmp_path / "hub/models--owner--tiny/refs/main"
    run("pull", ID)
    first = hub.revisions["main"]
    unknown = json.loads(files["config.json"]) | {"model_type": "mamba"}
    hub.commit(files | {"config.json": json.dumps(unknown).encode()})
    complete(run, ID)
    assert "mamba" in run("pull", ID, status=1) and reference.read_text() == first

    latest = hub.commit(files | {"README.md": b"New words."})
    # The weights are the same, so what the store sends is not even read.
    hub.is_damaged = True
    assert f"from {first[:7]} to {latest[:7]}" in run("pull", ID)
    assert reference.read_text() == latest
    complete(run, ID, HF_HUB_OFFLINE="1")


def test_a_revision_is_a_branch_a_reference_or_a_commit(hub, run, files):
    broken = files | {"config.json": b"{"}
    commits = {name: hub.commit(files, name) for name in ("v1.0", "refs/pr/7")}
    hub.commit(broken)
    for revision in [*commits, commits["v1.0"]]:
        assert complete(run, f"{ID}@{revision}") == complete(
            run, f"{ID}@{revision}", HF_HUB_OFFLINE="1"
        )
    assert "malformed" in complete(run, ID, status=1)
    assert "404" in complete(run, f"{ID}@absent", status=1)
    assert "neither a folder nor a hub id" in complete(run, f"{ID}@../../main", status=1)


def test_a_repository_of_ggufs_gives_q8_0_or_the_one_that_is_named(hub, run):
    def fetched():
        names = {path.split("/", 6)[6] for path in stored(hub)}
        hub.requests.clear()
        return names

    whole = (oracle("gguf-files") / "gguf-qwen3/tiny.gguf").read_bytes()
    split = sorted((oracle("gguf-files") / "gguf-qwen2").glob("*.gguf"))
    parts = {f"Q4_K_M/{part.name.replace('tiny', 'm-Q4_K_M')}": part.read_bytes() for part in split}
    hub.commit({"config.json": b"{}", "m-q8_0.gguf": whole, "m-f16.gguf": whole + b"\0"} | parts)
    assert "another of Q4_K_M, F16, Q8_0" in run("pull", ID) and fetched() == {"m-q8_0.gguf"}
    hub.commit(hub.commits[hub.revisions["main"]] | {"README.md": b"New words."})
    run("pull", f"{ID}:q4_k_m")
    assert fetched() == {*parts, "m-q8_0.gguf"}
    complete(run, ID, HF_HUB_OFFLINE="1")
    assert complete(run, f"{ID}:Q4_K_M", HF_HUB_OFFLINE="1") == complete(run, split[0])
    assert "Q4_K_M, F16, Q8_0" in complete(run, f"{ID}:Q5_K_S", status=1)


def test_a_damaged_file_is_never_kept(hub, run):
    hub.is_damaged = True
    assert "SHA-256" in run("pull", ID, status=1)
    hub.is_damaged = False
    run("pull", ID)
    assert len(stored(hub)) == 2


def test_a_body_in_chunks_needs_no_length_and_is_not_kept_if_cut(hub, run):
    hub.is_chunked, hub.cuts = True, 1
    run("pull", ID)
    assert hub.cuts == 0
    complete(run, ID)


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_limit_of_rate_is_waited_out(hub, run, headers):
    hub.refusals, start = [(429, headers)], time.monotonic()
    assert "waiting 1 s" in run("pull", ID)
    assert time.monotonic() - start >= 1


def test_a_token_goes_only_to_the_hub(hub, run):
    run("pull", ID, HF_TOKEN="good")
    assert stored(hub)
    assert all((token is None) == (path in stored(hub)) for path, token in hub.requests)


def test_a_stale_token_does_not_block_a_public_model(hub, run):
    assert "refused the token" in run("pull", ID, HF_TOKEN="stale")
    hub.requests.clear()
    run("pull", ID, HF_TOKEN="good", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert {token for _, token in hub.requests} == {None}


def test_a_socks_proxy_gets_the_names_that_no_proxy_does_not_list(hub, run, tmp_path):
    with socks_proxy(hub) as (port, hosts):
        proxy = {"all_proxy": f"socks5h://127.0.0.1:{port}"}
        run("pull", ID, NO_PROXY="*", HF_HOME=str(tmp_path / "direct"), **proxy)
        assert hosts == []
        run("pull", ID, NO_PROXY="other.example, 127.0.0.1", **proxy)
        assert hosts == ["localhost"]


def test_a_proxy_that_cannot_be_used_is_not_gone_around(hub, run):
    output = run("pull", ID, status=1, HTTP_PROXY="ftp://user:secret@127.0.0.1:1")
    assert "HTTP_PROXY" in output and "secret" not in output and hub.requests == []
    with socks_proxy(hub) as (port, hosts):
        run("pull", ID, HTTP_PROXY="ftp://127.0.0.1:1", ALL_PROXY=f"socks5://127.0.0.1:{port}")
        assert len(hosts) == len(hub.requests)


def test_a_ggufs_header_is_checked_before_the_rest_is_downloaded(hub, run, tmp_path):
    header_limit = 64 << 20
    good = (oracle("gguf-files") / "gguf-gpt2/tiny.gguf").read_bytes()
    kind = good.index(b"token_embd.weight") + len(b"token_embd.weight") + 20
    files = {
        "m-Q4_K_M.gguf": good[:kind] + b"\x10" + good[kind + 1 :],
        "m-Q5_K_M.gguf": good.replace(b"gpt2", b"rwkv", 1),
        "m-Q8_0.gguf": good,
    }
    hub.commit({name: body + bytes(header_limit) for name, body in files.items()})
    for quantization, cause in [("Q4_K_M", "IQ2_XXS"), ("Q5_K_M", "rwkv")]:
        assert cause in run("pull", f"{ID}:{quantization}", status=1)
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_size > 1 << 20]
    assert hub.ranges == ["bytes=0-"] * 2
    run("pull", ID)
    resumed = int(hub.ranges[-1].removeprefix("bytes=").removesuffix("-"))
    assert len(hub.ranges) == 4 and resumed >= header_limit - 1
