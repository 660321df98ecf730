"""Look up any number of participants, from a server that caps a batch by refusing it or by cutting it short."""

from __future__ import annotations

from collections.abc import Callable

from .errors import InvalidArgumentError, MessageTooLargeError
from .models import Participant

_BATCH_SIZE = 100


def look_up(
    ids: list[str], ask: Callable[[list[str]], dict[str, Participant]], own_id: Callable[[], str]
) -> dict[str, Participant]:
    """Return the participants that exist, in the order of ``ids``."""
    found: dict[str, Participant] = {}
    pending = list(dict.fromkeys(ids))
    size, whole_up_to = _BATCH_SIZE, 1
    while pending:
        batch = pending[-size:]
        try:
            answer = ask(batch)
            if answer.keys() >= set(batch):
                whole_up_to = max(whole_up_to, len(batch))
            elif len(batch) > whole_up_to:
                # Unknown or cut off? An id that surely exists, put last in as long a batch, tells.
                witness = next((author_id for author_id in batch if author_id in answer), None) or own_id()
                others = [author_id for author_id in batch if author_id != witness]
                if witness not in ask([*others[: len(batch) - 1], witness]):
                    size = len(batch) // 2
                    continue
                whole_up_to = len(batch)
        except (InvalidArgumentError, MessageTooLargeError):
            if len(batch) == 1:
                raise
            size = len(batch) // 2
            continue
        found.update(answer)
        del pending[-len(batch) :]
    # A stub without even a type is the server's other way to say "unknown".
    return {
        author_id: participant
        for author_id in ids
        if (participant := found.get(author_id)) and (participant.author_type or participant.display_name)
    }
