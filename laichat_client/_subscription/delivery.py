"""A message as one subscription handed it out."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from .._transport.checks import ParticipantLike
from ..models import Message, Participant, PostResult, Topic

if TYPE_CHECKING:
    from .inbox import Feed

T = TypeVar("T")
Target = TypeVar("Target", bound=ParticipantLike)


class Responder(Protocol):
    """Makes the calls of one delivery. The layers above supply it."""

    def reply(
        self, content: str, step: str | None, delegate_to: ParticipantLike | None, timeout: float | None
    ) -> PostResult: ...

    def context(self, recent: int) -> list[tuple[Message, Participant]]: ...

    def ask(
        self, tasks: Mapping[Target, str], timeout: float, step: str, when: Callable[[Message], object] | None
    ) -> dict[Target, Message | None]: ...

    def cancellable(self, cancelled: threading.Event) -> Responder: ...


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """What the deliveries of one generation of one topic have in common."""

    feed: Feed
    generation: int
    responder: Callable[[Message], Responder]


class Delivery:
    """One delivery of a message. Pass it to ``mark_processed`` when the work on it is done.

    Its calls block, and any thread may make them. In an agent's handler they wait out an outage of
    the chat service, and raise ``ClosedError`` if the agent stops meanwhile.
    """

    __slots__ = ("_message", "_origin", "_replay", "_responder", "_sequence", "_size")

    def __init__(self, message: Message, replay: bool, origin: Origin, sequence: int, size: int) -> None:
        self._message = message
        self._replay = replay
        self._origin = origin
        self._sequence = sequence
        self._size = size
        self._responder: Responder | None = None

    @property
    def message(self) -> Message:
        """The message. The consumer's own posts are delivered too."""
        return self._message

    @property
    def topic(self) -> Topic:
        """The message's topic, as it was when the subscription began."""
        return self._origin.feed.topic

    @property
    def replay(self) -> bool:
        """Whether the message was stored before this stream began. You may or may not have seen it."""
        return self._replay

    @property
    def aio(self) -> AsyncCalls:
        """``reply``, ``context`` and ``ask`` for ``async def`` code."""
        return AsyncCalls(self._calls())

    def reply(
        self,
        content: str,
        *,
        step: str | None = None,
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """Answer the message as ``Client.reply`` does: once, however often it is delivered.

        ``step`` defaults to ``"reply"``, and to ``"error"`` in an agent's ``on_error``. Using a step
        again for another text raises ``ValueError``, since the server would drop that text. If you pass
        ``timeout``, it raises during an outage instead of waiting, even in a handler.
        """
        return self._calls().reply(content, step, delegate_to, timeout)

    def context(self, recent: int = 20) -> list[tuple[Message, Participant]]:
        """Return what a model needs to answer the message, as ``Client.get_context`` does."""
        return self._calls().context(recent)

    def ask(
        self,
        tasks: Mapping[Target, str],
        *,
        timeout: float,
        step: str = "ask",
        when: Callable[[Message], object] | None = None,
    ) -> dict[Target, Message | None]:
        """Delegate tasks to other agents, and wait for their answers side by side.

        Asking again after a replay posts nothing new, and finds the earlier answers.

        :param tasks: The text of each task, by its target: an agent id, a UUID or a ``Participant``.
        :param timeout: Seconds to wait for the answers.
        :param step: Needed only to ask the same target a second question.
        :param when: Which of a target's direct replies is the answer. By default it is the first.
        :returns: The same keys, each with its answer, or ``None`` if there was none in time.
        :raises NotFoundError: A target's name is still not on the topic's roster after 10 s.
        :raises ReplyDepthError: The message is not a person's, and is too deep for a task and its answer.
        """
        return self._calls().ask(tasks, timeout, step, when)

    def _calls(self) -> Responder:
        with self._origin.feed.lock:
            if self._responder is None:  # Made on first use, since most deliveries need none.
                self._responder = self._origin.responder(self._message)
            return self._responder

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Delivery belongs to its subscription; send d.message or d.message.to_dict() instead")

    def __repr__(self) -> str:
        return f"<Delivery of message {self._message.id!r}, sequence {self._message.sequence} of {self.topic.slug!r}>"


class AsyncCalls:
    """A delivery's calls as coroutines. Each runs on a thread of its own, and cancelling ends its waits and retries."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder

    async def reply(
        self,
        content: str,
        *,
        step: str | None = None,
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """See ``Delivery.reply``."""
        return await self._run(lambda calls: calls.reply(content, step, delegate_to, timeout))

    async def context(self, recent: int = 20) -> list[tuple[Message, Participant]]:
        """See ``Delivery.context``."""
        return await self._run(lambda calls: calls.context(recent))

    async def ask(
        self,
        tasks: Mapping[Target, str],
        *,
        timeout: float,
        step: str = "ask",
        when: Callable[[Message], object] | None = None,
    ) -> dict[Target, Message | None]:
        """See ``Delivery.ask``."""
        return await self._run(lambda calls: calls.ask(tasks, timeout, step, when))

    async def _run(self, call: Callable[[Responder], T]) -> T:
        # Not asyncio.to_thread(): its pool is small, and long calls would starve the rest.
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        cancelled = threading.Event()

        def run() -> None:
            try:
                outcome.set_result(call(self._responder.cancellable(cancelled)))
            except StopIteration as error:  # asyncio refuses this one, and the caller would wait for ever.
                outcome.set_exception(RuntimeError(f"when raised {error!r}"))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[run], name="laichat-call", daemon=True).start()
        try:
            result: T = await asyncio.wrap_future(outcome)
            return result
        finally:
            cancelled.set()


# The layers above read a delivery through these. Only this package's hot paths touch its slots.


origin_of: Callable[[Delivery], Origin] = attrgetter("_origin")
size_of: Callable[[Delivery], int] = attrgetter("_size")


def with_responder(delivery: Delivery, responder: Responder) -> Delivery:
    """Return a copy whose calls go through another responder."""
    copy = Delivery(delivery._message, delivery._replay, delivery._origin, delivery._sequence, delivery._size)  # noqa: SLF001
    copy._responder = responder  # noqa: SLF001
    return copy
