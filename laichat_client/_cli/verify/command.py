"""Run the checks, and print a line for each assumption."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from contextlib import ExitStack

from ..._client import service_of
from ..._proto import chat_pb2 as pb
from ..._transport.sanitize import printable
from ...errors import ChatError
from ..commands import connect
from ..terminal import DIM, GREEN, RED, YELLOW, paint, uses_colour, write, write_json
from . import assumptions, call_checks
from .assumptions import Assumption
from .findings import Finding, Status, unchecked
from .stream_checks import StreamChecks
from .trial import Check, Trial

_TIMEOUT = 5.0  # A server may take seconds to begin a replay, and a check that fails may wait this long.
_STYLES = {Status.OK: GREEN, Status.FAILED: RED, Status.SKIPPED: YELLOW, Status.UNCHECKED: DIM}


def verify(options: Namespace) -> None:
    """check that the server does what the SDK assumes; this needs an unused token, and stores one message for good"""
    show = _show_json if "json" in options else _show_line
    counts: Counter[Status] = Counter()
    with connect(options, default_timeout=_TIMEOUT) as client, ExitStack() as cleanup:
        trial = Trial(service_of(client).transport, client.get_topic(options.topic).id)
        if isinstance(trial.profile, pb.Participant) and trial.profile.online and not options.ignore_online:
            raise ChatError(
                "this token's agent is online, and subscribing would replace it; use an unused token, "
                "or --ignore-online if this server shows a token as online after any call"
            )
        streams = StreamChecks(trial, cleanup, trusts_presence=not options.ignore_online)
        for assumption, finding in trial.run(_checks(trial, streams, options.race)):
            show(assumption, finding)
            counts[finding.status] += 1
    for assumption in assumptions.UNCHECKED:
        show(assumption, unchecked())
    if counts[Status.FAILED] or counts[Status.SKIPPED]:
        raise ChatError(f"not verified: {counts[Status.FAILED]} failed, {counts[Status.SKIPPED]} skipped")


def _checks(trial: Trial, streams: StreamChecks, race: int | None) -> dict[Assumption, Check]:
    """Return the checks in the order in which they are shown."""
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


def _show_json(assumption: Assumption, finding: Finding) -> None:
    fields = {
        "check": assumption.name,
        "status": finding.status.value,
        "assumption": assumption.statement,
        "finding": finding.text,
        "breaks": (finding.breaks or assumption.breaks) if finding.status is Status.FAILED else "",
    }
    write_json([fields])


def _show_line(assumption: Assumption, finding: Finding) -> None:
    text = assumption.statement
    if finding.status is Status.FAILED:
        text += f" Here, {finding.text}. What breaks: {finding.breaks or assumption.breaks}"
    elif finding.text:
        text += f" ({finding.text})"
    status = paint(f"{finding.status.value:<9}", _STYLES[finding.status], uses_colour())
    write([f"{status}  {assumption.name:<14}  {printable(text)}"])
