"""An HTTP/2 server that answers every request as a router does when it has no route to the service."""

import contextlib
import socket
import threading

_PREFACE_LENGTH = 24
_DATA, _HEADERS, _SETTINGS = 0, 1, 4
_END_STREAM = _ACK = 1
_END_HEADERS = 4

ANSWERS = {
    "404": ({":status": "404"}, b""),
    "404 with a page": ({":status": "404", "content-type": "text/plain"}, b"404 page not found\n"),
    # A router that speaks gRPC, such as Envoy, translates its 404 and adds no message.
    "404 as a gRPC status": ({":status": "200", "content-type": "application/grpc", "grpc-status": "12"}, b""),
    "404 as nginx's error page": (
        {":status": "200", "content-type": "application/grpc", "grpc-status": "12", "grpc-message": "unimplemented"},
        b"",
    ),
}


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload


def _header(name, value):
    """A literal field that is not indexed (RFC 7541, section 6.2.2)."""
    return bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()


class Router:
    def __init__(self, answer):
        headers, self._body = ANSWERS[answer]
        self._headers = b"".join(_header(*field) for field in headers.items())
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.requests = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):  # This wakes the accepting thread on Linux, and other systems refuse it.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as incoming:
            connection.sendall(_frame(_SETTINGS, 0, 0))
            incoming.read(_PREFACE_LENGTH)
            while len(head := incoming.read(9)) == 9:
                incoming.read(int.from_bytes(head[:3], "big"))
                kind, flags = head[3:5]
                if kind == _SETTINGS and not flags & _ACK:
                    connection.sendall(_frame(_SETTINGS, _ACK, 0))
                elif kind == _HEADERS:
                    self.requests += 1
                    connection.sendall(self._answer(int.from_bytes(head[5:], "big")))

    def _answer(self, stream):
        if not self._body:
            return _frame(_HEADERS, _END_HEADERS | _END_STREAM, stream, self._headers)
        return _frame(_HEADERS, _END_HEADERS, stream, self._headers) + _frame(_DATA, _END_STREAM, stream, self._body)
