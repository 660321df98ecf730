"""What the state machine is told, and what it asks for. ``stream`` numbers the attempts to subscribe."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import ChatError

# Commands


@dataclass(frozen=True)
class Open:
    """Subscribe. With ``after``, check that position first, and backfill from it once the stream is ready."""

    stream: int
    after: int | None
    after_id: str
    reuse_token: bool


@dataclass(frozen=True)
class Acknowledge:
    stream: int
    sequence: int
    subscription_id: str
    deadline: float
    reuse_token: bool


class Question(enum.Enum):
    HEAD = enum.auto()
    """Ask History for the newest sequence."""
    NEXT = enum.auto()
    """Ask History for one message after the highest sequence known."""
    PING = enum.auto()
    """Make a cheap call."""


@dataclass(frozen=True)
class Probe:
    stream: int
    question: Question
    after: int
    deadline: float
    reuse_token: bool


@dataclass(frozen=True)
class Cancel:
    """Close the stream's connection. If it went silent, the client's other connections are suspect too."""

    silent: bool = False


@dataclass(frozen=True)
class Fail:
    """Raise this error from the application's loop."""

    error: ChatError


@dataclass(frozen=True)
class Log:
    level: int
    text: str


Command: TypeAlias = Open | Acknowledge | Probe | Cancel | Fail | Log

# Events


@dataclass(frozen=True)
class Ready:
    stream: int


@dataclass(frozen=True)
class Backfilled:
    stream: int
    up_to: int


@dataclass(frozen=True)
class StreamEnded:
    stream: int
    error: ChatError


@dataclass(frozen=True)
class PositionLost:
    """The server no longer has the message at which a backfill was to start."""

    stream: int
    error: ChatError


@dataclass(frozen=True)
class AckAnswered:
    ack: Acknowledge
    cursor: int = 0
    error: ChatError | None = None


@dataclass(frozen=True)
class ProbeAnswered:
    probe: Probe
    sequence: int = 0
    """That of the message found, or 0."""
    error: ChatError | None = None


class Notice(enum.Enum):
    """The events that carry no data."""

    TICK = enum.auto()
    MARKED = enum.auto()
    FLUSH = enum.auto()
    PROBE_NOW = enum.auto()
    STOP = enum.auto()
    CLOSE = enum.auto()
    FORK_BEGINS = enum.auto()
    FORK_PAUSES = enum.auto()
    FORK_ENDS = enum.auto()


Event: TypeAlias = Ready | Backfilled | StreamEnded | PositionLost | AckAnswered | ProbeAnswered | Notice
