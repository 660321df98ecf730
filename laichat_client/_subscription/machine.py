r"""Every phase and timer of one topic's subscription. No threads, gRPC or clock.

``handle(event, now)`` returns commands for threads to carry out, and ``next_deadline()`` says when it
wants a TICK. Frames and marks bypass it: they go straight to the inbox and the ledger.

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

ACKs. One is in flight at a time. A lone mark goes at once, and later ones wait for the ACK interval,
unless a flush is waiting. One that fails in an outage is sent again, on the same stream. A reader that
waits for room cannot see an ABORTED, so the last ACK is then repeated every 2 s, as a test.

A rejected ACK probably means a takeover, and reconnecting would evict the successor. So the generation
ends and nothing is handed out, the reader reads on for the stream's status, and the ACK is repeated.
If it is accepted, nobody took over: reconnect. Reconnect also after 30 s without a frame, or ten
minutes in all, with a warning. If a cheap call shows that the token is refused, fail. A stale ACK may
get any status, so one that keeps failing for 5 s while the reader waits for room counts as rejected.

Probes test the stream, and not just some connection, since a stream can be left behind on an old one.
A probe asks History for a message after the highest sequence known, which starts as the head at ready.
If there is one and the stream stays silent, the stream is dead, unless its reader is busy. If History is
slow or refuses, a cheap call decides: any answer will do, but failing to connect is not an answer. A
huge message on a slow link also looks like silence, so patience doubles while cuts bring no message.

Fork. FORK_BEGINS sends a last ACK, FORK_PAUSES cancels the stream, and FORK_ENDS opens the next at
once, even after stop. The generation goes on, so marks count and nothing is handed out twice.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from logging import INFO, WARNING

from .._transport.backoff import Backoff
from .._transport.status import ErrorKind, RetryPolicy, classify, failed_to_connect
from ..errors import ChatError, DeadlineExceededError, RpcError, SubscriptionReplacedError, TokenError, UnavailableError
from .events import (
    AckAnswered,
    Acknowledge,
    Backfilled,
    Cancel,
    Command,
    Event,
    Fail,
    Log,
    Notice,
    Open,
    PositionLost,
    Probe,
    ProbeAnswered,
    Question,
    Ready,
    StreamEnded,
)
from .ledger import Ledger

# All times are in seconds.
ACK_INTERVAL = 0.05  # An ACK costs a busy loop about a millisecond.
ACK_INTERVAL_PER_TOPIC = 0.002  # Without this, a message costs ten times as much at 1,000 topics.
ACK_BACKOFF = Backoff(0.02, 1.0)
ACK_REPEAT_INTERVAL = 2.0
FAILING_ACK_LIMIT = 5.0
REJECTED_SILENCE = 30.0
REJECTED_LIMIT = 600.0
PING_RETRY_INTERVAL = 1.0
LONGEST_PATIENCE = 900.0  # Enough for 64 MiB at 100 KB/s.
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
class Rules:
    slug: str
    timeout: float
    probe_interval: float
    reconnect: Backoff
    reconnect_when_replaced: bool = False
    first_timeout: float | None = None
    """How long ``subscribe`` waits for this topic, or ``None`` if ALL_TOPICS found it later."""
    borrowed_position: bool = False
    """The position only serves to read a new topic from its start, until the server's cursor takes over."""


@dataclass
class Stream:
    """What is known about one attempt to subscribe."""

    number: int
    opened_at: float
    reuse_token: bool = False
    ready_at: float = math.inf
    backfilling: bool = False
    head: int | None = None
    head_asked: bool = False
    suspected_at: float = 0.0
    alive_at: float = 0.0

    ack: Acknowledge | None = None
    """The ACK in flight."""
    ack_at: float = 0.0
    """When to look for marks next, or 0 if only a MARKED event will make it look."""
    ack_sent_at: float = 0.0
    ack_failures: int = 0
    ack_failing_since: float = math.inf
    ack_confirmed: bool = False
    flush_to: int = 0
    rejected: Acknowledge | None = None
    fork_ack: Acknowledge | None = None

    probe: Probe | None = None
    """The probe in flight."""
    probe_at: float = math.inf
    question: Question = Question.HEAD


class Machine:
    def __init__(self, rules: Rules, ledger: Ledger, policy: RetryPolicy) -> None:
        self.phase = Phase.BACKOFF
        self.stream = Stream(0, 0.0)
        self.last_error: ChatError | None = None
        # Threads write these three directly, so that a frame costs no event.
        self.frame_at = 0.0
        self.reader_blocked = False
        self.topic_count = 1

        self._rules, self._ledger, self._policy = rules, ledger, policy
        self._deadline = 0.0  # When the phase ends, in all phases but LIVE and ENDED.
        self._failed_streams = 0
        self._patience, self._last_cut_after = 1.0, 0
        self._stopped = self._forking = self._paused = False
        self._blocker, self._blocker_since = 0, math.inf
        self._now, self._wake_at = 0.0, math.inf
        self._commands: list[Command] = []

    def handle(self, event: Event, now: float) -> list[Command]:
        self._now, self._commands = now, []
        if now > self._wake_at + OVERSLEPT:  # The process was suspended, so the silence was our own.
            self.frame_at = now
        if self._ledger.newest > self._last_cut_after:
            self._patience = 1.0
        if self.phase is not Phase.ENDED:
            self._react(event)
        while action := next((action for at, action in self._timers() if at <= now), None):
            action()
        self._warn_of_forgotten_mark()
        self._wake_at = min((at for at, _ in self._timers()), default=math.inf)
        return self._commands

    def next_deadline(self) -> float:
        return self._wake_at

    # What threads ask

    @property
    def delivering(self) -> bool:
        return self.phase is Phase.LIVE or self.phase is Phase.SUSPECT

    @property
    def wants_marks(self) -> bool:
        """Whether a mark needs a MARKED event. If not, a timer or an ACK's answer will find it."""
        return self.delivering and not self.stream.ack and not self.stream.ack_at

    @property
    def settled(self) -> bool:
        """Whether a new stream has had its chance to deliver: a frame has come, or the head's answer has."""
        return self.delivering and bool(self._ledger.first or self.stream.head_asked or self.stream.backfilling)

    def is_stored(self, sequence: int) -> bool:
        """Whether marks up to this sequence need no further ACK."""
        ledger = self._ledger
        if ledger.position is not None and ledger.last_subscription_id is None:
            # Backfilled messages can be acknowledged only if the stream delivers them too.
            return self.settled or ledger.live is None
        # A backfill that waits for room holds up every ACK, so the application must not wait for one.
        return ledger.stored >= sequence or (self.stream.backfilling and self.reader_blocked)

    @property
    def ready_for_fork(self) -> bool:
        if not self.delivering:
            return self.phase is Phase.BACKOFF or self.phase is Phase.ENDED
        if self.stream.fork_ack:
            return self.stream.ack is None
        return self.settled and self.is_stored(self._ledger.ackable)

    # Events

    def _react(self, event: Event) -> None:
        current = self.stream.number
        match event:
            case Ready(number) if number == current:
                self._on_ready()
            case Backfilled(number, up_to) if number == current and self.delivering:
                self._ledger.start_stream(up_to)
                self.stream.backfilling, self.stream.head_asked = False, False
                self._ask(Question.HEAD, self._rules.timeout)
            case StreamEnded(_, RpcError(code="ABORTED")):  # This counts even if we have just cancelled that stream.
                self._lose_stream(self._replaced("another subscriber with the same token took over"))
            case StreamEnded(number, error) if number == current:
                self._lose_stream(error)
            case PositionLost(number, error) if number == current:
                self._on_position_lost(error)
            case AckAnswered(ack, cursor, None):
                self._on_ack_confirmed(ack, cursor)
            case AckAnswered(ack, _, ChatError() as error) if ack == self.stream.ack:
                self._on_ack_failed(ack, error)
            case ProbeAnswered(probe, sequence, error) if probe == self.stream.probe:
                self._on_probe_answered(probe, sequence, error)
            case Notice():
                self._on_notice(event)

    def _on_notice(self, notice: Notice) -> None:
        if notice is Notice.MARKED and self.wants_marks and not self._ledger.due:
            # The mark is behind an unmarked delivery, and many more may follow. Look again later.
            self.stream.ack_at = self._now + self._ack_interval
        elif notice is Notice.FLUSH:
            self.stream.flush_to = self._ledger.marked_up_to
        elif notice is Notice.PROBE_NOW and self.phase is Phase.LIVE:
            self._suspect()
        elif notice is Notice.STOP:
            self._stopped = True
            if self._ledger.live is None:  # A new stream could evict the subscriber that follows this one.
                self._end()
        elif notice is Notice.CLOSE:
            self._end()
        elif notice is Notice.FORK_BEGINS:
            self._forking = True
        elif notice is Notice.FORK_PAUSES:
            self._pause()
        elif notice is Notice.FORK_ENDS:
            self._forking = False

    # Timers

    def _timers(self) -> Iterator[tuple[float, Callable[[], None]]]:
        """Yield all that is scheduled. Each action moves or removes its own timer."""
        stream, ledger = self.stream, self._ledger
        if self.phase is Phase.BACKOFF and not self._forking:
            yield self._deadline, self._open
        elif self.phase is Phase.OPENING:
            yield self._deadline, lambda: self._lose_stream(self.not_ready())
        elif self.phase is Phase.LIVE:
            yield max(self.frame_at, stream.alive_at) + self._rules.probe_interval * self._patience, self._suspect
        elif self.phase is Phase.SUSPECT:
            if self.frame_at > stream.suspected_at:
                yield 0.0, self._trust
            yield self._deadline, self._cut_silent_stream
            if not stream.probe:
                yield stream.probe_at, self._probe
        elif self.phase is Phase.REJECTED:
            yield min(self.frame_at + REJECTED_SILENCE, self._deadline), self._give_up_on_status
            if not stream.ack:
                yield stream.ack_at, self._acknowledge
        if not self.delivering:
            return
        if self._forking and not stream.fork_ack and (ledger.due or (ledger.repeatable and self.ready_for_fork)):
            yield 0.0, self._acknowledge_before_fork
        if stream.ack:
            return
        # A stream that is still repeating a backfill would otherwise be acknowledged without a pause.
        hurry = ledger.stored < stream.flush_to <= ledger.ceiling
        if ledger.due and hurry and not stream.ack_failures:
            yield 0.0, self._acknowledge
        if ledger.due or stream.ack_at:
            yield stream.ack_at, self._acknowledge_if_due
        elif self.reader_blocked and ledger.repeatable:
            yield max(stream.ack_sent_at, stream.ready_at) + ACK_REPEAT_INTERVAL, self._acknowledge

    # Opening and ending streams

    def _open(self) -> None:
        ledger = self._ledger
        self.phase, self.stream = Phase.OPENING, Stream(self.stream.number + 1, self._now, self._paused)
        self._deadline = self._now + max(
            self._rules.timeout, 0 if ledger.generation else self._rules.first_timeout or 0
        )
        after, after_id = ledger.position, ledger.position_id
        if after is not None and ledger.live is not None:
            after, after_id = ledger.newest, ledger.newest_id
        self._commands.append(Open(self.stream.number, after, after_id, self._paused))
        self._paused = False

    def _on_ready(self) -> None:
        ledger, stream = self._ledger, self.stream
        if ledger.live is None:
            ledger.begin()
        ledger.start_stream(ledger.newest, ledger.newest_id)
        self.phase, stream.ready_at, self.frame_at = Phase.LIVE, self._now, self._now
        self._policy.token_accepted()
        stream.backfilling = ledger.position is not None
        if not stream.backfilling:
            self._ask(Question.HEAD, self._rules.timeout)

    def _on_position_lost(self, error: ChatError) -> None:
        if self._rules.borrowed_position:
            self._ledger.end()
            self._ledger.position, self._ledger.position_id = None, ""
            error = UnavailableError(f"the database was restored: {error}")
        self._lose_stream(error)

    def _lose_stream(self, error: ChatError, *, silent: bool = False) -> None:
        """Reconnect after this error, or end."""
        stream, slug = self.stream, self._rules.slug
        was_ready = self._ledger.generation > 0 or self._rules.first_timeout is None
        if isinstance(error, SubscriptionReplacedError):
            transient = self._rules.reconnect_when_replaced
        elif was_ready:
            transient = self._policy.should_retry(error, self._now)
        else:
            transient = classify(error) is ErrorKind.OUTAGE
        if self._stopped and transient:
            self._end()
            return
        self.last_error = error
        if not transient:
            self._end(error)
            return
        healthy = stream.ack_confirmed or (not stream.rejected and self._now - stream.ready_at >= HEALTHY_AFTER)
        self._failed_streams = 0 if healthy else self._failed_streams + 1
        # Streams end in normal operation, so only silence and a lasting outage get a warning.
        alarming = silent or (was_ready and self._failed_streams == FAILED_STREAMS_TO_WARN)
        self._log(WARNING if alarming else INFO, f"reconnecting to {slug!r} after: {error}")
        self._ledger.end()
        self._cancel(Phase.BACKOFF, silent)
        # Time spent waiting in vain for the ready marker counts toward the pause.
        since = stream.opened_at if stream.ready_at == math.inf else self._now
        self._deadline = since + self._rules.reconnect.delay(max(self._failed_streams, 1))

    def _pause(self) -> None:
        if self.phase is Phase.REJECTED:  # Closing the connection hides the status, so assume the worst.
            self._lose_stream(self._replaced("an ACK was rejected during a fork, so another stream may own"))
        elif self.phase is not Phase.BACKOFF:
            self._cancel(Phase.BACKOFF)
            self._ledger.start_stream(self._ledger.newest, self._ledger.newest_id)
            self._deadline, self._paused = 0.0, True

    def _end(self, error: ChatError | None = None) -> None:
        self._ledger.end()
        self._cancel(Phase.ENDED)
        if error:
            self._commands.append(Fail(error))

    def _cancel(self, phase: Phase, silent: bool = False) -> None:
        # The number moves on, so that late events of the cancelled stream are ignored.
        self.phase, self.stream = phase, Stream(self.stream.number + 1, self._now)
        self._commands.append(Cancel(silent))

    def not_ready(self) -> ChatError:
        return DeadlineExceededError(f"the server did not confirm the subscription to {self._rules.slug!r} in time")

    def _replaced(self, reason: str) -> ChatError:
        return SubscriptionReplacedError(f"{reason} {self._rules.slug!r}; run one subscriber for each token and topic")

    # ACKs

    @property
    def _ack_interval(self) -> float:
        return max(ACK_INTERVAL, ACK_INTERVAL_PER_TOPIC * self.topic_count)

    def _acknowledge_if_due(self) -> None:
        self._ledger.forget_settled()
        self.stream.ack_at = 0.0
        if self._ledger.due or self.stream.ack_failures:
            self._acknowledge()

    def _acknowledge(self) -> None:
        stream, ledger = self.stream, self._ledger
        sequence, subscription_id = ledger.due or ledger.repeatable, ledger.subscription_id
        if stream.rejected:
            sequence, subscription_id = stream.rejected.sequence, stream.rejected.subscription_id
        deadline = self._now + self._rules.timeout
        stream.ack = Acknowledge(stream.number, sequence, subscription_id, deadline, self._forking)
        stream.ack_sent_at, stream.ack_at = self._now, self._now + self._ack_interval
        self._commands.append(stream.ack)

    def _acknowledge_before_fork(self) -> None:
        """This does not wait for the ACK in flight, whose token provider may be the one that is forking."""
        self._acknowledge()
        self.stream.fork_ack = self.stream.ack

    def _on_ack_confirmed(self, ack: Acknowledge, cursor: int) -> None:
        stream, ledger = self.stream, self._ledger
        if ack.subscription_id == ledger.last_subscription_id:  # A newer stream's first frame is the better witness.
            ledger.confirm(cursor)
        if ack != stream.ack:
            return
        stream.ack, stream.ack_failures, stream.ack_failing_since = None, 0, math.inf
        self._policy.token_accepted()
        if stream.rejected:
            self._lose_stream(UnavailableError("the server rejected an ACK, and then accepted it"))
            return
        stream.ack_confirmed = True
        if self._rules.borrowed_position and cursor >= ledger.ackable:
            ledger.position, ledger.position_id = None, ""

    def _on_ack_failed(self, ack: Acknowledge, error: ChatError) -> None:
        stream = self.stream
        self.last_error, stream.ack = error, None
        stream.ack_failures += 1
        stream.ack_failing_since = min(stream.ack_failing_since, self._now)
        stream.ack_at = self._now + ACK_BACKOFF.delay(stream.ack_failures)
        level = WARNING if stream.ack_failures == FAILED_ACKS_TO_WARN else INFO
        self._log(level, f"an ACK for {self._rules.slug!r} failed: {error}")
        if isinstance(error, TokenError):
            return  # Nothing was sent.
        transient = self._policy.should_retry(error, self._now)
        if stream.rejected:
            if not transient and classify(error) is ErrorKind.AUTHENTICATION and not stream.probe:
                self._ask(Question.PING, self._rules.timeout)  # A stale ACK may get this code too.
        elif not transient or (self.reader_blocked and self._now - stream.ack_failing_since >= FAILING_ACK_LIMIT):
            self._ledger.end()
            self.phase, self._deadline, self.frame_at = Phase.REJECTED, self._now + REJECTED_LIMIT, self._now
            stream.rejected, stream.probe = ack, None

    def _give_up_on_status(self) -> None:
        self._log(WARNING, f"the server keeps rejecting an ACK for {self._rules.slug!r}, so messages will be replayed")
        self._lose_stream(UnavailableError(f"the server rejected an ACK: {self.last_error}"))

    def _warn_of_forgotten_mark(self) -> None:
        blocker = next(iter(self._ledger.unmarked), 0)
        if blocker and blocker != self._blocker:
            self._blocker, self._blocker_since = blocker, self._now
        elif blocker and self._now - self._blocker_since >= UNMARKED_WARNING_AFTER:
            self._blocker_since = math.inf
            self._log(
                WARNING,
                f"sequence {blocker} of topic {self._rules.slug!r} was handed out five minutes ago and is not marked. "
                "The cursor cannot pass it, so everything after it will be replayed.",
            )

    # Probes

    def _suspect(self) -> None:
        stream, ledger = self.stream, self._ledger
        if ledger.first and ledger.seam_id and not ledger.joined:
            self._lose_stream(UnavailableError("the stream did not resume where the last one left off"))
            return
        self.phase, stream.suspected_at, stream.probe, stream.probe_at = Phase.SUSPECT, self._now, None, self._now
        stream.question = Question.NEXT if ledger.first or stream.head is not None else Question.HEAD
        self._deadline = self._now + self._rules.timeout * self._patience

    def _probe(self) -> None:
        left = self._deadline - self._now
        question = self.stream.question
        self._ask(question, left if question is Question.PING else left / 2)  # History leaves time for a ping.

    def _ask(self, question: Question, timeout: float) -> None:
        stream, ledger = self.stream, self._ledger
        after = max(ledger.newest, ledger.seam, ledger.first or stream.head or 0)
        if not ledger.joined and ledger.ceiling:  # The stream has yet to repeat the rest of the backfill.
            after = ledger.ceiling
        reuse_token = stream.reuse_token and self.phase is Phase.LIVE  # Only the head is asked for while LIVE.
        stream.probe = Probe(stream.number, question, after, self._now + timeout, reuse_token)
        self._commands.append(stream.probe)

    def _on_probe_answered(self, probe: Probe, sequence: int, error: ChatError | None) -> None:
        stream = self.stream
        stream.probe, stream.head_asked = None, True
        if error is None:
            self._policy.token_accepted()
            if probe.question is Question.HEAD:
                stream.head = sequence
        if self.phase is Phase.REJECTED and error and classify(error) is ErrorKind.AUTHENTICATION:
            if not self._policy.should_retry(error, self._now):
                self._lose_stream(error)
        elif self.phase is not Phase.SUSPECT:
            return
        elif error and probe.question is not Question.PING:
            stream.question = Question.PING
        elif error and (failed_to_connect(error) or self._timed_out(probe, error)):
            stream.probe_at = self._now + PING_RETRY_INTERVAL
        elif probe.question is Question.NEXT and sequence and not (self.reader_blocked or stream.backfilling):
            stream.probe_at = self._now + self._rules.probe_interval * self._patience
        else:
            if probe.question is Question.NEXT and not sequence:
                self._patience, self._ledger.awaiting_replay = 1.0, {}
            stream.alive_at = self._now
            self._trust()

    def _timed_out(self, probe: Probe, error: ChatError) -> bool:
        """A DEADLINE_EXCEEDED that comes early is the server's own, and so is an answer."""
        return isinstance(error, DeadlineExceededError) and self._now > probe.deadline - 0.1 * self._rules.timeout

    def _trust(self) -> None:
        self.phase, self.stream.probe = Phase.LIVE, None

    def _cut_silent_stream(self) -> None:
        self._last_cut_after = max(self._last_cut_after, self._ledger.newest)
        cap = LONGEST_PATIENCE / (self._rules.probe_interval + self._rules.timeout)
        self._patience = max(min(2 * self._patience, cap), 1.0)
        self._lose_stream(UnavailableError("the connection went silent"), silent=True)

    def _log(self, level: int, text: str) -> None:
        self._commands.append(Log(level, text))
