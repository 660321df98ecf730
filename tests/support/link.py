"""A TCP relay on loopback that can reset, refuse, freeze, delay or throttle its connections, and counts bytes."""

import contextlib
import queue
import socket
import struct
import sys
import threading
import time

_RESET_ON_CLOSE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)  # struct linger: on, for 0 seconds.


def _wake_reader(end):
    """End the ``recv`` that another thread is blocked in. On Windows, only closing the socket does that."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            end.close()
        else:
            end.shutdown(socket.SHUT_RD)


class Link:
    def __init__(self, upstream, latency=0.0, rate=None):
        host, port = upstream.rsplit(":", 1)
        self._upstream = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._lock = threading.Lock()
        self._sockets = set()
        self._frozen = set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.latency = latency
        """Seconds in each direction, for new connections."""
        self.rate = rate
        """Bytes a second in each direction of each connection. The relay buffers the rest."""
        self.accepted = 0
        self.bytes_from_server = 0
        self.refusing = False
        self.swallowing = False
        """New connections are frozen from the start."""
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        with self._lock:
            self._frozen |= self._sockets  # A relay that is slow to wake must not carry one more call.
            for end in self._sockets:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                _wake_reader(end)  # The relay then closes with a TCP reset.

    def freeze(self):
        """Leave today's connections open, and drop all that they carry."""
        with self._lock:
            self._frozen |= self._sockets

    def open_connections(self):
        return len(self._sockets) // 2

    def close(self):
        with contextlib.suppress(OSError):  # This wakes the accepting thread on Linux, and other systems refuse it.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            self.accepted += 1
            threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._upstream) as far:
            ends = {near, far}
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self.refusing:
                    return
                self._sockets |= ends
                if self.swallowing:
                    self._frozen |= ends
            back = threading.Thread(target=self._pump, args=[far, near, True], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
            with self._lock:
                self._sockets -= ends
                self._frozen -= ends

    def _pump(self, source, sink, from_server=False):
        with contextlib.suppress(OSError):
            for chunk in (
                self._delayed(source) if self.latency or self.rate else iter(lambda: source.recv(1 << 20), b"")
            ):
                if from_server:
                    with self._lock:
                        self.bytes_from_server += len(chunk)
                if source not in self._frozen:
                    sink.sendall(chunk)
        for end in (source, sink):
            _wake_reader(end)

    def _delayed(self, source):
        in_flight = queue.SimpleQueue()
        latency = self.latency

        def receive():
            with contextlib.suppress(OSError):
                while chunk := source.recv(1 << 20):
                    in_flight.put((time.monotonic() + latency, chunk))
            in_flight.put(None)

        threading.Thread(target=receive, daemon=True).start()
        for due, chunk in iter(in_flight.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            step = int(self.rate / 50) if self.rate else len(chunk)
            for at in range(0, len(chunk), step):
                time.sleep(len(chunk[at : at + step]) / self.rate if self.rate else 0)
                yield chunk[at : at + step]
