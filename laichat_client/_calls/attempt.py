"""One run of an agent's handler, as its calls see it, and the one function that builds their scopes."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

from .._process.clock import monotonic
from .._transport.scope import FOREVER, Interrupt, Scope
from .._transport.status import AMBIGUOUS_GRACE
from ..errors import ChatError, ClosedError
from .replies import PollTimer
from .service import Service

log = logging.getLogger("laichat_client.agent")

REPLY_STOP_GRACE = 0.25
"""Seconds for which a stop lets a delivery's post retry. Its text may have cost a model call."""

_current: ContextVar[Attempt | None] = ContextVar("laichat_attempt", default=None)


class RunningAgent(Protocol):
    """What an attempt needs of the agent that runs it."""

    def is_stopping(self) -> bool: ...

    def is_on_handlers_loop(self) -> bool:
        """Whether the caller is running on the event loop of the async handlers."""

    def asking(
        self, attempt: Attempt, deadline: float, interrupt: Interrupt
    ) -> AbstractContextManager[PollTimer | None]:
        """Lend the attempt's slot while it waits for answers, and give it a way to wait for the next poll."""


class _NoAgent:
    """The agent in a child that a handler has forked. The agent, its stop and its workers stay in the parent."""

    def is_stopping(self) -> bool:
        return False

    def is_on_handlers_loop(self) -> bool:
        return False

    def asking(
        self, attempt: Attempt, deadline: float, interrupt: Interrupt
    ) -> AbstractContextManager[PollTimer | None]:
        return contextlib.nullcontext()


class Attempt:
    """The handler's thread, and any threads and tasks that it starts, may use it."""

    def __init__(self, service: Service, agent: RunningAgent, default_step: str) -> None:
        self.default_step = default_step
        self.is_void = False
        """A stop has ended one of its waits, so whatever the handler does next does not count."""
        self.is_over = False
        self.gave_up_on: ChatError | None = None
        """The last error that a call raised after waiting for it to pass. It gets no second grace."""
        self._agent = agent
        self._service = service
        self._pid = os.getpid()
        self._single_reply_to: str | None = None
        self._reply_ids: set[str] = set()
        self._began = monotonic()
        self._calling_since = 0.0
        self._calls: list[None] = []  # One entry for each call in progress. Unlike a counter, a list needs no lock.

    @property
    def is_in_forked_child(self) -> bool:
        return self._pid != os.getpid()

    @property
    def agent(self) -> RunningAgent:
        return _NoAgent() if self.is_in_forked_child else self._agent

    def enter(self) -> None:
        """Let the client's calls in this context find the attempt."""
        _current.set(self)

    @staticmethod
    def current(service: Service) -> Attempt | None:
        """Return the attempt that a call of this client belongs to, if any."""
        attempt = _current.get()
        # The handler's tasks and forked children inherit its context, and may outlive it.
        if attempt is None or attempt.is_over or attempt._service is not service or attempt.is_in_forked_child:  # noqa: SLF001
            return None
        return attempt

    def void(self) -> None:
        self.is_void = True

    def end(self) -> None:
        self.is_over = True

    def working_time(self) -> float:
        """Seconds at work, less those spent waiting inside the SDK."""
        return (self._calling_since if self._calls else monotonic()) - self._began

    def require_running(self) -> None:
        if self.agent.is_stopping():
            raise stopping()

    @contextlib.contextmanager
    def calling(self, patient: bool) -> Iterator[None]:
        """Wrap one call of the SDK."""
        if self.is_void:
            raise stopping()
        if not self._calls:
            self._calling_since = monotonic()
        self._calls.append(None)
        try:
            yield
        except ChatError as error:
            if isinstance(error, ClosedError) and self.agent.is_stopping():
                self.void()
            if patient:
                self.gave_up_on = error
            raise
        finally:
            self._calls.pop()
            if not self._calls:
                now = monotonic()
                self._began += now - self._calling_since
                self._calling_since = now

    # After a restart, skip_answered takes any direct reply for the answer.

    def expect_single_reply(self, expected: bool, message_id: str) -> None:
        self._single_reply_to = message_id if expected else None

    def check_step(self, parent_id: str, step: str) -> None:
        """Refuse a reply that is plainly not the answer. Call this for replies that do not delegate."""
        if parent_id == self._single_reply_to and step != "reply":
            raise ValueError(
                f"a handler with skip_answered=True posts one reply, so it cannot use step={step!r}: "
                "after a restart, that reply would be taken for the answer. To say what is going on, use d.progress()"
            )

    def count_reply(self, parent_id: str, reply_id: str) -> None:
        """Warn of a second reply. It is not refused, since it is probably the answer that was paid for."""
        if parent_id != self._single_reply_to or reply_id in self._reply_ids:
            return
        self._reply_ids.add(reply_id)
        if len(self._reply_ids) == 2:
            log.warning(
                "a handler with skip_answered=True replied twice to message %s; a restart between the two "
                "would lose the second reply, so drop skip_answered, or post the first with d.progress()",
                parent_id,
            )


@contextlib.contextmanager
def open_scope(
    service: Service,
    attempt: Attempt | None,
    timeout: float | None,
    *,
    stop_grace: float = 0.0,
    cancellation: Interrupt | None = None,
) -> Iterator[Scope]:
    """Build the scope of a call that a handler may make. There, it waits out outages unless it has a timeout."""
    deadline = service.transport.deadline(timeout)
    # No stop can reach a forked child, so its calls must not wait without limit.
    if attempt is None or attempt.is_in_forked_child:
        yield Scope(deadline, cancellation, stop_grace=stop_grace)
        return

    def interrupt() -> None:
        if cancellation:
            cancellation()
        attempt.require_running()

    # Waiting on the event loop would hold up every async handler for the whole outage.
    patient = timeout is None and not attempt.agent.is_on_handlers_loop()
    with attempt.calling(patient):
        if patient:
            yield Scope(FOREVER, interrupt, patient=True, ambiguous_grace=AMBIGUOUS_GRACE, stop_grace=stop_grace)
        else:
            yield Scope(deadline, interrupt, stop_grace=stop_grace)


def stopping() -> ClosedError:
    return ClosedError("the agent is stopping; this message will be handled again at the next start")
