"""What application threads do with any number of topics. The public classes and ``Intake`` are built on this."""

from __future__ import annotations

import copy
import queue
from collections.abc import Callable

from ..._calls.service import Service
from ..._process import fork, greenlets
from ..._process.clock import monotonic
from ..._transport.scope import FOREVER, Scope
from ...errors import ChatError, ClosedError, ConfigError, RpcError
from ...models import Topic
from ..api.delivery import Delivery
from ..rules.events import Notice
from ..rules.feed import Feed
from ..rules.ledger import Ledger
from ..rules.machine import Machine, Rules
from ..rules.options import SubscriptionOptions
from ..rules.stats import SubscriptionStats
from .driver import Driver
from .inbox import Halted
from .reader import Reader

# All times are in seconds.
_HEAD_WAIT = 0.25
_CANCEL_WAIT = 2.0
_NEW_TOPIC_INTERVAL = 3.0


class Engine:
    def __init__(self, service: Service, options: SubscriptionOptions) -> None:
        self.service = service
        self.transport = service.transport
        self.options = options
        self.closed = False
        self._readers: list[Reader] = []
        self._new_topics: list[Topic] = []  # These wait for an application thread to run the after= function.
        self._use(Driver(self.transport, options))

    def _use(self, driver: Driver) -> None:
        self.driver = driver
        self.inbox = driver.inbox
        self.lock = driver.lock

    # Opening

    def open(self, topics: list[Topic], deadline: float, *, follow_new: bool) -> None:
        """Return once every topic is ready. After an error, the caller must close the engine."""
        greenlets.refuse_eventlet()
        self.options.reconnect.delay(1)  # This imports tenacity now, and not later under the lock.
        timeout = max(deadline - monotonic(), 0.0)  # The application's after= function is not on the clock.
        positions = self._positions(topics)
        with self.lock:
            fork.add_stream_owner(self)
            self.transport.require_open()  # After listing it, so that a client that is closing cannot miss it.
            self.driver.require_running()
            self.driver.start_driver_thread()
            feeds = self._add(positions, timeout)
        for feed in feeds:  # The timeout starts again with each topic, so that many do not need a longer one.
            self._wait_until_ready(feed, monotonic() + timeout)
        deadline = monotonic() + _HEAD_WAIT
        for feed in feeds:
            self._wait_until_settled(feed, deadline)
        if follow_new:
            self.driver.start_thread("topics", self._watch_for_topics)

    def _wait_until_ready(self, feed: Feed, deadline: float) -> None:
        if not self._wait_until(lambda: feed.ledger.generation or self.driver.stopped, deadline):
            raise copy.copy(feed.machine.last_error or feed.machine.not_ready())
        if not feed.ledger.generation and (ending := self.driver.ending):
            raise ending.error("the client was closed, or the subscription stopped, while it was subscribing")

    def _wait_until_settled(self, feed: Feed, deadline: float) -> None:
        """A message that is posted next should be beyond the head that probes start from."""
        self._wait_until(lambda: feed.machine.settled or not feed.machine.delivering, deadline)

    def _wait_until(self, done: Callable[[], object], deadline: float) -> bool:
        with self.lock:
            return self.driver.changed.wait_until(done, deadline)

    def _positions(self, topics: list[Topic]) -> list[tuple[Topic, int | None]]:
        """This may run the application's function, so the lock must not be held."""
        return [(topic, self.options.position(topic)) for topic in topics]

    def _add(self, positions: list[tuple[Topic, int | None]], timeout: float | None = None) -> list[Feed]:
        """Start some topics. Without a timeout, they are new ones that ALL_TOPICS has found."""
        feeds = [self._new_feed(topic, position, timeout) for topic, position in positions]
        with self.lock:
            if self.driver.stopped:
                return []
            self.inbox.add(feeds)
            self._start_readers(feeds)
            # A fork pauses only the topics that it finds. These must wait for its end too, which it tells all topics.
            self.driver.post(feeds, Notice.FORK_BEGINS if fork.is_under_way() else Notice.TICK)
        return feeds

    def _new_feed(self, topic: Topic, position: int | None, timeout: float | None) -> Feed:
        options = self.options
        # The server starts a first subscription at the head, so a new topic's first messages need a backfill.
        borrowed = timeout is None and position is None
        ledger = Ledger(options.remember_marks, 0 if borrowed else position, borrowed=borrowed)
        rules = Rules(
            topic.slug,
            self.transport.timeout,
            options.probe_interval,
            options.reconnect,
            options.reconnect_when_replaced,
            first_timeout=timeout,
        )
        return Feed(
            topic,
            Machine(rules, ledger, self.transport.retry_policy()),
            ledger,
            service=self.service,
            bounds=self.inbox.bounds,
            lock=self.lock,
            wake_machine=self.driver.post_mark,
        )

    def _start_readers(self, feeds: list[Feed]) -> None:
        for feed in feeds:
            reader = Reader(self.driver, feed)
            self._readers.append(reader)
            self.driver.start_thread(f"reader-{feed.topic.slug}", reader.run)

    def _watch_for_topics(self) -> None:
        driver = self.driver
        known = {feed.topic.id for feed in driver.feeds}
        scope = Scope(FOREVER, driver.require_running, patient=True, grace=FOREVER)
        while not self._wait_until(lambda: driver.stopped, monotonic() + _NEW_TOPIC_INTERVAL):
            try:
                listed = self.service.list_topics(scope)
            except ClosedError:
                return
            except ChatError as error:
                driver.stop(error)
                return
            # Copies, since a topic that is part of a response keeps the whole list in memory.
            found = [copy.deepcopy(topic) for topic in listed if topic.id not in known]
            known.update(topic.id for topic in found)
            if found:
                self._add_new(found)

    def _add_new(self, topics: list[Topic]) -> None:
        if not callable(self.options.after):
            self._add(self._positions(topics))
            return
        with self.lock:  # The function may use a database connection that belongs to the application's thread.
            self._new_topics += topics
            self.inbox.pause()

    # Taking and marking

    def get(self, timeout: float | None) -> Delivery | None:
        """Return the next delivery, or ``None`` after the timeout or a stop. Raise a failure."""
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            try:
                return self.inbox.get(True, timeout)
            except queue.Empty:
                return None
            except Halted:
                pass
            except RpcError as error:
                self.fail(error)
            if not self.attend():
                return None
            if deadline is not None:
                timeout = max(deadline - monotonic(), 0.0)

    def fail(self, error: BaseException) -> None:
        """End because of something that a replay would only bring again, such as a garbled frame."""
        self.driver.stop(error)
        self.driver.post(self.driver.feeds, Notice.CLOSE)

    def attend(self) -> bool:
        """Deal with whatever has halted the inbox, and return whether the loop goes on. Do not hold the lock."""
        driver = self.driver
        with self.lock:
            topics = self._new_topics
            self._new_topics = []
            self.inbox.resume()
        if topics and not driver.stopped:
            try:
                self._add(self._positions(topics))
            except BaseException as error:
                driver.stop(error)
                raise
        if ending := driver.ending:
            ending.raise_failure()
        return ending is None

    def mark(self, delivery: Delivery) -> bool:
        """Return whether the mark counted. The lock must be held."""
        origin = delivery._origin  # noqa: SLF001
        return not self.closed and origin.feed.mark(origin.generation, delivery._sequence, delivery._message)  # noqa: SLF001

    def stats(self) -> dict[str, SubscriptionStats]:
        with self.lock:
            return {feed.topic.slug: feed.stats() for feed in self.driver.feeds}

    def begin_closing(self) -> None:
        """Stop, and let no further mark count."""
        with self.lock:
            self.closed = True
            self.driver.stop()

    # Fork

    def prepare_for_fork(self) -> None:
        self.driver.post(self.driver.feeds, Notice.FORK_BEGINS)

    def pause_for_fork(self, deadline: float) -> None:
        driver = self.driver
        self._wait_until(driver.has_caught_up, deadline)
        for reader in self._readers:
            self._wait_until_ready_for_fork(reader, deadline)
        driver.post(driver.feeds, Notice.FORK_PAUSES)
        # The cancelling must be done before the gate closes, since it has to pass the gate too.
        self._wait_until(lambda: driver.has_caught_up() and not driver.is_cancelling(), monotonic() + _CANCEL_WAIT)

    def _wait_until_ready_for_fork(self, reader: Reader, deadline: float) -> None:
        # A reader that is still in the token provider has no channel, and may be the one that is forking.
        self._wait_until(lambda: reader.feed.ready_for_fork or reader.asking_for_token, deadline)

    def resume_after_fork(self) -> None:
        self.driver.post(self.driver.feeds, Notice.FORK_ENDS)

    def disown(self) -> None:
        """In a forked child: fail clearly, and touch neither the parent's streams nor its lock."""
        self.driver.disown()
        driver = Driver(self.transport, self.options)
        driver.stop(ConfigError("this subscription belongs to the parent process; subscribe again in the child"))
        for feed in self.driver.feeds:
            feed.disown(driver.lock)
        driver.inbox.add(self.driver.feeds)
        self._use(driver)
