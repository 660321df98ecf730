"""Which failures are worth waiting out."""

from __future__ import annotations

import re

from .errors import OUTAGE_ERRORS, ChatError, RpcError, TokenError, UnauthenticatedError
from .tls import certain_mistake

ROTATION_GRACE = 30.0
"""Seconds that a provider gets to come up with a token that the server accepts."""
_PROXY_CODES = ("INTERNAL", "UNKNOWN", "CANCELLED")


def worth_retrying(error: ChatError) -> bool:
    """Whether the same call may work later. Every call of the SDK is safe to repeat."""
    if isinstance(error, OUTAGE_ERRORS):
        return not certain_mistake(error.details)
    # A proxy that cuts a call short shows as INTERNAL, UNKNOWN or CANCELLED.
    return isinstance(error, RpcError) and bool(re.search("RST_STREAM|Stream removed", error.details))


def says_nothing_of_the_request(error: ChatError) -> bool:
    """Whether the failure may be the network's or a proxy's, so that the call may even have taken effect."""
    return isinstance(error, OUTAGE_ERRORS) or (isinstance(error, RpcError) and error.code in _PROXY_CODES)


class Tolerance:
    """The wider set of failures that are outlived by what has worked before, such as a ready subscription."""

    def __init__(self, token_rotates: bool) -> None:
        self._token_rotates = token_rotates
        self._refused_since: float | None = None

    def is_transient(self, error: ChatError, now: float) -> bool:
        if isinstance(error, UnauthenticatedError) and self._token_rotates:
            if self._refused_since is None:
                self._refused_since = now
            return now - self._refused_since < ROTATION_GRACE
        return isinstance(error, TokenError) or says_nothing_of_the_request(error)

    def token_accepted(self) -> None:
        self._refused_since = None
