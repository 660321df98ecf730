"""A topic's reader thread. It opens the streams that the machine asks for, and feeds the inbox."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import closing

from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport import fork, paging
from .._transport.clock import monotonic
from .._transport.connection import WINDOW_BYTES, Connection
from .._transport.retry import retry, sleep_until
from .._transport.status import ErrorKind, classify
from ..errors import ChatError, ConfigError, NotFoundError, RpcError, UnavailableError
from ..models import Message
from . import turns
from .delivery import Origin, Responder
from .driver import Driver
from .events import Backfilled, Event, Open, PositionLost, Ready, StreamEnded
from .inbox import Feed, decode
from .machine import Phase

_SMALLEST_WINDOW = _SMALLEST_PAGE = 64 << 10
_REPLAY = pb.DeliveryMessage(replay=True).SerializeToString()


@functools.lru_cache(4096)
def _replay_header(size: int) -> bytes:
    """Return what turns an encoded message of this size into a frame. Protobuf takes fields in any order."""
    return _REPLAY + pb.RawDeliveryMessage(message=bytes(size)).SerializeToString()[:-size]


class Reader:
    def __init__(self, driver: Driver, feed: Feed, responder: Callable[[Message], Responder]) -> None:
        self._driver = driver
        self._feed = feed
        self._responder = responder
        self._transport = driver.transport

    def run(self) -> None:
        while command := self._next_command():
            try:
                ending = self._read(command)
            except ChatError as error:
                ending = StreamEnded(command.stream, error.with_traceback(None))
            self._driver.dispatch(self._feed, ending)

    def _next_command(self) -> Open | None:
        feed = self._feed
        with feed.lock:
            feed.reader_wakeup.wait_until(lambda: feed.to_open or feed.machine.phase is Phase.ENDED)
            command, feed.to_open = feed.to_open, None
            return None if feed.machine.phase is Phase.ENDED else command

    def _read(self, command: Open) -> Event:
        """Read one stream. It normally ends by raising its status."""
        feed = self._feed
        feed.asking_for_token = True
        try:
            bearer = self._transport.endpoint.auth.bearer(command.reuse_token)
        finally:
            feed.asking_for_token = False
        window = max(WINDOW_BYTES // len(self._driver.feeds), _SMALLEST_WINDOW)
        with fork.gate, closing(Connection(self._transport.endpoint, window)) as connection:
            with feed.lock:
                self._require_current(command)
                feed.connection = connection
            if command.after and (error := self._check_position(connection, command)):
                return PositionLost(command.stream, error)
            with closing(connection.subscribe(feed.topic.id, bearer)) as frames:
                if not decode(next(frames)).ready:
                    raise RpcError("the stream did not begin with the ready marker", "INTERNAL")
                self._begin(command)
                if command.after is not None:
                    self._backfill(connection, command, command.after)
                self._catch_up(frames)
                self._relay(frames)
        raise AssertionError("a stream ends by raising")

    def _require_current(self, command: Open) -> None:
        if self._feed.machine.stream.number != command.stream:
            raise UnavailableError("the stream was cancelled")

    def _begin(self, command: Open) -> None:
        feed = self._feed
        with feed.lock:
            self._driver.dispatch(feed, Ready(command.stream))
            feed.accepting, feed.bytes_out = feed.machine.delivering, feed.bytes_in
            if feed.origin.generation != feed.ledger.generation:
                feed.origin = Origin(feed, feed.ledger.generation, self._responder)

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

    # The application's own position

    def _check_position(self, connection: Connection, command: Open) -> ChatError | None:
        """A position that the server does not have would silently skip the messages that take its place."""
        topic, deadline = self._feed.topic, self._transport.deadline(None)
        bearer = self._transport.endpoint.auth.bearer(reuse=True)
        head = paging.newest_sequence(lambda m, r, d: connection.call(m, r, bearer, d), topic.id, deadline)
        problem = f"is beyond its newest message, {head}" if head < (command.after or 0) else ""
        if command.after_id and not problem:
            try:
                connection.call(rpc.GetMessage, pb.GetMessageRequest(message_id=command.after_id), bearer, deadline)
            except NotFoundError:
                problem = "is a message that the server no longer has"
        cure = "check after=, and whether the service's database was restored"
        return ConfigError(f"the position {command.after} in {topic.slug!r} {problem}; {cure}") if problem else None

    def _backfill(self, connection: Connection, command: Open, after: int) -> None:
        feed, inbox = self._feed, self._driver.inbox
        fetch = functools.partial(self._fetch, connection, command)
        # A page waits in this thread while the inbox is full, so it must fit the topic's share of memory too.
        page_bytes = max(inbox.bytes_each // 4, _SMALLEST_PAGE)
        for page in paging.pages_after(fetch, feed.topic.id, after, page_bytes=page_bytes):
            frames = [_replay_header(len(message)) + message for message in page.messages]
            # One hold of the lock for the page and the event, so that a flush sees both or neither.
            with feed.lock:
                if feed.accepting and (page.messages or not page.has_more):
                    feed.ledger.awaiting_replay = {}
                inbox.put_page(feed, frames)
                self._require_current(command)
                if page.messages:
                    after = paging.decode_message(page.messages[-1]).sequence
                if not page.has_more:
                    self._driver.dispatch(feed, Backfilled(command.stream, after))

    def _fetch(self, connection: Connection, command: Open, request: pb.HistoryRequest) -> pb.RawHistoryResponse:
        """Ride out a blip, since giving up the stream would hand out its unmarked messages again."""
        transport = self._transport
        deadline = transport.deadline(None)

        def attempt() -> pb.RawHistoryResponse:
            bearer = transport.endpoint.auth.bearer(command.reuse_token)
            return connection.call(rpc.RawHistory, request, bearer, transport.deadline(None))

        def should_retry(error: ChatError) -> bool:
            return classify(error) is ErrorKind.OUTAGE and monotonic() < deadline

        def sleep(seconds: float) -> None:
            sleep_until(monotonic() + seconds, lambda: self._require_current(command))

        try:
            return attempt()
        except RpcError as error:
            if not should_retry(error):
                raise
        return retry(attempt, should_retry, transport.backoff, sleep)
