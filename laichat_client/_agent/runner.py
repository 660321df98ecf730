"""One run of an agent, from subscribing to closing. Each ``run``, ``serve`` or ``with agent`` makes a new ``Runner``.

    STARTING --every topic is ready--> RUNNING --drained and flushed--> FINISHED

Every ending takes the same path, whether it is ``stop``, a signal, a takeover or a handler that failed for good:

1. The intake is stopped. No further attempt starts, but marks still count.
2. The dispatcher leaves its loop, and waits for the running handlers. That is the **drain**.
3. It closes the intake, which flushes the marks.
4. ``wait`` returns, or raises the failure that began all this.

A **hurry**, such as a second Ctrl-C, cuts the drain short, and gives the flush only a moment.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .._arguments import TopicLike
from .._calls.attempt import stopping_error
from .._calls.service import Service
from .._process.clock import monotonic
from .._process.event_loop import HandlerLoop
from .._process.signals import Condition, reentrant_lock
from .._subscription import ALL_TOPICS, AllTopics, Delivery, Intake, SubscriptionOptions, SubscriptionStats
from .._texts import marks
from .._transport.scope import FOREVER, Scope
from ..errors import ChatError, ClosedError, HandlerError
from .announcer import Announcer
from .arrival import Arrival
from .directory import Directory
from .failures import FailurePolicy
from .invoker import Invoker
from .ordering import order_key
from .routing import Handlers
from .workers import Workers

log = logging.getLogger("laichat_client.agent")

# How often to look for topics whose rosters the agent has yet to join. Looking takes no call.
_ROSTER_INTERVAL = 0.25


@dataclass(frozen=True)
class AgentHealth:
    """A snapshot of an agent. For liveness use ``running`` and ``longest_handler``; for readiness, ``connected``."""

    running: bool
    """Whether it has started and not yet finished."""
    connected: bool
    """Whether it is taking messages from every topic."""
    busy: int
    """How many handlers have started and not finished. It can exceed ``workers`` while some wait in ``ask``."""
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
    """The arguments of ``Agent``, checked."""

    topics: list[TopicLike] | AllTopics
    options: SubscriptionOptions
    workers: int
    order_by: Callable[[Delivery], Hashable] | None
    failures: FailurePolicy
    drain_timeout: float | None
    join: bool


class Phase(enum.Enum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    """This lasts beyond a stop, until the handlers are drained and the marks are flushed."""
    FINISHED = enum.auto()


class Runner:
    def __init__(
        self, service: Service, handlers: Handlers, settings: Settings, loop: HandlerLoop, *, in_background: bool
    ) -> None:
        self.phase = Phase.STARTING
        self._service = service
        self._handlers = handlers
        self._settings = settings
        self._loop = loop
        self._in_background = in_background
        self._intake = Intake(service, settings.options)
        self._lock = reentrant_lock()  # Re-entrant, since a signal handler may stop the agent.
        self._changed = Condition(self._lock)
        self._workers: Workers | None = None
        self._announcer = Announcer(may_print=not in_background)
        self._hurrying = False
        self._stopped_by_signal = False
        self._failure: BaseException | None = None

    def start(self) -> None:
        """Subscribe to every topic, and only then let handlers run. If it is stopped meanwhile, it returns quietly."""
        try:
            self._start()
        except BaseException as error:
            # A stop ends the calls of a start with ClosedError. So does a closed client, but that is an error to
            # report.
            was_stopped = self.is_stopping() and isinstance(error, ClosedError) and not self._service.transport.closed
            self.stop()
            self._close()
            if not was_stopped:
                raise
            # A takeover also stops the intake, and so interrupts the start just as stop() does. It must be raised.
            if failure := self._intake.failure():
                raise failure from None

    def run(self) -> None:
        self.start()
        self.wait()

    def stop(self, *, hurry: bool = False, by_signal: bool = False) -> None:
        """Start nothing new; with ``hurry``, give up on running handlers too. Safe in a signal handler."""
        # Set this before the intake stops, since the dispatcher reads it right after that.
        if by_signal:
            self._stopped_by_signal = True
        # Stop the intake before waking anyone. The workers and the asks look at it to learn why they were woken.
        self._intake.stop()
        with self._lock:
            self._hurrying |= hurry
            self._changed.notify_all()
            if self._workers:
                self._workers.wake_all_threads()

    def is_stopping(self) -> bool:
        return self._intake.is_stopped()

    def was_told_to_stop(self) -> bool:
        """Whether the application stopped the run, as opposed to a failure.

        The intake is asked too, since it may have a failure that the dispatcher has not seen yet.
        """
        return self.is_stopping() and self._failure is None and self._intake.failure() is None

    def wait(self) -> None:
        """Block until the run has ended, and raise what ended it."""
        try:
            with self._lock:
                self._changed.wait_until(lambda: self.phase is Phase.FINISHED or self._hurrying)
        finally:
            # Somebody is in a hurry, or an exception such as KeyboardInterrupt has ended the wait. The dispatcher may
            # be held up, for example by a slow flush, so close on this thread.
            if self.phase is not Phase.FINISHED:
                self.stop(hurry=True)
                self._close()
        if self._failure is not None:
            raise self._failure

    def stats(self) -> dict[str, SubscriptionStats]:
        return self._intake.stats()

    def health(self) -> AgentHealth:
        topics = self.stats().values()
        workers = self._workers
        working_times = workers.working_times() if workers else []
        is_taking_messages = self.phase is Phase.RUNNING and not self.is_stopping()
        return AgentHealth(
            running=self.phase is not Phase.FINISHED,
            connected=is_taking_messages and all(topic.connected for topic in topics),
            busy=len(working_times),
            longest_handler=max(working_times, default=0.0),
            lag=max((topic.lag for topic in topics), default=0.0),
            processed=workers.processed if workers else 0,
            failed=workers.failed if workers else 0,
        )

    def _start(self) -> None:
        service = self._service
        settings = self._settings
        self._require_running()
        directory = Directory(service, self._require_running)
        if any(route.routes_by_name for route in self._handlers.routes):
            directory.require_name()
        self._intake.open(settings.topics)
        joined = (
            self._join_rosters(set(), service.transport.scope(interrupt=self._require_running))
            if settings.join
            else set()
        )
        invoker = Invoker(self._handlers, settings.failures, service, self._intake, directory, self._loop)
        workers = Workers(settings.workers, self._lock, service, self._intake, invoker, self._loop, self._fail)
        self._announcer.ready(directory.name or directory.author_id, list(self.stats()))
        self._workers = workers
        # Change the phase before any thread starts. While it is STARTING, SignalHandler ends the start by raising, and
        # there is then no drain.
        self.phase = Phase.RUNNING
        workers.start()
        if settings.join and settings.topics is ALL_TOPICS:
            _start_thread("rosters", lambda: self._join_new_rosters(joined))
        _start_thread("dispatcher", lambda: self._run_dispatcher(workers, directory))

    def _require_running(self) -> None:
        self._service.transport.require_open()
        if self.is_stopping():
            raise stopping_error()

    def _fail(self, failure: BaseException) -> None:
        """Stop the agent because of an error. ``wait`` raises the first such error."""
        with self._lock:
            if self._failure is None:
                self._failure = failure
        self.stop()

    def _close(self) -> None:
        """Cancel any async handlers that are left, flush the marks and close. In a hurry, two threads may call this."""
        try:
            if self._workers:
                self._workers.abandon()
            self._intake.close(self._hurrying)
        finally:
            with self._lock:
                self.phase = Phase.FINISHED
                self._changed.notify_all()

    # The dispatcher thread

    def _run_dispatcher(self, workers: Workers, directory: Directory) -> None:
        try:
            while taken := self._intake.take():
                self._dispatch(workers, directory, taken)
            self.stop()
        except BaseException as failure:
            self._fail(failure)
        try:
            self._drain(workers)
        finally:
            self._close()

    def _dispatch(self, workers: Workers, directory: Directory, taken: list[tuple[Delivery, float]]) -> None:
        taken_at = monotonic()
        arrivals = []
        for delivery, arrived_at in taken:
            # The application's order_by may be slow, and the drain cannot begin until this loop ends.
            if self._intake.is_stopped():
                break
            message = delivery.message
            directory.remember(message)
            # No handler gets the agent's own messages, progress notes, or the parts of a long text before its last.
            if message.author_id == directory.author_id or marks.finishes_no_text(message):
                workers.pass_over(delivery)
                continue
            key = order_key(delivery, self._settings.order_by, self._settings.workers)
            generation = self._intake.generation(delivery)
            arrivals.append(Arrival(delivery, generation, arrived_at, taken_at, key, directory.is_task(message)))
        workers.admit(arrivals)

    def _drain(self, workers: Workers) -> None:
        # Inside `with agent`, the failure is not raised until the block ends, which may be much later. So log it now. A
        # HandlerError was logged when it happened.
        if self._in_background and self._failure is not None and not isinstance(self._failure, HandlerError):
            log.error("the agent is stopping: %s", self._failure)
        self._announcer.draining(len(workers.working_times()), by_signal=self._stopped_by_signal)
        timeout = self._settings.drain_timeout
        unfinished = workers.drain(lambda: self._hurrying, None if timeout is None else monotonic() + timeout)
        if unfinished:
            log.warning(
                "stopped with %d messages unfinished or unacknowledged; they will be delivered again", unfinished
            )

    # Rosters, for join=True

    def _join_rosters(self, joined: set[str], scope: Scope) -> set[str]:
        """Join the rosters of the topics that are ready, leave all others, and return the topics that are now joined.

        Other agents find this one on a roster, and may then post a task for it. A first subscription starts at the
        topic's head, so a task that was posted before the topic was ready would never be delivered.
        """
        ready = self._intake.ready_topic_ids()
        if ready != joined:
            self._service.sync_memberships(sorted(ready), scope)
        return ready

    def _join_new_rosters(self, joined: set[str]) -> None:
        scope = Scope(FOREVER, self._require_running, patient=True, ambiguous_grace=FOREVER)
        try:
            with contextlib.suppress(ClosedError):
                while not self._stops_within(_ROSTER_INTERVAL):
                    joined = self._join_rosters(joined, scope)
        except ChatError as error:
            self._fail(error)

    def _stops_within(self, seconds: float) -> bool:
        with self._lock:
            return self._changed.wait_until(self.is_stopping, monotonic() + seconds)


def _start_thread(name: str, target: Callable[[], None]) -> None:
    """The thread gets the starter's context variables, for the application's ``after`` and ``order_by``."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[target], name=f"laichat-{name}", daemon=True).start()
