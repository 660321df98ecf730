"""A TCP relay on loopback that counts the bytes which the server sends."""

import contextlib
import socket
import socketserver
import threading


class CountingRelay(socketserver.ThreadingTCPServer):
    """Use it in ``with``, and close its clients first."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), None)
        host, port = upstream.rsplit(":", 1)
        self._upstream = (host, int(port))
        self._chunks = []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fetched(self):
        return sum(self._chunks)

    def finish_request(self, near, _address):
        with socket.create_connection(self._upstream) as far:
            requests = threading.Thread(target=_pump, args=[near, far, []])
            requests.start()
            _pump(far, near, self._chunks)
            requests.join()


def _pump(source, sink, sizes):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 20):
            sizes.append(len(chunk))
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
