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

# A pause ends this many seconds before the deadline, to leave time for one more try.
_LAST_TRY = 0.05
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
        """Try until the call succeeds, fails for good, or is ended by its scope.

        A try that failed may have taken effect. Repeating it is safe all the same. A post has an idempotency key, and
        no other call does harm if it is made twice.
        """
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
        """Make one try on the shared connection.

        Unlike ``call``, this still works after ``begin_closing``, so that a closing client can send its last ACKs.
        """
        # Get the token before picking the connection. A token provider may fork, and a fork closes every connection.
        bearer = self.endpoint.auth.bearer(reuse_token)
        with fork.gate:
            try:
                return self._pool.current().call(method, request, bearer, deadline, interrupt)
            except (UnavailableError, DeadlineExceededError):
                self._pool.require_open()  # If it was close() that ended the try, raise ClosedError instead.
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
        self._outage: ChatError | None = None  # The error that best describes the outage so far.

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
                        raise self._first_error  # Transport.call has made this try. Let tenacity judge it and pause.
                    response: rpc.Response = self._try(self._method, self._request)
                    return response
        except RpcError as error:
            # The deadline usually cuts the last try short, so its error says only that time ran out. An earlier error,
            # such as a refused connection, tells the user why.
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
        """Decide about an error that may be an outage, or may be the fault of this one request.

        A server whose database is down answers INTERNAL, and so does one that this request has crashed. A second,
        harmless call tells them apart. If that fails too, the service is down.
        """
        if failed_to_connect(error):
            # A TLS error is a mistake in the settings, unless the server has worked and is renewing its certificate.
            return self._scope.patient and self._transport.endpoint.has_answered and self._should_retry_outage(error)
        if self._cheap_read_fails():
            advice = "the service fails every call, as when its database is down"
            return self._should_retry_outage(UnavailableError(error.details, error.code, advice))
        self._outage = None
        now = monotonic()
        if self._ambiguous_since is None:
            # The database may have come back just between the failed try and the cheap read. So try once more.
            self._ambiguous_since = now
            return self._has_time()
        return now - self._ambiguous_since < self._scope.ambiguous_grace and self._has_time()

    def _cheap_read_fails(self) -> bool:
        """Return whether the service fails a call that cannot be at fault.

        It asks for a random topic id, which no cache can hold, so the server has to reach its database. NOT_FOUND, like
        any other refusal, shows that the service works.
        """
        try:
            self._try(rpc.GetTopic, pb.GetTopicRequest(id=str(uuid.uuid4())))
        except RpcError as error:
            return classify(error) in (ErrorKind.OUTAGE, ErrorKind.AMBIGUOUS)
        except ChatError:
            pass  # The next try meets the same token error or closed client, and deals with it.
        return False

    def _should_retry_outage(self, error: ChatError) -> bool:
        """Remember the outage, and return whether there is time for another try."""
        # The service is plainly down, which explains any ambiguous errors so far. The next one gets a new grace.
        self._ambiguous_since = None
        if isinstance(error, DeadlineExceededError):
            self._timeout = longer_timeout(self._timeout)
        if not self._outage or not isinstance(error, DeadlineExceededError):
            self._outage = error
        now = monotonic()
        # A call that waits this long will raise nothing for a long time. Without a warning, the program would seem
        # hung.
        if self._scope.outlasts_a_try(now) and now >= self._warn_at:
            self._warn_at = now + _WARNING_INTERVAL
            log.warning("still retrying %s after %.0f s: %s", self._method.name, now - self._began, error)
        return self._has_time()

    def _has_time(self) -> bool:
        return monotonic() < self._scope.deadline - _LAST_TRY

    def _sleep(self, seconds: float) -> None:
        sleep_until(min(monotonic() + seconds, self._scope.deadline - _LAST_TRY), self._interrupt)

    def _interrupt(self) -> None:
        """Raise if the call must end now. After a stop, that is only when the scope's ``stop_grace`` is over."""
        self._transport.require_open()
        try:
            self._scope.check()
        except ClosedError:
            self._stopped_at = self._stopped_at or monotonic()
            if monotonic() >= self._stopped_at + self._scope.stop_grace:
                raise
