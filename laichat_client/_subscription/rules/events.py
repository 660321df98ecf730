"""The machine's inputs and outputs. It is given events, and returns actions for the threads to carry out.

Many of them have a ``stream`` number. The machine counts it up whenever it opens or cancels a stream, so it can tell a
late event of an old stream from one of the current stream. It is not the generation, which is what a delivery carries.

Actions that a fork causes have ``reuse_token`` set. A token provider may itself fork, so asking it again could loop.
"""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from ...errors import ChatError

# Actions


class Open(NamedTuple):
    """Subscribe. With ``after``, check that position first, and backfill from it once the stream is ready.

    ``after_id`` names a message that the server must still have. If it does not, there was a restore.
    """

    stream: int
    after: int | None
    after_id: str
    reuse_token: bool


class Acknowledge(NamedTuple):
    """Send an ACK, and report ``AckAnswered``."""

    stream: int
    sequence: int
    subscription_id: str
    deadline: float
    reuse_token: bool
    brief: bool = False
    """Whether to wait only a moment for the stream's own connection, if the shared one fails."""


class ProbeKind(enum.Enum):
    """Which call a probe makes."""

    HEAD = enum.auto()
    """Ask History for the newest sequence."""
    NEXT = enum.auto()
    """Ask History for one message after the highest sequence known."""
    PING = enum.auto()
    """Make a cheap call."""


class Probe(NamedTuple):
    """Make a call that tests the stream, and report ``ProbeAnswered``."""

    stream: int
    kind: ProbeKind
    after: int
    deadline: float
    reuse_token: bool
    shared: bool
    """Whether to use the shared connection. While nobody reads the stream, a proxy may hold up answers on its own."""


class Cancel(NamedTuple):
    """Close the stream's connection. With ``silent``, replace the client's shared one too, which may be as dead."""

    silent: bool = False


class Fail(NamedTuple):
    """Raise this error from the application's loop."""

    error: ChatError


class Log(NamedTuple):
    """Write a log line. It is an action because the machine runs under the lock, and a log handler may block."""

    level: int
    text: str


Action: TypeAlias = Open | Acknowledge | Probe | Cancel | Fail | Log

# Events


class Ready(NamedTuple):
    """The server has confirmed the subscription with its first frame, the *ready marker*, which has no message."""

    stream: int


class Backfilled(NamedTuple):
    """The backfill has queued every message up to the head. The reader now turns to the stream."""

    stream: int
    up_to: int


class StreamEnded(NamedTuple):
    """The stream has ended, or could not be opened. Even an orderly end comes with an error."""

    stream: int
    error: ChatError


class PositionLost(NamedTuple):
    """The server no longer has the message at which a backfill was to start."""

    stream: int
    error: ChatError


class AckAnswered(NamedTuple):
    """The result of an ``Acknowledge``: the server's cursor, or an error."""

    ack: Acknowledge
    cursor: int = 0
    error: ChatError | None = None
    shared_refused: bool = False
    """Whether the server refused it on the shared connection. An outage is no refusal."""


class ProbeAnswered(NamedTuple):
    """The result of a ``Probe``."""

    probe: Probe
    sequence: int = 0
    """The sequence of the message that the probe found, or 0."""
    error: ChatError | None = None


class Trigger(enum.Enum):
    """The events that carry no data. Any thread may queue one, with ``Driver.queue_trigger``."""

    TICK = enum.auto()
    """A timer is due."""
    MARKED = enum.auto()
    """An ACK may have become due: there is a new mark, the stream has caught up further, or the reader is blocked."""
    FLUSH = enum.auto()
    """Acknowledge what is marked now, without waiting for the interval."""
    PROBE_NOW = enum.auto()
    """``drain`` wants to know whether a quiet stream is alive."""
    STOP = enum.auto()
    """Open no further stream. The current one stays open, so that the last marks can be acknowledged."""
    CLOSE = enum.auto()
    """Cancel the stream, and end."""
    FORK_BEGINS = enum.auto()
    """The process is about to fork. Send a last ACK, and open no stream."""
    FORK_PAUSES = enum.auto()
    """Cancel the stream, but keep its generation."""
    FORK_ENDS = enum.auto()
    """The fork is over. Open the next stream."""


Event: TypeAlias = Ready | Backfilled | StreamEnded | PositionLost | AckAnswered | ProbeAnswered | Trigger
