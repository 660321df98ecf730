"""The blocking facade, and the calls behind it: history, context, replies and participants."""

from .client import Client, new_engine, open_engine, service_of, topic_list
from .delivery_calls import DeliveryCalls, calls_of_handler
from .following import Follower
from .service import Service

__all__ = [
    "Client",
    "DeliveryCalls",
    "Follower",
    "Service",
    "calls_of_handler",
    "new_engine",
    "open_engine",
    "service_of",
    "topic_list",
]
