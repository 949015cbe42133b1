"""An editor's side of `wingbeat lsp`, and a stand-in for the server that records its requests."""

import contextlib
import json
import os
import select
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from servers import WINGBEAT

Json = Any
PATIENCE_SECONDS = 120


class Editor:
    """Keeps each file's text as an editor would, and sends only the changes."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.texts: dict[Path, str] = {}
        self.received: list[Json] = []
        self.capabilities: Json = {}
        self._arrived = threading.Condition()
        self._last_id = 0
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self.process.stdout
        while header := self.process.stdout.readline():
            self.process.stdout.readline()
            message = json.loads(self.process.stdout.read(int(header.split(b":")[1])))
            with self._arrived:
                self.received.append(message)
                self._arrived.notify_all()

    def notify(self, method: str, params: Json, **fields: Json) -> None:
        assert self.process.stdin
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **fields}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def send(self, method: str, params: Json) -> int:
        self._last_id += 1
        self.notify(method, params, id=self._last_id)
        return self._last_id

    def take(self, is_wanted: Callable[[Json], bool], seconds: float = PATIENCE_SECONDS) -> Json:
        """Waits for the first such message, and removes it from `received`."""
        with self._arrived:
            found = self._arrived.wait_for(
                lambda: next(filter(is_wanted, self.received), None), seconds
            )
            if found is None:
                raise TimeoutError(f"no such message is among {self.received[-20:]}")
            self.received.remove(found)
            return found

    def response(self, request: int) -> Json:
        return self.take(lambda message: message.get("id") == request)

    def call(self, method: str, params: Json) -> Json:
        return self.response(self.send(method, params))["result"]

    def told(self, method: str, words: str = "", seconds: float = PATIENCE_SECONDS) -> Json:
        """Waits for a notification that has these words, and gives its parameters."""
        return self.take(
            lambda it: it.get("method") == method and words in json.dumps(it["params"]), seconds
        )["params"]

    def position(self, before: str) -> Json:
        encoding = self.capabilities["positionEncoding"]
        line = before[before.rfind("\n") + 1 :]
        width = len(line.encode()) if encoding == "utf-8" else len(line.encode("utf-16-le")) // 2
        return {"line": before.count("\n"), "character": width}

    def place(self, path: Path, before: str) -> Json:
        return {"textDocument": {"uri": path.as_uri()}, "position": self.position(before)}

    def write(self, path: Path, text: str) -> None:
        """Opens the file with this text, or changes it to this text."""
        old, self.texts[path] = self.texts.get(path), text
        document = {"uri": path.as_uri(), "version": 0}
        if old is None:
            self.notify("textDocument/didOpen", {"textDocument": {**document, "text": text}})
        elif old != text:
            start = len(os.path.commonprefix([old, text]))
            kept = len(os.path.commonprefix([old[start:][::-1], text[start:][::-1]]))
            ends = {"start": old[:start], "end": old[: len(old) - kept]}
            change = {
                "range": {name: self.position(before) for name, before in ends.items()},
                "text": text[start : len(text) - kept],
            }
            params = {"textDocument": document, "contentChanges": [change]}
            self.notify("textDocument/didChange", params)

    def close(self, path: Path) -> None:
        del self.texts[path]
        self.notify("textDocument/didClose", {"textDocument": {"uri": path.as_uri()}})

    def move(self, path: Path, before: str, after: str = "") -> None:
        self.write(path, before + after)
        self.notify("wingbeat/didMoveCursor", self.place(path, before))

    def ask(self, path: Path, before: str, after: str = "") -> int:
        self.write(path, before + after)
        return self.send("textDocument/inlineCompletion", self.place(path, before))

    def suggestion(self, path: Path, before: str, after: str = "") -> str:
        items = self.response(self.ask(path, before, after))["result"]["items"]
        here = self.position(before)
        assert all(item["range"] == {"start": here, "end": here} for item in items)
        return "".join(item["insertText"] for item in items)


@contextlib.contextmanager
def editor(
    *flags: object,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    **initialize: Json,
) -> Iterator[Editor]:
    """`wingbeat lsp FLAGS`, initialized with any other keyword arguments, and with its trace on."""
    with subprocess.Popen(
        [str(part) for part in (WINGBEAT, "lsp", *flags)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    ) as process:
        try:
            client = Editor(process)
            params = {"capabilities": {}, "trace": "messages", **initialize}
            client.capabilities = client.call("initialize", params)["capabilities"]
            client.notify("initialized", {})
            yield client
        finally:
            process.kill()


class StandIn(ThreadingHTTPServer):
    """Answers each request with `suggestion`. While that is None, it waits for the client to go."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.suggestion: str | None = ""
        # The reply to every GET.
        self.about: Json = {"data": [{"owned_by": "wingbeat"}]}
        self.requests: list[Json] = []
        self.began, self.hung_up = threading.Semaphore(0), threading.Semaphore(0)

    def suggestion_requests(self) -> list[Json]:
        return [body for body in self.requests if not body.get("precompute")]


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._reply(self.server.about)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        content = "" if body.get("precompute") else self.server.suggestion
        if content is not None:
            return self._reply({"content": content})
        self.server.began.release()
        if select.select([self.connection], [], [], PATIENCE_SECONDS)[0]:
            self.server.hung_up.release()

    def _reply(self, reply: Json) -> None:
        body = json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()


@contextlib.contextmanager
def stand_in(tls: ssl.SSLContext | None = None) -> Iterator[StandIn]:
    with StandIn(tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
