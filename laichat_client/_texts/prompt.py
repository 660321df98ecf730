"""Turn whole texts into the turns that chat models take, within a budget of characters."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass
from typing import Any

from ..models import Message

SMALLEST_BUDGET = 500
"""Enough for two messages with their tags, and for the placeholder."""

_PLACEHOLDER = "(The chat so far.)"  # The first turn, if the oldest text is the agent's own.
_BETWEEN_TEXTS = "\n\n"
_CUT = "\n[… cut …]\n"
_LONGEST_NAME = 64
_SHORTEST_EXCERPT = 100  # Less of a long text than this tells a model nothing.
# The bracket that would begin our tag, also with a slash, spaces or invisible characters after it.
_TAG_BRACKET = re.compile(r"<(?=[^\w<>]*message)", re.IGNORECASE)


@dataclass(frozen=True)
class Context:
    """The texts around a message. Each list is oldest first, and no text is in two places."""

    message: Message
    parent: Message | None
    conversation: list[Message]
    rest_of_topic: list[Message]
    names: dict[str, str]
    """Each author's name, by id."""
    own_id: str | None


class _Entry:
    """One text in the prompt."""

    def __init__(self, message: Message, context: Context) -> None:
        self.message = message
        is_own = message.author_id == context.own_id
        self.role = "assistant" if is_own else "user"
        # Escape our tag in the text. Otherwise a person could type one, and pose as somebody else.
        self._text = _TAG_BRACKET.sub("&lt;", message.content)
        name = html.escape(" ".join(context.names[message.author_id].split()))[:_LONGEST_NAME]
        self._opening = "" if is_own else f'<message from="{name}">'
        self._closing = "" if is_own else "</message>"
        self._overhead = len(self._opening + self._closing + _BETWEEN_TEXTS)
        self.size = self._overhead + len(self._text)
        self.smallest_size = min(self.size, self._overhead + _SHORTEST_EXCERPT)

    def render(self, size: int) -> str:
        """Return it in no more than this size. A long text loses its middle, since people ask at either end."""
        text = self._text
        if size < self.size:
            kept = size - self._overhead - len(_CUT)
            text = text[: kept - kept // 2] + _CUT + text[len(text) - kept // 2 :]
        return self._opening + text + self._closing


def turns(context: Context, max_chars: int) -> list[Any]:
    """Return the rest of the topic, then the conversation, then the parent, and last the message."""
    budget = max_chars - len(_PLACEHOLDER)
    pair = _share([_Entry(one, context) for one in (context.parent, context.message) if one], budget)
    budget -= sum(pair.values())
    conversation = _share(_newest_that_fit([_Entry(one, context) for one in context.conversation], budget), budget)
    budget -= sum(conversation.values())
    rest = _newest_first([_Entry(one, context) for one in context.rest_of_topic], budget, max_chars // 5)

    result: list[dict[str, str]] = []
    for entry, size in {**_by_conversation(rest), **conversation, **pair}.items():
        if not result and entry.role == "assistant":  # Some models refuse a chat that the assistant begins.
            result.append({"role": "user", "content": _PLACEHOLDER})
        if result and result[-1]["role"] == entry.role:  # Some also refuse two turns of one role in a row.
            result[-1]["content"] += _BETWEEN_TEXTS + entry.render(size)
        else:
            result.append({"role": entry.role, "content": entry.render(size)})
    return result


def _share(entries: list[_Entry], budget: int) -> dict[_Entry, int]:
    """Return the size of each entry. Short ones stay whole, and long ones share what is left evenly."""
    sizes = {entry: entry.smallest_size for entry in entries}
    left = budget - sum(sizes.values())
    by_need = sorted(entries, key=lambda entry: entry.size - entry.smallest_size)
    for index, entry in enumerate(by_need):
        extra = min(entry.size - entry.smallest_size, left // (len(entries) - index))
        sizes[entry] += extra
        left -= extra
    return sizes


def _newest_that_fit(entries: list[_Entry], budget: int) -> list[_Entry]:
    """Drop the oldest entries until an excerpt of each of the others fits."""
    start = len(entries)
    while start and entries[start - 1].smallest_size <= budget:
        start -= 1
        budget -= entries[start].smallest_size
    return entries[start:]


def _newest_first(entries: list[_Entry], budget: int, largest: int) -> dict[_Entry, int]:
    """Return the size of each entry, going back in time until the budget is spent."""
    sizes = {}
    for entry in reversed(entries):
        size = min(entry.size, largest, budget)
        if size < entry.smallest_size:
            break
        sizes[entry] = size
        budget -= size
    return sizes


def _by_conversation(sizes: dict[_Entry, int]) -> dict[_Entry, int]:
    """Put the texts of each conversation together, so that an answer follows its question."""
    entries = sorted(sizes, key=lambda entry: entry.message.sequence)
    latest = {entry.message.root_message_id: entry.message.sequence for entry in entries}
    entries.sort(key=lambda entry: latest[entry.message.root_message_id])
    return {entry: sizes[entry] for entry in entries}
