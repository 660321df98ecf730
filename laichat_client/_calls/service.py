"""The service's calls, as steps that take checked arguments and share their caller's deadline."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import logging
from collections.abc import Callable, Iterator
from functools import partial

from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport import checks
from .._transport.backoff import Interrupt
from .._transport.checks import MAX_SEQUENCE, MessageLike, ParticipantLike, TopicLike
from .._transport.transport import Call, Transport
from ..errors import ChatError, IdempotencyConflictError, NotFoundError, ReplyDepthError, RpcError
from ..models import MAX_REPLY_DEPTH, AuthorType, Message, Participant, PostResult, Topic
from . import paging, participants

log = logging.getLogger("laichat_client.client")

INVESTIGATE = "INVESTIGATE"
_LOOKUPS_WORTH_A_LIST = 3


def reply_key(parent_id: str, step: str) -> str:
    """The idempotency key of a reply. Servers have stored these, so the derivation must never change."""
    return "reply-" + hashlib.sha256(f"{parent_id}:{step}".encode()).hexdigest()[:32]


def check_reply_depth(parent: Message, room: int = 1) -> Message:
    if parent.reply_depth + room > MAX_REPLY_DEPTH:
        raise ReplyDepthError(
            f"message {parent.id} is {parent.reply_depth} replies deep; the limit is {MAX_REPLY_DEPTH}"
        )
    return parent


def not_found(error: RpcError, kind: str, name: str) -> NotFoundError:
    return NotFoundError(error.details, advice=f"there is no {kind} {name!r}")


class Service:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.call: Call = transport.call
        self.interrupt: Interrupt = transport.require_open
        self.waits_out_outages = False
        # Slugs never change, topics are never deleted, and a token's owner stays the same.
        self._topics: dict[str, Topic] = {}
        self._me: list[Participant] = []

    def through(self, call: Call, interrupt: Interrupt, *, waits_out_outages: bool = False) -> Service:
        """Return a view whose calls are made another way."""
        view = copy.copy(self)
        view.call, view.interrupt, view.waits_out_outages = call, interrupt, waits_out_outages
        return view

    def interruptible(self, interrupt: Interrupt) -> Service:
        """Return a view whose calls and waits end when this function raises."""
        return self.through(partial(self.transport.call, interrupt=interrupt), interrupt)

    # Topics

    def list_topics(self, deadline: float) -> list[Topic]:
        return list(map(Topic, self.call(rpc.ListTopics, pb.ListTopicsRequest(), deadline).topics))

    def get_topic(self, name: str, deadline: float) -> Topic:
        request = pb.GetTopicRequest(id=name) if checks.is_uuid(name) else pb.GetTopicRequest(slug=name)
        try:
            return Topic(self.call(rpc.GetTopic, request, deadline))
        except NotFoundError as error:
            missing = not_found(error, "topic", name)
        if name != name.lower():  # People type "Security" for the slug "security".
            with contextlib.suppress(NotFoundError):
                return self.get_topic(name.lower(), deadline)
        raise missing

    def topic_id(self, topic: TopicLike, deadline: float) -> str:
        name = checks.topic_name(topic)
        return name if name not in self._topics and checks.is_uuid(name) else self._known_topic(name, deadline).id

    def find_topics(self, topics: list[TopicLike], deadline: float) -> list[Topic]:
        """Return each topic once, since one that is subscribed to twice would evict itself."""
        unknown = [t for t in topics if not isinstance(t, Topic) and checks.topic_name(t) not in self._topics]
        if len(unknown) >= _LOOKUPS_WORTH_A_LIST:
            self._topics.update((name, t) for t in self.list_topics(deadline) for name in (t.id, t.slug))
        found = (t if isinstance(t, Topic) else self._known_topic(checks.topic_name(t), deadline) for t in topics)
        return list({topic.id: topic for topic in found}.values())

    def _known_topic(self, name: str, deadline: float) -> Topic:
        if name not in self._topics:
            self._topics[name] = self.get_topic(name, deadline)
        return self._topics[name]

    # Messages

    def get_message(self, message_id: str, deadline: float) -> Message:
        try:
            return Message(self.call(rpc.GetMessage, pb.GetMessageRequest(message_id=message_id), deadline))
        except NotFoundError as error:
            raise not_found(error, "message", message_id) from None

    def message(self, message: MessageLike, deadline: float) -> Message:
        found = checks.message_or_id("the message", message)
        return self.get_message(found, deadline) if isinstance(found, str) else found

    def history(
        self,
        topic_id: str,
        page_deadline: Callable[[], float],
        *,
        before: int = MAX_SEQUENCE,
        after: int | None = None,
        limit: int = MAX_SEQUENCE,
    ) -> Iterator[Message]:
        def fetch(request: pb.HistoryRequest) -> pb.RawHistoryResponse:
            return self.call(rpc.RawHistory, request, page_deadline())

        return paging.walk(fetch, topic_id, before=before, after=after, limit=limit)

    def post(
        self,
        topic: TopicLike,
        content: str,
        parent_id: str | None,
        delegate_to: ParticipantLike | None,
        kind: str,
        key: str,
        deadline: float,
    ) -> PostResult:
        target = None if delegate_to is None else checks.author_id("delegate_to", delegate_to)
        try:
            topic_id = self.topic_id(topic, deadline)
            request = pb.AgentPostMessageRequest(topic_id=topic_id, content=content, idempotency_key=key)
            if parent_id is not None:
                request.reply_to_message_id = parent_id
            if target is not None:
                request.delegation.kind = kind
                request.delegation.target_author_id = self.agent_uuids([target], topic_id, deadline)[0]
            response = self.call(rpc.AgentPostMessage, request, deadline)
            message, duplicated = Message(response.message), response.duplicated
            if duplicated and (message.topic_id, message.reply_to_message_id) != (topic_id, parent_id):
                raise IdempotencyConflictError(
                    f"the idempotency key {key!r} belongs to message {message.id}, "
                    "in another topic or under another parent; use a new key"
                )
        except ChatError as error:
            error.idempotency_key = key
            raise
        return PostResult(message, duplicated)

    def reply(
        self, message: Message, content: str, step: str, delegate_to: ParticipantLike | None, deadline: float
    ) -> PostResult:
        parent_id, key = self.parent_for_reply(message, 1, deadline), reply_key(message.id, step)
        result = self.post(message.topic_id, content, parent_id, delegate_to, INVESTIGATE, key, deadline)
        if result.duplicated and result.message.content.strip() != content.strip():
            log.warning(
                "message %s already has a reply with step=%r, so a different text was dropped", message.id, step
            )
        return result

    def parent_for_reply(self, message: Message, room: int, deadline: float) -> str:
        """Return the id to post under, with room for this many levels. A person is answered at any depth."""
        if message.author_type is not AuthorType.HUMAN:
            check_reply_depth(message, room)
        parent_id = message.id
        for level in range(message.reply_depth + room - MAX_REPLY_DEPTH):
            child = self.get_message(parent_id, deadline) if level else message
            parent_id = child.reply_to_message_id or parent_id
        return parent_id

    # Participants

    def me(self, deadline: float) -> Participant:
        return Participant(self.call(rpc.GetMyParticipant, pb.GetMyParticipantRequest(), deadline))

    def own_participant(self, deadline: float) -> Participant:
        """Only its ids are sure to be current."""
        if not self._me:
            self._me.append(self.me(deadline))
        return self._me[0]

    def participants(self, ids: list[str], deadline: float) -> dict[str, Participant]:
        def ask(batch: list[str]) -> dict[str, pb.Participant]:
            response = self.call(rpc.BatchGetParticipants, pb.BatchGetParticipantsRequest(author_ids=batch), deadline)
            return {found.author_id: found for found in response.participants}

        return participants.look_up(ids, ask, lambda: self.own_participant(deadline).author_id)

    def roster(self, topic_id: str, deadline: float) -> list[Participant]:
        request = pb.ListTopicParticipantsRequest(topic_id=topic_id)
        return list(map(Participant, self.call(rpc.ListTopicParticipants, request, deadline).participants))

    def agent_uuids(self, names: list[str], topic_id: str, deadline: float) -> list[str]:
        """Turn agent ids into UUIDs, and leave UUIDs as they are."""
        uuids = {name: name for name in names if checks.is_uuid(name)}
        if not uuids.keys() >= set(names):
            uuids = {member.agent_id: member.author_id for member in self.roster(topic_id, deadline)} | uuids
        for name in names:
            if name not in uuids:
                raise NotFoundError(
                    f"no agent {name!r} is on the topic's roster; it needs join=True or sync_topic_memberships()"
                )
        return [uuids[name] for name in names]
