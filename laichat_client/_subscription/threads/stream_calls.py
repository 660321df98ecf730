"""The ACKs and probes of one stream, and which connection each takes.

There are two connections: the stream's own, and the one that all of the client's calls share. HAProxy holds back every
answer on a connection whose stream is not being read. So a call that must get through while the reader is busy takes
the shared one.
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

_BRIEF_WAIT = 1.0  # Seconds.


@dataclass(frozen=True)
class StreamCalls:
    """Each public method blocks, and returns the event that tells the machine how it went."""

    transport: Transport
    topic_id: str
    connection: Connection
    """The stream's own connection."""

    def acknowledge(self, ack: Acknowledge) -> AckAnswered:
        """Send the ACK on the shared connection, and if that fails, on the stream's. ``rules.acks`` has more."""
        timeout = self.transport.timeout
        # Give this try half of the timeout. If the shared connection has gone silent, the other half is left for the
        # stream's connection, and a flush still succeeds in time.
        first = self._send_ack(ack, ack.deadline - timeout / 2, shared=True)
        if first.error is None or isinstance(first.error, TokenError):
            return first
        # Behind a TCP balancer, the shared connection may lead to another replica, which does not know this stream. So
        # try the stream's own connection, and go by its answer.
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
        # Once the stream is cancelled, its calls are of no use. Send them to its closed connection, where they fail at
        # once, and do not ask the provider for a token.
        cancelled = self.connection.closed
        if shared and not cancelled:
            return self.transport.call_once(method, request, deadline, reuse_token=reuse_token)
        bearer = self.transport.endpoint.auth.bearer(reuse_token or cancelled)
        with fork.gate:
            return self.connection.call(method, request, bearer, deadline)
