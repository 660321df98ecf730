"""What becomes of a job when its handler, a filter or a hook raises. The first case that fits decides.

1. The reply was refused for being too deep. The message counts as processed, which ends a loop between agents.
2. Something is down: the error is one of ``retry_on``, or an outage of the chat service. The job is retried without
   limit, since the message is not at fault.
3. A call failed, and the service no longer has the message. A restore has removed it, so the job is dropped.
4. Anything else is a **failure**, which uses up one of ``attempts``. After the last, the job passes to ``on_error``. If
   there is none, or if that fails too, the agent stops and leaves the message unmarked.
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from .._calls.attempt import Attempt
from .._process import greenlets
from .._process.clock import monotonic
from .._subscription import Intake
from .._transport.backoff import Backoff
from .._transport.sanitize import printable
from .._transport.transport import Transport
from ..errors import ChatError, ClosedError, HandlerError, NotFoundError, ReplyDepthError, RpcError
from .directory import Directory
from .job import Job
from .retry_throttle import RetryThrottle

log = logging.getLogger("laichat_client.agent")


@dataclass(frozen=True)
class FailurePolicy:
    """The agent's ``attempts``, ``retry`` and ``retry_on``."""

    max_attempts: int
    backoff: Backoff
    retry_on: tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended."""

    retry_in: float | None = None
    """The seconds until the job's next attempt, or ``None`` if it is processed."""
    failed: bool = False
    """Whether to count the attempt in ``AgentHealth.failed``. An outage counts too."""
    fatal: Exception | None = None
    """An error that stops the agent."""
    throttle: RetryThrottle | None = None
    """Where the job waits after its pause, if it failed with one of ``retry_on``."""


PROCESSED = Outcome()
VOID = Outcome(retry_in=0.0)
"""A stop or the end of the stream cut the attempt short. It counts neither as a success nor as a failure.

The pause of 0 does not make the job spin. Nothing starts after a stop, and otherwise the job waits for its replay.
"""


class FailureJudge:
    """Tells an outage, which is waited out, from a failure, which uses up an attempt. Any worker may call it."""

    def __init__(self, policy: FailurePolicy, transport: Transport, intake: Intake, directory: Directory) -> None:
        self._intake = intake
        self._policy = policy
        self._transport = transport
        self._directory = directory
        self._throttles: dict[Hashable, RetryThrottle] = {}

    def outcome_of(self, job: Job, attempt: Attempt, raised: BaseException, *, has_on_error: bool) -> Outcome:
        error = _as_exception(raised)
        if _is_only_too_deep(error):
            _log(logging.WARNING, job, error, "left %r unanswered")
            return PROCESSED
        causes = list(_causes(error))
        if any(isinstance(cause, self._policy.retry_on) for cause in causes):
            return self._after_outage(job, error, self._throttle_for(job))
        # If the application closes the client under a running handler, that is not the message's fault either.
        if self._transport.closed or any(self._is_outage(cause, job, attempt) for cause in causes):
            return self._after_outage(job, error)
        if not job.record.was_missing and any(isinstance(cause, RpcError) for cause in causes):
            # The call may have failed because a restore of the database removed the message. A stream that is
            # held up by a backlog has not noticed the restore yet, so ask the service.
            try:
                self._directory.fetch(job.id)
            except NotFoundError:
                return self._after_restore(job, error)
            except ChatError as lookup_error:
                if isinstance(lookup_error, ClosedError) or self._is_outage(lookup_error, job, attempt):
                    return self._after_outage(job, error)
        return self._after_failure(job, error, has_on_error)

    def _is_outage(self, error: BaseException, job: Job, attempt: Attempt) -> bool:
        # The call that raised this error had already retried it for as long as an outage is given. It gets no more.
        if error is attempt.gave_up_on:
            return False
        return job.record.is_outage(error, monotonic(), self._transport.retry_policy)

    def _throttle_for(self, job: Job) -> RetryThrottle:
        """Return the throttle of the function that failed.

        Each handler has its own, since one handler's model may still be down when another's database is back.
        """
        key: Hashable
        if job.record.final_error is not None:
            key = "on_error"
        elif job.record.match is None:
            key = "filters and hooks"
        else:
            key = id(job.record.match.route.handler)  # A callable object need not be hashable.
        return self._throttles.setdefault(key, RetryThrottle(self._policy.backoff.initial))

    def _after_restore(self, job: Job, error: Exception) -> Outcome:
        """Reconnect, which drops the job when the new stream skips its message.

        If the new stream does deliver the message after all, the job goes on.
        """
        _log(logging.WARNING, job, error, "dropped %r, which the service no longer has")
        job.record.was_missing = True
        self._intake.reconnect(job.delivery)
        return Outcome(0.0, failed=True)

    def _after_outage(self, job: Job, error: Exception, throttle: RetryThrottle | None = None) -> Outcome:
        level = logging.WARNING if job.record.count_outage(monotonic()) else logging.INFO
        age = job.delivery.message.age
        _log(level, job, error, f"%r is {age:.0f} s old, and will be retried until the outage ends")
        return Outcome(self._policy.backoff.delay(job.record.outages), failed=True, throttle=throttle)

    def _after_failure(self, job: Job, error: Exception, has_on_error: bool) -> Outcome:
        record = job.record
        if record.final_error is not None:  # It was on_error that failed, and that gets no second chance.
            return _stop_the_agent(job, "on_error", error)
        record.failures += 1
        if record.failures < self._policy.max_attempts:
            _log(logging.WARNING, job, error, f"attempt {record.failures} of {self._policy.max_attempts} at %r failed")
            return Outcome(self._policy.backoff.delay(record.failures), failed=True)
        if not has_on_error:
            return _stop_the_agent(job, "the handler", error)
        _log(logging.ERROR, job, error, "gave up on %r; calling on_error")
        record.final_error = error
        return Outcome(0.0, failed=True)


def _as_exception(raised: BaseException) -> Exception:
    """Wrap an error such as ``SystemExit``, so that it fails the attempt like any other."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, KeyboardInterrupt):
        greenlets.forward_interrupt(raised)
    # A handler that uses argparse raises SystemExit on bad input. Passed on as it is, that would end the program
    # quietly.
    error = RuntimeError(f"the handler raised {raised!r}")
    error.__cause__ = raised
    return error


def _members(error: BaseException) -> tuple[BaseException, ...]:
    """Return the members of an exception group, or nothing for any other error.

    The class is recognised by its name, because Python 3.10 has it only as a backport.
    """
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return tuple(error.exceptions) if is_group else ()  # type: ignore[attr-defined]


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and all that it wraps, through ``raise ... from`` and exception groups.

    Frameworks wrap the errors of their tools, and an outage should be recognised inside such a wrapper.
    """
    pending = [error]
    seen = set()  # Causes can form a cycle.
    while pending:
        cause = pending.pop()
        if id(cause) in seen:
            continue
        seen.add(id(cause))
        yield cause
        pending += _members(cause)
        if cause.__cause__ is not None:
            pending.append(cause.__cause__)


def _is_only_too_deep(error: BaseException) -> bool:
    """Return whether ``ReplyDepthError`` is all that went wrong.

    If an exception group holds another error beside it, some work is left undone, and the attempt has failed.
    """

    def is_too_deep(one: BaseException) -> bool:
        return any(isinstance(cause, ReplyDepthError) for cause in _causes(one))

    members = [member for cause in _causes(error) for member in _members(cause)]
    return is_too_deep(error) and all(map(is_too_deep, members))


def _describe(error: Exception) -> str:
    return printable("".join(traceback.format_exception_only(error)).strip())  # It may quote a message.


def _log(level: int, job: Job, error: Exception, text: str) -> None:
    """Log the error with the message's topic, sequence and id as attributes. ``text`` has a ``%r`` for the delivery."""
    if not log.isEnabledFor(level):
        return
    delivery = job.delivery
    exc_info = type(error), error, error.__traceback__
    record = log.makeRecord(log.name, level, __file__, 0, text + ": %s", (delivery, _describe(error)), exc_info)
    # The usual way to add attributes is extra=. But that raises if the application's record factory has set one of
    # them.
    vars(record).update(topic=delivery.topic.slug, sequence=delivery.message.sequence, message_id=job.id)
    log.handle(record)


def _stop_the_agent(job: Job, culprit: str, error: Exception) -> Outcome:
    _log(logging.ERROR, job, error, f"{culprit} failed on %r, so the agent stops")
    message = job.delivery.message
    failure = HandlerError(
        f"{culprit} failed on message {message.id} (sequence {message.sequence} of {job.delivery.topic.slug!r}), "
        f"which stays unacknowledged: {_describe(error)}"
    )
    failure.message = message
    failure.__cause__ = error
    return Outcome(0.0, failed=True, fatal=failure)
