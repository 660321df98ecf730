"""What the checks of one run share: the topic, and the one message that they store in it.

The calls go straight to the transport, because the client's methods would make up for some faults.
"""

from __future__ import annotations

import contextlib
import uuid

from ..._calls.service import reply_key
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.checks import MAX_SEQUENCE
from ..._transport.transport import Transport
from ...errors import DeadlineExceededError, InvalidArgumentError, MessageTooLargeError, RpcError
from .assumptions import Assumption
from .findings import CannotCheck, Finding, Status

TEXT = "laichat verify"


class Trial:
    """Making one reads the profile and the newest messages, before the checks can change them."""

    def __init__(self, transport: Transport, topic_id: str) -> None:
        self.transport = transport
        self.topic_id = topic_id
        self._key = reply_key(str(uuid.uuid4()), "verify")
        self._message: pb.Message | None = None
        self._passed: set[Assumption] = set()
        # An error in these two is left to the check that is about that call.
        self.profile: pb.Participant | RpcError
        try:
            self.profile = self.call(rpc.GetMyParticipant, pb.GetMyParticipantRequest())
        except RpcError as error:
            self.profile = error
        self.earlier: list[pb.Message] = []
        with contextlib.suppress(RpcError, MessageTooLargeError):
            self.earlier = list(self.history(before_sequence=MAX_SEQUENCE, limit=20).messages)

    def record(self, assumption: Assumption, finding: Finding) -> None:
        """Remember a pass. After anything worse, raise if the server or the token has stopped working."""
        if finding.status is Status.OK:
            self._passed.add(assumption)
        elif finding.status is not Status.UNCHECKED:
            # An outage is no verdict on the check, and each further check would wait out its timeout.
            self.call(rpc.GetTopic, pb.GetTopicRequest(id=self.topic_id))

    def require(self, assumption: Assumption) -> None:
        if assumption not in self._passed:
            raise CannotCheck(f"it needs {assumption.name} to pass")

    # The message

    def store_message(self) -> bool:
        """Return whether the server took it under a key in the format of a reply's."""
        try:
            self._message = self.post_under_its_key(TEXT).message
        except InvalidArgumentError:  # After any other error, it may have been stored.
            self._key = str(uuid.uuid4())
            self._message = self.post_under_its_key(TEXT).message
            return False
        return True

    def stored_message(self) -> pb.Message:
        if self._message is None:
            raise CannotCheck("it needs a post that is accepted")
        return self._message

    def post_under_its_key(self, content: str) -> pb.PostMessageResponse:
        return self.post(content, self._key)

    # Calls

    def post(self, content: str, key: str) -> pb.PostMessageResponse:
        request = pb.AgentPostMessageRequest(topic_id=self.topic_id, content=content, idempotency_key=key)
        return self.call(rpc.AgentPostMessage, request)

    def history(self, *, limit: int, before_sequence: int = 0, after_sequence: int = 0) -> pb.HistoryResponse:
        request = pb.HistoryRequest(
            topic_id=self.topic_id, before_sequence=before_sequence, after_sequence=after_sequence, limit=limit
        )
        return self.call(rpc.History, request)

    def call(self, method: rpc.Method[rpc.Request, rpc.Response], request: rpc.Request) -> rpc.Response:
        return self.transport.call(method, request, self.transport.scope())

    def timed_out(self, error: RpcError, began: float) -> bool:
        """A DEADLINE_EXCEEDED that comes early is the server's own answer."""
        return isinstance(error, DeadlineExceededError) and monotonic() - began > 0.9 * self.transport.timeout
