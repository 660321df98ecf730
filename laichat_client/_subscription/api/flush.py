"""Wait until the server has stored the marks, for ``flush`` and ``close``.

The calling thread sends nothing. It fixes a goal for each topic, asks the machine to hurry, and waits. Marks that are
made after that do not move the goal.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass

from ..._process.clock import monotonic
from ...errors import ChatError, ClosedError, DeadlineExceededError, UnavailableError
from ..rules.events import Trigger
from ..rules.feed import Feed
from ..threads.driver import Driver

# In seconds. A frame's arrival can settle a flush too, and most frames do not notify `Driver.changed`. So poll as well.
_CHECK_INTERVAL = 0.05


@dataclass(frozen=True)
class _Goal:
    """How far one topic was marked when the flush began, and in which generation."""

    feed: Feed
    generation: int | None
    sequence: int

    def is_reached(self) -> bool:
        return self.feed.is_stored(self.sequence)

    def is_hopeless(self) -> bool:
        """Whether waiting cannot help. Ask ``is_reached`` first: it skips the queued frames that are marked."""
        ledger = self.feed.ledger
        if ledger.remembered_marks:
            # A later stream can still acknowledge these marks as it replays their messages. But a frame that stays
            # queued is unmarked, and no ACK can pass it until the application has taken it.
            return self.feed.ended or (bool(self.feed.frames) and ledger.ackable < self.sequence)
        # Marks that are not remembered are lost when their generation ends.
        generation_ended = ledger.current_generation is None or ledger.current_generation != self.generation
        return generation_ended or ledger.ackable < self.sequence


class Flush:
    """The constructor asks for the ACKs, and ``wait`` waits for them. So several flushes can run side by side."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._goals = [self._request(feed) for feed in driver.feeds]

    def _request(self, feed: Feed) -> _Goal:
        with self._driver.lock:
            goal = _Goal(feed, feed.ledger.current_generation, feed.ledger.marked_up_to)
            if not goal.is_reached():
                self._driver.queue_trigger([feed], Trigger.FLUSH)
            return goal

    def wait(self, deadline: float) -> None:
        """Wait for every topic, and then raise the first failure."""
        with self._driver.lock:
            failures = self._wait_for_all(deadline)
        if failures:
            raise failures[0]

    def _wait_for_all(self, deadline: float) -> list[ChatError]:
        failures = []
        for goal in self._goals:
            while not goal.is_reached():
                left = deadline - monotonic()
                if goal.is_hopeless() or left <= 0:
                    failures.append(self._failure(goal))
                    break
                self._driver.changed.wait(min(left, _CHECK_INTERVAL))
        return failures

    def _failure(self, goal: _Goal) -> ChatError:
        """Return the error that says why the goal was not reached."""
        feed = goal.feed
        subject = f"sequence {goal.sequence} of {feed.topic.slug!r}"
        if not goal.is_hopeless():
            cause = f"; the last error was {feed.machine.last_error}" if feed.machine.last_error else ""
            return DeadlineExceededError(f"the server has not confirmed {subject} in time{cause}")
        if not feed.ended:
            return UnavailableError(f"the stream ended before the server confirmed {subject}, which may be replayed")
        ending = self._driver.ending
        # Prefer the topic's own failure. `ending` has only the first event, and a takeover of this topic can come after
        # a stop, or after another topic's failure.
        failure = feed.machine.failure or (ending.failure if ending else None)
        if isinstance(failure, ChatError):
            return copy.copy(failure)
        return ClosedError(f"the subscription ended before the server confirmed {subject}")
