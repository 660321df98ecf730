"""A delivery's calls inside a handler: they wait out an outage, so that the model's answer is kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from .._client import DeliveryCalls, Service
from .._process import event_loop
from .._process.clock import monotonic
from .._proto import rpc
from .._transport.backoff import longer_timeout, retry, sleep_until
from .._transport.checks import ParticipantLike
from .._transport.status import ErrorKind, RetryPolicy, classify
from ..errors import ChatError, ClosedError, DeadlineExceededError
from ..models import Message, PostResult

AMBIGUOUS_GRACE = 30.0
"""Seconds for which an error that may be the message's own fault is treated as an outage."""


class OutageJudge:
    """Tells an outage, which is waited out, from a failure."""

    def __init__(self, policy: RetryPolicy, grace: float = AMBIGUOUS_GRACE) -> None:
        self._policy = policy
        self._grace = grace
        self._ambiguous_since: float | None = None

    def is_outage(self, error: BaseException, now: float) -> bool:
        if classify(error) is not ErrorKind.AMBIGUOUS:
            transient = self._policy.should_retry(error, now)
            if transient:  # An outage explains the errors around it.
                self._ambiguous_since = None
            return transient
        if self._ambiguous_since is None:
            self._ambiguous_since = now
        return now - self._ambiguous_since < self._grace


class Attempt:
    """One run of a handler or of ``on_error``, as its calls and ``health()`` see it."""

    void = False
    """Stopping has ended one of its waits, so whatever the handler does next does not count."""
    failed = over = False
    single_reply = False
    gave_up_on: ChatError | None = None
    cancel_task: Callable[[], object] | None = None
    _waiting_since = 0.0

    def __init__(self, is_stopping: Callable[[], bool], now: float) -> None:
        self.is_stopping = is_stopping
        self._began = now
        self._calls: list[float] = []  # One entry for each call in progress.

    def cancel(self) -> bool:
        """Cancel the handler if it is async, and return whether it is."""
        if self.cancel_task:
            self.void = True
            self.cancel_task()
        return self.cancel_task is not None

    def working_time(self) -> float:
        """Seconds at work, less those spent waiting inside the SDK."""
        return (self._waiting_since if self._calls else monotonic()) - self._began

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._calls:
            self._waiting_since = monotonic()
        self._calls.append(self._waiting_since)
        try:
            yield
        finally:
            self._calls.pop()
            if not self._calls:
                now = monotonic()
                self._began, self._waiting_since = self._began + now - self._waiting_since, now


class HandlerCalls(DeliveryCalls):
    def __init__(self, service: Service, message: Message, default_step: str, attempt: Attempt) -> None:
        super().__init__(service, message, default_step)
        self._attempt = attempt
        self._pid = os.getpid()

    def reply(
        self, content: str, step: str | None, delegate_to: ParticipantLike | None, timeout: float | None
    ) -> PostResult:
        if self._attempt.single_reply and step not in (None, "reply"):
            raise ValueError(
                f"a handler with skip_answered=True posts one reply, so it cannot use step={step!r}: "
                "after a restart, that reply would be taken for the answer"
            )
        return super().reply(content, step, delegate_to, timeout)

    def session(self, name: str, timeout: float | None = None) -> AbstractContextManager[Service]:
        if event_loop.is_current():
            raise RuntimeError(f"d.{name}() would block every async handler; use `await d.aio.{name}(...)`")
        if timeout is None:
            return self.patient_session(replying=name == "reply")
        return self._session(self.service.interruptible(self.interrupt))

    def patient_session(self, *, replying: bool = False) -> AbstractContextManager[Service]:
        call = partial(self._call_until_answered, replying)
        return self._session(self.service.through(call, self.interrupt, waits_out_outages=True))

    def client_session(self, service: Service) -> AbstractContextManager[Service]:
        # The handler's tasks and forked children inherit its context, and may outlive it.
        if service is not self.service or self._attempt.over or os.getpid() != self._pid:
            return contextlib.nullcontext(service)
        return self._session(service.interruptible(self.interrupt))

    @contextlib.contextmanager
    def _session(self, service: Service) -> Iterator[Service]:
        if self._attempt.void:
            raise stopping()
        with self._attempt.waiting():
            yield service

    def interrupt(self) -> None:
        cancelled = self.cancelled and self.cancelled.is_set()
        if not cancelled and (self._attempt.is_stopping() or self.service.transport.closed):
            self._attempt.void = True
            raise stopping()
        super().interrupt()

    def _call_until_answered(
        self, replying: bool, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, _deadline: float
    ) -> rpc.Response:
        transport = self.service.transport
        judge, timeout = OutageJudge(transport.retry_policy()), transport.timeout

        def should_retry(error: ChatError) -> bool:
            nonlocal timeout
            if isinstance(error, DeadlineExceededError):
                timeout = longer_timeout(timeout)
            if judge.is_outage(error, monotonic()):
                return True
            self._attempt.gave_up_on = error
            return False

        def attempt(first: bool = False) -> rpc.Response:
            interrupt = None if first and replying else self.interrupt  # A reply's lookups carry paid work too.
            return transport.attempt(method, request, monotonic() + timeout, interrupt, first=first)

        try:
            return attempt(first=True)
        except ChatError as error:
            if not should_retry(error):
                raise
        return retry(attempt, should_retry, transport.backoff, lambda s: sleep_until(monotonic() + s, self.interrupt))


def stopping() -> ClosedError:
    return ClosedError("the agent is stopping; this message will be handled again at the next start")
