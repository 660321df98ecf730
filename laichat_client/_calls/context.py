"""Choose the messages that a model needs to answer a message, and look up their authors."""

from __future__ import annotations

from .._proto import chat_pb2 as pb
from .._texts import marks, prompt
from .._texts.joining import Joiner, replaced
from .._transport.scope import Scope
from ..errors import NotFoundError
from ..models import MAX_REPLY_DEPTH, AuthorType, Message, Participant
from . import surroundings
from .service import Service
from .texts import read_text

_MESSAGES_PER_TEXT = 3  # Notes and parts stand among the texts, so a prompt reads this many times more.


def with_authors(service: Service, message: Message, recent: int, scope: Scope) -> list[tuple[Message, Participant]]:
    """Return the context as it is stored, with the message itself last."""
    near = surroundings.neighbours(service, message, recent, recent, scope)
    ancestors = surroundings.ancestors(service, message, scope, near)
    others = [one for one in [*near.later, *near.earlier] if not _is_part_of(one, message)]
    return _with_authors(service, [*_choose(service, message, recent, others, ancestors, scope), message], scope)


def for_prompt(service: Service, message: Message, recent: int, scope: Scope) -> prompt.Context:
    """Return the context as whole texts."""
    near = surroundings.neighbours(service, message, recent, _MESSAGES_PER_TEXT * recent, scope)
    old_parts: list[Message] = []
    ancestors = surroundings.ancestors(service, message, scope, near, old_parts)
    stored = [*near.later, *near.earlier, *ancestors, *old_parts]
    texts = _Texts(message, stored)
    # An old text's parts may lie beyond the page around it. Without them, the model would get only its beginning.
    oldest_read = near.earlier[-1].sequence if near.earlier else message.sequence
    if heads := [head for head in texts.unfinished_heads(ancestors) if head.sequence < oldest_read]:
        stored += [part for head in heads for part in read_text(service, head, scope, before=message.sequence)]
        texts = _Texts(message, stored)
    message = texts.message
    parent = texts.parent(ancestors)

    chosen = _choose(service, message, recent, texts.others(), texts.holding(ancestors), scope)
    others = [text for text in chosen if parent is None or text.id != parent.id]
    everything = [*others, parent or message, message]
    return prompt.Context(
        message,
        parent,
        conversation=[text for text in others if text.root_message_id == message.root_message_id],
        rest_of_topic=[text for text in others if text.root_message_id != message.root_message_id],
        names={author.author_id: author.name for _, author in _with_authors(service, everything, scope)},
        own_id=_own_id(service, everything, scope),
    )


class _Texts:
    """The finished texts among the stored messages around a message."""

    def __init__(self, message: Message, stored: list[Message]) -> None:
        self._joiner = Joiner()
        joined = {one.sequence: self._joiner.add(one) for one in _oldest_first([*stored, message])}
        # In the plain loop the message may be a last part, which then stands for its text.
        self.message = joined.pop(message.sequence) or message
        # Leave out a last part that did not join. Its head is older than the messages that were read.
        self._by_id = {text.id: text for text in joined.values() if text and not marks.part_of(text)}

    def others(self) -> list[Message]:
        return list(self._by_id.values())

    def holding(self, stored: list[Message]) -> list[Message]:
        """Return the finished texts that these stored messages belong to."""
        ids = (self._joiner.text_id(one.id) for one in stored)
        return [self._by_id[text_id] for text_id in ids if text_id in self._by_id]

    def unfinished_heads(self, stored: list[Message]) -> list[Message]:
        return [one for one in stored if self._joiner.unfinished(one.id)]

    def parent(self, ancestors: list[Message]) -> Message | None:
        """Return the text that the message replies to, even if that is a note or is unfinished."""
        stored = next((one for one in reversed(ancestors) if one.id != self.message.id), None)
        if stored is None:
            return None
        text_id = self._joiner.text_id(stored.id)
        return self._by_id.get(text_id) or self._joiner.unfinished(text_id) or _without_mark(stored)


def _choose(
    service: Service, message: Message, recent: int, others: list[Message], ancestors: list[Message], scope: Scope
) -> list[Message]:
    """Return the context without the message itself, oldest first."""
    position = message.sequence
    newest_first = _oldest_first(others)[::-1]
    later = [one for one in newest_first if one.sequence > position]
    earlier = newest_first[len(later) :]
    root_id = message.root_message_id
    conversation = [one for one in earlier if one.root_message_id == root_id]
    chosen = _oldest_first([*earlier[:recent], *conversation[:recent], *ancestors])
    return chosen + _own_replies(service, message, chosen, later, scope)


def _oldest_first(messages: list[Message]) -> list[Message]:
    """Sort them, and keep the last of those that have the same sequence."""
    by_sequence = {one.sequence: one for one in messages}
    return [by_sequence[sequence] for sequence in sorted(by_sequence)]


def _is_part_of(stored: Message, text: Message) -> bool:
    """Whether a stored message belongs to the text. A handler's message may be joined from parts; leave those out."""
    return stored.id == text.id or (stored.reply_to_message_id == text.id and marks.part_of(stored) is not None)


def _without_mark(message: Message) -> Message:
    part = marks.part_of(message)
    return replaced(message, content=part.body if part else message.content.removeprefix(marks.NOTE).strip())


def _with_authors(service: Service, messages: list[Message], scope: Scope) -> list[tuple[Message, Participant]]:
    author_ids = [one.author_id for one in messages]
    authors = service.participants(list(filter(None, author_ids)), scope)
    return [(one, authors.get(author_id) or _stub(one)) for one, author_id in zip(messages, author_ids, strict=True)]


def _own_replies(
    service: Service, message: Message, context: list[Message], later: list[Message], scope: Scope
) -> list[Message]:
    """Return this agent's answers to the context that came after the message, so that a follow-up sees them."""
    if not later:
        return []
    parents = {one.id for one in context}
    if message.reply_depth >= MAX_REPLY_DEPTH:
        # At the depth limit, answers to the message itself are posted under its parent. They are not its context.
        parents.discard(message.reply_to_message_id or "")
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
