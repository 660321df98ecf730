"""One Subscribe call, as the server sends it. A ``Subscription`` would reconnect, and so hide what is to be checked."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from ..._process.clock import monotonic
from ..._process.signals import Condition, reentrant_lock
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.auth import Bearer
from ..._transport.connection import Connection
from ..._transport.decoding import DECODE_ERRORS, garbled
from ..._transport.transport import Transport
from ...errors import ChatError


class Frame(NamedTuple):
    """A frame without its content, of which a busy topic has too much to keep."""

    ready: bool
    message_id: str
    sequence: int
    subscription_id: str
    arrived_at: float


class WatchedStream:
    """A thread reads the stream, so that each wait for it can have a deadline. Close it when done."""

    def __init__(self, transport: Transport, topic_id: str) -> None:
        self.frames: list[Frame] = []
        self.ending: ChatError | None = None
        self._transport = transport
        self._changed = Condition(reentrant_lock())
        self._by_message_id: dict[str, Frame] = {}
        bearer = transport.endpoint.auth.bearer()
        self._connection = Connection(transport.endpoint)  # Outside `fork.gate`, as this command never forks.
        self._reader = threading.Thread(target=self._read, args=[topic_id, bearer], name="laichat-verify", daemon=True)
        self._reader.start()

    def wait(self, done: Callable[[], object]) -> None:
        """Wait until ``done()`` is true, the stream has ended or the client's timeout has passed."""
        with self._changed:
            self._changed.wait_until(lambda: done() or self.ending, monotonic() + self._transport.timeout)

    def delivery_of(self, message_id: str) -> Frame | None:
        return self._by_message_id.get(message_id)

    def deliveries(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.sequence]

    def acknowledge(self, request: pb.AcknowledgeRequest) -> pb.AcknowledgeResponse:
        """Send an ACK once, on this stream's own connection."""
        bearer = self._transport.endpoint.auth.bearer()
        return self._connection.call(rpc.Acknowledge, request, bearer, monotonic() + self._transport.timeout)

    def close(self) -> None:
        self._connection.close()
        self._reader.join(self._transport.timeout)  # Python can hang at exit while a thread is inside gRPC.

    def _read(self, topic_id: str, bearer: Bearer) -> None:
        try:
            for data in self._connection.subscribe(topic_id, bearer):
                self._add(pb.DeliveryMessage.FromString(data))
        except ChatError as error:
            self._end(error)
        except DECODE_ERRORS:
            self._end(garbled())

    def _add(self, sent: pb.DeliveryMessage) -> None:
        frame = Frame(sent.ready, sent.message.id, sent.message.sequence, sent.subscription_id, monotonic())
        with self._changed:
            self.frames.append(frame)
            self._by_message_id[frame.message_id] = frame
            self._changed.notify_all()

    def _end(self, error: ChatError) -> None:
        with self._changed:
            self.ending = error
            self._changed.notify_all()
