"""What has happened to one job so far, over all its attempts and replays. Only its current attempt uses this."""

from __future__ import annotations

from collections.abc import Callable

from .._transport.status import AMBIGUOUS_GRACE, ErrorKind, RetryPolicy, classify
from ..models import Message
from .routing import Match

_WARNING_INTERVAL = 60.0


class JobRecord:
    text: Message | None = None
    """The message as handlers see it. For a last part it is the whole text, which takes calls to read."""
    match: Match | None = None
    """The route whose handler has run. A retry goes straight to it, without asking the filters again.

    A filter such as a rate limit may say no the second time, and the failed message would be marked as processed.
    """
    failures = 0
    """How many of the agent's ``attempts`` it has used up."""
    outages = 0
    """How many attempts have ended in an outage. They lengthen the pauses, and use up nothing."""
    last_error: Exception | None = None
    """What the last attempt raised, once the job has passed to ``on_error``."""
    was_missing = False
    """The service has said once that it does not have the message."""
    _policy: RetryPolicy | None = None
    _ambiguous_since: float | None = None
    _warn_at = 0.0

    def choose(self, match: Match) -> None:
        self.match = match

    def count_failure(self) -> None:
        self.failures += 1

    def count_outage(self, now: float) -> bool:
        """Return whether to log a warning. One comes every minute, so that a stuck message is not forgotten."""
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
        # INTERNAL can mean that the service's database is down, or that this very message breaks the service.
        # So such an error counts as an outage for a while, and as a failure after that.
        if classify(error) is ErrorKind.AMBIGUOUS:
            if self._ambiguous_since is None:
                self._ambiguous_since = now
            return now - self._ambiguous_since < AMBIGUOUS_GRACE
        self._policy = self._policy or new_policy()
        if not self._policy.should_retry(error, now):
            return False
        self._ambiguous_since = None  # The unclear errors before it were part of this outage, so count anew.
        return True
