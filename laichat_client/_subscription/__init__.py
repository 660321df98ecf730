"""Deliveries from any number of topics. Read ``machine`` for the rules, and ``driver`` for the threads."""

from .delivery import AsyncCalls, Delivery, for_attempt, origin_of, size_of
from .engine import Engine, SubscriptionStats
from .inbox import Feed
from .intake import Intake
from .lifecycle import close_all, open_engine, running
from .options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .public import Subscription, SubscriptionGroup

__all__ = [
    "ALL_TOPICS",
    "AllTopics",
    "AsyncCalls",
    "Delivery",
    "Engine",
    "Feed",
    "Intake",
    "Position",
    "Subscription",
    "SubscriptionGroup",
    "SubscriptionOptions",
    "SubscriptionStats",
    "close_all",
    "for_attempt",
    "open_engine",
    "origin_of",
    "running",
    "size_of",
]
