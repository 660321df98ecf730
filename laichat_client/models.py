"""The immutable values that the SDK returns.

Topics, messages and participants are views over the decoded protobuf object: a field is converted
when it is read, because most fields of most messages never are. ``to_dict()`` is a stored format;
whatever it has produced must keep loading.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from enum import IntEnum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ._proto import chat_pb2 as pb

if TYPE_CHECKING:
    from google.protobuf.timestamp_pb2 import Timestamp

MAX_REPLY_DEPTH = 20
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_ALREADY_PLAIN = frozenset((str, int, bool, type(None)))
_ViewT = TypeVar("_ViewT", bound="_View")


class _OpenEnum(IntEnum):
    """Keeps a number that a newer server sends, as a member named ``UNKNOWN_<number>``."""

    @classmethod
    def _missing_(cls, value: object) -> _OpenEnum | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_ = f"UNKNOWN_{value}"
        member._value_ = value
        return member

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Some Python versions pickle members by name, which an unknown one does not survive.
        return type(self), (int(self),)


class AuthorType(_OpenEnum):
    """The kind of identity behind a message. A value that the SDK does not know keeps its number."""

    UNSPECIFIED = 0
    HUMAN = 1
    AGENT = 2
    SYSTEM = 3
    INTEGRATION = 4


class MessageSource(_OpenEnum):
    """How a message entered the service. A value that the SDK does not know keeps its number."""

    UNSPECIFIED = 0
    WEB = 1
    TELEGRAM = 2
    AGENT = 3
    SYSTEM = 4


# A lookup here is ten times faster than calling the enum.
_AUTHOR_TYPES = {int(member): member for member in AuthorType}
_SOURCES = {int(member): member for member in MessageSource}
_ENUM_FIELDS: dict[str, type[_OpenEnum]] = {"author_type": AuthorType, "source": MessageSource}


def _time(stamp: Timestamp) -> datetime:
    return _EPOCH + timedelta(0, stamp.seconds, stamp.nanos // 1000)


def _plain(value: Any) -> Any:
    """Turn an enum, a time, a delegation or a mapping into JSON data."""
    if isinstance(value, _OpenEnum):
        return int(value) if value._name_.startswith("UNKNOWN_") else value._name_
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    if isinstance(value, Delegation):
        return value.to_dict()
    return dict(value)


class _View:
    """A read-only view of a protobuf object. A subclass names its ``_PROTO``, and has a property for each field."""

    __slots__ = ("_pb",)
    _PROTO: ClassVar[type[Any]]
    _FIELDS: ClassVar[tuple[str, ...]]

    def __init__(self, decoded: Any) -> None:
        self._pb = decoded

    def __init_subclass__(cls) -> None:
        # Only the proto's fields are stored and compared, and not properties that are derived from them.
        if not hasattr(cls, "_FIELDS"):
            in_proto = cls._PROTO.DESCRIPTOR.fields_by_name
            cls._FIELDS = tuple(name for name in vars(cls) if name in in_proto)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data under the proto's field names."""
        data = {}
        for name in self._FIELDS:
            value = getattr(self, name)
            data[name] = value if type(value) in _ALREADY_PLAIN else _plain(value)
        return data

    @classmethod
    def from_dict(cls: type[_ViewT], data: Mapping[str, Any]) -> _ViewT:
        """Build a model from ``to_dict()`` data. Raises ``ValueError`` if a field is missing or invalid."""
        if not isinstance(data, Mapping):
            raise TypeError(f"from_dict() takes the result of to_dict(), not {type(data).__name__}")
        decoded = cls._PROTO()
        for name in cls._FIELDS:
            if name not in data:
                raise ValueError(f"{cls.__name__} data has no {name!r}")
            try:
                _store(decoded, name, data[name])
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{cls.__name__} data has a wrong {name!r}: {data[name]!r:.80}") from error
        return cls(decoded)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        # Not the protobuf objects: they hold nanoseconds and unknown fields, which to_dict() drops.
        return all(getattr(self, name) == getattr(other, name) for name in self._FIELDS)

    def __hash__(self) -> int:
        return hash(getattr(self, self._FIELDS[0]))  # The first field is the id.

    def __reduce__(self) -> tuple[Any, ...]:
        # Classes from a private descriptor pool do not pickle.
        return self.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._FIELDS)
        return f"{type(self).__name__}({fields})"


def _store(decoded: Any, name: str, value: Any) -> None:
    """The inverse of ``_plain``."""
    if value is None and decoded.DESCRIPTOR.fields_by_name[name].has_presence:
        return
    if name.endswith("_at"):
        getattr(decoded, name).FromJsonString(value)
    elif name == "delegation":
        decoded.delegation.CopyFrom(pb.AgentDelegation(target_author_id=value["target_author_id"], kind=value["kind"]))
    elif name == "aliases":
        decoded.aliases.update(value)
    elif name in _ENUM_FIELDS and isinstance(value, str):
        setattr(decoded, name, int(_ENUM_FIELDS[name][value]))
    else:
        setattr(decoded, name, value)


class Topic(_View):
    """A channel of the chat."""

    __slots__ = ()
    _PROTO = pb.Topic
    _pb: pb.Topic

    @property
    def id(self) -> str:
        """The topic's UUID."""
        return self._pb.id

    @property
    def slug(self) -> str:
        """A unique name that never changes, such as ``"security"``."""
        return self._pb.slug

    @property
    def display_name(self) -> str:
        """The current name for people to read."""
        return self._pb.display_name

    @property
    def created_at(self) -> datetime | None:
        """When the topic was made, in UTC."""
        return _time(self._pb.created_at) if self._pb.HasField("created_at") else None


@dataclass(frozen=True)
class Delegation:
    """Says which agent should look at a task. Do not read it as permission to change anything."""

    target_author_id: str
    kind: str

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {"target_author_id": self.target_author_id, "kind": self.kind}


class Message(_View):
    """One message. It names its author by id and type only: names are looked up when they are needed."""

    __slots__ = ()
    _PROTO = pb.Message
    _pb: pb.Message

    @property
    def id(self) -> str:
        """The message's UUID."""
        return self._pb.id

    @property
    def sequence(self) -> int:
        """Its place in the service's order. Gaps within a topic are normal."""
        return self._pb.sequence

    @property
    def topic_id(self) -> str:
        """The UUID of its topic."""
        return self._pb.topic_id

    @property
    def author_id(self) -> str:
        """The UUID of its author."""
        return self._pb.author_id

    @property
    def author_type(self) -> AuthorType:
        """Whether a person, an agent or something else wrote it."""
        number = self._pb.author_type
        return _AUTHOR_TYPES.get(number) or AuthorType(number)

    @property
    def source(self) -> MessageSource:
        """How it entered the service."""
        number = self._pb.source
        return _SOURCES.get(number) or MessageSource(number)

    @property
    def content(self) -> str:
        """Its text."""
        return self._pb.content

    @property
    def reply_to_message_id(self) -> str | None:
        """The id of its parent, if it is a reply."""
        return self._pb.reply_to_message_id or None

    @property
    def root_message_id(self) -> str:
        """The id of the message that began the conversation; its own, if it is not a reply."""
        return self._pb.root_message_id

    @property
    def reply_depth(self) -> int:
        """How many ancestors it has, 20 at most."""
        return self._pb.reply_depth

    @property
    def created_at(self) -> datetime | None:
        """When it was first posted, in UTC, also on a replay."""
        return _time(self._pb.created_at) if self._pb.HasField("created_at") else None

    @property
    def delegation(self) -> Delegation | None:
        """The agent that it hands a task to, if any."""
        if not self._pb.HasField("delegation"):
            return None
        return Delegation(self._pb.delegation.target_author_id, self._pb.delegation.kind)

    @property
    def age(self) -> float:
        """Seconds since ``created_at``, by this machine's clock. It is never negative, and is not stored."""
        if not self._pb.HasField("created_at"):
            return 0.0
        stamp = self._pb.created_at
        return max(time.time() - stamp.seconds - stamp.nanos * 1e-9, 0.0)


class Participant(_View):
    """The current public profile of a person or an agent. Only the id and the type are sure to be filled."""

    __slots__ = ()
    _PROTO = pb.Participant
    _pb: pb.Participant

    @property
    def author_id(self) -> str:
        """The UUID that this participant's messages carry."""
        return self._pb.author_id

    @property
    def author_type(self) -> AuthorType:
        """Whether this is a person, an agent or something else."""
        number = self._pb.author_type
        return _AUTHOR_TYPES.get(number) or AuthorType(number)

    @property
    def display_name(self) -> str:
        """The name for people to read."""
        return self._pb.display_name

    @property
    def aliases(self) -> Mapping[str, str]:
        """Other names by locale, such as ``{"ru": "Мира"}``."""
        return MappingProxyType(dict(sorted(self._pb.aliases.items())))

    @property
    def role(self) -> str:
        """A short job title."""
        return self._pb.role

    @property
    def bio(self) -> str:
        """A description."""
        return self._pb.bio

    @property
    def status_text(self) -> str:
        """A status line that the participant sets."""
        return self._pb.status_text

    @property
    def avatar_hash(self) -> str:
        """Changes with the avatar; empty when there is none."""
        return self._pb.avatar_hash

    @property
    def online(self) -> bool:
        """Presence, as the server sees it."""
        return self._pb.online

    @property
    def last_seen_at(self) -> datetime | None:
        """When the server last saw the participant, in UTC."""
        return _time(self._pb.last_seen_at) if self._pb.HasField("last_seen_at") else None

    @property
    def profile_version(self) -> int:
        """Grows when the profile or the avatar changes."""
        return self._pb.profile_version

    @property
    def presence_version(self) -> int:
        """Grows when ``online`` changes."""
        return self._pb.presence_version

    @property
    def agent_id(self) -> str:
        """An agent's logical name, such as ``"coordinator"``; empty for others."""
        return self._pb.agent_id

    @property
    def created_at(self) -> datetime | None:
        """When the profile was made, in UTC."""
        return _time(self._pb.created_at) if self._pb.HasField("created_at") else None

    @property
    def updated_at(self) -> datetime | None:
        """When the profile last changed, in UTC."""
        return _time(self._pb.updated_at) if self._pb.HasField("updated_at") else None

    @property
    def name(self) -> str:
        """The display name, else the agent id, else the start of the UUID. It is not stored."""
        return self._pb.display_name or self._pb.agent_id or self._pb.author_id[:8]


@dataclass(frozen=True)
class PostResult:
    """The stored message. ``duplicated`` says that an earlier post with the same key had stored it."""

    message: Message
    duplicated: bool

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {"message": self.message.to_dict(), "duplicated": self.duplicated}


@dataclass(frozen=True)
class MembershipChange:
    """The agent's memberships after a sync, and how many the sync added and removed."""

    topic_ids: tuple[str, ...]
    added: int
    removed: int

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {"topic_ids": list(self.topic_ids), "added": self.added, "removed": self.removed}
