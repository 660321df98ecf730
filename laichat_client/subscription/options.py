"""The keywords of ``Client.subscribe``, with their defaults and checks."""

from __future__ import annotations

from dataclasses import dataclass

from .. import checks
from ..retry import Backoff, require_backoff

_RECONNECT = Backoff(initial=0.1, maximum=10.0)


@dataclass(eq=False, repr=False)
class SubscriptionOptions:
    max_queued: int = 1000
    max_queued_bytes: int = 64 << 20
    reconnect: Backoff = _RECONNECT
    reconnect_when_replaced: bool = False
    probe_interval: float = 15.0

    def __post_init__(self) -> None:
        checks.integer("max_queued", self.max_queued, least=1)
        checks.integer("max_queued_bytes", self.max_queued_bytes, least=1)
        checks.seconds("probe_interval", self.probe_interval, zero=False)
        require_backoff("reconnect", self.reconnect)
        if self.reconnect_when_replaced not in (True, False):
            raise TypeError("reconnect_when_replaced must be True or False")
