"""The checks of posts, history and the profile. Every post but the first has a known key, and so stores nothing."""

from __future__ import annotations

from ..._arguments import MAX_SEQUENCE
from ..._calls.paging import PAGE_SIZE
from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ...errors import InvalidArgumentError, MessageTooLargeError, NotFoundError, RpcError
from ...models import Participant
from ..doctor import REGISTRATION_CURE, is_nameless
from . import assumptions
from .findings import CannotCheck, Finding, failed, ok, skipped, unchecked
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
    refusal = _refusal_of(trial, "x" * _LONGEST_TRIED)
    if refusal is None:
        return unchecked(f"no post was refused: {_unseen_limit(_LONGEST_TRIED)}")
    accepted = len(TEXT)
    refused = _LONGEST_TRIED
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if error := _refusal_of(trial, "x" * middle):
            refused = middle
            refusal = error
        else:
            accepted = middle
    if isinstance(refusal, MessageTooLargeError):
        # This comes before the service sees the request, so it may have a lower limit behind the key.
        return unchecked(f"only gRPC or a proxy refused a post, as too large: {_unseen_limit(accepted)}")
    unit = "bytes" if _refusal_of(trial, "я" * accepted) else "characters"  # That letter takes two bytes.
    return ok(f"the longest content is {accepted:,} {unit}")


def check_history_bounds(trial: Trial) -> Finding:
    sequence = trial.stored_message().sequence
    known = {sequence, *(message.sequence for message in trial.earlier or [])}
    cases = [
        ("before_sequence", sequence + 1),
        ("before_sequence", sequence),
        ("after_sequence", sequence),
        ("before_sequence", MAX_SEQUENCE),
        ("before_sequence", 2),  # With after_sequence=1, the only way to read from the start.
    ]
    if sequence > 1:
        cases.append(("after_sequence", sequence - 1))
        cases.append(("after_sequence", 1))
    for bound, position in cases:
        found = _sequences(trial, **{bound: position}, limit=3)
        if bound == "before_sequence":
            expected = sorted((one for one in {*found, *known} if one < position), reverse=True)
        else:
            expected = sorted(one for one in {*found, *known} if one > position)
        # A page may be short, but it may not be empty or skip a message that is known to be there.
        if found != expected[: max(len(found), 1)]:
            return failed(f"{bound}={position} returned the sequences {found}, and the post has {sequence}")
    if trial.shown_at_once is None:
        return skipped("History failed right after the post")
    if not trial.shown_at_once:
        return failed("the post was missing right after it was accepted")
    if sequence == 1:
        return unchecked("no after_sequence can return the sequence 1; the rest holds, and a second run shows all")
    return ok()


def check_history_limit(trial: Trial) -> Finding:
    sequence = trial.stored_message().sequence
    # Only the sequence 1 lies under this bound, so the answer is small in any topic.
    if trial.history(before_sequence=2, limit=PAGE_SIZE).has_more:
        return failed("has_more was true at the start of the topic")
    earlier = [message.sequence for message in trial.earlier or []]
    bounds = [{"before_sequence": sequence + 1}]
    if max(earlier, default=0) > 1:
        bounds.append({"after_sequence": max(earlier) - 1})
    for bound in bounds:
        page = trial.history(**bound, limit=1)
        if len(page.messages) != 1:
            return failed(f"limit=1 returned {len(page.messages)} messages")
        if earlier and not page.has_more:
            return failed("has_more was false although more messages follow")
    if not earlier:
        return unchecked("a large limit is accepted; the rest needs a topic with an earlier message")
    return _judge_largest_page(trial, sequence + 1)


def _judge_largest_page(trial: Trial, before: int) -> Finding:
    """A server that compares a capped page with the limit that was asked for ends the history early."""
    try:
        page = trial.history(before_sequence=before, limit=PAGE_SIZE)
    except MessageTooLargeError:
        return unchecked("the rest holds, but a full page of this topic is too large to show the cap")
    oldest = min((message.sequence for message in page.messages), default=before)
    if not any(one < oldest for one in _sequences(trial, before_sequence=oldest, limit=3)):
        return unchecked("the rest holds, but the topic fits one page, so it does not show the cap")
    if not page.has_more:
        return failed(f"a large limit was capped at {len(page.messages)} messages, and has_more was false")
    return ok(f"a page holds {len(page.messages):,} messages")


def check_profile(trial: Trial) -> Finding:
    profile = trial.profile
    cure = f"to see the ids, {REGISTRATION_CURE}"
    if isinstance(profile, NotFoundError):
        return unchecked(f"it is NOT_FOUND; {cure}")
    if not isinstance(profile, pb.Participant):
        return failed(str(profile))
    if not profile.author_id or profile.author_id != trial.stored_message().author_id:
        return failed("the profile's author_id is not that of the post")
    if is_nameless(Participant(profile)):
        return unchecked(f"it has no agent_id and no name yet; {cure}")
    if not profile.agent_id:
        return failed("the profile has a name, but no agent_id")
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


def _refusal_of(trial: Trial, content: str) -> InvalidArgumentError | MessageTooLargeError | None:
    """Return the error for a post that is too long, or ``None`` if the post is accepted."""
    began = monotonic()
    try:
        trial.post_under_its_key(content)
    except (InvalidArgumentError, MessageTooLargeError) as refusal:
        return refusal
    except RpcError as error:
        if trial.timed_out(error, began):
            raise CannotCheck(f"{len(content):,} characters took too long to send; raise --timeout") from None
        raise
    return None


def _unseen_limit(accepted: int) -> str:
    return f"the service has no limit up to {accepted:,} characters, or it looks up the key first"


def _sequences(trial: Trial, **fields: int) -> list[int]:
    return [message.sequence for message in trial.history(**fields).messages]
