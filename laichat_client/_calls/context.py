"""The conversation around a message, in as few round trips as possible."""

from __future__ import annotations

from collections.abc import Callable

from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._transport.checks import MAX_SEQUENCE
from .._transport.scope import Scope
from ..errors import DeadlineExceededError, NotFoundError, RpcError
from ..models import MAX_REPLY_DEPTH, AuthorType, Message, Participant
from .service import Service

_WINDOW = 200  # A reply's conversation is usually among this many messages before it.
_ROOM_FOR_LATER = 20  # How many messages may follow a new one before its context takes another call.
_DEPTH_WORTH_A_PAGE = 3
_FRUITLESS_PAGES = 2


def reply_chain(service: Service, message: Message, scope: Scope) -> list[Message]:
    """Return the ancestors, root first, and the message."""
    return [*_ancestors(service, message, scope, [], _FRUITLESS_PAGES), message]


def with_authors(service: Service, message: Message, recent: int, scope: Scope) -> list[tuple[Message, Participant]]:
    """Return what a model needs to answer the message, with the message itself last."""
    later, earlier, pages = _neighbours(service, message, recent, scope)
    wanted = earlier[:recent]
    if message.reply_to_message_id:
        root_id = message.root_message_id
        wanted += [one for one in earlier if one.root_message_id == root_id][:recent]
        wanted += _ancestors(service, message, scope, earlier, pages)
    by_sequence = {one.sequence: one for one in wanted}
    messages = [by_sequence[sequence] for sequence in sorted(by_sequence)]
    messages += _own_replies(service, message, messages, later, scope)
    messages.append(message)
    author_ids = [one.author_id for one in messages]
    authors = service.participants(list(filter(None, author_ids)), scope)
    return [(one, authors.get(author_id) or _stub(one)) for one, author_id in zip(messages, author_ids, strict=True)]


def _neighbours(
    service: Service, message: Message, recent: int, scope: Scope
) -> tuple[list[Message], list[Message], int]:
    """Return the messages after this one and before it, newest first, and how many more pages are worth reading.

    The topic's newest page usually holds both. It also holds the answers of an agent that is behind.
    """
    is_reply = message.reply_to_message_id is not None
    position = message.sequence
    later: list[Message] = []
    earlier: list[Message] = []
    has_root = not is_reply

    def take(one: Message) -> bool:
        nonlocal has_root
        sequence = one.sequence
        if sequence != position:
            (later if sequence > position else earlier).append(one)
        has_root = has_root or one.id == message.root_message_id
        return has_root and len(earlier) >= recent and sequence <= position

    def take_later(one: Message) -> bool:
        return one.sequence <= position or take(one)

    def oldest() -> int:
        return earlier[-1].sequence if earlier else position

    size = _WINDOW if is_reply else min(recent + _ROOM_FOR_LATER, _WINDOW)
    works = _read_ahead(service, message.topic_id, MAX_SEQUENCE, size, scope, take)
    if works and len(later) + len(earlier) + 1 < size:  # It has all that is needed, or the whole topic.
        return later, earlier, _FRUITLESS_PAGES
    if works and not has_root and len(earlier) < _WINDOW // 2:
        works = _read_ahead(service, message.topic_id, oldest(), _WINDOW, scope, take)
    # Unlike the pages above, the recent messages are promised, so this read may wait or fail.
    earlier += service.history(message.topic_id, lambda: scope, before=oldest(), limit=max(recent - len(earlier), 0))
    if not works and scope.patient and not later:  # It may have waited out the outage that cost the newest page.
        _read_ahead(service, message.topic_id, MAX_SEQUENCE, size, scope, take_later)
    return later, earlier, _FRUITLESS_PAGES if works else 0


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


def _ancestors(service: Service, message: Message, scope: Scope, earlier: list[Message], pages: int) -> list[Message]:
    """Return them root first. ``pages`` is how many pages may be read without finding the next one."""
    known = {one.id: one for one in earlier}

    def take(one: Message) -> bool:
        known[one.id] = one
        return one.id == message.root_message_id

    ancestors: list[Message] = []
    child = message
    while parent_id := child.reply_to_message_id:
        was_read = child is message and earlier
        if parent_id not in known and not was_read and child.reply_depth >= _DEPTH_WORTH_A_PAGE and pages:
            known.clear()
            if not _read_ahead(service, message.topic_id, child.sequence, _WINDOW, scope, take):
                pages = 0
            elif parent_id not in known:
                pages -= 1
        child = known.get(parent_id) or service.get_message(parent_id, scope)
        ancestors.append(child)
    return ancestors[::-1]


def _own_replies(
    service: Service, message: Message, context: list[Message], later: list[Message], scope: Scope
) -> list[Message]:
    """Return this agent's answers to the context that came after the message, so that a follow-up sees them."""
    if not later:
        return []
    parents = {one.id for one in context}
    if message.reply_depth >= MAX_REPLY_DEPTH:
        parents.discard(message.reply_to_message_id or "")  # The answers to the message itself stand there.
    replies = [
        one
        for one in reversed(later)
        if one.author_type is AuthorType.AGENT and one.reply_to_message_id in parents and not one.delegation
    ]
    if not replies:
        return []
    try:
        own_id = service.own_participant(scope).author_id
    except NotFoundError:  # Without a profile, the agent cannot tell which are its own.
        return []
    return [one for one in replies if one.author_id == own_id]


def _stub(message: Message) -> Participant:
    author = pb.Participant(author_id=message.author_id)
    author.author_type = message.author_type  # type: ignore[assignment]
    return Participant(author)
