"""The blocking facade."""

from .._calls.following import Follower
from .._subscription import open_engine
from .client import Client, service_of, topic_list

__all__ = ["Client", "Follower", "open_engine", "service_of", "topic_list"]
