"""Reading topics up to their heads, and telling a drained topic from a slow or broken connection."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .._process.clock import monotonic
from ..errors import RpcError, UnavailableError
from .delivery import Delivery
from .engine import Engine
from .events import Notice
from .inbox import Feed, peek

_CHECK_INTERVAL = 0.05
_PARALLEL_CALLS = 16
_ROUNDS_BETWEEN_CHECKS = 200


@dataclass
class _Goal:
    feed: Feed
    head: int
    began_at: float
    progress_at: float
    connected_at: float


def drain(engine: Engine, idle: float) -> Iterator[Delivery]:
    """Note the heads now, and return an iterator up to them."""
    transport, feeds = engine.transport, list(engine.driver.feeds)

    def head(feed: Feed) -> int:
        return engine.service.newest_sequence(feed.topic.id, transport.scope())

    if len(feeds) == 1:
        heads = [head(feeds[0])]
    else:
        with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
            heads = list(pool.map(head, feeds))
    now = monotonic()
    return _deliveries(
        engine, [_Goal(feed, head, now, now, now) for feed, head in zip(feeds, heads, strict=True)], idle
    )


def _deliveries(engine: Engine, goals: list[_Goal], idle: float) -> Iterator[Delivery]:
    inbox, lock = engine.inbox, engine.lock
    while engine.attend():
        yield from iter(engine.take_put_back, None)
        with lock:
            goals = list(filter(lambda goal: not _is_drained(engine, goal, idle), goals))
            if not goals:
                return
            ready = list(filter(lambda goal: goal.feed.frames, goals))
            if not ready:
                inbox.wait(monotonic() + _CHECK_INTERVAL)
        turns = ready * _ROUNDS_BETWEEN_CHECKS
        for goal in turns:
            with lock:
                try:
                    delivery = None if inbox.halted else inbox.take(goal.feed, goal.head)
                except RpcError as error:
                    engine.fail(error)
                    break
            if delivery is not None:
                yield delivery
            elif len(ready) == 1:
                break
        if ready:  # The time that the application took is not the server's delay.
            now = monotonic()
            for goal in goals:
                goal.progress_at = goal.connected_at = now


def _is_drained(engine: Engine, goal: _Goal, idle: float) -> bool:
    feed, timeout, now = goal.feed, engine.transport.timeout, monotonic()
    ledger, machine = feed.ledger, feed.machine
    if feed.frames:
        return peek(feed.frames[0]).sequence > goal.head
    # The cursor counts only once this stream has shown it, since a restore moves it back.
    start = ledger.position if ledger.position is not None else ledger.stored if ledger.first else 0
    if max(ledger.newest, start) >= goal.head:
        return True
    if machine.delivering:
        goal.connected_at = now
        # Once a backlog has begun, the head is sure to follow, however slow the link. Otherwise the
        # cursor may be at the head already, and only a quiet stream that passes a probe can tell.
        behind = feed.has_received and max(ledger.stored, ledger.unconfirmed_ack) < goal.head
        backlog_began = behind or ledger.position is not None
        quiet_at = max(machine.frame_at, goal.began_at) + idle
        if now >= quiet_at and not backlog_began:
            if machine.stream.alive_at >= quiet_at:
                return True
            engine.driver.post([feed], Notice.PROBE_NOW)
    # The second limit is for streams that keep failing before they have been quiet for long enough.
    if now > min(goal.connected_at + timeout, goal.progress_at + 2 * (idle + timeout)):
        raise UnavailableError(
            f"cannot tell whether {feed.topic.slug!r} is drained: {machine.last_error or 'it stalled'}"
        )
    return False
