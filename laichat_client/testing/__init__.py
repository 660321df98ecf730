"""A fake l-ai-chat server for tests."""

from .server import FakeChatServer

__all__ = ["FakeChatServer"]

# So that reprs, help() and the manual show the name under which users import it.
FakeChatServer.__module__ = __name__
