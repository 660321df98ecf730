"""A fake l-ai-chat server for tests."""

from .server import FakeChatServer

__all__ = ["FakeChatServer"]
