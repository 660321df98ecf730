"""Deliveries from any number of topics. Read ``machine`` for the rules, and ``driver`` for the threads."""

from .delivery import AsyncCalls, Delivery, for_attempt
from .engine import Engine
from .intake import Intake
from .lifecycle import close_client, open_engine
from .options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .public import Subscription, SubscriptionGroup
from .stats import SubscriptionStats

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
