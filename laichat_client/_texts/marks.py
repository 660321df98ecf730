"""The marks of parts and notes. Servers have stored them, so their form must never change."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..models import AuthorType, Message

NOTE = "⟦⏳⟧"

_PART = re.compile(r"⟦([1-9][0-9]{0,2})/(…|\1)⟧(?:\n|\Z)")
# A server may trim a post, so a mark after white space would come to stand first.
_IMITATION = re.compile(r"([\s\ufeff]*)⟦([0-9]+/(?:…|[0-9]+)|⏳)⟧")


class Part(NamedTuple):
    number: int
    is_last: bool
    body: str
    """All that follows the line with the mark."""

    @property
    def is_head(self) -> bool:
        return self.number == 1 and not self.is_last

    def content(self) -> str:
        """Return the part as it is posted."""
        return f"⟦{self.number}/{self.number if self.is_last else '…'}⟧\n{self.body}"


def part_of(message: Message) -> Part | None:
    """Return the part that a stored message holds, or ``None`` if it is no part."""
    if not _may_have_a_mark(message):
        return None
    content = message.content
    found = _PART.match(content)
    if found is None:
        return None
    part = Part(int(found[1]), found[2] != "…", content[found.end() :])
    return part if part.is_head or message.reply_to_message_id else None


def is_head(message: Message) -> bool:
    part = part_of(message)
    return part is not None and part.is_head


def is_note(message: Message) -> bool:
    return _may_have_a_mark(message) and message.reply_to_message_id is not None and message.content.startswith(NOTE)


def finishes_no_text(message: Message) -> bool:
    """Whether it is a note, or a part that is not the last. A reader has nothing to do when such a message comes."""
    part = part_of(message)
    return is_note(message) if part is None else not part.is_last


def escape(text: str) -> str:
    """Give square brackets to a mark that begins the application's own text.

    A bot may repeat what a person has typed. Without this, that person could make it post a note or a part.
    """
    found = _IMITATION.match(text)
    return text if found is None else f"{found[1]}[{found[2]}]{text[found.end() :]}"


def _may_have_a_mark(message: Message) -> bool:
    """Anybody can type a mark, so it counts only in an agent's message. A task is always one whole message."""
    return message.author_type is AuthorType.AGENT and message.delegation is None
