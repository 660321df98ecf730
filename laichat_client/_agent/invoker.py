"""One attempt at a job, on a worker's thread: the filters, the hooks, and the handler or ``on_error``."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

from .. import _arguments as checks
from .._calls.attempt import Attempt, open_scope, stopping
from .._calls.service import Service
from .._process import event_loop
from .._process.event_loop import HandlerLoop, HandlerTask, LoopEndedError
from .._subscription import Delivery, Intake, for_attempt
from ..errors import ClosedError
from ..models import AuthorType, Message
from .answers import Answers
from .directory import Directory
from .failures import PROCESSED, VOID, FailureJudge, FailurePolicy, Outcome
from .job import Job
from .routing import Handlers, Kind, Match, Route


class Invoker:
    """Calls the application's functions. Any number of workers may use it at once."""

    def __init__(
        self,
        handlers: Handlers,
        policy: FailurePolicy,
        service: Service,
        intake: Intake,
        directory: Directory,
        loop: HandlerLoop,
    ) -> None:
        self._handlers = handlers
        self._service = service
        self._intake = intake
        self._directory = directory
        self._loop = loop
        self._judge = FailureJudge(policy, service.transport, intake, directory)
        self._answers = Answers(service, directory.author_id)
        self._tasks: dict[Attempt, HandlerTask] = {}
        self._pid = os.getpid()

    def run(self, job: Job, attempt: Attempt) -> Outcome:
        """Try the job once. Call this in a fresh copy of the context variables."""
        attempt.enter()
        try:
            if job.record.last_error is None:
                self._route(job, attempt)
            else:
                self._call_on_error(job, attempt, job.record.last_error)
        except BaseException as raised:
            if os.getpid() != self._pid:  # A child that the handler forked must not carry on as a worker.
                raise
            if attempt.is_void or (isinstance(raised, ClosedError) and self._intake.is_stopped()):
                return VOID
            return self._judge.outcome_of(job, attempt, raised, has_on_error=self._handlers.on_error is not None)
        return VOID if attempt.is_void else PROCESSED

    def cancel_async_handlers(self) -> set[Attempt]:
        """Return the attempts that were cancelled. A plain handler cannot be."""
        tasks = self._tasks.copy()
        for attempt, task in tasks.items():
            attempt.void()
            task.cancel()
        return set(tasks)

    def _route(self, job: Job, attempt: Attempt) -> None:
        record = job.record
        message = record.text or job.delivery.message
        if record.text is None and self._handlers.hears_agents:  # Only agents post in parts.
            message = self._directory.whole_text(message)
            record.text = message
        chosen = record.match
        matches = iter([chosen]) if chosen else self._handlers.candidates(job.latest, message, self._directory)
        first = next(matches, None)
        # A hook may open a transaction, so enter the hooks only for a message that a handler may take.
        if first is None or (first.route.when is None and self._is_answered(first.route, job, message, attempt)):
            return
        record.text = self._directory.under_head(message)
        delivery = for_attempt(job.delivery, attempt, record.text)
        attempt.expect_single_reply(first.route.skip_answered, message.id)
        self._within_hooks(attempt, delivery, lambda: self._handle(job, attempt, delivery, chain([first], matches)))

    def _handle(self, job: Job, attempt: Attempt, delivery: Delivery, matches: Iterator[Match]) -> None:
        is_first_run = job.record.match is None
        for match in matches:
            route = match.route
            if not is_first_run or route.when is None or checks.decision(route.when(delivery)):
                break
        else:
            return
        if self._is_answered(route, job, delivery.message, attempt):
            return
        # The filters may have been slow. If the stream has ended meanwhile, another subscriber may have the message.
        if self._intake.is_stopped() or not self._intake.is_pending(job.delivery):
            attempt.void()
            return
        if is_first_run and route.kind is Kind.MESSAGE and delivery.message.author_type is AuthorType.AGENT:
            self._directory.count_exchange(delivery.message)
        job.record.choose(match)
        attempt.expect_single_reply(route.skip_answered, delivery.message.id)
        self._finish(route.handler(delivery, *match.arguments), attempt)

    def _call_on_error(self, job: Job, attempt: Attempt, error: Exception) -> None:
        on_error = self._handlers.on_error
        assert on_error is not None  # A job passes to it only if there is one.
        delivery = for_attempt(job.delivery, attempt, job.record.text or job.delivery.message)
        self._within_hooks(attempt, delivery, lambda: self._finish(on_error(delivery, error), attempt))

    def _is_answered(self, route: Route, job: Job, message: Message, attempt: Attempt) -> bool:
        latest = job.latest
        if not route.skip_answered or not latest.delivery.replay or job.record.match:
            return False
        with open_scope(self._service, attempt, None) as scope:
            return self._answers.has_answer(message, latest.generation, scope)

    def _within_hooks(self, attempt: Attempt, delivery: Delivery, work: Callable[[], None]) -> None:
        if not self._handlers.hooks:
            work()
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
                work()
            except BaseException as error:
                failure = error
                raise
            if attempt.is_void:  # The message will come again, so a hook must not commit.
                raise stopping()
            return
        # A hook has swallowed an exception. The work is still not done, so the message must not be marked.
        raise failure or RuntimeError("one hook raised an exception, and another swallowed it")

    def _finish(self, result: object, attempt: Attempt) -> None:
        """Await what an async handler returned.

        A handler that contains ``yield`` returns a generator without running. That is an error, or its message
        would be marked with the work undone.
        """
        if result is None:
            return
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(f"a handler returned a {type(result).__name__}, so its body never ran")
        if not inspect.isawaitable(result):
            return
        event_loop.require_threads("the handler")
        task = self._loop.start(result)
        self._tasks[attempt] = task
        try:
            task.wait()
        except LoopEndedError:
            self._intake.stop()
            attempt.void()
        finally:
            del self._tasks[attempt]
