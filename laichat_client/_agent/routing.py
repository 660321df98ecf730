"""What the application has registered, and which handlers a delivery may go to."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from .._process import event_loop
from .._process.clock import monotonic
from .._subscription import Delivery
from .._transport import checks
from ..models import AuthorType, Message
from .directory import Directory
from .schedule import Job


class Kind(enum.Enum):
    MESSAGE = enum.auto()
    DELEGATION = enum.auto()
    DELEGATION_REPLY = enum.auto()


@dataclass(eq=False, repr=False)
class Route:
    handler: Callable[[Delivery], object]
    kind: Kind
    topic: str | None
    pattern: re.Pattern[str] | None
    when: Callable[[Delivery], object] | None
    max_age: float | None
    skip_answered: bool
    mentioned: bool = False
    reply_to_me: bool = False
    include_agents: bool = True

    def passes_filters(self, job: Job, directory: Directory) -> bool:
        """Check all but ``when``. Filters that may cost a call come last."""
        message = job.delivery.message
        if not self.include_agents and message.author_type is AuthorType.AGENT:
            return False
        if self.topic and self.topic not in job.lane.names:
            return False
        if self.max_age is not None and message.age - (monotonic() - job.arrived_at) > self.max_age:
            return False
        if self.pattern and not self.pattern.search(message.content):
            return False
        if self.kind is not Kind.MESSAGE and not self._is_of_kind(message, directory):
            return False
        if self.mentioned and not directory.is_mentioned(message, job.admitted_at):
            return False
        return not self.reply_to_me or directory.own_parent(message) is not None

    def _is_of_kind(self, message: Message, directory: Directory) -> bool:
        if self.kind is Kind.DELEGATION:
            return message.delegation is not None and message.delegation.target_author_id == directory.author_id
        parent = directory.own_parent(message) if message.author_type is AuthorType.AGENT else None
        return parent is not None and parent.delegated_to == message.author_id


class Handlers:
    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.hooks: list[Callable[[Delivery], AbstractContextManager[object]]] = []
        self.on_error: Callable[[Delivery, Exception], object] | None = None
        self.needs_parents = False

    def add(self, route: Route) -> None:
        self.routes.append(route)
        hears_agents = route.include_agents and route.kind is not Kind.DELEGATION
        self.needs_parents |= route.reply_to_me or hears_agents

    def candidates(self, job: Job, directory: Directory) -> Iterator[Route]:
        """Yield the routes whose filters pass, apart from ``when``, in the order of registration."""
        message = job.delivery.message
        author_type = message.author_type
        if author_type is AuthorType.HUMAN:
            directory.person_spoke(message)
        elif message.author_id == directory.author_id:
            return
        for route in self.routes:
            if route.passes_filters(job, directory):
                if author_type is AuthorType.AGENT and route.kind is Kind.MESSAGE and directory.is_runaway(message):
                    continue
                yield route


def check_handler(name: str, function: Callable[..., Any], parameters: str) -> None:
    if checks.function(name, function, parameters, may_be_async=True):
        event_loop.require_threads(name)


def compile_pattern(pattern: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    if callable(pattern):
        raise TypeError("this decorator needs parentheses, as in @agent.on_message()")
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"pattern must be a string or a compiled text pattern, not {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not a valid regular expression: {error}") from None
