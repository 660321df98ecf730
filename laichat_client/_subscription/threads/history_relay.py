"""What a reader does after a fork that ran no hooks: it takes its messages from History.

The child of such a fork may have read bytes from the stream's connection. TLS would notice that, but on plaintext
whole messages just go missing, and the next ACK would pass them. So, from the fork until the stream ends, each
frame only says how far to go, and History supplies the messages up to there:

    the stream brings     10  11 | fork |  14          15
    History supplies                       12 13 14    15
    the inbox gets        10  11           12 13 14    15

Going no further than the stream keeps the ACKs valid, since the server refuses one beyond what it has sent.
If there is no safe place to start from, or if the two sources disagree, the stream ends, and the machine opens another.

Reconnecting at every fork would be simpler. But a program that runs commands in a loop would then get no messages,
and each new stream could evict a subscriber that has taken over.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..._calls.paging import decode_message
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._transport.status import ErrorKind, classify
from ...errors import ChatError, MessageTooLargeError, RpcError, UnavailableError
from ..rules.events import Open
from ..rules.feed import Feed
from ..rules.frames import decode, frame_like
from .backfill import Backfill, PositionError
from .driver import Driver

_AFTER_A_FORK = "after a fork that ran no hooks"


def as_outage(error: ChatError) -> ChatError:
    """Return the error to report for a stream that has ended after such a fork.

    Missing bytes can look like a garbled message, a huge one, or a bad answer. Any of those would end the subscription,
    so report an outage instead. If the error was real, the next stream meets it again.
    """
    if not isinstance(error, (RpcError, MessageTooLargeError)):
        return error
    is_takeover = isinstance(error, RpcError) and error.code == "ABORTED"
    if is_takeover or classify(error) in (ErrorKind.OUTAGE, ErrorKind.AUTHENTICATION):
        return error
    return UnavailableError(f"the stream failed {_AFTER_A_FORK}: {error}")


class HistoryRelay:
    """Serves the rest of one stream, on its reader's thread."""

    def __init__(self, driver: Driver, feed: Feed, backfill: Backfill, open_action: Open) -> None:
        self._driver = driver
        self._feed = feed
        self._backfill = backfill
        self._open_action = open_action
        self._relayed = 0  # The inbox needs no message up to this sequence.
        self._read_ahead: Iterator[bytes] = iter(())  # The messages after that one. A backlog comes by the page.

    def run(self, frames: Iterator[bytes]) -> None:
        """Relay until the feed stops accepting this stream's messages. An error that this raises ends the stream."""
        for number, frame in enumerate(frames):
            try:
                if number == 0:
                    self._find_start()
                self._follow(decode(frame))
            except ChatError:
                # If the feed has stopped accepting, an ACK may have been rejected, and the machine needs the stream's
                # status. Raising would make it reconnect, which could evict a subscriber that has taken over.
                if self._feed.accepting:
                    raise
            if not self._feed.accepting:
                return

    def _find_start(self) -> None:
        """Decide after which sequence History takes over, and check that no restore has removed it."""
        with self._driver.lock:
            start = self._feed.safe_start()
        if start is None:
            raise UnavailableError(f"the stream's first messages may be missing {_AFTER_A_FORK}")
        self._relayed, known_id = start
        try:
            self._backfill.check_position(self._open_action, self._relayed, known_id)
        except PositionError:
            raise UnavailableError("the database was restored") from None

    def _follow(self, frame: pb.DeliveryMessage) -> None:
        """Queue History's messages up to and including the one that this frame brings."""
        feed = self._feed
        goal = frame.message
        if not goal.sequence:  # The frame has no message.
            return
        if feed.catching_up:
            with self._driver.lock:
                is_new = feed.catch_up(frame, monotonic(), after_gap=True)
                self._driver.changed.notify_all()
            if not is_new:
                return
        while feed.accepting:
            encoded = self._next_message()
            message = decode_message(encoded)
            self._relayed = message.sequence
            is_goal = message.sequence == goal.sequence and message.id == goal.id
            if message.sequence >= goal.sequence and not is_goal:
                raise _disagreement()
            self._driver.inbox.put((feed, frame_like(frame, encoded), monotonic()))
            if is_goal:
                return

    def _next_message(self) -> bytes:
        if (encoded := next(self._read_ahead, None)) is None:
            self._read_ahead = self._backfill.messages_after(self._open_action, self._relayed)
            encoded = next(self._read_ahead, None)
        if encoded is None:
            raise _disagreement()
        return encoded


def _disagreement() -> ChatError:
    return UnavailableError(f"the stream and the history disagree {_AFTER_A_FORK}")
