"""The checks of posts, history and the profile. Every post but the first has a known key, and so stores nothing."""

from __future__ import annotations

from ..._calls.paging import PAGE_SIZE
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._transport.checks import MAX_SEQUENCE
from ...errors import InvalidArgumentError, MessageTooLargeError, NotFoundError, RpcError
from ..doctor import UNREGISTERED_CURE
from . import assumptions
from .findings import CannotCheck, Finding, Status, failed, ok, skipped
from .trial import TEXT, Trial

_LONGEST_TRIED = 1_000_000  # Characters. Longer posts would only find the limits of proxies and of gRPC.


def check_reply_key(trial: Trial) -> Finding:
    try:
        accepted = trial.store_message()
    except RpcError as error:
        return skipped(f"the post failed with {error}")
    return ok() if accepted else failed("such a key was refused, and a UUID accepted")


def check_same_text(trial: Trial) -> Finding:
    return _judge_repeat(trial, TEXT)


def check_other_text(trial: Trial) -> Finding:
    trial.require(assumptions.SAME_TEXT)  # Or this would store yet another message.
    return _judge_repeat(trial, TEXT.upper())


def check_content_limit(trial: Trial) -> Finding:
    trial.require(assumptions.OTHER_TEXT)
    if _accepts(trial, "x" * _LONGEST_TRIED):
        return ok(f"there is no limit up to {_LONGEST_TRIED:,} characters, or the key is looked up first")
    accepted = len(TEXT)
    refused = _LONGEST_TRIED
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if _accepts(trial, "x" * middle):
            accepted = middle
        else:
            refused = middle
    unit = "characters" if _accepts(trial, "я" * accepted) else "bytes"  # That letter takes two bytes.
    return ok(f"the longest content is {accepted:,} {unit}")


def check_history_bounds(trial: Trial) -> Finding:
    sequence = trial.stored_message().sequence
    # For each bound, the first message that it must return, or None if that cannot be known.
    cases: list[tuple[str, int, int | None]] = [
        ("before_sequence", sequence + 1, sequence),
        ("before_sequence", sequence, None),
        ("after_sequence", sequence, None),
        ("before_sequence", 2, None),  # With after_sequence=1, the only way to read from the start.
    ]
    if sequence > 1:
        cases.append(("after_sequence", sequence - 1, sequence))
        cases.append(("after_sequence", 1, None))
    for bound, position, first in cases:
        found = _sequences(trial, **{bound: position}, limit=3)
        if bound == "before_sequence":
            expected = sorted({one for one in found if one < position}, reverse=True)
        else:
            expected = sorted({one for one in found if one > position})
        if found != expected or (first and found[:1] != [first]):
            return failed(f"{bound}={position} returned the sequences {found}, and the post has {sequence}")
    newest = _sequences(trial, before_sequence=MAX_SEQUENCE, limit=1)
    if not newest or newest[0] < sequence:
        return failed(f"the largest int64 returned the sequences {newest}, and the post has {sequence}")
    return ok()


def check_history_limit(trial: Trial) -> Finding:
    before = trial.stored_message().sequence + 1
    trial.history(before_sequence=2, limit=PAGE_SIZE)  # Under this bound, the answer is small in any topic.
    page = trial.history(before_sequence=before, limit=1)
    if len(page.messages) != 1:
        return failed(f"limit=1 returned {len(page.messages)} messages")
    if not trial.earlier:
        return Finding(Status.UNCHECKED, "a large limit is accepted; the rest needs a topic with an earlier message")
    if not page.has_more:
        return failed("has_more was false although there are earlier messages")
    return ok()


def check_profile(trial: Trial) -> Finding:
    profile = trial.profile
    if isinstance(profile, NotFoundError):
        return ok(f"it is NOT_FOUND: {UNREGISTERED_CURE}")
    if not isinstance(profile, pb.Participant):
        return failed(str(profile))
    if not profile.agent_id:
        return failed("the profile has no agent_id")
    if profile.author_id != trial.stored_message().author_id:
        return failed("the profile's author_id is not that of the post")
    return ok()


def _judge_repeat(trial: Trial, content: str) -> Finding:
    message = trial.stored_message()
    response = trial.post_under_its_key(content)
    if response.message.id != message.id:
        return failed("a second message was stored")
    if response.message.content != message.content:
        return failed("the message came back with another content")
    if not response.duplicated:
        return failed("duplicated is false")
    return ok()


def _accepts(trial: Trial, content: str) -> bool:
    began = monotonic()
    try:
        trial.post_under_its_key(content)
    except (InvalidArgumentError, MessageTooLargeError):
        return False
    except RpcError as error:
        if trial.timed_out(error, began):
            raise CannotCheck(f"{len(content):,} characters took too long to send; raise --timeout") from None
        raise
    return True


def _sequences(trial: Trial, **fields: int) -> list[int]:
    return [message.sequence for message in trial.history(**fields).messages]
