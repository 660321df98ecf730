"""The pytest fixtures of laichat-client.

pytest loads this in every project that has the SDK installed. It stands outside the package because
importing anything inside would import gRPC, which tests that use no fixture should not pay for.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from laichat_client import Client
    from laichat_client.testing import FakeChatServer


@pytest.fixture
def chat_server() -> Iterator[FakeChatServer]:
    """A fake l-ai-chat server of this test's own, with the topic "general"."""
    from laichat_client.testing import FakeChatServer

    with FakeChatServer() as server:
        server.add_topic("general")
        yield server


@pytest.fixture
def chat_client(chat_server: FakeChatServer) -> Client:
    """A client of ``chat_server``, as the agent "helper". The server closes it."""
    return chat_server.client("helper")
