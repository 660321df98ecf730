"""Messages as lines of text, with their authors' names, in bounded memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from .._calls.following import Follower
from .._client import Client
from .._transport.sanitize import printable
from ..errors import NotFoundError, PermissionDeniedError, UnimplementedError
from ..models import AuthorType, Message
from .terminal import BOLD, CYAN, DIM, local_time, paint, uses_colour, write, write_json

# Messages are written in batches, so that one call looks up the names of many. Both limits bound the memory.
_BATCH = 200
_BATCH_CHARACTERS = 1 << 20
_REMEMBERED = 20_000  # The most names, and sequences of possible parents, to keep.
_NAME_LIFETIME = 30.0  # Seconds until a rename shows.


def batches(messages: Iterable[Message]) -> Iterator[list[Message]]:
    batch: list[Message] = []
    characters = 0
    for message in messages:
        batch.append(message)
        characters += len(message.content)
        if len(batch) == _BATCH or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def writer(client: Client, *, as_json: bool) -> Callable[[list[Message]], None]:
    """Return a function that writes a whole batch, or raises having written none of it."""
    if as_json:
        return lambda batch: write_json(message.to_dict() for message in batch)
    return Transcript(client).write


class LiveTranscript:
    """Shows the messages that are posted to a topic after a sequence."""

    def __init__(self, client: Client, topic: str, show: Callable[[list[Message]], None], *, after: int) -> None:
        self._follower = Follower(lambda sequence: client.history(topic, after=sequence), after)
        self._show = show
        self._unshown: list[Message] = []

    def update(self) -> None:
        """Show what is new. After an error, the next update carries on with nothing lost or repeated."""
        for message in self._follower.poll():
            self._unshown.append(message)
            is_large = len(message.content) >= _BATCH_CHARACTERS // _BATCH
            if is_large or len(self._unshown) >= _BATCH:
                self._flush()
        self._flush()

    def _flush(self) -> None:
        if self._unshown:
            self._show(self._unshown)
            self._unshown = []


class Transcript:
    """Writes messages for a person to read."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._colour = uses_colour()
        self._names: dict[str, str] = {}
        self._names_expire_at = 0.0
        self._sequences: dict[str, int] = {}

    def write(self, batch: list[Message]) -> None:
        if len(self._sequences) > _REMEMBERED:  # Forget the older half.
            self._sequences = dict(islice(self._sequences.items(), _REMEMBERED // 2, None))
        self._sequences.update((message.id, message.sequence) for message in batch)
        self._look_up_names(batch)
        write(map(self._format, batch))

    def _look_up_names(self, batch: list[Message]) -> None:
        if time.monotonic() > self._names_expire_at or len(self._names) > _REMEMBERED:
            self._names = {}
            self._names_expire_at = time.monotonic() + _NAME_LIFETIME
        targets = {delegation.target_author_id for message in batch if (delegation := message.delegation)}
        unknown = ({message.author_id for message in batch} | targets) - self._names.keys()
        try:
            found = self._client.get_participants(filter(None, unknown))
        except (PermissionDeniedError, UnimplementedError):
            found = {}  # The messages are still worth showing, under their authors' ids.
        for author_id in unknown:
            author = found.get(author_id)
            self._names[author_id] = printable(author.name if author else author_id[:8])

    def _parent(self, parent_id: str) -> str:
        if parent_id not in self._sequences:
            try:
                self._sequences[parent_id] = self._client.get_message(parent_id).sequence
            except NotFoundError:
                return printable(parent_id)
        return f"#{self._sequences[parent_id]}"

    def _format(self, message: Message) -> str:
        author = self._names[message.author_id]
        style = BOLD
        if message.author_type is not AuthorType.HUMAN:
            author = f"{author} [{message.author_type.name.lower()}]"
            style = CYAN
        remarks = []
        if parent_id := message.reply_to_message_id:
            remarks.append(f"reply to {self._parent(parent_id)}")
        if delegation := message.delegation:
            remarks.append(f"delegated to {self._names[delegation.target_author_id]}")
        stamp = paint(f"{local_time(message.created_at)} #{message.sequence}", DIM, self._colour)
        remark = paint(f" ({', '.join(remarks)})", DIM, self._colour) if remarks else ""
        # Further lines are indented, so that no content can pass for another message.
        lines = message.content.replace("\r\n", "\n").rstrip("\n").expandtabs(4).split("\n")
        return f"{stamp} {paint(author, style, self._colour)}{remark}: " + "\n    ".join(map(printable, lines))
