"""Which handler a delivery goes to."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..delivery import Delivery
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
    mentioned: bool = False
    reply_to_me: bool = False
    include_agents: bool = True

    def matches(self, delivery: Delivery, job: Job, directory: Directory) -> bool:
        """Filters that may cost a call come after those that cannot, and the user's own comes last."""
        message = delivery.message
        if not self.include_agents and message.author_type is AuthorType.AGENT:
            return False
        if self.topic and self.topic not in job.lane.names:
            return False
        if self.pattern and not self.pattern.search(message.content):
            return False
        if self.kind is not Kind.MESSAGE and not self._is_of_kind(message, directory):
            return False
        if self.mentioned and not directory.is_mentioned(message, job.arrived_at):
            return False
        if self.reply_to_me and not directory.own_parent(message):
            return False
        return self.when is None or bool(finished(self.when(delivery)))

    def _is_of_kind(self, message: Message, directory: Directory) -> bool:
        if self.kind is Kind.DELEGATION:
            return message.delegation is not None and message.delegation.target_author_id == directory.author_id
        parent = directory.own_parent(message) if message.author_type is AuthorType.AGENT else None
        return parent is not None and parent.delegated_to == message.author_id


class Handlers:
    """What the application has registered."""

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.needs_parents = False
        self.on_error: Callable[[Delivery, Exception], object] | None = None

    def add(self, route: Route) -> None:
        self.routes.append(route)
        self.needs_parents |= route.reply_to_me or route.kind is Kind.DELEGATION_REPLY

    def choose(self, delivery: Delivery, job: Job, directory: Directory) -> Callable[[Delivery], object] | None:
        """Return the first handler that matches, if any does."""
        if delivery.message.author_id != directory.author_id:
            for route in self.routes:
                if route.matches(delivery, job, directory):
                    return route.handler
        return None


def finished(result: object) -> object:
    """Catch the async function or generator behind a plain wrapper, whose body has not run."""
    if result is not None and (
        inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)
    ):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(f"a handler returned a {type(result).__name__} instead of doing its work")
    return result


def require_plain_function(name: str, function: Callable[..., Any], arguments: int) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    for candidate in (function, type(function).__call__):
        if inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(f"{name} is async; write a plain function, which may call asyncio.run() itself")
        if inspect.isgeneratorfunction(candidate):
            raise TypeError(f"{name} is a generator, whose body would never run; remove its yield")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        raise TypeError(f"{name} must take {'(delivery)' if arguments == 1 else '(delivery, error)'}") from None
    except ValueError:
        pass  # Some built-ins have no signature.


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
        raise ValueError(f"pattern {pattern!r} is no regular expression: {error}") from None
