"""The Python SDK for l-ai-chat."""

from ._agent import Agent, AgentHealth
from ._arguments import FilePath, MessageLike, ParticipantLike, TopicLike
from ._client import Client
from ._subscription import (
    ALL_TOPICS,
    AllTopics,
    AsyncCalls,
    Delivery,
    Position,
    Subscription,
    SubscriptionGroup,
    SubscriptionStats,
)
from ._texts.joining import whole_texts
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

__version__ = "0.4.0"

__all__ = [
    "ALL_TOPICS",
    "Agent",
    "AgentHealth",
    "AllTopics",
    "AsyncCalls",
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
    "FilePath",
    "FileToken",
    "HandlerError",
    "IdempotencyConflictError",
    "InvalidArgumentError",
    "MembershipChange",
    "Message",
    "MessageLike",
    "MessageSource",
    "MessageTooLargeError",
    "NotFoundError",
    "Participant",
    "ParticipantLike",
    "PermissionDeniedError",
    "Position",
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
    "TopicLike",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "whole_texts",
]

# Reprs, tracebacks and pickles then show the name under which users import a class, and not its private module.
for _export in map(globals().get, __all__):
    if isinstance(_export, type) and _export.__module__.startswith(f"{__name__}._"):
        _export.__module__ = __name__
del _export
whole_texts.__module__ = __name__
