"""Token providers, and the one place where a token becomes a header.

Errors here are raised after their ``except`` block has ended. Inside it they would carry the
original exception, which may quote the token, as their ``__context__``.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TypeAlias

from .checks import FilePath
from .errors import TokenError
from .text import trimmed

TokenProvider: TypeAlias = Callable[[], str]
"""Any function that returns the current token. It is called before every attempt, from any thread."""

_MAX_TOKEN_LENGTH = 16_384
# More than letters, and either one long word without a folder, or base64.
_LIKE_A_TOKEN = r"(?=.*[0-9+=])(?:(?=.*[\w-]{20})[^/\\]+|(?=.*[A-Z])[A-Za-z0-9+/]{20,}=*)"
_fits_a_header = re.compile("[!-~]+").fullmatch


def _clean(token: object, origin: str) -> str:
    if not isinstance(token, str):
        raise TokenError(f"{origin} must be a string, not {type(token).__name__}")
    token = trimmed(token)
    if not token:
        raise TokenError(f"{origin} is empty")
    if len(token) > _MAX_TOKEN_LENGTH:
        raise TokenError(f"{origin} is longer than {_MAX_TOKEN_LENGTH} characters")
    if not _fits_a_header(token):
        raise TokenError(
            f"{origin} holds a space, a line break or a character outside ASCII; "
            "give the token alone, without 'Bearer', and save files as UTF-8"
        )
    return token


class StaticToken:
    """A token that never changes. Raises ``TokenError`` if it is empty or cannot be sent."""

    __slots__ = ("_value",)

    def __init__(self, value: str) -> None:
        self._value = _clean(value, "the token")

    def __call__(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "StaticToken(<hidden>)"


class FileToken:
    """A token that is read from its file before every attempt, and so follows rotation."""

    __slots__ = ("_path", "_shown")

    def __init__(self, path: FilePath) -> None:
        path = os.path.expanduser(path)
        # Absolute, because daemons change directory after they start.
        self._path = os.path.abspath(path)
        # People put the token itself where its file belongs.
        may_be_token = re.fullmatch(_LIKE_A_TOKEN, path) and not os.path.exists(path)
        self._shown = "<hidden, as the name looks like a token>" if may_be_token else repr(self._path)

    def __call__(self) -> str:
        """Return the file's token, or raise ``TokenError``."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                content = file.read(2 * _MAX_TOKEN_LENGTH)
        except OSError as error:
            problem = error.strerror
        else:
            return _clean(content.decode(errors="replace"), f"the token in {self._shown}")
        raise TokenError(f"cannot read the token file {self._shown}: {problem}")

    def __repr__(self) -> str:
        return f"FileToken({self._shown})"


class Bearer:
    """The token of one attempt. As an object it stays out of tracebacks that show local variables."""

    __slots__ = ("_token", "metadata")

    def __init__(self, token: str) -> None:
        self._token = token
        self.metadata = (("authorization", f"Bearer {token}"),)

    def redact(self, details: str) -> str:
        """Remove the token from a server's words, also where the server put it in quotes."""
        quoted = self._token.replace("\\", "\\\\").replace('"', '\\"')
        return details.replace(quoted, self._token).replace(self._token, "<token>")


class Authenticator:
    """Asks the provider, and fails closed."""

    def __init__(self, token: str | TokenProvider) -> None:
        self._provider = token if callable(token) else StaticToken(token)
        self._fixed = Bearer(self._provider()) if type(self._provider) is StaticToken else None
        self.can_rotate = self._fixed is None

    def bearer(self) -> Bearer:
        if self._fixed:
            return self._fixed
        if type(self._provider) is FileToken:
            return Bearer(self._provider())
        try:
            token = self._provider()
        except Exception as error:
            problem = type(error).__name__
        else:
            return Bearer(_clean(token, "the provider's token"))
        raise TokenError(f"the token provider raised {problem}; its message is withheld, as it may hold the token")
