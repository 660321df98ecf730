"""The threads of one run of an agent.

    subscription --> dispatcher --> schedule --> workers --> marks

One subscription serves all topics, and its lock guards the schedule too. Handlers run without it.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._calls.attempt import stopping
from .._calls.replies import Pause
from .._calls.service import Service
from .._client import open_engine
from .._process import event_loop
from .._process.clock import monotonic
from .._process.signals import Condition
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._subscription import ALL_TOPICS, AllTopics, Engine, SubscriptionOptions, close_all
from .._transport.checks import TopicLike
from .._transport.scope import Interrupt, sleep_until
from ..errors import ChatError, ClosedError, HandlerError, RpcError
from .attempts import Attempts, FailurePolicy
from .directory import Directory
from .routing import Handlers
from .running import Attempt
from .schedule import Job, Schedule

log = logging.getLogger("laichat_client.agent")

_JOIN_INTERVAL = 0.25
_CANCEL_GRACE = 0.5
_LOCK_POLL_INTERVAL = 0.0005


@dataclass(frozen=True)
class AgentHealth:
    """A snapshot of an agent. For liveness use ``running`` and ``longest_handler``; for readiness, ``connected``."""

    running: bool
    """Whether it has started and not yet finished."""
    connected: bool
    """Whether it is taking messages from every topic."""
    busy: int
    """How many handlers are at work."""
    longest_handler: float
    """Seconds that the slowest of those has worked, not counting its waits inside the SDK."""
    lag: float
    """The age in seconds of the oldest unfinished message that it has received."""
    processed: int
    """Messages marked in this run, including those that no handler took."""
    failed: int
    """Attempts that raised in this run."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return dict(vars(self))


@dataclass(frozen=True)
class Settings:
    topics: list[TopicLike] | AllTopics
    options: SubscriptionOptions
    workers: int
    failures: FailurePolicy
    drain_timeout: float | None
    join: bool


class Runner:
    def __init__(self, service: Service, handlers: Handlers, settings: Settings) -> None:
        half = max(settings.options.max_queued_bytes // 2, 1)  # The inbox and the schedule share the bound.
        self.engine = Engine(service, replace(settings.options, max_queued_bytes=half))
        self.begun = self.dispatching = self.awaited = self.over = False
        self._service = service
        self._handlers = handlers
        self._settings = settings
        self._lock = self.engine.lock
        self._work = Condition(self._lock)
        self._changed = Condition(self._lock)
        self._schedule = Schedule(half, serial=settings.workers == 1)
        self._at_work: set[Attempt] = set()
        self._processed = self._failed = self._unmarked = self._idle_workers = 0
        self._stopping = self._hurrying = self._drained = False
        self._failure: BaseException | None = None

    def start(self) -> None:
        """Subscribe to every topic, and only then let handlers run."""
        self.begun, settings = True, self._settings
        context = contextvars.copy_context()
        try:
            if self._stopping:
                raise ClosedError("the agent was stopped before it started")
            directory = Directory(self._service, self._require_running)
            open_engine(self.engine, settings.topics)
            joined = self._join(set()) if settings.join else set()
            self.dispatching = True
            attempts = Attempts(self._handlers, settings.failures, self._service, directory)
            for number in range(settings.workers):
                _start_thread(f"worker-{number}", self._serve, attempts, context)
            if settings.join and settings.topics is ALL_TOPICS:
                _start_thread("joiner", self._join_new_topics, joined)
            _start_thread("dispatcher", self._supervise, directory, context)
        except BaseException as error:
            stopped = self._stopping and isinstance(error, ClosedError)
            self.stop()
            self._close()
            self._drained = True
            if not stopped:
                self.over = True
                raise

    def stop(self, failure: BaseException | None = None, *, hurry: bool = False) -> None:
        """Start nothing new; with ``hurry``, give up on running handlers too. Safe in a signal handler."""
        with self._lock:
            if failure is None and not self._stopping:  # The dispatcher may not have seen a takeover yet.
                failure = self.engine.driver.failure
            self._failure = failure if self._failure is None else self._failure
            self._stopping = True
            self._hurrying |= hurry
            self.engine.driver.stop()
            self._work.notify_all()
            self._changed.notify_all()

    def wait(self) -> None:
        """Block until the run has ended, and raise what ended it."""
        try:
            with self._lock:
                self._changed.wait_until(lambda: self._drained or self._hurrying)
        finally:
            self.stop(hurry=not self._drained)
            self._abandon_handlers()
            self._close()
            self.over = True
        if self._failure is not None:
            raise self._failure

    def health(self) -> AgentHealth:
        stats = self.engine.stats().values()
        connected = all(topic.connected for topic in stats)
        with self._lock:
            return AgentHealth(
                running=self.begun and not self._drained and not self.over,
                connected=self.dispatching and not self.is_stopping() and connected,
                busy=len(self._at_work),
                longest_handler=max((attempt.working_time() for attempt in self._at_work), default=0.0),
                lag=max((topic.lag for topic in stats), default=0.0),
                processed=self._processed,
                failed=self._failed,
            )

    def is_stopping(self) -> bool:
        return self.engine.driver.stopped  # A takeover or a closed client stops the subscription first.

    def is_on_handlers_loop(self) -> bool:
        return event_loop.is_current()

    def asking(self, attempt: object, deadline: float, interrupt: Interrupt) -> contextlib.nullcontext[Pause]:
        return contextlib.nullcontext(lambda until: sleep_until(until, interrupt))

    def _require_running(self) -> None:
        self._service.transport.require_open()
        if self.is_stopping():
            raise stopping()

    def _close(self) -> None:
        close_all([self.engine], interrupted=self._hurrying)

    # Memberships

    def _join(self, joined: set[str]) -> set[str]:
        """Others may name the agent only on topics that are ready, or a task could fall before its first cursor."""
        ready = {feed.topic.id for feed in list(self.engine.driver.feeds) if feed.ledger.generation}
        if ready != joined:
            request = pb.SyncMyTopicMembershipsRequest(topic_ids=sorted(ready))
            self._service.transport.call(rpc.SyncMyTopicMemberships, request, self._service.transport.scope())
        return ready

    def _join_new_topics(self, joined: set[str]) -> None:
        policy = self._service.transport.retry_policy()
        while True:
            with self._lock:
                if self._changed.wait_until(self.is_stopping, monotonic() + _JOIN_INTERVAL):
                    return
            try:
                joined = self._join(joined)
                policy.token_accepted()
            except ChatError as error:
                if not policy.should_retry(error, monotonic()) and not self.is_stopping():
                    self.stop(error)

    # The dispatcher thread

    def _supervise(self, directory: Directory, context: contextvars.Context) -> None:
        try:
            while context.copy().run(self.engine.attend):  # This can run an after= function.
                with self._lock:
                    self._dispatch(directory)
            self.stop()
        except BaseException as failure:
            self.stop(failure)
        try:
            if self._failure is not None and not self.awaited and not isinstance(self._failure, HandlerError):
                log.error("the agent is stopping: %s", self._failure)  # It may be long until `with agent` is left.
            self._drain()
        finally:
            with self._lock:
                self._drained = True
                self._changed.notify_all()

    def _dispatch(self, directory: Directory) -> None:
        """Move deliveries to the schedule until the inbox is halted. The lock must be held."""
        engine, schedule = self.engine, self._schedule
        while True:
            try:
                delivery = engine.inbox.get()
            except queue.Empty:
                return
            except RpcError as error:
                engine.fail(error)
                return
            if self._handlers.needs_parents:
                directory.remember(delivery.message)
            had_work = bool(schedule.turns)
            lane = schedule.admit(delivery, monotonic())
            if schedule.is_full(lane):
                lane.full_since = lane.full_since or monotonic()
                engine.hold(lane.feed, True)
            if not had_work and schedule.turns:
                self._work.notify()

    def _drain(self) -> None:
        timeout = self._settings.drain_timeout
        with self._lock:
            deadline = None if timeout is None else monotonic() + timeout
            self._changed.wait_until(lambda: not self._at_work or self._hurrying, deadline)
            abandoned = len(self._at_work) + self._unmarked
        if abandoned:
            log.warning(
                "stopped with %d messages unfinished or unacknowledged; they will be delivered again", abandoned
            )
        self._abandon_handlers()
        self._close()

    def _abandon_handlers(self) -> None:
        """Cancel the async handlers, and give them a moment to clean up. A thread cannot be cancelled."""
        with self._lock:
            cancelled = set(filter(Attempt.cancel, self._at_work))
            self._changed.wait_until(lambda: not cancelled & self._at_work, monotonic() + _CANCEL_GRACE)

    # The worker threads

    def _serve(self, attempts: Attempts, context: contextvars.Context) -> None:
        with self._lock:
            work = self._next_job()
        while work:
            job, attempt = work
            try:
                pause = context.copy().run(attempts.make, job, attempt)
            except Exception as failure:  # HandlerError, or logging has failed.
                if self.engine.lock is not self._lock:  # This is a child that the handler forked.
                    raise
                self.stop(failure)
                pause = 0.0
            # A thread that blocks on a lock gets it before it gets the GIL, and every other worker then
            # queues behind it, for each message. Polling avoids that convoy.
            while not self._lock.acquire(blocking=False):
                time.sleep(_LOCK_POLL_INTERVAL)
            try:
                self._settle(job, attempt, pause)
                work = self._next_job()
            finally:
                self._lock.release()

    def _next_job(self) -> tuple[Job, Attempt] | None:
        schedule, driver = self._schedule, self.engine.driver
        while not driver.stopped:
            now = monotonic()
            next_attempt_in = schedule.release_due(now)
            if job := schedule.start():
                # Another worker takes the next job, or else watches the postponed ones.
                if self._idle_workers and (schedule.turns or next_attempt_in is not None):
                    self._work.notify()
                attempt = Attempt(self._service, self, job.id, "error" if job.error is not None else "reply")
                self._at_work.add(attempt)
                return job, attempt
            self._idle_workers += 1
            self._work.wait(next_attempt_in)
            self._idle_workers -= 1
        return None

    def _settle(self, job: Job, attempt: Attempt, pause: float | None) -> None:
        self._at_work.remove(attempt)
        attempt.end()
        self._failed += attempt.failed
        if pause is None:
            self._processed += 1
            self._unmarked += not self.engine.mark(job.delivery)
            self._schedule.finish(job)
            if job.lane.feed.held and not self._schedule.is_full(job.lane):
                self.engine.hold(job.lane.feed, False)
        else:
            self._schedule.postpone(job, monotonic() + pause)
        if self._stopping:
            self._changed.notify_all()


def _start_thread(name: str, target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name=f"laichat-{name}", daemon=True).start()
