"""Waiting for replies, and delegating tasks whose answers are waited for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

from .._process.clock import monotonic
from .._transport import checks
from .._transport.backoff import sleep_until
from ..errors import ChatError, NotFoundError
from ..models import Message
from .following import Follower
from .service import INVESTIGATE, Service, reply_key

T = TypeVar("T")
When: TypeAlias = Callable[[Message], object] | None

_FIRST_POLL_INTERVAL, _POLL_INTERVAL = 0.02, 1.0
_SHORTEST_POLL_TIMEOUT = 2.0
_ROSTER_WAIT = 10.0


def task_step(step: str, target_uuid: str) -> str:
    """The step of a task that ``ask`` posts. Its key is stored on servers, so this must never change."""
    return f"{step}:{target_uuid}"


def check_when(when: When) -> None:
    if when is not None:
        checks.function("when", when, "reply")


def _pause(service: Service, began: float, deadline: float) -> None:
    """Poll quickly at first, and then once a second."""
    now = monotonic()
    sleep_until(
        min(now + min(max((now - began) / 3, _FIRST_POLL_INTERVAL), _POLL_INTERVAL), deadline), service.interrupt
    )


def wait_for_one(service: Service, message: Message | str, deadline: float, when: When) -> Message | None:
    waiter = _Waiter(service, deadline)
    question = waiter.persist(lambda: service.message(message, waiter.call_deadline()))
    return waiter.wait_for_answers([question], when)[0]


def resolve_targets(service: Service, names: list[str], topic_id: str) -> list[str]:
    """Return the targets' UUIDs. A team that starts together needs a moment to reach the roster."""
    began = monotonic()
    while True:
        try:
            return service.agent_uuids(names, topic_id, service.transport.deadline(None))
        except NotFoundError:
            if monotonic() - began >= _ROSTER_WAIT:
                raise
        _pause(service, began, began + _ROSTER_WAIT)


def ask(
    service: Service, message: Message, tasks: dict[str, str], step: str, timeout: float, when: When
) -> list[Message | None]:
    """Post a task for each target's UUID, and return the answers in the same order."""
    parent_id = service.parent_for_reply(message, 2, service.transport.deadline(None))

    def post(target: str) -> Message:
        service.interrupt()
        key, deadline = reply_key(message.id, task_step(step, target)), service.transport.deadline(None)
        return service.post(message.topic_id, tasks[target], parent_id, target, INVESTIGATE, key, deadline).message

    posted = list(map(post, tasks))
    return _Waiter(service, monotonic() + timeout).wait_for_answers(posted, when)


class _Waiter:
    def __init__(self, service: Service, deadline: float) -> None:
        self._service = service
        self._began, self._deadline = monotonic(), deadline
        self._policy = service.transport.retry_policy()

    def call_deadline(self) -> float:
        """A poll near the end still gets time for an answer, but not a whole timeout more."""
        return min(self._service.transport.deadline(None), max(self._deadline, monotonic() + _SHORTEST_POLL_TIMEOUT))

    def persist(self, call: Callable[[], T]) -> T:
        """Try until the deadline, and then raise, so that an outage never looks like silence."""
        while True:
            try:
                result = call()
            except ChatError as error:
                now = monotonic()
                if (
                    self._service.waits_out_outages
                    or now >= self._deadline
                    or not self._policy.should_retry(error, now)
                ):
                    raise
            else:
                self._policy.token_accepted()
                return result
            _pause(self._service, self._began, self._deadline)

    def wait_for_answers(self, questions: list[Message], when: When) -> list[Message | None]:
        """The questions must be in one topic."""
        service, topic_id = self._service, questions[0].topic_id
        own_id = ""
        if not all(question.delegation for question in questions):
            own_id = self.persist(lambda: service.own_participant(self.call_deadline())).author_id
        unanswered, answers = {question.id: question for question in questions}, {}
        follower = Follower(
            lambda after: service.history(topic_id, self.call_deadline, after=after),
            min(question.sequence for question in questions),
        )

        unfinished_poll: Iterator[Message] | None = None
        polled_at = 0.0

        def next_reply() -> Message | None:
            """Return the current poll's next reply that counts, or ``None`` at its end."""
            nonlocal unfinished_poll, polled_at
            if unfinished_poll is None:
                polled_at = monotonic()
            poll, unfinished_poll = unfinished_poll or follower.poll(), None
            for reply in poll:
                question = unanswered.get(reply.reply_to_message_id or "")
                if question and not reply.delegation:
                    task = question.delegation
                    if reply.author_id == task.target_author_id if task else reply.author_id != own_id:
                        unfinished_poll = poll
                        return reply
            return None

        while unanswered:
            if reply := self.persist(next_reply):
                if when is None or checks.decision(when(reply)):
                    answers[unanswered.pop(reply.reply_to_message_id or "").id] = reply
            elif polled_at >= self._deadline:  # Not the time now: an answer may have come while `when` ran.
                break
            else:
                _pause(service, self._began, self._deadline)
        return [answers.get(question.id) for question in questions]
