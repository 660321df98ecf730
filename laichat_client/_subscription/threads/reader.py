"""A topic's reader thread. It opens each stream that the machine asks for, and puts its frames into the inbox.

Each stream has a connection of its own. The reader decides nothing about reconnecting: it reports how the stream ended,
and waits for the next ``Open``. It closes the connection of a stream that has ended. To cancel a stream that has not,
a driver thread closes the connection, which makes the reader's iterator raise. Closing twice is harmless.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from ..._process import fork
from ..._process.clock import monotonic
from ..._process.fork_watch import ForkWatch, watch_for_forks
from ..._transport.auth import Bearer
from ..._transport.connection import WINDOW_BYTES, Connection
from ...errors import ChatError, ClosedError, ConfigError, RpcError
from ..rules.events import Open, PositionLost, Ready, StreamEnded
from ..rules.feed import Feed
from ..rules.frames import decode
from . import reader_turns
from .backfill import Backfill, PositionError
from .driver import Driver
from .history_relay import HistoryRelay, as_outage

_SMALLEST_WINDOW = 64 << 10
# Asking the kernel about forks for every frame would slow a backlog by over a tenth. So ask at most once in this many
# seconds. A child needs longer than that to start gRPC's threads, so it cannot have taken any bytes from before a frame
# that arrives so soon after the last check.
_LOOK_INTERVAL = 50e-6


class Reader:
    def __init__(self, driver: Driver, feed: Feed) -> None:
        self.feed = feed
        self._driver = driver
        self._streams = driver.streams
        self._endpoint = driver.transport.endpoint
        self._backfill = Backfill(driver, feed)

    def run(self) -> None:
        try:
            self._read_streams()
        finally:
            reader_turns.of_this_process().forget(self.feed)

    def _read_streams(self) -> None:
        driver = self._driver
        while open_action := self._streams.next_open(self.feed):
            try:
                self._read(open_action)
            except PositionError as error:
                driver.dispatch(self.feed, PositionLost(open_action.stream, ConfigError(str(error))))
            except ChatError as error:
                if isinstance(error, ClosedError):  # The client is closing, which is a stop and no failure.
                    driver.stop()
                driver.dispatch(self.feed, StreamEnded(open_action.stream, error.with_traceback(None)))

    def _read(self, open_action: Open) -> None:
        """Read one stream, and raise the error that ended it. Even an orderly end is an ``UnavailableError``."""
        bearer = self._token(open_action)
        # gRPC reads ahead of us by this many bytes. Divide its allowance among the topics, to bound the total.
        window = max(WINDOW_BYTES // len(self._driver.feeds), _SMALLEST_WINDOW)
        with fork.gate, closing(Connection(self._endpoint, window)) as connection:
            self._streams.attach(self.feed, open_action, connection)
            # Start to watch before the connection dials, since any later fork copies its socket.
            # TLS needs no watch: it ends a connection from which bytes are missing.
            watch = None if self._endpoint.tls else watch_for_forks()
            try:
                self._backfill.check_position_early(connection, open_action)
                with closing(connection.subscribe(self.feed.topic.id, bearer)) as frames:
                    self._read_frames(frames, open_action, watch)
            except ChatError as error:
                if watch and watch.has_forked():
                    raise as_outage(error.with_traceback(None)) from None
                raise

    def _read_frames(self, frames: Iterator[bytes], open_action: Open, watch: ForkWatch | None) -> None:
        """Read the ready marker, backfill if there is a position, and then queue frames until the stream ends."""
        if not decode(next(frames)).ready:
            raise RpcError("the stream did not begin with the ready marker", "INTERNAL")
        # Keep the lock across both calls, so that no other thread sees a delivering machine with a feed that is not.
        with self._driver.lock:
            self._driver.dispatch(self.feed, Ready(open_action.stream))
            self.feed.begin_stream()
        if open_action.after is not None:
            self._backfill.run(open_action, open_action.after)
        # This returns only after a fork that ran no hooks. For most streams it is the last step, and ends by raising.
        first_after_fork = self._queue_until_fork(frames, watch)
        HistoryRelay(self._driver, self.feed, self._backfill, open_action).run(chain([first_after_fork], frames))
        self._queue_until_fork(frames, watch=None)  # The feed discards these. Only the stream's status is left to read.

    def _token(self, open_action: Open) -> Bearer:
        """Get the stream's token. A fork does not wait for a reader that is in here; see ``Driver``."""
        self._streams.in_token_provider.add(self.feed)
        try:
            return self._endpoint.auth.bearer(open_action.reuse_token)
        finally:
            self._streams.in_token_provider.discard(self.feed)

    def _queue_until_fork(self, frames: Iterator[bytes], watch: ForkWatch | None) -> bytes:
        """The reader's main loop: put frames into the inbox until the stream ends, which raises.

        After a fork that ran no hooks, return the next frame instead, since some may be missing before it.
        """
        feed = self.feed
        inbox = self._driver.inbox
        turn = reader_turns.of_this_process()
        catching_up = feed.catching_up
        look_at = 0.0
        for frame in frames:
            now = monotonic()
            if watch and now >= look_at:
                if watch.has_forked():
                    return frame
                look_at = now + _LOOK_INTERVAL
            if catching_up:
                self._catch_up(frame, now)
                catching_up = feed.catching_up
                continue
            inbox.put((feed, frame, now))
            if turn.holder is not feed:
                turn.take(feed)
        raise AssertionError("a stream ends by raising")

    def _catch_up(self, frame: bytes, now: float) -> None:
        """Handle a frame of a stream that has not reached the seam. Usually only the first frame comes here."""
        decoded = decode(frame)
        with self._driver.lock:
            is_new = self.feed.catch_up(decoded, now)
            if decoded.message.sequence == self.feed.ledger.stream_first:
                # The first frame shows where the cursor is, and a flush may be waiting to learn that.
                self._driver.changed.notify_all()
            if is_new:
                self._driver.inbox.put((self.feed, frame, now))
