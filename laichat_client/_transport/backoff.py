"""The pauses before retries. tenacity is imported only at the first failure, so that scripts start sooner."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import _arguments as checks

if TYPE_CHECKING:
    from tenacity import Retrying

# The most seconds to which longer_timeout grows. That is enough for 64 MB at 100 KB/s.
LONGEST_TRY = 640.0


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
        initial = self.initial / 2
        maximum = checks.seconds("maximum", self.maximum) / 2
        return Retrying(wait=wait_exponential(initial, maximum) + wait_random_exponential(initial, maximum))

    def delay(self, failures: int) -> float:
        """Return the pause after this many failures in a row."""
        from tenacity import RetryCallState

        # tenacity computes a pause only from the state of its own loop. Reconnects and handlers are retried by a timer,
        # with no such loop, so make up a state.
        state = RetryCallState(self._policy, None, (), {})
        state.attempt_number = failures
        return self._policy.wait(state)

    def __reduce__(self) -> tuple[type[Backoff], tuple[float, float]]:
        return type(self), (self.initial, self.maximum)  # The cached policy does not pickle.


def require_backoff(name: str, value: Backoff) -> Backoff:
    if not isinstance(value, Backoff):
        raise TypeError(f"{name} must be a Backoff, not {type(value).__name__}")
    return value


def longer_timeout(timeout: float) -> float:
    """Return the timeout for the try after one that timed out. A large message on a slow link needs more."""
    return max(min(2 * timeout, LONGEST_TRY), timeout)
