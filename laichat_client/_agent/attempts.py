"""One attempt at a job: hooks, filters and the handler, and what becomes of the job when they raise."""

from __future__ import annotations

import inspect
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain

from .._calls.attempt import open_scope, stopping
from .._calls.service import Service
from .._process import event_loop, greenlets
from .._process.clock import monotonic
from .._subscription import Delivery, Engine, for_attempt
from .._transport import checks
from .._transport.backoff import Backoff
from .._transport.text import printable
from ..errors import ChatError, ClosedError, HandlerError, NotFoundError, ReplyDepthError, RpcError
from ..models import AuthorType
from .directory import Directory
from .outages import OutageJudge
from .routing import Handlers, Kind, Route
from .running import Attempt
from .schedule import Job

log = logging.getLogger("laichat_client.agent")


@dataclass(frozen=True)
class FailurePolicy:
    attempts: int
    backoff: Backoff
    retry_on: tuple[type[BaseException], ...]


class Attempts:
    def __init__(self, handlers: Handlers, policy: FailurePolicy, service: Service, directory: Directory) -> None:
        self._handlers = handlers
        self._policy = policy
        self._directory = directory
        self._service = service
        self._pid = os.getpid()

    def make(self, job: Job, attempt: Attempt) -> float | None:
        """Try the job once. Return ``None`` if it is processed, or the seconds until the next try.

        Raises ``HandlerError`` when nothing is left to try.
        """
        try:
            if job.error is not None and (on_error := self._handlers.on_error) is not None:
                delivery = self._delivery(job, attempt)
                self._within_hooks(attempt, delivery, _call_on_error, on_error, delivery, job.error, attempt)
            else:
                self._route_and_handle(job, attempt)
        except BaseException as raised:
            if os.getpid() != self._pid:  # A child that the handler forked must not carry on as a worker.
                raise
            if isinstance(raised, ClosedError) and attempt.host.is_stopping():
                attempt.void()
            if not attempt.is_void:
                return self._after_error(job, attempt, raised)
        return 0.0 if attempt.is_void else None

    def _delivery(self, job: Job, attempt: Attempt) -> Delivery:
        attempt.enter()
        return for_attempt(job.delivery, attempt)

    def _route_and_handle(self, job: Job, attempt: Attempt) -> None:
        # The choice is kept. If it were asked again, a filter could disown the message that its handler failed on.
        routes = iter([job.route]) if job.route else self._handlers.candidates(job, self._directory)
        first = next(routes, None)
        if first is None or (first.skip_answered and first.when is None and self._is_answered(job, attempt)):
            return
        delivery = self._delivery(job, attempt)
        attempt.expect_single_reply(first.skip_answered)
        self._within_hooks(attempt, delivery, self._handle, job, attempt, delivery, chain((first,), routes))

    def _handle(self, job: Job, attempt: Attempt, delivery: Delivery, routes: Iterator[Route]) -> None:
        for route in routes:
            if route.when is None or route is job.route or checks.decision(route.when(delivery)):
                if route.skip_answered and self._is_answered(job, attempt):
                    return
                job.route = route
                attempt.expect_single_reply(route.skip_answered)
                # Choosing may have taken a while, and the topic may have a new owner by now.
                if attempt.host.is_stopping() or not job.lane.is_live:
                    attempt.void()
                    return
                message = delivery.message
                if not job.has_run and route.kind is Kind.MESSAGE and message.author_type is AuthorType.AGENT:
                    self._directory.count_exchange(message)
                job.has_run = True
                if (result := route.handler(delivery)) is not None:
                    _finish(result, attempt)
                return

    def _is_answered(self, job: Job, attempt: Attempt) -> bool:
        if not job.delivery.replay or job.has_run:
            return False
        message, answers = job.delivery.message, job.lane.answers
        if not answers.covers(message):
            with open_scope(self._service, attempt, None) as scope:
                answers.look_up(message, self._service, scope, self._directory.author_id)
        return message.id in answers.answered

    def _within_hooks(self, attempt: Attempt, delivery: Delivery, work: Callable[..., None], *args: object) -> None:
        if not self._handlers.hooks:
            work(*args)
            return
        failure = None
        with ExitStack() as stack:
            for hook in self._handlers.hooks:
                manager = hook(delivery)
                if not hasattr(manager, "__enter__") or not hasattr(manager, "__exit__"):
                    name = getattr(hook, "__name__", repr(hook))
                    raise TypeError(f"the hook {name} returned a {type(manager).__name__}, not a context manager")
                stack.enter_context(manager)
            try:
                work(*args)
            except BaseException as error:
                failure = error
                raise
            if attempt.is_void:  # The message will come again, so a hook must not commit.
                raise stopping()
            return
        # A hook has swallowed an exception. The work is still not done, so the message must not be marked.
        raise failure or RuntimeError("one hook raised an exception, and another swallowed it")

    def _after_error(self, job: Job, attempt: Attempt, raised: BaseException) -> float | None:
        greenlets.forward_interrupt(raised if isinstance(raised, KeyboardInterrupt) else None)
        if isinstance(raised, Exception):
            error = raised
        else:  # argparse raises SystemExit, for example. Passed on as it is, it would end the program quietly.
            error = RuntimeError(f"the handler raised {raised!r}")
            error.__cause__ = raised
        if _is_only_too_deep(error):
            _log(logging.WARNING, job, error, "left %r unanswered")
            return None
        attempt.failed = True
        causes = list(_causes(error))
        # A client that is closed under a handler is not the message's fault either.
        outage = self._service.transport.closed or any(self._is_outage(cause, job, attempt) for cause in causes)
        lookup_error = None if outage else self._look_up_after_refusal(job, causes)
        if isinstance(lookup_error, NotFoundError):
            _log(logging.WARNING, job, error, "dropped %r, which the service no longer has")
            return None
        if isinstance(lookup_error, ClosedError):
            return 0.0
        if outage or (lookup_error and self._is_outage(lookup_error, job, attempt)):
            job.outages += 1
            _log(
                logging.WARNING if job.outages == 1 else logging.INFO,
                job,
                error,
                "%r will be retried until the outage ends",
            )
            return self._policy.backoff.delay(job.outages)
        if job.error is not None:
            raise _handler_error(job, "on_error", error) from error
        job.failures += 1
        if job.failures < self._policy.attempts:
            _log(logging.WARNING, job, error, f"attempt {job.failures} of {self._policy.attempts} at %r failed")
            return self._policy.backoff.delay(job.failures)
        if self._handlers.on_error is None:
            raise _handler_error(job, "the handler", error) from error
        _log(logging.ERROR, job, error, "gave up on %r; calling on_error")
        job.error = error
        return 0.0

    def _look_up_after_refusal(self, job: Job, causes: list[BaseException]) -> ChatError | None:
        """Ask whether a restore of the database has removed the message, and return the lookup's error."""
        # A restore ends the stream, and a message that it has removed is not replayed.
        if not Engine.is_current(job.delivery) and any(isinstance(cause, RpcError) for cause in causes):
            try:
                self._directory.fetch(job.id)
            except ChatError as error:
                return error
        return None

    def _is_outage(self, error: BaseException, job: Job, attempt: Attempt) -> bool:
        if isinstance(error, self._policy.retry_on):
            return True
        job.judge = job.judge or OutageJudge(self._service.transport.retry_policy())
        return error is not attempt.gave_up_on and job.judge.is_outage(error, monotonic())


def _call_on_error(
    on_error: Callable[[Delivery, Exception], object], delivery: Delivery, error: Exception, attempt: Attempt
) -> None:
    _finish(on_error(delivery, error), attempt)


def _finish(result: object, attempt: Attempt) -> None:
    """Await what an async handler returned. A generator's body has not run, so that is no success."""
    if inspect.isawaitable(result):
        event_loop.require_threads("the handler")
        outcome, attempt.cancel_task = event_loop.start(result)
        if (error := outcome.exception()) is not None:
            raise error
    elif inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"a handler returned a {type(result).__name__}, so its body never ran")


def _members(error: BaseException) -> tuple[BaseException, ...]:
    """Return the exceptions of a group, also of the backport for Python 3.10."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return tuple(error.exceptions) if is_group else ()  # type: ignore[attr-defined]


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Look through ``raise ... from`` and exception groups, since frameworks wrap the errors of their tools."""
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            yield error
            pending += [*_members(error), *([] if error.__cause__ is None else [error.__cause__])]


def _is_only_too_deep(error: BaseException) -> bool:
    """In a group, another error beside the ``ReplyDepthError`` means that work is left undone."""
    causes = list(_causes(error))
    members = [member for cause in causes for member in _members(cause)]
    return all(any(isinstance(cause, ReplyDepthError) for cause in _causes(one)) for one in [error, *members])


def _describe(error: Exception) -> str:
    return printable("".join(traceback.format_exception_only(error)).strip())  # It may quote a message.


def _log(level: int, job: Job, error: Exception, text: str) -> None:
    message, exc_info = job.delivery.message, (type(error), error, error.__traceback__)
    fields = {"topic": job.delivery.topic.slug, "sequence": message.sequence, "message_id": message.id}
    if log.isEnabledFor(level):
        record = log.makeRecord(log.name, level, __file__, 0, text + ": %s", (job.delivery, _describe(error)), exc_info)
        vars(record).update(fields)  # extra= would raise if the application's record factory sets one of them.
        log.handle(record)


def _handler_error(job: Job, culprit: str, error: Exception) -> HandlerError:
    _log(logging.ERROR, job, error, f"{culprit} failed on %r, so the agent stops")
    message = job.delivery.message
    failure = HandlerError(
        f"{culprit} failed on message {message.id} (sequence {message.sequence} of {job.delivery.topic.slug!r}), "
        f"which stays unacknowledged: {_describe(error)}"
    )
    failure.message = message
    return failure
