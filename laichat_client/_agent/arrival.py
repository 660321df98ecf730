"""A delivery, together with what the dispatcher has found out about it for the schedule and the filters."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from .._subscription import Delivery


class Arrival(NamedTuple):
    delivery: Delivery
    generation: int
    """The generation of its topic in which it was delivered. A reconnect begins the next one."""
    arrived_at: float
    """When the dispatcher would have taken it, if flow control had not held it back.

    ``max_age`` is measured up to this time, so a message does not grow too old just because the agent is busy.
    """
    taken_at: float
    """When the dispatcher did take it. Names that the agent has read since then are fresh enough for its mentions."""
    order_key: Hashable
    """Messages of one topic with the same key are handled in order."""
    is_task: bool
    """Whether another agent has delegated it to this one."""
