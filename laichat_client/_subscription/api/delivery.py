"""A message as one subscription handed it out."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

from ... import _arguments as checks
from ..._arguments import ParticipantLike
from ..._calls import asking, context, notes, posting, replies
from ..._calls.attempt import REPLY_STOP_GRACE, Attempt, open_scope
from ..._calls.service import Service
from ..._process.threads import in_thread
from ..._texts import commands, prompt
from ..._transport.scope import Interrupt
from ...errors import InvalidArgumentError, MessageTooLargeError, NotFoundError, ReplyDepthError
from ...models import Message, Participant, PostResult, Topic
from ..rules.feed import Origin

T = TypeVar("T")
Target = TypeVar("Target", bound=ParticipantLike)

# After one of these errors, the step of the failed post may be used again for another text. See `Delivery._claim`.
_NOTHING_WAS_STORED = (
    TypeError,
    ValueError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
)


class Delivery:
    """One delivery of a message. Pass it to ``mark_processed`` when the work on it is done.

    Any thread may use it. Its properties make no call, and its methods block. In an agent's handler, all but
    ``progress`` wait out an outage of the chat service, and raise ``ClosedError`` if the agent stops meanwhile. In an
    ``async def`` handler they raise ``RuntimeError``, so use ``aio`` there.
    """

    __slots__ = ("_attempt", "_message", "_notes", "_origin", "_replay", "_sequence", "_size", "_steps")

    def __init__(self, message: Message, replay: bool, origin: Origin, sequence: int, size: int) -> None:
        self._message = message
        self._replay = replay
        self._origin = origin
        self._sequence = sequence
        self._size = size
        # The run of a handler that this delivery was made for, if any. A context variable would not do, since the
        # threads that a handler starts do not inherit it.
        self._attempt: Attempt | None = None
        self._steps: dict[str, object] = {}  # What has been posted under each step.
        self._notes = 0  # How often `progress` was called. A note's number goes into its idempotency key.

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
    def command(self) -> str | None:
        """The command that the text begins with, in lower case and without the slash, or ``None``.

        It is ``"deploy"`` for ``/Deploy x``, ``/deploy@name x`` and ``@name /deploy x``, whoever that name belongs
        to. It makes no call, so it suits an agent's ``order_by``.
        """
        command = commands.parse(self._message.content, self._service.own_names())
        return command.name if command else None

    @property
    def aio(self) -> AsyncCalls:
        """This delivery's calls, for ``async def`` code."""
        return AsyncCalls(self)

    def reply(
        self,
        content: str,
        *,
        step: str | None = None,
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """Answer the message as ``Client.reply`` does: once, however often it is delivered.

        A text that the server finds too long is posted in parts.

        ``step`` defaults to ``"reply"``, and to ``"error"`` in an agent's ``on_error``. Using a step
        again for another text raises ``ValueError``, since the server would drop that text. If you pass
        ``timeout``, it raises during an outage instead of waiting, even in a handler.
        """
        self._refuse_to_block("reply")
        return self._reply(content, step, delegate_to, timeout)

    def progress(self, text: str) -> None:
        """Tell the message's author what is going on, in a note that is never taken for the answer.

        A note is cut to 400 characters. Notes are counted, so a handler that runs again repeats none. It
        blocks for a second at most, and never raises for the service's sake: a note that cannot be posted is
        dropped. After an outage has cost one note, the client drops the next ones for 30 s.
        """
        self._refuse_to_block("progress")
        self._progress(text)

    def chat_messages(self, max_chars: int = 20_000, recent: int = 20) -> list[Any]:
        """Return the message and its context as the ``role`` and ``content`` dicts that chat models take.

        The agent's own texts are ``assistant`` turns. Every other text stands in a ``user`` turn, as
        ``<message from="Alice">...</message>``. Roles alternate, and a user begins. The message is last, and the one
        that it replies to comes right before it. Long texts are joined. Notes and unfinished texts are left
        out, unless the message replies to one.

        :param max_chars: The most characters in all the turns together; 500 or more. The message and its parent
            get them first, then their conversation, and then the rest of the topic, where a text gets a fifth at
            most. A text that does not fit loses its middle.
        :param recent: How many earlier texts to take from the topic, and as many from the conversation.
        """
        self._refuse_to_block("chat_messages")
        return self._chat_messages(max_chars, recent)

    def context(self, recent: int = 20) -> list[tuple[Message, Participant]]:
        """Return the stored messages around this one with their authors, as ``Client.get_context`` does."""
        self._refuse_to_block("context")
        return self._context(recent)

    def ask(
        self,
        tasks: Mapping[Target, str],
        *,
        timeout: float,
        step: str = "ask",
        when: Callable[[Message], object] | None = None,
    ) -> dict[Target, Message | None]:
        """Delegate tasks to other agents, and wait for their answers side by side.

        Asking again after a replay posts nothing new, and finds the earlier answers. While an agent's
        handler waits here, tasks that are delegated to that agent may run in its place.

        :param tasks: The text of each task, by its target: an agent id, a UUID or a ``Participant``.
        :param timeout: Seconds to wait for the answers. In a handler, an outage that a poll meets does not count.
            In the plain loop, an outage that outlasts it raises.
        :param step: Needed only to ask the same target a second question.
        :param when: Which of a target's direct replies is the answer. By default it is the first. A progress
            note is never one, and a long reply comes whole.
        :returns: The same keys, each with its answer, or ``None`` if there was none in time.
        :raises NotFoundError: A target's name is still not on the topic's roster after 10 s.
        :raises ReplyDepthError: The message is not a person's, and is too deep for a task and its answer.
        """
        self._refuse_to_block("ask")
        return self._ask(tasks, timeout, step, when)

    @property
    def _service(self) -> Service:
        service: Service = self._origin.driver.service
        return service

    @property
    def _default_step(self) -> str:
        return self._attempt.default_step if self._attempt else "reply"

    def _reply(
        self,
        content: str,
        step: str | None,
        delegate_to: ParticipantLike | None,
        timeout: float | None,
        cancellation: Interrupt | None = None,
    ) -> PostResult:
        service = self._service
        attempt = self._attempt
        content = checks.repaired_text("content", content)
        if step is None:
            step = self._default_step
        checks.text("step", step)
        if attempt and delegate_to is None:
            attempt.check_step(self._message.id, step)
        cure = "give each further reply its own step, as in d.reply(text, step='result')"
        with (
            open_scope(service, attempt, timeout, stop_grace=REPLY_STOP_GRACE, cancellation=cancellation) as scope,
            self._claim({step: (content, delegate_to)}, f"a different reply with step={step!r}; {cure}"),
        ):
            result = posting.reply(service, self._message, content, step, delegate_to, scope)
        if attempt and delegate_to is None:
            attempt.count_reply(self._message.id, result.message.id)
        return result

    def _progress(self, text: str, cancellation: Interrupt | None = None) -> None:
        text = checks.repaired_text("text", text)
        self._notes += 1
        # A stop that interrupts one of the attempt's calls voids the attempt, and the message is handled again. A note
        # is not worth that, so it is posted outside the attempt's scope.
        if self._attempt is None or not self._attempt.is_void:
            notes.post(self._service, self._message, text, self._default_step, self._notes, cancellation)

    def _chat_messages(self, max_chars: int, recent: int, cancellation: Interrupt | None = None) -> list[Any]:
        service = self._service
        max_chars = checks.integer("max_chars", max_chars, least=prompt.SMALLEST_BUDGET)
        recent = checks.integer("recent", recent)
        with open_scope(service, self._attempt, None, cancellation=cancellation) as scope:
            return prompt.turns(context.for_prompt(service, self._message, recent, scope), max_chars)

    def _context(self, recent: int, cancellation: Interrupt | None = None) -> list[tuple[Message, Participant]]:
        service = self._service
        recent = checks.integer("recent", recent)
        with open_scope(service, self._attempt, None, cancellation=cancellation) as scope:
            return context.with_authors(service, self._message, recent, scope)

    def _ask(
        self,
        texts: Mapping[Target, str],
        timeout: float,
        step: str,
        when: replies.When,
        cancellation: Interrupt | None = None,
    ) -> dict[Target, Message | None]:
        service = self._service
        timeout = checks.seconds("timeout", timeout)
        checks.text("step", step)
        replies.check_when(when)
        with open_scope(service, self._attempt, None, cancellation=cancellation) as scope:
            tasks = asking.plan(service, self._message, texts, step, scope)
            posts = {task.step: task.text for task in tasks}
            with self._claim(posts, f"another task for that agent with step={step!r}"):
                answers = asking.ask(service, self._message, tasks, timeout, when, self._attempt, scope)
        return dict(zip(texts, answers, strict=True))

    def _refuse_to_block(self, name: str) -> None:
        """Raise if an async handler has called the blocking form of a method."""
        if self._attempt and self._attempt.agent.is_on_handlers_loop():
            raise RuntimeError(f"d.{name}() would block every async handler; use `await d.aio.{name}(...)`")

    @contextlib.contextmanager
    def _claim(self, posts: Mapping[str, object], conflict: str) -> Iterator[None]:
        """Reserve steps for these posts, and raise ``ValueError`` if one was used for another text.

        The step goes into the idempotency key. So the server would take a second text for a repeat, and drop it.
        """
        free = posts.keys() - self._steps.keys()
        try:
            if any(self._steps.setdefault(step, post) != post for step, post in posts.items()):
                raise ValueError(f"this delivery already has {conflict}")
            yield
        except _NOTHING_WAS_STORED:  # After any other error the post may have been stored, so its step stays taken.
            for step in free:
                self._steps.pop(step, None)
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Delivery belongs to its subscription; send d.message or d.message.to_dict() instead")

    def __repr__(self) -> str:
        return f"<Delivery of message {self._message.id!r}, sequence {self._message.sequence} of {self.topic.slug!r}>"


class AsyncCalls:
    """A delivery's calls as coroutines. Each has a thread to itself, and cancelling ends its waits and retries."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery

    async def reply(
        self,
        content: str,
        *,
        step: str | None = None,
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """See ``Delivery.reply``."""
        return await _run(self._delivery._reply, content, step, delegate_to, timeout)  # noqa: SLF001

    async def progress(self, text: str) -> None:
        """See ``Delivery.progress``."""
        await _run(self._delivery._progress, text)  # noqa: SLF001

    async def chat_messages(self, max_chars: int = 20_000, recent: int = 20) -> list[Any]:
        """See ``Delivery.chat_messages``."""
        return await _run(self._delivery._chat_messages, max_chars, recent)  # noqa: SLF001

    async def context(self, recent: int = 20) -> list[tuple[Message, Participant]]:
        """See ``Delivery.context``."""
        return await _run(self._delivery._context, recent)  # noqa: SLF001

    async def ask(
        self,
        tasks: Mapping[Target, str],
        *,
        timeout: float,
        step: str = "ask",
        when: Callable[[Message], object] | None = None,
    ) -> dict[Target, Message | None]:
        """See ``Delivery.ask``."""
        return await _run(self._delivery._ask, tasks, timeout, step, when)  # noqa: SLF001


async def _run(call: Callable[..., T], *args: object) -> T:
    """Run a blocking call on a thread of its own. If the coroutine is cancelled, the call's next wait ends it."""
    cancelled = threading.Event()

    def cancellation() -> None:
        if cancelled.is_set():
            raise CancelledError

    try:
        return await in_thread(lambda: call(*args, cancellation))
    finally:
        cancelled.set()


# The rest of this package reaches into a delivery through these functions. As attributes, users would see them too.


origin_of: Callable[[Delivery], Origin] = attrgetter("_origin")
size_of: Callable[[Delivery], int] = attrgetter("_size")


def is_current(delivery: Delivery) -> bool:
    """Whether the delivery's generation is still live."""
    return origin_of(delivery).is_current


def mark(delivery: Delivery) -> bool:
    """Record it as processed, and return whether that counted. Its subscription's lock must be held."""
    origin = delivery._origin  # noqa: SLF001
    return not origin.driver.closed and origin.feed.mark(origin.generation, delivery._sequence, delivery._message)  # noqa: SLF001


def for_attempt(delivery: Delivery, attempt: Attempt, message: Message) -> Delivery:
    """Return a copy whose calls belong to one run of a handler. For a last part, ``message`` is the whole text."""
    copy = Delivery(message, delivery._replay, delivery._origin, delivery._sequence, delivery._size)  # noqa: SLF001
    copy._attempt = attempt  # noqa: SLF001
    return copy
