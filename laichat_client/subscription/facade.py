"""The public ``Subscription``: all that the application's own threads do."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from .. import checks
from ..delivery import Delivery
from ..errors import ChatError, ClosedError
from ..frames import Frame, decode, sequence_in
from ..history import newest_sequence
from ..models import Message
from .drain import next_up_to
from .lifecycle import Threads, close_all
from .state import State

log = logging.getLogger(__package__)


@dataclass(frozen=True)
class SubscriptionStats:
    """A snapshot of a subscription."""

    connected: bool
    """Whether a ready stream is delivering now."""
    generation: int
    """How many streams have become ready."""
    queued: int
    """Deliveries that wait to be handed out."""
    unmarked: int
    """Deliveries of this stream that are not marked, the queued ones included."""
    acked_sequence: int
    """The highest cursor that the server has confirmed; 0 before the first ACK."""
    blocking_sequence: int | None
    """The oldest unmarked delivery, which the cursor cannot pass."""
    last_error: ChatError | None
    """The latest failure of a stream or an ACK, even if the subscription has recovered."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {**vars(self), "last_error": str(self.last_error) if self.last_error else None}


class Subscription:
    """The deliveries of one topic, at least once each. Get one from ``Client.subscribe``.

    Any thread may call any method. Iterating blocks for the next delivery, ends after ``stop`` or
    ``close``, and raises a terminal failure at once.
    """

    def __init__(self, state: State, ready_by: float) -> None:
        self._state = state
        self._threads = Threads(state, ready_by)
        self._threads.start()

    def __iter__(self) -> Subscription:
        return self

    def __next__(self) -> Delivery:
        delivery = self._next(None)
        if delivery is None:
            raise StopIteration
        return delivery

    def get(self, timeout: float | None = None) -> Delivery | None:
        """Block for the next delivery; return ``None`` when the timeout is up.

        Raises ``ClosedError`` after ``stop`` or ``close``, and a terminal failure at once.
        """
        delivery = self._next(None if timeout is None else monotonic() + checks.seconds("timeout", timeout))
        if delivery is None and self._state.stopped:
            raise ClosedError(f"the subscription to {self._state.name!r} is stopped; subscribe again for more")
        return delivery

    def mark_processed(self, delivery: Delivery) -> bool:
        """Record that the work on a delivery is done. No I/O; any order; marking twice is harmless.

        Returns ``False`` if its stream has ended or the subscription is closed: the message will be
        replayed. Raises ``ValueError`` for another subscription's delivery.
        """
        state = self._state
        try:
            origin = delivery._origin
        except AttributeError:
            raise TypeError(f"mark_processed() takes a Delivery, not {type(delivery).__name__}") from None
        if origin.subscription is not state:
            raise ValueError("this delivery belongs to another subscription")
        with state.lock:
            if state.closed:
                return False
            if state.ledger.mark(origin.generation, delivery._sequence):
                if state.acker_idle:
                    state.chores.notify_all()
                    state.acker_idle = False
                return True
            sequence = delivery._sequence
            again = sequence > state.ledger.stored and state.reminders.is_late_again(sequence, origin.generation)
        if again:
            log.warning(
                "%r of topic %r was twice marked after its stream had ended: the handler outlasts the "
                "connection, so it will run again. Agent copes with that.",
                delivery,
                state.name,
            )
        return False

    def flush(self, timeout: float | None = None) -> None:
        """Block until the server has confirmed all that can be acknowledged now.

        Raises ``DeadlineExceededError`` after the timeout (by default the client's), and
        ``UnavailableError`` if the stream ended before its marks were confirmed. Not for signal handlers.
        """
        self._state.flush(self._state.transport.deadline(timeout))

    def drain(self, idle: float = 2.0) -> Iterator[Delivery]:
        """Iterate up to the topic's present head, or until a working stream is quiet for ``idle`` seconds.

        Mark the deliveries as usual. Only ``stop`` and ``close`` end it early without an error: if the
        service stays away for the client's timeout, this raises ``UnavailableError``.
        """
        state = self._state
        idle = checks.seconds("idle", idle)
        deadline = state.transport.deadline(None)
        head = newest_sequence(state.transport.call, state.topic_id, deadline)
        return iter(lambda: next_up_to(state, self._next, head, idle), None)

    def stats(self) -> SubscriptionStats:
        """Return a snapshot, without I/O."""
        state = self._state
        with state.lock:
            ledger, frames = state.ledger, state.inbox.queue
            return SubscriptionStats(
                connected=ledger.live is not None,
                generation=ledger.generation,
                queued=len(frames),
                unmarked=ledger.unmarked + len(frames),
                acked_sequence=ledger.stored,
                blocking_sequence=ledger.blocking or (sequence_in(frames[0]) if frames else None),
                last_error=state.last_error,
            )

    def stop(self) -> None:
        """Make every loop finish; deliveries in hand can still be marked. A signal handler may call this."""
        self._state.stop()

    def close(self) -> None:
        """Stop, flush for up to the client's timeout, and end the threads. Safe in a signal handler.

        Marks that stay unconfirmed get a warning and are replayed. This also runs at interpreter exit.
        """
        close_all([self._threads])

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Subscription to {self._state.name!r}>"

    def _next(self, deadline: float | None) -> Delivery | None:
        state = self._state
        with state.lock:
            while not state.stopped:
                if (frame := state.inbox.peek()) is not None:
                    if (delivery := self._hand_out(frame)) is not None:
                        return delivery
                    continue
                state.raise_failure()
                left = None if deadline is None else deadline - monotonic()
                if left is not None and left <= 0:
                    break
                state.arrivals.wait(left)
        return None

    def _hand_out(self, frame: Frame) -> Delivery | None:
        state = self._state
        origin = state.origin
        try:
            decoded = decode(frame)
        except ChatError as error:
            state.end(error)  # A replay would bring the same frame.
            raise
        message = decoded.message
        sequence = message.sequence
        if not sequence:  # A marker, not a message.
            state.inbox.remove(frame)
            return None
        if not origin.subscription_id:
            origin.subscription_id = decoded.subscription_id
        # Into the ledger before it leaves the queue: wherever Ctrl-C strikes, no ACK can pass it.
        state.ledger.deliver(sequence)
        if not state.inbox.remove(frame):
            return None
        replay = origin.replaying = decoded.replay
        return Delivery(Message(message), replay, origin, sequence, len(frame))

    def _is_current(self, delivery: Delivery) -> bool:
        """Whether a mark for this delivery would count."""
        return delivery._origin.generation == self._state.ledger.live
