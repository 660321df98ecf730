"""A delivery as the dispatcher passes it on to the schedule and to the filters."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from .._subscription import Delivery


class Arrival(NamedTuple):
    delivery: Delivery
    generation: int
    """Which of its topic's streams delivered it. A reconnect starts the next generation."""
    arrived_at: float
    """When it would have been taken from the subscription, but for flow control. ``max_age`` counts to this."""
    taken_at: float
    """When it was in fact taken."""
    order_key: Hashable
    """Messages of one topic with the same key are handled in order."""
    is_task: bool
    """Whether another agent has delegated it to this one."""
