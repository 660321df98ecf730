"""Let one reader at a time read its backlog.

gRPC releases the GIL twice for each frame. Readers that all read at once spend their time passing it
around, and ten of them together are three times slower than one. So a reader that has read a frame
waits for its turn before it reads the next. A turn is never given back: it is taken over once its
holder has gone quiet or has had its time, so a reader that stalls or dies holds up nobody.
"""

from __future__ import annotations

import os
import threading
import time

from ..._process.clock import monotonic
from ..rules.feed import Feed

# All times are in seconds.
_TURN = 0.01
_QUIET = 0.0003
_LONGEST_WAIT = 2.0  # After this a reader reads one frame out of turn, so that its stream does not look silent.


class ReaderTurns:
    def __init__(self) -> None:
        self.holder: Feed | None = None
        self._ends_at = 0.0
        self._next_in_line = threading.Lock()  # Only its holder polls, and the other readers sleep.

    def take(self, feed: Feed) -> None:
        """Wait until the holder has gone quiet or has had its time, and then become the holder."""
        if not self._next_in_line.acquire(timeout=_LONGEST_WAIT):
            return
        try:
            while (holder := self.holder) and monotonic() < min(holder.frame_at + _QUIET, self._ends_at):
                time.sleep(_QUIET)
            self.holder = feed
            self._ends_at = monotonic() + _TURN
        finally:
            self._next_in_line.release()

    def forget(self, feed: Feed) -> None:
        """Call this when a topic's reader ends. If its feed stayed the holder, the subscription could not be freed."""
        if self.holder is feed:
            self.holder = None


# All subscriptions of a process share the GIL, so they share the turns. A forked child gets new ones, since it may have
# inherited the parent's lock while that was held.
_by_process: dict[int, ReaderTurns] = {}


def of_this_process() -> ReaderTurns:
    return _by_process.setdefault(os.getpid(), ReaderTurns())
