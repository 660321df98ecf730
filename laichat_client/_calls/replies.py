"""Waiting for replies by polling History."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from .._process.clock import monotonic
from .._transport import checks
from .._transport.scope import FOREVER, Scope, sleep_until
from ..models import Message
from .following import Follower
from .service import Service

When: TypeAlias = Callable[[Message], object] | None
Pause: TypeAlias = Callable[[float], None]
"""Waits for the next poll, given the time at which that is due unless something better is known."""

_FIRST_POLL_INTERVAL = 0.02
_POLL_INTERVAL = 1.0
_SHORTEST_POLL = 2.0


def check_when(when: When) -> None:
    if when is not None:
        checks.function("when", when, "reply")


def next_poll_at(began: float) -> float:
    """Poll quickly at first, and then once a second."""
    now = monotonic()
    return now + min(max((now - began) / 3, _FIRST_POLL_INTERVAL), _POLL_INTERVAL)


class Waiter:
    """One wait for the answers to some questions in one topic."""

    def __init__(self, service: Service, scope: Scope, deadline: float) -> None:
        self._service = service
        self._scope = scope
        self._began = monotonic()
        self._deadline = deadline
        self._poll_scope = self._new_poll_scope()

    def wait_for_one(self, message: Message | str, when: When) -> Message | None:
        question = self._service.message(message, self._poll_scope)
        return self.wait_for_all([question], when)[0]

    def wait_for_all(self, questions: list[Message], when: When, pause: Pause | None = None) -> list[Message | None]:
        """Return the answers in the order of the questions. ``None`` is never the result of a failed poll."""
        service = self._service
        topic_id = questions[0].topic_id
        all_are_tasks = all(question.delegation for question in questions)
        own_id = "" if all_are_tasks else service.own_participant(self._poll_scope).author_id
        follower = Follower(
            lambda after: service.history(topic_id, lambda: self._poll_scope, after=after),
            min(question.sequence for question in questions),
        )
        unanswered = {question.id: question for question in questions}
        answers: dict[str, Message] = {}
        while True:
            # Decided before the poll, since an answer may come while `when` runs.
            is_last = monotonic() >= self._deadline
            self._poll_scope = self._new_poll_scope()
            for reply in follower.poll(last=is_last):
                question = unanswered.get(reply.reply_to_message_id or "")
                if question and _counts(reply, question, own_id) and self._passes(reply, when):
                    answers[unanswered.pop(question.id).id] = reply
                    if not unanswered:
                        break
            if is_last or not unanswered:
                return [answers.get(question.id) for question in questions]
            (pause or self._sleep)(min(next_poll_at(self._began), self._deadline))

    def _new_poll_scope(self) -> Scope:
        """A poll rides out an outage until the wait ends. One near the end still gets time for an answer."""
        if self._scope.deadline == FOREVER:
            return self._scope
        deadline = max(self._deadline, monotonic() + _SHORTEST_POLL)
        return Scope(deadline, self._scope.interrupt, patient=True, grace=FOREVER)

    def _passes(self, reply: Message, when: When) -> bool:
        if when is None:
            return True
        passed = checks.decision(when(reply))
        self._poll_scope = self._new_poll_scope()  # The time that `when` took is not the server's delay.
        return passed

    def _sleep(self, until: float) -> None:
        sleep_until(until, self._scope.interrupt or self._service.transport.require_open)


def _counts(reply: Message, question: Message, own_id: str) -> bool:
    if reply.delegation:
        return False
    if task := question.delegation:
        return reply.author_id == task.target_author_id
    return reply.author_id != own_id
