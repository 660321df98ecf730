"""What the checks of one run share: the topic, the one message that they store in it, and their findings.

The calls go straight to the transport, because the client's methods would make up for some faults.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import TypeAlias

from ..._arguments import MAX_SEQUENCE
from ..._calls.keys import reply_key
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.transport import Transport
from ...errors import DeadlineExceededError, InvalidArgumentError, MessageTooLargeError, RpcError
from .assumptions import Assumption
from .findings import CannotCheck, Finding, Status, failed, skipped

TEXT = "laichat verify"
Check: TypeAlias = Callable[[], Finding]


class Trial:
    """One run of the checks. It first reads the profile and the newest messages, before any check changes them."""

    def __init__(self, transport: Transport, topic_id: str) -> None:
        self.transport = transport
        self.topic_id = topic_id
        self._key = reply_key(str(uuid.uuid4()), "verify")
        self._message: pb.Message | None = None
        self._checks: dict[Assumption, Check] = {}
        self._findings: dict[Assumption, Finding] = {}
        self.shown_at_once: bool | None = None
        """Whether History had the message right after the post, or ``None`` if that call failed."""
        # An error in these two is left to the check that is about that call.
        self.profile: pb.Participant | RpcError
        try:
            self.profile = self.call(rpc.GetMyParticipant, pb.GetMyParticipantRequest())
        except RpcError as error:
            self.profile = error
        self.earlier: list[pb.Message] | None = None
        """The topic's newest messages before the post, or ``None`` if they could not be read."""
        with contextlib.suppress(RpcError, MessageTooLargeError):
            self.earlier = list(self.history(before_sequence=MAX_SEQUENCE, limit=20).messages)

    # Findings

    def run(self, checks: dict[Assumption, Check]) -> Iterator[tuple[Assumption, Finding]]:
        self._checks = checks
        for assumption in checks:
            yield assumption, self.finding(assumption)

    def finding(self, assumption: Assumption) -> Finding:
        """Make the check unless it has been made. One check can thus bring a later one forward.

        After a bad result, this raises if the server or the token has stopped working.
        """
        if assumption not in self._findings:
            finding = _judge(self._checks[assumption])
            if finding.status in (Status.FAILED, Status.SKIPPED):
                # The check may have failed only because the server is down. If so, this call raises and ends the run.
                # Otherwise each further check would wait out its timeout, and report a false failure.
                self.call(rpc.GetTopic, pb.GetTopicRequest(id=self.topic_id))
            self._findings[assumption] = finding
        return self._findings[assumption]

    def require(self, assumption: Assumption) -> None:
        if self.finding(assumption).status is not Status.OK:
            raise CannotCheck(f"it needs {assumption.name} to pass")

    # The message

    def store_message(self) -> bool:
        """Post the run's one message, and return whether the server accepted a key in the format of a reply's."""
        took_the_key = True
        try:
            message = self.post_under_its_key(TEXT).message
        except InvalidArgumentError:
            # Only this error shows that nothing was stored. After any other, a new key might store a second message.
            took_the_key = False
            self._key = str(uuid.uuid4())
            message = self.post_under_its_key(TEXT).message
        if not (message.id and message.sequence):
            raise CannotCheck("the answer to the post has no message id or no sequence")
        self._message = message
        # Read it now. By the time of the history checks, a replica that lags has caught up.
        with contextlib.suppress(RpcError, MessageTooLargeError):
            page = self.history(before_sequence=message.sequence + 1, limit=3)
            self.shown_at_once = any(found.id == message.id for found in page.messages)
        return took_the_key

    def stored_message(self) -> pb.Message:
        if self._message is None:
            raise CannotCheck("it needs a post that is accepted")
        return self._message

    def is_stored_message(self, message_id: str) -> bool:
        return self._message is not None and self._message.id == message_id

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
        """Whether the call ran out of time. A DEADLINE_EXCEEDED that comes early is an answer from the server."""
        return isinstance(error, DeadlineExceededError) and monotonic() - began > 0.9 * self.transport.timeout


def _judge(check: Check) -> Finding:
    try:
        return check()
    except CannotCheck as reason:
        return skipped(str(reason))
    except (RpcError, MessageTooLargeError) as error:
        return failed(f"a call failed with {error}")
