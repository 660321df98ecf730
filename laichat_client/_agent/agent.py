"""The public ``Agent``: registering handlers, and running until told to stop."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from .. import _arguments as checks
from .._arguments import NOT_GIVEN, TopicLike
from .._client import Client, service_of, topic_list
from .._process.clock import monotonic
from .._process.event_loop import ApplicationLoop, HandlerLoop, is_cancelled_by_anyio, shield_from_anyio
from .._process.signals import SIGNAL_CHECK_INTERVAL
from .._process.threads import in_thread
from .._subscription import ALL_TOPICS, AllTopics, Delivery, Position, SubscriptionOptions, SubscriptionStats
from .._texts import commands
from .._transport.backoff import Backoff, require_backoff
from ..errors import NotFoundError
from ..models import Topic
from .failures import FailurePolicy
from .routing import Handlers, Kind, Route, check_handler, compile_pattern
from .runner import AgentHealth, Runner, Settings
from .stop_signals import ONE_STOP, ignoring_copy_of_signal, stopping_on_free_signals, stopping_on_signals

log = logging.getLogger("laichat_client.agent")

Hook = TypeVar("Hook", bound=Callable[[Delivery], AbstractContextManager[Any]])
Handler = TypeVar("Handler", bound=Callable[[Delivery], object])
AnyHandler = TypeVar("AnyHandler", bound=Callable[..., object])
CommandHandler = TypeVar("CommandHandler", bound=Callable[[Delivery, str], object])
ErrorHandler = TypeVar("ErrorHandler", bound=Callable[[Delivery, Exception], object])

_RETRY = Backoff(initial=0.5, maximum=10.0)


class Agent:
    """Runs handlers for the messages of some topics, and marks each message when its handler returns.

    Each message goes to the first handler that matches it. A plain handler runs on a worker thread, and an
    ``async`` one on an event loop. A message that matches no handler is marked too. A reconnect does not start
    a handler a second time.

    No handler gets the agent's own messages, or another agent's progress notes. Another agent's long text
    arrives once, and whole.

    Making an agent makes no call. Start it with ``run``, ``serve``, ``with`` or ``async with``.

    :param topics: The topics to follow, or ``ALL_TOPICS``.
    :param workers: How many handlers may run at once. Messages of one conversation keep their
        order; with one worker, all messages of a topic do. While a handler waits in ``Delivery.ask``,
        tasks that are delegated to this agent may run, even in the same conversation.
    :param order_by: A quick function from a delivery to a hashable key, which replaces that order. A topic's
        messages with the same key are handled in order, and one whose key is ``None`` waits for no other.
    :param attempts: How many times to run a handler that raises. Outages do not count.
    :param retry: The pauses between those attempts.
    :param retry_on: Exception types that mean that something else is down, such as a database. They
        count as an outage: the handler is tried again without limit, and ``on_error`` never sees them.
    :param join: Join each topic's roster once it is subscribed, and leave all other rosters.
    :param drain_timeout: Seconds that stopping waits for running handlers; ``None`` waits indefinitely.

    The other keywords are those of ``Client.subscribe``.
    """

    client: Client
    """The client that the agent was given, for handlers to use. The agent does not close it."""

    def __init__(
        self,
        client: Client,
        topics: Iterable[TopicLike] | AllTopics,
        *,
        workers: int = 1,
        order_by: Callable[[Delivery], Hashable] | None = None,
        attempts: int = 3,
        retry: Backoff = _RETRY,
        retry_on: type[Exception] | Iterable[type[Exception]] = (),
        join: bool = False,
        drain_timeout: float | None = None,
        after: Position = NOT_GIVEN,
        remember_marks: bool = True,
        max_queued: int = SubscriptionOptions.max_queued,
        max_queued_bytes: int = SubscriptionOptions.max_queued_bytes,
        reconnect: Backoff = SubscriptionOptions.reconnect,
        reconnect_when_replaced: bool = False,
        probe_interval: float = SubscriptionOptions.probe_interval,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a Client, not {type(client).__name__}")
        self.client = client
        options = SubscriptionOptions(
            after, remember_marks, max_queued, max_queued_bytes, reconnect, reconnect_when_replaced, probe_interval
        )
        options.check_for_group()
        if not remember_marks:
            raise ValueError("an agent always remembers its marks, so remember_marks cannot be False")
        if order_by is not None:
            checks.function("order_by", order_by, "delivery")
        failures = FailurePolicy(
            checks.integer("attempts", attempts, least=1), require_backoff("retry", retry), _exception_types(retry_on)
        )
        self._settings = Settings(
            topic_list(topics),
            options,
            checks.integer("workers", workers, least=1),
            order_by,
            failures,
            None if drain_timeout is None else checks.seconds("drain_timeout", drain_timeout),
            checks.flag("join", join),
        )
        self._handlers = Handlers()
        self._runner: Runner | None = None  # The latest run, which stats() and health() show even after it has ended.
        self._loop: ApplicationLoop | None = None
        self._in_use = False  # From the start of a run until its end.
        self._stop_requested = False  # This keeps a stop() that comes before the run has begun.

    def on_message(
        self,
        pattern: str | re.Pattern[str] | None = None,
        *,
        topic: TopicLike | None = None,
        to_me: bool = False,
        mentioned: bool = False,
        reply_to_me: bool = False,
        include_agents: bool = False,
        when: Callable[[Delivery], object] | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the messages that pass all of these filters. Decorators stack.

        A handler or filter that cannot work raises ``TypeError`` or ``ValueError`` here. If ``topic`` is a
        slug and the agent was given UUIDs, or the other way round, this blocks for one call to match them.

        :param pattern: A regular expression that ``re.search`` finds in the content.
        :param topic: One of the agent's topics.
        :param to_me: The message mentions the agent, or replies to it.
        :param mentioned: The content has ``@`` and the agent's id, display name or an alias.
        :param reply_to_me: The message's parent is the agent's own. With ``mentioned``, both must hold;
            for either one, use ``to_me``.
        :param include_agents: Take other agents' messages too.
        :param when: A plain function of the delivery, which returns whether to take it. It runs after the
            other filters. If it raises, it is retried like a handler.
        :param max_age: The message was at most this many seconds old when it arrived.
        :param skip_answered: Mark a replayed message without running the handler, if the agent has
            replied to it already. Use this only for a handler that replies once, as the last thing that it
            does. Progress notes do not count as replies.
        """
        filters = {"to_me": to_me, "mentioned": mentioned, "reply_to_me": reply_to_me, "include_agents": include_agents}
        return self._register(Kind.MESSAGE, pattern, topic, when, max_age, skip_answered, filters)

    def on_command(
        self,
        name: str,
        *,
        topic: TopicLike | None = None,
        to_me: bool = False,
        mentioned: bool = False,
        reply_to_me: bool = False,
        include_agents: bool = False,
        when: Callable[[Delivery], object] | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[CommandHandler], CommandHandler]:
        """Decorate a function that gets ``(delivery, argument)`` for a command. The filters are ``on_message``'s.

        With the name ``"deploy"``, an agent called helper takes ``/deploy x``, ``/Deploy@helper x`` and
        ``@helper /deploy x``. It does not take ``/deploy@other``, ``/deployed``, or a command later in the text.
        The argument is the rest of the text without the spaces around it, and may be empty.
        """
        filters = {"to_me": to_me, "mentioned": mentioned, "reply_to_me": reply_to_me, "include_agents": include_agents}
        command = commands.check_name(name)
        return self._register(Kind.MESSAGE, None, topic, when, max_age, skip_answered, filters, command)

    def on_delegation(
        self,
        pattern: str | re.Pattern[str] | None = None,
        *,
        topic: TopicLike | None = None,
        when: Callable[[Delivery], object] | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for tasks that are delegated to this agent. The filters are ``on_message``'s.

        A task comes from another agent, so it does not show that a person has approved the work.
        """
        return self._register(Kind.DELEGATION, pattern, topic, when, max_age, skip_answered, {})

    def on_delegation_reply(
        self,
        pattern: str | re.Pattern[str] | None = None,
        *,
        topic: TopicLike | None = None,
        when: Callable[[Delivery], object] | None = None,
        max_age: float | None = None,
        skip_answered: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Decorate a handler for the answers to this agent's tasks. The filters are ``on_message``'s.

        An answer is a direct reply to the task, from the agent to which it was delegated.
        """
        return self._register(Kind.DELEGATION_REPLY, pattern, topic, when, max_age, skip_answered, {})

    def on_error(self, handler: ErrorHandler) -> ErrorHandler:
        """Decorate the function that gets ``(delivery, error)`` when the attempts are used up.

        If it returns, the message counts as processed and never comes again. If it raises, or there is
        none, the agent stops with ``HandlerError`` and the message stays unacknowledged.
        """
        check_handler("the error handler", handler, "delivery, error")
        self._handlers.set_on_error(handler)
        return handler

    def around(self, hook: Hook) -> Hook:
        """Decorate a function from a delivery to a context manager, which wraps each attempt and each ``on_error``.

        Hooks run on the worker's thread, and the first one registered is the outermost. A hook that raises
        fails the attempt. One that swallows the handler's exception does not turn it into a success.
        """
        checks.function("the hook", hook, "delivery")
        self._handlers.add_hook(hook)
        return hook

    def run(self) -> None:
        """Subscribe and run handlers, and block until ``stop`` is called. Any thread may call it.

        On the main thread, SIGINT, SIGTERM and Windows' Ctrl-Break stop the agent too. Signals within a second of the
        first count as one. A later signal abandons the running handlers.

        The agent logs that it is ready, and that it is stopping. If logging is not set up and standard error is a
        terminal, it writes those two lines there instead.

        Raises ``HandlerError``, ``SubscriptionReplacedError`` or whatever else ended a subscription, after running
        handlers have finished and the marks are flushed. Raises ``RuntimeError`` if the agent is running already.
        """
        runner = self._begin(HandlerLoop, in_background=False)
        try:
            with stopping_on_signals(runner):
                runner.run()
        finally:
            self._end()

    async def serve(self) -> None:
        """Like ``run``, but async handlers run on the caller's event loop, and the agent never blocks that loop.

        Cancelling it stops the agent, waits for the running handlers, and then raises. Cancelling it after ``stop``
        abandons them, and so does cancelling it again a second or more later. anyio's cancel scopes and deadlines
        never abandon them, so use ``drain_timeout`` there.

        It handles a signal only if the application has no handler for it. One signal stops every agent that serves.
        """
        runner = self._begin(ApplicationLoop, in_background=False)
        try:
            with stopping_on_free_signals(runner) as signals:
                await _outlast_cancellation(runner, runner.run)
                if seconds := signals.wait_for_copy():
                    await asyncio.sleep(seconds)
        finally:
            await self._end_on_loop(runner)

    def stop(self) -> None:
        """Start no more handlers, and return at once. Safe in any thread, a handler or a signal handler.

        If the agent is not running, its next run returns at once.
        """
        self._stop_requested = True  # Set this before reading _in_use. See _begin.
        if self._runner and self._in_use:
            self._runner.stop()

    def stats(self) -> dict[str, SubscriptionStats]:
        """Return a snapshot for each topic, by slug; empty before the first run. Any thread may call it."""
        return self._runner.stats() if self._runner else {}

    def health(self) -> AgentHealth:
        """Return a snapshot for probes and metrics, without I/O. Any thread may call it."""
        if self._runner is None:
            return AgentHealth(False, False, busy=0, longest_handler=0.0, lag=0.0, processed=0, failed=0)
        return self._runner.health()

    def __enter__(self) -> Agent:
        """Run in the background; blocks until every topic is ready."""
        runner = self._begin(HandlerLoop, in_background=True)
        try:
            runner.start()
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        """Stop, wait, and raise what ``run`` would."""
        assert self._runner
        try:
            with ignoring_copy_of_signal(error):
                self._runner.stop()
                self._runner.wait()
        finally:
            self._end()

    async def __aenter__(self) -> Agent:
        """Run in the background, with async handlers on the caller's event loop; returns once every topic is ready."""
        runner = self._begin(ApplicationLoop, in_background=True)
        try:
            await _outlast_cancellation(runner, runner.start)
        except BaseException as error:
            # A start that was cancelled may have got as far as running handlers.
            await self.__aexit__(type(error), error)
            raise
        return self

    async def __aexit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        """Stop, wait, and raise what ``serve`` would. Cancelling this abandons the handlers."""
        assert self._runner and self._loop
        runner = self._runner
        runner.stop()
        try:
            if not self._loop.is_closed():
                with ignoring_copy_of_signal(error):
                    await _outlast_cancellation(runner, runner.wait, isinstance(error, asyncio.CancelledError))
        finally:
            await self._end_on_loop(runner)

    def _begin(self, kind_of_loop: type[HandlerLoop], *, in_background: bool) -> Runner:
        if self._in_use:
            raise RuntimeError("this agent is running already")
        loop = kind_of_loop()
        runner = Runner(service_of(self.client), self._handlers, self._settings, loop, in_background=in_background)
        if isinstance(loop, ApplicationLoop):
            loop.call_at_end(runner.stop)  # If the loop shuts down under the agent, no async handler can run any more.
            self._loop = loop
        self._runner = runner
        self._in_use = True
        # stop() sets this flag and then reads _in_use, and this method does the two in the opposite order. So if
        # another thread calls stop() just now, at least one of the two stops the runner.
        if self._stop_requested:
            runner.stop()
        if not self._handlers.routes:
            log.warning("the agent has no handlers, so it marks every message as processed")
        return runner

    def _end(self) -> None:
        self._stop_requested = False
        self._in_use = False

    async def _end_on_loop(self, runner: Runner) -> None:
        assert self._loop
        runner.stop()
        self._end()
        # If the loop is closed, it is the garbage collector that is ending this coroutine, and nothing can be awaited.
        if not self._loop.is_closed():
            await self._loop.release()

    def _register(
        self,
        kind: Kind,
        pattern: str | re.Pattern[str] | None,
        topic: TopicLike | None,
        when: Callable[[Delivery], object] | None,
        max_age: float | None,
        skip_answered: bool,
        filters: dict[str, bool],
        command: str | None = None,
    ) -> Callable[[AnyHandler], AnyHandler]:
        compiled = compile_pattern(pattern)
        name = None if topic is None else self._followed_name(topic)
        if when is not None:
            checks.function("when", when, "delivery")
        if max_age is not None:
            checks.seconds("max_age", max_age)
        for keyword, value in {"skip_answered": skip_answered, **filters}.items():
            checks.flag(keyword, value)

        def register(handler: AnyHandler) -> AnyHandler:
            check_handler("the handler", handler, "delivery" if command is None else "delivery, argument")
            self._handlers.add(Route(handler, kind, name, compiled, when, max_age, skip_answered, command, **filters))
            return handler

        return register

    def _followed_name(self, topic: TopicLike) -> str:
        """Return the topic's slug or its UUID, since a route matches either. Raise if the agent does not follow it."""
        names = _names(topic)
        topics = self._settings.topics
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
    """Return the names that a topic is known to have: both of a ``Topic``'s, or else the one that was given."""
    return {topic.id, topic.slug.lower()} if isinstance(topic, Topic) else {checks.topic_name(topic).lower()}


async def _outlast_cancellation(runner: Runner, blocking: Callable[[], None], was_cancelled: bool = False) -> None:
    """Run a blocking method of the runner on a thread, and wait for it even if this coroutine is cancelled.

    A cancellation stops the agent, and is raised once the method has returned. If it were raised at once, the
    application could end its loop while handlers were still running on it. ``was_cancelled`` says that a
    cancellation has just ended the application's ``async with`` block.
    """
    finished = in_thread(blocking)
    cancellation = None
    first_cancelled_at = monotonic() if was_cancelled else None
    while not finished.done():
        with shield_from_anyio() if runner.is_stopping() else nullcontext():
            try:
                # Wake now and then. The kernel may give a signal to another thread, and Python runs the signal's
                # handler only when the main thread wakes.
                await asyncio.wait([finished], timeout=SIGNAL_CHECK_INTERVAL)
            except asyncio.CancelledError as error:
                # A second request to stop abandons the handlers. A stop that a failure caused is not a first request:
                # after a takeover, a task group may cancel an agent that is draining, and nobody meant to hurry.
                is_second_request = cancellation is not None or runner.was_told_to_stop()
                # One request can come several times. An application that cancels on a signal cancels again on the
                # signal's copy, and anyio repeats one cancellation at every await.
                is_copy = first_cancelled_at is not None and monotonic() - first_cancelled_at < ONE_STOP
                runner.stop(hurry=is_second_request and not is_copy and not is_cancelled_by_anyio())
                if first_cancelled_at is None:
                    first_cancelled_at = monotonic()
                cancellation = error
    finished.result()
    if cancellation:
        raise cancellation
