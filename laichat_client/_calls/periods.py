"""Reading the messages of a period of time from History, which can only be asked by sequence.

Times rise with sequences, but not strictly: a transaction can take its time before it takes its sequence, and
the clocks of two servers differ. So the search for a period's edge aims five minutes outside the period. The
walk starts there, checks each message's own time, and ends as far beyond the other edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice, takewhile
from typing import Protocol

from .. import _arguments as checks
from ..errors import RpcError
from ..models import Message

_DISORDER = timedelta(minutes=5)
"""The most by which a message's time is assumed to lie before that of a message with a lower sequence."""


class Walk(Protocol):
    """Reads one topic by sequence, as ``paging.walk`` does."""

    def __call__(self, *, before: int = ..., after: int | None = ..., limit: int = ...) -> Iterator[Message]: ...


def check_time(name: str, value: datetime, keyword_for_sequences: str) -> datetime:
    """Return a datetime that has a time zone."""
    if not isinstance(value, datetime):
        cure = f"; for a sequence number, use {keyword_for_sequences}=" if isinstance(value, int) else ""
        raise TypeError(f"{name} must be a datetime with a time zone, not {type(value).__name__}{cure}")
    if value.utcoffset() is None:
        raise ValueError(f"{name} has no time zone; give it a tzinfo, or call .astimezone() if it is in local time")
    return value


@dataclass(frozen=True)
class Period:
    """From ``since`` up to, but not including, ``until``. ``None`` leaves that side open."""

    since: datetime | None
    until: datetime | None

    def __post_init__(self) -> None:
        # As timestamps, because Python compares two times of one zone by the wall clock, which goes back in autumn.
        if self.since and self.until and self.since.timestamp() > self.until.timestamp():
            raise ValueError(f"since ({self.since}) is later than until ({self.until})")

    def holds(self, message: Message) -> bool:
        time = _time_of(message)
        return (self.since is None or self.since <= time) and (self.until is None or time < self.until)

    # These two subtract one time from the other, since moving an edge would overflow at datetime.min or max.

    def begins_well_after(self, message: Message) -> bool:
        """Whether neither this message nor one with a lower sequence can be in the period."""
        return self.since is not None and self.since - _time_of(message) > _DISORDER

    def may_reach(self, message: Message) -> bool:
        """Whether this message, or one with a higher sequence, can be earlier than the period's end."""
        return self.until is None or _time_of(message) - self.until < _DISORDER


def messages_in(period: Period, walk: Walk, *, before: int, after: int | None, limit: int) -> Iterator[Message]:
    """Iterate lazily: oldest first if there is a ``since`` or an ``after``, and otherwise newest first."""
    messages = filter(period.holds, _messages_around(period, walk, before, after))
    return messages if limit == checks.MAX_SEQUENCE else islice(messages, limit)


def _messages_around(period: Period, walk: Walk, before: int, after: int | None) -> Iterator[Message]:
    if period.since is not None:
        after = _bisect(walk, period.begins_well_after, after or 0, before)
    if after is None:
        yield from walk(before=_bisect(walk, period.may_reach, 0, before) + 1)
    else:
        yield from takewhile(period.may_reach, walk(before=before, after=after))


def _bisect(walk: Walk, is_early: Callable[[Message], bool], after: int, before: int) -> int:
    """Return the sequence of an early message whose successor is not early, or ``after`` if the first is not.

    Only the messages between the two bounds count. Each step reads one message, and narrows the bounds.
    """
    from_the_top = True
    while before - after > 1:
        if from_the_top:
            # The upper bound lies in a gap, which can be huge since all topics share the sequences.
            # Halving a gap would take many calls. Asking for the message below it takes one.
            message = next(walk(before=before, limit=1), None)
            if message is None or message.sequence <= after:
                break
            if is_early(message):
                return message.sequence
            before = message.sequence
            from_the_top = False
            continue
        middle = (after + before) // 2
        message = next(walk(after=middle - 1, before=before, limit=1), None)
        if message is not None and is_early(message):
            after = message.sequence
        else:
            before = middle
            from_the_top = message is None
    return after


def _time_of(message: Message) -> datetime:
    time = message.created_at
    if time is None:
        # Any guess could send the search the wrong way, and messages would be left out in silence.
        raise RpcError(f"the server gave message {message.id} no time, so it cannot be searched by time", "INTERNAL")
    return time
