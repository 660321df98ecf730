"""The blocking facade."""

from .client import Client, service_of, topic_list

__all__ = ["Client", "service_of", "topic_list"]
