"""`wingbeat lsp` with real servers: computing ahead, starting the local one, and failures."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from lsp_client import PATIENCE_SECONDS, editor, stand_in
from manual import ADDRESS, documented_settings
from servers import ROOT, TOOLS, WINGBEAT, free_ports, install, running, serve

PROGRESS = {"window": {"workDoneProgress": True}}


def computed(client, kind):
    return int(re.search(r"computed (\d+)", client.told("$/logTrace", kind)["message"])[1])


def test_the_first_suggestion_after_a_jump_finds_its_prompt_computed(tiny, tmp_path):
    text = "".join(f"value_{n} = {tmp_path.name}({n})\n" for n in range(200))
    plugin = {"editorPluginInfo": {"name": "test"}}
    with editor("--url", tiny.url, initializationOptions=plugin) as client:
        # The first contact with the server would start the same prompt a second time.
        client.told("didChangeStatus", "Normal")
        for line in (50, 150):
            at = text.index(f"\nvalue_{line}")
            client.move(tmp_path / "a.py", text[:at], text[at:])
            assert computed(client, "precompute") > 200
            client.suggestion(tmp_path / "a.py", text[:at] + " + 1", text[at:])
            assert computed(client, "suggestion") <= 64


def test_a_wrong_key_is_shown_and_never_repeated_in_a_message(tiny_flags, tmp_path):
    with serve(*tiny_flags, "--api-key=right") as server:
        with editor("--url", f"{server.url}/key/mistaken") as client:
            assert client.suggestion(tmp_path / "a.py", "x") == ""
            assert client.told("window/showMessage", "WINGBEAT_API_KEY")["type"] == 1
            assert client.suggestion(tmp_path / "a.py", "xy") == ""
            assert not re.search("showMessage|mistaken", str(client.received))
        vs_code = {"editorPluginInfo": {"name": "wingbeat-vscode"}}
        with editor("--url", server.url, initializationOptions=vs_code) as client:
            client.told("window/showMessage", "Wingbeat: Set API Key")
        with editor("--url", f"{server.url}/v1/", env={"WINGBEAT_API_KEY": "right"}) as client:
            client.suggestion(tmp_path / "a.py", "x")
            assert computed(client, "suggestion") > 0


def test_a_server_that_is_down_is_shown_and_so_is_its_return(tiny_flags, tmp_path):
    [port] = free_ports(1)
    command = [WINGBEAT, "serve", "--port", port, *tiny_flags]
    with editor("--url", f"127.0.0.1:{port}") as client:
        for text in ("x", "y"):
            assert client.suggestion(tmp_path / "a.py", "down " + text) == ""
            client.told("window/showMessage", f"cannot reach the server at http://127.0.0.1:{port}")
            with running(command, port, None, "/health"):
                client.suggestion(tmp_path / "a.py", text)
                assert computed(client, "suggestion") > 0
                client.told("window/showMessage", "ready")


def servers_on(port):
    """The ids of the processes that `wingbeat lsp` has started for this port."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if f"\0--port={port}\0" in path.read_text(errors="replace"):
                found.append(int(path.parent.name))
    return found


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def local(tmp_path):
    """The port and the environment of a local server that is this test's own."""
    [port] = free_ports(1)
    env = {
        "WINGBEAT_PORT": str(port),
        "XDG_STATE_HOME": str(tmp_path),
        "WINGBEAT_DEVICE": "cpu",
        "WINGBEAT_THREADS": "1",
        "WINGBEAT_EXIT_WHEN_IDLE": "2",
    }
    return port, env


def test_editors_share_a_server_that_restarts_and_leaves_when_they_do(local, tiny_model, tmp_path):
    port, env = local
    with (
        editor("--model", tiny_model, env=env, capabilities=PROGRESS) as first,
        editor("--model", tiny_model, env=env) as second,
    ):
        first.told("$/progress", "starting the server")
        first.told("$/progress", '"end"')
        second.suggestion(tmp_path / "a.py", "x")
        assert computed(second, "suggestion") > 0
        [started] = servers_on(port)

        os.kill(started, signal.SIGKILL)

        def has_recovered():
            first.suggestion(tmp_path / "a.py", "x")
            return "suggestion: computed" in str(first.received)

        wait_for(has_recovered)
        [restarted] = servers_on(port)
        assert restarted != started

        # A killed editor says nothing, but its end of the pipe closes.
        first.process.stdin.close()
        assert first.process.wait(PATIENCE_SECONDS) == 0
        time.sleep(2.5)
        assert servers_on(port) == [restarted]
    wait_for(lambda: servers_on(port) == [])


def test_a_server_that_keeps_dying_is_reported_and_not_started_for_ever(local, tiny_model):
    port, env = local
    with editor("--model", tiny_model, env=env, capabilities=PROGRESS) as client:
        for _ in range(2):
            client.told("$/progress", '"end"')
            [started] = servers_on(port)
            os.kill(started, signal.SIGKILL)
        client.told("window/showMessage", "the server stopped: signal: 9")
        assert servers_on(port) == []


def test_the_reason_that_the_local_server_cannot_start_is_shown(local, tmp_path):
    port, env = local
    with editor("--model", tmp_path / "no-such-model", env=env) as client:
        assert "no-such-model" in client.told("window/showMessage", "the server stopped")["message"]
        assert client.suggestion(tmp_path / "a.py", "x") == ""
        assert servers_on(port) == []


def test_a_download_that_another_editor_started_shows_its_progress(local, tmp_path):
    port, env = local
    (tmp_path / "wingbeat").mkdir()
    with open(tmp_path / f"wingbeat/server-{port}.log", "w", buffering=1) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        with editor(env=env, capabilities=PROGRESS) as client:
            for percent in (3, 60):
                message = f"downloading model.safetensors of a/b: {percent}% of 2.88 GiB"
                print(f"[2026-01-01T00:00:00Z INFO ] {message}", file=log)
                assert client.told("$/progress", message)["value"]["percentage"] == percent
                client.told("window/showMessage", message)
            assert servers_on(port) == []


def test_another_program_on_the_port_is_named_as_the_cause(local):
    port, env = local
    with (
        socket.create_server(("127.0.0.1", port)) as other,
        editor(env=env) as client,
        other.accept()[0] as connection,
    ):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        client.told("window/showMessage", "not a Wingbeat server; set WINGBEAT_PORT")


def test_another_program_on_the_port_gets_no_code(local, tmp_path):
    with stand_in() as other:
        other.about, other.suggestion = {"data": [{"owned_by": "another"}]}, "x"
        with editor("--port", other.server_port, env=local[1]) as client:
            assert client.suggestion(tmp_path / "a.py", "x") == ""
            client.told("window/showMessage", "not a Wingbeat server; set WINGBEAT_PORT")
        assert other.requests == []


def test_a_project_cannot_supply_the_local_servers_model(local, tiny_model, tmp_path):
    (tmp_path / "project/owner").mkdir(parents=True)
    (tmp_path / "project/owner/model").symlink_to(tiny_model)
    env = local[1] | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with editor("--model=owner/model", env=env, cwd=tmp_path / "project") as client:
        told = client.told("window/showMessage", "the server stopped", seconds=30)
        assert "owner/model" in told["message"]


@pytest.fixture(scope="session")
def neovim():
    install("conda_packages neovim nvim=0.12.2")
    return TOOLS / "neovim/bin/nvim"


def test_neovim_accepts_a_suggestion_with_the_documented_settings(server, neovim, tmp_path):
    settings = documented_settings()["Neovim"].replace(ADDRESS, server.url)
    (tmp_path / "init.lua").write_text(settings)
    days = '"😀", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"'
    top = f"\ufeffdays = [{days}]\r\ncopy = [{days[:-14]}"
    (tmp_path / "days.py").write_bytes(f"{top}]\r\nprint(days)\r\n".encode())
    script = ROOT / "tests/e2e/neovim/accept.lua"
    done = subprocess.run(
        [neovim, "--headless", "-u", "init.lua", "days.py", "-S", script],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": str(WINGBEAT.parent), "KEYS": 'j$iy", "Sat'},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    shown = json.loads(done.stdout)
    assert shown.startswith('urday"')
    expected = f'{top}y", "Sat{shown}]\r\nprint(days)\r\n'
    assert (tmp_path / "days.py").read_bytes().decode() == expected
