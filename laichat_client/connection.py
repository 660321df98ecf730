"""One gRPC channel, and the only place where gRPC's errors become ours.

Errors are raised after their ``except`` block has ended, so that the raw error, in which the server
may have repeated the token, is not even their ``__context__``.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from . import process
from ._proto import chat_pb2 as pb
from ._proto import rpc
from .auth import Authenticator, Bearer
from .errors import ChatError, MessageTooLargeError, RpcError, UnavailableError
from .frames import Frame, on_arrival
from .tls import Tls, likely_cure

MAX_MESSAGE_BYTES = 64 << 20
STREAM_WINDOW_BYTES = 32 << 20
_MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + (64 << 10)  # Room for the fields around the content.

_CHANNEL_OPTIONS: dict[str, Any] = {
    # The default of 4 MiB is passed by one history page of 200 messages of 25 KB.
    "grpc.max_receive_message_length": _MAX_FRAME_BYTES,
    # What no subscriber could receive is refused here, before it is sent.
    "grpc.max_send_message_length": _MAX_FRAME_BYTES,
    # Channels otherwise share connections, and a new channel would inherit the dead one.
    "grpc.use_local_subchannel_pool": 1,
    # gRPC redials on a schedule of its own, by default up to two minutes apart.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # The SDK retries by itself, and gRPC's retry layer keeps a failed stream's channel alive.
    "grpc.enable_retries": 0,
    # For a stream left behind on a draining connection, which probes no longer travel on.
    # grpc-go drops clients that ping more often than every five minutes.
    "grpc.keepalive_time_ms": 310_000,
    # Give up an unused connection before a NAT silently forgets it.
    "grpc.client_idle_timeout_ms": 100_000,
    # gRPC's own tuning let a stalled consumer buffer over 200 MiB on a link with a 20 ms round trip.
    # A fixed window bounds that; a smaller one slows large messages there.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": STREAM_WINDOW_BYTES,
    # Read a stream on the thread that iterates it: three times faster than through gRPC's own thread.
    "SingleThreadedUnaryStream": 1,
}
_ERROR_CLASSES = {error.code: error for error in RpcError.__subclasses__()}
_CLOSED_HERE = "the connection was closed"


@dataclass(eq=False, repr=False)
class Endpoint:
    """How to reach the server, and as whom."""

    target: str
    tls: Tls | None
    auth: Authenticator
    options: dict[str, Any]
    has_answered: bool = False


class Connection:
    """A channel with a connection of its own. It dials at the first call; any thread may use or close it."""

    def __init__(self, endpoint: Endpoint) -> None:
        process.require_grpc_is_safe()
        options = list({**_CHANNEL_OPTIONS, **endpoint.options}.items())
        credentials = endpoint.tls.credentials() if endpoint.tls else None
        with process.changing_channels():
            if credentials is None:
                self._channel = grpc.insecure_channel(endpoint.target, options)
            else:
                self._channel = grpc.secure_channel(endpoint.target, credentials, options)
        self._endpoint = endpoint
        self._stubs: dict[object, Any] = {}
        self._closed = False

    def call(
        self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, deadline: float
    ) -> rpc.Response:
        """Make one attempt, which ends by the deadline on the monotonic clock."""
        bearer = self._endpoint.auth.bearer()
        try:
            stub = self._stubs.get(method)
            if stub is None:
                stub = self._stubs[method] = self._channel.unary_unary(
                    method.path, method.request.SerializeToString, method.response.FromString
                )
            response: rpc.Response = stub(request, deadline - time.monotonic(), bearer.metadata)
        except (grpc.RpcError, ValueError) as error:
            failure = self._translate(error, bearer)
        else:
            self._endpoint.has_answered = True
            return response
        raise failure

    def subscribe(self, topic_id: str) -> Generator[Frame, None, None]:
        """Yield a stream's frames. However the stream ends, the connection ends with it.

        To cancel, close the connection: a stream wrapped by OpenTelemetry has no ``cancel``.
        """
        bearer = self._endpoint.auth.bearer()
        frames: Iterator[Frame] = iter(())
        try:
            stub: Any = self._channel.unary_stream(
                rpc.Subscribe.path, pb.SubscribeRequest.SerializeToString, on_arrival
            )
            frames = stub(pb.SubscribeRequest(topic_id=topic_id), metadata=bearer.metadata)
            for frame in frames:  # noqa: UP028 - `yield from` would close a wrapped stream before it is read out.
                yield frame
            failure: ChatError = UnavailableError("the server ended the stream")
        except (grpc.RpcError, ValueError) as error:
            failure = self._translate(error, bearer)
            # The raw error is the stream itself, and its traceback would keep it alive in a cycle.
            error.__traceback__ = None
        except GeneratorExit:
            self._release(frames)
            raise
        self._release(frames)
        raise failure

    def close(self) -> None:
        """End every call on this connection with ``UnavailableError``."""
        if not self._closed:
            self._closed = True
            with process.changing_channels():
                self._channel.close()

    def _release(self, frames: Any) -> None:
        """gRPC frees a single-threaded stream, and with it the channel, only once all its events are read."""
        self.close()
        with contextlib.suppress(grpc.RpcError):
            for _ in frames:
                pass
        # Iteration leaves some behind when a stream fails early, and the channel then keeps its
        # socket or goes on dialling. No public method reads them.
        while hasattr(frames, "_consume_next_event") and frames._state.due:
            frames._consume_next_event()

    def _translate(self, error: grpc.RpcError | ValueError, bearer: Bearer) -> ChatError:
        if not isinstance(error, grpc.RpcError):
            # This is how gRPC refuses a call on a closed channel.
            return UnavailableError(_CLOSED_HERE) if self._closed else RpcError(bearer.redact(str(error)), "INTERNAL")
        code, raw = error.code().name, error.details() or ""
        details = bearer.redact(raw)
        if code == "CANCELLED" and self._closed:
            return UnavailableError(_CLOSED_HERE)
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in raw:
            return MessageTooLargeError(
                f"a message is too large for this client (64 MiB by default) or for the server: {details!r}"
            )
        advice = likely_cure(raw, self._endpoint.tls, self._endpoint.has_answered) if code == "UNAVAILABLE" else ""
        return _ERROR_CLASSES.get(code, RpcError)(details, code, advice)
