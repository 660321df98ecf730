"""Follow a topic by polling History, which leaves its subscriber's stream and cursor alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._process.clock import monotonic
from ..models import Message

# A lower sequence can be committed after a higher one, so each poll covers the latest messages again.
_OVERLAP_SECONDS = 10.0
_OVERLAP_MESSAGES = 100
_OVERLAP_CHARACTERS = 256 << 10


class Follower:
    def __init__(self, read_after: Callable[[int], Iterator[Message]], after: int) -> None:
        self._read_after = read_after
        self._floor = after
        self._overlap: OrderedDict[int, tuple[float, int]] = OrderedDict()
        self._characters = 0

    def poll(self, clock: Callable[[], float] = monotonic) -> Iterator[Message]:
        """Yield what is new. After an error, the next poll carries on with nothing lost or repeated."""
        began = clock()
        for message in self._read_after(self._floor):
            sequence = message.sequence
            if sequence > self._floor and sequence not in self._overlap:
                self._overlap[sequence] = _, size = began, len(message.content)
                self._characters += size
                yield message
            self._shrink(sequence, began)

    def _shrink(self, read_up_to: int, now: float) -> None:
        while self._overlap:
            oldest, (seen_at, size) = next(iter(self._overlap.items()))
            small = len(self._overlap) <= _OVERLAP_MESSAGES and self._characters <= _OVERLAP_CHARACTERS
            if oldest > read_up_to or (small and now - seen_at < _OVERLAP_SECONDS):
                return
            del self._overlap[oldest]
            self._floor, self._characters = max(self._floor, oldest), self._characters - size
