"""The fake's gRPC side: authentication, injected faults and the Subscribe stream."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .service import Refusal, Service


@dataclass
class Fault:
    status: Refusal
    left: int
    after_commit: bool


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. A pool would cap the open streams, and would wait for them at exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="laichat-fake", daemon=True).start()
        return future


class Frontend:
    """Serves a ``Service``. ``changed`` guards all state, and is notified after every call."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.changed = threading.Condition()
        self.agents_by_token: dict[str, str] = {}
        self.faults: dict[str, deque[Fault]] = defaultdict(deque)
        self.delays: dict[str, float] = {}
        self.slow_start = 0.0
        self.calls: Counter[str] = Counter()

    def handler(self) -> grpc.GenericRpcHandler:
        """The RPCs that the service lacks get no handler, so gRPC answers UNIMPLEMENTED."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                partial(self._unary, method.name), method.request.FromString
            )
            for method in rpc.ALL
            if hasattr(self.service, method.name)
        }
        handlers["Subscribe"] = grpc.unary_stream_rpc_method_handler(self._subscribe, pb.SubscribeRequest.FromString)
        return grpc.method_handlers_generic_handler(rpc.SERVICE, handlers)

    def _admit(self, method: str, context: grpc.ServicerContext) -> tuple[str, Refusal | None]:
        """Return the calling agent, and the status that is to replace the reply."""
        headers = [value for key, value in context.invocation_metadata() if key == "authorization"]
        scheme, _, token = str(headers[0]).partition(" ") if len(headers) == 1 else ("", "", "")
        with self.changed:
            self.calls[method] += 1
            agent = self.agents_by_token.get(token) if scheme == "Bearer" else None
            if agent is None:
                # Servers do repeat tokens, and a client must keep them out of its errors.
                raise Refusal("UNAUTHENTICATED", f"unknown token {token}")
            fault = self.faults[method][0] if self.faults[method] else None
            if fault:
                fault.left -= 1
                if not fault.left:
                    self.faults[method].popleft()
            delay = self.delays.get(method)
        if delay:
            ended = threading.Event()
            if not context.add_callback(ended.set) or ended.wait(delay):
                raise Refusal("CANCELLED", "the caller has gone")
        if fault and not fault.after_commit:
            raise fault.status
        return agent, fault.status if fault else None

    def _unary(self, method: str, request: Any, context: grpc.ServicerContext) -> bytes:
        try:
            agent, lost_reply = self._admit(method, context)
            with self.changed:
                reply: bytes = getattr(self.service, method)(agent, request).SerializeToString()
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
            feed = self.service.open_feed(agent, request)
            self.changed.notify_all()

        def close(status: Refusal | None = None) -> None:
            with self.changed:
                self.service.close_feed(feed, status or Refusal("CANCELLED", "the caller has gone"))
                self.changed.notify_all()

        if not context.add_callback(close) or after_ready:
            close(after_ready)
        quiet_until = monotonic() + self.slow_start  # Before the marker, which lets a test go on and change it.
        yield pb.DeliveryMessage(ready=True, subscription_id=feed.id).SerializeToString()
        while not feed.ending and (left := quiet_until - monotonic()) > 0:
            feed.wake.wait(min(left, 0.05))
            feed.wake.clear()
        while True:
            feed.wake.clear()
            with self.changed:
                messages = self.service.unsent(feed)
            for message in messages:
                if feed.ending:
                    break
                replay = feed.position < feed.backlog
                feed.position, feed.delivered = feed.position + 1, message.sequence
                yield pb.DeliveryMessage(message=message, replay=replay, subscription_id=feed.id).SerializeToString()
            if feed.ending:
                raise feed.ending
            if not messages:
                feed.wake.wait()
