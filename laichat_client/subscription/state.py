"""What a subscription's threads share, and every way in which one waits for another.

    application threads           reader thread                   ACK thread
    get  <-------- inbox <------- reads the stream, reconnects
     '-> ledger
    mark_processed --> ledger ----------------------------------> acknowledges, probes, cuts

One lock guards all of it, except the timers in a ``Stream`` that only the ACK thread writes. Nothing
is logged and no I/O is done under it. Four conditions share it:

    arrivals.condition    consumers wait for a frame
    inbox.not_full        the reader waits for room
    chores                the ACK thread waits for a mark or a timer
    changed               subscribe, flush, close and the reader's backoff wait for anything else

Each stream has a connection of its own, and closing that is how any thread cancels it. The ways to
end are ordered: ``stopped``, ``closed``, ``ended``, ``finished``. A failure skips to ``ended``.
"""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable
from time import monotonic

from .. import process
from ..delivery import Origin
from ..errors import ChatError, ClosedError, ConfigError, DeadlineExceededError, UnavailableError
from ..ledger import Ledger
from ..models import PostResult
from ..transport import Transport
from .arrivals import Arrivals
from .inbox import Inbox
from .options import SubscriptionOptions
from .reminders import Reminders
from .stream import Stream


class State:
    def __init__(
        self,
        transport: Transport,
        topic_id: str,
        name: str,
        reply: Callable[..., PostResult],
        options: SubscriptionOptions,
        arrivals: Arrivals,
    ) -> None:
        self.transport = transport
        self.topic_id = topic_id
        self.name = name
        self.options = options
        self._use_lock_of(arrivals)
        self.ledger = Ledger()
        self.tolerance = transport.tolerance()
        self.reminders = Reminders()
        self.origin = Origin(self, 0, reply)
        self.stream: Stream | None = None
        self.last_error: ChatError | None = None
        self.failure: ChatError | None = None
        self.flushes = 0
        self.acker_idle = False  # Only then does a mark wake the ACK thread.
        self.stopped = False  # Nothing more is handed out, and no new stream is opened.
        self.closed = False  # Marks no longer count.
        self.ended = False  # There is no stream and there will be none.
        self.finished = False  # Neither thread will touch gRPC or the lock again.

    def _use_lock_of(self, arrivals: Arrivals) -> None:
        self.arrivals = arrivals
        self.lock = arrivals.lock
        self.inbox = Inbox(arrivals, self.options.max_queued, self.options.max_queued_bytes)
        self.changed = process.Condition(self.lock)
        self.chores = process.Condition(self.lock)

    # With the lock held

    def live_stream(self) -> Stream | None:
        return None if self.ledger.live is None else self.stream

    def raise_failure(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)  # Raising one object again and again grows its traceback.

    def begin_generation(self, stream: Stream) -> None:
        if not self.ended:
            self.ledger.begin()
        stream.generation = self.ledger.generation
        stream.ready_at = stream.frame_at = monotonic()
        self.origin = Origin(self, stream.generation, self.origin.reply)
        self.tolerance.token_accepted()
        self.reminders.forget_up_to(self.ledger.stored)
        self._announce()

    def end_generation(self) -> None:
        self.ledger.end()
        self.inbox.clear()
        self.origin.replaying = False
        self._announce()

    def _announce(self) -> None:
        for condition in (self.arrivals.condition, self.changed, self.chores):
            condition.notify_all()

    # These take the lock

    def stop(self) -> None:
        with self.lock:
            self.stopped = True
            self._announce()

    def seal(self) -> bool:
        """The first step of closing; returns whether this call took it."""
        with self.lock:
            first, self.closed = not self.closed, True
            self.stop()
            return first

    def flush(self, deadline: float) -> None:
        ledger = self.ledger
        with self.lock:
            generation, target = ledger.live, ledger.due
            if target:
                self.flushes += 1
                self.chores.notify_all()
                try:
                    process.wait_until(
                        self.changed, lambda: ledger.confirmed >= target or ledger.live != generation, deadline
                    )
                finally:
                    self.flushes -= 1
                if ledger.live == generation and ledger.confirmed < target:
                    cause = f"; the last error was {self.last_error}" if self.last_error else ""
                    raise DeadlineExceededError(f"the server has not confirmed sequence {target} in time{cause}")
            elif not ledger.ackable:
                target = ledger.voided  # Nothing of the replay is marked yet, so the last stream's marks are meant.
            if ledger.stored >= target:
                return
            self.raise_failure()
            if self.ended:
                raise ClosedError("the subscription was closed before the server confirmed its last marks")
            raise UnavailableError(
                f"the stream ended before the server confirmed sequence {target}, which may be replayed"
            )

    def end(self, failure: ChatError | None = None) -> None:
        """Cancel the stream for good. The first failure is the one that the application gets."""
        with self.lock:
            if failure and not self.failure:
                self.failure = self.last_error = failure
            stream, self.ended = self.stream, True
            self.end_generation()
        if stream:
            stream.connection.close()

    def crash(self, error: BaseException) -> None:
        """End because a thread died. The error's text is withheld, as it may be a token provider's."""
        process.pass_on_interrupt(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {place.filename}:{place.lineno}"
        self.end(ChatError(f"a thread of the subscription to {self.name!r} died of {cause}"))

    # Without it

    def not_ready(self) -> ChatError:
        return DeadlineExceededError(f"the server did not confirm the subscription to {self.name!r} in time")

    def disown(self) -> None:
        """In a forked child: fail clearly, and touch neither the parent's stream nor its lock."""
        self._use_lock_of(Arrivals())
        self.failure = ConfigError(process.FORKED_BESIDE_STREAM)
        self.closed = self.ended = self.finished = True
        self.ledger.end()
