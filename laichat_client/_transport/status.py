"""Classify errors, and decide which of them to retry."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from ..errors import RpcError, TokenError, UnavailableError
from .tls import is_fatal_tls_error

ROTATION_GRACE = 30.0
"""Seconds that a provider gets to come up with a token that the server accepts."""

AMBIGUOUS_GRACE = 30.0
"""Seconds for which a handler's ambiguous error counts as an outage, even though reads work.

A database that has become read-only fails posts and answers reads, so the transport's cheap read cannot detect it.
"""

_OUTAGE_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_AMBIGUOUS_CODES = ("INTERNAL", "UNKNOWN", "CANCELLED")
# What gRPC says of a call that a proxy or the network cut short.
_CUT_SHORT = "RST_STREAM|Stream removed"
# How gRPC's own message begins when it had no connection to send the call on.
_NOT_CONNECTED = "failed to connect to all addresses|DNS resolution failed|errors resolving|connections to all backends"


class ErrorKind(enum.Enum):
    OUTAGE = enum.auto()
    """The service or the network is down. The same call may work later, and may have taken effect."""
    AMBIGUOUS = enum.auto()
    """It may be an outage of a proxy or of the database, or it may be the fault of this request or this setup."""
    AUTHENTICATION = enum.auto()
    """There is no token, or the server refuses it."""
    PERMANENT = enum.auto()
    """Trying again cannot help."""


def classify(error: BaseException) -> ErrorKind:
    """Return what kind of trouble an error is.

    This goes by the status code, since the server's text can quote a user's words. The text is used only to recognise
    two reports of gRPC's own: a call that was cut short, and a failed TLS handshake.
    """
    if isinstance(error, TokenError):
        return ErrorKind.AUTHENTICATION
    if not isinstance(error, RpcError):
        return ErrorKind.PERMANENT
    if error.code == "UNAUTHENTICATED":
        return ErrorKind.AUTHENTICATION
    if error.code in _AMBIGUOUS_CODES:
        # The transport raises these codes as UnavailableError once it has seen other calls fail too.
        is_outage = isinstance(error, UnavailableError) or re.search(_CUT_SHORT, error.details)
        return ErrorKind.OUTAGE if is_outage else ErrorKind.AMBIGUOUS
    if failed_to_connect(error) and is_fatal_tls_error(error.details):
        # On a first connection this is a mistake in the settings. Later, the server may be renewing its certificate.
        return ErrorKind.AMBIGUOUS
    return ErrorKind.OUTAGE if error.code in _OUTAGE_CODES else ErrorKind.PERMANENT


def failed_to_connect(error: BaseException) -> bool:
    """Whether the error is gRPC's own, and the server never saw the call."""
    return isinstance(error, RpcError) and error.code == "UNAVAILABLE" and bool(re.match(_NOT_CONNECTED, error.details))


def http_status(details: str) -> int | None:
    """Return the HTTP status that gRPC reports when a proxy has answered in the server's place."""
    found = re.match(r"(?:Stream removed \()?Received http2 header with status: (\d{3})", details)
    return int(found[1]) if found else None


def is_missing_route(code: str, details: str) -> bool:
    """Whether an UNIMPLEMENTED means that a router has no route, and not that the server lacks the method.

    gRPC reports a router's HTTP 404 as UNIMPLEMENTED. A router that speaks gRPC sends that status itself, with no
    message, or as nginx's usual error pages do, with only the status's name. grpc-go's message names what is missing.
    """
    return code == "UNIMPLEMENTED" and (details.lower() in ("", "unimplemented") or http_status(details) == 404)


@dataclass
class RetryPolicy:
    """What a long-lived caller retries, such as a subscription or a patient call.

    It retries every error that is not permanent, with one limit. If the server refuses the token, only a provider can
    come up with a better one, and it gets ``ROTATION_GRACE`` to do so.
    """

    token_rotates: bool
    refused_since: float | None = None

    def should_retry(self, error: BaseException, now: float) -> bool:
        kind = classify(error)
        if kind is not ErrorKind.AUTHENTICATION or isinstance(error, TokenError):
            return kind is not ErrorKind.PERMANENT
        if self.refused_since is None:
            self.refused_since = now
        return self.token_rotates and now - self.refused_since < ROTATION_GRACE

    def token_accepted(self) -> None:
        """Give the next refusal a whole grace again."""
        self.refused_since = None
