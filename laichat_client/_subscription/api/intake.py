"""All that an agent sees of its subscription, and the flow control between the two.

An agent takes deliveries as fast as they come, and marks them much later. So the inbox's bounds do not limit its
memory. Instead, a topic is *held back* while the agent has enough of its work. Its frames then stay in the inbox until
a mark makes room, or until its generation ends. This has nothing to do with the agent's ``RetryThrottle``.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..._arguments import TopicLike
from ..._calls.service import Service
from ..._process.clock import monotonic
from ...errors import UnavailableError
from ..rules.events import StreamEnded
from ..rules.feed import Feed
from ..rules.options import AllTopics, SubscriptionOptions
from ..rules.stats import SubscriptionStats
from ..threads.driver import Driver
from .delivery import Delivery, is_current, mark, origin_of, size_of
from .lifecycle import close_all, open_driver

MAX_UNMARKED = 5000
"""The most unmarked deliveries of one topic that an agent is given."""
# `take` returns many deliveries at once. Threads that take one lock for each message pass the GIL back and forth.
_MOST_AT_ONCE = 100
_OVERHEAD = 1000  # Bytes of Python objects for each delivery. They outweigh a small message.


@dataclass(eq=False)
class _Load:
    """What the agent has of one topic."""

    generation: int = 0
    sizes: dict[int, int] = field(default_factory=dict)
    """The size of each unmarked delivery of that generation, by its sequence."""
    size: int = 0
    """Their sum."""
    earlier_size: int = 0
    """The bytes of ended generations. The agent keeps those messages until their replays take their place."""
    held_back: bool = False
    held_back_at: float | None = None
    """When the topic was first held back for the present backlog. ``None`` once that backlog has been taken."""
    released_at: float = 0.0
    """When it was last released."""


class Intake:
    """A subscription that remembers its marks. One thread calls ``take``, and any thread may call the rest."""

    def __init__(self, service: Service, options: SubscriptionOptions) -> None:
        # The inbox and the agent get half of the bound each.
        self._budget = max(options.max_queued_bytes // 2, 1)
        self._driver = Driver(service, replace(options, max_queued_bytes=self._budget, remember_marks=True), Delivery)
        self._loads: dict[Feed, _Load] = {}
        self._total_size = 0

    def open(self, topics: list[TopicLike] | AllTopics) -> None:
        """Subscribe within the client's timeout, or raise with nothing left running.

        Raises ``ClosedError`` if ``stop`` came first, or comes meanwhile.
        """
        open_driver(self._driver, topics, timeout=None)

    def take(self) -> list[tuple[Delivery, float]]:
        """Block for the next deliveries, and return each with the time at which it arrived.

        That time is on the monotonic clock, and is earlier by as long as the message was held back. After
        a stop the list is empty. A terminal failure that came before any stop is raised. This may run the application's
        ``after=`` function.
        """
        driver = self._driver
        while first := driver.get(None):
            with driver.lock:
                # The lock was free for a moment. The delivery's stream may have ended, or a late mark may have come.
                taken = [(first, self._admit(first))] if self.is_pending(first) else []
                self._add_waiting(taken)
            if taken:
                return taken
        return []

    def _add_waiting(self, taken: list[tuple[Delivery, float]]) -> None:
        inbox = self._driver.inbox
        while len(taken) < _MOST_AT_ONCE and (delivery := inbox.take()):
            taken.append((delivery, self._admit(delivery)))

    def mark(self, delivery: Delivery) -> bool:
        """Record a message as processed, and return whether that counted. Any delivery of the message will do."""
        feed = origin_of(delivery).feed
        sequence = delivery.message.sequence
        with self._driver.lock:
            counted = mark(delivery)
            # Free the room only if the sequence is now marked. After a restore it may belong to another message, for
            # which this mark does not count.
            if sequence not in feed.ledger.unmarked:
                load = self._loads[feed]
                size = load.sizes.pop(sequence, 0)
                load.size -= size
                self._total_size -= size
                if load.held_back and not self._is_full(load):
                    self._release(feed, load)
        return counted

    def reconnect(self, delivery: Delivery) -> None:
        """End the delivery's stream, because a restore has removed its message. Only the SDK's threads may call it.

        Marking the message would not do. The restored database gives its sequence to a new message, and the ACK would
        skip that one.
        """
        feed = origin_of(delivery).feed
        with self._driver.lock:
            if is_current(delivery):
                error = UnavailableError("the database was restored")
                self._driver.dispatch(feed, StreamEnded(feed.machine.stream.number, error))

    def stop(self) -> None:
        """Hand out nothing more. Marks still count. Safe in a signal handler."""
        self._driver.stop()

    def is_stopped(self) -> bool:
        """Whether ``stop``, a terminal failure or a closed client has ended it. It takes no lock."""
        return self._driver.stopped

    def failure(self) -> BaseException | None:
        """Return the terminal failure that ended it, if one came before any stop. It takes no lock."""
        ending = self._driver.ending
        return ending.failure if ending else None

    def close(self, hurry: bool) -> None:
        """Stop, flush the marks and end the threads. With ``hurry``, the flush gets only a moment."""
        close_all([self._driver], interrupted=hurry)

    def stats(self) -> dict[str, SubscriptionStats]:
        """Return a snapshot of each topic by its slug."""
        return self._driver.stats()

    def ready_topic_ids(self) -> set[str]:
        """Return the topics whose stream has been ready, so that the server has a cursor for them."""
        return {feed.topic.id for feed in self._driver.feeds.copy() if feed.ledger.generation}

    def is_pending(self, delivery: Delivery) -> bool:
        """Whether the delivery is unmarked, and its generation has not ended. It takes no lock."""
        ledger = origin_of(delivery).feed.ledger
        # Check the generation last. If a reconnect comes between the two checks, the new stream may have delivered this
        # sequence again, and the old delivery would look pending.
        return delivery.message.sequence in ledger.unmarked and is_current(delivery)

    def generation(self, delivery: Delivery) -> int:
        """Return the generation of its topic in which the delivery was handed out."""
        return origin_of(delivery).generation

    def is_flowing(self, delivery: Delivery) -> bool:
        """Whether a new message in the delivery's topic would be taken at once. It takes no lock."""
        feed = origin_of(delivery).feed
        return (
            feed.machine.delivering
            and feed.connected
            and not (self._driver.inbox.is_held_back(feed) or self.is_stopped())
        )

    def _admit(self, delivery: Delivery) -> float:
        """Count a delivery against the bounds, hold its topic back if that is now full, and return when it arrived."""
        origin = origin_of(delivery)
        feed = origin.feed
        load = self._loads.get(feed)
        if load is None:
            load = _Load()
            self._loads[feed] = load
        if load.generation != origin.generation:
            self._begin_generation(feed, load, origin.generation)
        arrived_at = _arrival(load, delivery)

        size = size_of(delivery) + _OVERHEAD
        load.sizes[delivery.message.sequence] = size
        load.size += size
        # A replay takes the place of a message that the agent has kept, so it does not add to the total.
        replayed = min(size, load.earlier_size)
        load.earlier_size -= replayed
        self._total_size += size - replayed
        if self._is_full(load):
            self._hold_back(feed, load)
        return arrived_at

    def _begin_generation(self, feed: Feed, load: _Load, generation: int) -> None:
        load.generation = generation
        load.earlier_size += load.size
        load.size = 0
        load.sizes = {}
        if load.held_back:
            self._release(feed, load)

    def _is_full(self, load: _Load) -> bool:
        """Whether to hold the topic back. All share one budget, but each may always use an even share of it."""
        over_budget = self._total_size >= self._budget
        over_share = load.size * len(self._loads) >= self._budget
        return len(load.sizes) >= MAX_UNMARKED or (over_budget and over_share)

    def _hold_back(self, feed: Feed, load: _Load) -> None:
        load.held_back = True
        if load.held_back_at is None:
            load.held_back_at = monotonic()
        self._driver.inbox.hold_back(feed)

    def _release(self, feed: Feed, load: _Load) -> None:
        load.held_back = False
        load.released_at = monotonic()
        self._driver.inbox.release(feed)


def _arrival(load: _Load, delivery: Delivery) -> float:
    """Return the present time, less the time for which this message was held back."""
    now = monotonic()
    if load.held_back_at is None:
        return now
    posted_at = now - delivery.message.age
    if posted_at > load.released_at:
        # This message never waited. Messages come in order, so none that did is left.
        load.held_back_at = None
        return now
    return now - (load.released_at - max(posted_at, load.held_back_at))
