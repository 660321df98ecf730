"""Which messages of a topic must wait for each other."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

from .._subscription import Delivery

log = logging.getLogger("laichat_client.agent")

_WHOLE_TOPIC = object()


def order_key(delivery: Delivery, order_by: Callable[[Delivery], Hashable] | None, workers: int) -> Hashable:
    """Return the message's order key. Messages of one topic with equal keys are handled in order.

    Without ``order_by``, one worker keeps the order of the whole topic, and several keep that of each conversation. The
    application's ``order_by`` may be slow, so call this without a lock.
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
