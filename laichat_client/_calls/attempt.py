"""An attempt, which is one run of an agent's handler, as the handler's calls see it.

A call behaves differently inside a handler. It waits out an outage, so that the handler's work so far is not lost, and
it ends when the agent stops. ``open_scope`` builds a ``Scope`` with those rules.

The methods of a ``Delivery`` find their attempt on the delivery. Those of the client find it in a context variable.
This file is outside ``_agent`` because both of them lie below that package, and cannot import it.
"""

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
"""Seconds for which a delivery's post goes on retrying after a stop. Its text may have cost a model call."""

_current: ContextVar[Attempt | None] = ContextVar("laichat_attempt", default=None)


class RunningAgent(Protocol):
    """What an attempt needs of the agent that runs it. ``Workers`` provides it."""

    def is_stopping(self) -> bool: ...

    def is_on_handlers_loop(self) -> bool:
        """Whether the caller is running on the event loop of the async handlers."""

    def asking(
        self, attempt: Attempt, deadline: float, interrupt: Interrupt
    ) -> AbstractContextManager[PollTimer | None]:
        """Lend the attempt's slot while it waits for answers, and give it a way to wait for the next poll."""


class _NoAgent:
    """Stands in for the agent in a child that a handler has forked. The agent and its threads stay in the parent."""

    def is_stopping(self) -> bool:
        return False

    def is_on_handlers_loop(self) -> bool:
        return False

    def asking(
        self, attempt: Attempt, deadline: float, interrupt: Interrupt
    ) -> AbstractContextManager[PollTimer | None]:
        return contextlib.nullcontext()


class Attempt:
    """The state that the calls of one attempt share.

    The handler's thread may use it, and so may any threads and asyncio tasks that the handler starts.
    """

    def __init__(self, service: Service, agent: RunningAgent, default_step: str) -> None:
        self.default_step = default_step
        self.is_void = False
        """Whether the attempt was cut short, as when a stop ends one of its calls.

        The message then stays unmarked, even if the handler catches the error and returns.
        """
        self.is_over = False
        self.gave_up_on: ChatError | None = None
        """The last error that a patient call raised. It has been waited out already, so it counts as a failure."""
        self._agent = agent
        self._service = service
        self._pid = os.getpid()
        self._single_reply_to: str | None = None
        self._reply_ids: set[str] = set()
        self._began = monotonic()  # Each call moves this forward by its own length. See working_time.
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
        # The handler's asyncio tasks and forked children inherit the context variable, and may outlive the handler. A
        # call of another client does not belong to the attempt either.
        if attempt is None or attempt.is_over or attempt._service is not service or attempt.is_in_forked_child:  # noqa: SLF001
            return None
        return attempt

    def working_time(self) -> float:
        """Return the seconds since the attempt began, less those that it has spent in calls of the SDK.

        A call may be waiting out an outage, and a liveness check must not take that for a handler that is stuck.
        """
        return (self._calling_since if self._calls else monotonic()) - self._began

    def require_running(self) -> None:
        if self.agent.is_stopping():
            raise stopping_error()

    @contextlib.contextmanager
    def calling(self, patient: bool) -> Iterator[None]:
        """Wrap one call of the SDK, to time it and to learn how it ended. A void attempt can make no further call."""
        if self.is_void:
            raise stopping_error()
        if not self._calls:
            self._calling_since = monotonic()
        self._calls.append(None)
        try:
            yield
        except ChatError as error:
            if isinstance(error, ClosedError) and self.agent.is_stopping():
                self.is_void = True
            if patient:
                self.gave_up_on = error
            raise
        finally:
            self._calls.pop()
            if not self._calls:
                now = monotonic()
                self._began += now - self._calling_since
                self._calling_since = now

    # After a restart, skip_answered skips every message to which the agent has replied. If a handler replied twice and
    # the restart came between the two, its second reply would never be posted. These methods catch such handlers.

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
        """Warn if this is the handler's second reply.

        It is not refused, since it is probably the real answer, which may have cost a model call.
        """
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
    """Build the scope of a call that may be part of an attempt.

    Outside an attempt, the call ends at its timeout. Inside one, a stop ends it too, and if it was given no timeout it
    is patient: it waits out outages. ``cancellation`` raises when the asyncio task that awaits the call is cancelled.
    """
    deadline = service.transport.deadline(timeout)
    # No stop can reach a forked child, so its calls must not wait without limit.
    if attempt is None or attempt.is_in_forked_child:
        yield Scope(deadline, cancellation, stop_grace=stop_grace)
        return

    def interrupt() -> None:
        if cancellation:
            cancellation()
        attempt.require_running()

    # A blocking call in an async handler is never patient. It would hold up the event loop for the whole outage.
    patient = timeout is None and not attempt.agent.is_on_handlers_loop()
    with attempt.calling(patient):
        if patient:
            yield Scope(FOREVER, interrupt, patient=True, ambiguous_grace=AMBIGUOUS_GRACE, stop_grace=stop_grace)
        else:
            yield Scope(deadline, interrupt, stop_grace=stop_grace)


def stopping_error() -> ClosedError:
    """Return the error with which a stop ends a handler's call."""
    return ClosedError("the agent is stopping; this message will be handled again at the next start")
