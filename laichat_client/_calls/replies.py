"""Wait for replies by polling History, for ``wait_for_reply`` and ``ask``.

A stream would be quicker. But a consumer has only one for each topic, so opening one would evict its own subscriber.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

from .. import _arguments as checks
from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport.scope import FOREVER, Scope, sleep_until
from ..models import Message
from . import paging, texts
from .following import Follower
from .outage_meter import OutageMeter
from .service import Service

When: TypeAlias = Callable[[Message], object] | None

# All times are in seconds.
_FIRST_POLL_INTERVAL = 0.02
_POLL_INTERVAL = 1.0
_SHORTEST_POLL = 2.0


class PollTimer(Protocol):
    """How to wait between polls, for a caller that can do better than to sleep. An agent has its stream."""

    deadline: float
    """When the wait ends. The waiter moves it when an outage has extended the wait."""

    def wait_for_poll(self, poll_at: float) -> None:
        """Return when a poll is worth making, and by the deadline. ``poll_at`` is when a sleeper would poll."""


def check_when(when: When) -> None:
    if when is not None:
        checks.function("when", when, "reply")


def next_poll_at(began: float) -> float:
    """Poll quickly at first, and then once a second."""
    now = monotonic()
    return now + min(max((now - began) / 3, _FIRST_POLL_INTERVAL), _POLL_INTERVAL)


class Waiter:
    """One wait for the answers to some questions in one topic. Given an ``OutageMeter``, outages extend the wait."""

    def __init__(self, service: Service, scope: Scope, deadline: float, outages: OutageMeter | None = None) -> None:
        self._service = service
        self._scope = scope
        self._began = monotonic()
        self._first_deadline = deadline
        self._outages = outages
        self._poll_scope = self._new_poll_scope()

    @property
    def _deadline(self) -> float:
        return self._first_deadline + (self._outages.extra_time if self._outages else 0.0)

    def wait_for_one(self, message: Message | str, when: When) -> Message | None:
        question = self._service.message(message, self._poll_scope)
        return self.wait_for_all([question], when)[0]

    def wait_for_all(
        self, questions: list[Message], when: When, timer: PollTimer | None = None
    ) -> list[Message | None]:
        """Return the answers in the order of the questions, with ``None`` for each that did not come in time.

        If the polls keep failing, this raises. So ``None`` always means that History was read, and had no answer.
        """
        service = self._service
        topic_id = questions[0].topic_id
        all_are_tasks = all(question.delegation for question in questions)
        own_id = "" if all_are_tasks else service.own_participant(self._poll_scope).author_id
        follower = Follower(
            lambda after: paging.walk(self._fetch_page, topic_id, after=after),
            min(question.sequence for question in questions),
        )
        unanswered = {question.id: question for question in questions}
        answers: dict[str, Message] = {}
        conversations = {question.root_message_id for question in questions}
        joiner = texts.joiner(service, lambda: self._poll_scope, rereads=True)
        joiner.follow_parts_of(questions)
        while True:
            # Only a poll that began after the deadline ends the wait. An earlier one may miss an answer that
            # comes in time while `when` is running.
            polled_at = monotonic()
            self._poll_scope = self._new_poll_scope()
            stored = follower.poll(last=polled_at >= self._deadline)
            related = (message for message in stored if message.root_message_id in conversations)
            for reply in filter(None, map(joiner.add, related)):
                question = unanswered.get(reply.reply_to_message_id or "")
                if question and _counts(reply, question, own_id) and self._passes(reply, when):
                    answers[unanswered.pop(question.id).id] = reply
                    if not unanswered:
                        break
            if timer:
                timer.deadline = self._deadline
            if polled_at >= self._deadline or not unanswered:
                return [answers.get(question.id) for question in questions]
            wait = timer.wait_for_poll if timer else self._sleep
            wait(min(next_poll_at(self._began), self._deadline))

    def _fetch_page(self, request: pb.HistoryRequest) -> pb.RawHistoryResponse:
        return (self._outages or self._service.transport).call(rpc.RawHistory, request, self._poll_scope)

    def _new_poll_scope(self) -> Scope:
        """A poll retries until the deadline. The last one begins at the deadline, so each gets a little time anyway."""
        if self._scope.deadline == FOREVER:
            return self._scope
        deadline = max(self._deadline, monotonic() + _SHORTEST_POLL)
        return Scope(deadline, self._scope.interrupt, patient=True, ambiguous_grace=FOREVER)

    def _passes(self, reply: Message, when: When) -> bool:
        if when is None:
            return True
        passed = checks.decision(when(reply))
        self._poll_scope = self._new_poll_scope()  # The time that `when` took is not the server's delay.
        return passed

    def _sleep(self, until: float) -> None:
        sleep_until(until, self._scope.interrupt or self._service.transport.require_open)


def _counts(reply: Message, question: Message, own_id: str) -> bool:
    """Whether a reply can be the answer. One that delegates cannot, and only a task's target can answer that task."""
    if reply.delegation:
        return False
    if task := question.delegation:
        return reply.author_id == task.target_author_id
    return reply.author_id != own_id
