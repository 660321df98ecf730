"""Which replayed messages the agent has answered already, for ``skip_answered``."""

from __future__ import annotations

import logging
import threading

from .._client import Service
from .._transport.checks import MAX_SEQUENCE
from .._transport.clock import monotonic
from ..errors import ChatError, ClosedError
from ..models import Message

log = logging.getLogger("laichat_client.agent")

_PAUSE_AFTER_FAILURE = 30.0


class Answers:
    """One topic's backlog shares one walk through History. Any worker may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answered: set[str] = set()
        self._read_after = MAX_SEQUENCE
        self._retry_at = 0.0

    def has_answer(self, message: Message, service: Service, own_id: str) -> bool:
        with self._lock:
            if message.sequence < self._read_after and monotonic() >= self._retry_at:
                self._read(message, service, own_id)
            return message.id in self._answered

    def _read(self, message: Message, service: Service, own_id: str) -> None:
        service.interrupt()  # The agent may have stopped while this worker waited for the lock.
        before = min(self._read_after + 1, MAX_SEQUENCE)
        try:
            for later in service.history(
                message.topic_id, lambda: service.transport.deadline(None), after=message.sequence, before=before
            ):
                if later.author_id == own_id and later.reply_to_message_id and not later.delegation:
                    self._answered.add(later.reply_to_message_id)
        except ClosedError:
            raise
        except ChatError as error:
            log.warning("cannot tell which messages are answered, so their handlers run again: %s", error)
            self._retry_at = monotonic() + _PAUSE_AFTER_FAILURE
        else:
            self._read_after = message.sequence
