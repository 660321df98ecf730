"""Give a driver its topics, each with a reader: the first ones, and those that ``ALL_TOPICS`` finds later."""

from __future__ import annotations

import copy
from functools import partial

from ... import _arguments as checks
from ..._process import fork, greenlets
from ..._process.clock import monotonic
from ..._transport.scope import FOREVER, Scope
from ...errors import ChatError, ClosedError
from ...models import Topic
from ..rules.events import Trigger
from ..rules.feed import Feed
from ..rules.ledger import Ledger
from ..rules.machine import Machine, MachineSettings
from ..rules.options import CURE_FOR_A_TIME, Position
from .driver import Driver
from .reader import Reader

# All times are in seconds.
_HEAD_WAIT = 0.25
_NEW_TOPIC_INTERVAL = 3.0


def open_topics(driver: Driver, topics: list[Topic], deadline: float, *, follow_new: bool) -> None:
    """Start the threads, and block until every topic is ready. After an error, the caller must close the driver.

    :param follow_new: Whether to go on watching for new topics.
    """
    greenlets.refuse_eventlet()
    # The first use of a backoff imports tenacity. Do that now, or it would happen under the lock, at a reconnect.
    driver.options.reconnect.delay(1)
    # Work out the time that is left before the after= function runs, so that a slow function uses none of it.
    timeout = max(deadline - monotonic(), 0.0)
    feeds = _new_feeds(driver, topics, timeout)
    with driver.lock:
        # List the driver first, and check the client second. `lifecycle.close_client` does the reverse. So if the
        # client is being closed now, either it finds this driver or this check raises.
        fork.add_stream_owner(driver)
        driver.transport.require_open()
        driver.require_running()
        driver.driver_threads.start_thread()
        _start(driver, feeds)
    # Each topic gets the whole timeout, so that the caller need not raise it for many topics.
    for feed in feeds:
        _wait_until_ready(driver, feed, monotonic() + timeout)
    deadline = monotonic() + _HEAD_WAIT
    for feed in feeds:
        _wait_until_settled(driver, feed, deadline)
    if follow_new:
        driver.threads.start("topics", partial(_watch_for_topics, driver))


def _wait_until_ready(driver: Driver, feed: Feed, deadline: float) -> None:
    """Wait for a topic's first generation. After the deadline, raise the error that has kept it from beginning."""
    if not driver.wait_until(lambda: feed.ledger.generation or driver.stopped, deadline):
        raise copy.copy(feed.machine.last_error or feed.machine.not_ready())
    if not feed.ledger.generation and (ending := driver.ending):
        raise ending.error("the client was closed, or the subscription stopped, while it was subscribing")


def _wait_until_settled(driver: Driver, feed: Feed, deadline: float) -> None:
    """Give a new stream a moment to learn the topic's head.

    Probes look only for messages beyond that head. If the application posted first, the head would
    include its message, and no probe would notice a stream that fails to deliver it.
    """
    driver.wait_until(lambda: feed.machine.settled or not feed.machine.delivering, deadline)


def _new_feeds(driver: Driver, topics: list[Topic], timeout: float | None) -> list[Feed]:
    """Make a feed for each topic. This may run the application's ``after=`` function, so do not hold the lock.

    ``timeout`` is that of ``subscribe``, or ``None`` for topics that ``ALL_TOPICS`` has found later.
    """
    return [_new_feed(driver, topic, _position(driver.options.after, topic), timeout) for topic in topics]


def _position(after: Position, topic: Topic) -> int | None:
    """Return what ``after=`` says for a topic, or ``None`` if it was not given.

    This may run the application's function, which can block.
    """
    if not callable(after):
        return None if after is checks.NOT_GIVEN else after
    name = f"the position that after= returned for {topic.slug!r}"
    try:
        position = after(topic)
    # This can run inside the subscription's `__next__`, where StopIteration would end the loop without an error.
    except StopIteration as error:
        raise RuntimeError(f"after= raised StopIteration for {topic.slug!r}") from error
    if position is None:
        raise ValueError(f"{name} is None; return 0 for the beginning")
    return checks.sequence(name, position, CURE_FOR_A_TIME)


def _new_feed(driver: Driver, topic: Topic, position: int | None, timeout: float | None) -> Feed:
    options = driver.options
    # The server starts a first subscription at the head. A topic that is found later may have messages
    # by then, so it borrows the position 0, and a backfill reads them.
    borrowed = timeout is None and position is None
    ledger = Ledger(options.remember_marks, 0 if borrowed else position, borrowed=borrowed)
    settings = MachineSettings(
        topic.slug,
        driver.transport.timeout,
        options.probe_interval,
        options.reconnect,
        options.reconnect_when_replaced,
        first_timeout=timeout,
    )
    return Feed(
        topic,
        Machine(settings, ledger, driver.transport.retry_policy()),
        ledger,
        bounds=driver.inbox.bounds,
        driver=driver,
        make_delivery=driver.make_delivery,
        wake_machine=driver.queue_marked,
        wake_reader=driver.inbox.wake_reader,
    )


def _start(driver: Driver, feeds: list[Feed]) -> None:
    """Add the feeds, start their readers, and have their machines open the first streams. The lock must be held."""
    if driver.stopped:
        # STOP has gone to the topics that were there at the time. These would miss it, and never end.
        return
    driver.inbox.add(feeds)
    for feed in feeds:
        driver.threads.start(f"reader-{feed.topic.slug}", Reader(driver, feed).run)
    # If a fork is under way, these topics have missed FORK_BEGINS, so send it now. They will get FORK_ENDS with the
    # others: `_process.fork` counts a fork as over before it resumes the subscriptions.
    driver.queue_trigger(feeds, Trigger.FORK_BEGINS if fork.is_under_way() else Trigger.TICK)


def _watch_for_topics(driver: Driver) -> None:
    """The thread of ``ALL_TOPICS``. It waits out outages, and fails the subscription on a permanent error."""
    known = {feed.topic.id for feed in driver.feeds}
    scope = Scope(FOREVER, driver.require_running, patient=True, ambiguous_grace=FOREVER)
    while not driver.wait_until(lambda: driver.stopped, monotonic() + _NEW_TOPIC_INTERVAL):
        try:
            listed = driver.service.list_topics(scope)
        except ClosedError:
            return
        except ChatError as error:
            driver.stop(error)
            return
        # Copy each topic. As a piece of the response, it would keep the whole list in memory.
        found = [copy.deepcopy(topic) for topic in listed if topic.id not in known]
        known.update(topic.id for topic in found)
        if found and callable(driver.options.after):
            # The after= function may use a database connection that only the application's thread may touch.
            driver.run_on_application_thread(partial(_add_new, driver, found))
        elif found:
            _add_new(driver, found)


def _add_new(driver: Driver, topics: list[Topic]) -> None:
    feeds = _new_feeds(driver, topics, timeout=None)
    with driver.lock:
        _start(driver, feeds)
