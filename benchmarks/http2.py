"""Just enough HTTP/2 to serve gRPC to grpcio, with replies that are encoded beforehand.

A full protocol library spends more on a call than the client under test does, which would hide the client.
"""

import asyncio
import struct

import hpack

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE = 4
PREFACE_LENGTH = 24
DEFAULT_WINDOW, LARGEST_WINDOW, FRAME_SIZE = 65_535, 2**31 - 1, 16_384


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def grpc_message(encoded):
    return struct.pack(">BI", 0, len(encoded)) + encoded


def _stateless(*headers):
    return hpack.Encoder().encode([(name, value, True) for name, value in headers], huffman=False)


RESPONSE_HEADERS = _stateless((":status", "200"), ("content-type", "application/grpc"))
TRAILERS = _stateless(("grpc-status", "0"))


class Connection(asyncio.Protocol):
    """``answer(path, request)`` returns one gRPC message, or an async iterator over runs of them."""

    def __init__(self, answer):
        self._answer = answer
        self._buffer = bytearray()
        self._skip = PREFACE_LENGTH
        self._decoder = hpack.Decoder()
        self._requests = {}
        self._senders = {}
        self._initial_window = DEFAULT_WINDOW
        self._windows = {0: DEFAULT_WINDOW}
        self._unblocked = asyncio.Event()
        self._paused = False

    def connection_made(self, transport):
        self._write = transport.write
        settings = frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, LARGEST_WINDOW))
        self._write(settings + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", LARGEST_WINDOW - DEFAULT_WINDOW)))

    def connection_lost(self, error):
        for sender in self._senders.values():
            sender.cancel()

    def pause_writing(self):
        self._paused = True

    def resume_writing(self):
        self._paused = False
        self._unblocked.set()

    def data_received(self, data):
        buffer, at = self._buffer, self._skip
        buffer += data
        while len(buffer) >= at + 9:
            head, flags, stream = struct.unpack_from(">IBI", buffer, at)
            end = at + 9 + (head >> 8)
            if len(buffer) < end:
                break
            self._on_frame(head & 0xFF, flags, stream, bytes(buffer[at + 9 : end]))
            at = end
        self._skip = max(at - len(buffer), 0)
        del buffer[:at]

    def _on_frame(self, kind, flags, stream, payload):
        if kind == HEADERS:
            self._requests[stream] = dict(self._decoder.decode(payload))[":path"], bytearray()
            self._windows[stream] = self._initial_window
        elif kind == DATA and stream in self._requests:
            path, body = self._requests[stream]
            body += payload
            # Only a call's first message is answered; the rivals' ACKs follow it on the same stream.
            if len(body) >= 5 and len(body) >= (end := 5 + int.from_bytes(body[1:5], "big")):
                del self._requests[stream]
                self._respond(stream, self._answer(path, bytes(body[5:end])))
        elif kind == WINDOW_UPDATE and stream in self._windows:
            self._windows[stream] += int.from_bytes(payload, "big")
            self._unblocked.set()
        elif kind == SETTINGS and not flags & ACK:
            window = dict(struct.iter_unpack(">HI", payload)).get(INITIAL_WINDOW_SIZE, self._initial_window)
            for open_stream in filter(None, self._windows):
                self._windows[open_stream] += window - self._initial_window
            self._initial_window = window
            self._unblocked.set()
            self._write(frame(SETTINGS, ACK, 0))
        elif kind == PING and not flags & ACK:
            self._write(frame(PING, ACK, 0, payload))
        elif kind == RST_STREAM and stream in self._senders:
            self._senders.pop(stream).cancel()

    def _respond(self, stream, reply):
        opening = frame(HEADERS, END_HEADERS, stream, RESPONSE_HEADERS)
        closing = frame(HEADERS, END_HEADERS | END_STREAM, stream, TRAILERS)
        if isinstance(reply, bytes) and len(reply) <= self._room(stream):
            self._write(opening + self._data(stream, reply) + closing)
            del self._windows[stream]
        else:
            self._senders[stream] = asyncio.ensure_future(self._send(stream, opening, reply, closing))

    async def _send(self, stream, opening, reply, closing):
        self._write(opening)
        if isinstance(reply, bytes):
            await self._send_run(stream, reply)
        else:
            async for run in reply:
                await self._send_run(stream, run)
        self._write(closing)
        del self._windows[stream], self._senders[stream]

    async def _send_run(self, stream, run):
        rest = memoryview(run)
        while rest:
            while self._paused or self._room(stream) <= 0:
                self._unblocked.clear()
                await self._unblocked.wait()
            size = min(self._room(stream), 16 * FRAME_SIZE)
            self._write(self._data(stream, rest[:size]))
            if rest := rest[size:]:
                await asyncio.sleep(0)  # Let ACKs in.

    def _room(self, stream):
        return min(self._windows[0], self._windows[stream])

    def _data(self, stream, data):
        self._windows[0] -= len(data)
        self._windows[stream] -= len(data)
        return b"".join(frame(DATA, 0, stream, data[at : at + FRAME_SIZE]) for at in range(0, len(data), FRAME_SIZE))
