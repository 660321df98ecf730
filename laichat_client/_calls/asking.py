"""Delegate tasks to other agents, and gather their answers.

``plan`` checks the arguments and finds the targets. ``ask`` posts the tasks, and polls for the answers (``replies``).
In a handler it waits inside ``Workers.asking``, which lends the handler's slot. ``_agent`` describes an ask back.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _arguments as checks
from .._process.clock import monotonic
from .._transport.scope import Scope, sleep_until
from ..errors import NotFoundError
from ..models import AuthorType, Message
from . import posting
from .attempt import REPLY_STOP_GRACE, Attempt
from .keys import task_step
from .outage_meter import OutageMeter
from .replies import Waiter, When, next_poll_at
from .service import Service

log = logging.getLogger("laichat_client.client")

_ROSTER_WAIT = 10.0  # Seconds.
# Room is counted in levels of replies below the depth limit. A long answer's parts stand one level below its head.
_ROOM_FOR_TASK_AND_ANSWER = 2
_ROOM_FOR_PARTS_TOO = 3


class Task(NamedTuple):
    name: str
    """The target as the application named it."""
    target_uuid: str
    step: str
    text: str


def plan(service: Service, message: Message, texts: Mapping[Any, str], step: str, scope: Scope) -> list[Task]:
    """Check what ``ask`` was given, and find the targets. Nothing is posted yet."""
    if not isinstance(texts, Mapping):
        raise TypeError(f"tasks must be a mapping of agents to texts, not {type(texts).__name__}")
    if not texts:
        raise ValueError("ask() got no tasks; give at least one, as in {'dba': text}")
    names = [checks.author_id("a task's target", target) for target in texts]
    for name, text in zip(names, texts.values(), strict=True):
        checks.text(f"the task for {name!r}", text)
    me = service.own_participant(scope)
    if me.agent_id in names or me.author_id in names:
        raise ValueError("an agent cannot ask itself: its own messages reach no handler")
    uuids = _resolve(service, names, message.topic_id, scope)
    if len(set(uuids)) < len(uuids):
        raise ValueError("two keys in tasks name the same agent; call ask() again with another step")
    return [
        Task(name, uuid, task_step(step, uuid), text)
        for name, uuid, text in zip(names, uuids, texts.values(), strict=True)
    ]


def ask(
    service: Service,
    message: Message,
    tasks: list[Task],
    timeout: float,
    when: When,
    attempt: Attempt | None,
    scope: Scope,
) -> list[Message | None]:
    """Post the tasks, and return their answers in the same order."""
    posted = _post(service, message, tasks, scope)
    deadline = monotonic() + timeout
    waiting = attempt.agent.asking(attempt, deadline, scope.check) if attempt else contextlib.nullcontext()
    with waiting as timer:
        answers = Waiter(service, scope, deadline, OutageMeter(service.transport)).wait_for_all(posted, when, timer)
    silent = [task.name for task, answer in zip(tasks, answers, strict=True) if answer is None]
    if silent:
        log.warning(
            "%s did not answer within %g s, under message %s", ", ".join(map(repr, silent)), timeout, message.id
        )
    return answers


def _resolve(service: Service, names: list[str], topic_id: str, scope: Scope) -> list[str]:
    """Return the targets' UUIDs. Wait a while for one that is not on the roster, since it may just be starting."""
    began = monotonic()
    while True:
        try:
            return service.agent_uuids(names, topic_id, _renewed(service, scope))
        except NotFoundError:
            if monotonic() - began >= _ROSTER_WAIT:
                raise
        sleep_until(min(next_poll_at(began), began + _ROSTER_WAIT), scope.check)


def _post(service: Service, message: Message, tasks: list[Task], scope: Scope) -> list[Message]:
    # Near the depth limit, the tasks for a person's message move up the chain, so that even a long answer has room.
    # Those for an agent's message cannot move. They are posted as long as a short answer has room.
    room = _ROOM_FOR_PARTS_TOO if message.author_type is AuthorType.HUMAN else _ROOM_FOR_TASK_AND_ANSWER
    parent_id = posting.parent_for_reply(service, message, room, _renewed(service, scope))
    posted = []
    for task in tasks:
        scope.check()  # An agent that is stopping could not wait for the answer.
        post_scope = _renewed(service, scope)._replace(stop_grace=REPLY_STOP_GRACE)
        posted.append(
            posting.post_task(service, message, task.text, task.step, task.target_uuid, parent_id, post_scope)
        )
    changed = [task.name for task, one in zip(tasks, posted, strict=True) if not posting.says(one, task.text)]
    if changed:
        log.warning(
            "message %s already has a task with other text for %s; the answer will be to that earlier task",
            message.id,
            ", ".join(map(repr, changed)),
        )
    return posted


def _renewed(service: Service, scope: Scope) -> Scope:
    """Give a call the client's whole timeout. The timeout of ``ask`` begins only when the tasks are posted."""
    return scope._replace(deadline=max(scope.deadline, service.transport.deadline(None)))
