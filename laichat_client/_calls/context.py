"""The conversation around a message, in as few round trips as possible."""

from __future__ import annotations

from itertools import islice

from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from ..errors import DeadlineExceededError, RpcError
from ..models import Message, Participant
from .service import Service

_WINDOW = 200  # The ancestors are usually among this many messages before a reply.
_DEPTH_WORTH_A_PAGE = 3
_FRUITLESS_PAGES = 2


def _window(service: Service, message: Message, deadline: float, least: int = 0) -> dict[str, Message]:
    """Return the messages before a reply by id, newest first, back to its root and ``least`` of them at least.

    This is only a shortcut, and they may be huge. So it gets half the time, and is empty after a failure.
    """
    if service.waits_out_outages:
        service = service.interruptible(service.interrupt)
    give_up_at = (monotonic() + deadline) / 2
    found = {}
    try:
        for earlier in service.history(message.topic_id, lambda: give_up_at, before=message.sequence, limit=_WINDOW):
            found[earlier.id] = earlier
            if len(found) >= least and message.root_message_id in found:
                break
    except RpcError as error:
        if isinstance(error, DeadlineExceededError):  # The rest of a large page would delay the next call.
            service.transport.retire_connections()
        return {}
    return found


def reply_chain(
    service: Service,
    message: Message,
    deadline: float,
    known: dict[str, Message] | None = None,
    pages_left: int = _FRUITLESS_PAGES,
) -> list[Message]:
    """Return the ancestors, root first, and the message. ``known`` is what has been read before it."""
    chain, nearby = [message], known or {}
    while parent_id := chain[-1].reply_to_message_id:
        child = chain[-1]
        was_read = known is not None and child is message
        if parent_id not in nearby and not was_read and child.reply_depth >= _DEPTH_WORTH_A_PAGE and pages_left:
            nearby = _window(service, child, deadline)
            pages_left = pages_left - (parent_id not in nearby) if nearby else 0
        chain.append(nearby.get(parent_id) or service.get_message(parent_id, deadline))
    return chain[::-1]


def with_authors(service: Service, message: Message, recent: int, deadline: float) -> list[tuple[Message, Participant]]:
    wants_window = message.reply_to_message_id and recent <= _WINDOW
    nearby = _window(service, message, deadline, recent) if wants_window else {}
    pages = 0 if wants_window and not nearby else _FRUITLESS_PAGES
    if not nearby:
        latest = service.history(message.topic_id, lambda: deadline, before=message.sequence, limit=recent)
        nearby = {one.id: one for one in latest}
    wanted = [*islice(nearby.values(), recent), *reply_chain(service, message, deadline, nearby, pages)]
    messages = sorted({one.id: one for one in wanted}.values(), key=lambda one: one.sequence)
    authors = service.participants([one.author_id for one in messages if one.author_id], deadline)
    return [(one, authors.get(one.author_id) or _stub(one)) for one in messages]


def _stub(message: Message) -> Participant:
    author = pb.Participant(author_id=message.author_id)
    author.author_type = message.author_type  # type: ignore[assignment]
    return Participant(author)
