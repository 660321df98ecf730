"""The Python SDK for l-ai-chat."""

from typing import TYPE_CHECKING

from .auth import FileToken, StaticToken, TokenProvider
from .client import Client
from .delivery import Delivery
from .errors import (
    ChatError,
    ClosedError,
    ConfigError,
    DeadlineExceededError,
    FailedPreconditionError,
    HandlerError,
    IdempotencyConflictError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    PermissionDeniedError,
    ReplyDepthError,
    ResourceExhaustedError,
    RpcError,
    SubscriptionReplacedError,
    TokenError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from .models import AuthorType, Delegation, MembershipChange, Message, MessageSource, Participant, PostResult, Topic
from .retry import Backoff
from .subscription import Subscription, SubscriptionStats

if TYPE_CHECKING:
    from .agent import Agent
else:

    def __getattr__(name):
        # Scripts and web workers never need the agent, so they do not wait for its import.
        if name != "Agent":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .agent import Agent

        return Agent


__all__ = [
    "Agent",
    "AuthorType",
    "Backoff",
    "ChatError",
    "Client",
    "ClosedError",
    "ConfigError",
    "DeadlineExceededError",
    "Delegation",
    "Delivery",
    "FailedPreconditionError",
    "FileToken",
    "HandlerError",
    "IdempotencyConflictError",
    "InvalidArgumentError",
    "MembershipChange",
    "Message",
    "MessageSource",
    "MessageTooLargeError",
    "NotFoundError",
    "Participant",
    "PermissionDeniedError",
    "PostResult",
    "ReplyDepthError",
    "ResourceExhaustedError",
    "RpcError",
    "StaticToken",
    "Subscription",
    "SubscriptionReplacedError",
    "SubscriptionStats",
    "TokenError",
    "TokenProvider",
    "Topic",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
]
