"""Unary calls: one deadline, retries, and a shared connection that is replaced when it goes bad."""

from __future__ import annotations

import os
from typing import Protocol

from .._process import fork
from .._process.clock import monotonic
from .._process.signals import reentrant_lock
from .._proto import rpc
from ..errors import ChatError, ClosedError, DeadlineExceededError, RpcError, UnavailableError
from . import checks
from .backoff import Backoff, Interrupt, retry, sleep_until
from .connection import Connection, Endpoint
from .status import ErrorKind, RetryPolicy, classify

_LAST_ATTEMPT = 0.05  # A pause ends this long before the deadline, to leave time for one more try.
_REDIAL_INTERVAL = 1.0


class Call(Protocol):
    """Any way to make a unary call."""

    def __call__(
        self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, deadline: float, /
    ) -> rpc.Response: ...


class _Shared:
    """The connection that the unary calls of one process share."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.opened_at = monotonic()
        self.answered_at = 0.0
        self.retired = False
        # One entry for each call in flight. Unlike a counter, a list needs no lock.
        self.calls: list[None] = []

    def retire(self) -> None:
        """Take no new calls, and close when the last one has ended."""
        self.retired = True
        if not self.calls:
            self.connection.close()


class _Pool:
    """The connections of one process; the last one takes the new calls."""

    def __init__(self) -> None:
        self.lock = reentrant_lock()  # Re-entrant for calls from signal handlers.
        self.connections: list[_Shared] = []

    def usable(self) -> _Shared | None:
        if (connections := self.connections) and not (connections[-1].retired or connections[-1].connection.closed):
            return connections[-1]
        return None


class Transport:
    """What a client and its subscriptions know about reaching the server. Any thread may use it."""

    def __init__(self, endpoint: Endpoint, timeout: float, backoff: Backoff) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self.backoff = backoff
        self.closed = False
        # By process id, since a forked child must not use its parent's lock. Servers such as uWSGI
        # also fork without Python's hooks, and their children must not touch the parent's channel.
        self._pools: dict[int, _Pool] = {}

    def deadline(self, timeout: float | None) -> float:
        """Return when a call that starts now must end."""
        return monotonic() + (self.timeout if timeout is None else checks.seconds("timeout", timeout))

    def call(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        deadline: float,
        interrupt: Interrupt | None = None,
    ) -> rpc.Response:
        """Call until it succeeds, fails for good or reaches the deadline. Every call is safe to repeat."""
        try:
            return self.attempt(method, request, deadline, interrupt, first=True)
        except RpcError as error:
            first = error

        def should_retry(error: ChatError) -> bool:
            in_time = monotonic() < deadline - _LAST_ATTEMPT
            if isinstance(error, DeadlineExceededError) and error is not first and not in_time:
                raise first  # It says why the time ran out.
            return in_time and classify(error) is ErrorKind.OUTAGE

        def sleep(seconds: float) -> None:
            sleep_until(min(monotonic() + seconds, deadline - _LAST_ATTEMPT), interrupt or self.require_open)

        if not should_retry(first):
            raise first
        return retry(lambda: self.attempt(method, request, deadline, interrupt), should_retry, self.backoff, sleep)

    def attempt(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        deadline: float,
        interrupt: Interrupt | None = None,
        *,
        first: bool = False,
    ) -> rpc.Response:
        """Call once. The first try at a post is never interrupted, since it may carry paid work."""
        if interrupt and first and method.name == rpc.AgentPostMessage.name:
            interrupt = None
        bearer = self.endpoint.auth.bearer()  # First, because a provider that forks closes the connection.
        with fork.gate:
            shared = self._current()
            answered_before = shared.answered_at
            shared.calls.append(None)
            try:
                response = shared.connection.call(method, request, bearer, deadline, interrupt)
                shared.answered_at = monotonic()
                return response
            except (UnavailableError, DeadlineExceededError) as error:
                if shared.answered_at == answered_before and self._looks_dead(shared, error):
                    shared.retired = True
                self.require_open()
                raise
            finally:
                shared.calls.pop()
                if shared.retired:
                    shared.retire()

    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.endpoint.auth.can_rotate)

    def retire_connections(self) -> None:
        """Move new calls to a new connection, as when a subscription has found its own one silent."""
        for shared in self._connections():
            shared.retire()

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError("the client is closed; make a new one")

    def close(self) -> None:
        """End the calls in flight with ``ClosedError``, and refuse new ones."""
        self.closed = True
        with fork.gate:
            for shared in self._connections():
                shared.connection.close()

    def _looks_dead(self, shared: _Shared, error: RpcError) -> bool:
        """Judge a connection on which nothing was answered while a call failed."""
        age = monotonic() - shared.opened_at
        if isinstance(error, UnavailableError):
            # Some grpcio versions ignore the options that make a failed channel redial soon.
            return age > _REDIAL_INTERVAL
        # gRPC never gives up on a silent connection. A new one gets some time for its handshake.
        return shared.answered_at > 0 or age > self.timeout / 2

    def _current(self) -> _Shared:
        pid = os.getpid()
        pool = self._pools.get(pid) or self._pools.setdefault(pid, _Pool())
        if shared := pool.usable():
            return shared
        with pool.lock:
            if not pool.usable():
                self.require_open()
                pool.connections = [*(old for old in pool.connections if old.calls), _Shared(Connection(self.endpoint))]
            if self.closed:  # close() came while the channel was being made.
                self.close()
            return pool.connections[-1]

    def _connections(self) -> list[_Shared]:
        pool = self._pools.get(os.getpid())
        return pool.connections if pool else []
