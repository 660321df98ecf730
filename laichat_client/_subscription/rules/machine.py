r"""Every phase and timer of one topic's subscription. No threads, gRPC or clock.

``handle`` takes an event and the time, and returns actions for threads to carry out. ``next_deadline``
says when it wants a TICK. Frames and marks bypass it: they go straight to the inbox and the ledger.
``acks`` and ``probes`` have the rules for those calls.

               pause is over            ready             silent for probe_interval
      BACKOFF --------------> OPENING --------> LIVE <==============================> SUSPECT
       ^ ^ ^                     |               | |      a frame, or a good answer     | |
       | | '--- not ready in ----'               | |                                    | |
       | |      time, or ended                   | '--- ACK rejected --> REJECTED <-----' |
       | '------------------- stream ended ------'                          |             |
       '------------ ended; ACK accepted; waited too long ------------------'             |
       '------------ ended; no good answer within the timeout ----------------------------'

      any phase --> ENDED    on a takeover, a permanent error or close; after stop, instead of BACKOFF

Ending. ABORTED is a takeover, and is terminal unless ``reconnect_when_replaced``. Outages are always
retried. Ambiguous errors and token errors are retried only after a first ready. The backoff starts
over once a stream has had an ACK confirmed or has lived for 1.5 s.

A rejected ACK probably means a takeover, and reconnecting would evict the successor. So the generation
ends and nothing is handed out, the reader reads on for the stream's status, and the ACK is repeated.
If it is accepted, nobody took over: reconnect. Reconnect also after 30 s without a frame, or ten
minutes in all, with a warning. If a cheap call shows that the token is refused, fail. A stale ACK may
get any status, so one that keeps failing for 5 s while the reader waits for room counts as rejected.

Fork. FORK_BEGINS sends a last ACK, FORK_PAUSES cancels the stream, and FORK_ENDS opens the next at
once, even after stop. The generation goes on, so marks count and nothing is handed out twice.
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
OVERSLEPT = 1.0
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
    slug: str
    timeout: float
    probe_interval: float
    reconnect: Backoff
    reconnect_when_replaced: bool = False
    first_timeout: float | None = None
    """How long ``subscribe`` waits for this topic, or ``None`` if ALL_TOPICS found it later."""


class Inputs(NamedTuple):
    """What changes too often to be an event. The machine is shown it with each event."""

    frame_at: float
    """When the reader last received a frame."""
    reader_blocked: bool
    """Whether the reader waits for room in the inbox."""
    topic_count: int


@dataclass
class Stream:
    """What is known about one attempt to subscribe."""

    number: int
    opened_at: float
    reuse_token: bool = False
    ready_at: float = math.inf
    backfilling: bool = False


class Machine:
    def __init__(self, settings: MachineSettings, ledger: Ledger, policy: RetryPolicy) -> None:
        self.phase = Phase.BACKOFF
        self.stream = Stream(0, 0.0)
        self.acks = Acks(ledger, settings.timeout)
        self.probes = Probes(ledger, settings.probe_interval, settings.timeout)
        self.last_error: ChatError | None = None
        self.failure: ChatError | None = None
        """The error that has ended this topic, if one has."""
        self.quiet_since = 0.0
        """The time of the last frame, or a later one before which silence proves nothing."""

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

        # These belong to the event in hand.
        self._now = 0.0
        self._inputs = Inputs(0.0, False, 1)
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float, inputs: Inputs) -> list[Action]:
        self._now = now
        self._inputs = inputs
        self._actions = []
        self.quiet_since = max(self.quiet_since, inputs.frame_at)
        if now > self.next_deadline + OVERSLEPT:  # The process was suspended, so the silence was our own.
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

    # What threads ask

    @property
    def delivering(self) -> bool:
        return self.phase is Phase.LIVE or self.phase is Phase.SUSPECT

    @property
    def wants_marks(self) -> bool:
        """Whether a mark needs a MARKED event. If not, a timer or an ACK's answer will find it."""
        return self.delivering and self.acks.idle

    @property
    def settled(self) -> bool:
        """Whether a new stream has had its chance to deliver: a frame has come, or the head's answer has."""
        return self.delivering and bool(
            self._ledger.stream_first or self.probes.head_answered or self.stream.backfilling
        )

    def is_stored(self, sequence: int, reader_blocked: bool) -> bool:
        """Whether marks up to this sequence need no further ACK."""
        ledger = self._ledger
        if ledger.position is not None and ledger.last_subscription_id is None:
            # Backfilled messages can be acknowledged only if the stream delivers them too.
            return self.settled or ledger.current_generation is None
        # A backfill that waits for room holds up every ACK, so the application must not wait for one.
        return ledger.stored >= sequence or (self.stream.backfilling and reader_blocked)

    def is_ready_for_fork(self, reader_blocked: bool) -> bool:
        """Whether cancelling the stream now would lose no mark, and hide no takeover that an ACK could show."""
        if not self.delivering:
            return self.phase is Phase.BACKOFF or self.phase is Phase.ENDED
        if self.acks.sent_for_fork:
            return self.acks.in_flight is None
        return self.settled and self.is_stored(self._ledger.ackable, reader_blocked)

    def not_ready(self) -> ChatError:
        return DeadlineExceededError(f"the server did not confirm the subscription to {self._settings.slug!r} in time")

    # Events

    def _react(self, event: Event) -> None:
        current = self.stream.number
        match event:
            case Ready(number) if number == current:
                self._on_ready()
            case Backfilled(number, up_to) if number == current and self.delivering:
                self._ledger.end_backfill(up_to)
                self.stream.backfilling = False
                self._probe_head()
            case StreamEnded(_, RpcError(code="ABORTED")):  # This counts even if we have just cancelled that stream.
                self._lose_stream(self._replaced("another subscriber with the same token took over"))
            case StreamEnded(number, error) if number == current:
                self._lose_stream(error)
            case PositionLost(number, error) if number == current:
                self._on_position_lost(error)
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
                if (
                    self._ledger.current_generation is None
                ):  # A new stream could evict the subscriber that follows this one.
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
        """Yield all that is scheduled. Each callback moves or removes its own timer."""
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
        ledger.start_stream(ledger.last_handed_out, ledger.last_handed_out_id)
        self.phase = Phase.LIVE
        self.quiet_since = self._now
        self.stream.ready_at = self._now
        self._policy.token_accepted()
        if ledger.position is None:
            self._probe_head()
        else:
            self.stream.backfilling = True

    def _on_position_lost(self, error: ChatError) -> None:
        if self._ledger.borrowed_position:
            self._ledger.restart_backfill()
            error = UnavailableError(f"the database was restored: {error}")
        self._lose_stream(error)

    def _lose_stream(self, error: ChatError, *, silent: bool = False) -> None:
        """Reconnect after this error, or end."""
        # A topic that ALL_TOPICS found later counts as ready: the other topics have shown that the setup works.
        was_ready = self._ledger.generation > 0 or self._settings.first_timeout is None
        if isinstance(error, SubscriptionReplacedError):
            transient = self._settings.reconnect_when_replaced
        elif was_ready:
            transient = self._policy.should_retry(error, self._now)
        else:
            transient = classify(error) is ErrorKind.OUTAGE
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
        if self.phase is Phase.REJECTED:  # Closing the connection hides the status, so assume the worst.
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
        # With nothing due, the last ACK is repeated. The next stream would otherwise evict an unnoticed successor.
        can_repeat = self._ledger.repeatable and self.is_ready_for_fork(self._inputs.reader_blocked)
        return bool(self._ledger.due or can_repeat)

    def _acknowledge_for_fork(self) -> None:
        ack = self.acks.send_for_fork(self._now, self._inputs.topic_count, reader_blocked=self._inputs.reader_blocked)
        self._actions.append(ack)

    def _on_ack_confirmed(self, answer: AckAnswered) -> None:
        # Ignore an old stream's answer once a new stream's first frame has shown the cursor.
        if answer.ack.subscription_id == self._ledger.last_subscription_id:
            self._ledger.confirm(answer.cursor)
        if answer.ack != self.acks.in_flight:
            return
        self.acks.on_confirmed(answer)
        self._policy.token_accepted()
        if self.acks.rejected:
            self._lose_stream(UnavailableError("the server rejected an ACK, and then accepted it"))
        else:
            self._ledger.give_back_position(answer.cursor)

    def _on_ack_failed(self, answer: AckAnswered, error: ChatError) -> None:
        self.last_error = error
        self.acks.on_failed(answer, self._now)
        level = WARNING if self.acks.failures == FAILED_ACKS_TO_WARN else INFO
        self._log(level, f"an ACK for {self._settings.slug!r} failed: {error}")
        if isinstance(error, TokenError):
            return  # Nothing was sent.

        transient = self._policy.should_retry(error, self._now)
        keeps_failing = self._now - self.acks.failing_since >= FAILING_ACK_LIMIT
        if self.acks.rejected:
            # A stale ACK may get UNAUTHENTICATED too, so only another call can show that the token is refused.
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
        self._log(
            WARNING, f"the server keeps rejecting an ACK for {self._settings.slug!r}, so messages will be replayed"
        )
        self._lose_stream(UnavailableError(f"the server rejected an ACK: {self.last_error}"))

    def _warn_of_forgotten_mark(self) -> None:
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
        # After a fork, a stream that goes quiet short of the seam shows that a restore has removed that message.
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
        self.phase = Phase.LIVE
        self.probes.in_flight = None

    def _drop_silent_stream(self) -> None:
        self.probes.on_stream_dropped()
        self._lose_stream(UnavailableError("the connection went silent"), silent=True)

    def _log(self, level: int, text: str) -> None:
        self._actions.append(Log(level, text))
