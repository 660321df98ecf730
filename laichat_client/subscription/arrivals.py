"""How consumers wait for frames."""

from __future__ import annotations

import threading

from .. import process

_BURST = 3  # Frames in a row, without waiting, that show a burst.
_BURST_PAUSE = 0.002  # A longer pause was no faster.


class Arrivals:
    """Where consumers wait for frames. An agent's subscriptions share one, and with it their lock."""

    def __init__(self) -> None:
        # Re-entrant, and Condition.wait releases all its levels: a signal handler that interrupts
        # the holder can still take it, and can wait for the other threads.
        self.lock = threading.RLock()
        self.condition = process.Condition(self.lock)
        self.sleepers = 0
        self.streak = 0
        """Frames taken since a consumer last had to wait."""

    def poll_next_time(self) -> None:
        """Make the next wait a short one, for a change that nobody will announce."""
        self.streak = _BURST

    def wait(self, timeout: float | None) -> None:
        """Wait for a frame or any other change. It may return early."""
        streak, self.streak = self.streak, 0
        if streak >= _BURST:
            # Being woken for each message of a burst passes the GIL back and forth, which halves the
            # rate. So let a batch gather. A lone message follows no streak and is not delayed.
            self.condition.wait(_BURST_PAUSE if timeout is None else min(timeout, _BURST_PAUSE))
            return
        self.sleepers += 1
        try:
            process.wait(self.condition, timeout)
        finally:
            self.sleepers -= 1
