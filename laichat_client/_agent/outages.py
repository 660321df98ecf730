"""Telling an outage, which a job waits out, from a failure, which uses up an attempt."""

from __future__ import annotations

from .._transport.status import AMBIGUOUS_GRACE, ErrorKind, RetryPolicy, classify


class OutageJudge:
    """Judges the errors that the attempts at one job raise."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._ambiguous_since: float | None = None

    def is_outage(self, error: BaseException, now: float) -> bool:
        if classify(error) is not ErrorKind.AMBIGUOUS:
            transient = self._policy.should_retry(error, now)
            if transient:  # An outage explains the errors around it.
                self._ambiguous_since = None
            return transient
        if self._ambiguous_since is None:
            self._ambiguous_since = now
        return now - self._ambiguous_since < AMBIGUOUS_GRACE
