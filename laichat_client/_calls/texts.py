"""Read the parts of a long text from History."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._arguments import MAX_SEQUENCE
from .._texts import marks
from .._texts.joining import Joiner
from .._transport.scope import Scope
from ..errors import NotFoundError
from ..models import Message
from .service import Service


def joiner(service: Service, scope: Callable[[], Scope], *, rereads: bool = False) -> Joiner:
    """Return a joiner that fetches the parts that it was not given, or with ``rereads`` all of them."""

    def read_parts(last: Message) -> list[Message]:
        head = head_of(service, last, scope())
        return [] if head is None else [head, *parts_under(service, head, scope(), before=last.sequence)]

    return Joiner(read_parts, rereads=rereads)


def head_of(service: Service, part: Message, scope: Scope) -> Message | None:
    """Return the head that a later part replies to, or ``None`` if its parent is missing or is no head."""
    try:
        parent = service.get_message(part.reply_to_message_id or "", scope)
    except NotFoundError:
        return None
    return parent if marks.is_head(parent) else None


def read_text(service: Service, head: Message, scope: Scope, *, before: int = MAX_SEQUENCE) -> list[Message]:
    """Return a head and its parts, up to the one that finishes its text. An unfinished text is read to the end."""
    stored = [head]
    joiner = Joiner()
    joiner.add(head)
    for part in parts_under(service, head, scope, before=before):
        stored.append(part)
        text = joiner.add(part)
        if text is not None and text.id == head.id:
            break
    return stored


def parts_under(service: Service, head: Message, scope: Scope, *, before: int = MAX_SEQUENCE) -> Iterator[Message]:
    """Iterate lazily over the later parts that the head's author has posted under it, oldest first."""
    # No more messages than this can lie between the two sequences, so a short text needs only a small page.
    most = max(before - head.sequence - 1, 0)
    for later in service.history(head.topic_id, lambda: scope, after=head.sequence, before=before, limit=most):
        if later.reply_to_message_id == head.id and later.author_id == head.author_id:
            part = marks.part_of(later)
            if part is not None and not part.is_head:
                yield later
