"""A fake l-ai-chat server for tests.

``server`` is what a test calls. ``frontend`` serves gRPC and injects faults, and ``service`` holds the data and rules.
"""

from .server import AsyncWaits, FakeChatServer

__all__ = ["AsyncWaits", "FakeChatServer"]

# So that reprs, help() and the manual show the name under which users import them.
AsyncWaits.__module__ = __name__
FakeChatServer.__module__ = __name__
