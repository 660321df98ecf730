"""Every private name of the SDK that the simulation uses. All else goes through public names."""

from laichat_client import Message
from laichat_client._proto import chat_pb2 as pb
from laichat_client._proto import rpc
from laichat_client.testing.service import InMemoryService, Refusal

__all__ = ["REQUESTS", "InMemoryService", "Refusal", "as_message", "pb"]

REQUESTS = {method.name: method.request for method in rpc.ALL}


def as_message(stored):
    """Return the model of a message that the service holds."""
    return Message(stored)
