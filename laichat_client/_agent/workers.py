"""The threads that take jobs from the schedule and run them.

The agent's one lock guards the schedule and all fields here. Nothing asks for the subscription's lock
while it holds this one, and handlers run without either.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator

from .._calls.attempt import Attempt
from .._calls.replies import Pause
from .._calls.service import Service
from .._process.clock import monotonic
from .._process.event_loop import HandlerLoop
from .._process.signals import Condition
from .._subscription import Delivery, Intake
from .._transport.scope import INTERRUPT_INTERVAL, Interrupt
from ..models import Message
from .arrival import Arrival
from .failures import Outcome
from .invoker import Invoker
from .schedule import Job, Schedule

_POLL_INTERVAL_WITH_A_STREAM = 10.0
_CANCEL_GRACE = 0.5
_LOCK_POLL_INTERVAL = 0.001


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
        self._count = count
        self._lock = lock
        self._marking = threading.RLock()  # So that the workers do not queue for the subscription's lock.
        self._service = service
        self._intake = intake
        self._invoker = invoker
        self._loop = loop
        self._fail = fail
        self._context = contextvars.copy_context()
        self._pid = os.getpid()
        self._schedule = Schedule(count, intake.is_pending)
        self._has_work = Condition(lock)
        self._changed = Condition(lock)  # A job has ended, or has begun to wait in ask().
        self._at_work: dict[Attempt, Job] = {}
        self._waiting_for_replies: dict[threading.Event, str] = {}
        self._threads = 0
        self._idle_threads = 0
        self._marks_lost = 0

    # For the runner

    def start(self) -> None:
        with self._lock:
            self._start_threads()

    def admit(self, arrivals: list[Arrival]) -> None:
        with self._lock:
            for arrival in arrivals:
                self._schedule.admit(arrival)
                self._wake_askers(arrival.delivery.message)
            self._wake_a_thread()

    def pass_over(self, delivery: Delivery) -> None:
        """Mark a message that needs no job."""
        self._intake.mark(delivery)
        with self._lock:
            self.processed += 1

    def working_times(self) -> list[float]:
        with self._lock:
            return [attempt.working_time() for attempt in self._at_work]

    def notice_stop(self) -> None:
        """Safe in a signal handler."""
        with self._lock:
            self._has_work.notify_all()
            self._changed.notify_all()

    def drain(self, give_up: Callable[[], bool], deadline: float | None) -> int:
        """Wait for the handlers at work, and return how many started jobs will be delivered again."""
        with self._lock:
            self._changed.wait_until(lambda: not self._at_work or give_up(), deadline)
            return len(self._at_work) + self._marks_lost

    def abandon(self) -> None:
        """Cancel the async handlers, and give them a moment to clean up."""
        cancelled = self._invoker.cancel_async_handlers()
        with self._lock:
            self._changed.wait_until(lambda: cancelled.isdisjoint(self._at_work), monotonic() + _CANCEL_GRACE)

    # For a handler's calls

    def is_stopping(self) -> bool:
        return self._intake.is_stopped()

    def is_on_handlers_loop(self) -> bool:
        return self._loop.is_current()

    @contextlib.contextmanager
    def asking(self, attempt: Attempt, deadline: float, interrupt: Interrupt) -> Iterator[Pause | None]:
        reply_came = threading.Event()
        with self._lock:
            job = self._at_work.get(attempt)
        if job is None:  # The call has outlived its handler, and has no place to lend.
            yield None
            return

        def pause(poll_at: float) -> None:
            # History stays the truth, so it is polled now and then even if the stream brings nothing.
            rare_poll_at = min(monotonic() + _POLL_INTERVAL_WITH_A_STREAM, deadline)
            while True:
                interrupt()
                left = (rare_poll_at if self._intake.is_flowing(job.delivery) else poll_at) - monotonic()
                if left <= 0 or reply_came.wait(min(left, INTERRUPT_INTERVAL)):
                    reply_came.clear()
                    return

        try:
            self._lend(attempt, job, reply_came)
            yield pause
        finally:
            self._reclaim(job, reply_came, deadline, interrupt)

    def _lend(self, attempt: Attempt, job: Job, ask: threading.Event) -> None:
        with self._lock:
            self._waiting_for_replies[ask] = job.delivery.message.root_message_id
            if attempt in self._at_work:
                self._schedule.lend(job, ask)
                self._start_threads()
                self._wake_a_thread()
                self._changed.notify_all()

    def _reclaim(self, job: Job, ask: threading.Event, deadline: float, interrupt: Interrupt) -> None:
        """Wait for the borrowers, but not past the timeout: one of them may need a lock that the asker holds."""

        def has_its_place() -> bool:
            if self._schedule.reclaim(job, ask):
                return True
            interrupt()
            return False

        with self._lock:
            try:
                self._changed.wait_until(has_its_place, deadline)
            finally:
                del self._waiting_for_replies[ask]
                self._schedule.resume(job, ask)
                self._wake_a_thread()  # Its other asks may lend again.

    def _wake_askers(self, message: Message) -> None:
        if self._waiting_for_replies and message.reply_to_message_id:
            root_id = message.root_message_id
            for reply_came, conversation in self._waiting_for_replies.items():
                if conversation == root_id:
                    reply_came.set()

    # The threads

    def _start_threads(self) -> None:
        """A job that waits in ``ask`` keeps its thread, so its borrower needs another."""
        while self._threads < self._count + self._schedule.askers:
            threading.Thread(target=self._serve, name=f"laichat-worker-{self._threads}", daemon=True).start()
            self._threads += 1

    def _wake_a_thread(self) -> None:
        if self._idle_threads and self._schedule.may_start:
            self._has_work.notify()

    def _serve(self) -> None:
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
            # Mark first and remove the job second, or a replay could find neither and run again.
            with _once_free(self._marking):
                mark_is_lost = outcome.retry_in is None and not self._intake.mark(job.delivery)
            with _once_free(self._lock):
                self._marks_lost += mark_is_lost
                self._record_outcome(job, attempt, outcome)
                work = self._next_job()

    def _next_job(self) -> tuple[Job, Attempt] | None:
        schedule = self._schedule
        while not self._intake.is_stopped():
            now = monotonic()
            job = schedule.start(now)
            next_due = schedule.next_due
            if job:
                # Another thread takes the next job, or else watches the postponed ones.
                if self._idle_threads and (schedule.may_start or next_due is not None):
                    self._has_work.notify()
                default_step = "reply" if job.record.last_error is None else "error"
                attempt = Attempt(self._service, self, job.id, default_step)
                self._at_work[attempt] = job
                return job, attempt
            self._idle_threads += 1
            self._has_work.wait(None if next_due is None else next_due - now)
            self._idle_threads -= 1
        return None

    def _record_outcome(self, job: Job, attempt: Attempt, outcome: Outcome) -> None:
        del self._at_work[attempt]
        attempt.end()
        self.failed += outcome.failed
        if outcome.retry_in is None:
            self.processed += 1
            self._schedule.finish(job)
        else:
            self._schedule.postpone(job, monotonic() + outcome.retry_in)
        self._changed.notify_all()


def _once_free(lock: threading.RLock) -> threading.RLock:
    """Return the lock when it is free, without having queued for it.

    A thread that queues for a lock gets it before it has the GIL, so the others must queue in turn. Such a
    convoy lasts as long as there is work, and costs eight quick workers a third of their speed.
    """
    while not lock.acquire(blocking=False):
        time.sleep(_LOCK_POLL_INTERVAL)
    lock.release()
    return lock
