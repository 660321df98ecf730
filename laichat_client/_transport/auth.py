"""Token providers, and the one place where a token becomes a header.

Errors here are raised after their ``except`` block has ended. Inside it they would carry the
original exception, which may quote the token, as their ``__context__``.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeAlias, TypeVar

from .._arguments import FilePath
from ..errors import TokenError
from .sanitize import unquoted
from .secret import Secret

TokenProvider: TypeAlias = Callable[[], str]
"""Any function that returns the current token. It is called before every try of a call, from any thread."""

P = ParamSpec("P")
T = TypeVar("T")

_MAX_TOKEN_LENGTH = 16_384
# A path looks like a token if it has a digit, "+" or "=", and is either one long word without a folder, or base64.
_LIKE_A_TOKEN = r"(?=.*[0-9+=])(?:(?=.*[\w-]{20})[^/\\]+|(?=.*[A-Z])[A-Za-z0-9+/]{20,}=*)"
_fits_a_header = re.compile("[!-~]+").fullmatch


def hide_locals(function: Callable[P, T]) -> Callable[P, T]:
    """Cut a function's frames out of any traceback, since error reporters show local variables.

    Every function that can hold a bare token runs under this.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs  # This frame stays in the traceback.
            raise error.with_traceback(None)  # noqa: B904 - on Python 3.10, a bare raise restores the traceback.

    return wrapper


def _clean(token: object, origin: str) -> str:
    """Return the token as it can be sent. gRPC would report a bad one as INTERNAL, and could print it."""
    if not isinstance(token, str):
        raise TokenError(f"{origin} must be a string, not {type(token).__name__}")
    token = unquoted(token)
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


class StaticToken(Secret):
    """A token that never changes. Raises ``TokenError`` if it is empty or cannot be sent. It cannot be pickled."""

    __slots__ = ("_value",)

    @hide_locals
    def __init__(self, value: str) -> None:
        self._value = _clean(value, "the token")

    def __call__(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "StaticToken(<hidden>)"


class FileToken:
    """A token that is read from its file before every try of a call, so a rotated token is used at once.

    The file is not read until the first call. Any thread may use it. Its pickle holds only the path.
    """

    __slots__ = ("_path", "_shown")

    @hide_locals
    def __init__(self, path: FilePath) -> None:
        path = os.path.expanduser(path)
        # Absolute, because daemons change directory after they start.
        self._path = os.path.abspath(path)
        # People put the token itself where the path of its file belongs. Errors and the repr must not show it then.
        may_be_token = re.fullmatch(_LIKE_A_TOKEN, path) and not os.path.exists(path)
        self._shown = "<hidden, as the name looks like a token>" if may_be_token else repr(self._path)

    @hide_locals
    def __call__(self) -> str:
        """Return the file's token, or raise ``TokenError``."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                content = file.read(2 * _MAX_TOKEN_LENGTH)  # Bounded, since the wrong file may be huge.
        except OSError as error:
            problem = error.strerror
        else:
            return _clean(content.decode(errors="replace"), f"the token in {self._shown}")
        raise TokenError(f"cannot read the token file {self._shown}: {problem}")

    def __repr__(self) -> str:
        return f"FileToken({self._shown})"


class _Header(Secret, str):
    """The header's value, with a repr that hides it.

    After Ctrl-C, gRPC's own frames are in the traceback, and an error reporter would show their local variables.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return "<hidden>"


class Bearer(Secret):
    """The token that one try is sent with. The same object removes that token from the server's error."""

    __slots__ = ("_token", "metadata")

    def __init__(self, token: str) -> None:
        self._token = token
        self.metadata = (("authorization", _Header(f"Bearer {token}")),)

    @classmethod
    def from_metadata(cls, metadata: Iterable[tuple[str, str]]) -> Bearer:
        """Return the token that a call was sent with."""
        return cls(dict(metadata)["authorization"].removeprefix("Bearer "))

    def redact(self, details: str) -> str:
        """Remove the token from a server's words, also where the server put it in quotes."""
        quoted = self._token.replace("\\", "\\\\").replace('"', '\\"')
        return details.replace(quoted, self._token).replace(self._token, "<token>")


class Authenticator(Secret):
    """Gets the token for each try. If the provider fails, the call is not sent."""

    def __init__(self, token: str | TokenProvider) -> None:
        self._provider = token if callable(token) else StaticToken(token)
        # A subclass of StaticToken may return anything, so it counts as any other provider.
        self.can_rotate = type(self._provider) is not StaticToken
        self._latest = None if self.can_rotate else Bearer(self._provider())

    def bearer(self, reuse: bool = False) -> Bearer:
        """Return the provider's current token, or with ``reuse`` the last one that it gave.

        Each fork makes subscriptions send an ACK and reconnect. A provider may fork too, to run a command. If those
        calls went to the provider, each fork would cause another, so they pass ``reuse``.
        """
        bearer = self._latest
        if bearer is None or (self.can_rotate and not reuse):
            bearer = self._call_provider()
            self._latest = bearer
        return bearer

    @hide_locals
    def _call_provider(self) -> Bearer:
        if type(self._provider) is FileToken:  # Its errors are ours, and quote no token.
            return Bearer(self._provider())
        try:
            token = self._provider()
        except Exception as error:
            problem = type(error).__name__
        else:
            return Bearer(_clean(token, "the provider's token"))
        raise TokenError(f"the token provider raised {problem}; its message is withheld, as it may hold the token")
