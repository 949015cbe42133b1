"""A relay between the proxy and Triton, which records their gRPC calls and can go dead."""

import collections
import contextlib
import io
import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET = 0, 1, 3
END_STREAM = 1


def frames(data: bytes) -> Iterator[tuple[int, int, bytes, bytes]]:
    """The kind, flags, stream and payload of each HTTP/2 frame."""
    rest = io.BytesIO(data.removeprefix(PREFACE))
    while len(header := rest.read(9)) == 9:
        yield header[3], header[4], header[5:], rest.read(int.from_bytes(header[:3]))


def is_cancellation(call: bytes) -> bool:
    return b"cancel_ticket" in call


@dataclass
class Connection:
    asked: bytearray = field(default_factory=bytearray)
    answered: bytearray = field(default_factory=bytearray)
    works: bool = True

    def calls(self) -> dict[bytes, bytes]:
        """What the proxy has sent on each stream. It may not have reset any."""
        bodies: dict[bytes, bytes] = collections.defaultdict(bytes)
        for kind, _, stream, payload in frames(bytes(self.asked)):
            assert kind != RESET
            if kind == DATA:
                bodies[stream] += payload
        return bodies

    def ended_cleanly(self) -> bool:
        calls, answers = self.calls(), frames(bytes(self.answered))
        ended = {
            stream for kind, flags, stream, _ in answers if kind == HEADERS and flags & END_STREAM
        }
        are_single = all(len(body) == 5 + int.from_bytes(body[1:5]) for body in calls.values())
        return are_single and ended == set(calls)


@dataclass
class Relay:
    address: str
    connections: list[Connection]

    def cut(self) -> None:
        """Makes the connections so far swallow what they are sent."""
        for connection in self.connections:
            connection.works = False

    def cancellations(self) -> int:
        bodies = (body for each in self.connections for body in each.calls().values())
        return sum(is_cancellation(body) for body in bodies)

    def all_calls_ended_cleanly(self) -> bool:
        """Each carried one message, and was ended by Triton."""
        return all(connection.ended_cleanly() for connection in self.connections)


@contextlib.contextmanager
def relay(target: str) -> Iterator[Relay]:
    host, port = target.split(":")
    connections: list[Connection] = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            connections.append(connection := Connection())
            with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as far:
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    (connection.answered if ready is far else connection.asked).extend(data)
                    if connection.works:
                        other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield Relay(f"127.0.0.1:{server.server_address[1]}", connections)
        finally:
            server.shutdown()
