"""Give a model one topic of the chat as tools. They are plain functions, so any framework can call them.

    pip install 'pydantic-ai-slim[openai]'
    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt OPENAI_API_KEY=KEY MODEL=NAME
    python tools.py ops "Post a summary of the last incident."

What people have written reaches the model, and may steer it. So the tools work in one topic only, although the
token opens all of them. For a tool that changes anything else, see ``approval.py``.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from laichat_client import Client, InvalidArgumentError, Message, MessageTooLargeError, whole_texts

PAGE = 20
LOOK_BACK = 100  # A long text may begin before the page on which it ends.
LONGEST_TEXT = 8000  # One pasted log must not fill the model's context.


def for_model(message: Message) -> dict[str, Any]:
    """Frameworks serialise what a tool returns, and they do not know ``Message``."""
    return {**message.to_dict(), "content": message.content[:LONGEST_TEXT], "cut": len(message.content) > LONGEST_TEXT}


def chat_tools(client: Client, topic: str) -> list[Callable[..., Any]]:
    """The model reads each tool's docstring. It is told of its own mistakes, and other errors are raised."""

    def read_messages(before: int | None = None) -> dict[str, Any]:
        """Read the newest messages, oldest first. For older ones, call again with the result's `before`."""
        try:
            stored = list(client.history(topic, before=before, limit=PAGE + LOOK_BACK))
        except ValueError as error:
            return {"error": str(error)}
        start = stored[PAGE - 1].sequence if len(stored) > PAGE else 0
        texts = [text for text in whole_texts(reversed(stored)) if text.sequence >= start]
        return {"messages": [for_model(text) for text in texts], "before": start or None}

    def list_participants() -> list[dict[str, Any]]:
        """List the people and agents in the chat. A message's `author_id` names one of them."""
        return [participant.to_dict() for participant in client.list_topic_participants(topic)]

    def post_message(text: str) -> dict[str, Any]:
        """Post a text that everybody in the chat can read. Each call posts a new message."""
        try:
            return for_model(client.post_message(topic, text, split=True).message)
        except (ValueError, InvalidArgumentError, MessageTooLargeError):
            return {"error": "the text is blank, or far too long"}

    return [read_messages, list_participants, post_message]


if __name__ == "__main__":
    import pydantic_ai

    with Client.from_env() as client:
        assistant = pydantic_ai.Agent(f"openai-chat:{os.environ['MODEL']}", tools=chat_tools(client, sys.argv[1]))
        print(assistant.run_sync(sys.argv[2]).output)
