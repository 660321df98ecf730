"""How one topic tells a quiet stream from a dead one. This belongs to the machine, and has no threads, gRPC or clock.

When a connection dies silently, gRPC waits on the stream for ever. So after ``probe_interval`` without a frame, the
stream is *suspect*, and has the client's timeout to be cleared. A frame clears it, and so can a probe:

- The probe asks History whether there is a message that the stream should have delivered. A call that merely succeeds
  would prove too little, since it may take a new connection while the stream is left on a dead one.
- If there is no such message, the stream is cleared. If there is one, the stream stays suspect, unless its reader is
  *busy*: blocked by a full queue, or backfilling.
- If History is slow or refuses, a cheap call decides. Any answer from the server clears the stream, even an error. A
  timeout or a failure to connect does not.
- If that answer shows that the service is failing, as when its database is down, the stream stays open. The topic
  counts as disconnected until the next frame or good probe.

A huge message on a slow link also looks like silence, and would be cut off on every new stream. So the waits double
each time that a silent stream is dropped, until a new message gets through. That factor is the *patience*.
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
        self._patience = 1.0  # It multiplies both the interval and the timeout.
        self._handed_out_before_silence = 0  # The furthest that a dropped stream got. A replay up to there is not new.
        self.start_stream(0)

    def start_stream(self, stream: int) -> None:
        """Forget the last stream's probes. The patience stays."""
        self.in_flight: Probe | None = None
        """The probe whose answer the machine wants. Setting this to ``None`` makes it ignore that answer."""
        self.head: int | None = None
        """The topic's newest sequence when the stream began, once History has told it."""
        self.head_answered = False
        """Whether the probe for the head, or a later one, has had an answer. An error counts as one."""
        self.suspected_at = 0.0
        self.alive_at = 0.0
        """When a probe last found the stream alive."""
        self.outage_at = 0.0
        """When a probe last found the stream alive but the service failing. The next good probe resets it to 0."""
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
        """Whether to probe early, as ``drain`` requests. While the service is failing, allow one probe a second."""
        return now >= self.outage_at + _RETRY_INTERVAL

    def suspect(self, now: float) -> float:
        """Begin to test the stream, and return the time by which it must be cleared."""
        self.in_flight = None
        self.suspected_at = now
        self.next_at = now
        # To look for a withheld message, the probe needs a sequence to start from. Without one, find the head first.
        knows_a_sequence = self._ledger.stream_first or self.head is not None
        self._next_kind = ProbeKind.NEXT if knows_a_sequence else ProbeKind.HEAD
        return now + self._timeout * self._patience

    def probe_head(self, now: float, *, reuse_token: bool, reader_busy: bool) -> Probe:
        """Return a new stream's first probe. Later probes look for messages beyond the head that it finds."""
        self.head_answered = False
        return self._new_probe(ProbeKind.HEAD, now + self._timeout, reuse_token, reader_busy)

    def ping(self, now: float) -> Probe:
        """Return a cheap call, with which the machine finds out whether the server takes the token."""
        return self._new_probe(ProbeKind.PING, now + self._timeout, reuse_token=False, reader_busy=False)

    def probe_suspect(self, now: float, deadline: float, *, reader_busy: bool) -> Probe:
        """Return the next probe for a suspect stream."""
        if self._next_kind is not ProbeKind.PING:
            # Give History half of the time. If it is slow, the other half is left for the cheap call.
            deadline = (now + deadline) / 2
        return self._new_probe(self._next_kind, deadline, reuse_token=False, reader_busy=reader_busy)

    def _new_probe(self, kind: ProbeKind, deadline: float, reuse_token: bool, reader_busy: bool) -> Probe:
        ledger = self._ledger
        # Choose the sequence after which any message should have come from the stream. While the stream is repeating a
        # backfill, that is as far as it has got.
        if ledger.ceiling and not ledger.reached_seam:
            after = ledger.ceiling
        else:
            # Before the first frame, the cursor may be at the head, so only a message beyond the head is overdue. Once
            # the stream has delivered, every later message is.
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
            # There is a message that the stream has not delivered. It stays suspect until a frame comes, and is dropped
            # if its time runs out first.
            self.next_at = now + self._interval * self._patience
            return False

        if probe.kind is ProbeKind.NEXT and not sequence:
            # The stream has nothing to deliver. So no huge message is on its way, and no replay is still to come.
            self._patience = 1.0
            self._ledger.expect_no_replay()
        failing = error and classify(error) in (ErrorKind.OUTAGE, ErrorKind.AMBIGUOUS)
        self.outage_at = now if failing else 0.0
        self.alive_at = now
        return True

    def _timed_out(self, probe: Probe, error: ChatError, now: float) -> bool:
        """Whether our own deadline has passed. An early DEADLINE_EXCEEDED came from the server, so it is an answer."""
        return isinstance(error, DeadlineExceededError) and now > probe.deadline - 0.1 * self._timeout

    def on_stream_dropped(self) -> None:
        """Give the next stream twice as long as the silent one. Call this before the ledger ends the generation."""
        self._handed_out_before_silence = max(self._handed_out_before_silence, self._ledger.last_handed_out)
        limit = _LONGEST_SILENCE / (self._interval + self._timeout)
        self._patience = max(min(2 * self._patience, limit), 1.0)
