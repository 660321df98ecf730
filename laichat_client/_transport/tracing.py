"""Keep tokens out of OpenTelemetry's spans.

Its gRPC instrumentation wraps every channel, and so records an error before the SDK can redact it.
Neither library has a public way to get underneath that wrapper, or to change an error's text.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from .auth import Bearer


def redact_beneath_instrumentation(channel: Any) -> None:
    if type(channel).__module__.startswith("opentelemetry.") and hasattr(channel, "_channel"):
        channel._channel = _Channel(channel._channel)  # noqa: SLF001


class _Channel:
    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self.close = channel.close

    def unary_unary(self, *args: Any) -> Any:
        stub = self._channel.unary_unary(*args)

        def call(request: Any, timeout: float | None, metadata: Any, *rest: Any) -> Any:
            with _redacting(metadata):
                return stub(request, timeout, metadata, *rest)

        call.future = stub.future  # type: ignore[attr-defined]  # Of a future, only the status code is recorded.
        return call

    def unary_stream(self, *args: Any) -> Any:
        stub = self._channel.unary_stream(*args)

        def call(request: Any, timeout: float | None, metadata: Any, *rest: Any) -> Iterator[Any]:
            with _redacting(metadata):
                yield from stub(request, timeout, metadata, *rest)

        return call


@contextlib.contextmanager
def _redacting(metadata: Any) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        state = error._state  # type: ignore[attr-defined]  # noqa: SLF001
        state.details = Bearer(dict(metadata)["authorization"].removeprefix("Bearer ")).redact(error.details() or "")
        state.debug_error_string = ""
        raise
