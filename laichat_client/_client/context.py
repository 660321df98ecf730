"""The conversation around a message, in as few round trips as possible."""

from __future__ import annotations

import contextlib
from itertools import islice

from .._proto import chat_pb2 as pb
from ..errors import PermissionDeniedError, UnimplementedError
from ..models import Message, Participant
from .service import Service

_WINDOW = 200  # The ancestors are usually among this many messages before a reply.
_DEPTH_WORTH_A_PAGE = 3
_FRUITLESS_PAGES = 2


def reply_chain(
    service: Service, message: Message, deadline: float, known: dict[str, Message] | None = None
) -> list[Message]:
    """Return the ancestors, root first, and the message. ``known`` is the window before it, if that was read."""
    chain, nearby = [message], known or {}
    pages_left = _FRUITLESS_PAGES
    window_read_for = None if known is None else message
    while parent_id := chain[-1].reply_to_message_id:
        child = chain[-1]
        if (
            parent_id not in nearby
            and child is not window_read_for
            and child.reply_depth >= _DEPTH_WORTH_A_PAGE
            and pages_left
        ):
            with contextlib.suppress(PermissionDeniedError, UnimplementedError):  # Single lookups may still work.
                before = service.history(child.topic_id, lambda: deadline, before=child.sequence, limit=_WINDOW)
                nearby = {earlier.id: earlier for earlier in before}
            pages_left -= parent_id not in nearby
        chain.append(nearby.get(parent_id) or service.get_message(parent_id, deadline))
    return chain[::-1]


def with_authors(service: Service, message: Message, recent: int, deadline: float) -> list[tuple[Message, Participant]]:
    limit = max(recent, _WINDOW if message.reply_to_message_id else 0)
    before = service.history(message.topic_id, lambda: deadline, before=message.sequence, limit=limit)
    nearby = {}
    for earlier in before:
        nearby[earlier.id] = earlier
        if len(nearby) >= recent and message.root_message_id in nearby:
            break
    wanted = [*islice(nearby.values(), recent), *reply_chain(service, message, deadline, nearby)]
    messages = sorted({one.id: one for one in wanted}.values(), key=lambda one: one.sequence)
    authors = service.participants([one.author_id for one in messages if one.author_id], deadline)
    return [(one, authors.get(one.author_id) or _stub(one)) for one in messages]


def _stub(message: Message) -> Participant:
    author = pb.Participant(author_id=message.author_id)
    author.author_type = message.author_type  # type: ignore[assignment]
    return Participant(author)
