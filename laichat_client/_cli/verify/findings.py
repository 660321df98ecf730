"""How a check can end."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Status(enum.Enum):
    OK = "ok"
    """All that the assumption says was seen."""
    FAILED = "failed"
    SKIPPED = "skipped"
    """The check could not be made, so the server is not verified."""
    UNCHECKED = "unchecked"
    """The run went as it should, but did not show all that the assumption says."""


class Finding(NamedTuple):
    status: Status
    text: str = ""
    breaks: str = ""
    """What this failure breaks, if that is not what the assumption names."""


def ok(text: str = "") -> Finding:
    return Finding(Status.OK, text)


def failed(text: str, breaks: str = "") -> Finding:
    return Finding(Status.FAILED, text, breaks)


def skipped(text: str) -> Finding:
    return Finding(Status.SKIPPED, text)


def unchecked(text: str = "") -> Finding:
    return Finding(Status.UNCHECKED, text)


class CannotCheck(Exception):
    """Ends a check as skipped, when it lacks something that it needs."""
