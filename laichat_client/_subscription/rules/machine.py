"""The state machine of one topic's subscription: when to open a stream, and when to give it up.

It has no threads, gRPC or clock. ``handle`` takes an event and the time, and returns actions for the threads to carry
out. ``next_deadline`` then says when the machine wants a TICK. Frames and marks are too frequent to be events, so they
go straight to the feed and the ledger. ``acks`` and ``probes`` have the rules for those two calls.

It starts in BACKOFF, with no pause::

                 the pause is over              ready               silent for probe_interval
        BACKOFF -------------------> OPENING ----------> LIVE ---------------------------------> SUSPECT
           ^                            |                |  | <---------------------------------  |   |
           |                            |                |  |      a frame, or a good probe       |   |
           |   ended, or not ready      |                |  |                                     |   |
           +------- in time ------------'                |  '-- ACK rejected --.  .-- the same ---'   |
           |                                             |                     v  v                   |
           +------------------- ended -------------------'                   REJECTED                 |
           |                                                                    |                     |
           +------- ended, the ACK is accepted after all, or the wait is over --'                     |
           |                                                                                          |
           '------------------- ended, or not cleared within the timeout -----------------------------'

        any phase ---> ENDED    on a takeover, a permanent error or CLOSE; and after STOP, instead of BACKOFF

Messages are handed out in LIVE and SUSPECT. A generation begins at "ready", and ends on entering BACKOFF, REJECTED or
ENDED. A fork is the exception; see below.

**When a stream ends**, its error decides what follows. An outage is always retried. Ambiguous errors and token errors
are retried only if a stream has been ready before, since at first they probably mean a wrong setup. ABORTED means a
takeover, and ends the topic unless ``reconnect_when_replaced`` is set. The pauses grow with each failed stream. They
start over once a stream has had an ACK confirmed, or has lived for 1.5 s.

**A rejected ACK** probably means a takeover whose ABORTED is still behind unread frames. A new stream would evict the
subscriber that took over. So the machine waits in REJECTED, while the reader discards frames to get to the stream's
status. Meanwhile the ACK is repeated:

- If the server accepts it, nobody took over, and the machine reconnects.
- After 30 s without a frame, or ten minutes in all, the machine warns and reconnects.
- If a cheap call shows that the server refuses the token, the topic fails.

The proto does not say which status a stale ACK gets. So an ACK also counts as rejected if it keeps failing for 5 s
while the reader is blocked.

**A fork** needs every connection closed for a moment. FORK_BEGINS sends a last ACK. FORK_PAUSES cancels the stream and
enters BACKOFF. FORK_ENDS opens the next stream at once, even after STOP. The generation goes on throughout, so marks
still count and nothing is handed out twice.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import NamedTuple

from ..._transport.backoff import Backoff
from ..._transport.status import ErrorKind, RetryPolicy, classify
from ...errors import (
    ChatError,
    DeadlineExceededError,
    RpcError,
    SubscriptionReplacedError,
    TokenError,
    UnavailableError,
)
from .acks import Acks
from .events import (
    AckAnswered,
    Action,
    Backfilled,
    Cancel,
    Event,
    Fail,
    Log,
    Open,
    PositionLost,
    ProbeAnswered,
    Ready,
    StreamEnded,
    Trigger,
)
from .ledger import Ledger
from .probes import Probes

# All times are in seconds.
FAILING_ACK_LIMIT = 5.0
REJECTED_SILENCE = 30.0
REJECTED_LIMIT = 600.0
HEALTHY_AFTER = 1.5
OVERSLEPT = 1.0  # A timer that fires this much too late shows that the process was suspended.
UNMARKED_WARNING_AFTER = 300.0
FAILED_STREAMS_TO_WARN = 3
FAILED_ACKS_TO_WARN = 8


class Phase(enum.Enum):
    BACKOFF = enum.auto()
    OPENING = enum.auto()
    LIVE = enum.auto()
    SUSPECT = enum.auto()
    REJECTED = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True)
class MachineSettings:
    """What the machine needs of the client's and the subscription's options."""

    slug: str
    timeout: float
    probe_interval: float
    reconnect: Backoff
    reconnect_when_replaced: bool = False
    first_timeout: float | None = None
    """How long ``subscribe`` waits for this topic to be ready, or ``None`` if ``ALL_TOPICS`` found it later."""


class Inputs(NamedTuple):
    """What changes too often to be an event. The machine is shown it with each event."""

    frame_at: float
    """When the reader last received a frame."""
    reader_blocked: bool
    """Whether the reader waits for room in the queue."""
    topic_count: int


@dataclass
class Stream:
    """What is known about the current stream. Between streams, a blank one with a new number stands in."""

    number: int
    opened_at: float
    reuse_token: bool = False
    ready_at: float = math.inf
    backfilling: bool = False


class Machine:
    """Only the SDK's own threads call ``handle``, with the subscription's lock held."""

    def __init__(self, settings: MachineSettings, ledger: Ledger, policy: RetryPolicy) -> None:
        self.phase = Phase.BACKOFF
        self.stream = Stream(0, 0.0)
        self.acks = Acks(ledger, settings.timeout)
        self.probes = Probes(ledger, settings.probe_interval, settings.timeout)
        self.last_error: ChatError | None = None
        self.failure: ChatError | None = None
        """The error that has ended this topic, if one has."""
        self.quiet_since = 0.0
        """When the stream's silence began: at its last frame, or later if earlier silence proves nothing."""

        self._settings = settings
        self._ledger = ledger
        self._policy = policy
        self._phase_ends_at = 0.0  # LIVE and ENDED have no such time.
        self._failed_streams = 0
        self._stopped = False
        self._forking = False
        self._paused_for_fork = False  # A fork has cancelled the stream, and the next one continues its generation.
        self._oldest_unmarked = 0
        self._unmarked_since = math.inf
        self.next_deadline = math.inf
        """When the machine wants a TICK. Read it after each ``handle``."""

        # `handle` sets these for each event, so that the other methods need not pass them around.
        self._now = 0.0
        self._inputs = Inputs(0.0, False, 1)
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float, inputs: Inputs) -> list[Action]:
        """React to the event, run every timer that is due, and return the actions in order."""
        self._now = now
        self._inputs = inputs
        self._actions = []
        self.quiet_since = max(self.quiet_since, inputs.frame_at)
        # If the process was suspended, nobody was reading the stream. Do not hold that silence against it.
        if now > self.next_deadline + OVERSLEPT:
            self.quiet_since = now
        self.probes.reset_patience_after_new_message()

        if self.phase is not Phase.ENDED:
            self._react(event)
        while callback := self._due_callback():
            callback()
        self._warn_of_forgotten_mark()
        self.next_deadline = min((at for at, _ in self._timers()), default=math.inf)
        return self._actions

    def disown(self) -> None:
        """End in a forked child. There is no action, since the stream belongs to the parent."""
        self.phase = Phase.ENDED
        self._ledger.current_generation = None

    # Questions from the feed and the threads

    @property
    def delivering(self) -> bool:
        """Whether a stream is ready, and its messages may be handed out."""
        return self.phase is Phase.LIVE or self.phase is Phase.SUSPECT

    @property
    def wants_marks(self) -> bool:
        """Whether a mark has to wake the machine with MARKED. If not, a timer or an ACK's answer will find it."""
        return self.delivering and self.acks.idle

    @property
    def settled(self) -> bool:
        """Whether a new stream has had a chance to deliver: its first frame or the head has come, or it backfills.

        Until then, nobody knows whether the stream is about to bring a backlog.
        """
        has_had_chance = self._ledger.stream_first or self.probes.head_answered or self.stream.backfilling
        return self.delivering and bool(has_had_chance)

    def is_stored(self, sequence: int, reader_blocked: bool) -> bool:
        """Whether a flush may stop waiting for this sequence: the server has it, or no ACK can be sent for it."""
        ledger = self._ledger
        if ledger.position is not None and ledger.last_subscription_id is None:
            # All messages so far came from backfills. An ACK is possible only if a stream delivers them too, which it
            # never will if the cursor is past them. So wait only until the stream has had its chance.
            return self.settled or ledger.current_generation is None
        # A backfill that has filled the queue holds up every ACK until the application takes more. If the application
        # waited for an ACK then, it would be waiting for itself.
        return ledger.stored >= sequence or (self.stream.backfilling and reader_blocked)

    def is_ready_for_fork(self, reader_blocked: bool) -> bool:
        """Whether the stream can be cancelled now: its last ACK has been answered, or it has none to send."""
        if not self.delivering:
            return self.phase is Phase.BACKOFF or self.phase is Phase.ENDED
        if self.acks.sent_for_fork:
            return self.acks.in_flight is None
        return self.settled and self.is_stored(self._ledger.ackable, reader_blocked)

    def not_ready(self) -> ChatError:
        return DeadlineExceededError(f"the server did not confirm the subscription to {self._settings.slug!r} in time")

    # Events

    def _react(self, event: Event) -> None:
        """Pass an event to its method. One that belongs to a cancelled stream usually matches no case."""
        current = self.stream.number
        match event:
            case Ready(number) if number == current:
                self._on_ready()
            case Backfilled(number, up_to) if number == current and self.delivering:
                self._ledger.end_backfill(up_to)
                self.stream.backfilling = False
                self._probe_head()
            # A takeover counts even if we have just cancelled that stream. The next would evict the new subscriber.
            case StreamEnded(_, RpcError(code="ABORTED")):
                self._lose_stream(self._replaced("another subscriber with the same token took over"))
            case StreamEnded(number, error) if number == current:
                self._lose_stream(error)
            case PositionLost(number, error) if number == current:
                self._on_position_lost(error)
            # A confirmed ACK has moved the cursor, even if the machine is no longer waiting for it.
            case AckAnswered(error=None):
                self._on_ack_confirmed(event)
            case AckAnswered(ack, _, ChatError() as error) if ack == self.acks.in_flight:
                self._on_ack_failed(event, error)
            case ProbeAnswered(probe) if probe == self.probes.in_flight:
                self._on_probe_answered(event)
            case Trigger():
                self._on_trigger(event)

    def _on_trigger(self, trigger: Trigger) -> None:
        match trigger:
            case Trigger.MARKED if self.delivering:
                self.acks.on_marked(self._now, self._inputs.topic_count)
            case Trigger.FLUSH:
                self.acks.on_flush()
            case Trigger.PROBE_NOW if self.phase is Phase.LIVE and self.probes.may_hurry(self._now):
                self._suspect()
            case Trigger.STOP:
                self._stopped = True
                if self._ledger.current_generation is None:
                    # Between generations, no ACK can be sent without a new stream. That could evict the subscriber that
                    # follows this one, so end now.
                    self._end()
            case Trigger.CLOSE:
                self._end()
            case Trigger.FORK_BEGINS:
                self._forking = True
            case Trigger.FORK_PAUSES:
                self._pause_for_fork()
            case Trigger.FORK_ENDS:
                self._forking = False

    # Timers

    def _due_callback(self) -> Callable[[], None] | None:
        for at, callback in self._timers():
            if at <= self._now:
                return callback
        return None

    def _timers(self) -> Iterator[tuple[float, Callable[[], None]]]:
        """Yield the time and the callback of each timer. They follow from the state, so none has to be cancelled.

        Each callback must move or remove its own timer, or ``handle`` would call it for ever.
        """
        if self.phase is Phase.BACKOFF and not self._forking:
            yield self._phase_ends_at, self._open
        elif self.phase is Phase.OPENING:
            yield self._phase_ends_at, lambda: self._lose_stream(self.not_ready())
        elif self.phase is Phase.LIVE:
            yield self.probes.suspect_at(self.quiet_since), self._suspect
        elif self.phase is Phase.SUSPECT:
            if self.quiet_since > self.probes.suspected_at:
                yield 0.0, self._trust
            yield self._phase_ends_at, self._drop_silent_stream
            if not self.probes.in_flight:
                yield self.probes.next_at, self._probe_suspect
        elif self.phase is Phase.REJECTED:
            yield min(self.quiet_since + REJECTED_SILENCE, self._phase_ends_at), self._give_up_on_status

        if self._needs_ack_for_fork():
            yield 0.0, self._acknowledge_for_fork
        if self.delivering or self.phase is Phase.REJECTED:
            yield self.acks.next_deadline(self.stream.ready_at, self._inputs.reader_blocked), self._acknowledge

    # Opening and ending streams

    def _open(self) -> None:
        ledger = self._ledger
        self._next_stream(Phase.OPENING)
        self.stream.reuse_token = self._paused_for_fork
        self._paused_for_fork = False
        timeout = self._settings.timeout
        if not ledger.generation:  # subscribe(timeout=...) may allow the first stream longer than the client does.
            timeout = max(timeout, self._settings.first_timeout or 0)
        self._phase_ends_at = self._now + timeout
        after, after_id = ledger.backfill_start()
        self._actions.append(Open(self.stream.number, after, after_id, self.stream.reuse_token))

    def _on_ready(self) -> None:
        ledger = self._ledger
        if ledger.current_generation is None:
            ledger.begin()
        # If the generation has come through a fork, or begins at a position, the seam is its last message.
        ledger.start_stream(ledger.last_handed_out, ledger.last_handed_out_id)
        self.phase = Phase.LIVE
        self.quiet_since = self._now
        self.stream.ready_at = self._now
        self._policy.token_accepted()
        # With a position, the reader backfills first, and the head is probed for when it reports `Backfilled`.
        if ledger.position is None:
            self._probe_head()
        else:
            self.stream.backfilling = True

    def _on_position_lost(self, error: ChatError) -> None:
        """The loss of the application's position is terminal. A borrowed one starts again from 0."""
        if self._ledger.borrowed_position:
            self._ledger.restart_backfill()
            error = UnavailableError(f"the database was restored: {error}")
        self._lose_stream(error)

    def _lose_stream(self, error: ChatError, *, silent: bool = False) -> None:
        """Give up the stream and its generation. Reconnect after a pause if the error allows that, or else end."""
        # A topic that ALL_TOPICS found later counts as ready: the other topics have shown that the setup works.
        was_ready = self._ledger.generation > 0 or self._settings.first_timeout is None
        if isinstance(error, SubscriptionReplacedError):
            transient = self._settings.reconnect_when_replaced
        elif was_ready:
            transient = self._policy.should_retry(error, self._now)
        else:
            transient = classify(error) is ErrorKind.OUTAGE
        # After a stop there is no reconnect. An error that would only have caused one is no failure.
        if self._stopped and transient:
            self._end()
            return
        self.last_error = error
        if not transient:
            self.failure = error
            self._end()
            self._actions.append(Fail(error))
            return

        stream = self.stream
        lived_long = not self.acks.rejected and self._now - stream.ready_at >= HEALTHY_AFTER
        if self.acks.ever_confirmed or lived_long:
            self._failed_streams = 0
        else:
            self._failed_streams += 1
        # Streams end in normal operation, so only silence and a lasting outage get a warning.
        alarming = silent or (was_ready and self._failed_streams == FAILED_STREAMS_TO_WARN)
        self._log(WARNING if alarming else INFO, f"reconnecting to {self._settings.slug!r} after: {error}")
        self._ledger.end()
        self._cancel(Phase.BACKOFF, silent=silent)
        # Time spent waiting in vain for the ready marker counts toward the pause.
        since = stream.opened_at if stream.ready_at == math.inf else self._now
        self._phase_ends_at = since + self._settings.reconnect.delay(max(self._failed_streams, 1))

    def _pause_for_fork(self) -> None:
        if self.phase is Phase.REJECTED:
            # The machine is waiting for the stream's status, which closing the connection hides. Assume a takeover.
            self._lose_stream(self._replaced("an ACK was rejected during a fork, so another stream may own"))
        elif self.phase is not Phase.BACKOFF:
            self._cancel(Phase.BACKOFF)
            self._ledger.start_stream(self._ledger.last_handed_out, self._ledger.last_handed_out_id)
            self._phase_ends_at = 0.0
            self._paused_for_fork = True

    def _end(self) -> None:
        self._ledger.end()
        self._cancel(Phase.ENDED)

    def _cancel(self, phase: Phase, *, silent: bool = False) -> None:
        self._next_stream(phase)  # The number moves on, so that late events of the cancelled stream are ignored.
        self._actions.append(Cancel(silent))

    def _next_stream(self, phase: Phase) -> None:
        self.phase = phase
        self.stream = Stream(self.stream.number + 1, self._now)
        self.acks.start_stream(self.stream.number)
        self.probes.start_stream(self.stream.number)

    def _replaced(self, reason: str) -> ChatError:
        return SubscriptionReplacedError(
            f"{reason} {self._settings.slug!r}; run one subscriber for each token and topic"
        )

    # ACKs

    def _acknowledge(self) -> None:
        if self.acks.on_deadline():
            inputs = self._inputs
            ack = self.acks.send(
                self._now, inputs.topic_count, forking=self._forking, reader_blocked=inputs.reader_blocked
            )
            self._actions.append(ack)

    def _needs_ack_for_fork(self) -> bool:
        if not self._forking or not self.delivering or self.acks.sent_for_fork:
            return False
        # If no ACK is due, repeat the last one. It reveals a takeover that the reader has not seen yet. Otherwise the
        # stream that follows the fork would evict the new subscriber.
        can_repeat = self._ledger.repeatable and self.is_ready_for_fork(self._inputs.reader_blocked)
        return bool(self._ledger.due or can_repeat)

    def _acknowledge_for_fork(self) -> None:
        ack = self.acks.send_for_fork(self._now, self._inputs.topic_count, reader_blocked=self._inputs.reader_blocked)
        self._actions.append(ack)

    def _on_ack_confirmed(self, answer: AckAnswered) -> None:
        # Once a newer stream has delivered, its first frame has shown where the cursor is. Ignore an older stream's
        # answer then, since a restore may have taken the cursor back in between.
        if answer.ack.subscription_id == self._ledger.last_subscription_id:
            self._ledger.confirm(answer.cursor)
        if answer.ack != self.acks.in_flight:
            return
        self.acks.on_confirmed(answer)
        self._policy.token_accepted()
        if self.acks.rejected:
            # Nobody has taken over. But the rejection ended the generation, so only a new stream can go on.
            self._lose_stream(UnavailableError("the server rejected an ACK, and then accepted it"))
        else:
            self._ledger.give_back_position(answer.cursor)

    def _on_ack_failed(self, answer: AckAnswered, error: ChatError) -> None:
        self.last_error = error
        self.acks.on_failed(answer, self._now)
        level = WARNING if self.acks.failures == FAILED_ACKS_TO_WARN else INFO
        self._log(level, f"an ACK for {self._settings.slug!r} failed: {error}")
        if isinstance(error, TokenError):
            return  # The token provider failed, so the server has not seen this ACK, let alone rejected it.

        transient = self._policy.should_retry(error, self._now)
        keeps_failing = self._now - self.acks.failing_since >= FAILING_ACK_LIMIT
        if self.acks.rejected:
            # A server may answer a stale ACK with UNAUTHENTICATED too. Only another call can tell whether it really
            # refuses the token.
            if self._is_token_refused(error) and not self.probes.in_flight:
                self._actions.append(self.probes.ping(self._now))
        elif not transient or (keeps_failing and self._inputs.reader_blocked):
            self._ledger.end()
            self.acks.rejected = answer.ack
            self.probes.in_flight = None
            self.phase = Phase.REJECTED
            self.quiet_since = self._now
            self._phase_ends_at = self._now + REJECTED_LIMIT

    def _is_token_refused(self, error: ChatError) -> bool:
        """Whether the server refuses the token, and waiting for a new one would not help."""
        return classify(error) is ErrorKind.AUTHENTICATION and not self._policy.should_retry(error, self._now)

    def _give_up_on_status(self) -> None:
        """Reconnect from REJECTED, although the stream has not said whether there was a takeover."""
        text = f"the server keeps rejecting an ACK for {self._settings.slug!r}, so messages will be replayed"
        self._log(WARNING, text)
        self._lose_stream(UnavailableError(f"the server rejected an ACK: {self.last_error}"))

    def _warn_of_forgotten_mark(self) -> None:
        """Warn if the same message has been the oldest unmarked one for five minutes. Any event runs this check."""
        oldest = next(iter(self._ledger.unmarked), 0)
        if not oldest:
            return
        if oldest != self._oldest_unmarked:
            self._oldest_unmarked = oldest
            self._unmarked_since = self._now
        elif self._now - self._unmarked_since >= UNMARKED_WARNING_AFTER:
            self._unmarked_since = math.inf  # One warning for each message.
            self._log(
                WARNING,
                f"sequence {oldest} of topic {self._settings.slug!r} was handed out five minutes ago "
                "and is not marked. The cursor cannot pass it, so everything after it will be replayed.",
            )

    # Probes

    @property
    def _reader_busy(self) -> bool:
        """Whether nobody is reading the stream, so that its silence means nothing."""
        return self._inputs.reader_blocked or self.stream.backfilling

    def _probe_head(self) -> None:
        probe = self.probes.probe_head(self._now, reuse_token=self.stream.reuse_token, reader_busy=self._reader_busy)
        self._actions.append(probe)

    def _suspect(self) -> None:
        ledger = self._ledger
        # After a fork, the new stream repeats messages up to the seam. If it goes quiet before it gets there, a restore
        # has probably removed the seam's message. No ACK could be sent, so begin a new generation.
        if ledger.stream_first and ledger.seam_id and not ledger.reached_seam:
            self._lose_stream(UnavailableError("the stream did not resume where the last one left off"))
            return
        self.phase = Phase.SUSPECT
        self._phase_ends_at = self.probes.suspect(self._now)

    def _probe_suspect(self) -> None:
        self._actions.append(self.probes.probe_suspect(self._now, self._phase_ends_at, reader_busy=self._reader_busy))

    def _on_probe_answered(self, answer: ProbeAnswered) -> None:
        error = answer.error
        self.probes.on_answered(answer)
        if error is None:
            self._policy.token_accepted()
        if self.phase is Phase.REJECTED:
            if error and self._is_token_refused(error):
                self._lose_stream(error)
        elif self.phase is Phase.SUSPECT and self.probes.judge(answer, self._now, reader_busy=self._reader_busy):
            if self.probes.outage_at:
                self.last_error = error
            self._trust()

    def _trust(self) -> None:
        """Clear a suspect stream, and ignore any probe that is still in flight."""
        self.phase = Phase.LIVE
        self.probes.in_flight = None

    def _drop_silent_stream(self) -> None:
        # This comes first, since it reads from the ledger what ending the generation resets.
        self.probes.on_stream_dropped()
        self._lose_stream(UnavailableError("the connection went silent"), silent=True)

    def _log(self, level: int, text: str) -> None:
        self._actions.append(Log(level, text))
