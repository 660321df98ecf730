"""What the state machine is told, and what it asks for. ``stream`` numbers the attempts to subscribe."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from ...errors import ChatError

# Commands


class Open(NamedTuple):
    """Subscribe. With ``after``, check that position first, and backfill from it once the stream is ready."""

    stream: int
    after: int | None
    after_id: str
    reuse_token: bool


class Acknowledge(NamedTuple):
    stream: int
    sequence: int
    subscription_id: str
    deadline: float
    reuse_token: bool
    brief: bool = False
    """Whether to wait only a moment for the stream's own connection, if the shared one fails."""


class ProbeKind(enum.Enum):
    HEAD = enum.auto()
    """Ask History for the newest sequence."""
    NEXT = enum.auto()
    """Ask History for one message after the highest sequence known."""
    PING = enum.auto()
    """Make a cheap call."""


class Probe(NamedTuple):
    stream: int
    kind: ProbeKind
    after: int
    deadline: float
    reuse_token: bool
    shared: bool
    """Whether to use the client's shared connection, because nobody is reading the stream's."""


class Cancel(NamedTuple):
    """Close the stream's connection. If it went silent, the client's other connections are suspect too."""

    silent: bool = False


class Fail(NamedTuple):
    """Raise this error from the application's loop."""

    error: ChatError


class Log(NamedTuple):
    level: int
    text: str


Action: TypeAlias = Open | Acknowledge | Probe | Cancel | Fail | Log

# Events


class Ready(NamedTuple):
    stream: int


class Backfilled(NamedTuple):
    stream: int
    up_to: int


class StreamEnded(NamedTuple):
    stream: int
    error: ChatError


class PositionLost(NamedTuple):
    """The server no longer has the message at which a backfill was to start."""

    stream: int
    error: ChatError


class AckAnswered(NamedTuple):
    ack: Acknowledge
    cursor: int = 0
    error: ChatError | None = None
    shared_refused: bool = False
    """Whether the server refused it on the shared connection. An outage is no refusal."""


class ProbeAnswered(NamedTuple):
    probe: Probe
    sequence: int = 0
    """That of the message found, or 0."""
    error: ChatError | None = None


class Trigger(enum.Enum):
    """The events that carry no data."""

    TICK = enum.auto()
    """A timer is due."""
    MARKED = enum.auto()
    """An ACK may have become due."""
    FLUSH = enum.auto()
    PROBE_NOW = enum.auto()
    """``drain`` wants to know whether a quiet stream is alive."""
    STOP = enum.auto()
    """Open no further stream. The present one stays for the last marks."""
    CLOSE = enum.auto()
    FORK_BEGINS = enum.auto()
    FORK_PAUSES = enum.auto()
    FORK_ENDS = enum.auto()


Event: TypeAlias = Ready | Backfilled | StreamEnded | PositionLost | AckAnswered | ProbeAnswered | Trigger
