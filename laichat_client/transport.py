"""Unary calls: one deadline, retries, and a shared connection that is replaced when it goes bad."""

from __future__ import annotations

import os
import threading
import time

from . import checks
from ._proto import rpc
from .connection import Connection, Endpoint
from .errors import ChatError, ClosedError, DeadlineExceededError, RpcError, UnavailableError
from .retry import Backoff, retry_after
from .transience import Tolerance, worth_retrying

_LAST_ATTEMPT = 0.05  # Seconds that are kept back from a pause, for one more try.
_CLOSE_CHECK_INTERVAL = 0.05
_REDIAL_INTERVAL = 1.0


class _Shared:
    """The connection that the unary calls of one process share."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.opened_at = time.monotonic()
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
        self.lock = threading.RLock()  # Re-entrant for calls from signal handlers.
        self.connections: list[_Shared] = []


class Transport:
    """What a client and its subscriptions know about reaching the server. Any thread may use it."""

    def __init__(self, endpoint: Endpoint, timeout: float, retry: Backoff) -> None:
        self.timeout = timeout
        self.endpoint = endpoint
        self.closed = False
        self._retry = retry
        # By process id: a forked child must neither use its parent's channel and lock, nor free them.
        self._pools: dict[int, _Pool] = {}

    def deadline(self, timeout: float | None) -> float:
        """Return when a call that starts now must end, on the monotonic clock."""
        return time.monotonic() + (self.timeout if timeout is None else checks.seconds("timeout", timeout))

    def connect(self) -> Connection:
        """Return a new connection, which the caller must close."""
        self._require_open()
        return Connection(self.endpoint)

    def call(
        self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, deadline: float
    ) -> rpc.Response:
        """Call until it succeeds, fails for good or reaches the deadline."""
        try:
            return self._attempt(method, request, deadline)
        except RpcError as error:
            first = error

        def in_time(error: ChatError) -> bool:
            if isinstance(error, DeadlineExceededError) and error is not first and time.monotonic() >= deadline:
                raise first  # It says why the time ran out.
            return worth_retrying(error) and time.monotonic() < deadline - _LAST_ATTEMPT

        def sleep(seconds: float) -> None:
            # Not an Event: close() may run in a signal handler, where setting one can deadlock.
            until = min(time.monotonic() + seconds, deadline - _LAST_ATTEMPT)
            while not self.closed and (left := until - time.monotonic()) > 0:
                time.sleep(min(left, _CLOSE_CHECK_INTERVAL))

        return retry_after(first, lambda: self._attempt(method, request, deadline), self._retry, in_time, sleep)

    def tolerance(self) -> Tolerance:
        return Tolerance(self.endpoint.auth.can_rotate)

    def distrust(self) -> None:
        """Move new calls to a new connection, as when a subscription found its own one silent."""
        for shared in self._connections():
            shared.retire()

    def refuse_new_work(self) -> None:
        self.closed = True

    def close(self) -> None:
        """End the calls in flight with ``ClosedError``, and refuse new ones."""
        self.refuse_new_work()
        for shared in self._connections():
            shared.retired = True
            shared.connection.close()

    def _attempt(
        self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, deadline: float
    ) -> rpc.Response:
        shared = self._current()
        answered_before = shared.answered_at
        shared.calls.append(None)
        try:
            response = shared.connection.call(method, request, deadline)
            shared.answered_at = time.monotonic()
            return response
        except (UnavailableError, DeadlineExceededError) as error:
            if shared.answered_at == answered_before and self._looks_dead(shared, error):
                shared.retired = True
            self._require_open()
            raise
        finally:
            shared.calls.pop()
            if shared.retired:
                shared.retire()

    def _looks_dead(self, shared: _Shared, error: RpcError) -> bool:
        """Judge a connection on which nothing was answered while a call failed."""
        age = time.monotonic() - shared.opened_at
        if isinstance(error, UnavailableError):
            # Some grpcio versions ignore the options that make a failed channel redial soon.
            return age > _REDIAL_INTERVAL
        # gRPC keeps a silent connection for ever. A new one gets some time for its handshake.
        return shared.answered_at > 0 or age > self.timeout / 2

    def _current(self) -> _Shared:
        pid = os.getpid()
        pool = self._pools.get(pid) or self._pools.setdefault(pid, _Pool())
        if (connections := pool.connections) and not connections[-1].retired:
            return connections[-1]
        with pool.lock:
            if not pool.connections or pool.connections[-1].retired:
                pool.connections = [*(old for old in pool.connections if old.calls), _Shared(self.connect())]
            if self.closed:  # close() came while the channel was being made.
                self.close()
            return pool.connections[-1]

    def _connections(self) -> list[_Shared]:
        pool = self._pools.get(os.getpid())
        return pool.connections if pool else []

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError("the client is closed; make a new one")
