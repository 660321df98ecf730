"""Open subscriptions, and close them on request and at the interpreter's exit.

Closing has four steps: let no further mark count, flush, cancel the streams, and wait for the threads. The flush has to
come before the cancelling, since the server accepts an ACK only while its stream is open.
"""

from __future__ import annotations

import atexit
import logging
import sys
from collections.abc import Callable, Iterable

from ..._arguments import TopicLike
from ..._calls.service import Service
from ..._process import fork, greenlets
from ..._process.clock import monotonic
from ..._transport.transport import Transport
from ...errors import ChatError
from ..rules.events import Trigger
from ..rules.options import ALL_TOPICS, AllTopics, SubscriptionOptions
from ..threads.driver import Driver
from ..threads.opening import open_topics
from .delivery import Delivery
from .flush import Flush

log = logging.getLogger("laichat_client.subscription")

_FLUSH_AFTER_CTRL_C = 0.5  # Seconds.


def subscribe(
    service: Service, options: SubscriptionOptions, topics: list[TopicLike] | AllTopics, timeout: float | None
) -> Driver:
    driver = Driver(service, options, Delivery)
    open_driver(driver, topics, timeout)
    return driver


def open_driver(driver: Driver, topics: list[TopicLike] | AllTopics, timeout: float | None) -> None:
    """Subscribe, or raise with nothing left running."""
    service = driver.service
    scope = service.transport.scope(timeout, driver.require_running)
    try:
        scope.check()
        found = service.list_topics(scope) if topics is ALL_TOPICS else service.find_topics(topics, scope)
        open_topics(driver, found, scope.deadline, follow_new=topics is ALL_TOPICS)
    except BaseException:
        # `close_all` skips a driver that has not started its threads, so end it here as well.
        driver.begin_closing()
        close_all([driver])
        raise


def close_client(transport: Transport) -> None:
    """Close a client's subscriptions. Close its transport only after their flush, since the ACKs need it."""
    # Refuse new subscriptions first, and list the running ones second. `opening.open_topics` does the reverse, so a
    # subscription that is starting now is either refused or listed.
    transport.begin_closing()
    drivers = [driver for driver in _running() if driver.transport is transport]
    close_all(drivers, after_flush=transport.close)


def close_all(
    drivers: Iterable[Driver], *, interrupted: bool = False, after_flush: Callable[[], None] | None = None
) -> None:
    """Close subscriptions side by side, so that a dead server costs one timeout and not one each.

    :param interrupted: Give the flush only a moment. The same happens while a ``KeyboardInterrupt`` is being handled.
    :param after_flush: Runs after the flush, and before the wait for the threads.
    """
    running = set(_running())
    drivers = [driver for driver in drivers if driver in running]
    # A signal handler may close a subscription that is being closed already. That call waits too, but only the first
    # one warns of unconfirmed marks.
    newly_closed = {driver for driver in drivers if not driver.closed}
    for driver in drivers:
        driver.begin_closing()
    hurry = interrupted or isinstance(sys.exc_info()[1], KeyboardInterrupt)

    def flush_and_join() -> None:
        try:
            _flush(drivers, newly_closed, hurry)
        finally:
            for driver in drivers:
                driver.queue_trigger(driver.feeds, Trigger.CLOSE)
            if after_flush:
                after_flush()
            for driver in drivers:
                driver.threads.join()
                fork.remove_stream_owner(driver)

    # Under gevent, a signal handler can run on one of these very threads, which could not wait for itself.
    awaited = {thread for driver in drivers for thread in driver.threads.running.copy()}
    greenlets.run_blocking(flush_and_join, awaited)


def _flush(drivers: Iterable[Driver], to_report: set[Driver], hurry: bool) -> None:
    """Flush each driver. Closing must go on whatever happens, so log a failure instead of raising it."""
    began = monotonic()
    flushes = {driver: Flush(driver) for driver in drivers}
    for driver, flush in flushes.items():
        timeout = driver.transport.timeout
        if hurry:
            timeout = min(timeout, _FLUSH_AFTER_CTRL_C)
        try:
            flush.wait(began + timeout)
        except ChatError as error:
            if driver in to_report:
                log.warning("closed with marks unconfirmed, so their messages may be replayed: %s", error)


def _running() -> list[Driver]:
    return [owner for owner in fork.stream_owners() if isinstance(owner, Driver)]


@atexit.register
def _close_at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)  # Python sets this when it prints the traceback.
    close_all(_running(), interrupted=isinstance(uncaught, KeyboardInterrupt))
