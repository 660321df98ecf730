"""How long a call may go on, and what may end it sooner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._process.clock import monotonic
from .backoff import LONGEST_TRY

FOREVER = math.inf

Interrupt: TypeAlias = Callable[[], None]
"""A function that a wait calls now and then. It ends the wait by raising, with ``ClosedError`` for a stop."""

INTERRUPT_INTERVAL = 0.05


class Scope(NamedTuple):
    """The rules for one call, or for all the steps of one. ``Transport.call`` obeys them."""

    deadline: float
    """When to give up, on the monotonic clock."""
    interrupt: Interrupt | None = None
    patient: bool = False
    """Whether to wait as a subscription does. Token errors are then retried too."""
    ambiguous_grace: float = 0.0
    """For how many seconds to retry an ambiguous error, although other calls work."""
    stop_grace: float = 0.0
    """For how many seconds to go on after a stop. With any, the first try is never cut short."""
    reuse_token: bool = False
    """Whether a fork caused the call. Asking for a new token then could fork again."""

    def outlasts_a_try(self, now: float) -> bool:
        """Whether it has more time than any one try needs, so that the caller means to wait out an outage."""
        return self.patient or self.deadline - now > LONGEST_TRY

    def end_of_try(self, timeout: float) -> float:
        """Return the deadline of a try that starts now. In a long wait, a silent connection must not take it all."""
        now = monotonic()
        return min(self.deadline, now + timeout) if self.outlasts_a_try(now) else self.deadline

    def check(self) -> None:
        """Raise if the scope has been interrupted."""
        if self.interrupt:
            self.interrupt()


def sleep_until(deadline: float, interrupt: Interrupt) -> None:
    """Sleep in short steps. An Event would not do: setting one in a signal handler can deadlock."""
    interrupt()
    while (left := deadline - monotonic()) > 0:
        time.sleep(min(left, INTERRUPT_INTERVAL))
        interrupt()
