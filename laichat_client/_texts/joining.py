"""Show readers whole texts in place of parts. All joining goes through ``Joiner``, so that they see the same text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..models import Message
from . import fences, marks
from .marks import Part


class Joiner:
    """Takes stored messages, oldest first, and gives back finished texts.

    :param read_parts: Given a last part whose text this joiner has not seen, it returns the messages from
        the head up to that part.
    :param rereads: Whether to use ``read_parts`` for every text. This is for a reader that follows a topic for a
        while. A restore can remove parts that it has seen, and another text's parts can then take their places.
    """

    def __init__(
        self, read_parts: Callable[[Message], Iterable[Message]] | None = None, *, rereads: bool = False
    ) -> None:
        self._read_parts = read_parts
        self._rereads = rereads
        self._heads: dict[str, Message] = {}
        # For each unfinished text, by its head's id: the body of each part, by its number.
        self._bodies: dict[str, dict[int, str]] = {}
        self._head_ids: dict[str, str] = {}  # For every later part that was seen.

    def add(self, message: Message) -> Message | None:
        """Return the text that this message finishes, which is usually the message itself.

        A note or an earlier part gives ``None``. A last part whose other parts cannot be found comes back unjoined.
        """
        part = marks.part_of(message)
        if part is None:
            return None if marks.is_note(message) else self.under_head(message)
        if not part.is_last:
            self._keep(message, part)
            return None
        # With `rereads`, forget all but the head. `_finish` then finds parts missing, and they are read again.
        if self._rereads and (head := self._head_of(message)):
            self._bodies[head.id] = {1: self._bodies[head.id][1]}
        text = self._finish(message, part)
        if text is None and self._read_parts:
            for earlier in self._read_parts(message):
                if (earlier_part := marks.part_of(earlier)) and not earlier_part.is_last:
                    self._keep(earlier, earlier_part)
            text = self._finish(message, part)
        if text is None and part.number == 1:  # It needs no other part, so it is whole even without its head.
            text = replaced(message, content=part.body)
        return self.under_head(text or message)

    def follow_parts_of(self, texts: Iterable[Message]) -> None:
        """Treat these messages as heads, although ``add`` will get only what follows them.

        A question may be a long text. A reply to any of its parts is then recognised as a reply to the question.
        """
        for text in texts:
            self._keep(text, Part(1, False, ""))

    def text_id(self, message_id: str) -> str:
        """Return the id of the text that a stored message belongs to. A long text has its head's."""
        return self._head_ids.get(message_id, message_id)

    def under_head(self, message: Message) -> Message:
        """Make a reply to any part of a text a reply to the text."""
        head_id = self._head_ids.get(message.reply_to_message_id or "") if self._head_ids else None
        return message if head_id is None else replaced(message, reply_to_message_id=head_id)

    def unfinished(self, head_id: str) -> Message | None:
        """Return as much as there is of a text that has no last part."""
        if head_id not in self._heads:
            return None
        bodies = self._bodies[head_id]
        return replaced(self._heads[head_id], content=join([bodies[number] for number in sorted(bodies)]))

    def _keep(self, message: Message, part: Part) -> None:
        if part.is_head:
            self._heads[message.id] = message
            self._bodies.setdefault(message.id, {1: part.body})
        elif head := self._head_of(message):
            self._bodies[head.id].setdefault(part.number, part.body)
            self._head_ids[message.id] = head.id

    def _finish(self, last: Message, part: Part) -> Message | None:
        head = self._head_of(last)
        if head is None or not self._bodies[head.id].keys() >= set(range(1, part.number)):
            return None
        del self._heads[head.id]
        bodies = self._bodies.pop(head.id)
        self._head_ids[last.id] = head.id
        content = join([*(bodies[number] for number in range(1, part.number)), part.body])
        return replaced(head, content=content, sequence=last.sequence, created_at=last.to_dict()["created_at"])

    def _head_of(self, part: Message) -> Message | None:
        """Only a head's own author can add to its text."""
        head = self._heads.get(part.reply_to_message_id or "")
        return head if head is not None and head.author_id == part.author_id else None


def join(bodies: list[str]) -> str:
    pieces = bodies[:1]
    for body in bodies[1:]:
        pieces[-1:] = fences.remove_added(pieces[-1], body)
    return "".join(pieces)


def replaced(message: Message, **fields: Any) -> Message:
    """Return a copy with other values in some fields."""
    return Message.from_dict({**message.to_dict(), **fields})


def whole_texts(messages: Iterable[Message]) -> Iterator[Message]:
    """Iterate over the finished texts among stored messages, which you give oldest first. It makes no call.

    A text that was posted in parts comes as one message, where its last part stood. It has the id, parent
    and depth of its first part, and the sequence and time of its last. A reply to any part names that id as
    its parent. Progress notes and unfinished texts are left out. If the messages begin in the middle of a
    text, its last part comes as it is stored.

    :raises ValueError: A topic's messages are not oldest first, as ``history`` gives them with ``after`` or ``since``.
    """
    if isinstance(messages, (str, bytes)) or not isinstance(messages, Iterable):
        raise TypeError(f"whole_texts() takes a list or an iterator of messages, not {type(messages).__name__}")
    return filter(None, map(Joiner().add, _oldest_first(messages)))


def _oldest_first(messages: Iterable[Message]) -> Iterator[Message]:
    """In another order no part would join, and long texts would be missing without a sign."""
    newest: dict[str, int] = {}
    for message in messages:
        if not isinstance(message, Message):
            raise TypeError(f"whole_texts() takes Message objects, not {type(message).__name__}")
        topic_id = message.topic_id
        sequence = message.sequence
        if sequence < newest.get(topic_id, 0):
            raise ValueError(
                f"whole_texts() takes messages oldest first, but sequence {sequence} came after {newest[topic_id]}; "
                "pass after= or since= to history()"
            )
        newest[topic_id] = sequence
        yield message
