"""Read the messages around a message, and its ancestors, in as few round trips as possible."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._arguments import MAX_SEQUENCE
from .._process.clock import monotonic
from .._texts import marks
from .._transport.scope import Scope
from ..errors import DeadlineExceededError, RpcError
from ..models import Message
from .service import Service

_WINDOW = 200  # A reply's conversation is usually among this many messages before it.
_ROOM_FOR_LATER = 20  # How many messages may follow a new one before its context takes another call.
_DEPTH_WORTH_A_PAGE = 3  # For fewer ancestors than this, a call for each is quicker than a page that may hold them.
_FRUITLESS_PAGES = 2  # After this many pages without the parent that was sought, ancestors are fetched one by one.


class Neighbours(NamedTuple):
    """Both lists are newest first."""

    later: list[Message]
    earlier: list[Message]
    pages: int
    """How many more pages may be read without finding an ancestor. It is 0 once History has failed."""


_NOTHING_READ = Neighbours([], [], _FRUITLESS_PAGES)


def neighbours(service: Service, message: Message, recent: int, wanted: int, scope: Scope) -> Neighbours:
    """Return the messages after this one and before it.

    It returns ``recent`` earlier messages at least, and ``wanted`` if that takes no further call. The topic's
    newest page usually holds all that is needed. It also holds the answers of an agent that is behind.
    """
    is_reply = message.reply_to_message_id is not None
    position = message.sequence
    later: list[Message] = []
    earlier: list[Message] = []
    has_root = not is_reply

    def take(one: Message) -> bool:
        """Keep a message, and return whether that is enough."""
        nonlocal has_root
        sequence = one.sequence
        if sequence != position:
            (later if sequence > position else earlier).append(one)
        has_root = has_root or one.id == message.root_message_id
        return has_root and len(earlier) >= wanted and sequence <= position

    def take_later(one: Message) -> bool:
        return one.sequence <= position or take(one)

    def oldest() -> int:
        return earlier[-1].sequence if earlier else position

    size = _WINDOW if is_reply else min(wanted + _ROOM_FOR_LATER, _WINDOW)
    works = _read_ahead(service, message.topic_id, MAX_SEQUENCE, size, scope, take)
    if works and len(later) + len(earlier) + 1 < size:  # It has all that is needed, or the whole topic.
        return Neighbours(later, earlier, _FRUITLESS_PAGES)
    if works and not has_root and len(earlier) < _WINDOW // 2:
        works = _read_ahead(service, message.topic_id, oldest(), _WINDOW, scope, take)
    # The pages above were shortcuts. But the caller is promised `recent` messages, so this read may wait or raise.
    if len(earlier) < recent:
        earlier += service.history(message.topic_id, lambda: scope, before=oldest(), limit=wanted - len(earlier))
    # An outage may have cost the newest page, and the read above may have waited that outage out. So try it again.
    if not works and scope.patient and not later:
        _read_ahead(service, message.topic_id, MAX_SEQUENCE, size, scope, take_later)
    return Neighbours(later, earlier, _FRUITLESS_PAGES if works else 0)


def _read_ahead(
    service: Service, topic_id: str, before: int, limit: int, scope: Scope, take: Callable[[Message], bool]
) -> bool:
    """Pass messages to ``take``, newest first, until it has enough. Return whether that worked.

    This is only a shortcut, and the messages may be huge. So it gets half the time, and waits out no outage.
    """
    transport = service.transport
    deadline = transport.deadline(None) if scope.patient else scope.deadline
    short = Scope((monotonic() + deadline) / 2, scope.interrupt)
    try:
        any(map(take, service.history(topic_id, lambda: short, before=before, limit=limit)))
    except RpcError as error:
        if isinstance(error, DeadlineExceededError):  # The rest of a large page would delay the next call.
            transport.retire_connections()
        return False
    return True


def ancestors(
    service: Service,
    message: Message,
    scope: Scope,
    near: Neighbours = _NOTHING_READ,
    parts: list[Message] | None = None,
) -> list[Message]:
    """Return the message's ancestors, root first. Those that are in ``near`` take no call.

    If ``parts`` is given, the other parts of ancestors that are long texts are added to it.
    """
    known = {one.id: one for one in near.earlier}
    pages = near.pages

    def take(one: Message) -> bool:
        known[one.id] = one
        if parts is not None and marks.part_of(one):
            parts.append(one)
        return one.id == message.root_message_id

    def fetch(message_id: str) -> Message:
        found = service.get_message(message_id, scope)
        if parts is not None and marks.part_of(found):
            # The page around it usually holds the question that it answers too, which saves that call.
            _read_ahead(service, message.topic_id, found.sequence + _WINDOW // 2, _WINDOW, scope, take)
        return found

    chain: list[Message] = []
    child = message
    while parent_id := child.reply_to_message_id:
        was_read = child is message and near.earlier
        if parent_id not in known and not was_read and child.reply_depth >= _DEPTH_WORTH_A_PAGE and pages:
            known.clear()
            if not _read_ahead(service, message.topic_id, child.sequence, _WINDOW, scope, take):
                pages = 0
            elif parent_id not in known:
                pages -= 1
        child = known.get(parent_id) or fetch(parent_id)
        chain.append(child)
    return chain[::-1]
