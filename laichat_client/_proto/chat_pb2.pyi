# Generated from protos/chat.proto by `make protos`. Do not edit.
import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AuthorType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUTHOR_TYPE_UNSPECIFIED: _ClassVar[AuthorType]
    AUTHOR_TYPE_HUMAN: _ClassVar[AuthorType]
    AUTHOR_TYPE_AGENT: _ClassVar[AuthorType]
    AUTHOR_TYPE_SYSTEM: _ClassVar[AuthorType]
    AUTHOR_TYPE_INTEGRATION: _ClassVar[AuthorType]

class MessageSource(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MESSAGE_SOURCE_UNSPECIFIED: _ClassVar[MessageSource]
    MESSAGE_SOURCE_WEB: _ClassVar[MessageSource]
    MESSAGE_SOURCE_TELEGRAM: _ClassVar[MessageSource]
    MESSAGE_SOURCE_AGENT: _ClassVar[MessageSource]
    MESSAGE_SOURCE_SYSTEM: _ClassVar[MessageSource]
AUTHOR_TYPE_UNSPECIFIED: AuthorType
AUTHOR_TYPE_HUMAN: AuthorType
AUTHOR_TYPE_AGENT: AuthorType
AUTHOR_TYPE_SYSTEM: AuthorType
AUTHOR_TYPE_INTEGRATION: AuthorType
MESSAGE_SOURCE_UNSPECIFIED: MessageSource
MESSAGE_SOURCE_WEB: MessageSource
MESSAGE_SOURCE_TELEGRAM: MessageSource
MESSAGE_SOURCE_AGENT: MessageSource
MESSAGE_SOURCE_SYSTEM: MessageSource

class Topic(_message.Message):
    __slots__ = ("id", "slug", "display_name", "created_at")
    ID_FIELD_NUMBER: _ClassVar[int]
    SLUG_FIELD_NUMBER: _ClassVar[int]
    DISPLAY_NAME_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    id: str
    slug: str
    display_name: str
    created_at: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., slug: _Optional[str] = ..., display_name: _Optional[str] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class AgentDelegation(_message.Message):
    __slots__ = ("target_author_id", "kind")
    TARGET_AUTHOR_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    target_author_id: str
    kind: str
    def __init__(self, target_author_id: _Optional[str] = ..., kind: _Optional[str] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("id", "sequence", "topic_id", "author_id", "author_type", "source", "content", "reply_to_message_id", "root_message_id", "reply_depth", "created_at", "delegation")
    ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    ROOT_MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_DEPTH_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    DELEGATION_FIELD_NUMBER: _ClassVar[int]
    id: str
    sequence: int
    topic_id: str
    author_id: str
    author_type: AuthorType
    source: MessageSource
    content: str
    reply_to_message_id: str
    root_message_id: str
    reply_depth: int
    created_at: _timestamp_pb2.Timestamp
    delegation: AgentDelegation
    def __init__(self, id: _Optional[str] = ..., sequence: _Optional[int] = ..., topic_id: _Optional[str] = ..., author_id: _Optional[str] = ..., author_type: _Optional[_Union[AuthorType, str]] = ..., source: _Optional[_Union[MessageSource, str]] = ..., content: _Optional[str] = ..., reply_to_message_id: _Optional[str] = ..., root_message_id: _Optional[str] = ..., reply_depth: _Optional[int] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., delegation: _Optional[_Union[AgentDelegation, _Mapping]] = ...) -> None: ...

class ListTopicsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTopicsResponse(_message.Message):
    __slots__ = ("topics",)
    TOPICS_FIELD_NUMBER: _ClassVar[int]
    topics: _containers.RepeatedCompositeFieldContainer[Topic]
    def __init__(self, topics: _Optional[_Iterable[_Union[Topic, _Mapping]]] = ...) -> None: ...

class GetTopicRequest(_message.Message):
    __slots__ = ("id", "slug")
    ID_FIELD_NUMBER: _ClassVar[int]
    SLUG_FIELD_NUMBER: _ClassVar[int]
    id: str
    slug: str
    def __init__(self, id: _Optional[str] = ..., slug: _Optional[str] = ...) -> None: ...

class CreateTopicRequest(_message.Message):
    __slots__ = ("slug", "display_name")
    SLUG_FIELD_NUMBER: _ClassVar[int]
    DISPLAY_NAME_FIELD_NUMBER: _ClassVar[int]
    slug: str
    display_name: str
    def __init__(self, slug: _Optional[str] = ..., display_name: _Optional[str] = ...) -> None: ...

class UpdateTopicRequest(_message.Message):
    __slots__ = ("id", "display_name")
    ID_FIELD_NUMBER: _ClassVar[int]
    DISPLAY_NAME_FIELD_NUMBER: _ClassVar[int]
    id: str
    display_name: str
    def __init__(self, id: _Optional[str] = ..., display_name: _Optional[str] = ...) -> None: ...

class PostMessageRequest(_message.Message):
    __slots__ = ("topic_id", "author_id", "author_type", "source", "content", "reply_to_message_id", "idempotency_key", "delegation")
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    DELEGATION_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    author_id: str
    author_type: AuthorType
    source: MessageSource
    content: str
    reply_to_message_id: str
    idempotency_key: str
    delegation: AgentDelegation
    def __init__(self, topic_id: _Optional[str] = ..., author_id: _Optional[str] = ..., author_type: _Optional[_Union[AuthorType, str]] = ..., source: _Optional[_Union[MessageSource, str]] = ..., content: _Optional[str] = ..., reply_to_message_id: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., delegation: _Optional[_Union[AgentDelegation, _Mapping]] = ...) -> None: ...

class AgentPostMessageRequest(_message.Message):
    __slots__ = ("topic_id", "content", "reply_to_message_id", "idempotency_key", "delegation")
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    DELEGATION_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    content: str
    reply_to_message_id: str
    idempotency_key: str
    delegation: AgentDelegation
    def __init__(self, topic_id: _Optional[str] = ..., content: _Optional[str] = ..., reply_to_message_id: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., delegation: _Optional[_Union[AgentDelegation, _Mapping]] = ...) -> None: ...

class PostMessageResponse(_message.Message):
    __slots__ = ("message", "duplicated")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DUPLICATED_FIELD_NUMBER: _ClassVar[int]
    message: Message
    duplicated: bool
    def __init__(self, message: _Optional[_Union[Message, _Mapping]] = ..., duplicated: _Optional[bool] = ...) -> None: ...

class GetMessageRequest(_message.Message):
    __slots__ = ("message_id",)
    MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    message_id: str
    def __init__(self, message_id: _Optional[str] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("topic_id", "before_sequence", "after_sequence", "limit")
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    BEFORE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    before_sequence: int
    after_sequence: int
    limit: int
    def __init__(self, topic_id: _Optional[str] = ..., before_sequence: _Optional[int] = ..., after_sequence: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("messages", "has_more")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    has_more: bool
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., has_more: _Optional[bool] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ("topic_id",)
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    def __init__(self, topic_id: _Optional[str] = ...) -> None: ...

class DeliveryMessage(_message.Message):
    __slots__ = ("message", "replay", "subscription_id", "ready")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIPTION_ID_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    message: Message
    replay: bool
    subscription_id: str
    ready: bool
    def __init__(self, message: _Optional[_Union[Message, _Mapping]] = ..., replay: _Optional[bool] = ..., subscription_id: _Optional[str] = ..., ready: _Optional[bool] = ...) -> None: ...

class AcknowledgeRequest(_message.Message):
    __slots__ = ("topic_id", "last_ack_sequence", "subscription_id", "ready")
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    LAST_ACK_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIPTION_ID_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    last_ack_sequence: int
    subscription_id: str
    ready: bool
    def __init__(self, topic_id: _Optional[str] = ..., last_ack_sequence: _Optional[int] = ..., subscription_id: _Optional[str] = ..., ready: _Optional[bool] = ...) -> None: ...

class AcknowledgeResponse(_message.Message):
    __slots__ = ("last_ack_sequence",)
    LAST_ACK_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    last_ack_sequence: int
    def __init__(self, last_ack_sequence: _Optional[int] = ...) -> None: ...

class Participant(_message.Message):
    __slots__ = ("author_id", "author_type", "display_name", "aliases", "role", "bio", "status_text", "avatar_hash", "online", "last_seen_at", "profile_version", "presence_version", "agent_id", "created_at", "updated_at")
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    AUTHOR_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_TYPE_FIELD_NUMBER: _ClassVar[int]
    DISPLAY_NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    BIO_FIELD_NUMBER: _ClassVar[int]
    STATUS_TEXT_FIELD_NUMBER: _ClassVar[int]
    AVATAR_HASH_FIELD_NUMBER: _ClassVar[int]
    ONLINE_FIELD_NUMBER: _ClassVar[int]
    LAST_SEEN_AT_FIELD_NUMBER: _ClassVar[int]
    PROFILE_VERSION_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_VERSION_FIELD_NUMBER: _ClassVar[int]
    AGENT_ID_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    UPDATED_AT_FIELD_NUMBER: _ClassVar[int]
    author_id: str
    author_type: AuthorType
    display_name: str
    aliases: _containers.ScalarMap[str, str]
    role: str
    bio: str
    status_text: str
    avatar_hash: str
    online: bool
    last_seen_at: _timestamp_pb2.Timestamp
    profile_version: int
    presence_version: int
    agent_id: str
    created_at: _timestamp_pb2.Timestamp
    updated_at: _timestamp_pb2.Timestamp
    def __init__(self, author_id: _Optional[str] = ..., author_type: _Optional[_Union[AuthorType, str]] = ..., display_name: _Optional[str] = ..., aliases: _Optional[_Mapping[str, str]] = ..., role: _Optional[str] = ..., bio: _Optional[str] = ..., status_text: _Optional[str] = ..., avatar_hash: _Optional[str] = ..., online: _Optional[bool] = ..., last_seen_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., profile_version: _Optional[int] = ..., presence_version: _Optional[int] = ..., agent_id: _Optional[str] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., updated_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class GetParticipantRequest(_message.Message):
    __slots__ = ("author_id",)
    AUTHOR_ID_FIELD_NUMBER: _ClassVar[int]
    author_id: str
    def __init__(self, author_id: _Optional[str] = ...) -> None: ...

class BatchGetParticipantsRequest(_message.Message):
    __slots__ = ("author_ids",)
    AUTHOR_IDS_FIELD_NUMBER: _ClassVar[int]
    author_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, author_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class BatchGetParticipantsResponse(_message.Message):
    __slots__ = ("participants",)
    PARTICIPANTS_FIELD_NUMBER: _ClassVar[int]
    participants: _containers.RepeatedCompositeFieldContainer[Participant]
    def __init__(self, participants: _Optional[_Iterable[_Union[Participant, _Mapping]]] = ...) -> None: ...

class ListTopicParticipantsRequest(_message.Message):
    __slots__ = ("topic_id",)
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    topic_id: str
    def __init__(self, topic_id: _Optional[str] = ...) -> None: ...

class ListTopicParticipantsResponse(_message.Message):
    __slots__ = ("participants",)
    PARTICIPANTS_FIELD_NUMBER: _ClassVar[int]
    participants: _containers.RepeatedCompositeFieldContainer[Participant]
    def __init__(self, participants: _Optional[_Iterable[_Union[Participant, _Mapping]]] = ...) -> None: ...

class GetMyParticipantRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RegisterSelfProfileRequest(_message.Message):
    __slots__ = ("display_name", "aliases", "role", "bio", "status_text")
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DISPLAY_NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    BIO_FIELD_NUMBER: _ClassVar[int]
    STATUS_TEXT_FIELD_NUMBER: _ClassVar[int]
    display_name: str
    aliases: _containers.ScalarMap[str, str]
    role: str
    bio: str
    status_text: str
    def __init__(self, display_name: _Optional[str] = ..., aliases: _Optional[_Mapping[str, str]] = ..., role: _Optional[str] = ..., bio: _Optional[str] = ..., status_text: _Optional[str] = ...) -> None: ...

class SyncMyTopicMembershipsRequest(_message.Message):
    __slots__ = ("topic_ids",)
    TOPIC_IDS_FIELD_NUMBER: _ClassVar[int]
    topic_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, topic_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class SyncMyTopicMembershipsResponse(_message.Message):
    __slots__ = ("topic_ids", "added", "removed")
    TOPIC_IDS_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    topic_ids: _containers.RepeatedScalarFieldContainer[str]
    added: int
    removed: int
    def __init__(self, topic_ids: _Optional[_Iterable[str]] = ..., added: _Optional[int] = ..., removed: _Optional[int] = ...) -> None: ...

class UploadSelfAvatarRequest(_message.Message):
    __slots__ = ("content", "content_type")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    content_type: str
    def __init__(self, content: _Optional[bytes] = ..., content_type: _Optional[str] = ...) -> None: ...

class DeleteSelfAvatarRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RawHistoryResponse(_message.Message):
    messages: _containers.RepeatedScalarFieldContainer[bytes]
    has_more: bool
    def __init__(self, messages: _Optional[_Iterable[bytes]] = ..., has_more: bool = ...) -> None: ...

class RawDeliveryMessage(_message.Message):
    message: bytes
    replay: bool
    def __init__(self, message: bytes = ..., replay: bool = ...) -> None: ...
