"""How fast one handler's ``retry_on`` failures are tried again. No threads, I/O or clock.

Suppose that a model is down, and a thousand messages have failed on it. If each were retried as soon as its own pause
ended, the model would get over a hundred calls a second. So after its pause, each waits at its handler's throttle.

- The throttle lets one retry through every ``interval``, to find out whether the model is back.
- A retry that succeeds earns **credit** for two more, which need not wait. So a backlog clears quickly.
- A retry that fails halves the credit. So a model that allows only a few calls a second is not flooded.
- A first attempt never waits here. It earns no credit either, since it may have succeeded without calling the model.
- The newest message and the one that has waited longest take turns. Some messages fail for ever, such as a prompt that
  is too large. With these turns, hundreds of old ones cannot hold up a new question, and a run of new ones cannot hold
  up the old questions.
"""

from __future__ import annotations

import bisect
import math
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from .job import Job

_CREDIT_FOR_A_SUCCESS = 2
_number = attrgetter("number")


class RetryThrottle:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next_turn_at = -math.inf
        self._credit = 0
        self._newest_is_next = True
        # The waiting jobs, in both of the orders that the throttle needs.
        self._longest_waiting_first: OrderedDict[Job, None] = OrderedDict()
        self._newest_last: list[Job] = []

    @property
    def has_jobs(self) -> bool:
        return bool(self._newest_last)

    @property
    def opens_at(self) -> float:
        """When the next retry may go through. That time may have passed."""
        return -math.inf if self._credit else self._next_turn_at

    def add(self, job: Job) -> None:
        """Make a job wait here. One that is waiting already keeps its position."""
        if job not in self._longest_waiting_first:
            self._longest_waiting_first[job] = None
            bisect.insort(self._newest_last, job, key=_number)

    def remove(self, job: Job) -> None:
        if job in self._longest_waiting_first:
            del self._longest_waiting_first[job]
            del self._newest_last[bisect.bisect_left(self._newest_last, job.number, key=_number)]

    def candidates(self) -> Iterator[Job]:
        """Iterate over the waiting jobs, beginning with the one whose turn it is."""
        return reversed(self._newest_last) if self._newest_is_next else iter(self._longest_waiting_first)

    def let_through(self, job: Job, now: float) -> None:
        """Release a job that is about to start. It uses the interval's one retry if that is due, or else a credit."""
        self.remove(job)
        self._newest_is_next = not self._newest_is_next
        if now >= self._next_turn_at:
            self._next_turn_at = now + self._interval
        else:
            self._credit -= 1

    def retry_succeeded(self) -> None:
        self._credit += _CREDIT_FOR_A_SUCCESS

    def retry_failed(self) -> None:
        self._credit //= 2
