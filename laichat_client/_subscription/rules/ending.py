"""How a subscription has ended."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from ...errors import ChatError, ClosedError


@dataclass(frozen=True)
class Ending:
    """The first stop or failure. Whatever comes later does not change it.

    Another thread can end the subscription at any moment. So read ``Driver.ending`` once, and decide everything from
    that value. Code that asks "has it failed?" and then "has it ended?" takes a failure in between for a stop.
    """

    failure: BaseException | None = None
    """``None`` if the application stopped or closed it."""

    def raise_failure(self) -> None:
        """Raise the failure, if there was one."""
        if self.failure is not None:
            raise self.error()

    def error(self, if_stopped: str = "the subscription is stopped; subscribe again for more") -> BaseException:
        """Return what to raise from a call that cannot go on: the failure, or ``ClosedError`` with this text."""
        if self.failure is None:
            return ClosedError(if_stopped)
        # Every later call raises this failure. Raising the same object each time would make its traceback grow.
        return copy.copy(self.failure) if isinstance(self.failure, ChatError) else self.failure
