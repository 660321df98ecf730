"""The conversation around a message, in as few round trips as possible."""

from __future__ import annotations

from collections.abc import Callable

from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._texts import marks, prompt
from .._texts.joining import Joiner, replaced
from .._transport.checks import MAX_SEQUENCE
from .._transport.scope import Scope
from ..errors import DeadlineExceededError, NotFoundError, RpcError
from ..models import MAX_REPLY_DEPTH, AuthorType, Message, Participant
from .service import Service

_WINDOW = 200  # A reply's conversation is usually among this many messages before it.
_ROOM_FOR_LATER = 20  # How many messages may follow a new one before its context takes another call.
_DEPTH_WORTH_A_PAGE = 3
_FRUITLESS_PAGES = 2
_MESSAGES_PER_TEXT = 3  # Notes and parts stand among the texts, so a prompt reads this many times more.


def reply_chain(service: Service, message: Message, scope: Scope) -> list[Message]:
    """Return the ancestors, root first, and the message."""
    return [*_ancestors(service, message, scope, [], _FRUITLESS_PAGES), message]


def with_authors(service: Service, message: Message, recent: int, scope: Scope) -> list[tuple[Message, Participant]]:
    """Return what a model needs to answer the message, with the message itself last."""
    later, earlier, pages = _neighbours(service, message, recent, recent, scope)
    earlier = [one for one in earlier if not _is_part_of(one, message)]
    ancestors = _ancestors(service, message, scope, earlier, pages)
    messages = _choose(service, message, recent, later, earlier, ancestors, scope)
    return _with_authors(service, [*messages, message], scope)


def for_prompt(service: Service, message: Message, recent: int, scope: Scope) -> prompt.Context:
    """Return the same choice as ``with_authors``, made among whole texts."""
    later, earlier, pages = _neighbours(service, message, recent, _MESSAGES_PER_TEXT * recent, scope)
    old_parts: list[Message] = []
    ancestors = _ancestors(service, message, scope, earlier, pages, old_parts)
    stored = _oldest_first([*later, *earlier, *ancestors, *old_parts, message])

    joiner = Joiner()
    joined = {one.sequence: joiner.add(one) for one in stored}
    message = joined[message.sequence] or message
    # A last part that is still a part here has its head beyond the messages that were read.
    texts = {text.id: text for text in joined.values() if text and text.id != message.id and not marks.part_of(text)}
    ancestor_ids = [joiner.text_id(one.id) for one in ancestors]
    parent = None
    if ancestors and ancestor_ids[-1] == message.id:  # The message is a last part, so its own head is no parent.
        del ancestors[-1], ancestor_ids[-1]
    if ancestors:
        parent = texts.get(ancestor_ids[-1]) or joiner.unfinished(ancestor_ids[-1]) or _without_mark(ancestors[-1])

    newest_first = list(texts.values())[::-1]
    chosen = _choose(
        service,
        message,
        recent,
        [text for text in newest_first if text.sequence > message.sequence],
        [text for text in newest_first if text.sequence < message.sequence],
        [texts[text_id] for text_id in ancestor_ids if text_id in texts],
        scope,
    )
    others = [text for text in chosen if parent is None or text.id != parent.id]
    everything = [*others, *filter(None, [parent]), message]
    return prompt.Context(
        message,
        parent,
        conversation=[text for text in others if text.root_message_id == message.root_message_id],
        rest_of_topic=[text for text in others if text.root_message_id != message.root_message_id],
        names={author.author_id: author.name for _, author in _with_authors(service, everything, scope)},
        own_id=_own_id(service, everything, scope),
    )


def _choose(
    service: Service,
    message: Message,
    recent: int,
    later: list[Message],
    earlier: list[Message],
    ancestors: list[Message],
    scope: Scope,
) -> list[Message]:
    """Return the context without the message itself, oldest first. ``later`` and ``earlier`` are newest first."""
    conversation = [one for one in earlier if one.root_message_id == message.root_message_id]
    chosen = _oldest_first([*earlier[:recent], *conversation[:recent], *ancestors])
    return chosen + _own_replies(service, message, chosen, later, scope)


def _oldest_first(messages: list[Message]) -> list[Message]:
    """Sort them, and keep the last of those that have the same sequence."""
    by_sequence = {one.sequence: one for one in messages}
    return [by_sequence[sequence] for sequence in sorted(by_sequence)]


def _is_part_of(stored: Message, text: Message) -> bool:
    """A handler's message may be a joined text, whose own parts are no context for it."""
    return stored.id == text.id or (stored.reply_to_message_id == text.id and marks.part_of(stored) is not None)


def _without_mark(message: Message) -> Message:
    part = marks.part_of(message)
    return replaced(message, content=part.body if part else message.content.removeprefix(marks.NOTE).strip())


def _with_authors(service: Service, messages: list[Message], scope: Scope) -> list[tuple[Message, Participant]]:
    author_ids = [one.author_id for one in messages]
    authors = service.participants(list(filter(None, author_ids)), scope)
    return [(one, authors.get(author_id) or _stub(one)) for one, author_id in zip(messages, author_ids, strict=True)]


def _neighbours(
    service: Service, message: Message, recent: int, wanted: int, scope: Scope
) -> tuple[list[Message], list[Message], int]:
    """Return the messages after this one and before it, newest first, and how many more pages are worth reading.

    It returns ``recent`` earlier messages at least, and ``wanted`` if that takes no further call. The topic's
    newest page usually holds all that is needed. It also holds the answers of an agent that is behind.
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
        return has_root and len(earlier) >= wanted and sequence <= position

    def take_later(one: Message) -> bool:
        return one.sequence <= position or take(one)

    def oldest() -> int:
        return earlier[-1].sequence if earlier else position

    size = _WINDOW if is_reply else min(wanted + _ROOM_FOR_LATER, _WINDOW)
    works = _read_ahead(service, message.topic_id, MAX_SEQUENCE, size, scope, take)
    if works and len(later) + len(earlier) + 1 < size:  # It has all that is needed, or the whole topic.
        return later, earlier, _FRUITLESS_PAGES
    if works and not has_root and len(earlier) < _WINDOW // 2:
        works = _read_ahead(service, message.topic_id, oldest(), _WINDOW, scope, take)
    if len(earlier) < recent:  # Unlike the pages above, these are promised, so this read may wait or fail.
        earlier += service.history(message.topic_id, lambda: scope, before=oldest(), limit=wanted - len(earlier))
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


def _ancestors(
    service: Service,
    message: Message,
    scope: Scope,
    earlier: list[Message],
    pages: int,
    parts: list[Message] | None = None,
) -> list[Message]:
    """Return them root first. ``pages`` is how many pages may be read without finding the next one.

    If ``parts`` is given, the other parts of ancestors that are long texts are added to it.
    """
    known = {one.id: one for one in earlier}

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
        child = known.get(parent_id) or fetch(parent_id)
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
    own_id = _own_id(service, replies, scope)
    return [one for one in replies if one.author_id == own_id]


def _own_id(service: Service, messages: list[Message], scope: Scope) -> str | None:
    """Return this agent's id, if it may have written one of these. Only the first such question takes a call."""
    if not any(one.author_type is AuthorType.AGENT for one in messages):
        return None
    try:
        return service.own_participant(scope).author_id
    except NotFoundError:  # Without a profile, the agent cannot tell which are its own.
        return None


def _stub(message: Message) -> Participant:
    author = pb.Participant(author_id=message.author_id)
    author.author_type = message.author_type  # type: ignore[assignment]
    return Participant(author)
