"""Follow a topic by polling History, which leaves its subscriber's stream and cursor alone.

A poll asks for the messages after the newest one seen. That alone could miss one: if two are posted at once, the
server may commit sequence 8 before sequence 7, and a poll between the two commits moves on to 8. So every few
seconds a poll is a **sweep**, which reads the latest messages again and yields any that are new. Each message is
swept twice, and so is read three times at most.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._process.clock import monotonic
from ..models import Message

_SWEEP_INTERVAL = 5.0
# A sweep goes back no further than this, so that it stays short on a busy topic or a slow link.
_SWEEP_MESSAGES = 500
_SWEEP_CHARACTERS = 256 << 10


class Follower:
    """One topic's new messages after a sequence. ``read_after`` reads History from a given sequence on."""

    def __init__(
        self, read_after: Callable[[int], Iterator[Message]], after: int, clock: Callable[[], float] = monotonic
    ) -> None:
        self._read_after = read_after
        self._clock = clock
        self._sweep_after = after  # A sweep reads from here.
        self._newest = after  # Any other poll reads from here.
        self._newest_at_last_sweep = after
        self._next_sweep_at = clock() + _SWEEP_INTERVAL
        # The messages after _sweep_after that have been yielded, so that a sweep does not yield them again. The key is
        # the sequence, and the value is the length of the content.
        self._seen: OrderedDict[int, int] = OrderedDict()
        self._characters = 0

    def poll(self, *, last: bool = False) -> Iterator[Message]:
        """Yield what is new. After an error, the next poll carries on with nothing lost or repeated.

        Pass ``last`` if no further poll will follow. That makes this one a sweep.
        """
        began = self._clock()
        sweep_is_due = began >= self._next_sweep_at
        for message in self._read_after(self._sweep_after if sweep_is_due or last else self._newest):
            sequence = message.sequence
            if sequence > self._sweep_after and sequence not in self._seen:
                self._seen[sequence] = len(message.content)
                self._characters += self._seen[sequence]
                self._newest = max(self._newest, sequence)
                yield message
            while self._is_too_long() and next(iter(self._seen)) <= sequence:
                self._forget_oldest()
        if sweep_is_due:
            # What was known at the previous sweep has now been swept twice, so later sweeps can begin after it.
            while self._seen and next(iter(self._seen)) <= self._newest_at_last_sweep:
                self._forget_oldest()
            self._newest_at_last_sweep = self._newest
            self._next_sweep_at = began + _SWEEP_INTERVAL

    def _is_too_long(self) -> bool:
        return len(self._seen) > _SWEEP_MESSAGES or self._characters > _SWEEP_CHARACTERS

    def _forget_oldest(self) -> None:
        sequence, length = self._seen.popitem(last=False)
        self._characters -= length
        self._sweep_after = max(self._sweep_after, sequence)
