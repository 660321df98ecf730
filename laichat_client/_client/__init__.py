"""The blocking facade."""

from .._calls.following import Follower
from .client import Client, service_of, topic_list

__all__ = ["Client", "Follower", "service_of", "topic_list"]
