"""Unary calls, and the one loop that retries them."""

from __future__ import annotations

import logging
import uuid
from typing import Any, Generic

from .. import _arguments as checks
from .._process import fork
from .._process.clock import monotonic
from .._proto import chat_pb2 as pb
from .._proto import rpc
from ..errors import ChatError, ClosedError, DeadlineExceededError, RpcError, UnavailableError
from .backoff import Backoff, longer_timeout
from .connection import Endpoint
from .pool import Pool, client_closed
from .scope import Interrupt, Scope, sleep_until
from .status import ErrorKind, RetryPolicy, classify, failed_to_connect

log = logging.getLogger("laichat_client.client")

_LAST_TRY = 0.05  # A pause ends this long before the deadline, to leave time for one more try.
_FIRST_WARNING_AFTER = 10.0
_WARNING_INTERVAL = 60.0


class Transport:
    """What a client and its subscriptions know about reaching the server. Any thread may use it."""

    def __init__(self, endpoint: Endpoint, timeout: float, backoff: Backoff) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self.backoff = backoff
        self.closed = False
        """Whether the application has begun to close the client. Its last ACKs can still be sent."""
        self._pool = Pool(endpoint, handshake_time=timeout / 2)

    def deadline(self, timeout: float | None) -> float:
        """Return when a call that starts now must end."""
        return monotonic() + (self.timeout if timeout is None else checks.seconds("timeout", timeout))

    def scope(self, timeout: float | None = None, interrupt: Interrupt | None = None) -> Scope:
        """Return the scope of an ordinary call that starts now."""
        return Scope(self.deadline(timeout), interrupt)

    def call(self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, scope: Scope) -> rpc.Response:
        """Call until it succeeds, fails for good or is ended by its scope. Every call is safe to repeat."""
        self.require_open()
        deadline = scope.end_of_try(self.timeout)
        interrupt = None if scope.stop_grace else scope.interrupt
        # The first try is made here, because entering tenacity costs a tenth of a whole call.
        try:
            return self.call_once(method, request, deadline, interrupt, scope.reuse_token)
        except ChatError as error:
            if classify(error) is ErrorKind.PERMANENT:
                raise
            first_error = error
        return _Retries(self, method, request, scope, first_error).run()

    def call_once(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        deadline: float,
        interrupt: Interrupt | None = None,
        reuse_token: bool = False,
    ) -> rpc.Response:
        """Call once, on the shared connection. This works until ``close``, so that a closing client can flush."""
        bearer = self.endpoint.auth.bearer(reuse_token)  # First, because a provider that forks closes the connection.
        with fork.gate:
            try:
                return self._pool.current().call(method, request, bearer, deadline, interrupt)
            except (UnavailableError, DeadlineExceededError):
                self._pool.require_open()
                raise

    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.endpoint.auth.can_rotate)

    def retire_connections(self) -> None:
        """Move new calls to a new connection, as when a subscription has found its own one silent."""
        self._pool.retire()

    def require_open(self) -> None:
        if self.closed:
            raise client_closed()

    def begin_closing(self) -> None:
        """Refuse new calls and subscriptions."""
        self.closed = True

    def close(self) -> None:
        """End the calls in flight with ``ClosedError``."""
        self.begin_closing()
        self._pool.close()


class _Retries(Generic[rpc.Request, rpc.Response]):
    """The rest of a call whose first try has failed."""

    def __init__(
        self,
        transport: Transport,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        scope: Scope,
        first_error: ChatError,
    ) -> None:
        self._transport = transport
        self._method = method
        self._request = request
        self._scope = scope
        self._first_error = first_error
        self._policy = transport.retry_policy()
        self._timeout = transport.timeout
        self._began = monotonic()
        self._warn_at = self._began + _FIRST_WARNING_AFTER
        self._ambiguous_since: float | None = None
        self._stopped_at: float | None = None
        self._outage: ChatError | None = None

    def run(self) -> rpc.Response:
        from tenacity import Retrying, retry_if_exception

        tries = Retrying(
            retry=retry_if_exception(self._should_retry),
            wait=lambda retry_state: self._transport.backoff.delay(retry_state.attempt_number),
            sleep=self._sleep,
            reraise=True,
        )
        try:
            for one in tries:
                with one:
                    if one.retry_state.attempt_number == 1:
                        raise self._first_error
                    response: rpc.Response = self._try(self._method, self._request)
                    return response
        except RpcError as error:
            # The last try is usually cut short by the deadline. The outage says why the time ran out.
            unclear = isinstance(error, DeadlineExceededError) or classify(error) is ErrorKind.AMBIGUOUS
            if unclear and self._outage:
                raise self._outage from None
            raise
        raise AssertionError("tenacity ends its loop by raising")

    def _try(self, method: rpc.Method[Any, Any], request: Any) -> Any:
        scope = self._scope
        deadline = scope.end_of_try(self._timeout)
        interrupt = self._interrupt if scope.interrupt else None
        return self._transport.call_once(method, request, deadline, interrupt, scope.reuse_token)

    def _should_retry(self, error: BaseException) -> bool:
        if not isinstance(error, ChatError) or not self._has_time():
            return False
        kind = classify(error)
        if kind is ErrorKind.OUTAGE:
            return self._should_retry_outage(error)
        if kind is ErrorKind.AMBIGUOUS and isinstance(error, RpcError):
            return self._should_retry_ambiguous(error)
        return self._scope.patient and self._policy.should_retry(error, monotonic())

    def _should_retry_ambiguous(self, error: RpcError) -> bool:
        if failed_to_connect(error):
            # A TLS error is a mistake in the settings, unless the server has worked and is renewing its certificate.
            return self._scope.patient and self._transport.endpoint.has_answered and self._should_retry_outage(error)
        if self._cheap_read_fails():
            advice = "the service fails every call, as when its database is down"
            return self._should_retry_outage(UnavailableError(error.details, error.code, advice))
        self._outage = None
        now = monotonic()
        if self._ambiguous_since is None:
            # The database may have returned between the two calls, so both are repeated once.
            self._ambiguous_since = now
            return self._has_time()
        return now - self._ambiguous_since < self._scope.ambiguous_grace and self._has_time()

    def _cheap_read_fails(self) -> bool:
        """Ask for a topic that no cache can hold. NOT_FOUND, like any other refusal, is an answer."""
        try:
            self._try(rpc.GetTopic, pb.GetTopicRequest(id=str(uuid.uuid4())))
        except RpcError as error:
            return classify(error) in (ErrorKind.OUTAGE, ErrorKind.AMBIGUOUS)
        except ChatError:
            pass  # The next try meets the same token error or closed client, and deals with it.
        return False

    def _should_retry_outage(self, error: ChatError) -> bool:
        """Return whether there is time for another try."""
        self._ambiguous_since = None  # An outage explains the errors around it.
        if isinstance(error, DeadlineExceededError):
            self._timeout = longer_timeout(self._timeout)
        if not self._outage or not isinstance(error, DeadlineExceededError):
            self._outage = error
        now = monotonic()
        if self._scope.outlasts_a_try(now) and now >= self._warn_at:  # Nobody will see this error for long.
            self._warn_at = now + _WARNING_INTERVAL
            log.warning("still retrying %s after %.0f s: %s", self._method.name, now - self._began, error)
        return self._has_time()

    def _has_time(self) -> bool:
        return monotonic() < self._scope.deadline - _LAST_TRY

    def _sleep(self, seconds: float) -> None:
        sleep_until(min(monotonic() + seconds, self._scope.deadline - _LAST_TRY), self._interrupt)

    def _interrupt(self) -> None:
        self._transport.require_open()
        try:
            self._scope.check()
        except ClosedError:
            self._stopped_at = self._stopped_at or monotonic()
            if monotonic() >= self._stopped_at + self._scope.stop_grace:
                raise
