"""Post progress notes. A note is a courtesy, so it never fails a handler and never holds one up for long."""

from __future__ import annotations

import logging
import weakref

from .._process.clock import monotonic
from .._texts import cutting, marks
from .._transport.scope import Interrupt, Scope
from .._transport.status import ErrorKind, classify
from ..errors import ChatError
from ..models import Message
from . import keys, posting
from .service import Post, Service

log = logging.getLogger("laichat_client.client")

_LONGEST_NOTE = 400
_TIMEOUT = 1.0
_PAUSE_AFTER_OUTAGE = 30.0  # Otherwise every note of every handler would cost a second, for as long as it lasts.

_paused_until: weakref.WeakKeyDictionary[Service, float] = weakref.WeakKeyDictionary()


def post(service: Service, message: Message, text: str, step: str, number: int, cancellation: Interrupt | None) -> None:
    """Post the note with this step and number, unless an earlier run of its handler has."""
    if monotonic() < _paused_until.get(service, 0.0):
        return
    scope = Scope(monotonic() + _TIMEOUT, cancellation, stop_grace=_TIMEOUT)
    try:
        parent_id = posting.parent_for_reply(service, message, 1, scope)
        key = keys.note_key(message.id, step, number)
        service.post(Post(message.topic_id, _content(text), key, parent_id), scope)
    except ChatError as error:
        if classify(error) is ErrorKind.OUTAGE:
            _paused_until[service] = monotonic() + _PAUSE_AFTER_OUTAGE
        log.info("dropped a progress note for message %s: %s", message.id, error)


def _content(text: str) -> str:
    content = f"{marks.NOTE} {text.strip()}"
    if len(content) <= _LONGEST_NOTE:
        return content
    return content[: cutting.cluster_boundary(content, 0, _LONGEST_NOTE - 1)] + "…"
