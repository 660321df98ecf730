"""Paging through History.

Two rules of that call shape this file. A bound of 0 means "unset", so no bound can say "from the start". And the server
may return fewer messages than were asked for, so only ``has_more`` shows the end.

Pages hold their messages as bytes, and each is decoded on its own. A message that was decoded as part of a page would
keep the whole page in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple, TypeAlias

from .._arguments import MAX_SEQUENCE
from .._proto import chat_pb2 as pb
from .._transport.decoding import DECODE_ERRORS, garbled
from ..errors import MessageTooLargeError, RpcError
from ..models import Message

# The server caps this. Its largest page reads twice as fast as its default one.
PAGE_SIZE = 1000
_PAGE_BYTES = 4 << 20  # Larger pages are hardly faster, and take too long on a slow link.
_LARGE_MESSAGE_BYTES = 1 << 20  # A first page with a byte limit assumes messages of this size.
_GROWTH = 8  # A few small messages say little about the next ones, so pages grow by this factor at most.

Fetch: TypeAlias = Callable[[pb.HistoryRequest], pb.RawHistoryResponse]


class Page(NamedTuple):
    messages: list[bytes]
    has_more: bool


def _decode(encoded: Iterable[bytes]) -> Iterator[Message]:
    try:
        yield from map(Message, map(pb.Message.FromString, encoded))
    except DECODE_ERRORS:
        raise garbled() from None


def decode_message(data: bytes) -> Message:
    (message,) = _decode([data])
    return message


def walk(
    fetch: Fetch, topic_id: str, *, before: int = MAX_SEQUENCE, after: int | None = None, limit: int = MAX_SEQUENCE
) -> Iterator[Message]:
    """Iterate lazily: backward from ``before``, unless there is an ``after`` to go forward from."""
    if before <= (after or 0) + 1:
        return iter(())
    if after is None:
        pages = _pages(fetch, topic_id, "before_sequence", before, limit)
    else:
        pages = pages_after(fetch, topic_id, after, limit)
    messages = _decode(chain.from_iterable(page.messages for page in pages))
    if after is not None and before < MAX_SEQUENCE:
        messages = takewhile(lambda message: message.sequence < before, messages)
    return messages if limit == MAX_SEQUENCE else islice(messages, limit)


def pages_after(
    fetch: Fetch, topic_id: str, after: int, limit: int = MAX_SEQUENCE, *, page_bytes: int | None = None
) -> Iterator[Page]:
    """Yield the pages that follow a sequence, oldest first. With ``page_bytes``, none is much larger than that."""
    pages = _pages(fetch, topic_id, "after_sequence", after or 1, limit, page_bytes)
    if after == 0:
        # after_sequence=0 would mean "unset", so the pages above begin after 1. The one message that could have
        # sequence 1 takes a call of its own. Make that call second. If it came first, and that message were posted
        # between the two calls, both would miss it.
        fetched = list(islice(pages, 1))
        for page in _pages(fetch, topic_id, "before_sequence", 2, 1):
            yield Page(page.messages, has_more=True)
        if fetched:
            yield fetched.pop()  # Taken out, so that the page is not kept for the whole walk.
    yield from pages


def _page(response: pb.RawHistoryResponse) -> Page:
    """Protobuf copies the bytes at each access, so take them out once."""
    return Page(response.messages[:], response.has_more)


def _pages(
    fetch: Fetch, topic_id: str, bound: str, position: int, wanted: int, page_bytes: int | None = None
) -> Iterator[Page]:
    """Yield pages until ``wanted`` messages have come, or there are no more. ``bound`` names the request's field.

    History limits a page by its count, and not by its size. So the size of each page's messages decides how many to ask
    for next, and a page that is too large to receive is asked for again with fewer.
    """
    budget = min(page_bytes or _PAGE_BYTES, _PAGE_BYTES)
    size = PAGE_SIZE if page_bytes is None else max(budget // _LARGE_MESSAGE_BYTES, 1)
    while wanted > 0:
        request = pb.HistoryRequest(topic_id=topic_id, limit=min(size, wanted, PAGE_SIZE))
        setattr(request, bound, position)
        try:
            page = _page(fetch(request))
        except MessageTooLargeError:
            if request.limit == 1:
                raise
            size = max(request.limit // 4, 1)
            continue
        # How many messages of this page's average size fit the budget.
        fitting = max(budget * len(page.messages) // (sum(map(len, page.messages)) + 1), 1)
        if page_bytes and len(page.messages) > 2 * fitting:
            # The messages were larger than expected, and the caller may hold the page for long. Keep only what fits.
            # The rest is fetched again with the next page.
            page = Page(page.messages[:fitting], has_more=True)
        yield page
        if not page.has_more:
            return
        last = decode_message(page.messages[-1]).sequence if page.messages else position
        if last == position:
            raise RpcError("the server reports more history, but its pages do not advance", "INTERNAL")
        position = last
        wanted -= len(page.messages)
        size = min(fitting, _GROWTH * request.limit)
