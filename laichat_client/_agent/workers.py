"""The threads that take jobs from the schedule and run them.

A job keeps its thread while it waits in ``ask``, so a task that borrows its slot needs another. There is therefore a
thread for each running job, and a spare one while a slot is free or lent and some job is waiting. Threads start as they
are needed. One without a job sleeps until it is notified, or until the schedule's next retry is due.

The agent's one lock guards the schedule and all fields here. Nothing asks for the subscription's lock
while it holds this one, and handlers run without either.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import threading
from collections.abc import Callable, Iterator

from .._calls.attempt import Attempt
from .._calls.replies import PollTimer
from .._calls.service import Service
from .._process.clock import monotonic
from .._process.event_loop import HandlerLoop
from .._process.signals import Condition
from .._subscription import Delivery, Intake
from .._transport.scope import Interrupt
from .arrival import Arrival
from .failures import Outcome
from .invoker import Invoker
from .job import Job
from .schedule import Schedule
from .slots import Slots
from .waiting_asks import WaitingAsk, WaitingAsks

log = logging.getLogger("laichat_client.agent")

_CANCEL_GRACE = 0.5


class Workers:
    def __init__(
        self,
        count: int,
        lock: threading.RLock,
        service: Service,
        intake: Intake,
        invoker: Invoker,
        loop: HandlerLoop,
        fail: Callable[[BaseException], None],
    ) -> None:
        self.processed = 0
        self.failed = 0
        self._lock = lock
        self._service = service
        self._intake = intake
        self._invoker = invoker
        self._loop = loop
        self._fail = fail
        self._context = contextvars.copy_context()
        self._pid = os.getpid()
        self._slots = Slots(count)
        self._schedule = Schedule(self._slots, intake.is_pending)
        self._asks = WaitingAsks()
        self._has_work = Condition(lock)
        self._changed = Condition(lock)  # A job has ended, or has begun to wait in ask().
        self._running: dict[Attempt, Job] = {}
        self._threads = 0
        self._marks_lost = 0

    # For the runner

    def start(self) -> None:
        with self._lock:
            self._start_thread()

    def admit(self, arrivals: list[Arrival]) -> None:
        with self._lock:
            for arrival in arrivals:
                self._schedule.admit(arrival)
                self._asks.wake_for(arrival.delivery.message)
            self._wake_idle_thread()

    def pass_over(self, delivery: Delivery) -> None:
        """Mark a message that needs no job."""
        self._intake.mark(delivery)
        with self._lock:
            self.processed += 1

    def working_times(self) -> list[float]:
        with self._lock:
            return [attempt.working_time() for attempt in self._running]

    def wake_all_threads(self) -> None:
        """Wake every thread that waits, once the intake has stopped. Safe in a signal handler."""
        with self._lock:
            self._has_work.notify_all()
            self._changed.notify_all()
            self._asks.wake_all()

    def drain(self, give_up: Callable[[], bool], deadline: float | None) -> int:
        """Wait for the handlers at work, and return how many started jobs will be delivered again."""
        with self._lock:
            self._changed.wait_until(lambda: not self._running or give_up(), deadline)
            return len(self._running) + self._marks_lost

    def abandon(self) -> None:
        """Cancel the async handlers, and give them a moment to clean up."""
        cancelled = self._invoker.cancel_async_handlers()
        with self._lock:
            self._changed.wait_until(lambda: cancelled.isdisjoint(self._running), monotonic() + _CANCEL_GRACE)

    # For a handler's calls

    def is_stopping(self) -> bool:
        return self._intake.is_stopped()

    def is_on_handlers_loop(self) -> bool:
        return self._loop.is_current()

    @contextlib.contextmanager
    def asking(self, attempt: Attempt, deadline: float, interrupt: Interrupt) -> Iterator[PollTimer | None]:
        with self._lock:
            job = self._running.get(attempt)
        if job is None:  # The call has outlived its handler, and has no slot to lend.
            yield None
            return
        ask = WaitingAsk(
            self._lock,
            job.delivery.message.root_message_id,
            deadline,
            interrupt,
            lambda: self._intake.is_flowing(job.delivery),
            self._asks.rare_poll_interval,
        )
        try:
            self._lend(attempt, job, ask)
            yield ask
        finally:
            self._reclaim(job, ask)

    def _lend(self, attempt: Attempt, job: Job, ask: WaitingAsk) -> None:
        with self._lock:
            self._asks.register(ask)
            if attempt in self._running:
                self._slots.lend(job, ask)
                self._wake_idle_thread()
                # This job may itself have borrowed. Its lender may be waiting in _reclaim, and can go on now.
                self._changed.notify_all()

    def _reclaim(self, job: Job, ask: WaitingAsk) -> None:
        """Wait for the borrowers, but not past the timeout: one of them may need a lock that the asker holds."""

        def has_its_slot() -> bool:
            if self._slots.reclaim(job, ask):
                return True
            ask.interrupt()
            return False

        with self._lock:
            try:
                self._changed.wait_until(has_its_slot, ask.deadline)
            finally:
                self._asks.unregister(ask)
                self._slots.resume(job, ask)
                self._wake_idle_thread()  # If the job has other asks in progress, its slot is lent again.

    # The threads

    def _wake_idle_thread(self) -> None:
        """Wake or start a thread that has no job. Call this after each change that may let a job start.

        That thread starts the next job and calls another in turn, or else sleeps until the next retry is due.
        """
        if not self._schedule.needs_a_thread or self._intake.is_stopped():
            return
        if self._threads > len(self._running):
            self._has_work.notify()
            return
        try:
            self._start_thread()
        except RuntimeError as error:  # The system allows no more threads. The next to finish its job will look.
            log.warning("could not start worker thread number %d, so a message may wait: %s", self._threads + 1, error)

    def _start_thread(self) -> None:
        threading.Thread(target=self._run_jobs, name=f"laichat-worker-{self._threads}", daemon=True).start()
        self._threads += 1

    def _run_jobs(self) -> None:
        with self._lock:
            work = self._next_job()
        while work:
            job, attempt = work
            try:
                outcome = self._context.copy().run(self._invoker.run, job, attempt)
            except Exception as error:  # Logging has failed, or this is a child that the handler forked.
                if os.getpid() != self._pid:
                    raise
                outcome = Outcome(0.0, fatal=error)
            if outcome.fatal:
                self._fail(outcome.fatal)
            # Mark the message before removing its job. If a replay came between the two in the other order,
            # Schedule.admit would find an unmarked message without a job, and the handler would run again.
            mark_is_lost = outcome.retry_in is None and not self._intake.mark(job.delivery)
            with self._lock:
                self._marks_lost += mark_is_lost
                self._apply_outcome(job, attempt, outcome)
                work = self._next_job()

    def _next_job(self) -> tuple[Job, Attempt] | None:
        """Sleep until a job can start, and return it. After a stop, return ``None``."""
        while not self._intake.is_stopped():
            now = monotonic()
            if job := self._schedule.start(now):
                default_step = "reply" if job.record.last_error is None else "error"
                attempt = Attempt(self._service, self, default_step)
                self._running[attempt] = job
                self._wake_idle_thread()  # This thread may have been the spare one, and have watched the retries.
                return job, attempt
            next_due = self._schedule.next_due(now)
            self._has_work.wait(None if next_due is None else next_due - monotonic())
        return None

    def _apply_outcome(self, job: Job, attempt: Attempt, outcome: Outcome) -> None:
        del self._running[attempt]
        attempt.end()
        self.failed += outcome.failed
        if outcome.retry_in is None:
            self.processed += 1
            self._schedule.finish(job)
        else:
            self._schedule.postpone(job, monotonic() + outcome.retry_in, outcome.throttle)
        self._changed.notify_all()
