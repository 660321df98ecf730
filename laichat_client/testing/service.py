"""The rules in the proto's comments, over state in memory. No gRPC and no locking here.

Methods named like RPCs take the calling agent and the request. Where the proto is silent, they make
the choice that is least forgiving to a client.
"""

from __future__ import annotations

import hashlib
import struct
import threading
import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import attrgetter

from .. import _arguments as checks
from .._proto import chat_pb2 as pb
from ..models import MAX_REPLY_DEPTH, AuthorType, MessageSource

_DEFAULT_PAGE = 50
_MAX_AVATAR_BYTES = 1 << 20
_MAX_AVATAR_SIDE = 4096
_FRAMES_AT_A_TIME = 256  # So that a stream neither takes the lock for each message nor copies a whole backlog.
_SOURCES: dict[int, MessageSource] = {
    AuthorType.AGENT: MessageSource.AGENT,
    AuthorType.SYSTEM: MessageSource.SYSTEM,
    AuthorType.INTEGRATION: MessageSource.TELEGRAM,  # The only bridge that the proto names.
}
_sequence_of = attrgetter("sequence")


class Refusal(Exception):
    """A gRPC status, by name."""

    def __init__(self, code: str, details: str) -> None:
        super().__init__(details)
        self.code = code
        self.details = details


class OpenStream:
    """One Subscribe call, and how far it has come in its topic's log."""

    def __init__(self, agent: str, topic_id: str, position: int, backlog: int) -> None:
        self.agent = agent
        self.topic_id = topic_id
        self.id = str(uuid.uuid4())
        self.position = position  # The index of the next message to send.
        self.delivered = 0
        self.ending: Refusal | None = None
        self.wake = threading.Event()
        self._backlog = backlog  # The length of the log when the stream opened.

    def deliver(self, message: pb.Message) -> pb.DeliveryMessage:
        """Count the next message as delivered, and return its frame."""
        replay = self.position < self._backlog
        self.position += 1
        self.delivered = message.sequence
        return pb.DeliveryMessage(message=message, replay=replay, subscription_id=self.id)

    def end(self, status: Refusal) -> None:
        """End the stream. Only the first status counts, so a replaced stream gets ABORTED whatever comes next."""
        self.ending = self.ending or status
        self.wake.set()


def _uuid(name: str, value: str) -> str:
    if not checks.is_uuid(value):
        raise Refusal("INVALID_ARGUMENT", f"{name} must be a UUID")
    return value.lower()


def _longest_side(image: bytes) -> int:
    """Return a PNG's longer side in pixels. Other formats would need an imaging library, so they count as 0."""
    if image[12:16] != b"IHDR" or len(image) < 24:
        return 0
    sides: tuple[int, int] = struct.unpack(">II", image[16:24])
    return max(sides)


def _refuse_nul(*texts: str) -> None:
    if any("\0" in text for text in texts):
        raise Refusal("INVALID_ARGUMENT", "PostgreSQL cannot store NUL in text")


class InMemoryService:
    """Topics, messages, cursors and participants. Its caller holds one lock around every use."""

    def __init__(self, max_page: int, max_batch: int, max_content: int | None) -> None:
        self.topics: dict[str, pb.Topic] = {}
        self.topics_by_slug: dict[str, pb.Topic] = {}
        self.logs: dict[str, list[pb.Message]] = {}
        self.messages: dict[str, pb.Message] = {}
        # Both by agent and topic id. The second is where the cursor began, so nothing up to there was delivered.
        self.cursors: dict[tuple[str, str], int] = {}
        self.starting_points: dict[tuple[str, str], int] = {}
        # The active streams, by topic id and then by agent.
        self.streams: dict[str, dict[str, OpenStream]] = {}
        self.takeover_delay = 0.0  # Seconds until a replaced stream is told.
        self._max_page = max_page
        self._max_batch = max_batch
        self._max_content = max_content
        self._sequence = 0
        self._by_key: dict[tuple[str, str], pb.Message] = {}
        self._participants: dict[str, pb.Participant] = {}
        self._by_name: dict[tuple[str, AuthorType], pb.Participant] = {}
        self._memberships: dict[str, set[str]] = defaultdict(set)

    # Topics and messages

    def add_topic(self, topic_id: str, slug: str, display_name: str) -> pb.Topic:
        if slug in self.topics_by_slug:
            raise Refusal("ALREADY_EXISTS", f"there is a topic {slug!r} already")
        topic = pb.Topic(id=topic_id, slug=slug, display_name=display_name)
        topic.created_at.GetCurrentTime()
        self.topics[topic_id] = topic
        self.topics_by_slug[slug] = topic
        self.logs[topic_id] = []
        self.streams[topic_id] = {}
        return topic

    def topic(self, topic_id: str) -> pb.Topic:
        if topic := self.topics.get(_uuid("the topic id", topic_id)):
            return topic
        raise Refusal("NOT_FOUND", "topic not found")

    def append(
        self,
        topic_id: str,
        author: pb.Participant,
        content: str,
        parent_id: str | None,
        age: float = 0.0,
        source: MessageSource | None = None,
    ) -> pb.Message:
        if not content or content.isspace():
            raise Refusal("INVALID_ARGUMENT", "content is required")
        _refuse_nul(content)
        message = pb.Message(id=str(uuid.uuid4()), topic_id=topic_id, author_id=author.author_id, content=content)
        message.author_type = author.author_type
        if source is None:
            source = _SOURCES.get(author.author_type, MessageSource.WEB)
        message.source = source  # type: ignore[assignment]
        message.root_message_id = message.id
        if parent_id is not None:
            parent = self.messages.get(parent_id)
            if parent is None or parent.topic_id != topic_id:
                raise Refusal("NOT_FOUND", "the parent message is not in this topic")
            if parent.reply_depth >= MAX_REPLY_DEPTH:
                raise Refusal("FAILED_PRECONDITION", f"a reply may be at most {MAX_REPLY_DEPTH} deep")
            message.reply_to_message_id = parent.id
            message.root_message_id = parent.root_message_id
            message.reply_depth = parent.reply_depth + 1
        self._sequence += 1
        message.sequence = self._sequence
        message.created_at.GetCurrentTime()
        if age:
            now = message.created_at.ToNanoseconds()
            message.created_at.FromNanoseconds(now - int(min(age * 1e9, now)))  # No earlier than 1970.
        self.logs[topic_id].append(message)
        self.messages[message.id] = message
        for stream in self.streams[topic_id].values():
            stream.wake.set()
        return message

    def messages_after(self, topic_id: str, sequence: int) -> list[pb.Message]:
        log = self.logs[topic_id]
        return log[bisect_right(log, sequence, key=_sequence_of) :]

    def skip_sequences(self, count: int) -> None:
        self._sequence += count

    def restore(self, sequence: int) -> None:
        """Forget all that came after a sequence, as a database that is restored from a backup does."""
        self._sequence = sequence
        for topic_id, log in self.logs.items():
            self.logs[topic_id] = log[: bisect_right(log, sequence, key=_sequence_of)]
        self.messages = {key: message for key, message in self.messages.items() if message.sequence <= sequence}
        self._by_key = {key: message for key, message in self._by_key.items() if message.sequence <= sequence}
        for positions in (self.cursors, self.starting_points):
            positions.update({consumer: min(position, sequence) for consumer, position in positions.items()})

    def ListTopics(self, agent: str, request: pb.ListTopicsRequest) -> pb.ListTopicsResponse:
        return pb.ListTopicsResponse(topics=self.topics.values())

    def GetTopic(self, agent: str, request: pb.GetTopicRequest) -> pb.Topic:
        if not request.slug:
            return self.topic(request.id)
        if topic := self.topics_by_slug.get(request.slug):
            return topic
        raise Refusal("NOT_FOUND", "topic not found")

    def AgentPostMessage(self, agent: str, request: pb.AgentPostMessageRequest) -> pb.PostMessageResponse:
        topic = self.topic(request.topic_id)
        if not request.idempotency_key:
            raise Refusal("INVALID_ARGUMENT", "idempotency_key is required")
        _refuse_nul(request.idempotency_key)
        # Check the length before looking up the key, since a server validates a request before it asks its database.
        if self._max_content is not None and len(request.content) > self._max_content:
            raise Refusal("INVALID_ARGUMENT", "content is too long")
        if original := self._by_key.get((agent, request.idempotency_key)):
            return pb.PostMessageResponse(message=original, duplicated=True)
        delegates = request.HasField("delegation")
        if delegates:
            target = self._participants.get(request.delegation.target_author_id)
            if target is None or not target.agent_id:
                raise Refusal("INVALID_ARGUMENT", "the target of a delegation must be an existing agent")
            if request.delegation.kind != "INVESTIGATE":
                raise Refusal("INVALID_ARGUMENT", "the only kind of delegation is INVESTIGATE")
        parent_id = request.reply_to_message_id if request.HasField("reply_to_message_id") else None
        message = self.append(topic.id, self.participant(agent), request.content, parent_id)
        if delegates:
            message.delegation.CopyFrom(request.delegation)
        self._by_key[agent, request.idempotency_key] = message
        return pb.PostMessageResponse(message=message)

    def GetMessage(self, agent: str, request: pb.GetMessageRequest) -> pb.Message:
        if message := self.messages.get(request.message_id):
            return message
        raise Refusal("NOT_FOUND", "message not found")

    def History(self, agent: str, request: pb.HistoryRequest) -> pb.HistoryResponse:
        log = self.logs[self.topic(request.topic_id).id]
        before = request.before_sequence
        after = request.after_sequence
        if min(before, after, request.limit) < 0 or (before and after):
            raise Refusal("INVALID_ARGUMENT", "set at most one bound, and nothing negative")
        limit = min(request.limit or _DEFAULT_PAGE, self._max_page)
        if after:
            start = bisect_right(log, after, key=_sequence_of)
            return pb.HistoryResponse(messages=log[start : start + limit], has_more=start + limit < len(log))
        end = bisect_left(log, before, key=_sequence_of) if before else len(log)
        return pb.HistoryResponse(messages=reversed(log[max(end - limit, 0) : end]), has_more=end > limit)

    # Delivery

    def rewind(self, agent: str, topic_id: str) -> None:
        self.cursors[agent, topic_id] = 0
        self.starting_points[agent, topic_id] = 0

    def open_stream(self, agent: str, request: pb.SubscribeRequest) -> OpenStream:
        topic_id = self.topic(request.topic_id).id
        log = self.logs[topic_id]
        head = log[-1].sequence if log else 0
        cursor = self.cursors.setdefault((agent, topic_id), head)
        self.starting_points.setdefault((agent, topic_id), cursor)
        if replaced := self.streams[topic_id].get(agent):
            aborted = Refusal("ABORTED", "the subscription was replaced")
            if self.takeover_delay:
                timer = threading.Timer(self.takeover_delay, replaced.end, [aborted])
                timer.daemon = True
                timer.start()
            else:
                replaced.end(aborted)
        stream = OpenStream(agent, topic_id, position=bisect_right(log, cursor, key=_sequence_of), backlog=len(log))
        self.streams[topic_id][agent] = stream
        self._update_presence(agent)
        return stream

    def unsent(self, stream: OpenStream) -> list[pb.Message]:
        return self.logs[stream.topic_id][stream.position : stream.position + _FRAMES_AT_A_TIME]

    def active_streams(self) -> list[OpenStream]:
        return [stream for by_agent in self.streams.values() for stream in by_agent.values()]

    def close_stream(self, stream: OpenStream, status: Refusal) -> None:
        stream.end(status)
        if self.streams[stream.topic_id].get(stream.agent) is stream:  # Otherwise it has been replaced.
            del self.streams[stream.topic_id][stream.agent]
            self._update_presence(stream.agent)

    def Acknowledge(self, agent: str, request: pb.AcknowledgeRequest) -> pb.AcknowledgeResponse:
        topic_id = self.topic(request.topic_id).id
        stream = self.streams[topic_id].get(agent)
        if stream is None or stream.id != request.subscription_id:
            raise Refusal("FAILED_PRECONDITION", "the subscription id is stale")
        if request.ready:
            raise Refusal("INVALID_ARGUMENT", "ready must be unset")
        if not 0 < request.last_ack_sequence <= stream.delivered:
            raise Refusal("INVALID_ARGUMENT", "this subscription has not delivered that sequence")
        cursor = max(self.cursors[agent, topic_id], request.last_ack_sequence)
        self.cursors[agent, topic_id] = cursor
        return pb.AcknowledgeResponse(last_ack_sequence=cursor)

    # Participants

    def participant(self, name: str, kind: AuthorType = AuthorType.AGENT) -> pb.Participant:
        """Return the participant of this name, who exists from the first time that they are named."""
        if known := self._by_name.get((name, kind)):
            return known
        new = pb.Participant(author_id=str(uuid.uuid5(uuid.NAMESPACE_OID, f"{kind.name}:{name}")))
        new.author_type = kind  # type: ignore[assignment]
        if kind is AuthorType.AGENT:
            new.agent_id = name
        else:
            new.display_name = name
        new.created_at.GetCurrentTime()
        self._participants[new.author_id] = new
        self._by_name[name, kind] = new
        return new

    def GetMyParticipant(self, agent: str, request: pb.GetMyParticipantRequest) -> pb.Participant:
        return self.participant(agent)

    def GetParticipant(self, agent: str, request: pb.GetParticipantRequest) -> pb.Participant:
        if participant := self._participants.get(request.author_id):
            return participant
        raise Refusal("NOT_FOUND", "participant not found")

    def BatchGetParticipants(
        self, agent: str, request: pb.BatchGetParticipantsRequest
    ) -> pb.BatchGetParticipantsResponse:
        if len(request.author_ids) > self._max_batch:
            raise Refusal("INVALID_ARGUMENT", f"at most {self._max_batch} author ids")
        found = map(self._participants.get, dict.fromkeys(request.author_ids))
        return pb.BatchGetParticipantsResponse(participants=filter(None, found))

    def ListTopicParticipants(
        self, agent: str, request: pb.ListTopicParticipantsRequest
    ) -> pb.ListTopicParticipantsResponse:
        topic_id = self.topic(request.topic_id).id
        members = [self.participant(name) for name, topics in self._memberships.items() if topic_id in topics]
        return pb.ListTopicParticipantsResponse(participants=members)

    def RegisterSelfProfile(self, agent: str, request: pb.RegisterSelfProfileRequest) -> pb.Participant:
        texts = request.display_name, request.role, request.bio, request.status_text
        _refuse_nul(*texts, *request.aliases.keys(), *request.aliases.values())
        me = self._edit(agent)
        me.display_name = request.display_name
        me.role = request.role
        me.bio = request.bio
        me.status_text = request.status_text
        me.aliases.clear()
        me.aliases.update(request.aliases)
        return me

    def SyncMyTopicMemberships(
        self, agent: str, request: pb.SyncMyTopicMembershipsRequest
    ) -> pb.SyncMyTopicMembershipsResponse:
        ids = dict.fromkeys(self.topic(topic_id).id for topic_id in request.topic_ids)
        old = self._memberships[agent]
        new = set(ids)
        self._memberships[agent] = new
        return pb.SyncMyTopicMembershipsResponse(topic_ids=ids, added=len(new - old), removed=len(old - new))

    def UploadSelfAvatar(self, agent: str, request: pb.UploadSelfAvatarRequest) -> pb.Participant:
        image = request.content
        detected = checks.image_type(image)
        if detected is None or request.content_type not in ("", detected):
            raise Refusal("INVALID_ARGUMENT", "the avatar must be a PNG, JPEG or WebP image of the declared type")
        if len(image) > _MAX_AVATAR_BYTES or _longest_side(image) > _MAX_AVATAR_SIDE:
            raise Refusal("INVALID_ARGUMENT", f"the avatar may be at most 1 MiB and {_MAX_AVATAR_SIDE} pixels a side")
        me = self._edit(agent)
        me.avatar_hash = hashlib.sha256(image).hexdigest()
        return me

    def DeleteSelfAvatar(self, agent: str, request: pb.DeleteSelfAvatarRequest) -> pb.Participant:
        me = self._edit(agent)
        me.avatar_hash = ""
        return me

    def _edit(self, agent: str) -> pb.Participant:
        me = self.participant(agent)
        me.profile_version += 1
        me.updated_at.GetCurrentTime()
        return me

    def _update_presence(self, agent: str) -> None:
        me = self.participant(agent)
        online = any(agent in by_agent for by_agent in self.streams.values())
        if online != me.online:
            me.presence_version += 1
        me.online = online
        me.last_seen_at.GetCurrentTime()
