"""The public ``Agent``: registering handlers, and running until told to stop."""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from .. import checks
from ..checks import TopicLike
from ..client import Client
from ..delivery import Delivery
from ..errors import NotFoundError
from ..models import Topic
from ..retry import Backoff, require_backoff
from ..subscription import SubscriptionOptions, SubscriptionStats
from .attempts import Attempts
from .routing import Handlers, Kind, Route, compile_pattern, require_plain_function
from .runner import Runner

log = logging.getLogger(__name__)

Handler = TypeVar("Handler", bound=Callable[[Delivery], object])
ErrorHandler = TypeVar("ErrorHandler", bound=Callable[[Delivery, Exception], object])
Pattern: TypeAlias = str | re.Pattern[str]
Predicate: TypeAlias = Callable[[Delivery], object]

_RETRY = Backoff(initial=0.5, maximum=10.0)


class _StoppedWhileStarting(KeyboardInterrupt):
    pass


class Agent:
    """Runs handlers for the messages of some topics, and marks each message when its handler returns.

    The first matching handler runs, on a worker thread. Messages that match none are marked too, and
    the agent's own reach none. A replay after a reconnect starts no second run.

    :param topics: The topics to follow.
    :param workers: How many handlers may run at once. Messages of one conversation keep their
        order; with one worker, all messages of a topic do.
    :param attempts: How often a handler that raises is tried. Outages of the chat service do not count.
    :param retry: The pauses between those attempts.
    :param drain_timeout: Seconds that stopping waits for running handlers; ``None`` waits for good.
    :param subscribe_options: Keywords of ``Client.subscribe`` but ``timeout``, for every topic.
    """

    client: Client
    """The client that the agent was given, for handlers to use. The agent does not close it."""

    def __init__(
        self,
        client: Client,
        topics: Iterable[TopicLike],
        *,
        workers: int = 1,
        attempts: int = 3,
        retry: Backoff = _RETRY,
        drain_timeout: float | None = None,
        **subscribe_options: Any,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a Client, not {type(client).__name__}")
        self.client = client
        self._topics = checks.several("topics", topics)
        if not self._topics:
            raise ValueError("topics is empty; an agent follows at least one")
        self._followed = {name for topic in self._topics for name in _names(topic)}
        self._options = SubscriptionOptions(**subscribe_options)
        self._handlers = Handlers()
        self._attempts = Attempts(
            client, self._handlers, checks.integer("attempts", attempts, least=1), require_backoff("retry", retry)
        )
        self._workers = checks.integer("workers", workers, least=1)
        self._drain_timeout = None if drain_timeout is None else checks.seconds("drain_timeout", drain_timeout)
        self._runner = self._new_runner()

    def on_message(
        self,
        pattern: Pattern | None = None,
        *,
        topic: TopicLike | None = None,
        mentioned: bool = False,
        reply_to_me: bool = False,
        include_agents: bool = False,
        when: Predicate | None = None,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the messages that pass all of these filters. Decorators stack.

        A handler or filter that cannot work raises ``TypeError`` or ``ValueError`` here.

        :param pattern: A regular expression that ``re.search`` finds in the content.
        :param topic: One of the agent's topics.
        :param mentioned: The content has ``@`` and the agent's id, display name or an alias.
        :param reply_to_me: The message's parent is the agent's own.
        :param include_agents: Take other agents' messages too.
        :param when: A function of the delivery. It runs last, and is retried like a handler.
        """
        return self._register(
            Kind.MESSAGE,
            pattern,
            topic,
            when,
            mentioned=mentioned,
            reply_to_me=reply_to_me,
            include_agents=include_agents,
        )

    def on_delegation(
        self, pattern: Pattern | None = None, *, topic: TopicLike | None = None, when: Predicate | None = None
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for tasks that are delegated to this agent. A delegation is no approval."""
        return self._register(Kind.DELEGATION, pattern, topic, when)

    def on_delegation_reply(
        self, pattern: Pattern | None = None, *, topic: TopicLike | None = None, when: Predicate | None = None
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the target's direct answers to this agent's delegations."""
        return self._register(Kind.DELEGATION_REPLY, pattern, topic, when)

    def on_error(self, handler: ErrorHandler) -> ErrorHandler:
        """Decorate the function that gets ``(delivery, error)`` when the attempts are used up.

        If it returns, the message counts as processed. If it raises, or there is none, the agent
        stops with ``HandlerError`` and the message stays unacknowledged.
        """
        require_plain_function("the error handler", handler, arguments=2)
        if self._handlers.on_error is not None:
            raise ValueError("this agent has an on_error handler already")
        self._handlers.on_error = handler
        return handler

    def run(self) -> None:
        """Block until ``stop``, or on the main thread until SIGINT or SIGTERM; a second signal ends the drain.

        Raises ``HandlerError``, ``SubscriptionReplacedError`` or whatever else ended a subscription,
        after running handlers have finished and the marks are flushed.
        """
        runner = self._unused_runner()
        runner.awaited = True
        try:
            with _stopping_on_signals(runner):
                runner.start(self.client, self._topics, self._options)
                runner.wait()
        except _StoppedWhileStarting:
            pass

    def stop(self) -> None:
        """Start no more handlers, and return at once. Safe in any thread, a handler or a signal handler."""
        self._runner.stop()

    def stats(self) -> dict[str, SubscriptionStats]:
        """Return a snapshot for each topic, by slug; empty before the first run. Any thread may call it."""
        return {lane.slug: lane.subscription.stats() for lane in list(self._runner.lanes)}

    def __enter__(self) -> Agent:
        """Run in the background; blocks until every topic is ready."""
        self._unused_runner().start(self.client, self._topics, self._options)
        return self

    def __exit__(self, *_: object) -> None:
        """Stop, wait, and raise what ``run`` would."""
        self._runner.stop()
        self._runner.wait()

    def _new_runner(self) -> Runner:
        return Runner(self._handlers, self._attempts, self._workers, self._drain_timeout)

    def _unused_runner(self) -> Runner:
        """The first one exists from the start, so that a ``stop`` that outruns ``run`` is not lost."""
        if self._runner.over:
            self._runner = self._new_runner()
        if self._runner.begun:
            raise RuntimeError("this agent is running already")
        if not self._handlers.routes:
            log.warning("the agent has no handlers, so it marks every message as processed")
        return self._runner

    def _register(
        self, kind: Kind, pattern: Pattern | None, topic: TopicLike | None, when: Predicate | None, **filters: bool
    ) -> Callable[[Handler], Handler]:
        compiled = compile_pattern(pattern)
        name = None if topic is None else self._followed_name(topic)
        if when is not None:
            require_plain_function("when", when, arguments=1)

        def register(handler: Handler) -> Handler:
            require_plain_function("the handler", handler, arguments=1)
            self._handlers.add(Route(handler, kind, name, compiled, when, **filters))
            return handler

        return register

    def _followed_name(self, topic: TopicLike) -> str:
        names = _names(topic)
        if not names & self._followed and any(map(checks.is_uuid, names | self._followed)):
            # Only the server can tell that a slug and a UUID are one topic.
            with suppress(NotFoundError):
                names = _names(self.client.get_topic(topic))
        if not names & self._followed:
            raise ValueError(f"the agent does not follow the topic {topic!r}; add it to topics")
        return min(names)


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
