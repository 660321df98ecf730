"""Closing subscriptions, on request and at interpreter exit."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
from collections.abc import Iterable

from .._process import fork, greenlets
from .._process.clock import monotonic
from .._transport.checks import TopicLike
from .._transport.transport import Transport
from ..errors import ChatError
from .engine import Engine
from .events import Notice
from .options import ALL_TOPICS, AllTopics

log = logging.getLogger("laichat_client.subscription")

_JOIN_TIMEOUT = 2.0  # Only a token provider or a call that hangs makes a thread take longer.
_FLUSH_AFTER_CTRL_C = 0.5


def open_engine(engine: Engine, topics: list[TopicLike] | AllTopics, timeout: float | None = None) -> Engine:
    """Subscribe, or raise with nothing left running."""
    service = engine.service
    scope = service.transport.scope(timeout, engine.driver.require_running)
    try:
        scope.check()
        found = service.list_topics(scope) if topics is ALL_TOPICS else service.find_topics(topics, scope)
        engine.open(found, scope.deadline, follow_new=topics is ALL_TOPICS)
    except BaseException:
        engine.driver.stop()  # close_all() skips an engine that has not started.
        close_all([engine])
        raise
    return engine


def close_all(engines: Iterable[Engine], *, interrupted: bool = False) -> None:
    """Close subscriptions side by side, so that a dead server costs one timeout and not one each."""
    engines = [engine for engine in engines if engine in fork.running()]
    newly_closed = [engine for engine in engines if not engine.closed]
    for engine in engines:
        with engine.lock:
            engine.closed = True
            engine.driver.stop()
    hurry = interrupted or isinstance(sys.exc_info()[1], KeyboardInterrupt)
    began = monotonic()

    def flush_and_join() -> None:
        try:
            for engine, targets in [(engine, engine.request_flush()) for engine in engines]:
                timeout = engine.transport.timeout
                try:
                    engine.await_flush(targets, began + (min(timeout, _FLUSH_AFTER_CTRL_C) if hurry else timeout))
                except ChatError as error:
                    if engine in newly_closed:
                        log.warning("closed with marks unconfirmed, so their messages may be replayed: %s", error)
        finally:
            for engine in engines:
                engine.driver.post(engine.driver.feeds, Notice.CLOSE)
            for engine in engines:
                _join(engine)

    greenlets.run_blocking(flush_and_join, {thread for engine in engines for thread in engine.driver.threads.copy()})


def _join(engine: Engine) -> None:
    """The interpreter can hang at exit while a reader is still inside gRPC."""
    driver = engine.driver
    threads: set[threading.Thread] = set()
    # Wait on the condition first: it releases the lock even if a signal handler interrupted its holder.
    while count := len(driver.threads):
        with driver.lock:
            threads |= driver.threads
            if not driver.changed.wait_until(lambda: len(driver.threads) != count, monotonic() + _JOIN_TIMEOUT):
                break
    for thread in threads - driver.threads:
        thread.join(_JOIN_TIMEOUT)
    fork.stream_owners.pop(engine, None)


def running(transport: Transport | None = None) -> list[Engine]:
    """Return the subscriptions that are not closed: all of them, or those of one client."""
    engines = [owner for owner in fork.running() if isinstance(owner, Engine)]
    return [engine for engine in engines if transport in (None, engine.transport)]


@atexit.register
def _close_at_exit() -> None:
    close_all(running(), interrupted=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
