"""Telling a drained topic from a slow or broken connection."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from ..delivery import Delivery
from ..errors import UnavailableError
from ..frames import sequence_in
from .state import State

_CHECK_INTERVAL = 0.05


def next_up_to(state: State, take: Callable[[float], Delivery | None], head: int, idle: float) -> Delivery | None:
    """Return the next delivery through ``take``, or ``None`` when the topic is drained up to ``head``."""
    timeout = state.transport.timeout
    began = connected_at = monotonic()
    with state.lock:
        while not state.stopped:
            if state.inbox.queue:
                if sequence_in(state.inbox.queue[0]) > head:
                    return None
                if delivery := take(monotonic()):
                    return delivery
                state.arrivals.wait(_CHECK_INTERVAL)
                continue
            state.raise_failure()
            if state.ledger.newest >= head:
                return None
            now = monotonic()
            if stream := state.live_stream():
                connected_at = now
                quiet_at = max(stream.frame_at, began) + idle
                # Once the backlog has begun, the head is sure to follow, however slow the link.
                if stream.probe_passed_at >= quiet_at and not state.ledger.newest:
                    return None
                if stream.probe_wanted_at != quiet_at:
                    stream.probe_wanted_at = quiet_at
                    state.chores.notify_all()
            # The second limit is for streams that keep failing before they have been quiet for long enough.
            if now > min(connected_at + timeout, began + 2 * (idle + timeout)):
                raise UnavailableError(
                    f"cannot tell whether {state.name!r} is drained: {state.last_error or 'it stalled'}"
                )
            state.arrivals.wait(_CHECK_INTERVAL)
    return None
