"""The Python SDK for l-ai-chat."""

from ._agent import Agent, AgentHealth
from ._client import Client
from ._subscription import ALL_TOPICS, Delivery, Subscription, SubscriptionGroup, SubscriptionStats
from ._transport.auth import FileToken, StaticToken, TokenProvider
from ._transport.backoff import Backoff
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

__version__ = "0.2.0"

__all__ = [
    "ALL_TOPICS",
    "Agent",
    "AgentHealth",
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
    "SubscriptionGroup",
    "SubscriptionReplacedError",
    "SubscriptionStats",
    "TokenError",
    "TokenProvider",
    "Topic",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
]
