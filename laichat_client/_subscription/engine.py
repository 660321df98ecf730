"""What application threads do with any number of topics. The public classes and ``Agent`` are built on this."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .._calls.service import Service
from .._process import fork, greenlets
from .._process.clock import monotonic
from .._process.signals import Condition
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport.scope import FOREVER, Scope
from ..errors import ChatError, ClosedError, ConfigError, DeadlineExceededError, RpcError, UnavailableError
from ..models import Message, Topic
from .delivery import Delivery, Origin, origin_of, size_of
from .driver import Driver
from .events import Notice
from .inbox import Feed, oldest_posted_at, peek
from .ledger import Ledger
from .machine import Machine, Phase, Rules
from .options import SubscriptionOptions
from .reader import Reader

log = logging.getLogger("laichat_client.subscription")

_HEAD_WAIT = 0.25
_CANCEL_WAIT = 2.0
_NEW_TOPIC_INTERVAL = 3.0


@dataclass(frozen=True)
class SubscriptionStats:
    """A snapshot of one topic's subscription."""

    connected: bool
    """Whether a ready stream is delivering now."""
    generation: int
    """How many times it has connected."""
    queued: int
    """Deliveries that wait to be handed out."""
    unmarked: int
    """Deliveries of this stream that are not marked, the queued ones included."""
    acked_sequence: int
    """The cursor that the server last confirmed; 0 before the first ACK."""
    blocking_sequence: int | None
    """The oldest unmarked delivery, which the cursor cannot pass."""
    last_error: ChatError | None
    """The latest failure of a stream or an ACK, even if the subscription has recovered."""
    lag: float = 0.0
    """The age in seconds of the oldest unmarked message that was received, or 0.0. An outage does not reset it."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {**vars(self), "last_error": str(self.last_error) if self.last_error else None}


class Engine:
    def __init__(self, service: Service, options: SubscriptionOptions) -> None:
        self.service = service
        self.transport = service.transport
        self.options = options
        self.closed = False
        self._new_topics: list[Topic] = []
        self._put_back: deque[Delivery] = deque()
        self._use(Driver(self.transport, options))

    def _use(self, driver: Driver) -> None:
        self.driver, self.inbox, self.lock = driver, driver.inbox, driver.lock

    # Opening

    def open(self, topics: list[Topic], deadline: float, *, follow_new: bool = False) -> None:
        """Return once every topic is ready. After an error, the caller must close the engine."""
        greenlets.refuse_eventlet()
        self.options.reconnect.delay(1)  # This imports tenacity now, and not later under the lock.
        timeout = max(deadline - monotonic(), 0.0)  # The application's after= function is not on the clock.
        positions = [self.options.position(topic) for topic in topics]
        driver = self.driver
        with self.lock:
            fork.stream_owners[self] = os.getpid()
            self.transport.require_open()  # After listing it, so that a client that is closing cannot miss it.
            driver.require_running()
            driver.start_driver_thread()
            feeds = self._add(zip(topics, positions, strict=True), timeout)
        for feed in feeds:  # The timeout starts again with each topic, so that many do not need a longer one.
            if not self._wait_for(feed, lambda feed: feed.ledger.generation or driver.stopped, monotonic() + timeout):
                raise copy.copy(feed.machine.last_error or feed.machine.not_ready())
            if not feed.ledger.generation:
                self.raise_failure()
                raise ClosedError("the client was closed while it was subscribing")
        deadline = monotonic() + _HEAD_WAIT
        for feed in feeds:  # A message that is posted next should be beyond the head that probes start from.
            self._wait_for(feed, lambda feed: feed.machine.settled or not feed.machine.delivering, deadline)
        if follow_new:
            driver.start_thread("topics", self._watch_for_topics)

    def _wait_for(self, feed: Feed, done: Callable[[Feed], object], deadline: float) -> bool:
        with self.lock:
            return self.driver.changed.wait_until(lambda: done(feed), deadline)

    def _add(self, positions: Iterable[tuple[Topic, int | None]], timeout: float | None = None) -> list[Feed]:
        """Start some topics. Without a timeout, they are new ones that ALL_TOPICS has found."""
        driver, options, feeds = self.driver, self.options, []
        with self.lock:
            for topic, position in positions if not driver.stopped else ():
                rules = Rules(
                    topic.slug,
                    self.transport.timeout,
                    options.probe_interval,
                    options.reconnect,
                    options.reconnect_when_replaced,
                    first_timeout=timeout,
                    borrowed_position=timeout is None and position is None,
                )
                ledger = Ledger(options.remember_marks, 0 if rules.borrowed_position else position)
                feed = Feed(topic, Machine(rules, ledger, self.transport.retry_policy()), ledger, self.lock)
                feed.origin = Origin(feed, 0, self.service)
                feeds.append(feed)
                driver.feeds.append(feed)
                driver.start_thread(f"reader-{topic.slug}", Reader(driver, feed, self.service).run)
            self.inbox.bytes_each = options.max_queued_bytes // max(len(driver.feeds), 1)
            driver.post(feeds, Notice.TICK)
        return feeds

    def _watch_for_topics(self) -> None:
        driver = self.driver
        known = {feed.topic.id for feed in driver.feeds}

        def interrupt() -> None:
            if driver.stopped:
                raise ClosedError("the subscription is stopped")

        scope = Scope(FOREVER, interrupt, patient=True, grace=FOREVER)
        while True:
            with self.lock:
                if driver.changed.wait_until(lambda: driver.stopped, monotonic() + _NEW_TOPIC_INTERVAL):
                    return
            try:
                listed = self.transport.call(rpc.ListTopics, pb.ListTopicsRequest(), scope)
            except ClosedError:
                return
            except ChatError as error:
                driver.stop(error)
                return
            found = [Topic(copy.deepcopy(topic)) for topic in listed.topics if topic.id not in known]
            known.update(topic.id for topic in found)
            if not callable(self.options.after):
                self._add((topic, self.options.position(topic)) for topic in found)
            elif found:
                with self.lock:  # The function may use a connection that belongs to the application's thread.
                    self._new_topics += found
                    self.inbox.halted = True
                    self.inbox.not_empty.notify_all()

    # Taking deliveries

    def get(self, timeout: float | None) -> Delivery | None:
        """Return the next delivery, or ``None`` after the timeout or a stop."""
        if self._put_back and (delivery := self.take_put_back()):
            return delivery
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            try:
                return self.inbox.get(True, timeout)
            except queue.Empty:
                pass
            except RpcError as error:
                self.fail(error)
            if not self.attend():
                return None
            if deadline is not None and (timeout := deadline - monotonic()) <= 0:
                return None

    def fail(self, error: BaseException) -> None:
        """End because of something that a replay would only bring again, such as a garbled frame."""
        self.driver.stop(error)
        self.driver.post(self.driver.feeds, Notice.CLOSE)

    def attend(self) -> bool:
        """Deal with whatever has halted the inbox, and return whether the loop goes on. Do not hold the lock."""
        driver = self.driver
        with self.lock:
            topics, self._new_topics = self._new_topics, []
            self.inbox.halted = driver.stopped
        if topics and not driver.stopped:
            try:
                self._add([(topic, self.options.position(topic)) for topic in topics])
            except BaseException as error:
                driver.stop(error)
                raise
        if not driver.stop_requested:
            self.raise_failure()
        return not driver.stopped

    def raise_failure(self) -> None:
        if (failure := self.driver.failure) is not None:
            # Raising one object again and again would grow its traceback.
            raise copy.copy(failure) if isinstance(failure, ChatError) else failure

    def batches(self, size: int, max_wait: float) -> Iterator[list[Delivery]]:
        while True:
            batch: list[Delivery] = []
            try:
                if not self._gather(batch, size, max_wait):
                    return
            except BaseException:  # After Ctrl-C or an alarm, the application may go on reading.
                self._put_back.extendleft(reversed(batch))
                raise
            yield batch

    def _gather(self, batch: list[Delivery], size: int, max_wait: float) -> bool:
        """Fill the batch, and return ``False`` if the loop has ended instead."""
        deadline, drops, room = math.inf, -1, 0
        while self.attend():
            with self.lock:
                if drops != self.inbox.drops:  # A stream has ended, and its deliveries will come again.
                    drops, batch[:] = self.inbox.drops, filter(self.is_current, batch)
                    batch += islice(iter(self.take_put_back, None), size - len(batch))
                    room = self.options.max_queued_bytes - sum(map(size_of, batch))
                try:
                    room -= self.inbox.get_many(batch, size, room)
                except RpcError as error:
                    self.fail(error)
                if batch and not self.inbox.halted:
                    # The deadline outlives a stream, or streams that end sooner would never yield a batch.
                    deadline = min(deadline, monotonic() + max_wait)
                    if len(batch) == size or room <= 0 or monotonic() >= deadline:
                        return True
                self.inbox.wait(deadline if batch and deadline < math.inf else None)
        return False

    def take_put_back(self) -> Delivery | None:
        """Return the next delivery of a batch that an exception has cut short."""
        while self._put_back and not self.driver.stopped:
            with contextlib.suppress(IndexError):  # Another thread may have taken the last one.
                if self.is_current(delivery := self._put_back.popleft()):
                    return delivery
        return None

    @staticmethod
    def is_current(delivery: Delivery) -> bool:
        """Whether the delivery's generation is still live."""
        origin = origin_of(delivery)
        return origin.generation == origin.feed.ledger.live

    def hold(self, feed: Feed, held: bool) -> None:
        """Leave a topic's deliveries in the queue, or stop doing so. The end of a generation lets go too."""
        feed.held = held
        self.inbox.offer(feed)

    # Marking

    def mark(self, delivery: Delivery) -> bool:
        """Return whether the mark counted. The lock must be held."""
        origin = delivery._origin  # noqa: SLF001
        feed = origin.feed
        if self.closed:
            return False
        if origin.generation == feed.ledger.live:
            feed.ledger.mark(delivery._sequence)  # noqa: SLF001
        elif not self._mark_late(feed, origin.generation, delivery.message):
            return False
        if feed.wants_marks:
            self.driver.wake(feed)
        return True

    def _mark_late(self, feed: Feed, generation: int, message: Message) -> bool:
        if feed.machine.phase is Phase.ENDED or not feed.ledger.mark_late(generation, message.sequence, message.id):
            return False
        self.inbox.skip_finished(feed)
        return True

    def request_flush(self) -> list[tuple[Feed, int | None, int]]:
        """Have the ACKs sent now, and return what ``await_flush`` must wait for."""
        return [self._request_flush(feed) for feed in self.driver.feeds]

    def _request_flush(self, feed: Feed) -> tuple[Feed, int | None, int]:
        with self.lock:
            if not feed.machine.is_stored(target := feed.ledger.marked_up_to):
                self.driver.post([feed], Notice.FLUSH)
            return feed, feed.ledger.live, target

    def await_flush(self, targets: list[tuple[Feed, int | None, int]], deadline: float) -> None:
        """Wait for every topic, and then raise the first failure."""
        with self.lock:
            failures = [self._await_stored(*target, deadline) for target in targets]
        for failure in filter(None, failures):
            raise failure

    def _await_stored(self, feed: Feed, generation: int | None, target: int, deadline: float) -> BaseException | None:
        machine, ledger = feed.machine, feed.ledger

        def hopeless() -> bool:
            if ledger.finished:  # The marks are remembered, so a replay can still store them.
                return machine.phase is Phase.ENDED or (ledger.ackable < target and self._is_stuck(feed))
            return ledger.live is None or ledger.live != generation or ledger.ackable < target

        in_time = self.driver.changed.wait_until(lambda: machine.is_stored(target) or hopeless(), deadline)
        if machine.is_stored(target):
            return None
        subject = f"sequence {target} of {feed.topic.slug!r}"
        if not in_time:
            cause = f"; the last error was {machine.last_error}" if machine.last_error else ""
            return DeadlineExceededError(f"the server has not confirmed {subject} in time{cause}")
        if machine.phase is not Phase.ENDED:
            return UnavailableError(f"the stream ended before the server confirmed {subject}, which may be replayed")
        closed = ClosedError(f"the subscription ended before the server confirmed {subject}")
        return copy.copy(self.driver.failure) if isinstance(self.driver.failure, ChatError) else closed

    def _is_stuck(self, feed: Feed) -> bool:
        """Whether an unfinished message is in the way, and will never be handed out."""
        return self.driver.stopped and bool(feed.frames)

    def stats(self) -> dict[str, SubscriptionStats]:
        with self.lock:
            return {feed.topic.slug: _stats(feed) for feed in self.driver.feeds}

    # Fork

    def prepare_for_fork(self) -> None:
        self.driver.post(self.driver.feeds, Notice.FORK_BEGINS)

    def pause_for_fork(self, deadline: float) -> None:
        driver = self.driver
        with self.lock:
            driver.changed.wait_until(lambda: driver.caught_up, deadline)
        for feed in driver.feeds:
            # A reader that is still in the token provider has no channel, and may be the one that is forking.
            self._wait_for(feed, lambda feed: feed.machine.ready_for_fork or feed.asking_for_token, deadline)
        with self.lock:
            driver.post(driver.feeds, Notice.FORK_PAUSES)
            # The cancelling must be done before the gate closes, since it has to pass the gate too.
            driver.changed.wait_until(lambda: driver.caught_up and not driver.cancelling, monotonic() + _CANCEL_WAIT)

    def resume_after_fork(self) -> None:
        self.driver.post(self.driver.feeds, Notice.FORK_ENDS)

    def disown(self) -> None:
        """In a forked child: fail clearly, and touch neither the parent's streams nor its lock."""
        inherited = self.driver
        inherited.stopped = inherited.inbox.halted = True
        self._use(Driver(self.transport, self.options))
        self.driver.stop(ConfigError("this subscription belongs to the parent process; subscribe again in the child"))
        for feed in inherited.feeds:
            feed.machine.phase, feed.ledger.live = Phase.ENDED, None  # Greenlets survive a fork, and must end.
            feed.lock, feed.reader_wakeup = self.lock, Condition(self.lock)
            self.driver.feeds.append(feed)


def _stats(feed: Feed) -> SubscriptionStats:
    ledger = feed.ledger
    oldest = peek(feed.frames[0]) if feed.frames else None
    posted_at = oldest_posted_at(ledger, oldest)
    return SubscriptionStats(
        connected=ledger.live is not None,
        generation=ledger.generation,
        queued=len(feed.frames),
        unmarked=len(ledger.unmarked) + len(feed.frames),
        acked_sequence=ledger.server_cursor,
        blocking_sequence=next(iter(ledger.unmarked), oldest.sequence if oldest else None),
        last_error=feed.machine.last_error,
        lag=max(time.time() - posted_at, 0.0) if posted_at else 0.0,
    )
