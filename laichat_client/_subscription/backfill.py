"""For ``after=``: check the application's position, and read from there to the head through History."""

from __future__ import annotations

import logging
from functools import lru_cache, partial
from typing import Protocol

from .._calls import paging
from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport.backoff import longer_timeout
from .._transport.connection import Connection
from .._transport.scope import FOREVER, Scope
from ..errors import DeadlineExceededError, NotFoundError, UnavailableError
from .driver import Driver
from .events import Backfilled, Open
from .inbox import Feed

log = logging.getLogger("laichat_client.subscription")

_SMALLEST_PAGE = 64 << 10
_REPLAY = pb.DeliveryMessage(replay=True).SerializeToString()


@lru_cache(4096)
def _replay_header(size: int) -> bytes:
    """Return what turns an encoded message of this size into a frame. Protobuf takes fields in any order."""
    return _REPLAY + pb.RawDeliveryMessage(message=bytes(size)).SerializeToString()[:-size]


class Call(Protocol):
    def __call__(self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, /) -> rpc.Response: ...


class PositionError(Exception):
    """The server does not have the position. Going on would skip the messages that take its place."""


class Backfill:
    """One topic's reader runs this for each of its streams."""

    def __init__(self, driver: Driver, feed: Feed) -> None:
        self._driver, self._feed, self._transport = driver, feed, driver.transport
        self._timeout = self._transport.timeout
        self._checked_for: Open | None = None
        self._id_at_start = ""
        self._last_id = ""  # That of the message which the next page follows, if there is one.
        self._check_is_slow = False

    def check_position_early(self, connection: Connection, command: Open) -> None:
        """Check before subscribing, so that a wrong position replaces nobody. If that is slow, ``run`` checks."""
        auth, deadline = self._transport.endpoint.auth, monotonic() + self._transport.timeout / 2
        if self._check_is_slow:
            return
        try:
            self._check_position(lambda m, r: connection.call(m, r, auth.bearer(reuse=True), deadline), command)
        except DeadlineExceededError:  # A large answer may still block this connection, so start again on a new one.
            self._check_is_slow = True
            raise

    def run(self, command: Open, after: int) -> None:
        feed, inbox, call = self._feed, self._driver.inbox, partial(self._call, command)
        self._check_position(call, command)
        # A page waits in this thread while the inbox is full, so it must fit the topic's share of memory too.
        page_bytes = max(inbox.bytes_each // 4, _SMALLEST_PAGE)
        for page in paging.pages_after(partial(self._next_page, call), feed.topic.id, after, page_bytes=page_bytes):
            frames = [_replay_header(len(message)) + message for message in page.messages]
            if frames:
                last = paging.decode_message(page.messages[-1])
                after, self._last_id = last.sequence, last.id
                del last  # It may be large, and the wait for room may be long.
            # One hold of the lock for the page and the event, so that a flush sees both or neither.
            with feed.lock:
                if feed.accepting and (frames or not page.has_more):
                    feed.ledger.awaiting_replay = {}
                inbox.put_page(feed, frames)
                feed.require_current(command)
                if not page.has_more:
                    self._driver.dispatch(feed, Backfilled(command.stream, after))
        self._timeout, self._check_is_slow = self._transport.timeout, False

    def _next_page(self, call: Call, request: pb.HistoryRequest) -> pb.RawHistoryResponse:
        """gRPC redials unnoticed, so a page may come from a restored database. An overlap of one message shows that."""
        if self._last_id and request.after_sequence > 1 and request.limit > 1:
            overlapping = pb.HistoryRequest(
                topic_id=request.topic_id, after_sequence=request.after_sequence - 1, limit=request.limit + 1
            )
            page = call(rpc.RawHistory, overlapping)
            if not page.messages or paging.decode_message(page.messages.pop(0)).id != self._last_id:
                raise UnavailableError("the database was restored during a backfill")
            if page.messages or not page.has_more:
                return page
        return call(rpc.RawHistory, request)

    def _check_position(self, call: Call, command: Open) -> None:
        if self._checked_for is command:
            return
        self._last_id = ""
        if not command.after:
            return
        topic, problem = self._feed.topic, ""
        later = paging.walk(lambda page: call(rpc.RawHistory, page), topic.id, after=command.after - 1, limit=1)
        found = next(later, None)
        # A restored database reuses sequences, so only an id shows that the position is still the same message.
        known_id = command.after_id or self._id_at_start
        if found is None:
            problem = "is beyond its newest message"
        elif known_id and known_id != found.id and not _exists(call, known_id):
            problem = "is a message that the server no longer has"
        elif found.sequence == command.after:
            self._last_id, self._id_at_start = found.id, self._id_at_start or found.id
        if problem:
            cure = "check after=, and whether the service's database was restored"
            raise PositionError(f"the position {command.after} in {topic.slug!r} {problem}; {cure}")
        self._checked_for = command

    def _call(self, command: Open, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request) -> rpc.Response:
        """Ride out a blip, since a new stream would hand out unmarked messages again, and could evict a successor.

        The scope is not patient: a lasting outage must end the stream, or it would still count as connected.
        """
        interrupt = partial(self._feed.require_current, command)
        while True:
            scope = Scope(monotonic() + self._timeout, interrupt, grace=FOREVER, reuse_token=command.reuse_token)
            try:
                return self._transport.call(method, request, scope)
            except DeadlineExceededError:  # The link may be slow. If it is dead, a probe will tell.
                interrupt()
                self._timeout = longer_timeout(self._timeout)
                log.warning("the history of %r is slow to come; allowing %g s", self._feed.topic.slug, self._timeout)


def _exists(call: Call, message_id: str) -> bool:
    try:
        call(rpc.GetMessage, pb.GetMessageRequest(message_id=message_id))
    except NotFoundError:
        return False
    return True
