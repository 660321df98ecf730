"""Look up any number of participants, although the server's limit for one batch is unknown.

A server may refuse a batch that is too large, or may quietly answer only its first ids. Either way the batch is halved.
The second case is hard to see, because an answer also leaves out the ids that the server does not know.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy

from .._proto import chat_pb2 as pb
from ..errors import InvalidArgumentError, MessageTooLargeError
from ..models import Participant

_BATCH_SIZE = 100


def look_up(
    ids: list[str], fetch: Callable[[list[str]], dict[str, pb.Participant]], own_id: Callable[[], str]
) -> dict[str, Participant]:
    """Return the participants that exist, in the order of ``ids``."""
    found: dict[str, pb.Participant] = {}
    ids = list(dict.fromkeys(ids))
    pending = ids.copy()
    size = _BATCH_SIZE
    whole_up_to = 1  # The server is known to answer batches of this size in full.
    while pending:
        batch = pending[-size:]
        try:
            answer = fetch(batch)
            if len(batch) > whole_up_to and not answer.keys() >= set(batch):
                # Each missing id is either unknown or cut off. To find out, send a batch of the same size that ends
                # with an id that is known to exist. If that id is missing too, the server cuts batches short.
                known = next((author_id for author_id in batch if author_id in answer), None) or own_id()
                others = [author_id for author_id in batch if author_id != known]
                if known not in fetch([*others[: len(batch) - 1], known]):
                    size = len(batch) // 2
                    continue
        except (InvalidArgumentError, MessageTooLargeError):
            if len(batch) == 1:
                raise
            size = len(batch) // 2
            continue
        whole_up_to = max(whole_up_to, len(batch))
        found.update(answer)
        del pending[-len(batch) :]
    # A server may also answer an unknown id with an entry that has neither a type nor a name. Leave those out.
    # Copy the others, since an entry keeps the whole response that it came in alive.
    return {
        author_id: Participant(entry if len(found) == 1 else deepcopy(entry))
        for author_id in ids
        if (entry := found.get(author_id)) is not None and (entry.author_type or entry.display_name)
    }
