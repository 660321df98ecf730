"""What has happened to one job so far, over all its attempts and replays. Only its current attempt uses this."""

from __future__ import annotations

from collections.abc import Callable

from .._transport.status import AMBIGUOUS_GRACE, ErrorKind, RetryPolicy, classify
from .routing import Route

_WARNING_INTERVAL = 60.0


class JobRecord:
    route: Route | None = None
    """The choice is kept. If it were asked again, a filter could disown the message that its handler failed on."""
    failures = 0
    outages = 0
    last_error: Exception | None = None
    """What the last attempt raised, once the job has passed to ``on_error``."""
    was_missing = False
    """The service has said once that it does not have the message."""
    _policy: RetryPolicy | None = None
    _ambiguous_since: float | None = None
    _warn_at = 0.0

    def choose(self, route: Route) -> None:
        self.route = route

    def count_failure(self) -> None:
        self.failures += 1

    def count_outage(self, now: float) -> bool:
        """Return whether it is time for a warning, so that a message that is stuck for good is not forgotten."""
        self.outages += 1
        if now < self._warn_at:
            return False
        self._warn_at = now + _WARNING_INTERVAL
        return True

    def note_missing(self) -> None:
        self.was_missing = True

    def give_up(self, error: Exception) -> None:
        self.last_error = error

    def is_outage(self, error: BaseException, now: float, new_policy: Callable[[], RetryPolicy]) -> bool:
        """Tell an outage of the chat service, which is waited out, from a failure, which uses up an attempt."""
        if classify(error) is ErrorKind.AMBIGUOUS:
            if self._ambiguous_since is None:
                self._ambiguous_since = now
            return now - self._ambiguous_since < AMBIGUOUS_GRACE
        self._policy = self._policy or new_policy()
        if not self._policy.should_retry(error, now):
            return False
        self._ambiguous_since = None  # An outage explains the errors around it.
        return True
