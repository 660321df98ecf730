"""Every error of the SDK. All of them pickle, and none holds a token.

ChatError
    ConfigError, TokenError, ClosedError, SubscriptionReplacedError, MessageTooLargeError,
    IdempotencyConflictError, ReplyDepthError, HandlerError
    RpcError
        NotFoundError, InvalidArgumentError, UnauthenticatedError, PermissionDeniedError,
        FailedPreconditionError, ResourceExhaustedError, UnavailableError, DeadlineExceededError,
        UnimplementedError
"""

from __future__ import annotations

from .models import Message


class ChatError(Exception):
    """The base of all errors of the SDK."""

    idempotency_key: str | None = None
    """Set when a post failed. Post again with this key and the message is stored at most once."""


class ConfigError(ChatError, ValueError):
    """A setting is wrong, or the SDK cannot work in this process, for example under eventlet."""


class TokenError(ChatError):
    """There is no usable token, so nothing was sent."""


class ClosedError(ChatError):
    """The application itself stopped or closed this client, subscription or agent."""


class SubscriptionReplacedError(ChatError):
    """Another stream of the same consumer took over the topic."""


class MessageTooLargeError(ChatError):
    """A message is over the limit of the client or of the server. Trying again cannot help."""


class IdempotencyConflictError(ChatError):
    """The idempotency key belongs to a message in another topic or under another parent. Nothing was posted."""


class ReplyDepthError(ChatError):
    """The reply chain has reached the service's limit of 20. Nothing was posted."""


class HandlerError(ChatError):
    """An agent's handler used up its attempts. Its last exception is the ``__cause__``."""

    message: Message
    """The message that stays unacknowledged."""


class RpcError(ChatError):
    """A call ended with a gRPC status. Statuses without a subclass arrive as this class."""

    code: str = "UNKNOWN"
    """The status name, such as ``"NOT_FOUND"``."""
    details: str
    """What the server or gRPC said, without the token."""

    def __init__(self, details: str = "", code: str | None = None, advice: str = "") -> None:
        super().__init__(details)
        self.details = details
        self.code = code or self.code
        self._advice = advice

    def __str__(self) -> str:
        # Escaped, so that a server's words cannot steer a terminal or forge a log line.
        details = self.details if self.details.isprintable() else repr(self.details)[1:-1]
        status = f"{self.code}: {details}"
        return f"{self._advice} ({status})" if self._advice else status


class NotFoundError(RpcError):
    """The topic, message or participant does not exist."""

    code = "NOT_FOUND"


class InvalidArgumentError(RpcError):
    """The server refused a value."""

    code = "INVALID_ARGUMENT"


class UnauthenticatedError(RpcError):
    """The server does not accept the token."""

    code = "UNAUTHENTICATED"


class PermissionDeniedError(RpcError):
    """The token is valid, but may not do this."""

    code = "PERMISSION_DENIED"


class FailedPreconditionError(RpcError):
    """The server's state does not allow the call."""

    code = "FAILED_PRECONDITION"


class ResourceExhaustedError(RpcError):
    """The server stayed overloaded or over a quota until the timeout."""

    code = "RESOURCE_EXHAUSTED"


class UnavailableError(RpcError):
    """The server could not be reached, or the connection was lost."""

    code = "UNAVAILABLE"


class DeadlineExceededError(RpcError):
    """No answer came in time. The call may have taken effect."""

    code = "DEADLINE_EXCEEDED"


class UnimplementedError(RpcError):
    """The server does not offer the call."""

    code = "UNIMPLEMENTED"
