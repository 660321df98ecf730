"""The extra time that an ``ask`` gets for outages of the chat service.

While the service is down, the agent that was asked can neither receive its task nor post its answer. If that time
counted against the timeout, the ask would return ``None`` as soon as the service was back, just before the answer.
"""

from __future__ import annotations

from .._process.clock import monotonic
from .._proto import rpc
from .._transport.scope import Scope
from .._transport.status import ErrorKind, classify
from .._transport.transport import Transport
from ..errors import ChatError

_LONGEST_PAUSE = 10.0  # Between an agent's tries to reconnect, by default.
_TIME_TO_RECONNECT = 1.0


class OutageMeter:
    """Makes the calls of one wait, and measures how long outages hold them up."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._answered_at = monotonic()
        self._time_lost = 0.0
        self._time_to_recover = 0.0

    @property
    def extra_time(self) -> float:
        """The seconds to add to the timeout: those that outages have taken, and some for the other agent to reconnect.

        The time to reconnect is added only once, however many outages there are. Otherwise, with a service that fails
        every other call, the deadline would move away faster than time passes.
        """
        return self._time_lost + self._time_to_recover

    def call(self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request, scope: Scope) -> rpc.Response:
        """Call as ``Transport.call`` does, and measure the outage if the first try fails.

        That method does not tell whether it had to retry, so the first try is made here.
        """
        transport = self._transport
        transport.require_open()
        began = monotonic()
        try:
            response = transport.call_once(method, request, scope.end_of_try(transport.timeout), scope.interrupt)
        except ChatError as error:
            if classify(error) is ErrorKind.PERMANENT:
                raise
        else:
            self._answered_at = monotonic()
            return response
        response = transport.call(method, request, scope)
        self._add_outage(began, monotonic())
        return response

    def _add_outage(self, noticed_at: float, ended_at: float) -> None:
        self._time_lost += ended_at - noticed_at
        # The other agent is probably in a pause between its tries to reconnect. Such pauses double, so this one can be
        # twice as long as the outage, which may have begun right after our last good call.
        its_pause = min(2 * (ended_at - self._answered_at), _LONGEST_PAUSE)
        self._time_to_recover = max(self._time_to_recover, its_pause + _TIME_TO_RECONNECT)
        self._answered_at = ended_at
