"""What ``d.reply``, ``d.context`` and ``d.ask`` do. An agent extends this for its handlers."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar

from .._calls import context, replies
from .._calls.service import Service
from .._subscription import Target
from .._transport import checks
from .._transport.checks import ParticipantLike
from ..errors import ClosedError, InvalidArgumentError, MessageTooLargeError, NotFoundError, ReplyDepthError
from ..models import Message, Participant, PostResult

_NOTHING_WAS_STORED = (
    TypeError,
    ValueError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
)


class DeliveryCalls:
    def __init__(self, service: Service, message: Message, default_step: str = "reply") -> None:
        self.service = service
        self.cancelled: threading.Event | None = None
        self._message = message
        self._default_step = default_step
        self._used_steps: dict[str, object] = {}

    def reply(
        self, content: str, step: str | None, delegate_to: ParticipantLike | None, timeout: float | None
    ) -> PostResult:
        with self.session("reply", timeout) as service:
            checks.text("content", content)
            step = self._default_step if step is None else checks.text("step", step)
            cure = "give each further reply its own step, as in d.reply(text, step='result')"
            with self._claim({step: (content, delegate_to)}, f"a different reply with step={step!r}; {cure}"):
                return service.reply(self._message, content, step, delegate_to, service.transport.deadline(timeout))

    def context(self, recent: int) -> list[tuple[Message, Participant]]:
        with self.session("context") as service:
            deadline = service.transport.deadline(None)
            return context.with_authors(service, self._message, checks.integer("recent", recent), deadline)

    def ask(
        self, tasks: Mapping[Target, str], timeout: float, step: str, when: replies.When
    ) -> dict[Target, Message | None]:
        with self.session("ask") as service:
            if not isinstance(tasks, Mapping):
                raise TypeError(f"tasks must be a mapping of agents to texts, not {type(tasks).__name__}")
            if not tasks:
                raise ValueError("ask() got no tasks; give at least one, as in {'dba': text}")
            names = [checks.author_id("a task's target", target) for target in tasks]
            texts = [
                checks.text(f"the task for {name!r}", text) for name, text in zip(names, tasks.values(), strict=True)
            ]
            timeout, step = checks.seconds("timeout", timeout), checks.text("step", step)
            replies.check_when(when)
            me = service.own_participant(service.transport.deadline(None))
            if {me.agent_id, me.author_id} & set(names):
                raise ValueError("an agent cannot ask itself: its own messages reach no handler")
            by_uuid = dict(zip(replies.resolve_targets(service, names, self._message.topic_id), texts, strict=True))
            if len(by_uuid) < len(tasks):
                raise ValueError("two keys in tasks name the same agent; call ask() again with another step")
            posts = {replies.task_step(step, uuid): text for uuid, text in by_uuid.items()}
            with self._claim(posts, f"another task for that agent with step={step!r}"):
                return dict(zip(tasks, replies.ask(service, self._message, by_uuid, step, timeout, when), strict=True))

    def cancellable(self, cancelled: threading.Event) -> DeliveryCalls:
        view = copy.copy(self)
        view.cancelled = cancelled
        return view

    def session(self, name: str, timeout: float | None = None) -> contextlib.AbstractContextManager[Service]:
        """Return the service for the call of this name. With a timeout, it raises in an outage."""
        service = self.service if self.cancelled is None else self.service.interruptible(self.interrupt)
        return contextlib.nullcontext(service)

    def interrupt(self) -> None:
        if self.cancelled and self.cancelled.is_set():
            raise ClosedError("the call was cancelled")
        self.service.transport.require_open()

    @contextlib.contextmanager
    def _claim(self, posts: Mapping[str, object], conflict: str) -> Iterator[None]:
        """Refuse a second text for a step, which the server would drop."""
        free = posts.keys() - self._used_steps.keys()
        try:
            if any(self._used_steps.setdefault(step, post) != post for step, post in posts.items()):
                raise ValueError(f"this delivery already has {conflict}")
            yield
        except _NOTHING_WAS_STORED:  # After any other error the steps stay taken.
            for step in free:
                self._used_steps.pop(step, None)
            raise


client_session: ContextVar[Callable[[Service], contextlib.AbstractContextManager[Service]]] = ContextVar(
    "laichat_client_session", default=contextlib.nullcontext
)
"""Wraps the client's own posts and waits. In an agent's handler, it refuses them once the attempt is void.

It gives a service that a stop interrupts. Posts do not use that one, since they may carry paid work.
"""
