"""One attempt at a job, on a worker's thread: the filters, the hooks, and the handler or ``on_error``.

    the other filters --> hooks( when= --> handler )

``routing`` applies all filters but ``when``, which is the application's own code and so runs inside the hooks. An
attempt that returns normally has its message marked. So wherever the work may be left undone, this file raises, or
makes the attempt **void**, which leaves the message to be delivered again.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

from .. import _arguments as checks
from .._calls.attempt import Attempt, open_scope, stopping_error
from .._calls.service import Service
from .._process import event_loop
from .._process.event_loop import HandlerCall, HandlerLoop, LoopEndedError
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
        self._async_calls: dict[Attempt, HandlerCall] = {}
        self._pid = os.getpid()

    def run(self, job: Job, attempt: Attempt) -> Outcome:
        """Make one attempt at the job, and return how it ended.

        Call this in a fresh copy of the context variables, since the attempt is stored in one of them.
        """
        attempt.enter()
        try:
            if job.record.final_error is None:
                self._route(job, attempt)
            else:
                self._call_on_error(job, attempt, job.record.final_error)
        except BaseException as raised:
            if os.getpid() != self._pid:  # A child that the handler forked must not carry on as a worker.
                raise
            if attempt.is_void or (isinstance(raised, ClosedError) and self._intake.is_stopped()):
                return VOID
            return self._judge.outcome_of(job, attempt, raised, has_on_error=self._handlers.on_error is not None)
        return VOID if attempt.is_void else PROCESSED

    def cancel_async_handlers(self) -> set[Attempt]:
        """Cancel the running async handlers, and return their attempts. A plain handler cannot be cancelled."""
        calls = self._async_calls.copy()
        for attempt, call in calls.items():
            attempt.is_void = True  # Before cancelling, or the worker could take the cancellation for a failure.
            call.cancel()
        return set(calls)

    def _route(self, job: Job, attempt: Attempt) -> None:
        """Find the first route whose filters pass, and go on inside the hooks. Without one, there is nothing to do."""
        record = job.record
        message = record.text or job.delivery.message
        # Only agents post texts in parts, so reading a whole text is worth its calls only if some handler takes those.
        if record.text is None and self._handlers.hears_agents:
            message = self._directory.whole_text(message)
            record.text = message
        chosen = record.match
        matches = iter([chosen]) if chosen else self._handlers.candidates(job.arrival, message, self._directory)
        first = next(matches, None)
        # A hook may open a transaction, so enter the hooks only for a message that a handler may take. If the first
        # route has a when=, the message may yet go to a later one, so skip_answered has to wait for _handle.
        if first is None or (first.route.when is None and self._is_answered(first.route, job, message, attempt)):
            return
        record.text = self._directory.under_head(message)
        delivery = for_attempt(job.delivery, attempt, record.text)
        attempt.expect_single_reply(first.route.skip_answered, message.id)
        self._within_hooks(attempt, delivery, lambda: self._handle(job, attempt, delivery, chain([first], matches)))

    def _handle(self, job: Job, attempt: Attempt, delivery: Delivery, matches: Iterator[Match]) -> None:
        """Call the handler of the first route whose ``when`` accepts the message. A retry has its route already."""
        is_first_run = job.record.match is None
        for match in matches:
            route = match.route
            if not is_first_run or route.when is None or checks.decision(route.when(delivery)):
                break
        else:
            return
        if self._is_answered(route, job, delivery.message, attempt):
            return
        # The filters may have been slow. If the agent has stopped meanwhile, no handler may start. If the stream has
        # ended, another subscriber may have taken the message over.
        if self._intake.is_stopped() or not self._intake.is_pending(job.delivery):
            attempt.is_void = True
            return
        if is_first_run and route.kind is Kind.MESSAGE and delivery.message.author_type is AuthorType.AGENT:
            self._directory.count_exchange(delivery.message)
        job.record.match = match
        attempt.expect_single_reply(route.skip_answered, delivery.message.id)
        self._await_result(route.handler(delivery, *match.arguments), attempt)

    def _call_on_error(self, job: Job, attempt: Attempt, error: Exception) -> None:
        on_error = self._handlers.on_error
        assert on_error is not None  # A job passes to it only if there is one.
        delivery = for_attempt(job.delivery, attempt, job.record.text or job.delivery.message)
        self._within_hooks(attempt, delivery, lambda: self._await_result(on_error(delivery, error), attempt))

    def _is_answered(self, route: Route, job: Job, message: Message, attempt: Attempt) -> bool:
        """Whether ``skip_answered`` applies: the message is a replay, and the agent has replied to it before.

        It never applies to a retry. That handler has failed, so its reply does not show that its work is done.
        """
        arrival = job.arrival
        if not route.skip_answered or not arrival.delivery.replay or job.record.match:
            return False
        with open_scope(self._service, attempt, None) as scope:
            return self._answers.has_answer(message, arrival.generation, scope)

    def _within_hooks(self, attempt: Attempt, delivery: Delivery, work: Callable[[], None]) -> None:
        """Do the work inside the application's hooks, and raise unless both the work and the hooks succeed."""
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
                raise stopping_error()
            return
        # This line is reached only if a hook has swallowed an exception. The work is still not done, so raise, or the
        # message would be marked.
        raise failure or RuntimeError("one hook raised an exception, and another swallowed it")

    def _await_result(self, result: object, attempt: Attempt) -> None:
        """If a handler returned an awaitable, run that on the event loop, and block until it has finished.

        A handler that contains ``yield`` returns a generator without running. That is an error, or its message would be
        marked with the work undone.
        """
        if result is None:
            return
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(f"a handler returned a {type(result).__name__}, so its body never ran")
        if not inspect.isawaitable(result):
            return
        event_loop.require_threads("the handler")
        call = self._loop.start(result)
        self._async_calls[attempt] = call
        try:
            call.wait()
        except LoopEndedError:  # The application's loop has shut down, so no async handler can run again.
            self._intake.stop()
            attempt.is_void = True
        finally:
            del self._async_calls[attempt]
