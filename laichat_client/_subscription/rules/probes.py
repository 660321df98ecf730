"""How one topic tells a quiet stream from a dead one. A part of the state machine: no threads, gRPC or clock.

- A probe tests the stream, and not just some connection, since a stream can be left behind on an old one.
  It asks History for a message after the highest sequence known, which starts as the head at ready.
- If there is none, the stream is alive. If there is one and the stream stays silent, it is dead, unless
  its reader is busy.
- If History is slow or refuses, a cheap call decides. Any answer will do, but failing to connect is no answer.
- If that answer is a failure of the service, as when its database is down, the stream stays open. The topic
  counts as disconnected until the next frame or good probe.
- A huge message on a slow link also looks like silence. So the waits double while new streams bring no
  new message.
"""

from __future__ import annotations

import math

from ..._transport.status import ErrorKind, classify, failed_to_connect
from ...errors import ChatError, DeadlineExceededError
from .events import Probe, ProbeAnswered, ProbeKind
from .ledger import Ledger

# All times are in seconds.
_RETRY_INTERVAL = 1.0
_LONGEST_SILENCE = 900.0  # Enough for 64 MiB at 100 KB/s.


class Probes:
    def __init__(self, ledger: Ledger, interval: float, timeout: float) -> None:
        self._ledger = ledger
        self._interval = interval
        self._timeout = timeout
        self._patience = 1.0  # It multiplies the interval and the timeout, and doubles with each cut.
        self._handed_out_before_silence = 0
        self.start_stream(0)

    def start_stream(self, stream: int) -> None:
        """Forget all but the patience."""
        self.in_flight: Probe | None = None
        self.head: int | None = None
        """The topic's newest sequence when the stream began, once History has told it."""
        self.head_answered = False
        """Whether that question has had an answer, even a bad one."""
        self.suspected_at = 0.0
        self.alive_at = 0.0
        """When a probe last found the stream alive."""
        self.outage_at = 0.0
        """The same, if that probe also found the service failing. Otherwise 0."""
        self.next_at = math.inf
        """When to probe a suspect stream next."""
        self._stream = stream
        self._next_kind = ProbeKind.HEAD

    def reset_patience_after_new_message(self) -> None:
        """Go back to the usual waits once a message has got through that no earlier stream brought."""
        if self._ledger.last_handed_out > self._handed_out_before_silence:
            self._patience = 1.0

    def suspect_at(self, frame_at: float) -> float:
        """Return when a stream that stays silent is to be tested."""
        return max(frame_at, self.alive_at) + self._interval * self._patience

    def may_hurry(self, now: float) -> bool:
        """Whether to probe ahead of time on request. A failing service must not be hammered."""
        return now >= self.outage_at + _RETRY_INTERVAL

    def suspect(self, now: float) -> float:
        """Begin to test the stream, and return by when it must have passed."""
        self.in_flight = None
        self.suspected_at = now
        self.next_at = now
        knows_a_sequence = self._ledger.stream_first or self.head is not None
        self._next_kind = ProbeKind.NEXT if knows_a_sequence else ProbeKind.HEAD
        return now + self._timeout * self._patience

    def probe_head(self, now: float, *, reuse_token: bool, reader_busy: bool) -> Probe:
        self.head_answered = False
        return self._send(ProbeKind.HEAD, now + self._timeout, reuse_token, reader_busy)

    def ping(self, now: float) -> Probe:
        return self._send(ProbeKind.PING, now + self._timeout, reuse_token=False, reader_busy=False)

    def probe_suspect(self, now: float, deadline: float, *, reader_busy: bool) -> Probe:
        if self._next_kind is not ProbeKind.PING:
            deadline = (now + deadline) / 2  # History must leave time for a cheap call.
        return self._send(self._next_kind, deadline, reuse_token=False, reader_busy=reader_busy)

    def _send(self, kind: ProbeKind, deadline: float, reuse_token: bool, reader_busy: bool) -> Probe:
        ledger = self._ledger
        if ledger.ceiling and not ledger.reached_seam:  # The stream has yet to repeat the rest of the backfill.
            after = ledger.ceiling
        else:  # Once the stream has delivered, it must also deliver all that lies between there and the head.
            after = max(ledger.last_handed_out, ledger.seam, ledger.stream_first or self.head or 0)
        self.in_flight = Probe(self._stream, kind, after, deadline, reuse_token, shared=reader_busy)
        return self.in_flight

    def on_answered(self, answer: ProbeAnswered) -> None:
        self.in_flight = None
        self.head_answered = True
        if answer.error is None:
            self.outage_at = 0.0
            if answer.probe.kind is ProbeKind.HEAD:
                self.head = answer.sequence

    def judge(self, answer: ProbeAnswered, now: float, *, reader_busy: bool) -> bool:
        """Return whether an answer clears a suspect stream. If it does not, plan the next probe."""
        probe, sequence, error = answer
        if error and probe.kind is not ProbeKind.PING:
            self._next_kind = ProbeKind.PING
            return False
        if error and (failed_to_connect(error) or self._timed_out(probe, error, now)):
            self.next_at = now + _RETRY_INTERVAL
            return False
        if probe.kind is ProbeKind.NEXT and sequence and not reader_busy:
            # The stream withholds a message. It stays suspect until a frame comes, or is cut at its deadline.
            self.next_at = now + self._interval * self._patience
            return False

        if probe.kind is ProbeKind.NEXT and not sequence:  # Nothing is on its way, neither large nor replayed.
            self._patience = 1.0
            self._ledger.expect_no_replay()
        failing = error and classify(error) in (ErrorKind.OUTAGE, ErrorKind.AMBIGUOUS)
        self.outage_at = now if failing else 0.0
        self.alive_at = now
        return True

    def _timed_out(self, probe: Probe, error: ChatError, now: float) -> bool:
        """A DEADLINE_EXCEEDED that comes early is the server's own, and so is an answer."""
        return isinstance(error, DeadlineExceededError) and now > probe.deadline - 0.1 * self._timeout

    def on_stream_dropped(self) -> None:
        """Give the next stream more time than the one that was found silent."""
        self._handed_out_before_silence = max(self._handed_out_before_silence, self._ledger.last_handed_out)
        limit = _LONGEST_SILENCE / (self._interval + self._timeout)
        self._patience = max(min(2 * self._patience, limit), 1.0)
