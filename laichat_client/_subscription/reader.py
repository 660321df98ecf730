"""A topic's reader thread. It opens the streams that the machine asks for, and feeds the inbox."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from .._process import fork
from .._process.clock import monotonic
from .._transport.auth import Bearer
from .._transport.connection import WINDOW_BYTES, Connection
from ..errors import ChatError, ClosedError, ConfigError, RpcError
from . import turns
from .backfill import Backfill, PositionError
from .driver import Driver
from .events import Open, PositionLost, Ready, StreamEnded
from .feed import Feed
from .frames import decode

_SMALLEST_WINDOW = 64 << 10


class Reader:
    def __init__(self, driver: Driver, feed: Feed) -> None:
        self.feed = feed
        self.asking_for_token = False
        """Whether it is in the token provider, before it has made a channel."""
        self._driver = driver
        self._endpoint = driver.transport.endpoint
        self._backfill = Backfill(driver, feed)

    def run(self) -> None:
        driver = self._driver
        while command := driver.next_open(self.feed):
            try:
                self._read(command)
            except PositionError as error:
                driver.dispatch(self.feed, PositionLost(command.stream, ConfigError(str(error))))
            except ChatError as error:
                if isinstance(error, ClosedError):  # The client is closing, which is a stop and no failure.
                    driver.stop()
                driver.dispatch(self.feed, StreamEnded(command.stream, error.with_traceback(None)))

    def _read(self, command: Open) -> None:
        """Read one stream. It always ends by raising."""
        bearer = self._token(command)
        # The topics share the memory that gRPC reads ahead into.
        window = max(WINDOW_BYTES // len(self._driver.feeds), _SMALLEST_WINDOW)
        with fork.gate, closing(Connection(self._endpoint, window)) as connection:
            self._driver.attach(self.feed, command, connection)
            self._backfill.check_position_early(connection, command)
            with closing(connection.subscribe(self.feed.topic.id, bearer)) as frames:
                if not decode(next(frames)).ready:
                    raise RpcError("the stream did not begin with the ready marker", "INTERNAL")
                with self._driver.lock:
                    self._driver.dispatch(self.feed, Ready(command.stream))
                    self.feed.begin_stream()
                if command.after is not None:
                    self._backfill.run(command, command.after)
                while self.feed.catching_up:
                    self._catch_up(next(frames))
                self._relay(frames)

    def _token(self, command: Open) -> Bearer:
        self.asking_for_token = True
        try:
            return self._endpoint.auth.bearer(command.reuse_token)
        finally:
            self.asking_for_token = False

    def _catch_up(self, frame: bytes) -> None:
        """Take a frame of a stream that has not reached the seam. Usually its first frame does."""
        decoded = decode(frame)
        with self._driver.lock:
            is_new = self.feed.catch_up(decoded, monotonic())
            if decoded.message.sequence == self.feed.ledger.first:
                self._driver.changed.notify_all()  # It shows the cursor, which a flush may be waiting for.
            if is_new:
                self._driver.inbox.put((self.feed, frame))

    def _relay(self, frames: Iterator[bytes]) -> None:
        feed = self.feed
        inbox = self._driver.inbox
        turn = turns.of_this_process()
        for frame in frames:
            inbox.put((feed, frame))
            if turn.holder is not feed:
                turn.take(feed)
