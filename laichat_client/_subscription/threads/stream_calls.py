"""The unary calls that go with a stream, and the connection that each one takes.

HAProxy holds every answer on a connection behind a stream that is not being read. So a call that must
get through while the reader is busy uses the client's shared connection.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..._arguments import MAX_SEQUENCE
from ..._process import fork
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.connection import Connection
from ..._transport.status import ErrorKind, classify
from ..._transport.transport import Transport
from ...errors import ChatError, DeadlineExceededError, RpcError, TokenError
from ..rules.events import AckAnswered, Acknowledge, Probe, ProbeAnswered, ProbeKind

_BRIEF_WAIT = 1.0


@dataclass(frozen=True)
class StreamCalls:
    """Each public method blocks, and returns the event that tells the machine how it went."""

    transport: Transport
    topic_id: str
    connection: Connection
    """The stream's own."""

    def acknowledge(self, ack: Acknowledge) -> AckAnswered:
        timeout = self.transport.timeout
        # Only half the time, so that a flush outlasts a shared connection that has gone silent.
        first = self._send_ack(ack, ack.deadline - timeout / 2, shared=True)
        if first.error is None or isinstance(first.error, TokenError):
            return first
        # Behind a TCP balancer, only the replica that serves the stream may know its id. So this answer counts.
        wait = min(timeout, _BRIEF_WAIT) if ack.brief else timeout
        second = self._send_ack(ack, monotonic() + wait, shared=False)
        if ack.brief and isinstance(second.error, DeadlineExceededError):
            return first  # A proxy may be holding the second answer behind the unread stream.
        return second._replace(shared_refused=classify(first.error) is not ErrorKind.OUTAGE)

    def _send_ack(self, ack: Acknowledge, deadline: float, *, shared: bool) -> AckAnswered:
        request = pb.AcknowledgeRequest(
            topic_id=self.topic_id, last_ack_sequence=ack.sequence, subscription_id=ack.subscription_id
        )
        try:
            cursor = self._call(rpc.Acknowledge, request, deadline, ack.reuse_token, shared=shared).last_ack_sequence
        except ChatError as error:
            return AckAnswered(ack, error=error.with_traceback(None))
        if cursor < ack.sequence:
            text = f"the server answered the ACK of {ack.sequence} with the cursor {cursor}"
            return AckAnswered(ack, error=RpcError(text, "INTERNAL"))
        return AckAnswered(ack, cursor)

    def probe(self, probe: Probe, after: int) -> ProbeAnswered:
        try:
            return ProbeAnswered(probe, self._send_probe(probe, after))
        except ChatError as error:
            return ProbeAnswered(probe, error=error.with_traceback(None))

    def _send_probe(self, probe: Probe, after: int) -> int:
        """Return the sequence that the probe finds, or 0."""
        if probe.kind is ProbeKind.PING:
            ping = pb.GetTopicRequest(id=self.topic_id)
            self._call(rpc.GetTopic, ping, probe.deadline, probe.reuse_token, shared=probe.shared)
            return 0
        if probe.kind is ProbeKind.HEAD:
            request = pb.HistoryRequest(topic_id=self.topic_id, limit=1, before_sequence=MAX_SEQUENCE)
        else:
            request = pb.HistoryRequest(topic_id=self.topic_id, limit=1, after_sequence=after)
        found = self._call(rpc.History, request, probe.deadline, probe.reuse_token, shared=probe.shared).messages
        return found[0].sequence if found else 0

    def _call(
        self,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        deadline: float,
        reuse_token: bool,
        *,
        shared: bool,
    ) -> rpc.Response:
        # A cancelled stream's call fails at once on its own connection, and asks for no new token.
        cancelled = self.connection.closed
        if shared and not cancelled:
            return self.transport.call_once(method, request, deadline, reuse_token=reuse_token)
        bearer = self.transport.endpoint.auth.bearer(reuse_token or cancelled)
        with fork.gate:
            return self.connection.call(method, request, bearer, deadline)
