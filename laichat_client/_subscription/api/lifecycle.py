"""Opening subscriptions, and closing them on request and at interpreter exit."""

from __future__ import annotations

import atexit
import logging
import sys
from collections.abc import Callable, Iterable

from ..._arguments import TopicLike
from ..._process import fork, greenlets
from ..._process.clock import monotonic
from ..._transport.transport import Transport
from ...errors import ChatError
from ..rules.events import Notice
from ..rules.options import ALL_TOPICS, AllTopics
from ..threads.engine import Engine
from .flush import Flush

log = logging.getLogger("laichat_client.subscription")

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
        engine.begin_closing()  # close_all() skips an engine that has not started.
        close_all([engine])
        raise
    return engine


def close_client(transport: Transport) -> None:
    """Close a client's subscriptions, and then its transport, which their last ACKs need."""
    transport.begin_closing()  # First, so that no further subscription can start.
    engines = [engine for engine in _running() if engine.transport is transport]
    close_all(engines, after_flush=transport.close)


def close_all(
    engines: Iterable[Engine], *, interrupted: bool = False, after_flush: Callable[[], None] | None = None
) -> None:
    """Close subscriptions side by side, so that a dead server costs one timeout and not one each."""
    running = set(_running())
    engines = [engine for engine in engines if engine in running]
    # A second close, as from a signal handler during the first, waits too but does not warn again.
    newly_closed = {engine for engine in engines if not engine.closed}
    for engine in engines:
        engine.begin_closing()
    hurry = interrupted or isinstance(sys.exc_info()[1], KeyboardInterrupt)

    def flush_and_join() -> None:
        try:
            _flush(engines, newly_closed, hurry)
        finally:
            for engine in engines:
                engine.driver.post(engine.driver.feeds, Notice.CLOSE)
            if after_flush:
                after_flush()
            for engine in engines:
                engine.driver.join()
                fork.remove_stream_owner(engine)

    awaited = {thread for engine in engines for thread in engine.driver.threads.copy()}
    greenlets.run_blocking(flush_and_join, awaited)


def _flush(engines: Iterable[Engine], to_report: set[Engine], hurry: bool) -> None:
    began = monotonic()
    flushes = {engine: Flush(engine.driver) for engine in engines}
    for engine, flush in flushes.items():
        timeout = engine.transport.timeout
        if hurry:
            timeout = min(timeout, _FLUSH_AFTER_CTRL_C)
        try:
            flush.wait(began + timeout)
        except ChatError as error:
            if engine in to_report:
                log.warning("closed with marks unconfirmed, so their messages may be replayed: %s", error)


def _running() -> list[Engine]:
    return [owner for owner in fork.running() if isinstance(owner, Engine)]


@atexit.register
def _close_at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)  # Python sets this when it prints the traceback.
    close_all(_running(), interrupted=isinstance(uncaught, KeyboardInterrupt))
