"""When each topic's machine next wants a TICK. The subscription's lock must be held."""

from __future__ import annotations

import heapq
import itertools
import math

from ..rules.feed import Feed


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Feed]] = []
        self._tiebreak = itertools.count()  # Feeds cannot be compared.
        self._due_at: dict[Feed, float] = {}  # Each topic's valid entry in the heap. Its others are ignored.

    @property
    def earliest(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, feed: Feed, at: float) -> None:
        """Make sure that the topic is due by this time.

        If the timer has moved later, the old entry stays. That costs one early TICK, after which it is set again.
        """
        if at < self._due_at.get(feed, math.inf):
            self._due_at[feed] = at
            heapq.heappush(self._heap, (at, next(self._tiebreak), feed))

    def pop_due(self, now: float) -> Feed | None:
        while self.earliest <= now:
            at, _, feed = heapq.heappop(self._heap)
            if at == self._due_at.get(feed):
                del self._due_at[feed]
                return feed
        return None
