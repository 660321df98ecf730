"""Follow a topic by polling History, which leaves the stream and the cursor of its subscriber alone."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ..client import Client
from ..models import Message
from .transcript import batches

_OVERLAP_POLLS = 20
_OVERLAP_AT_START = 20


class Follower:
    """Sequences can commit out of order, so each poll starts from where the head was some polls ago."""

    def __init__(self, client: Client, topic: str, show: Callable[[list[Message]], None]) -> None:
        self._client = client
        self._topic = topic
        self._show = show
        latest = [message.sequence for message in client.history(topic, limit=_OVERLAP_AT_START)]
        self._seen = set(latest)
        self._heads = deque([latest[-1] if len(latest) == _OVERLAP_AT_START else 0], maxlen=_OVERLAP_POLLS)

    def poll(self) -> None:
        """Show what is new. After an error, the next poll carries on with nothing lost or repeated."""
        floor = self._heads[0]
        self._seen = {sequence for sequence in self._seen if sequence > floor}
        messages = self._client.history(self._topic, after=floor)
        for batch in batches(message for message in messages if message.sequence not in self._seen):
            self._show(batch)
            self._seen.update(message.sequence for message in batch)
        self._heads.append(max(self._seen, default=self._heads[-1]))
