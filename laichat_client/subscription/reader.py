"""The reader thread: it feeds the inbox from one stream after another."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import closing
from time import monotonic

from ..errors import OUTAGE_ERRORS, ChatError, ClosedError, RpcError, SubscriptionReplacedError, UnavailableError
from ..frames import Frame, decode, sequence_in
from ..retry import retry_after
from ..transience import worth_retrying
from . import pacing
from .state import State
from .stream import Stream

log = logging.getLogger(__package__)

_FAILED_STREAMS_TO_WARN = 3


class Reader:
    def __init__(self, state: State, first_ready_by: float) -> None:
        self._state = state
        self._first_ready_by = first_ready_by
        self._failed_streams = 0
        self._pause_from = 0.0

    def run(self) -> None:
        """Return when the subscription has ended."""
        state = self._state
        try:
            try:
                ending = self._read_stream()
            except ChatError as error:
                ending = error
            while True:
                # Each healthy stream leaves tenacity, so that the backoff starts over.
                ending = retry_after(ending, self._read_stream, state.options.reconnect, self._reconnects, self._pause)
        except ChatError as error:
            expected = state.stopped and isinstance(error, (ClosedError, *OUTAGE_ERRORS))
            state.end(None if expected else error)
        except BaseException as error:
            state.crash(error)

    def _read_stream(self) -> ChatError:
        """Run one stream. Return why it ended if it had proved healthy, and raise that otherwise."""
        state, timeout = self._state, self._state.transport.timeout
        self._pause_from = monotonic()  # Waiting in vain for the ready marker counts as a pause.
        ready_by = max(self._pause_from + timeout, self._first_ready_by)
        stream = Stream(state.transport.connect(), ready_by, timeout, state.options.probe_interval)
        try:
            with state.lock:
                self._require_wanted()
                state.stream = stream
                state.chores.notify_all()
            with closing(stream.connection.subscribe(state.topic_id)) as frames:
                self._receive(stream, frames)
            ending: ChatError = RpcError("the stream did not begin with the ready marker", "INTERNAL")
        except ChatError as error:
            ending = self._explain(error.with_traceback(None), stream)
        finally:
            stream.connection.close()
        with state.lock:
            state.stream = None
            if not state.stopped:
                state.last_error = ending
            state.end_generation()
        if stream.generation:
            self._pause_from = monotonic()
        if not stream.proved_healthy(monotonic()):
            self._failed_streams += 1
            raise ending
        self._failed_streams = 0
        return ending

    def _receive(self, stream: Stream, frames: Iterator[Frame]) -> None:
        """Read frames until the stream raises its status; return if the first one is no ready marker."""
        if not decode(next(frames)).ready:
            return
        state = self._state
        lock, ledger, inbox = state.lock, state.ledger, state.inbox
        with lock:
            state.begin_generation(stream)
        turn_ends_at = monotonic() + pacing.TURN  # A short backlog waits for nobody.
        for count, frame in enumerate(frames, 1):
            with lock:
                previous, stream.frame_at = stream.frame_at, monotonic()
                if ledger.live == stream.generation:
                    inbox.add(frame)
                elif stream.head is not None and sequence_in(frame) > stream.head:
                    stream.passed_head = True
                    state.chores.notify_all()
            if stream.frame_at - previous > pacing.LULL and state.arrivals.sleepers:
                pacing.make_way()
            if not count % pacing.FRAMES_BETWEEN_CHECKS and state.origin.replaying:
                turn_ends_at = pacing.take_turn(turn_ends_at)

    def _explain(self, error: ChatError, stream: Stream) -> ChatError:
        if isinstance(error, RpcError) and error.code == "ABORTED":
            return SubscriptionReplacedError(
                f"another stream of this consumer took over {self._state.name!r}; "
                "run one subscriber for each consumer and topic"
            )
        return stream.cut_because if stream.cut_because and isinstance(error, UnavailableError) else error

    def _reconnects(self, error: ChatError) -> bool:
        state = self._state
        if state.stopped:
            return False  # A new stream could evict the subscriber that takes over from this one.
        was_ready = state.ledger.generation > 0
        if isinstance(error, SubscriptionReplacedError):
            again = state.options.reconnect_when_replaced
        else:
            again = state.tolerance.is_transient(error, monotonic()) if was_ready else worth_retrying(error)
        if again:
            # Streams end in normal operation, so only an outage gets a warning, and only one.
            outage = was_ready and self._failed_streams == _FAILED_STREAMS_TO_WARN
            log.log(logging.WARNING if outage else logging.INFO, "reconnecting to %r after: %s", state.name, error)
        return again

    def _pause(self, seconds: float) -> None:
        state = self._state
        with state.lock:
            state.changed.wait_for(lambda: state.stopped or state.ended, self._pause_from + seconds - monotonic())
            self._require_wanted()

    def _require_wanted(self) -> None:
        if self._state.stopped or self._state.ended:
            raise ClosedError("the subscription is stopped")
