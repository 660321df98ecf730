"""The blocking facade."""

from .._calls.following import Follower
from .client import Client, open_engine, service_of, topic_list

__all__ = ["Client", "Follower", "open_engine", "service_of", "topic_list"]
