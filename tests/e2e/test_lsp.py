"""`wingbeat lsp` as an editor sees it, with a stand-in server whose answers a test chooses."""

import ssl
import subprocess

import pytest
from lsp_client import PATIENCE_SECONDS, editor, stand_in

CANCELLED = -32800
COPILOT = {"editorPluginInfo": {"name": "copilot.lua"}}


@pytest.fixture
def fake():
    with stand_in() as server:
        yield server


@pytest.fixture
def client(fake):
    with editor("--url", fake.url) as client:
        yield client


@pytest.fixture
def path(tmp_path):
    (tmp_path / ".git").mkdir()
    return tmp_path / "my файл.py"


def offering(encoding):
    return {"general": {"positionEncodings": [encoding, "utf-16"]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "before, after",
    [
        ("a = 1\r\nb = f(", ")\r\nc = 3\r\n"),
        ("\ufeffa = f(", ")\n"),
        ("# 👩‍💻\ns = '😀é漢' + f(", ") + '😀'\n"),
        ("s = '" + "é😀x" * 150_000 + "' + f(", ") + '" + "😀" * 20_000 + "'\n"),
    ],
    ids=["CRLF", "BOM", "emoji", "a line of 1 MB"],
)
def test_the_server_gets_the_text_around_the_cursor(fake, path, encoding, before, after):
    fake.suggestion = "😀, 2"
    with editor("--url", fake.url, capabilities=offering(encoding)) as client:
        assert client.capabilities["positionEncoding"] == encoding
        client.write(path, before + "wrong" + after)
        assert client.suggestion(path, before + "é", after) == "😀, 2"
    body = fake.suggestion_requests()[-1]
    assert body["filename"] == path.name
    assert (before + "é").endswith(body["input_prefix"]) and after.startswith(body["input_suffix"])
    assert len(body["input_prefix"]) >= min(len(before) + 1, 8000)
    assert len(body["input_suffix"]) >= min(len(after), 8000)


def test_only_the_start_of_a_block_asks_for_several_lines(fake, client, path):
    for before, after, is_block in [
        ("def f():", "\n", True),
        ("def f():\r\n    ", "\r\n", True),
        ("x = ", "\n", False),
        ("x = {", "}\n", False),
    ]:
        client.suggestion(path, before, after)
        body = fake.suggestion_requests()[-1]
        assert ("trim_by_indentation" in body, "stop" in body) == (is_block, not is_block), before


def test_typing_through_a_suggestion_asks_nothing_more(fake, client, path):
    fake.suggestion = "return é\r\n    pass"
    start = "def f():\r\n    "
    for typed, rest in [
        ("", "return é\n    pass"),
        ("ret", "urn é\n    pass"),
        ("re", "turn é\n    pass"),
        ("return é\r\n    ", "pass"),
    ]:
        assert client.suggestion(path, start + typed, "\r\n") == rest
    assert len(fake.suggestion_requests()) == 1
    fake.suggestion = "!"
    assert client.suggestion(path, start + "re", "\r\nthe rest has changed") == "!"
    assert client.suggestion(path, start + "rx", "\r\n") == "!"


def test_a_change_starts_the_suggestion_before_the_editor_asks(fake, client, path):
    fake.suggestion = "x"
    client.write(path, "print\n")
    client.write(path, "print()\n")
    client.told("$/logTrace", "suggestion")
    assert client.suggestion(path, "print(", ")\n") == "x"
    assert [body["input_prefix"] for body in fake.suggestion_requests()] == ["print("]


def test_a_cancelled_or_outdated_request_ends_and_stops_the_server(fake, client, path):
    fake.suggestion = None
    for text, interrupt in [
        ("a", lambda request: client.notify("$/cancelRequest", {"id": request})),
        ("ab", lambda _: client.close(path)),
        ("abc", lambda _: client.write(path, "abcd")),
    ]:
        request = client.ask(path, text)
        assert fake.began.acquire(timeout=PATIENCE_SECONDS)
        interrupt(request)
        assert client.response(request)["error"]["code"] == CANCELLED
        assert fake.hung_up.acquire(timeout=PATIENCE_SECONDS)


def test_only_an_editor_with_no_inline_completion_gets_menu_entries(fake, client, path):
    fake.suggestion = "lues:\r\n    pass"
    client.write(path, "x = 1\r\nfor 😀 in va")
    result = client.call("textDocument/completion", client.place(path, client.texts[path]))
    assert result["items"][0]["textEdit"] == {
        "range": {"start": {"line": 1, "character": 10}, "end": {"line": 1, "character": 12}},
        "newText": "values:\r\n    pass",
    }
    assert "completionProvider" in client.capabilities
    with editor(
        "--url", fake.url, capabilities={"textDocument": {"inlineCompletion": {}}}
    ) as other:
        assert "completionProvider" not in other.capabilities


def test_a_suggestion_continues_the_entry_that_vs_codes_menu_highlights(fake, client, path):
    fake.suggestion = "(x)"
    client.write(path, "y = ma\n")
    word = {"start": client.position("y = "), "end": client.position("y = ma")}
    context = {"selectedCompletionInfo": {"range": word, "text": "maximum"}}
    params = {**client.place(path, "y = ma"), "context": context}
    result = client.call("textDocument/inlineCompletion", params)
    assert result["items"] == [{"insertText": "maximum(x)", "range": word}]
    assert fake.suggestion_requests()[-1]["input_prefix"] == "y = maximum"


def test_copilots_plugins_are_signed_in_and_get_their_own_form(fake, path):
    fake.suggestion = "1, 2"
    setup = {"capabilities": offering("utf-8"), "initializationOptions": COPILOT}
    with editor("--url", fake.url, "--stdio", **setup) as client:
        assert client.capabilities["positionEncoding"] == "utf-16"
        assert client.call("checkStatus", {})["status"] == "OK"
        assert client.call("signInInitiate", {})["status"] == "AlreadySignedIn"
        assert client.told("didChangeStatus")["kind"] == "Normal"
        client.write(path, "\né = f()\n")
        [item] = client.call("getCompletions", client.place(path, "\né = f("))["completions"]
        assert (item["text"], item["displayText"]) == ("é = f(1, 2", "1, 2")
        assert item["range"] == {"start": client.position("\n"), "end": client.position("\né = f(")}
        assert client.call("notifyAccepted", {"uuid": item["uuid"]}) == "OK"


def test_bad_requests_get_errors_and_the_session_goes_on(fake, client, path):
    fake.suggestion = "x"
    for method, params, words in [
        ("textDocument/hover", {}, "does not support textDocument/hover"),
        ("textDocument/inlineCompletion", {}, "textDocument"),
        ("textDocument/inlineCompletion", client.place(path, ""), "has not opened"),
    ]:
        assert words in client.response(client.send(method, params))["error"]["message"]
    assert client.suggestion(path, "'\ud83d'\n") == "x"
    assert fake.suggestion_requests()[-1]["input_prefix"] == "'\ufffd'\n"
    assert client.call("shutdown", None) is None
    client.notify("exit", None)
    assert client.process.wait(PATIENCE_SECONDS) == 0


def test_https_needs_a_certificate_that_the_system_trusts(tmp_path, path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{request} {extensions}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with stand_in(tls) as fake:
        fake.suggestion, url = "x", fake.url.replace("http", "https")
        with editor("--url", url) as client:
            client.told("window/showMessage", "invalid peer certificate")
        with editor("--url", url, env={"SSL_CERT_FILE": str(tmp_path / "cert")}) as client:
            assert client.suggestion(path, "a") == "x"


def quoted(body):
    return [snippet["filename"] for snippet in body["input_extra"]]


def rest_at(client, fake, path, before, after):
    """Moves the cursor and waits until the prompt there has been requested with other files."""
    client.move(path, before, after)
    while not any(body["input_prefix"] == before and quoted(body) for body in fake.requests):
        client.told("$/logTrace", "precompute")


def test_other_files_stay_while_typing_and_follow_a_jump(fake, client, path):
    (path.parent / "tax.py").write_text("amount = tax_rate(country, strict=True)\n")
    (path.parent / "shapes.py").write_text("def circle_area(radius): ...\n")
    top, gap, bottom = "# tax_rate\n", "#\n" * 100, "# circle_area\n"
    rest_at(client, fake, path, top, gap + bottom)
    for typed in ["circle_area", "circle_area\n" * 20, "amount = tax_rate("]:
        client.suggestion(path, top + typed, gap + bottom)
        assert quoted(fake.suggestion_requests()[-1]) == ["tax.py"]
    prediction = fake.suggestion_requests()[-1]["prediction"]
    assert prediction["content"] == "country, strict=True)\n"
    rest_at(client, fake, path, client.texts[path], "")
    assert quoted(fake.requests[-1]) == ["shapes.py"]

    with editor("--url", fake.url, "--no-other-files") as alone:
        alone.move(path, top)
        alone.told("$/logTrace", "precompute")
        assert quoted(fake.requests[-1]) == []


@pytest.mark.parametrize("name", [".env", ".env_prod", "link.py", "account.json"])
def test_an_environment_file_or_a_key_is_never_sent(fake, client, path, name):
    fake.suggestion, text = "x", "TOKEN=hunter"
    (path.parent / ".env").write_text(text)
    (path.parent / "link.py").symlink_to(".env")
    if name == "account.json":
        text = '{"key": "-----BEGIN PRIVATE KEY-----\\n' + "hunter42" * 8
    assert client.suggestion(path.parent / name, text) == ""
    assert client.suggestion(path.parent / name, text + "2") == ""
    client.told("window/logMessage", "may hold secrets")
    assert client.suggestion(path, "TOKEN") == "x"
    assert "hunter" not in str(fake.requests)


def test_a_file_is_no_longer_quoted_once_it_is_ignored(fake, client, path):
    for name in ("private.py", "public.py"):
        (path.parent / name).write_text(f"password = '{name}'\n")
    ignore = path.parent / ".gitignore"
    client.write(ignore, "private.py\n")
    rest_at(client, fake, path, "password", "")
    assert "private.py" in quoted(fake.requests[-1])
    ignore.write_text(client.texts[ignore])
    client.notify("textDocument/didSave", {"textDocument": {"uri": ignore.as_uri()}})
    while quoted(fake.requests[-1]) != ["public.py"]:
        client.told("$/logTrace", "precompute", seconds=30)


def test_a_home_folder_behind_a_link_is_not_a_repository(fake, tmp_path):
    (tmp_path / "real/.git").mkdir(parents=True)
    (tmp_path / "home").symlink_to("real")
    with editor("--url", fake.url, env={"HOME": str(tmp_path / "home")}) as client:
        client.suggestion(tmp_path / "real/folder/a.py", "x")
    # In a repository, this would be the path from its root.
    assert fake.requests[-1]["filename"] == "a.py"


def test_a_folder_that_is_added_to_the_workspace_is_a_repository(fake, client, tmp_path):
    assert client.capabilities["workspace"]["workspaceFolders"]["changeNotifications"]
    event = {"added": [{"uri": tmp_path.as_uri()}], "removed": []}
    client.notify("workspace/didChangeWorkspaceFolders", {"event": event})
    client.suggestion(tmp_path / "folder/a.py", "x")
    assert fake.requests[-1]["filename"] == "folder/a.py"


def test_a_bad_notification_ends_nothing_and_leaves_no_wrong_text(fake, client, path):
    client.notify("$/cancelRequest", [1])
    client.write(path, "a")
    change = {"textDocument": {"uri": path.as_uri()}, "contentChanges": [{"text": None}]}
    client.notify("textDocument/didChange", change)
    client.told("window/showMessage", "cannot read the editor's textDocument/didChange", seconds=30)
    assert "error" in client.response(client.ask(path, "a"))
