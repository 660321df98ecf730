"""One Subscribe stream, and what is due on it when. The rules take the time as an argument and do no I/O."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from ..connection import Connection
from ..errors import ChatError
from ..retry import Backoff

ACK_INTERVAL = 0.02
HEALTHY_AFTER = 1.5
"""Seconds of life that prove a stream healthy, as a confirmed ACK does."""
STATUS_SILENCE = 3.0
"""Seconds without a frame, after a rejected ACK, that prove that no ABORTED is on its way."""
OWNERSHIP_INTERVAL = 2.0
"""Seconds between repeats of the last ACK while the reader waits for room, and so cannot see an ABORTED."""

_ACK_BACKOFF = Backoff(ACK_INTERVAL, 1.0)
_PROBE_SPACING = 0.2
_OVERSLEEP = 0.05


class Chore(enum.Enum):
    NONE = enum.auto()
    ACKNOWLEDGE = enum.auto()
    PROBE = enum.auto()
    READ_HEAD = enum.auto()
    CUT = enum.auto()


@dataclass(eq=False, repr=False)
class Stream:
    """One attempt to subscribe. Times are on the monotonic clock."""

    connection: Connection
    ready_by: float
    timeout: float
    probe_interval: float

    generation: int = 0
    ready_at: float = math.inf
    frame_at: float = 0.0
    answered_at: float = 0.0
    cut_because: ChatError | None = None

    ack_at: float = 0.0
    ack_failures: int = 0
    ack_confirmed: bool = False

    probe_wanted_at: float = 0.0
    probe_sent_at: float = 0.0
    probe_passed_at: float = 0.0

    rejection: ChatError | None = None
    """Why the server rejected an ACK. From then on, frames are discarded."""
    head: int | None = None
    """The topic's newest sequence after the rejection."""
    passed_head: bool = False

    def next_chore(self, *, ack_due: bool, flushing: bool) -> tuple[float, Chore]:
        """Return what the ACK thread must do next, and when."""
        if self.cut_because:
            return math.inf, Chore.NONE
        if not self.generation:
            return self.ready_by, Chore.CUT
        if self.rejection:
            # A replaced stream ends with ABORTED once its backlog is read. One that falls silent
            # instead, or brings a message posted after the rejection, was not replaced.
            silent_at, head_at = self.frame_at + STATUS_SILENCE, self.probe_sent_at + _PROBE_SPACING
            if self.head is None:
                return (head_at, Chore.READ_HEAD) if head_at < silent_at else (silent_at, Chore.CUT)
            return (0.0 if self.passed_head else silent_at), Chore.CUT
        probe_at = self._heard_at + self.probe_interval
        if self.probe_wanted_at > self.probe_passed_at:
            probe_at = min(probe_at, max(self.probe_wanted_at, self.probe_sent_at + _PROBE_SPACING))
        ack_at = 0.0 if flushing and not self.ack_failures else self.ack_at
        if ack_due and ack_at <= probe_at:
            return ack_at, Chore.ACKNOWLEDGE
        return probe_at, Chore.PROBE

    # Silence must be judged within the probe interval plus the timeout, although one thread makes
    # both calls. So an ACK leaves a quarter of the timeout for the probe that may follow it.
    def ack_deadline(self, now: float) -> float:
        return self._within(now, self._verdict_at - self.timeout / 4)

    def probe_deadline(self, now: float) -> float:
        return self._within(now, self._verdict_at)

    def woke(self, now: float, due_at: float) -> None:
        """If the whole process was paused, the silence was the reader's, which may not have run yet."""
        if self.rejection and now > max(due_at, self.frame_at + STATUS_SILENCE) + _OVERSLEEP:
            self.frame_at = now

    def ack_passed(self, now: float) -> None:
        self.answered_at, self.ack_confirmed, self.ack_failures = now, True, 0

    def ack_failed(self, now: float) -> None:
        self.ack_failures += 1
        self.ack_at = now + _ACK_BACKOFF.delay(self.ack_failures)

    def proved_healthy(self, now: float) -> bool:
        return self.ack_confirmed or (not self.rejection and now - self.ready_at >= HEALTHY_AFTER)

    @property
    def _heard_at(self) -> float:
        return max(self.frame_at, self.answered_at)

    @property
    def _verdict_at(self) -> float:
        return self._heard_at + self.probe_interval + self.timeout

    def _within(self, now: float, limit: float) -> float:
        # The floor is for a process that was suspended and wakes up past every limit.
        return min(now + self.timeout, max(limit, now + self.timeout / 4))
