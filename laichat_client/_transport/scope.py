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
    """The rules for one call, or for all the calls that one public method makes. ``Transport.call`` obeys them."""

    deadline: float
    """When to give up, on the monotonic clock."""
    interrupt: Interrupt | None = None
    """What may end the call before its deadline, such as a stop or a cancelled asyncio task."""
    patient: bool = False
    """Whether the caller means to wait out an outage, as a subscription or a handler does.

    Every call retries a plain outage until its deadline. A patient one also retries a token that is missing or being
    rotated, and a TLS error from a server that has worked before.
    """
    ambiguous_grace: float = 0.0
    """For how many seconds to retry an error such as INTERNAL while the service answers other calls.

    Even with 0, the call is repeated once.
    """
    stop_grace: float = 0.0
    """For how many seconds to go on retrying after a stop. If this is not 0, a stop never cuts the first try short."""
    reuse_token: bool = False
    """Whether to send the last token again, because a fork caused this call. See ``Authenticator.bearer``."""

    def outlasts_a_try(self, now: float) -> bool:
        """Whether it has more time than any one try needs, so that the caller means to wait out an outage."""
        return self.patient or self.deadline - now > LONGEST_TRY

    def end_of_try(self, timeout: float) -> float:
        """Return the deadline of a try that starts now.

        An ordinary call gives one try all its time. In a long wait, each try gets only ``timeout``. Otherwise a try on
        a connection that has gone silent would last for the whole wait, and the connection would never be replaced.
        """
        now = monotonic()
        return min(self.deadline, now + timeout) if self.outlasts_a_try(now) else self.deadline

    def check(self) -> None:
        """Raise if the scope has been interrupted."""
        if self.interrupt:
            self.interrupt()


def sleep_until(deadline: float, interrupt: Interrupt) -> None:
    """Sleep until the deadline in short steps, and call ``interrupt`` between them.

    Waiting on an Event would be simpler, but a stop can come from a signal handler, where setting one can deadlock.
    """
    interrupt()
    while (left := deadline - monotonic()) > 0:
        time.sleep(min(left, INTERRUPT_INTERVAL))
        interrupt()
