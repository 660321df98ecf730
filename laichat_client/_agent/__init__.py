"""The ``Agent``. It decides which handler runs when, and leaves calls and ACKs to the layers below."""

from .agent import Agent
from .runner import AgentHealth

__all__ = ["Agent", "AgentHealth"]
