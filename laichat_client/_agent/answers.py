"""Which replayed messages the agent has answered already, for ``skip_answered``.

If an agent is killed after a reply and before the ACK, the message comes again. The reply is then somewhere after it in
the topic's history, so this file reads forward from the message, and collects the parents of the agent's own replies.
That one walk also covers all the later messages of the backlog.
"""

from __future__ import annotations

import logging
import threading

from .._arguments import MAX_SEQUENCE
from .._calls import texts
from .._calls.service import UNCLEAR_FROM_DEPTH, Service
from .._process.clock import monotonic
from .._transport.scope import Scope
from ..errors import ChatError, ClosedError
from ..models import Message

log = logging.getLogger("laichat_client.agent")

# After a walk has failed, no other is tried for this many seconds, so that not every message waits for a failing call.
_PAUSE_AFTER_FAILURE = 30.0


class _Walk:
    """What has been read of one topic's history, for the replays of one generation."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.lock = threading.Lock()
        self.answered: set[str] = set()
        self.read_after = MAX_SEQUENCE  # Everything after this sequence has been read.
        self.retry_at = 0.0


class Answers:
    """Keeps the latest walk of each topic. Any worker may use it."""

    def __init__(self, service: Service, own_id: str) -> None:
        self._service = service
        self._own_id = own_id
        self._lock = threading.Lock()
        self._walks: dict[str, _Walk] = {}

    def has_answer(self, message: Message, generation: int, scope: Scope) -> bool:
        """Whether the agent has replied to the message. It may block to read History.

        In doubt the result is ``False``, since running a handler twice is better than losing a question.
        """
        # This deep in a conversation, a reply under this message may have been moved up from a later one.
        if message.reply_depth >= UNCLEAR_FROM_DEPTH:
            return False
        with self._lock:
            walk = self._walks.get(message.topic_id)
            # Start again after a reconnect, since another process may have answered between the two streams.
            if walk is None or walk.generation < generation:
                walk = _Walk(generation)
                self._walks[message.topic_id] = walk
        with walk.lock:
            if message.sequence < walk.read_after and monotonic() >= walk.retry_at:
                self._read(walk, message, scope)
            return message.id in walk.answered

    def _read(self, walk: _Walk, message: Message, scope: Scope) -> None:
        scope.check()  # The agent may have stopped while this worker waited for the lock.
        before = min(walk.read_after + 1, MAX_SEQUENCE)
        joiner = texts.joiner(self._service, lambda: scope)
        try:
            for later in self._service.history(message.topic_id, lambda: scope, after=message.sequence, before=before):
                if later.author_id == self._own_id and not later.delegation:
                    text = joiner.add(later)
                    if text and text.reply_to_message_id:
                        walk.answered.add(text.reply_to_message_id)
        except ClosedError:
            raise
        except ChatError as error:
            log.warning("cannot tell which messages are answered, so their handlers run again: %s", error)
            walk.retry_at = monotonic() + _PAUSE_AFTER_FAILURE
        else:
            walk.read_after = message.sequence
