"""The Python SDK for l-ai-chat."""

from .agent import Agent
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
