"""Run the checks, and print a line for each assumption."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

from ..._client import service_of
from ..._proto import chat_pb2 as pb
from ..._transport.text import printable
from ...errors import ChatError, MessageTooLargeError, RpcError
from ..commands import connect
from ..terminal import DIM, GREEN, RED, YELLOW, paint, uses_colour, write
from . import assumptions, call_checks
from .assumptions import Assumption
from .findings import CannotCheck, Finding, Status, failed, skipped
from .stream_checks import StreamChecks
from .trial import Trial

_TIMEOUT = 5.0  # A server may take seconds to begin a replay, and a check that fails may wait this long.
_STYLES = {Status.OK: GREEN, Status.FAILED: RED, Status.SKIPPED: YELLOW, Status.UNCHECKED: DIM}


def verify(options: Namespace) -> None:
    """check that the server does what the SDK assumes; this needs an unused token, and stores one message for good"""
    show = _show_json if "json" in options else _show_line
    counts: Counter[Status] = Counter()
    with connect(options, default_timeout=_TIMEOUT) as client, ExitStack() as cleanup:
        trial = Trial(service_of(client).transport, client.get_topic(options.topic).id)
        if isinstance(trial.profile, pb.Participant) and trial.profile.online:
            raise ChatError("this token's agent is online, and subscribing would replace it; use an unused token")
        for assumption, check in _checks(trial, StreamChecks(trial, cleanup), options.race).items():
            finding = _run(check)
            trial.record(assumption, finding)
            show(assumption, finding)
            counts[finding.status] += 1
    for assumption in assumptions.UNCHECKED:
        show(assumption, Finding(Status.UNCHECKED))
    if counts[Status.FAILED] or counts[Status.SKIPPED]:
        raise ChatError(f"not verified: {counts[Status.FAILED]} failed, {counts[Status.SKIPPED]} skipped")


def _checks(trial: Trial, streams: StreamChecks, race: int | None) -> dict[Assumption, Callable[[], Finding]]:
    """Return the checks in their order. The message is stored by the second, right after a stream is ready."""
    return {
        assumptions.READY: streams.check_ready,
        assumptions.REPLY_KEY: lambda: call_checks.check_reply_key(trial),
        assumptions.ECHO: streams.check_echo,
        assumptions.TAKEOVER: streams.check_takeover,
        assumptions.CURSOR: streams.check_cursor,
        assumptions.STALE_ACK: streams.check_stale_ack,
        assumptions.ACK: streams.check_ack,
        assumptions.ACK_REPEAT: streams.check_ack_repeat,
        assumptions.SAME_TEXT: lambda: call_checks.check_same_text(trial),
        assumptions.OTHER_TEXT: lambda: call_checks.check_other_text(trial),
        assumptions.CONTENT_LIMIT: lambda: call_checks.check_content_limit(trial),
        assumptions.HISTORY_BOUNDS: lambda: call_checks.check_history_bounds(trial),
        assumptions.HISTORY_LIMIT: lambda: call_checks.check_history_limit(trial),
        assumptions.PROFILE: lambda: call_checks.check_profile(trial),
        assumptions.ORDER: lambda: streams.check_order(race),
    }


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except CannotCheck as reason:
        return skipped(str(reason))
    except (RpcError, MessageTooLargeError) as error:
        return failed(f"a call failed with {error}")


def _show_json(assumption: Assumption, finding: Finding) -> None:
    fields = {
        "check": assumption.name,
        "status": finding.status.value,
        "assumption": assumption.statement,
        "finding": finding.text,
        "breaks": assumption.breaks if finding.status is Status.FAILED else "",
    }
    write([json.dumps(fields)])


def _show_line(assumption: Assumption, finding: Finding) -> None:
    text = assumption.statement
    if finding.status is Status.FAILED:
        text += f" Here, {finding.text}. What breaks: {assumption.breaks}"
    elif finding.text:
        text += f" ({finding.text})"
    status = paint(f"{finding.status.value:<9}", _STYLES[finding.status], uses_colour())
    write([f"{status}  {assumption.name:<14}  {printable(text)}"])
