"""The threads of one run of an agent.

    subscriptions --> dispatcher --> schedule --> workers --> mark_processed

The subscriptions share one lock and one place to wait, so a single dispatcher serves any number of
topics. That lock guards the schedule too. Handlers run without it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable
from time import monotonic

from .. import process
from ..checks import TopicLike
from ..client import Client
from ..errors import ClosedError
from ..subscription import Arrivals, SubscriptionOptions, close_all
from .attempts import Attempts
from .directory import Directory
from .routing import Handlers
from .schedule import Job, Lane, Schedule

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, handlers: Handlers, attempts: Attempts, workers: int, drain_timeout: float | None) -> None:
        self.lanes: list[Lane] = []
        self.begun = False
        self.dispatching = False
        self.awaited = False
        self.over = False
        self._handlers = handlers
        self._attempts = attempts
        self._workers = workers
        self._drain_timeout = drain_timeout
        self._arrivals = Arrivals()
        self._lock = self._arrivals.lock
        self._work = process.Condition(self._lock)
        self._changed = process.Condition(self._lock)
        self._schedule = Schedule()
        self._full: set[Lane] = set()
        self._running = self._unmarked_at_stop = 0
        self._stopping = self._hurrying = self._drained = False
        self._failure: BaseException | None = None

    def start(self, client: Client, topics: Iterable[TopicLike], options: SubscriptionOptions) -> None:
        """Subscribe to every topic, and only then let handlers run."""
        self.begun = True
        try:
            directory = Directory(client)
            # A topic that is named twice would evict itself.
            for topic in {topic.id: topic for topic in map(client.get_topic, topics)}.values():
                if not self._stopping:
                    subscription = client._subscribe(topic, options, self._arrivals)
                    self.lanes.append(Lane(topic, subscription, serial=self._workers == 1))
            self.dispatching = True
            for number in range(self._workers):
                name = f"laichat-worker-{number}"
                threading.Thread(target=self._serve, args=[directory], name=name, daemon=True).start()
            threading.Thread(target=self._supervise, args=[directory], name="laichat-dispatcher", daemon=True).start()
        except BaseException:
            self.stop()
            self._close()
            self.over = True
            raise

    def stop(self, failure: BaseException | None = None, *, hurry: bool = False) -> None:
        """Start nothing new; with ``hurry``, give up on running handlers too. Safe in a signal handler."""
        with self._lock:
            self._failure = failure if self._failure is None else self._failure
            self._stopping = True
            self._hurrying |= hurry
            for condition in (self._arrivals.condition, self._work, self._changed):
                condition.notify_all()

    def wait(self) -> None:
        """Block until the run has ended, and raise what ended it."""
        try:
            with self._lock:
                process.wait_until(self._changed, lambda: self._drained or self._hurrying)
        finally:
            self.stop(hurry=not self._drained)
            self._close()
            self.over = True
        if self._failure is not None:
            raise self._failure

    def _close(self) -> None:
        close_all([lane.subscription._threads for lane in self.lanes], interrupted=self._hurrying)

    # The dispatcher thread

    def _supervise(self, directory: Directory) -> None:
        try:
            self._dispatch(directory)
        except ClosedError:
            self.stop()  # Closing the client ends an agent as it ends the plain loop.
        except BaseException as failure:
            self.stop(failure)
        try:
            if self._failure is not None and not self.awaited:  # It may be long until `with agent` is left.
                log.error("the agent is stopping: %s", self._failure)
            self._drain()
        finally:
            with self._lock:
                self._drained = True
                self._changed.notify_all()

    def _dispatch(self, directory: Directory) -> None:
        with self._lock:
            while not self._stopping:
                now = monotonic()
                next_attempt_in = self._schedule.release_due(now)
                for lane in self.lanes:
                    self._fill(lane, directory, now)
                    if startable := self._schedule.offer(lane):
                        self._work.notify(startable)
                self._arrivals.wait(next_attempt_in)

    def _fill(self, lane: Lane, directory: Directory, now: float) -> None:
        while lane.has_room():
            delivery = lane.subscription.get(0)
            if delivery is None:
                return
            if self._handlers.needs_parents:
                directory.remember(delivery.message)
            lane.admit(delivery, now)
        self._full.add(lane)

    def _drain(self) -> None:
        for lane in self.lanes:
            lane.subscription.stop()
        deadline = None if self._drain_timeout is None else monotonic() + self._drain_timeout
        with self._lock:
            process.wait_until(self._changed, lambda: not self._running or self._hurrying, deadline)
            abandoned = self._running + self._unmarked_at_stop
        if abandoned:
            log.warning("stopped with %d handlers unfinished or unacknowledged; they will run again", abandoned)
        self._close()

    # The worker threads

    def _serve(self, directory: Directory) -> None:
        while job := self._next_job():
            try:
                pause = self._attempts.make(job, directory, self._is_stopping)
            except BaseException as failure:  # HandlerError, or SystemExit and its kind from a handler.
                self.stop(failure)
                pause = 0.0
            self._settle(job, pause)

    def _is_stopping(self) -> bool:
        return self._stopping

    def _next_job(self) -> Job | None:
        with self._lock:
            while not self._stopping:
                if job := self._schedule.start():
                    self._running += 1
                    return job
                self._work.wait()
        return None

    def _settle(self, job: Job, pause: float | None) -> None:
        lane = job.lane
        with self._lock:
            self._running -= 1
            if pause is None:
                if not lane.finish(job) and self._stopping:
                    self._unmarked_at_stop += 1
                self._schedule.offer(lane)
            else:
                self._schedule.postpone(job, monotonic() + pause)
            if pause is not None or lane in self._full:
                self._full.discard(lane)
                self._arrivals.condition.notify()
            if self._stopping:
                self._changed.notify_all()
