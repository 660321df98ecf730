"""The ``Agent``. It decides which handler runs when, and leaves calls and ACKs to the layers below."""

from .facade import Agent

__all__ = ["Agent"]
