"""``Subscription`` and ``SubscriptionGroup``. They check the arguments, and leave the work to one driver."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ... import _arguments as checks
from ..rules.stats import SubscriptionStats
from ..threads.driver import Driver
from .batches import batches
from .delivery import Delivery, mark, origin_of
from .drain import drain
from .flush import Flush
from .lifecycle import close_all

Self = TypeVar("Self", bound="_Deliveries")


class _Deliveries:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def __iter__(self: Self) -> Self:
        return self

    def __next__(self) -> Delivery:
        delivery: Delivery | None = self._driver.get(None)
        if delivery is None:
            raise StopIteration
        return delivery

    def get(self, timeout: float | None = None) -> Delivery | None:
        """Block for the next delivery, and return ``None`` if the timeout passes first.

        Raises ``ClosedError`` after ``stop`` or ``close``. A terminal failure, such as a takeover, is raised at once,
        even if messages are queued. An outage raises nothing: the subscription reconnects.
        """
        delivery: Delivery | None = self._driver.get(None if timeout is None else checks.seconds("timeout", timeout))
        if delivery is None and (ending := self._driver.ending):
            raise ending.error()
        return delivery

    def batches(self, size: int, max_wait: float = 1.0) -> Iterator[list[Delivery]]:
        """Iterate over lists of deliveries. A list is never empty, and never holds a message twice.

        It blocks for a list's first delivery. Then it waits up to ``max_wait`` seconds more, until the list has
        ``size`` deliveries or ``max_queued_bytes``. It ends and raises as plain iteration does.
        """
        return batches(self._driver, checks.integer("size", size, least=1), checks.seconds("max_wait", max_wait))

    def drain(self, idle: float = 2.0) -> Iterator[Delivery]:
        """Iterate up to the newest message that there is at this call. Mark the deliveries as usual.

        If nothing is waiting, it ends once a working stream has been quiet for ``idle`` seconds. It raises
        ``UnavailableError`` if the service is unreachable for the client's timeout. A stop or a terminal failure ends
        it as it ends plain iteration.
        """
        return drain(self._driver, checks.seconds("idle", idle))

    def mark_processed(self, delivery: Delivery | Iterable[Delivery]) -> bool:
        """Record that the work on a delivery, or on a list of them, is done. The ACK is sent in the background.

        Any order works, and marking twice is harmless. It returns ``True`` if every mark counted. It returns ``False``
        if a message may be replayed: the subscription is closed, or the stream has ended and marks are not remembered.
        Another subscription's delivery raises ``ValueError``, and nothing is marked.
        """
        driver = self._driver
        # One delivery is the usual case, and skips the checks of a list.
        if type(delivery) is Delivery and delivery._origin.driver is driver:  # noqa: SLF001
            with driver.lock:
                return mark(delivery)
        deliveries = self._own_deliveries(delivery)
        with driver.lock:
            counted = list(map(mark, deliveries))
        return all(counted)

    def _own_deliveries(self, given: Delivery | Iterable[Delivery]) -> list[Delivery]:
        is_list = isinstance(given, Iterable) and not isinstance(given, (str, bytes))
        deliveries: list[Any] = list(given) if is_list else [given]  # type: ignore[arg-type]
        if strangers := set(map(type, deliveries)) - {Delivery}:
            raise TypeError(f"mark_processed() takes a Delivery or a list of them, not {strangers.pop().__name__}")
        for origin in set(map(origin_of, deliveries)):
            if origin.driver is not self._driver:
                raise ValueError(f"a delivery of {origin.feed.topic.slug!r} belongs to another subscription")
        return deliveries

    def flush(self, timeout: float | None = None) -> None:
        """Block until the server has confirmed the marks, as far as the oldest unmarked delivery.

        Raises ``DeadlineExceededError`` after the timeout, which is the client's by default. If marks were lost with
        their stream, it raises ``UnavailableError``; if the subscription has ended, its failure or ``ClosedError``.

        While a backfill has filled the queue, no ACK can be sent, so it returns without waiting. Do not call it in a
        signal handler.
        """
        deadline = self._driver.transport.deadline(timeout)
        Flush(self._driver).wait(deadline)

    def stop(self) -> None:
        """End every loop, without blocking. You can still mark the deliveries in hand. Safe in a signal handler."""
        self._driver.stop()

    def close(self) -> None:
        """Stop, flush for up to the client's timeout, and end the threads. Safe in a signal handler.

        If the flush fails, it logs a warning and does not raise. Those messages may be replayed. Leaving a ``with``
        block closes the subscription, and so does the interpreter's exit.
        """
        close_all([self._driver])

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Subscription(_Deliveries):
    """The deliveries of one topic, at least once each. Get one from ``Client.subscribe``.

    Any thread may call any method. Iterating blocks for the next delivery, and waits out outages. It ends after
    ``stop`` or ``close``, and raises a terminal failure at once. If both happen, the first one counts.
    """

    def stats(self) -> SubscriptionStats:
        """Return a snapshot, without I/O."""
        (stats,) = self._driver.stats().values()
        return stats

    def __repr__(self) -> str:
        return f"<Subscription to {self._driver.feeds[0].topic.slug!r}>"


class SubscriptionGroup(_Deliveries):
    """The deliveries of several topics, with the methods of ``Subscription``. Get one from ``Client.subscribe_many``.

    Any thread may call any method. Topics are served in rotation, and each keeps its order. A terminal failure of one
    topic ends them all.
    """

    def stats(self) -> dict[str, SubscriptionStats]:
        """Return a snapshot of each topic by its slug, without I/O."""
        return self._driver.stats()

    def __repr__(self) -> str:
        return f"<SubscriptionGroup of {len(self._driver.feeds)} topics>"
