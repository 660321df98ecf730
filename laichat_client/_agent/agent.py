"""The public ``Agent``: registering handlers, and running until told to stop."""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from .._client import Client, service_of, topic_list
from .._subscription import ALL_TOPICS, AllTopics, Delivery, SubscriptionOptions, SubscriptionStats
from .._transport import checks
from .._transport.backoff import Backoff, require_backoff
from .._transport.checks import TopicLike
from ..errors import NotFoundError
from ..models import Topic
from .attempts import FailurePolicy
from .routing import Handlers, Kind, Route, check_handler, compile_pattern
from .runner import AgentHealth, Runner, Settings

log = logging.getLogger("laichat_client.agent")

Hook = TypeVar("Hook", bound=Callable[[Delivery], AbstractContextManager[Any]])
Handler = TypeVar("Handler", bound=Callable[[Delivery], object])
ErrorHandler = TypeVar("ErrorHandler", bound=Callable[[Delivery, Exception], object])
Pattern: TypeAlias = str | re.Pattern[str]
Predicate: TypeAlias = Callable[[Delivery], object]

_RETRY = Backoff(initial=0.5, maximum=10.0)


class _StoppedWhileStarting(KeyboardInterrupt):
    pass


class Agent:
    """Runs handlers for the messages of some topics, and marks each message when its handler returns.

    The first matching handler runs, on a worker thread, or on the process's event loop if it is
    ``async``. Messages that match none are marked too, and the agent's own reach none. A replay after
    a reconnect starts no second run.

    :param topics: The topics to follow, or ``ALL_TOPICS``.
    :param workers: How many handlers may run at once. Messages of one conversation keep their
        order; with one worker, all messages of a topic do.
    :param attempts: How many times to try a handler that raises. Outages do not count.
    :param retry: The pauses between those attempts.
    :param retry_on: Exception types that mean that something else is down, such as a database. They
        count as an outage: the handler is tried again without limit, and ``on_error`` never sees them.
    :param join: Join each topic's roster once it is subscribed, and leave all other rosters.
    :param drain_timeout: Seconds that stopping waits for running handlers; ``None`` waits indefinitely.
    :param subscribe_options: Keywords of ``Client.subscribe_many``, except ``timeout``.
    """

    client: Client
    """The client that the agent was given, for handlers to use. The agent does not close it."""

    def __init__(
        self,
        client: Client,
        topics: Iterable[TopicLike] | AllTopics,
        *,
        workers: int = 1,
        attempts: int = 3,
        retry: Backoff = _RETRY,
        retry_on: type[Exception] | Iterable[type[Exception]] = (),
        join: bool = False,
        drain_timeout: float | None = None,
        **subscribe_options: Any,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a Client, not {type(client).__name__}")
        self.client = client
        options = SubscriptionOptions(**{"remember_marks": True, **subscribe_options})
        options.check_for_group()
        if not options.remember_marks:
            raise ValueError("an agent always remembers its marks, so remember_marks cannot be False")
        failures = FailurePolicy(
            checks.integer("attempts", attempts, least=1), require_backoff("retry", retry), _exception_types(retry_on)
        )
        self._settings = Settings(
            topic_list(topics),
            options,
            checks.integer("workers", workers, least=1),
            failures,
            None if drain_timeout is None else checks.seconds("drain_timeout", drain_timeout),
            checks.flag("join", join),
        )
        self._handlers = Handlers()
        self._runner = self._new_runner()
        self._stop_next_run = False

    def on_message(
        self,
        pattern: Pattern | None = None,
        *,
        topic: TopicLike | None = None,
        mentioned: bool = False,
        reply_to_me: bool = False,
        include_agents: bool = False,
        when: Predicate | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the messages that pass all of these filters. Decorators stack.

        A handler or filter that cannot work raises ``TypeError`` or ``ValueError`` here.

        :param pattern: A regular expression that ``re.search`` finds in the content.
        :param topic: One of the agent's topics.
        :param mentioned: The content has ``@`` and the agent's id, display name or an alias.
        :param reply_to_me: The message's parent is the agent's own.
        :param include_agents: Take other agents' messages too.
        :param when: A plain function of the delivery. It runs last, and is retried like a handler.
        :param max_age: The message was at most this many seconds old when it arrived.
        :param skip_answered: Mark a replayed message without running the handler, if the agent has
            replied to it. Only for a handler whose one reply is its last act.
        """
        filters = {"mentioned": mentioned, "reply_to_me": reply_to_me, "include_agents": include_agents}
        return self._register(Kind.MESSAGE, pattern, topic, when, max_age, skip_answered, **filters)

    def on_delegation(
        self,
        pattern: Pattern | None = None,
        *,
        topic: TopicLike | None = None,
        when: Predicate | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for tasks that are delegated to this agent. A delegation is not an approval."""
        return self._register(Kind.DELEGATION, pattern, topic, when, max_age, skip_answered)

    def on_delegation_reply(
        self,
        pattern: Pattern | None = None,
        *,
        topic: TopicLike | None = None,
        when: Predicate | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the target's direct answers to this agent's delegations."""
        return self._register(Kind.DELEGATION_REPLY, pattern, topic, when, max_age, skip_answered)

    def on_error(self, handler: ErrorHandler) -> ErrorHandler:
        """Decorate the function that gets ``(delivery, error)`` when the attempts are used up.

        If it returns, the message counts as processed and never comes again. If it raises, or there is
        none, the agent stops with ``HandlerError`` and the message stays unacknowledged.
        """
        check_handler("the error handler", handler, "delivery, error")
        if self._handlers.on_error is not None:
            raise ValueError("this agent has an on_error handler already")
        self._handlers.on_error = handler
        return handler

    def around(self, hook: Hook) -> Hook:
        """Decorate a function from a delivery to a context manager, which wraps each attempt and each ``on_error``.

        Hooks run on the worker's thread, and the first one registered is the outermost. A hook that raises
        fails the attempt. One that swallows the handler's exception does not turn it into a success.
        """
        checks.function("the hook", hook, "delivery")
        self._handlers.hooks.append(hook)
        return hook

    def run(self) -> None:
        """Block until ``stop``, or on the main thread until SIGINT or SIGTERM; a second signal ends the drain.

        Raises ``HandlerError``, ``SubscriptionReplacedError`` or whatever else ended a subscription,
        after running handlers have finished and the marks are flushed.
        """
        runner = self._unused_runner()
        runner.awaited = True
        try:
            with _stopping_on_signals(runner):
                runner.start()
                runner.wait()
        except _StoppedWhileStarting:
            pass

    def stop(self) -> None:
        """Start no more handlers, and return at once. Safe in any thread, a handler or a signal handler.

        If the agent is not running, its next run returns at once.
        """
        self._stop_next_run = self._runner.over
        self._runner.stop()

    def stats(self) -> dict[str, SubscriptionStats]:
        """Return a snapshot for each topic, by slug; empty before the first run. Any thread may call it."""
        return self._runner.engine.stats()

    def health(self) -> AgentHealth:
        """Return a snapshot for probes and metrics, without I/O. Any thread may call it."""
        return self._runner.health()

    def __enter__(self) -> Agent:
        """Run in the background; blocks until every topic is ready."""
        self._unused_runner().start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop, wait, and raise what ``run`` would."""
        self._runner.stop()
        self._runner.wait()

    def _new_runner(self) -> Runner:
        return Runner(service_of(self.client), self._handlers, self._settings)

    def _unused_runner(self) -> Runner:
        """The first one exists from the start, so that a ``stop`` that outruns ``run`` is not lost."""
        if self._runner.over:
            self._runner = self._new_runner()
            if self._stop_next_run:
                self.stop()
        if self._runner.begun:
            raise RuntimeError("this agent is running already")
        if not self._handlers.routes:
            log.warning("the agent has no handlers, so it marks every message as processed")
        return self._runner

    def _register(
        self,
        kind: Kind,
        pattern: Pattern | None,
        topic: TopicLike | None,
        when: Predicate | None,
        max_age: float | None,
        skip_answered: bool,
        **filters: bool,
    ) -> Callable[[Handler], Handler]:
        compiled = compile_pattern(pattern)
        name = None if topic is None else self._followed_name(topic)
        if when is not None:
            checks.function("when", when, "delivery")
        if max_age is not None:
            checks.seconds("max_age", max_age)
        for keyword, value in {"skip_answered": skip_answered, **filters}.items():
            checks.flag(keyword, value)

        def register(handler: Handler) -> Handler:
            check_handler("the handler", handler, "delivery")
            self._handlers.add(Route(handler, kind, name, compiled, when, max_age, skip_answered, **filters))
            return handler

        return register

    def _followed_name(self, topic: TopicLike) -> str:
        names, topics = _names(topic), self._settings.topics
        if topics is ALL_TOPICS:
            return min(names)
        followed = {name for one in topics for name in _names(one)}
        if not names & followed and any(map(checks.is_uuid, names | followed)):
            # Only the server can tell that a slug and a UUID are one topic.
            with suppress(NotFoundError):
                names = _names(self.client.get_topic(topic))
        if not names & followed:
            raise ValueError(f"the agent does not follow the topic {topic!r}; add it to topics")
        return min(names)


def _exception_types(retry_on: object) -> tuple[type[Exception], ...]:
    several = isinstance(retry_on, Iterable) and not isinstance(retry_on, (str, type))
    kinds: tuple[Any, ...] = tuple(retry_on) if several else (retry_on,)  # type: ignore[arg-type]
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"retry_on takes exception types, and {kind!r} is not one")
    return kinds


def _names(topic: TopicLike) -> set[str]:
    return {topic.id, topic.slug.lower()} if isinstance(topic, Topic) else {checks.topic_name(topic).lower()}


@contextmanager
def _stopping_on_signals(runner: Runner) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pid, signalled = os.getpid(), False

    def on_signal(number: int, _: object) -> None:
        nonlocal signalled
        if os.getpid() != pid:
            # A handler forked, and its child must not swallow the signal that is to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
        again, signalled = signalled, True
        runner.stop(hurry=again)
        if not runner.dispatching:
            raise _StoppedWhileStarting

    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
