"""Deliveries from any number of topics. Read ``machine`` for the rules, and ``driver`` for the threads."""

from .api.delivery import AsyncCalls, Delivery, for_attempt
from .api.intake import Intake
from .api.lifecycle import close_client, open_engine
from .api.subscription import Subscription, SubscriptionGroup
from .rules.options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .rules.stats import SubscriptionStats
from .threads.engine import Engine

__all__ = [
    "ALL_TOPICS",
    "AllTopics",
    "AsyncCalls",
    "Delivery",
    "Engine",
    "Intake",
    "Position",
    "Subscription",
    "SubscriptionGroup",
    "SubscriptionOptions",
    "SubscriptionStats",
    "close_client",
    "for_attempt",
    "open_engine",
]
