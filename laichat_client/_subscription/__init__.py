"""Deliveries from any number of topics, in three layers. Imports point down only.

    api        what the application and the agent call: ``Subscription``, ``Delivery``, batches, drain and flush
    threads    all that waits or makes a call: the driver's threads, a reader for each topic, and the inbox
    rules      all that decides: the ledger and the state machine. Nothing there waits or does I/O.

To learn it, read ``rules.ledger``, then ``rules.machine``, and then ``threads.driver``.
"""

from .api.delivery import AsyncCalls, Delivery, for_attempt
from .api.intake import Intake
from .api.lifecycle import close_client, subscribe
from .api.subscription import Subscription, SubscriptionGroup
from .rules.options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .rules.stats import SubscriptionStats

__all__ = [
    "ALL_TOPICS",
    "AllTopics",
    "AsyncCalls",
    "Delivery",
    "Intake",
    "Position",
    "Subscription",
    "SubscriptionGroup",
    "SubscriptionOptions",
    "SubscriptionStats",
    "close_client",
    "for_attempt",
    "subscribe",
]
