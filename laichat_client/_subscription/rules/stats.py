"""What ``stats()`` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...errors import ChatError


@dataclass(frozen=True)
class SubscriptionStats:
    """A snapshot of one topic's subscription."""

    connected: bool
    """Whether a ready stream is delivering now. It is also false while a probe finds the service failing."""
    generation: int
    """How many times it has connected. The new stream after a fork does not count."""
    queued: int
    """Deliveries that wait to be handed out."""
    unmarked: int
    """Deliveries of this stream that are not marked, the queued ones included."""
    acked_sequence: int
    """The cursor that the server last confirmed; 0 before the first ACK."""
    blocking_sequence: int | None
    """The oldest unmarked delivery, which the cursor cannot pass."""
    last_error: ChatError | None
    """The latest failure of a stream, an ACK or the service, even if the subscription has recovered."""
    lag: float = 0.0
    """The age in seconds of the oldest unmarked message that was received, or 0.0. An outage does not reset it."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {**vars(self), "last_error": str(self.last_error) if self.last_error else None}
