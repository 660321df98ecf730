"""Paging through History, where zero means "unset" and only ``has_more`` ends a walk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import TypeAlias

from ._proto import chat_pb2 as pb
from ._proto import rpc
from .checks import MAX_SEQUENCE
from .errors import MessageTooLargeError, RpcError
from .models import Message

# The server caps this. Its largest page reads twice as fast as its default one.
_PAGE_SIZE = 1000
_SMALL_PAGE_BYTES = 1 << 20

Fetch: TypeAlias = Callable[[pb.HistoryRequest], pb.HistoryResponse]
Call: TypeAlias = Callable[
    [rpc.Method[pb.HistoryRequest, pb.HistoryResponse], pb.HistoryRequest, float], pb.HistoryResponse
]


def newest_sequence(call: Call, topic_id: str, deadline: float) -> int:
    """Return the sequence of the topic's head, or 0 for an empty topic."""
    page = call(rpc.History, pb.HistoryRequest(topic_id=topic_id, before_sequence=MAX_SEQUENCE, limit=1), deadline)
    return page.messages[0].sequence if page.messages else 0


def walk(fetch: Fetch, topic_id: str, before: int, after: int | None, limit: int) -> Iterator[Message]:
    """Iterate lazily: backward from ``before``, unless there is an ``after`` to go forward from."""
    if before <= (after or 0) + 1:
        return iter(())
    if after is None:
        pages = _pages(fetch, topic_id, "before_sequence", before, limit)
    elif after == 0:
        # No bound says "from the start", so the one message that could have sequence 1 is fetched apart.
        first, rest = (
            _pages(fetch, topic_id, "before_sequence", 2, 1),
            _pages(fetch, topic_id, "after_sequence", 1, limit),
        )
        pages = chain(first, rest)
    else:
        pages = _pages(fetch, topic_id, "after_sequence", after, limit)
    messages: Iterator[pb.Message] = chain.from_iterable(page.messages for page in pages)
    if after is not None and before < MAX_SEQUENCE:
        messages = takewhile(lambda message: message.sequence < before, messages)
    return map(Message, messages if limit == MAX_SEQUENCE else islice(messages, limit))


def _pages(fetch: Fetch, topic_id: str, bound: str, position: int, wanted: int) -> Iterator[pb.HistoryResponse]:
    size = _PAGE_SIZE
    while wanted > 0:
        request = pb.HistoryRequest(topic_id=topic_id, limit=min(size, wanted))
        setattr(request, bound, position)
        try:
            page = fetch(request)
        except MessageTooLargeError:
            if request.limit == 1:
                raise
            size = max(request.limit // 4, 1)
            continue
        yield page
        if not page.has_more:
            return
        if not page.messages or page.messages[-1].sequence == position:
            raise RpcError("the server reports more history, but its pages do not advance", "INTERNAL")
        position, wanted = page.messages[-1].sequence, wanted - len(page.messages)
        if size < _PAGE_SIZE and page.ByteSize() < _SMALL_PAGE_BYTES:
            size = min(size * 4, _PAGE_SIZE)  # The large messages are behind us.
