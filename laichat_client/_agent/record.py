"""What has happened to one job so far, over all its attempts and replays.

It needs no lock. A job has one attempt at a time, and only the worker of that attempt changes the record.
"""

from __future__ import annotations

from collections.abc import Callable

from .._transport.status import AMBIGUOUS_GRACE, ErrorKind, RetryPolicy, classify
from ..models import Message
from .routing import Match

_WARNING_INTERVAL = 60.0


class JobRecord:
    text: Message | None = None
    """The message as handlers see it. For the last part of a long text, this is the whole text.

    It can take calls to make, so it is kept for retries and for ``on_error``.
    """
    match: Match | None = None
    """The route whose handler has run. A retry goes straight to it, and skips the filters.

    A filter such as a rate limit may say no the second time. The failed message would then be marked as processed.
    """
    failures = 0
    """How many of the agent's ``attempts`` it has used up."""
    outages = 0
    """How many attempts have ended in an outage. Each lengthens the next pause, but none uses up ``attempts``."""
    final_error: Exception | None = None
    """The error that used up ``attempts``. Once this is set, the job's attempts call ``on_error``, not the handler."""
    was_missing = False
    """Whether the service has said that it no longer has the message. The agent reconnects for that only once."""
    _policy: RetryPolicy | None = None
    _ambiguous_since: float | None = None
    _warn_at = 0.0

    def count_outage(self, now: float) -> bool:
        """Count an outage, and return whether to log it as a warning.

        A job warns once a minute. That is often enough that a stuck message is not forgotten.
        """
        self.outages += 1
        if now < self._warn_at:
            return False
        self._warn_at = now + _WARNING_INTERVAL
        return True

    def is_outage(self, error: BaseException, now: float, new_policy: Callable[[], RetryPolicy]) -> bool:
        """Return whether the error means that the chat service is down, rather than that the handler has failed.

        The job keeps one ``RetryPolicy`` for all its attempts, since the policy times how long a token has been
        refused.
        """
        # INTERNAL can mean that the service's database is down, or that this very message breaks the service.
        # So such an error counts as an outage for a while, and as a failure after that.
        if classify(error) is ErrorKind.AMBIGUOUS:
            if self._ambiguous_since is None:
                self._ambiguous_since = now
            return now - self._ambiguous_since < AMBIGUOUS_GRACE
        self._policy = self._policy or new_policy()
        if not self._policy.should_retry(error, now):
            return False
        # The service is plainly down, which explains any ambiguous errors so far. The next one gets a new grace.
        self._ambiguous_since = None
        return True
