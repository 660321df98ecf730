"""What filters need to know beyond the message itself: the agent's names, and who wrote a parent."""

from __future__ import annotations

import copy
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from ..client import Client
from ..errors import ChatError, NotFoundError
from ..models import Message
from . import mentions

_REMEMBERED_PARENTS = 10_000
_NAME_LOOKUP_SPACING = 0.1


class Parent(NamedTuple):
    author_id: str
    delegated_to: str | None


class Directory:
    """Any thread may use it. A lookup that fails raises, so that no message is misrouted."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._names_read_at = time.monotonic()
        self._me = client.get_my_participant()
        self.author_id = self._me.author_id
        self._names_failure: ChatError | None = None
        self._names_failed_at = 0.0
        self._names_lock = threading.Lock()
        self._parents: OrderedDict[str, Parent] = OrderedDict()
        self._parents_lock = threading.Lock()

    def is_mentioned(self, message: Message, arrived_at: float) -> bool:
        text = mentions.fold(message.content)
        if not mentions.could_mention(text):
            return False
        if mentions.mentions(text, [self._me.agent_id]):  # The one name that never changes.
            return True
        began = time.monotonic()
        with self._names_lock:
            # A cache that merely expires would skip, for good, a message sent right after a rename.
            # Names read after a message arrived are right for it, and for all that arrived with it.
            if self._names_read_at <= arrived_at:
                self._read_names(began)
        return mentions.mentions(text, [self._me.display_name, *self._me.aliases.values()])

    def _read_names(self, wanted_since: float) -> None:
        if self._names_failure and self._names_failed_at > wanted_since:
            raise copy.copy(self._names_failure)  # Or each waiting worker would sit out a timeout of its own.
        time.sleep(max(self._names_read_at + _NAME_LOOKUP_SPACING - time.monotonic(), 0))
        asked_at = time.monotonic()
        try:
            self._me = self._client.get_my_participant()
        except ChatError as error:
            self._names_failure, self._names_failed_at = error, time.monotonic()
            raise
        self._names_read_at = asked_at

    def remember(self, message: Message) -> Parent:
        delegation = message.delegation
        parent = Parent(message.author_id, delegation.target_author_id if delegation else None)
        with self._parents_lock:
            self._parents[message.id] = parent
            if len(self._parents) > _REMEMBERED_PARENTS:
                self._parents.popitem(last=False)
        return parent

    def own_parent(self, message: Message) -> Parent | None:
        """Return the message's parent, if the agent wrote it."""
        parent_id = message.reply_to_message_id
        if parent_id is None:
            return None
        try:
            parent = self._parents.get(parent_id) or self.remember(self._client.get_message(parent_id))
        except NotFoundError:
            return None
        return parent if parent.author_id == self.author_id else None
