"""Read topics up to their heads, for ``Subscription.drain``.

The hard part is knowing when to stop. The server does not say where the cursor is. If a stream brings nothing, the
cursor may be at the head already, or the connection may be slow or broken. So a topic is drained when:

- its messages up to the head have been handed out, or
- its stream has been quiet for ``idle`` seconds, and a probe has found it alive after that.

If neither can be established in time, ``drain`` raises.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..._process.clock import monotonic
from ...errors import RpcError, UnavailableError
from ..rules.events import Trigger
from ..rules.feed import Feed
from ..rules.frames import peek
from ..threads.driver import Driver
from .delivery import Delivery

_CHECK_INTERVAL = 0.05
_PARALLEL_CALLS = 16
_ROUNDS_BETWEEN_CHECKS = 200  # Checking every topic for every message would cost more than the message.


@dataclass
class _Goal:
    """One topic that is still to be drained."""

    feed: Feed
    head: int
    began_at: float
    taken_at: float
    """When the application last came back for more, after taking from any topic."""
    connected_at: float
    """That time, or when the topic was last seen connected, whichever is later."""


def drain(driver: Driver, idle: float) -> Iterator[Delivery]:
    """Look up the heads now, and return an iterator over the deliveries up to them."""
    feeds = driver.feeds.copy()

    def find_head(feed: Feed) -> int:
        return driver.service.newest_sequence(feed.topic.id, driver.transport.scope())

    if len(feeds) == 1:
        heads = [find_head(feeds[0])]
    else:
        with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
            heads = list(pool.map(find_head, feeds))
    return _deliveries(driver, dict(zip(feeds, heads, strict=True)), idle)


def _deliveries(driver: Driver, heads: dict[Feed, int], idle: float) -> Iterator[Delivery]:
    # Count the time limits from the loop's first step. That may come long after the call of `drain`.
    now = monotonic()
    goals = [_Goal(feed, head, began_at=now, taken_at=now, connected_at=now) for feed, head in heads.items()]
    while driver.handle_halt():
        with driver.lock:
            delivery = driver.inbox.take_put_back()
        if delivery:
            yield delivery
            continue
        with driver.lock:
            goals = _unreached(driver, goals, idle)
            if not goals:
                return
            ready = _with_frames(goals)
            if not ready:
                driver.inbox.wait_as_chooser(monotonic() + _CHECK_INTERVAL)
        if ready:
            yield from _take_rounds(driver, ready)
            now = monotonic()
            # Start the time limits again. The application's own work must not count as the server's delay.
            for goal in goals:
                goal.taken_at = now
                goal.connected_at = now


def _take_rounds(driver: Driver, ready: list[_Goal]) -> Iterator[Delivery]:
    """Take from these topics in rotation, for a limited number of rounds."""
    for goal in ready * _ROUNDS_BETWEEN_CHECKS:
        with driver.lock:
            try:
                delivery = driver.inbox.take_from(goal.feed, goal.head)
            except RpcError as error:  # The frame is garbled.
                driver.fail(error)
                return
        if delivery:
            yield delivery
        elif len(ready) == 1:
            return


# Ctrl-C in a loop inside `with lock` can keep the lock (see `_process.signals`). So these two loops are functions.


def _unreached(driver: Driver, goals: list[_Goal], idle: float) -> list[_Goal]:
    return [goal for goal in goals if not _is_drained(driver, goal, idle)]


def _with_frames(goals: list[_Goal]) -> list[_Goal]:
    return [goal for goal in goals if goal.feed.frames]


def _is_drained(driver: Driver, goal: _Goal, idle: float) -> bool:
    """Whether the topic is drained. Raise if it has taken too long to tell. The lock must be held."""
    feed = goal.feed
    if feed.frames:
        return peek(feed.frames[0]).sequence > goal.head
    if _read_up_to(feed) >= goal.head:
        return True

    now = monotonic()
    machine = feed.machine
    if machine.delivering and feed.connected:
        goal.connected_at = now
    # The queue is empty, short of the head. If a backlog has begun, the rest is sure to follow, however slow the link.
    # If not, the cursor may be at the head already. Wait for `idle` quiet seconds, and then for a probe.
    quiet_at = max(feed.frame_at, machine.quiet_since, goal.began_at) + idle
    if machine.delivering and now >= quiet_at and not _backlog_began(goal):
        if feed.connected and machine.probes.alive_at >= quiet_at:
            return True
        driver.queue_trigger([feed], Trigger.PROBE_NOW)

    timeout = driver.transport.timeout
    # Give up if the topic has been disconnected for the timeout. The second limit is for streams that keep connecting,
    # but fail before they have been quiet for long enough.
    if now > min(goal.connected_at + timeout, goal.taken_at + 2 * (idle + timeout)):
        cause = machine.last_error or "it stalled"
        raise UnavailableError(f"cannot tell whether {feed.topic.slug!r} is drained: {cause}")
    return False


def _read_up_to(feed: Feed) -> int:
    """Return the sequence up to which the topic has nothing more to hand out."""
    ledger = feed.ledger
    if ledger.position is not None:
        return max(ledger.last_handed_out, ledger.position)
    if ledger.stream_first:
        # Rely on the cursor only once this stream has shown where it is. A restore may have moved it back.
        return max(ledger.last_handed_out, ledger.stored)
    return ledger.last_handed_out


def _backlog_began(goal: _Goal) -> bool:
    """Whether the head is sure to be delivered: by a backfill, or by a stream whose cursor is known to be below it."""
    ledger = goal.feed.ledger
    if ledger.position is not None:
        return True
    return goal.feed.has_received and max(ledger.stored, ledger.unconfirmed_ack) < goal.head
