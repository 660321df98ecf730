"""How a check can end."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Status(enum.Enum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    """The check could not be made, so the server is not verified."""
    UNCHECKED = "unchecked"
    """The check is not part of this run."""


class Finding(NamedTuple):
    status: Status
    text: str = ""


def ok(text: str = "") -> Finding:
    return Finding(Status.OK, text)


def failed(text: str) -> Finding:
    return Finding(Status.FAILED, text)


def skipped(text: str) -> Finding:
    return Finding(Status.SKIPPED, text)


class CannotCheck(Exception):
    """Ends a check as skipped, when it lacks something that it needs."""
