"""Backoff and retries, on tenacity. It is imported at the first failure, so that scripts start sooner."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from .._process.clock import monotonic
from ..errors import ChatError
from . import checks

if TYPE_CHECKING:
    from tenacity import Retrying

T = TypeVar("T")
Interrupt: TypeAlias = Callable[[], None]
"""A function that a wait calls now and then. It ends the wait by raising."""

_INTERRUPT_INTERVAL = 0.05
_LONGEST_TIMEOUT = 640.0


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from ``initial`` to ``maximum`` seconds. Jitter shortens each by up to half."""

    initial: float = 0.1
    maximum: float = 10.0

    def __post_init__(self) -> None:
        checks.seconds("initial", self.initial, zero=False)
        checks.seconds("maximum", self.maximum, zero=False)
        if self.maximum < self.initial:
            raise ValueError(f"maximum ({self.maximum}) must not be less than initial ({self.initial})")

    @functools.cached_property
    def _policy(self) -> Retrying:
        from tenacity import Retrying, wait_exponential, wait_random_exponential

        # Half of each pause is fixed. Full jitter can come out near zero many times, which hammers a failing server.
        half = self.initial / 2, checks.seconds("maximum", self.maximum) / 2
        return Retrying(wait=wait_exponential(*half) + wait_random_exponential(*half))

    def delay(self, failures: int) -> float:
        """Return the pause after this many failures in a row."""
        from tenacity import RetryCallState

        state = RetryCallState(self._policy, None, (), {})
        state.attempt_number = failures
        return self._policy.wait(state)

    def __reduce__(self) -> tuple[type[Backoff], tuple[float, float]]:
        return type(self), (self.initial, self.maximum)  # The cached policy does not pickle.


def require_backoff(name: str, value: Backoff) -> Backoff:
    if not isinstance(value, Backoff):
        raise TypeError(f"{name} must be a Backoff, not {type(value).__name__}")
    return value


def retry(
    attempt: Callable[[], T],
    should_retry: Callable[[ChatError], bool],
    backoff: Backoff,
    sleep: Callable[[float], None],
) -> T:
    """Repeat a call whose first attempt has failed.

    Callers make that first attempt themselves, because entering tenacity costs a tenth of a whole call.
    """
    from tenacity import Retrying, retry_if_exception

    sleep(backoff.delay(1))
    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, ChatError) and should_retry(error)),
        wait=lambda retry_state: backoff.delay(retry_state.attempt_number + 1),
        sleep=sleep,
        reraise=True,
    )
    return retrying(attempt)


def longer_timeout(timeout: float) -> float:
    """Return the timeout for the attempt after one that timed out. A large message on a slow link needs more."""
    return max(min(2 * timeout, _LONGEST_TIMEOUT), timeout)


def sleep_until(deadline: float, interrupt: Interrupt) -> None:
    """Sleep in short steps. An Event would not do: setting one in a signal handler can deadlock."""
    interrupt()
    while (left := deadline - monotonic()) > 0:
        time.sleep(min(left, _INTERRUPT_INTERVAL))
        interrupt()
