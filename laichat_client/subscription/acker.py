"""The ACK thread: it acknowledges, probes a silent stream and cuts a dead one. ``stream`` says when."""

from __future__ import annotations

import logging
import math
from time import monotonic

from .._proto import chat_pb2 as pb
from .._proto import rpc
from ..connection import STREAM_WINDOW_BYTES
from ..errors import ChatError, DeadlineExceededError, RpcError, TokenError, UnavailableError
from ..history import newest_sequence
from .state import State
from .stream import ACK_INTERVAL, OWNERSHIP_INTERVAL, Chore, Stream

log = logging.getLogger(__package__)

_READ_AHEAD_BYTES = STREAM_WINDOW_BYTES * 3 // 2  # A status can be more than a window behind.
_LONGEST_IDLE = 15.0  # Handing out wakes nobody, so this is how late a forgotten mark may be noticed.
_FAILED_ACKS_TO_WARN = 8


class Acker:
    def __init__(self, state: State) -> None:
        self._state = state

    def run(self) -> None:
        """Return when the subscription has ended."""
        try:
            while not self._state.ended:
                self._step()
        except BaseException as error:
            self._state.crash(error)

    def _step(self) -> None:
        """Do the chore that is due, or else wait until one may be."""
        state = self._state
        with state.lock:
            now, stream, origin, sequence = monotonic(), state.stream, state.origin, state.ledger.due
            due_at, chore = math.inf, Chore.NONE
            if stream:
                if not sequence and state.inbox.is_blocked and now - stream.answered_at > OWNERSHIP_INTERVAL:
                    sequence = state.ledger.repeatable
                due_at, chore = stream.next_chore(ack_due=bool(sequence), flushing=bool(state.flushes))
            blocker = state.ledger.blocking
            overdue = state.reminders.is_overdue(blocker, now)
            if due_at > now and not overdue and not state.ended:
                self._wait(stream, now, due_at)
        if overdue:
            log.warning(
                "sequence %s of topic %r was handed out five minutes ago and is not marked. "
                "The cursor cannot pass it, so all that follows will be replayed.",
                blocker,
                state.name,
            )
        if stream is None or due_at > now:
            return
        if chore is Chore.ACKNOWLEDGE:
            self._acknowledge(stream, origin.subscription_id, sequence)
        elif chore is Chore.PROBE:
            self._probe(stream)
        elif chore is Chore.READ_HEAD:
            self._read_head(stream)
        elif chore is Chore.CUT:
            self._cut(stream, self._rejected(stream.rejection) if stream.rejection else state.not_ready())

    def _wait(self, stream: Stream | None, now: float, due_at: float) -> None:
        state = self._state
        if stream and now < stream.ack_at:
            state.chores.wait(min(due_at, stream.ack_at) - now)  # Marks gather, and do not wake this thread.
            return
        state.acker_idle = True
        state.chores.wait(min(due_at - now, OWNERSHIP_INTERVAL if state.inbox.queue else _LONGEST_IDLE))
        woken_by_mark, state.acker_idle = not state.acker_idle, False
        if stream:
            stream.woke(monotonic(), due_at)
            if woken_by_mark and not state.ledger.due:
                # The mark was behind an unmarked delivery, and many more such may follow.
                stream.ack_at = monotonic() + ACK_INTERVAL

    def _acknowledge(self, stream: Stream, subscription_id: str, sequence: int) -> None:
        state, now = self._state, monotonic()
        request = pb.AcknowledgeRequest(
            topic_id=state.topic_id, last_ack_sequence=sequence, subscription_id=subscription_id
        )
        stream.ack_at = now + ACK_INTERVAL
        try:
            cursor = stream.connection.call(rpc.Acknowledge, request, stream.ack_deadline(now)).last_ack_sequence
            if cursor < sequence:
                raise RpcError(f"the server answered the ACK of {sequence} with the cursor {cursor}", "INTERNAL")
        except ChatError as error:
            self._ack_failed(stream, error.with_traceback(None))
            return
        with state.lock:
            stream.ack_passed(monotonic())
            state.tolerance.token_accepted()
            state.ledger.confirm(stream.generation, cursor)
            state.inbox.restore_bounds()
            state.changed.notify_all()

    def _ack_failed(self, stream: Stream, error: ChatError) -> None:
        state = self._state
        with state.lock:
            if stream is not state.live_stream():
                return
            now, state.last_error = monotonic(), error
            if state.tolerance.is_transient(error, now):
                stream.ack_failed(now)
                if stream.ack_failures > 1 and not isinstance(error, TokenError):
                    # A stale subscription id may get any code. If ABORTED waits behind unread
                    # backlog, reading ahead finds it; if not, nothing is lost.
                    state.inbox.read_ahead(_READ_AHEAD_BYTES)
                    state.origin.replaying = False
            else:
                # Probably replaced. Reconnecting would evict the newcomer, so wait for the status.
                stream.rejection, stream.frame_at = error, now
                state.end_generation()
        level = logging.WARNING if stream.ack_failures == _FAILED_ACKS_TO_WARN else logging.INFO
        log.log(level, "an ACK for %r failed: %s", state.name, error)

    def _rejected(self, rejection: ChatError) -> ChatError:
        log.warning("an ACK for %r was rejected, so messages will be replayed: %s", self._state.name, rejection)
        return UnavailableError(f"the server rejected an ACK: {rejection}")

    def _read_head(self, stream: Stream) -> None:
        stream.probe_sent_at = now = monotonic()
        try:
            stream.head = newest_sequence(stream.connection.call, self._state.topic_id, now + stream.timeout)
        except ChatError as error:
            if isinstance(error, RpcError) and error.code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
                stream.head = 0  # A new stream would be refused too, so it can evict nobody.

    def _probe(self, stream: Stream) -> None:
        state = self._state
        stream.probe_sent_at = sent_at = monotonic()
        deadline = stream.probe_deadline(sent_at)
        passed = silent = False
        try:
            stream.connection.call(rpc.GetTopic, pb.GetTopicRequest(id=state.topic_id), deadline)
            passed = True
        except ChatError as error:
            # Any answer proves the connection, even a DEADLINE_EXCEEDED that the server sent early.
            waited_it_out = monotonic() - sent_at > 0.9 * (deadline - sent_at)
            silent = isinstance(error, DeadlineExceededError) and waited_it_out and stream.frame_at < sent_at
        if silent:
            state.transport.distrust()  # What silenced this connection has probably silenced that one.
            self._cut(stream, UnavailableError("the connection went silent"))
            return
        with state.lock:
            stream.answered_at = monotonic()
            if passed:
                stream.probe_passed_at = sent_at
                state.tolerance.token_accepted()

    def _cut(self, stream: Stream, because: ChatError) -> None:
        with self._state.lock:
            stream.cut_because = because
            if stream is self._state.stream:
                self._state.end_generation()  # The reader may be waiting for room in the inbox.
        stream.connection.close()
