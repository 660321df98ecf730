"""A subscription and its threads.

    application threads          reader thread                    ACK thread
    get  <------- inbox <------- reads the stream, reconnects
    mark_processed --> ledger ----------------------------------> acknowledges, probes, cuts

One lock guards the ledger, the inbox, the current stream, stop and failure. Nothing is logged and no
I/O is done under it. Each stream has a connection of its own, and closing that is how any thread
cancels it. The rules are elsewhere: what to acknowledge in ``ledger``, when to act in ``stream``.
"""

from __future__ import annotations

import atexit
import copy
import logging
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any

from . import checks, pacing, process
from ._proto import chat_pb2 as pb
from ._proto import rpc
from .connection import STREAM_WINDOW_BYTES
from .delivery import Delivery, Origin
from .errors import (
    OUTAGE_ERRORS,
    ChatError,
    ClosedError,
    ConfigError,
    DeadlineExceededError,
    RpcError,
    SubscriptionReplacedError,
    TokenError,
    UnavailableError,
)
from .frames import Frame, decode, sequence_in
from .history import newest_sequence
from .inbox import Arrivals, Inbox
from .ledger import Ledger
from .models import Message, PostResult
from .reminders import Reminders
from .retry import Backoff, require_backoff, retry_after
from .stream import ACK_INTERVAL, OWNERSHIP_INTERVAL, Chore, Stream
from .transience import worth_retrying
from .transport import Transport

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = STREAM_WINDOW_BYTES * 3 // 2  # A status can be more than a window behind.
_LONGEST_IDLE = 15.0
_DRAIN_CHECK_INTERVAL = 0.05
_JOIN_TIMEOUT = 1.0
_FAILED_STREAMS_TO_WARN = 3
_FAILED_ACKS_TO_WARN = 8
_FLUSH_AFTER_CTRL_C = 0.5


@dataclass(frozen=True)
class SubscriptionOptions:
    """The keywords of ``Client.subscribe``, checked."""

    max_queued: int = 1000
    max_queued_bytes: int = 64 << 20
    reconnect: Backoff = Backoff(initial=0.1, maximum=10.0)  # noqa: RUF009 - it is frozen.
    reconnect_when_replaced: bool = False
    probe_interval: float = 15.0

    def __post_init__(self) -> None:
        checks.integer("max_queued", self.max_queued, least=1)
        checks.integer("max_queued_bytes", self.max_queued_bytes, least=1)
        checks.seconds("probe_interval", self.probe_interval, zero=False)
        require_backoff("reconnect", self.reconnect)
        if self.reconnect_when_replaced not in (True, False):
            raise TypeError("reconnect_when_replaced must be True or False")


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

    def __init__(
        self,
        transport: Transport,
        topic_id: str,
        name: str,
        reply: Callable[..., PostResult],
        options: SubscriptionOptions,
        arrivals: Arrivals,
    ) -> None:
        self._transport = transport
        self._topic_id = topic_id
        self._name = name
        self._reply = reply
        self._options = options
        self._tolerance = transport.tolerance()
        self._reminders = Reminders()
        self._share_lock_of(arrivals)
        self._ledger = Ledger()
        self._origin = Origin(self, 0, reply)
        self._stream: Stream | None = None
        self._last_error: ChatError | None = None
        self._failure: ChatError | None = None
        self._failed_streams = 0
        self._first_ready_by = self._pause_from = 0.0
        self._flushes = 0
        self._acker_idle = False
        self._stopped = False  # Nothing more is handed out, and no new stream is opened.
        self._closed = False  # Marks no longer count.
        self._ended = False  # There is no stream and there will be none.
        self._finished = False  # Neither thread will touch gRPC or the lock again.
        self._reader = threading.Thread(target=self._read, name=f"laichat-reader-{name}", daemon=True)
        self._acker = threading.Thread(target=self._do_chores, name=f"laichat-acker-{name}", daemon=True)

    def _share_lock_of(self, arrivals: Arrivals) -> None:
        self._arrivals = arrivals
        self._lock = arrivals.lock
        self._inbox = Inbox(arrivals, self._options.max_queued, self._options.max_queued_bytes)
        self._changed = process.Condition(self._lock)
        self._chores = process.Condition(self._lock)

    # Application threads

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
        if delivery is None and self._stopped:
            raise ClosedError(f"the subscription to {self._name!r} is stopped; subscribe again for more")
        return delivery

    def mark_processed(self, delivery: Delivery) -> bool:
        """Record that the work on a delivery is done. No I/O; any order; marking twice is harmless.

        Returns ``False`` if its stream has ended or the subscription is closed: the message will be
        replayed. Raises ``ValueError`` for another subscription's delivery.
        """
        try:
            origin = delivery._origin
        except AttributeError:
            raise TypeError(f"mark_processed() takes a Delivery, not {type(delivery).__name__}") from None
        if origin.subscription is not self:
            raise ValueError("this delivery belongs to another subscription")
        with self._lock:
            if self._closed:
                return False
            if self._ledger.mark(origin.generation, delivery._sequence):
                if self._acker_idle:
                    self._chores.notify_all()
                    self._acker_idle = False
                return True
            sequence = delivery._sequence
            again = sequence > self._ledger.stored and self._reminders.is_late_again(sequence, origin.generation)
        if again:
            log.warning(
                "%r of topic %r was twice marked after its stream had ended: the handler outlasts the "
                "connection, so it will run again. Agent copes with that.",
                delivery,
                self._name,
            )
        return False

    def flush(self, timeout: float | None = None) -> None:
        """Block until the server has confirmed all that can be acknowledged now.

        Raises ``DeadlineExceededError`` after the timeout (by default the client's), and
        ``UnavailableError`` if the stream ended before its marks were confirmed.
        """
        self._flush(self._transport.deadline(timeout))

    def drain(self, idle: float = 2.0) -> Iterator[Delivery]:
        """Iterate up to the topic's present head, or until a working stream is quiet for ``idle`` seconds.

        Mark the deliveries as usual. An outage longer than the client's timeout raises
        ``UnavailableError``, so it never looks like an empty topic.
        """
        idle = checks.seconds("idle", idle)
        deadline = self._transport.deadline(None)
        head = newest_sequence(self._transport.call, self._topic_id, deadline)
        return iter(lambda: self._next_up_to(head, idle), None)

    def stats(self) -> SubscriptionStats:
        """Return a snapshot, without I/O."""
        with self._lock:
            ledger, frames = self._ledger, self._inbox.queue
            return SubscriptionStats(
                connected=ledger.live is not None,
                generation=ledger.generation,
                queued=len(frames),
                unmarked=ledger.unmarked + len(frames),
                acked_sequence=ledger.stored,
                blocking_sequence=ledger.blocking or (sequence_in(frames[0]) if frames else None),
                last_error=self._last_error,
            )

    def stop(self) -> None:
        """End iteration in every thread, and leave the stream open for the last marks. Safe in a signal handler."""
        with self._lock:
            self._stopped = True
            self._announce()

    def close(self) -> None:
        """Stop, flush for up to the client's timeout, and end the threads. Safe in a signal handler.

        A failed flush is logged, as it only means a replay. This also runs at interpreter exit.
        """
        close_all([self])

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Subscription to {self._name!r}>"

    def _open(self, deadline: float) -> None:
        """Start the threads and wait for the first ready marker."""
        self._first_ready_by = deadline
        process.require_grpc_is_safe()
        process.open_streams[self] = os.getpid()
        try:
            self._acker.start()
            self._reader.start()
            with self._lock:
                process.wait_until(self._changed, lambda: self._ledger.generation or self._ended, deadline)
                if self._ledger.generation:
                    return
                self._raise_failure()
                if self._stopped:
                    raise ClosedError("the client was closed while it was subscribing")
                raise copy.copy(self._last_error or self._not_ready())
        except BaseException:
            self.close()
            raise

    def _next(self, deadline: float | None) -> Delivery | None:
        with self._lock:
            while not self._stopped:
                if (frame := self._inbox.peek()) is not None:
                    if (delivery := self._hand_out(frame)) is not None:
                        return delivery
                    continue
                self._raise_failure()
                left = None if deadline is None else deadline - monotonic()
                if left is not None and left <= 0:
                    break
                self._arrivals.wait(left)
        return None

    def _hand_out(self, frame: Frame) -> Delivery | None:
        origin = self._origin
        decoded = decode(frame)
        message = decoded.message
        sequence = message.sequence
        if not sequence:  # A marker, not a message.
            self._inbox.remove(frame)
            return None
        if not origin.subscription_id:
            origin.subscription_id = decoded.subscription_id
        # Into the ledger before it leaves the queue: wherever Ctrl-C strikes, no ACK can pass it.
        self._ledger.deliver(sequence)
        if not self._inbox.remove(frame):
            return None
        replay = origin.replaying = decoded.replay
        return Delivery(Message(message), replay, origin, sequence, len(frame))

    def _is_current(self, delivery: Delivery) -> bool:
        """Whether a mark for this delivery would count."""
        return delivery._origin.generation == self._ledger.live

    def _flush(self, deadline: float) -> None:
        ledger = self._ledger
        with self._lock:
            generation, target = ledger.live, ledger.due
            if target:
                self._flushes += 1
                self._chores.notify_all()
                try:
                    process.wait_until(
                        self._changed, lambda: ledger.live != generation or ledger.confirmed >= target, deadline
                    )
                finally:
                    self._flushes -= 1
                if ledger.live == generation:
                    if ledger.confirmed >= target:
                        return
                    cause = f"; the last error was {self._last_error}" if self._last_error else ""
                    raise DeadlineExceededError(f"the server has not confirmed sequence {target} in time{cause}")
                if ledger.stored >= target:
                    return
            elif ledger.ackable or not ledger.voided:
                return
            self._raise_failure()
            if self._ended and self._closed:
                raise ClosedError("the subscription was closed before the server confirmed its last marks")
            raise UnavailableError(
                f"the stream ended before the server confirmed sequence {target or ledger.voided}; "
                "what it has not stored will be replayed"
            )

    def _next_up_to(self, head: int, idle: float) -> Delivery | None:
        timeout = self._transport.timeout
        began = connected_at = monotonic()
        with self._lock:
            while not self._stopped:
                if self._inbox.queue:
                    if sequence_in(self._inbox.queue[0]) > head:
                        return None
                    if delivery := self._next(monotonic()):
                        return delivery
                    self._arrivals.wait(_DRAIN_CHECK_INTERVAL)
                    continue
                self._raise_failure()
                if self._ledger.newest >= head:
                    return None
                now = monotonic()
                if stream := self._live_stream():
                    connected_at = now
                    quiet_at = max(stream.frame_at, began) + idle
                    # Once the backlog has begun, the head is sure to follow, however slow the link.
                    if stream.probe_passed_at >= quiet_at and not self._ledger.newest:
                        return None
                    if stream.probe_wanted_at != quiet_at:
                        stream.probe_wanted_at = quiet_at
                        self._chores.notify_all()
                # The second limit is for streams that keep failing before they have been quiet for long enough.
                if now > min(connected_at + timeout, began + 2 * (idle + timeout)):
                    raise UnavailableError(
                        f"cannot tell whether {self._name!r} is drained: {self._last_error or 'it stalled'}"
                    )
                self._arrivals.wait(_DRAIN_CHECK_INTERVAL)
        return None

    def _seal(self) -> bool:
        """The first step of closing; returns whether this call took it."""
        with self._lock:
            first, self._closed = not self._closed, True
            self.stop()
            return first

    def _shut_down(self) -> None:
        with self._lock:
            stream = self._stream
            self._ended = True
            self._end_generation()
        if stream:
            stream.connection.close()

    def _join(self, deadline: float) -> None:
        if self._reader.ident is None:  # An interrupt came before the thread had started.
            process.open_streams.pop(self, None)
            return
        # Through the condition, which lets go of the lock even if a signal handler interrupted its holder.
        with self._lock:
            finished = process.wait_until(self._changed, lambda: self._finished, deadline)
        if finished:
            self._reader.join(_JOIN_TIMEOUT)

    def _disown(self) -> None:
        """In a forked child: fail clearly, and touch neither the parent's stream nor its lock."""
        self._share_lock_of(Arrivals())
        self._failure = ConfigError(process.FORKED_BESIDE_STREAM)
        self._closed = self._ended = self._finished = True
        self._ledger.end()

    # Any thread, with the lock held

    def _raise_failure(self) -> None:
        if self._failure:
            raise copy.copy(self._failure)  # Raising one object again and again grows its traceback.

    def _live_stream(self) -> Stream | None:
        return None if self._ledger.live is None else self._stream

    def _end_generation(self) -> None:
        self._ledger.end()
        self._inbox.clear()
        self._announce()

    def _announce(self) -> None:
        self._arrivals.condition.notify_all()
        self._changed.notify_all()
        self._chores.notify_all()

    def _not_ready(self) -> ChatError:
        return DeadlineExceededError(f"the server did not confirm the subscription to {self._name!r} in time")

    # The reader thread

    def _read(self) -> None:
        try:
            try:
                ending = self._read_until_healthy_end()
            except ChatError as error:
                ending = error
            while True:
                # Each healthy stream leaves tenacity, so that the backoff starts over.
                ending = retry_after(
                    ending, self._read_until_healthy_end, self._options.reconnect, self._reconnects_after, self._pause
                )
        except ChatError as error:
            failure = error
        except BaseException as error:
            failure = self._crash(error)
        with self._lock:
            if not self._failure and not (self._stopped and isinstance(failure, (ClosedError, *OUTAGE_ERRORS))):
                self._failure = self._last_error = failure
        self._shut_down()
        self._acker.join(_JOIN_TIMEOUT)
        with self._lock:
            self._finished = True
            process.open_streams.pop(self, None)
            self._changed.notify_all()

    def _crash(self, error: BaseException) -> ChatError:
        """Name what killed one of the two threads. Its text is withheld, as it may be a token provider's."""
        process.pass_on_interrupt(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        return ChatError(f"a thread of {self!r} died of {type(error).__name__} at {place.filename}:{place.lineno}")

    def _read_until_healthy_end(self) -> ChatError:
        """Run one stream. Return why it ended if it had proved healthy, and raise that otherwise."""
        options, timeout = self._options, self._transport.timeout
        self._pause_from = monotonic()  # Waiting in vain for the ready marker counts as a pause.
        ready_by = max(self._pause_from + timeout, self._first_ready_by)
        stream = Stream(self._transport.connect(), ready_by, timeout, options.probe_interval)
        try:
            with self._lock:
                if self._stopped or self._ended:
                    raise ClosedError("the subscription is stopped")
                self._stream = stream
                self._chores.notify_all()
            with closing(stream.connection.subscribe(self._topic_id)) as frames:
                self._receive(stream, frames)
            ending: ChatError = RpcError("the stream did not begin with the ready marker", "INTERNAL")
        except ChatError as error:
            ending = error.with_traceback(None)
        finally:
            stream.connection.close()
        if isinstance(ending, RpcError) and ending.code == "ABORTED":
            ending = SubscriptionReplacedError(
                f"another stream of this consumer took over {self._name!r}; "
                "run one subscriber for each consumer and topic"
            )
        elif isinstance(ending, UnavailableError):
            ending = stream.cut_because or ending
        with self._lock:
            self._stream = None
            if not self._stopped:
                self._last_error = ending
            self._end_generation()
        if stream.generation:
            self._pause_from = monotonic()
        if not stream.proved_healthy(monotonic()):
            self._failed_streams += 1
            raise ending
        self._failed_streams = 0
        return ending

    def _receive(self, stream: Stream, frames: Iterator[Frame]) -> None:
        """Read frames until the stream raises its status; return if the first one is no ready marker."""
        lock, ledger, inbox, arrivals = self._lock, self._ledger, self._inbox, self._arrivals
        if not decode(next(frames)).ready:
            return
        with lock:
            if not self._ended:
                ledger.begin()
            generation = stream.generation = ledger.generation
            origin = self._origin = Origin(self, generation, self._reply)
            stream.ready_at = stream.frame_at = monotonic()
            self._tolerance.token_accepted()
            self._reminders.forget_up_to(ledger.stored)
            self._announce()
        turn_ends_at = 0.0
        for count, frame in enumerate(frames, 1):
            with lock:
                previous, stream.frame_at = stream.frame_at, monotonic()
                if ledger.live == generation:
                    inbox.add(frame)
                elif stream.head is not None and sequence_in(frame) > stream.head:
                    stream.passed_head = True
                    self._chores.notify_all()
            if stream.frame_at - previous > pacing.LULL and arrivals.sleepers:
                pacing.make_way()
            if not count % pacing.FRAMES_BETWEEN_CHECKS and origin.replaying:
                turn_ends_at = pacing.take_turn(turn_ends_at)

    def _reconnects_after(self, error: ChatError) -> bool:
        if self._stopped:
            return False  # A new stream could evict the subscriber that takes over from this one.
        if isinstance(error, SubscriptionReplacedError):
            again = self._options.reconnect_when_replaced
        elif self._ledger.generation:
            again = self._tolerance.is_transient(error, monotonic())
        else:
            again = worth_retrying(error)
        if again:
            # Streams end in normal operation, so only an outage gets a warning, and only one.
            level = (
                logging.WARNING
                if self._failed_streams == _FAILED_STREAMS_TO_WARN and self._ledger.generation
                else logging.INFO
            )
            log.log(level, "reconnecting to %r after: %s", self._name, error)
        return again

    def _pause(self, seconds: float) -> None:
        with self._lock:
            if self._changed.wait_for(lambda: self._stopped, self._pause_from + seconds - monotonic()):
                raise ClosedError("the subscription is stopped")

    # The ACK thread

    def _do_chores(self) -> None:
        try:
            while not self._ended:
                self._do_next_chore()
        except BaseException as error:
            failure = self._crash(error)
            with self._lock:
                self._failure = self._last_error = failure
            self._shut_down()

    def _do_next_chore(self) -> None:
        """Do the chore that is due, or else wait until one may be."""
        with self._lock:
            now, stream, origin, sequence = monotonic(), self._stream, self._origin, self._ledger.due
            due_at, chore = math.inf, Chore.NONE
            if stream:
                if not sequence and self._inbox.is_blocked and now - stream.answered_at > OWNERSHIP_INTERVAL:
                    sequence = self._ledger.repeatable
                due_at, chore = stream.next_chore(ack_due=bool(sequence), flushing=bool(self._flushes))
            blocker = self._ledger.blocking
            overdue = self._reminders.is_overdue(blocker, now)
            if due_at > now and not overdue and not self._ended:
                self._idle(stream, now, due_at)
        if overdue:
            log.warning(
                "sequence %s of topic %r was handed out five minutes ago and is not marked. "
                "The cursor cannot pass it, so all that follows will be replayed.",
                blocker,
                self._name,
            )
        if stream is None or due_at > now:
            return
        if chore is Chore.ACKNOWLEDGE:
            self._acknowledge(stream, origin.subscription_id, sequence)
        elif chore is Chore.PROBE:
            self._probe(stream)
        elif chore is Chore.READ_HEAD:
            self._read_head(stream)
        else:
            self._cut(stream, self._ack_rejected(stream.rejection) if stream.rejection else self._not_ready())

    def _idle(self, stream: Stream | None, now: float, due_at: float) -> None:
        if stream and now < stream.ack_at:
            self._chores.wait(min(due_at, stream.ack_at) - now)  # Marks gather, and do not wake this thread.
            return
        self._acker_idle = True
        self._chores.wait(min(due_at - now, _LONGEST_IDLE))
        if stream:
            stream.woke(monotonic(), due_at)
        if stream and not self._acker_idle and not self._ledger.due:
            # A mark behind an unmarked delivery woke it for nothing, and many more may follow.
            stream.ack_at = monotonic() + ACK_INTERVAL
        self._acker_idle = False

    def _acknowledge(self, stream: Stream, subscription_id: str, sequence: int) -> None:
        request = pb.AcknowledgeRequest(
            topic_id=self._topic_id, last_ack_sequence=sequence, subscription_id=subscription_id
        )
        now = monotonic()
        stream.ack_at = now + ACK_INTERVAL
        try:
            cursor = stream.connection.call(rpc.Acknowledge, request, stream.ack_deadline(now)).last_ack_sequence
            if cursor < sequence:
                raise RpcError(f"the server answered the ACK of {sequence} with the cursor {cursor}", "INTERNAL")
        except ChatError as error:
            self._ack_failed(stream, error.with_traceback(None))
            return
        with self._lock:
            stream.ack_passed(monotonic())
            self._tolerance.token_accepted()
            self._ledger.confirm(stream.generation, cursor)
            self._inbox.restore_bounds()
            self._changed.notify_all()

    def _ack_failed(self, stream: Stream, error: ChatError) -> None:
        with self._lock:
            if stream is not self._live_stream():
                return
            now, self._last_error = monotonic(), error
            if self._tolerance.is_transient(error, now):
                stream.ack_failed(now)
                if stream.ack_failures > 1 and not isinstance(error, TokenError):
                    # A stale subscription id may get any code. If ABORTED waits behind unread
                    # backlog, reading ahead finds it; if not, nothing is lost.
                    self._inbox.read_ahead(_READ_AHEAD_BYTES)
            else:
                # Probably replaced. Reconnecting would evict the newcomer, so wait for the status.
                stream.rejection, stream.frame_at = error, now
                self._end_generation()
        level = logging.WARNING if stream.ack_failures == _FAILED_ACKS_TO_WARN else logging.INFO
        log.log(level, "an ACK for %r failed: %s", self._name, error)

    def _ack_rejected(self, rejection: ChatError) -> ChatError:
        log.warning("the server rejected an ACK for %r, so messages will be replayed: %s", self._name, rejection)
        return UnavailableError(f"the server rejected an ACK: {rejection}")

    def _read_head(self, stream: Stream) -> None:
        stream.probe_sent_at = now = monotonic()
        try:
            stream.head = newest_sequence(stream.connection.call, self._topic_id, now + stream.timeout)
        except ChatError as error:
            if isinstance(error, RpcError) and error.code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
                stream.head = 0  # A new stream would be refused too, so it can evict nobody.

    def _probe(self, stream: Stream) -> None:
        stream.probe_sent_at = sent_at = monotonic()
        deadline = stream.probe_deadline(sent_at)
        passed = silent = False
        try:
            stream.connection.call(rpc.GetTopic, pb.GetTopicRequest(id=self._topic_id), deadline)
            passed = True
        except ChatError as error:
            # Any answer proves the connection, even a DEADLINE_EXCEEDED that the server sent early.
            waited_it_out = monotonic() - sent_at > 0.9 * (deadline - sent_at)
            silent = isinstance(error, DeadlineExceededError) and waited_it_out and stream.frame_at < sent_at
        if silent:
            self._transport.distrust()  # What silenced this connection has probably silenced that one.
            self._cut(stream, UnavailableError("the connection went silent"))
            return
        with self._lock:
            stream.answered_at = monotonic()
            if passed:
                stream.probe_passed_at = sent_at
                self._tolerance.token_accepted()

    def _cut(self, stream: Stream, because: ChatError) -> None:
        with self._lock:
            stream.cut_because = because
            if stream is self._stream:
                self._end_generation()  # The reader may be waiting for room in the inbox.
        stream.connection.close()


def close_all(subscriptions: Iterable[Subscription], *, interrupted: bool = False) -> None:
    """Close subscriptions side by side, so that a dead server costs one timeout and not one each."""
    ours = [sub for sub in subscriptions if process.open_streams.get(sub, os.getpid()) == os.getpid()]
    sealed_here = [sub for sub in ours if sub._seal()]
    hurry = interrupted or isinstance(sys.exc_info()[1], KeyboardInterrupt)
    began = monotonic()

    def flush_and_join() -> None:
        try:
            for sub in ours:
                timeout = sub._transport.timeout
                try:
                    sub._flush(began + (min(timeout, _FLUSH_AFTER_CTRL_C) if hurry else timeout))
                except ChatError as error:
                    if sub in sealed_here:
                        log.warning("closed %r with marks unconfirmed, so they may be replayed: %s", sub._name, error)
        finally:
            for sub in ours:
                sub._shut_down()
            # The interpreter can hang at exit while a reader is still inside gRPC.
            deadline = monotonic() + 2 * _JOIN_TIMEOUT
            for sub in ours:
                sub._join(deadline)

    process.run_where_blocking_is_allowed(flush_and_join, [t for sub in ours for t in (sub._reader, sub._acker)])


def running(transport: Transport | None = None) -> list[Subscription]:
    """Return the subscriptions that have threads: all, or those of one client."""
    streams = list(process.open_streams)
    return [sub for sub in streams if isinstance(sub, Subscription) and transport in (None, sub._transport)]


@atexit.register
def _close_at_exit() -> None:
    close_all(running(), interrupted=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))


def _disown_after_fork() -> None:
    for sub in running():
        sub._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
