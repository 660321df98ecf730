"""Deliveries from any number of topics. Read ``machine`` for the rules, and ``driver`` for the threads."""

from .delivery import AsyncCalls, Delivery, Responder, Target, origin_of, size_of, with_responder
from .engine import Engine, SubscriptionStats
from .inbox import Feed
from .lifecycle import close_all, running
from .options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .public import Subscription, SubscriptionGroup

__all__ = [
    "ALL_TOPICS",
    "AllTopics",
    "AsyncCalls",
    "Delivery",
    "Engine",
    "Feed",
    "Position",
    "Responder",
    "Subscription",
    "SubscriptionGroup",
    "SubscriptionOptions",
    "SubscriptionStats",
    "Target",
    "close_all",
    "origin_of",
    "running",
    "size_of",
    "with_responder",
]
