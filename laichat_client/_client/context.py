"""The conversation around a message, in as few round trips as possible."""

from __future__ import annotations

from itertools import islice

from .._proto import chat_pb2 as pb
from .._transport.clock import monotonic
from ..errors import DeadlineExceededError, RpcError
from ..models import Message, Participant
from .service import Service

_WINDOW = 200  # The ancestors are usually among this many messages before a reply.
_WINDOW_SHARE_OF_TIME = 0.2
_DEPTH_WORTH_A_PAGE = 3
_FRUITLESS_PAGES = 2


def _window(service: Service, message: Message, deadline: float, least: int = 0) -> dict[str, Message]:
    """Return the messages before a reply by id, newest first, back to its root and ``least`` of them at least.

    This is only a shortcut, and they may be huge. So if History is slow or fails, the result is empty.
    """
    if service.waits_out_outages:
        service = service.interruptible(service.interrupt)
    give_up_at = deadline - (deadline - monotonic()) * (1 - _WINDOW_SHARE_OF_TIME)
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
    service: Service, message: Message, deadline: float, window: dict[str, Message] | None = None
) -> list[Message]:
    """Return the ancestors, root first, and the message. Pass the window before it, if that was read."""
    chain, nearby = [message], window or {}
    pages_left = 0 if window == {} else _FRUITLESS_PAGES
    while parent_id := chain[-1].reply_to_message_id:
        child = chain[-1]
        has_window = window is not None and child is message
        if parent_id not in nearby and not has_window and child.reply_depth >= _DEPTH_WORTH_A_PAGE and pages_left:
            nearby = _window(service, child, deadline)
            pages_left = pages_left - (parent_id not in nearby) if nearby else 0
        chain.append(nearby.get(parent_id) or service.get_message(parent_id, deadline))
    return chain[::-1]


def with_authors(service: Service, message: Message, recent: int, deadline: float) -> list[tuple[Message, Participant]]:
    window = _window(service, message, deadline, recent) if message.reply_to_message_id and recent <= _WINDOW else None
    if window:
        latest = list(islice(window.values(), recent))
    else:
        latest = list(service.history(message.topic_id, lambda: deadline, before=message.sequence, limit=recent))
        window = {one.id: one for one in latest} if window is None else window
    wanted = [*latest, *reply_chain(service, message, deadline, window)]
    messages = sorted({one.id: one for one in wanted}.values(), key=lambda one: one.sequence)
    authors = service.participants([one.author_id for one in messages if one.author_id], deadline)
    return [(one, authors.get(one.author_id) or _stub(one)) for one in messages]


def _stub(message: Message) -> Participant:
    author = pb.Participant(author_id=message.author_id)
    author.author_type = message.author_type  # type: ignore[assignment]
    return Participant(author)
