"""The workers: the threads that take jobs from the schedule and run them.

``Agent(workers=8)`` sets the number of slots, and there can be more threads than that. A job keeps its thread while it
waits in ``ask``, so a task that borrows its slot needs another thread.

There is one thread for each running job. While a slot is free or lent and some job is waiting, there is also at least
one **idle** thread. It sleeps until it is woken, or until the next retry is due. Threads start as they are needed, and
end when the agent stops.

The agent's lock guards the schedule and all the fields here. It is never held during an attempt, or during
``Intake.mark``, which takes the subscription's lock.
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

# Seconds that a cancelled async handler gets to clean up, before the agent closes without it.
_CANCEL_GRACE = 0.5


class Workers:
    """Runs an agent's jobs. To a handler's calls, it is the ``RunningAgent`` of their ``Attempt``."""

    def __init__(
        self,
        slot_count: int,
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
        # Each attempt gets a fresh copy of the context variables with which the application started the agent.
        self._context = contextvars.copy_context()
        self._pid = os.getpid()
        self._slots = Slots(slot_count)
        self._schedule = Schedule(self._slots, intake.is_pending)
        self._asks = WaitingAsks()
        # Idle threads wait on this.
        self._has_work = Condition(lock)
        # A drain, and an asker that wants its slot back, wait on this. It is notified when a job ends or begins to ask.
        self._changed = Condition(lock)
        self._running: dict[Attempt, Job] = {}
        self._threads = 0
        # Jobs that were finished, but whose marks did not count. Their messages will be delivered again.
        self._marks_lost = 0

    # For the runner

    def start(self) -> None:
        with self._lock:
            self._start_thread()

    def admit(self, arrivals: list[Arrival]) -> None:
        """Put new deliveries into the schedule, and wake the asks that they may answer."""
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
        """Return, for each running attempt, the seconds that it has worked."""
        with self._lock:
            return [attempt.working_time() for attempt in self._running]

    def wake_all_threads(self) -> None:
        """Wake every thread that waits, so that it sees the stop. Safe in a signal handler.

        ``Runner.stop`` stops the intake first. A thread that was woken before that would go back to sleep.
        """
        with self._lock:
            self._has_work.notify_all()
            self._changed.notify_all()
            self._asks.wake_all()

    def drain(self, give_up: Callable[[], bool], deadline: float | None) -> int:
        """Wait for the running attempts, until ``give_up()`` is true or the deadline has passed.

        Return how many messages a handler has begun or finished that will be delivered again all the same.
        """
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
        """Lend the attempt's slot for the length of the block, in which ``ask`` waits for its answers.

        The end of the block waits for the slot to come back.
        """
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
            # The lock was released in asking(), so the handler may have ended since, if another thread makes this call.
            if attempt in self._running:
                self._slots.lend(job, ask)
                self._wake_idle_thread()
                # This job may itself have borrowed. Its lender may be waiting in _reclaim, and can go on now.
                self._changed.notify_all()

    def _reclaim(self, job: Job, ask: WaitingAsk) -> None:
        """Wait until the borrowers have left the asker's slot, but not past the timeout of ``ask``.

        A borrower may be blocked on one of the application's locks, which the asker holds. Without a limit, each would
        wait for the other for ever.
        """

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
        """Wake a thread that has no job, or start one. Call this after each change that may let a job start.

        One thread is enough. If it finds a job, it wakes the next thread in turn. If it finds none, it sleeps until the
        next retry is due.
        """
        if not self._schedule.needs_a_thread or self._intake.is_stopped():
            return
        if self._threads > len(self._running):
            self._has_work.notify()
            return
        try:
            self._start_thread()
        except RuntimeError as error:
            # The system allows no more threads. The waiting job will start when a worker has finished its own.
            log.warning("could not start worker thread number %d, so a message may wait: %s", self._threads + 1, error)

    def _start_thread(self) -> None:
        threading.Thread(target=self._run_jobs, name=f"laichat-worker-{self._threads}", daemon=True).start()
        self._threads += 1

    def _run_jobs(self) -> None:
        """A worker's whole life: make one attempt after another, until the agent stops."""
        with self._lock:
            work = self._next_job()
        while work:
            job, attempt = work
            try:
                outcome = self._context.copy().run(self._invoker.run, job, attempt)
            except Exception as error:
                # The invoker turns a handler's errors into outcomes. So either logging that error has failed, which
                # stops the agent, or this is a child that the handler forked, which must not go on as a worker.
                if os.getpid() != self._pid:
                    raise
                outcome = Outcome(0.0, fatal=error)
            if outcome.fatal:
                self._fail(outcome.fatal)
            # Mark the message before its job is removed. In the other order, a replay could come between the two.
            # Schedule.admit would find an unmarked message without a job, and the handler would run again.
            mark_is_lost = outcome.retry_in is None and not self._intake.mark(job.delivery)
            with self._lock:
                self._marks_lost += mark_is_lost
                self._apply_outcome(job, attempt, outcome)
                work = self._next_job()

    def _next_job(self) -> tuple[Job, Attempt] | None:
        """Sleep until a job can start, and return it with a new attempt, or ``None`` after a stop. Hold the lock."""
        while not self._intake.is_stopped():
            now = monotonic()
            if job := self._schedule.start(now):
                # The reply of on_error has a step of its own. If the handler replied before it failed, the server would
                # otherwise drop the second reply as a repeat.
                default_step = "reply" if job.record.final_error is None else "error"
                attempt = Attempt(self._service, self, default_step)
                self._running[attempt] = job
                # This may have been the only idle thread. Another must now start the next job, or time the retries.
                self._wake_idle_thread()
                return job, attempt
            next_due = self._schedule.next_due(now)
            self._has_work.wait(None if next_due is None else next_due - monotonic())
        return None

    def _apply_outcome(self, job: Job, attempt: Attempt, outcome: Outcome) -> None:
        del self._running[attempt]
        attempt.is_over = True
        self.failed += outcome.failed
        if outcome.retry_in is None:
            self.processed += 1
            self._schedule.finish(job)
        else:
            self._schedule.postpone(job, monotonic() + outcome.retry_in, outcome.throttle)
        self._changed.notify_all()
