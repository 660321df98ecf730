"""The keywords of ``Client.subscribe``, with their defaults and checks."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from ... import _arguments as checks
from ..._transport.backoff import Backoff, require_backoff
from ...models import Topic


class AllTopics(enum.Enum):
    """The type of ``ALL_TOPICS``, which stands for every topic, including those that are created later."""

    ALL_TOPICS = enum.auto()

    def __repr__(self) -> str:
        return self.name


ALL_TOPICS: Final = AllTopics.ALL_TOPICS
Position: TypeAlias = int | Callable[[Topic], int]

_RECONNECT = Backoff(initial=0.1, maximum=10.0)
CURE_FOR_A_TIME = "client.history(topic, since=...) finds the messages from a time on, with their sequences"


@dataclass(eq=False, repr=False)
class SubscriptionOptions:
    after: Position = checks.NOT_GIVEN
    remember_marks: bool = False
    max_queued: int = 1000
    max_queued_bytes: int = 64 << 20
    reconnect: Backoff = _RECONNECT
    reconnect_when_replaced: bool = False
    probe_interval: float = 15.0

    def __post_init__(self) -> None:
        if self.after is None:
            raise ValueError("after=None is not a position; use after=0 for the beginning, or leave it out")
        if self.after is not checks.NOT_GIVEN and not callable(self.after):
            checks.sequence("after", self.after, CURE_FOR_A_TIME)
        checks.flag("remember_marks", self.remember_marks)
        checks.integer("max_queued", self.max_queued, least=1)
        checks.integer("max_queued_bytes", self.max_queued_bytes, least=1)
        require_backoff("reconnect", self.reconnect)
        checks.flag("reconnect_when_replaced", self.reconnect_when_replaced)
        self.probe_interval = checks.seconds("probe_interval", self.probe_interval, zero=False)

    def check_for_group(self) -> None:
        if isinstance(self.after, int) and self.after:
            raise ValueError("with a list of topics, after must be 0 or a function that gives each topic's position")
