"""When one topic sends an ACK. This belongs to the machine, and has no threads, gRPC or clock.

- One ACK is in flight at a time.
- The first mark after a quiet time is sent at once. Later ones wait for the ACK interval, unless a flush is waiting.
- An ACK that fails is sent again for the same stream, after a growing pause.
- While the queue is full, the reader is blocked, and cannot see that a takeover has ended its stream. So the last ACK
  is repeated every 2 s. If another subscriber has taken over, the server rejects it.

``stream_calls`` tries each ACK on the client's shared connection, and if that fails, on the stream's own. HAProxy holds
the second answer back for as long as the reader is blocked. That leads to two more rules:

- While the reader is blocked, the second try is **brief**. If no answer comes soon, the first try's error counts.
- A server is **sticky** if it refused the last confirmed ACK on the shared connection. Only the replica that serves the
  stream takes its ACKs. So the second try is never brief, and a timeout there is no sign of a takeover.
"""

from __future__ import annotations

import math

from ..._transport.backoff import Backoff
from ...errors import DeadlineExceededError
from .events import AckAnswered, Acknowledge
from .ledger import Ledger

# All times are in seconds.
_INTERVAL = 0.05  # An ACK costs a busy loop about a millisecond.
# Each topic sends its own ACKs. With a fixed interval, a message would cost ten times as much at 1,000 topics.
_INTERVAL_PER_TOPIC = 0.002
_BACKOFF = Backoff(0.02, 1.0)
_REPEAT_INTERVAL = 2.0


def _interval(topic_count: int) -> float:
    return max(_INTERVAL, _INTERVAL_PER_TOPIC * topic_count)


class Acks:
    def __init__(self, ledger: Ledger, timeout: float) -> None:
        self._ledger = ledger
        self._timeout = timeout
        self._sticky = False  # This describes the server, so `start_stream` does not reset it.
        self.start_stream(0)

    def start_stream(self, stream: int) -> None:
        """Forget the last stream's ACKs."""
        self.in_flight: Acknowledge | None = None
        self.rejected: Acknowledge | None = None
        """The ACK that the server has rejected. From then on, only that one is repeated."""
        self.sent_for_fork = False
        """Whether this stream has sent its last ACK before a fork."""
        self.ever_confirmed = False
        """Whether this stream has had an ACK confirmed, which shows that it was healthy."""
        self.failures = 0
        """How many ACKs in a row have failed."""
        self.failing_since = math.inf
        """Since when ACKs have failed in a way that a takeover could explain."""
        self._stream = stream
        # When to look at the ledger for new marks, or to repeat a failed ACK. At 0 there is no such timer, and the next
        # mark has to wake the machine with MARKED.
        self._look_at = 0.0
        self._sent_at = 0.0
        self._flush_to = 0  # The goal of the latest flush.

    @property
    def idle(self) -> bool:
        """Whether neither a timer nor an answer is coming, so that a new mark would go unnoticed."""
        return not self.in_flight and not self._look_at

    def on_marked(self, now: float, topic_count: int) -> None:
        if self.idle and not self._ledger.due:
            # Nothing can be acknowledged, as when the mark lies behind an unmarked delivery. Many such marks may
            # follow, and each would wake a thread. Set a timer instead.
            self._look_at = now + _interval(topic_count)

    def on_flush(self) -> None:
        self._flush_to = self._ledger.marked_up_to

    def next_deadline(self, ready_at: float, reader_blocked: bool) -> float:
        """Return when to call ``on_deadline``: 0 for at once, and infinity for never.

        :param ready_at: When the stream became ready.
        """
        ledger = self._ledger
        if self.in_flight:
            return math.inf
        # Skip the interval for a flush, but only if this stream can acknowledge the flush's goal. While the stream is
        # still repeating a backfill it cannot, and every few frames would cause an ACK.
        flush_waits = ledger.stored < self._flush_to <= ledger.ceiling
        if ledger.due and flush_waits and not self.failures:
            return 0.0
        # With marks to send and no timer, `_look_at` is 0. So the first mark after a quiet time goes at once.
        if ledger.due or self._look_at:
            return self._look_at
        if reader_blocked and ledger.repeatable:
            return max(self._sent_at, ready_at) + _REPEAT_INTERVAL
        return math.inf

    def on_deadline(self) -> bool:
        """Return whether to send an ACK now."""
        self._ledger.forget_past_messages()
        # The timer was set for one of three things: to repeat a failed ACK, to repeat the last ACK for a blocked
        # reader, or to look for new marks. The first two always send. The third sends only if there are marks.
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
        """Return the last ACK before a fork, even if another is in flight.

        That other ACK may be in the token provider, and the provider may be what is forking. It could then not finish
        before the fork does.
        """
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
        # A sticky server's answer comes on the stream's connection, where a proxy may hold it behind the unread stream.
        # So this timeout says nothing about a takeover, and must not count toward one.
        held_back = self._sticky and answer.shared_refused and isinstance(answer.error, DeadlineExceededError)
        self.failing_since = math.inf if held_back else min(self.failing_since, now)
        self._look_at = now + _BACKOFF.delay(self.failures)
