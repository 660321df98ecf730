"""The bounded queue between a subscription's reader thread and the application.

Its methods expect the subscription's lock to be held. The queue shares that lock, so a frame moves
from the queue to the ledger, or a generation leaves both, in one step.
"""

from __future__ import annotations

import math
import queue
from time import monotonic

from .. import process
from ..frames import Frame
from .arrivals import Arrivals

_HOLD_STEP = 0.2  # A reader that adds nothing for this long has caught up.
_LONGEST_HOLD = 5.0  # On a busy topic it never does.


class Inbox(queue.Queue[Frame]):
    """A queue bounded in count and bytes.

    ``add``, ``peek`` and ``remove`` replace ``put`` and ``get``, which know nothing of bytes, would
    take the lock once more, and wake the other side for every item.
    """

    def __init__(self, arrivals: Arrivals, max_count: int, max_bytes: int) -> None:
        super().__init__(max_count)
        self.mutex = arrivals.lock  # type: ignore[assignment]
        self.not_empty = arrivals.condition
        self.not_full = process.Condition(arrivals.lock)
        self.is_blocked = False
        """Whether the reader waits for room."""
        self._arrivals = arrivals
        self._max_bytes = max_bytes
        self._count_limit: float = max_count
        self._byte_limit = max_bytes
        self._bytes = 0
        self._clearings = 0
        self._held_until = self._hold_ends = 0.0

    def add(self, frame: Frame) -> None:
        """Append, waiting for room. An empty queue admits any size; ``clear`` drops a waiting frame."""
        frames, size, clearings = self.queue, len(frame), self._clearings
        while frames and (len(frames) >= self._count_limit or self._bytes + size > self._byte_limit):
            self.not_empty.notify_all()  # A consumer that lets a batch gather need not wait any longer.
            self.is_blocked = True
            self.not_full.wait()
            if clearings != self._clearings:
                return
        frames.append(frame)
        self._bytes += size
        if self._held_until:
            self._held_until = min(monotonic() + _HOLD_STEP, self._hold_ends)
        if self._arrivals.sleepers:
            self.not_empty.notify()

    def peek(self) -> Frame | None:
        """Return the oldest frame, if there is one and it is not held back."""
        if self._held_until:
            if monotonic() < self._held_until:
                self._arrivals.poll_next_time()
                return None
            self._held_until = 0.0
        try:  # No check beforehand would hold: a signal handler may close the subscription in between.
            oldest: Frame = self.queue[0]
        except IndexError:
            self._bytes = 0  # This and the wake-up make up for a ``remove`` that Ctrl-C has cut short.
            if self.is_blocked:
                self._wake_reader()
            return None
        return oldest

    def remove(self, frame: Frame) -> bool:
        """Remove what ``peek`` returned; ``False`` if a signal handler has cleared the queue meanwhile."""
        frames = self.queue
        if not (frames and frames[0] is frame and frames.popleft() is frame):
            return False
        self._bytes -= len(frame)
        self._arrivals.streak += 1
        # Waking the reader for each free place would pass the GIL back and forth too.
        if self.is_blocked and (
            not frames or (2 * len(frames) <= self._count_limit and 2 * self._bytes <= self._byte_limit)
        ):
            self._wake_reader()
        return True

    def clear(self) -> None:
        self.queue.clear()
        self._bytes = 0
        self._clearings += 1
        self.restore_bounds()
        self._wake_reader()

    def read_ahead(self, extra_bytes: int) -> None:
        """Let the reader pass the bounds until they are restored, in search of a status that waits behind the backlog.

        While it is catching up nothing is handed out, as another subscriber may own the topic by now.
        """
        if self._count_limit == self.maxsize:
            self._count_limit, self._byte_limit = math.inf, min(self._bytes, self._max_bytes) + extra_bytes
            if self.is_blocked:
                self._held_until, self._hold_ends = monotonic() + _HOLD_STEP, monotonic() + _LONGEST_HOLD
            self._wake_reader()

    def restore_bounds(self) -> None:
        self._count_limit, self._byte_limit, self._held_until = self.maxsize, self._max_bytes, 0.0

    def _wake_reader(self) -> None:
        self.not_full.notify_all()  # After an interrupted notify, a stale waiter may be first.
        self.is_blocked = False
