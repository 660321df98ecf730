"""One gRPC channel, and the only place where gRPC's errors become the SDK's.

A server may repeat the token in its error, so gRPC's raw error must never reach the application. An error that is
raised inside an ``except`` block carries the caught one as its ``__context__``. That is why the methods here build
their error inside the block, and raise it after the block has ended.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from .._process import fork, greenlets, grpc_core
from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from ..errors import ChatError, MessageTooLargeError, RpcError, UnavailableError
from . import tracing
from .auth import Authenticator, Bearer
from .status import failed_to_connect, http_status, is_missing_route
from .tls import Tls, tls_hint

MAX_MESSAGE_BYTES = 64 << 20
WINDOW_BYTES = 32 << 20
"""How much gRPC may read ahead of a stream's reader.

Left to tune this itself, gRPC buffered over 200 MiB for a stalled reader. A much smaller window slows down large
messages on a link with a long round trip.
"""
_MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + (64 << 10)  # Room for the fields around the content.

_CHANNEL_OPTIONS: dict[str, Any] = {
    # The default is 4 MiB, which one history page of 200 messages of 25 KB exceeds.
    "grpc.max_receive_message_length": _MAX_FRAME_BYTES,
    # Refuse to send a message that would be too large for any subscriber to receive.
    "grpc.max_send_message_length": _MAX_FRAME_BYTES,
    # By default, channels to one address share a connection. A channel made to replace a dead one would inherit it.
    "grpc.use_local_subchannel_pool": 1,
    # gRPC redials on a schedule of its own, by default up to two minutes apart.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # The SDK retries by itself, and gRPC's retry layer keeps a failed stream's channel alive.
    "grpc.enable_retries": 0,
    # Give up an unused connection before a NAT silently forgets it.
    "grpc.client_idle_timeout_ms": 100_000,
    # After a proxy's GOAWAY, a stream stays on the old connection, while probes travel on a new one. Only a ping can
    # then show that the old one has died. grpc-go drops clients that ping more often than every five minutes.
    "grpc.keepalive_time_ms": 310_000,
    # Before grpcio 1.71, those pings stop after the second one on a quiet stream.
    "grpc.http2.max_pings_without_data": 0,
    # Turn off gRPC's tuning of the window. See WINDOW_BYTES.
    "grpc.http2.bdp_probe": 0,
    # Read a stream on the thread that iterates it: three times faster than through gRPC's own thread.
    "SingleThreadedUnaryStream": 1,
}
_ERROR_CLASSES = {error.code: error for error in RpcError.__subclasses__()}
_CLOSED_HERE = "the connection was closed"
# A try first checks its interrupt after this many seconds. So a stop ends it within a second, but a call that is only a
# little slow still gets its answer.
INTERRUPT_AFTER = 0.75
_DEADLINE_SLACK = 0.1  # gRPC's timer may fire a little before ours.


@dataclass(eq=False, repr=False)
class Endpoint:
    """How to reach the server, and as whom."""

    target: str
    tls: Tls | None
    auth: Authenticator
    options: dict[str, Any]
    has_answered: bool = False
    """Whether any call or stream has had an answer, which shows that the address and the TLS settings are right."""


class Connection:
    """A channel with a connection of its own. It dials at the first call; any thread may use or close it.

    Make and use it inside ``fork.gate``. A fork closes it.
    """

    def __init__(self, endpoint: Endpoint, window: int = WINDOW_BYTES) -> None:
        merged = {**_CHANNEL_OPTIONS, "grpc.http2.lookahead_bytes": window, **endpoint.options}
        options = list(merged.items())
        credentials = endpoint.tls.credentials() if endpoint.tls else None
        with greenlets.changing_channels():
            grpc_core.start()
            if credentials is None:
                self._channel = grpc.insecure_channel(endpoint.target, options)
            else:
                self._channel = grpc.secure_channel(endpoint.target, credentials, options)
        self._is_instrumented = tracing.insert_layer(self._channel)
        self.closed = False
        self._endpoint = endpoint
        self._stubs: dict[object, Any] = {}
        fork.add_connection(self)

    def call(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        bearer: Bearer,
        deadline: float,
        interrupt: Callable[[], object] | None = None,
    ) -> rpc.Response:
        """Make one try, which ends by the deadline. While it waits, it calls ``interrupt``, which may raise."""
        try:
            stub = self._stubs.get(method) or self._make_stub(method)
            timeout = deadline - monotonic()
            # Only a call that is made as a future can be interrupted. Under instrumentation, the layer in `tracing`
            # makes that future, since a wrapper may block on it before we get it.
            if self._is_instrumented:
                wait = None if interrupt is None else functools.partial(_wait_for, interrupt=interrupt)
                with tracing.waiting_with(wait):
                    response: rpc.Response = stub(request, timeout, bearer.metadata)
            elif interrupt is None:
                response = stub(request, timeout, bearer.metadata)
            else:
                response = _wait_for(stub.future(request, timeout, bearer.metadata), interrupt)
        except (grpc.RpcError, ValueError) as error:
            failure = self._translate(error, bearer, deadline)
        else:
            if response is not None:
                self._endpoint.has_answered = True
                return response
            failure = UnavailableError(_CLOSED_HERE)  # gRPC returns None when closing races the reply.
        raise failure

    def subscribe(self, topic_id: str, bearer: Bearer) -> Generator[bytes, None, None]:
        """Yield a stream's frames, undecoded. However the stream ends, the connection ends with it.

        To cancel, close the connection: a stream wrapped by OpenTelemetry has no ``cancel``
        (https://github.com/open-telemetry/opentelemetry-python-contrib/issues/2014).
        """
        frames: Iterator[bytes] = iter(())
        try:
            stub: Any = self._channel.unary_stream(rpc.Subscribe.path, pb.SubscribeRequest.SerializeToString)
            frames = stub(pb.SubscribeRequest(topic_id=topic_id), metadata=bearer.metadata)
            for first in itertools.islice(frames, 1):
                self._endpoint.has_answered = True
                yield first
            for frame in frames:  # noqa: UP028 - `yield from` would close a wrapped stream before it is read out.
                yield frame
            failure: ChatError = UnavailableError("the server ended the stream")
        except (grpc.RpcError, ValueError) as error:
            failure = self._translate(error, bearer)
            self._release(error)
        except GeneratorExit:
            self.close()
            # Read the cancelled stream to its end, so that gRPC frees it and instrumentation ends its span.
            try:
                for _ in frames:
                    pass
            except grpc.RpcError as error:
                self._release(error)
            raise
        self.close()
        del frames  # Error reporters show local variables, and this one's repr may hold the token.
        raise failure

    def close(self) -> None:
        """End every call on this connection with ``UnavailableError``."""
        self.closed = True
        with greenlets.changing_channels():
            self._channel.close()
        fork.remove_connection(self)

    def _make_stub(self, method: rpc.Method[rpc.Request, rpc.Response]) -> Any:
        stub = self._channel.unary_unary(method.path, method.request.SerializeToString, method.response.FromString)
        self._stubs[method] = stub
        return stub

    def _release(self, error: Exception) -> None:
        """Free a failed stream, given its error, which in gRPC is the stream itself."""
        self.close()
        stream: Any = error.original if isinstance(error, tracing.RedactedError) else error
        # The tracebacks would keep the stream alive in a cycle.
        error.with_traceback(None)
        stream.with_traceback(None)
        # gRPC frees a single-threaded stream only when all its events have been read, and an early failure leaves some
        # unread. The channel would then keep its socket open. No public method reads them. If a later grpcio drops
        # these private ones, the only harm is that open socket.
        with contextlib.suppress(AttributeError):
            while stream._state.due:  # noqa: SLF001
                stream._consume_next_event()  # noqa: SLF001

    def _translate(self, error: grpc.RpcError | ValueError, bearer: Bearer, deadline: float = 0.0) -> ChatError:
        """Return the SDK's error for one of gRPC's, with the token removed from its text."""
        if not isinstance(error, grpc.RpcError):
            if self.closed:  # gRPC refuses a call on a closed channel with a ValueError.
                return UnavailableError(_CLOSED_HERE)
            return RpcError(bearer.redact(str(error)), "INTERNAL")
        code = error.code().name
        # Errors are recognised by their raw text, since redacting a very short token could garble it.
        raw = error.details() or ""
        details = bearer.redact(raw)
        if code == "CANCELLED" and self.closed:
            return UnavailableError(_CLOSED_HERE)
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in raw:
            return MessageTooLargeError(
                f"a message is too large for this client (64 MiB by default) or for the server: {details!r}"
            )
        if code == "UNKNOWN" and http_status(raw) == 413:
            return MessageTooLargeError("a proxy refused the request as too large (HTTP 413); raise its body limit")
        if is_missing_route(code, raw) and self._endpoint.has_answered:
            # The address was right before, so the route is gone only while the service is being deployed.
            return UnavailableError(details or "no route", advice="a router has no route to the service at present")
        error_class = _ERROR_CLASSES.get(code, RpcError)
        return error_class(details, code, self._advice(RpcError(raw, code), deadline))

    def _advice(self, error: RpcError, deadline: float) -> str:
        """Return the likely cure for an error that the setup has caused, or an empty string."""
        timed_out_here = error.code == "DEADLINE_EXCEEDED" and "Deadline Exceeded" in error.details
        if timed_out_here and monotonic() < deadline - _DEADLINE_SLACK:
            return "gRPC gave up before the timeout; if a test has set the clock back, let gRPC see the real time"
        if is_missing_route(error.code, error.details):
            return "a router or web server answers, and has no route to the service; check the address and the routes"
        if not failed_to_connect(error):
            return ""
        if "Too many open files" in error.details:
            return "the process has run out of file descriptors; each topic needs one, so raise `ulimit -n`"
        return tls_hint(error.details, self._endpoint.tls, self._endpoint.has_answered)


def _wait_for(future: grpc.Future[rpc.Response], interrupt: Callable[[], object]) -> rpc.Response:
    """Return a call's response. A call that is answered promptly is never interrupted."""
    try:
        while True:
            with contextlib.suppress(grpc.FutureTimeoutError):
                return future.result(INTERRUPT_AFTER)
            interrupt()
    finally:
        future.cancel()
        del future  # Error reporters show local variables, and this one's repr may hold the token.
