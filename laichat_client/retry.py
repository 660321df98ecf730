"""Backoff, on tenacity. What to retry and how to sleep are the caller's business.

tenacity is imported late, so that a script whose calls all succeed starts 5 ms sooner.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from . import checks
from .errors import ChatError

T = TypeVar("T")


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from ``initial`` to ``maximum`` seconds. Jitter shortens each by up to a half."""

    initial: float = 0.1
    maximum: float = 10.0

    def __post_init__(self) -> None:
        checks.seconds("initial", self.initial, zero=False)
        checks.seconds("maximum", self.maximum, zero=False)
        if self.maximum < self.initial:
            raise ValueError(f"maximum ({self.maximum}) must not be less than initial ({self.initial})")

    def delay(self, failures: int) -> float:
        """Return the pause after this many failures in a row."""
        import tenacity

        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        state.attempt_number = failures
        # Full jitter alone can come out near zero again and again, which hammers a failing server.
        half = self.initial / 2, checks.seconds("maximum", self.maximum) / 2
        return (tenacity.wait_exponential(*half) + tenacity.wait_random_exponential(*half))(state)


def require_backoff(name: str, value: Backoff) -> Backoff:
    if not isinstance(value, Backoff):
        raise TypeError(f"{name} must be a Backoff, not {type(value).__name__}")
    return value


def retry_after(
    failure: ChatError,
    attempt: Callable[[], T],
    backoff: Backoff,
    worth_retrying: Callable[[ChatError], bool],
    sleep: Callable[[float], None],
) -> T:
    """Carry on from a first failure until an attempt succeeds or an error is not worth retrying.

    The first attempt is made by the caller, since entering tenacity costs a tenth of a whole call.
    """
    if not worth_retrying(failure):
        raise failure
    import tenacity

    unreported = [failure]

    def next_attempt() -> T:
        if unreported:
            raise unreported.pop()  # So that tenacity begins with its first pause.
        return attempt()

    def again(error: BaseException) -> bool:
        return error is failure or (isinstance(error, ChatError) and worth_retrying(error))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(again),
        wait=lambda retry_state: backoff.delay(retry_state.attempt_number),
        sleep=sleep,
    )(next_attempt)
