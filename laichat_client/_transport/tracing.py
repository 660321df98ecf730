"""A layer between gRPC and the instrumentation that OpenTelemetry or Sentry wraps every channel in.

It has two jobs, which cannot be done from above the instrumentation:

- OpenTelemetry records an error before the SDK can redact it, and the server may have repeated the token there.
- Sentry waits for a future before it returns it, so the SDK could not end the call when the application stops.

No library has a public way to get beneath its wrapper. They all keep the wrapped channel in ``_channel``;
one that does not still works, but without this layer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import grpc

from .auth import Bearer

Wait = Callable[[Any], Any]
"""Takes the future of a call, and returns its response."""

# The wrappers would not pass an extra argument down to this layer, so it travels in a context variable.
_wait: ContextVar[Wait | None] = ContextVar("wait", default=None)


def insert_layer(channel: Any) -> bool:
    """Put the layer beneath all of a channel's wrappers. Return whether it had any."""
    innermost = None
    while isinstance(wrapped := getattr(channel, "_channel", None), grpc.Channel):
        innermost = channel
        channel = wrapped
    if innermost is None:
        return False
    innermost._channel = _Channel(channel)  # noqa: SLF001
    return True


@contextlib.contextmanager
def waiting_with(wait: Wait | None) -> Iterator[None]:
    """Have the layer use this function to wait for the blocking calls that are made inside."""
    previous = _wait.set(wait)
    try:
        yield
    finally:
        _wait.reset(previous)


class RedactedError(grpc.RpcError):
    """Stands in for one of gRPC's errors, but shows no token.

    gRPC's error is also the call and its future, and the wrappers use it as all three. So this has their methods too.
    """

    def __init__(self, original: grpc.RpcError, metadata: Any) -> None:
        self.original = original
        self._details = Bearer.from_metadata(metadata).redact(original.details() or "")
        super().__init__(f"{original.code().name}: {self._details}")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def code(self) -> grpc.StatusCode:
        return self.original.code()

    def details(self) -> str:
        return self._details

    def debug_error_string(self) -> str:
        return ""

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    def exception(self, timeout: float | None = None) -> RedactedError:
        return self


class _Proxy:
    """Behaves like the object that it wraps, except where a subclass says otherwise."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


class _Channel(_Proxy):
    def unary_unary(self, *args: Any, **kwargs: Any) -> _UnaryStub:
        return _UnaryStub(self._wrapped.unary_unary(*args, **kwargs))

    def unary_stream(self, *args: Any, **kwargs: Any) -> _StreamStub:
        return _StreamStub(self._wrapped.unary_stream(*args, **kwargs))


class _UnaryStub(_Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        response, _ = self.with_call(*args, **kwargs)
        return response

    def with_call(self, request: Any, timeout: float | None, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        wait = _wait.get()
        try:
            if wait is None:
                return self._wrapped.with_call(request, timeout, metadata, *args, **kwargs)
            future = self._wrapped.future(request, timeout, metadata, *args, **kwargs)
            return wait(future), future
        except grpc.RpcError as error:
            redacted = RedactedError(error, metadata)
        raise redacted  # Outside the except block, or the original would be recorded as its context.


class _StreamStub(_Proxy):
    def __call__(self, request: Any, timeout: float | None, metadata: Any, *args: Any, **kwargs: Any) -> _Stream:
        return _Stream(self._wrapped(request, timeout, metadata, *args, **kwargs), metadata)


class _Stream(_Proxy):
    def __init__(self, wrapped: Any, metadata: Any) -> None:
        super().__init__(wrapped)
        self._metadata = metadata

    def __iter__(self) -> _Stream:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._wrapped)
        except grpc.RpcError as error:
            redacted = RedactedError(error, self._metadata)
        raise redacted
