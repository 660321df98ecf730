"""What the application has registered, and which handlers a delivery may go to."""

from __future__ import annotations

import enum
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from .. import _arguments as checks
from .._process import event_loop
from .._process.clock import monotonic
from .._subscription import Delivery
from ..models import AuthorType, Message
from .arrival import Arrival
from .directory import Directory

log = logging.getLogger("laichat_client.agent")


class Kind(enum.Enum):
    """Which decorator made a route. ``on_command`` makes a ``MESSAGE`` route that has a ``command``."""

    MESSAGE = enum.auto()
    DELEGATION = enum.auto()
    DELEGATION_REPLY = enum.auto()


@dataclass(eq=False, repr=False)
class Route:
    """One use of a decorator: a handler and its filters. ``Agent.on_message`` describes the filters."""

    handler: Callable[..., object]
    kind: Kind
    topic: str | None
    pattern: re.Pattern[str] | None
    when: Callable[[Delivery], object] | None
    max_age: float | None
    skip_answered: bool
    command: str | None
    mentioned: bool = False
    reply_to_me: bool = False
    to_me: bool = False
    include_agents: bool = True

    @property
    def routes_by_name(self) -> bool:
        """Whether a filter looks for the agent's name in the text. An agent without a name then refuses to start."""
        return self.mentioned or self.to_me or self.command is not None

    def shadows(self, later: Route) -> bool:
        """Whether this route has the same filters as a later one, so that the later one can never get a message."""
        return self._filters() == later._filters() and (self.when is None or _is_same_function(self.when, later.when))

    def _filters(self) -> tuple[object, ...]:
        addressing = self.mentioned, self.reply_to_me, self.to_me, self.include_agents
        return self.kind, self.topic, self.pattern, self.command, self.max_age, *addressing


class Match(NamedTuple):
    """A route whose filters a message has passed."""

    route: Route
    arguments: tuple[str, ...]
    """What the handler gets after the delivery: a command's argument, or nothing."""


class Handlers:
    """The routes, hooks and ``on_error`` that the application has registered with one agent."""

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.hooks: list[Callable[[Delivery], AbstractContextManager[object]]] = []
        self.on_error: Callable[[Delivery, Exception], object] | None = None
        self.hears_agents = False
        """Whether some handler takes other agents' messages that are not tasks."""
        self._warned_of_clock = False

    def add(self, route: Route) -> None:
        for earlier in self.routes:
            if earlier.handler is not route.handler and earlier.shadows(route):
                log.warning(
                    "the handler %s can never run: %s was registered before it with the same filters; "
                    "to replace a handler, make a new Agent",
                    _name(route.handler),
                    _name(earlier.handler),
                )
                break
        self.routes.append(route)
        self.hears_agents |= route.include_agents and route.kind is not Kind.DELEGATION

    def set_on_error(self, handler: Callable[[Delivery, Exception], object]) -> None:
        if self.on_error is not None:
            raise ValueError("this agent has an on_error handler already")
        self.on_error = handler

    def add_hook(self, hook: Callable[[Delivery], AbstractContextManager[object]]) -> None:
        self.hooks.append(hook)

    def candidates(self, arrival: Arrival, message: Message, directory: Directory) -> Iterator[Match]:
        """Yield the routes whose filters pass, apart from ``when``, in the order of registration.

        ``message`` is the arrival's own, or the whole text if that is a last part.
        """
        author_type = message.author_type
        if author_type is AuthorType.HUMAN:
            directory.person_spoke(message)
        for route in self.routes:
            if not self._passes_filters(route, arrival, message, directory):
                continue
            if author_type is AuthorType.AGENT and route.kind is Kind.MESSAGE and directory.is_runaway(message):
                continue
            if route.command is None:
                yield Match(route, ())
            elif (command := directory.command_for_me(message, arrival.taken_at)) and command.name == route.command:
                yield Match(route, (command.argument,))

    def _passes_filters(self, route: Route, arrival: Arrival, message: Message, directory: Directory) -> bool:
        """Apply the filters, apart from ``when`` and the command. Those that may cost a call come last."""
        delivery = arrival.delivery
        if not route.include_agents and message.author_type is AuthorType.AGENT:
            return False
        if route.topic and route.topic not in (delivery.topic.id, delivery.topic.slug.lower()):
            return False
        if route.pattern and not route.pattern.search(message.content):
            return False
        if route.max_age is not None and self._is_too_old(arrival, route.max_age):
            return False
        if route.kind is Kind.DELEGATION and not arrival.is_task:
            return False
        if route.kind is Kind.DELEGATION_REPLY and not _answers_own_task(message, directory):
            return False
        if route.mentioned and not directory.is_mentioned(message, arrival.taken_at):
            return False
        if route.reply_to_me and not directory.own_parent(message):
            return False
        return (
            not route.to_me or directory.is_mentioned(message, arrival.taken_at) or bool(directory.own_parent(message))
        )

    def _is_too_old(self, arrival: Arrival, max_age: float) -> bool:
        age_on_arrival = arrival.delivery.message.age - (monotonic() - arrival.arrived_at)
        if age_on_arrival <= max_age:
            return False
        # A live message is normally new. If it looks old, this machine's clock may be ahead of the server's, and the
        # handler would then miss every message.
        if not arrival.delivery.replay and not self._warned_of_clock:
            self._warned_of_clock = True
            log.warning(
                "max_age=%g skips live messages: one was %.0f s old on arrival; check this machine's clock",
                max_age,
                age_on_arrival,
            )
        return True


def _answers_own_task(message: Message, directory: Directory) -> bool:
    """Whether the message replies to one of this agent's tasks, and comes from the agent that was given the task."""
    parent = directory.own_parent(message) if message.author_type is AuthorType.AGENT else None
    return parent is not None and parent.delegated_to == message.author_id


def _is_same_function(first: object, second: object) -> bool:
    """Whether two ``when`` functions are sure to decide alike.

    Running a notebook's cell again makes a new function from the same code. That counts as the same, unless it has a
    closure or default values, which may differ.
    """
    if not isinstance(first, FunctionType) or not isinstance(second, FunctionType):
        return first is second
    has_state = first.__closure__ or first.__defaults__ or first.__kwdefaults__
    return first is second or (first.__code__ == second.__code__ and not has_state)


def _name(function: object) -> str:
    return getattr(function, "__name__", repr(function))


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
