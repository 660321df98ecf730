"""When a reader thread should let other threads have the GIL, which gRPC passes on twice for each frame."""

from __future__ import annotations

import time

LULL = 0.002
"""A frame that follows this much silence is a lone one."""
FRAMES_BETWEEN_CHECKS = 100
TURN = 0.01
_LONGEST_WAIT = 0.5  # Well below what closing and the search for an ABORTED allow a reader.

_all_turns_end_at = 0.0


def make_way() -> None:
    """After a lone frame: a consumer that wakes to find the GIL taken must sleep and be woken once more."""
    time.sleep(0.0001)


def take_turn(own_turn_ends_at: float) -> float:
    """Wait for this reader's turn at its backlog, and return when that turn ends.

    Readers that all read at once spend their time passing the GIL around. A turn is only a
    reservation of time, so a reader that stalls or dies in its turn blocks nobody, and a race
    between two merely lets them overlap.
    """
    global _all_turns_end_at
    now = time.monotonic()
    if now < own_turn_ends_at:
        return own_turn_ends_at
    begins_at = min(max(now, _all_turns_end_at), now + _LONGEST_WAIT)
    _all_turns_end_at = begins_at + TURN
    if begins_at > now:
        time.sleep(begins_at - now)
    return begins_at + TURN
