"""Read a topic from a position to its head through History. This serves ``after=`` and ``history_relay``.

A stream can only start at the server's cursor. So to start anywhere else, the reader subscribes, leaves the stream
unread, and queues the messages from History first. Because it subscribes first, no message can fall between the two.
Afterwards it discards what the stream repeats.

A restore of the service's database gives old sequences to new messages. Reading on from the same sequence would skip
those. So the position is checked by a message's id before each backfill, and again with each page.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from ..._calls import paging
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.backoff import longer_timeout
from ..._transport.connection import INTERRUPT_AFTER, Connection
from ..._transport.scope import FOREVER, Scope
from ..._transport.status import ErrorKind, classify
from ...errors import ChatError, DeadlineExceededError, NotFoundError, UnavailableError
from ..rules.events import Backfilled, Open
from ..rules.feed import Feed
from ..rules.frames import from_history
from .driver import Driver

log = logging.getLogger("laichat_client.subscription")

_SMALLEST_PAGE = 64 << 10
_QUICK_PAGE = 0.1  # Seconds.


class Call(Protocol):
    def __call__(self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, /) -> rpc.Response: ...


class PositionError(Exception):
    """The server does not have the position. Going on would skip the messages that take the missing sequences."""


class Backfill:
    """Each reader has one, and uses it for all of its streams. Its methods block, on the reader's thread."""

    def __init__(self, driver: Driver, feed: Feed) -> None:
        self._driver = driver
        self._feed = feed
        self._transport = driver.transport
        self._timeout = self._transport.timeout
        # The stream whose position has passed the check, so that `run` does not check it again.
        self._checked_for: Open | None = None
        self._check_is_slow = False
        # The application gives only a sequence. The first check finds a message's id there, for later checks to use.
        self._id_at_start = ""
        # The id of the message that the next page follows, if there is one.
        self._last_id = ""
        self._last_page_was_quick = False

    def check_position_early(self, connection: Connection, open_action: Open) -> None:
        """Check the position before subscribing, so that a wrong one does not evict a running subscriber.

        If that times out, the stream fails. The next one skips this early check, and ``run`` checks instead.
        """
        if self._check_is_slow:
            return
        deadline = monotonic() + self._transport.timeout / 2

        def call(method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request) -> rpc.Response:
            # The reader has only just got a token for this stream, so do not ask the provider again.
            return connection.call(method, request, self._transport.endpoint.auth.bearer(reuse=True), deadline)

        try:
            self._check_start(call, open_action)
        except DeadlineExceededError:
            # A large answer may still be on its way, and would hold up the stream. Raise, to get a new connection.
            self._check_is_slow = True
            raise

    def run(self, open_action: Open, after: int) -> None:
        """Put every message after the position into the inbox, and then report ``Backfilled``."""
        feed = self._feed
        inbox = self._driver.inbox
        self._check_start(partial(self._call, open_action), open_action)
        for page in self._pages_after(open_action, after):
            frames = from_history(page.messages)
            if frames:
                after = self._record_last(page.messages[-1])
            # Keep the lock from the last frames until the event. Otherwise the application could mark them and flush in
            # between. That flush would find the machine still backfilling, and would not wait for an ACK.
            with self._driver.lock:
                if frames or not page.has_more:
                    feed.on_backfill_page()
                inbox.put_page(feed, frames)
                feed.require_current(open_action)
                if not page.has_more:
                    self._driver.dispatch(feed, Backfilled(open_action.stream, after))
        self._timeout = self._transport.timeout
        self._check_is_slow = False

    def check_position(self, open_action: Open, sequence: int, known_id: str) -> None:
        """Raise ``PositionError`` unless the topic reaches this sequence, and has the message with this id."""
        self._check(partial(self._call, open_action), sequence, known_id)

    def messages_after(self, open_action: Open, sequence: int) -> Iterator[bytes]:
        """Yield the encoded messages up to the head. Start at a checked position, or where the last call ended."""
        for page in self._pages_after(open_action, sequence):
            if page.messages:
                self._record_last(page.messages[-1])
            yield from page.messages

    def _pages_after(self, open_action: Open, after: int) -> Iterator[paging.Page]:
        # While the queue is full, a page waits in this thread. So keep a page well within the topic's share of memory.
        page_bytes = max(self._driver.inbox.bounds.bytes // 4, _SMALLEST_PAGE)
        fetch = partial(self._next_page, partial(self._fetch, open_action))
        return paging.pages_after(fetch, self._feed.topic.id, after, page_bytes=page_bytes)

    def _record_last(self, encoded: bytes) -> int:
        """Keep the id of a page's last message, and return its sequence."""
        message = paging.decode_message(encoded)
        self._last_id = message.id
        return message.sequence

    def _next_page(self, fetch: paging.Fetch, request: pb.HistoryRequest) -> pb.RawHistoryResponse:
        """Fetch a page, and raise if it does not continue the last one.

        gRPC reconnects without telling us, so the next page may come from a restored database. To see that, ask for the
        last page's final message again, and compare its id.
        """
        if self._last_id and request.after_sequence > 1 and request.limit > 1:
            overlapping = pb.HistoryRequest(
                topic_id=request.topic_id, after_sequence=request.after_sequence - 1, limit=request.limit + 1
            )
            page = fetch(overlapping)
            if not page.messages or paging.decode_message(page.messages.pop(0)).id != self._last_id:
                raise UnavailableError("the database was restored during a backfill")
            # If the server's pages hold only one message, the overlap has used this one up. Then fetch without it.
            if page.messages or not page.has_more:
                return page
        return fetch(request)

    def _fetch(self, open_action: Open, request: pb.HistoryRequest) -> pb.RawHistoryResponse:
        """Get one page from History.

        gRPC starts a thread for each call that can be interrupted, which slows a backfill by a sixth. So after a quick
        page, first make a plain try. It ends when an interrupt would be due, so a stop takes no longer.
        """
        began = monotonic()
        try:
            if self._last_page_was_quick:
                self._feed.require_current(open_action)
                deadline = began + min(INTERRUPT_AFTER, self._timeout)
                try:
                    return self._transport.call_once(rpc.RawHistory, request, deadline, None, open_action.reuse_token)
                except ChatError as error:
                    if classify(error) is ErrorKind.PERMANENT:
                        raise
            return self._call(open_action, rpc.RawHistory, request)
        finally:
            self._last_page_was_quick = monotonic() - began < _QUICK_PAGE

    def _check_start(self, call: Call, open_action: Open) -> None:
        """Check the position at which this stream's backfill starts, once."""
        if self._checked_for is open_action:
            return
        self._check(call, open_action.after or 0, open_action.after_id or self._id_at_start)
        self._id_at_start = self._id_at_start or self._last_id
        self._checked_for = open_action

    def _check(self, call: Call, sequence: int, known_id: str) -> None:
        self._last_id = ""
        if not sequence:
            return
        fetch = partial(call, rpc.RawHistory)
        found = next(paging.walk(fetch, self._feed.topic.id, after=sequence - 1, limit=1), None)
        if found is None:
            raise self._lost(sequence, "is beyond its newest message")
        # The known id may belong to a later message than the one at the position. So if they differ, look it up.
        if known_id and known_id != found.id and not _exists(call, known_id):
            raise self._lost(sequence, "is a message that the server no longer has")
        if found.sequence == sequence:
            self._last_id = found.id

    def _lost(self, sequence: int, problem: str) -> PositionError:
        cure = "check after=, and whether the service's database was restored"
        return PositionError(f"the position {sequence} in {self._feed.topic.slug!r} {problem}; {cure}")

    def _call(
        self, open_action: Open, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request
    ) -> rpc.Response:
        """Call on the shared connection, since HAProxy would hold the answer behind the unread stream.

        An outage is waited out for one timeout, because a new stream would hand out the unmarked messages again, and
        could evict another subscriber. A longer one ends the stream, or the topic would still count as connected.
        """
        require_current = partial(self._feed.require_current, open_action)
        while True:
            # The reader is inside the fork gate for as long as its stream lasts, so the gate does not stop this call. A
            # fork cancels the stream, and only this check then keeps the call from opening a connection.
            require_current()
            scope = Scope(
                monotonic() + self._timeout,
                require_current,
                ambiguous_grace=FOREVER,
                reuse_token=open_action.reuse_token,
            )
            try:
                return self._transport.call(method, request, scope)
            except DeadlineExceededError:
                # The page may be large and the link slow, so allow more time. If the link is dead, a probe finds out.
                require_current()
                self._timeout = longer_timeout(self._timeout)
                log.warning("the history of %r is slow to come; allowing %g s", self._feed.topic.slug, self._timeout)


def _exists(call: Call, message_id: str) -> bool:
    try:
        call(rpc.GetMessage, pb.GetMessageRequest(message_id=message_id))
    except NotFoundError:
        return False
    return True
