"""Where the driver and the readers meet: the stream that each reader is to open next, and the one that it has open."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..._process import fork
from ..._process.signals import Condition
from ..._transport.connection import Connection
from ..._transport.transport import Transport
from ..rules.events import Open
from ..rules.feed import Feed
from .inbox import Inbox
from .stream_calls import StreamCalls


class Streams:
    def __init__(self, transport: Transport, inbox: Inbox, changed: Condition) -> None:
        self.calls: dict[Feed, StreamCalls] = {}
        """What sends each topic's ACKs and probes, from when its reader has a connection until ``cancel``."""
        self.in_token_provider: set[Feed] = set()
        """The topics whose reader is getting a token, and so has no connection yet. Readers write it unlocked."""
        self.cancelling = 0
        """How many cancelled streams still have a connection to close. A fork waits for this to reach 0."""
        self._transport = transport
        self._inbox = inbox
        self._changed = changed
        self._to_open: dict[Feed, Open] = {}

    # For the readers

    def next_open(self, feed: Feed) -> Open | None:
        """Block until the machine wants a stream. Return ``None`` once the topic has ended."""
        with self._inbox.lock:
            self._inbox.reader_wakeups[feed].wait_until(lambda: feed in self._to_open or feed.ended)
            return None if feed.ended else self._to_open.pop(feed)

    def attach(self, feed: Feed, open_action: Open, connection: Connection) -> None:
        """Record the connection of a new stream, or raise if the machine has cancelled that stream already."""
        with self._inbox.lock:
            feed.require_current(open_action)
            self.calls[feed] = StreamCalls(self._transport, feed.topic.id, connection)

    # For the driver, which holds the lock

    def open(self, feed: Feed, open_action: Open) -> None:
        self._to_open[feed] = open_action
        self._inbox.wake_reader(feed)

    def cancel(self, feed: Feed, silent: bool) -> Callable[[], None]:
        """Forget the topic's stream, and return the work of closing its connection, to be run without the lock."""
        self.cancelling += 1
        return partial(self._close, self.calls.pop(feed).connection, silent)

    def _close(self, connection: Connection, silent: bool) -> None:
        with fork.gate:
            if silent:  # What silenced this connection has probably silenced the client's shared one too.
                self._transport.retire_connections()
            connection.close()
        with self._inbox.lock:
            self.cancelling -= 1
            self._changed.notify_all()
