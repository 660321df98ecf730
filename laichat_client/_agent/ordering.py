"""Which messages of a topic must wait for each other."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

from .._subscription import Delivery

log = logging.getLogger("laichat_client.agent")

_WHOLE_TOPIC = object()


def order_key(delivery: Delivery, order_by: Callable[[Delivery], Hashable] | None, workers: int) -> Hashable:
    """Return a key. A topic's messages with equal keys are handled in order.

    This calls the application's ``order_by``, which may be slow, so hold no lock.
    """
    if order_by is not None:
        try:
            key = order_by(delivery)
            hash(key)
        except Exception:
            log.exception("order_by failed on %r, which is ordered as if there were none", delivery)
        else:
            return object() if key is None else key  # A new object equals no other key.
    if workers == 1:
        return _WHOLE_TOPIC
    return delivery.message.root_message_id or delivery.message.id
