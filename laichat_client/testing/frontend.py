"""The fake's gRPC side: authentication, injected faults and the Subscribe stream."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .service import InMemoryService, OpenStream, Refusal


@dataclass
class _Fault:
    """A status that the next calls of one RPC will get."""

    status: Refusal
    left: int
    after_commit: bool


class Frontend:
    """Serves an ``InMemoryService`` over gRPC.

    ``changed`` is the lock of both, and is notified after every call. Hold it to change a token, a fault or a delay.
    """

    def __init__(self, service: InMemoryService) -> None:
        self.changed = threading.Condition()
        self.calls: Counter[str] = Counter()
        self.tokens: dict[str, str] = {}
        self.delays: dict[str, float] = {}  # Seconds, by the name of the RPC.
        self.first_delivery_delay = 0.0
        self._service = service
        self._agents_by_token: dict[str, str] = {}
        self._faults: dict[str, deque[_Fault]] = defaultdict(deque)

    # Controls

    def set_token(self, agent: str, token: str) -> None:
        """Give the agent this token in place of its last one."""
        if agent in self.tokens:
            del self._agents_by_token[self.tokens[agent]]
        self.tokens[agent] = token
        self._agents_by_token[token] = agent

    def fail_next(self, method: str, status: Refusal, count: int, after_commit: bool) -> None:
        self._faults[method].append(_Fault(status, count, after_commit))

    def clear_faults(self) -> None:
        self._faults.clear()
        self.delays.clear()
        self.first_delivery_delay = 0.0

    # Serving

    def handler(self) -> grpc.GenericRpcHandler:
        """Return gRPC's handler for the service. For an RPC that the fake lacks, gRPC answers UNIMPLEMENTED."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                partial(self._unary, method.name), method.request.FromString
            )
            for method in rpc.ALL
            if hasattr(self._service, method.name)
        }
        handlers["Subscribe"] = grpc.unary_stream_rpc_method_handler(self._subscribe, pb.SubscribeRequest.FromString)
        return grpc.method_handlers_generic_handler(rpc.SERVICE, handlers)

    def _admit(self, method: str, context: grpc.ServicerContext) -> tuple[str, Refusal | None]:
        """Authenticate a call, and apply its delay and its fault.

        Return the calling agent and, for a fault with ``after_commit``, the status to send once the call has taken
        effect.
        """
        token = _bearer_token(context)
        with self.changed:
            self.calls[method] += 1
            agent = self._agents_by_token.get(token)
            if agent is None:
                # Repeat the token on purpose. Real servers do, and a client must keep it out of its errors.
                raise Refusal("UNAUTHENTICATED", f"unknown token {token}")
            fault = self._take_fault(method)
            delay = self.delays.get(method)
        if delay:
            # A caller that gives up ends the delay. add_callback returns false if it has done so already.
            ended = threading.Event()
            if not context.add_callback(ended.set) or ended.wait(delay):
                raise Refusal("CANCELLED", "the caller has gone")
        if fault and not fault.after_commit:
            raise fault.status
        return agent, fault.status if fault else None

    def _take_fault(self, method: str) -> _Fault | None:
        faults = self._faults[method]
        if not faults:
            return None
        fault = faults[0]
        fault.left -= 1
        if not fault.left:
            faults.popleft()
        return fault

    def _unary(self, method: str, request: Any, context: grpc.ServicerContext) -> bytes:
        try:
            agent, lost_reply = self._admit(method, context)
            with self.changed:
                # Encoded under the lock, since a reply may be the very object that the next call changes.
                reply: bytes = getattr(self._service, method)(agent, request).SerializeToString()
                self.changed.notify_all()
            if lost_reply:
                raise lost_reply
            return reply
        except Refusal as status:
            context.abort(grpc.StatusCode[status.code], status.details)

    def _subscribe(self, request: pb.SubscribeRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            yield from self._frames(request, context)
        except Refusal as status:
            if status.code != "OK":
                context.abort(grpc.StatusCode[status.code], status.details)

    def _frames(self, request: pb.SubscribeRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        agent, after_ready = self._admit("Subscribe", context)
        with self.changed:
            stream = self._service.open_stream(agent, request)
            # Read before the marker is sent, since a test that has seen the marker may change the delay.
            quiet_until = monotonic() + self.first_delivery_delay
            self.changed.notify_all()

        def close(status: Refusal | None = None) -> None:
            with self.changed:
                self._service.close_stream(stream, status or Refusal("CANCELLED", "the caller has gone"))
                self.changed.notify_all()

        if not context.add_callback(close) or after_ready:
            close(after_ready)
        yield pb.DeliveryMessage(ready=True, subscription_id=stream.id).SerializeToString()
        _stay_quiet(stream, quiet_until)
        while True:
            stream.wake.clear()  # Before looking, so that a message that comes after the look ends the wait below.
            with self.changed:
                messages = self._service.unsent(stream)
            for message in messages:
                if stream.ending:
                    break
                yield stream.deliver(message).SerializeToString()
            if stream.ending:
                raise stream.ending
            if not messages:
                stream.wake.wait()


def _bearer_token(context: grpc.ServicerContext) -> str:
    """Return an empty string unless the call has exactly one well-formed header."""
    headers = [str(value) for key, value in context.invocation_metadata() if key == "authorization"]
    if len(headers) != 1 or not headers[0].startswith("Bearer "):
        return ""
    return headers[0].removeprefix("Bearer ")


def _stay_quiet(stream: OpenStream, until: float) -> None:
    """Wait for that time, or for the end of the stream."""
    while not stream.ending and monotonic() < until:
        stream.wake.wait(until - monotonic())
        stream.wake.clear()
