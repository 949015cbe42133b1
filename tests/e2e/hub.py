"""A stand-in for the hub, its file store and a SOCKS5 proxy, all on loopback."""

import contextlib
import hashlib
import json
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

ID = "owner/tiny"
LARGE_BYTES = 100_000


@dataclass
class Hub:
    """Like the real one, it sends each large file on to a store, which has another host name."""

    port: int = 0
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)
    # Each request's path and its Authorization header.
    requests: list[tuple[str, str | None]] = field(default_factory=list)
    # The Range header of each request to the store.
    ranges: list[str] = field(default_factory=list)
    # The status and the headers of the next replies.
    refusals: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    is_chunked: bool = False
    # How many of the next replies with tokenizer.json are cut inside their chunk.
    cuts: int = 0
    is_damaged: bool = False

    def commit(self, files: dict[str, bytes], revision: str = "main") -> str:
        name = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name], self.revisions[revision] = files, name
        return name

    def answer(self, path: str, token: str | None) -> tuple[int, dict[str, str], bytes]:
        self.requests.append((path, token))
        if self.refusals:
            return *self.refusals.pop(0), b""
        if token not in (None, "Bearer good"):
            return 401, {}, b""
        if (revision := path.removeprefix(f"/api/models/{ID}/revision/")) != path:
            commit = self.revisions.get(unquote(revision), revision)
            names = [{"rfilename": name} for name in self.commits.get(commit, ())]
            return (
                200 if names else 404,
                {},
                json.dumps({"sha": commit, "siblings": names}).encode(),
            )
        commit, name = path.removeprefix("/store").removeprefix(f"/{ID}/resolve/").split("/", 1)
        body = self.commits[commit][name]
        if path.startswith("/store"):
            return 200, {"ETag": f'"{"0" * 64}"'}, body[::-1] if self.is_damaged else body
        if len(body) < LARGE_BYTES:
            return 200, {}, body
        location = f"http://localhost:{self.port}/store{path}"
        return 302, {"Location": location, "X-Linked-Etag": hashlib.sha256(body).hexdigest()}, b""


@contextlib.contextmanager
def in_background(server: socketserver.TCPServer) -> Iterator[int]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def running_hub() -> Iterator[Hub]:
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            status, headers, body = hub.answer(self.path, self.headers["Authorization"])
            if self.path.startswith("/store"):
                hub.ranges.append(self.headers["Range"])
            if hub.is_chunked and body:
                headers |= {"Transfer-Encoding": "chunked"}
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
                if hub.cuts and self.path.endswith("tokenizer.json"):
                    body, hub.cuts = body[: len(body) // 2], hub.cuts - 1
            else:
                headers |= {"Content-Length": str(len(body))}
            self.send_response_only(status)
            for name, value in (headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    with in_background(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as hub.port:
        yield hub


@contextlib.contextmanager
def socks_proxy(hub: Hub) -> Iterator[tuple[int, list[str]]]:
    """Leads every host to `hub`. Gives its port, and the host names that it was asked for."""
    hosts = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            self.rfile.read(self.rfile.read(2)[1])
            self.wfile.write(b"\5\0")
            is_name = self.rfile.read(4)[3] == 3
            address = self.rfile.read((self.rfile.read(1)[0] if is_name else 4) + 2)
            hosts.append(address[:-2].decode() if is_name else socket.inet_ntoa(address[:-2]))
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            with socket.create_connection(("127.0.0.1", hub.port)) as upstream:
                upstream.sendall(b"".join(iter(self.rfile.readline, b"\r\n")) + b"\r\n")
                self.wfile.write(upstream.makefile("rb").read())

    with in_background(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as port:
        yield port, hosts
