"""Which replayed messages the agent has answered already, for ``skip_answered``."""

from __future__ import annotations

import logging
import threading

from .._calls.service import Service
from .._process.clock import monotonic
from .._transport.checks import MAX_SEQUENCE
from .._transport.scope import Scope
from ..errors import ChatError, ClosedError
from ..models import Message

log = logging.getLogger("laichat_client.agent")

_PAUSE_AFTER_FAILURE = 30.0


class Answers:
    """One topic's backlog shares one walk through History. Any worker may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.answered: set[str] = set()
        self._read_after = MAX_SEQUENCE
        self._retry_at = 0.0

    def covers(self, message: Message) -> bool:
        """Whether there is nothing more to find out about the message, for now."""
        return message.sequence >= self._read_after or monotonic() < self._retry_at

    def look_up(self, message: Message, service: Service, scope: Scope, own_id: str) -> None:
        with self._lock:
            if not self.covers(message):
                self._read(message, service, scope, own_id)

    def _read(self, message: Message, service: Service, scope: Scope, own_id: str) -> None:
        scope.check()  # The agent may have stopped while this worker waited for the lock.
        before = min(self._read_after + 1, MAX_SEQUENCE)
        try:
            for later in service.history(message.topic_id, lambda: scope, after=message.sequence, before=before):
                if later.author_id == own_id and later.reply_to_message_id and not later.delegation:
                    self.answered.add(later.reply_to_message_id)
        except ClosedError:
            raise
        except ChatError as error:
            log.warning("cannot tell which messages are answered, so their handlers run again: %s", error)
            self._retry_at = monotonic() + _PAUSE_AFTER_FAILURE
        else:
            self._read_after = message.sequence
