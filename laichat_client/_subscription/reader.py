"""A topic's reader thread. It opens the streams that the machine asks for, and feeds the inbox."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from .._calls.service import Service
from .._process import fork
from .._process.clock import monotonic
from .._transport.connection import WINDOW_BYTES, Connection
from ..errors import ChatError, ConfigError, RpcError, UnavailableError
from . import turns
from .backfill import Backfill, PositionError
from .delivery import Origin
from .driver import Driver
from .events import Open, PositionLost, Ready, StreamEnded
from .inbox import Feed, decode
from .machine import Phase

_SMALLEST_WINDOW = 64 << 10


class Reader:
    def __init__(self, driver: Driver, feed: Feed, service: Service) -> None:
        self._driver = driver
        self._feed = feed
        self._service = service
        self._transport = driver.transport
        self._backfill = Backfill(driver, feed)

    def run(self) -> None:
        while command := self._next_command():
            try:
                self._read(command)
            except PositionError as error:
                self._driver.dispatch(self._feed, PositionLost(command.stream, ConfigError(str(error))))
            except ChatError as error:
                self._driver.dispatch(self._feed, StreamEnded(command.stream, error.with_traceback(None)))

    def _next_command(self) -> Open | None:
        feed = self._feed
        with feed.lock:
            feed.reader_wakeup.wait_until(lambda: feed.to_open or feed.machine.phase is Phase.ENDED)
            command, feed.to_open = feed.to_open, None
            return None if feed.machine.phase is Phase.ENDED else command

    def _read(self, command: Open) -> None:
        """Read one stream. It always ends by raising."""
        feed = self._feed
        feed.asking_for_token = True
        try:
            bearer = self._transport.endpoint.auth.bearer(command.reuse_token)
        finally:
            feed.asking_for_token = False
        window = max(WINDOW_BYTES // len(self._driver.feeds), _SMALLEST_WINDOW)
        with fork.gate, closing(Connection(self._transport.endpoint, window)) as connection:
            with feed.lock:
                feed.require_current(command)
                feed.connection = connection
            self._backfill.check_position_early(connection, command)
            with closing(connection.subscribe(feed.topic.id, bearer)) as frames:
                if not decode(next(frames)).ready:
                    raise RpcError("the stream did not begin with the ready marker", "INTERNAL")
                self._begin(command)
                if command.after is not None:
                    self._backfill.run(command, command.after)
                self._catch_up(frames)
                self._relay(frames)

    def _begin(self, command: Open) -> None:
        feed = self._feed
        with feed.lock:
            self._driver.dispatch(feed, Ready(command.stream))
            feed.accepting, feed.bytes_out = feed.machine.delivering, feed.bytes_in
            if feed.origin.generation != feed.ledger.generation:
                feed.origin = Origin(feed, feed.ledger.generation, self._service)

    def _catch_up(self, frames: Iterator[bytes]) -> None:
        """Show frames to the ledger until the stream has reached the seam. Usually the first one has."""
        feed, ledger = self._feed, self._feed.ledger
        for frame in frames:
            decoded = decode(frame)
            sequence = decoded.message.sequence
            with feed.lock:
                if not feed.accepting:
                    return
                if not sequence:
                    continue
                feed.machine.frame_at, feed.has_received = monotonic(), True
                if not ledger.catch_up(sequence, decoded.message.id, decoded.subscription_id):
                    raise UnavailableError("the database was restored while the stream was being replaced")
                if feed.wants_marks:
                    self._driver.wake(feed)
                if sequence == ledger.first:  # It shows the cursor, which a flush may be waiting for.
                    self._driver.changed.notify_all()
                if sequence > ledger.seam:
                    self._driver.inbox.put((feed, frame))
                if ledger.joined:
                    return

    def _relay(self, frames: Iterator[bytes]) -> None:
        feed, put, turn = self._feed, self._driver.inbox.put, turns.of_this_process()
        machine = feed.machine
        for frame in frames:
            put((feed, frame))
            if turn.holder is not machine:
                turn.take(machine)
