"""The connection that a client's unary calls share, and how it is replaced when it goes bad.

If a connection goes silent, gRPC keeps using it, and every call on it times out. So a connection that looks dead is
**retired**: new calls get a new connection, and the old one is closed when its last call has ended. It is not closed at
once, because it may only be slow, and its other calls may still succeed.
"""

from __future__ import annotations

import os
from concurrent.futures import CancelledError

from .._process import fork
from .._process.clock import monotonic
from .._process.signals import reentrant_lock
from .._proto import rpc
from ..errors import ChatError, ClosedError, DeadlineExceededError, RpcError, UnavailableError
from .auth import Bearer
from .connection import Connection, Endpoint
from .scope import Interrupt

_REDIAL_INTERVAL = 1.0


class SharedConnection:
    """A connection that knows its calls, so that it can be replaced without breaking them."""

    def __init__(self, connection: Connection, handshake_time: float) -> None:
        self._connection = connection
        self._handshake_time = handshake_time
        self._opened_at = monotonic()
        self._answered_at = 0.0
        self._retired = False
        # One entry for each call in flight. Unlike a counter, a list needs no lock.
        self._calls: list[None] = []

    @property
    def is_usable(self) -> bool:
        return not self._retired and not self._connection.closed

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def call(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        bearer: Bearer,
        deadline: float,
        interrupt: Interrupt | None,
    ) -> rpc.Response:
        answered_before = self._answered_at
        self._calls.append(None)
        try:
            response = self._connection.call(method, request, bearer, deadline, interrupt)
            self._answered_at = monotonic()
            return response
        except (UnavailableError, DeadlineExceededError) as error:
            # If another call was answered meanwhile, the connection works, and only this call was slow or refused.
            if self._answered_at == answered_before and self._looks_dead(error):
                self._retired = True
            raise
        except (ChatError, CancelledError):  # A refusal or an interrupt says nothing against the connection.
            raise
        except BaseException:
            # Ctrl-C or an alarm may have struck while gRPC held the channel's lock. That lock then stays held, and
            # every later call on this channel would hang.
            self._retired = True
            raise
        finally:
            self._calls.pop()
            if self._retired:
                self.retire()

    def retire(self) -> None:
        """Take no new calls, and close when the last one has ended."""
        self._retired = True
        if not self._calls:
            self.close()

    def close(self) -> None:
        self._connection.close()

    def _looks_dead(self, error: RpcError) -> bool:
        """Judge the connection after a failed call, during which no other was answered either."""
        age = monotonic() - self._opened_at
        if isinstance(error, UnavailableError):
            # Some grpcio versions ignore the options that make a failed channel dial again soon. A new channel dials at
            # once, so replace this one, but at most once in each interval.
            return age > _REDIAL_INTERVAL
        # The call timed out. If the connection has worked before, it has probably gone silent. If it is new, its
        # handshake may just be slow, and starting again too soon would never let one finish.
        return self._answered_at > 0 or age > self._handshake_time


class _Connections:
    """The connections of one process. The last one takes the new calls, and the others are finishing theirs."""

    def __init__(self) -> None:
        self.lock = reentrant_lock()  # Re-entrant for calls from signal handlers.
        self.open: list[SharedConnection] = []

    def add(self, new: SharedConnection) -> None:
        self.open = [*(old for old in self.open if old.is_busy), new]

    def usable(self) -> SharedConnection | None:
        connections = self.open
        return connections[-1] if connections and connections[-1].is_usable else None


class Pool:
    """Hands out the shared connection. Any thread may use it."""

    def __init__(self, endpoint: Endpoint, handshake_time: float) -> None:
        self._endpoint = endpoint
        self._handshake_time = handshake_time
        self._closed = False
        # By process id, since a forked child must not use its parent's lock. Servers such as uWSGI
        # also fork without Python's hooks, and their children must not touch the parent's channel.
        self._by_process: dict[int, _Connections] = {}

    def current(self) -> SharedConnection:
        """Return the connection for a new call. Call this, and use the result, inside ``fork.gate``."""
        connections = self._of_this_process()
        if shared := connections.usable():
            return shared
        with connections.lock:
            if not connections.usable():
                self.require_open()
                connections.add(SharedConnection(Connection(self._endpoint), self._handshake_time))
            if self._closed:  # close() came while the channel was being made.
                self.close()
            return connections.open[-1]

    def retire(self) -> None:
        for shared in self._of_this_process().open:
            shared.retire()

    def require_open(self) -> None:
        if self._closed:
            raise client_closed()

    def close(self) -> None:
        self._closed = True
        with fork.gate:
            for shared in self._of_this_process().open:
                shared.close()

    def _of_this_process(self) -> _Connections:
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, _Connections())


def client_closed() -> ClosedError:
    return ClosedError("the client is closed; make a new one")
