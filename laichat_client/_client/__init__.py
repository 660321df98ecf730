"""The blocking facade, and the calls behind it: history, context, replies and participants."""

from .._calls.following import Follower
from .._calls.service import Service
from .client import Client, new_engine, open_engine, service_of, topic_list
from .delivery_calls import DeliveryCalls, client_session

__all__ = [
    "Client",
    "DeliveryCalls",
    "Follower",
    "Service",
    "client_session",
    "new_engine",
    "open_engine",
    "service_of",
    "topic_list",
]
