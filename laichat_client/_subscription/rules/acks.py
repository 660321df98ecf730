"""When one topic sends an ACK. A part of the state machine: no threads, gRPC or clock.

- One ACK is in flight at a time.
- A lone mark is sent at once. Later ones wait for the ACK interval, unless a flush is waiting.
- An ACK that fails is sent again for the same stream, after a growing pause.
- A reader that waits for room cannot see that its stream has been replaced. So the last ACK is then
  repeated every 2 s: it is rejected if another subscriber has taken over.
- An ACK that fails on the shared connection is tried on the stream's. While the reader waits for room,
  HAProxy holds that answer back. So the second try is then **brief**: if no answer comes soon, the first counts.
- A server is **sticky** if it refused the last confirmed ACK on the shared connection. Only the stream's replica
  takes its ACKs, so the second try is never brief, and a timeout there is no sign of a takeover.
"""

from __future__ import annotations

import math

from ..._transport.backoff import Backoff
from ...errors import DeadlineExceededError
from .events import AckAnswered, Acknowledge
from .ledger import Ledger

# All times are in seconds.
_INTERVAL = 0.05  # An ACK costs a busy loop about a millisecond.
_INTERVAL_PER_TOPIC = 0.002  # Without this, a message costs ten times as much at 1,000 topics.
_BACKOFF = Backoff(0.02, 1.0)
_REPEAT_INTERVAL = 2.0


def _interval(topic_count: int) -> float:
    return max(_INTERVAL, _INTERVAL_PER_TOPIC * topic_count)


class Acks:
    def __init__(self, ledger: Ledger, timeout: float) -> None:
        self._ledger = ledger
        self._timeout = timeout
        self._sticky = False  # It outlives a stream, since it describes the server.
        self.start_stream(0)

    def start_stream(self, stream: int) -> None:
        """Forget the last stream's ACKs."""
        self.in_flight: Acknowledge | None = None
        self.rejected: Acknowledge | None = None
        """The ACK that the server has rejected. From then on, only that one is repeated."""
        self.sent_for_fork = False
        self.ever_confirmed = False
        """Whether this stream has had an ACK confirmed, which shows that it was healthy."""
        self.failures = 0
        self.failing_since = math.inf
        """Since when ACKs have failed in a way that a takeover could explain."""
        self._stream = stream
        self._look_at = 0.0  # When to look for marks next, or 0 if only a MARKED event will make it look.
        self._sent_at = 0.0
        self._flush_to = 0

    @property
    def idle(self) -> bool:
        """Whether neither a timer nor an answer is coming, so that a new mark would go unnoticed."""
        return not self.in_flight and not self._look_at

    def on_marked(self, now: float, topic_count: int) -> None:
        if self.idle and not self._ledger.due:
            # The mark is behind an unmarked delivery, and many more may follow. Look again later.
            self._look_at = now + _interval(topic_count)

    def on_flush(self) -> None:
        self._flush_to = self._ledger.marked_up_to

    def next_deadline(self, ready_at: float, reader_blocked: bool) -> float:
        """Return when to call ``on_deadline``."""
        ledger = self._ledger
        if self.in_flight:
            return math.inf
        # Hurry only if this stream can acknowledge the flush's sequence. While it is still repeating a backfill,
        # hurrying would send an ACK for every few frames.
        flush_waits = ledger.stored < self._flush_to <= ledger.ceiling
        if ledger.due and flush_waits and not self.failures:
            return 0.0
        if ledger.due or self._look_at:
            return self._look_at
        if reader_blocked and ledger.repeatable:
            return max(self._sent_at, ready_at) + _REPEAT_INTERVAL
        return math.inf

    def on_deadline(self) -> bool:
        """Return whether to send an ACK now."""
        self._ledger.forget_past_messages()
        # Without a failure to repeat, this timer only looks for marks, and there may be none.
        was_only_looking = self._look_at > 0 and not self.failures
        self._look_at = 0.0
        return bool(self._ledger.due) or not was_only_looking

    def send(self, now: float, topic_count: int, *, forking: bool, reader_blocked: bool) -> Acknowledge:
        """Return the next ACK, and count it as in flight."""
        if self.rejected:
            sequence = self.rejected.sequence
            subscription_id = self.rejected.subscription_id
        else:
            sequence = self._ledger.due or self._ledger.repeatable
            subscription_id = self._ledger.subscription_id
        self.in_flight = Acknowledge(
            self._stream,
            sequence,
            subscription_id,
            deadline=now + self._timeout,
            reuse_token=forking,
            brief=reader_blocked and not self._sticky,
        )
        self._sent_at = now
        self._look_at = now + _interval(topic_count)
        return self.in_flight

    def send_for_fork(self, now: float, topic_count: int, *, reader_blocked: bool) -> Acknowledge:
        """Send the last ACK without waiting for one in flight, whose token provider may be what is forking."""
        self.sent_for_fork = True
        return self.send(now, topic_count, forking=True, reader_blocked=reader_blocked)

    def on_confirmed(self, answer: AckAnswered) -> None:
        self.in_flight = None
        self._sticky = answer.shared_refused
        self.failures = 0
        self.failing_since = math.inf
        if not self.rejected:
            self.ever_confirmed = True

    def on_failed(self, answer: AckAnswered, now: float) -> None:
        self.in_flight = None
        self.failures += 1
        held_back = self._sticky and answer.shared_refused and isinstance(answer.error, DeadlineExceededError)
        self.failing_since = math.inf if held_back else min(self.failing_since, now)
        self._look_at = now + _BACKOFF.delay(self.failures)
