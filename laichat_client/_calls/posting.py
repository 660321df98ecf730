"""Post the application's texts: as a message of its own, or as a reply that stays within the depth limit."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

from .. import _arguments as checks
from .._arguments import ParticipantLike, TopicLike
from .._texts import marks
from .._transport.scope import Scope
from ..errors import ChatError, FailedPreconditionError, InvalidArgumentError, ReplyDepthError, RpcError
from ..models import MAX_REPLY_DEPTH, AuthorType, Delegation, Message, PostResult
from . import keys
from .long_posts import TOO_LONG, LongPost
from .service import Post, Service

log = logging.getLogger("laichat_client.client")

INVESTIGATE = "INVESTIGATE"

_ROOM_FOR_HEAD_AND_PARTS = 2  # Levels of replies: the head, and the parts that reply to it.


def post_message(
    service: Service,
    topic: TopicLike,
    content: str,
    scope: Scope,
    *,
    key: str,
    parent: Message | str | None,
    delegate_to: ParticipantLike | None,
    kind: str,
    split: bool,
) -> PostResult:
    if isinstance(parent, Message):
        check_reply_depth(parent)
    parent_id = parent.id if isinstance(parent, Message) else parent

    def parent_of_head(refusal: ChatError) -> str | None:
        if parent is None:
            return None
        message = service.message(parent, scope)
        check_reply_depth(message)
        return _parent_of_head(service, message, refusal, scope)

    with _with_key(key):
        topic_id = service.topic_id(topic, scope)
        delegation = _delegation(service, delegate_to, kind, topic_id, scope)
        post = Post(topic_id, marks.escape(content), key, parent_id, delegation, may_have_moved=split)
        try:
            return _post_text(service, post, scope, parent_of_head) if split else service.post(post, scope)
        except (FailedPreconditionError, InvalidArgumentError):
            if isinstance(parent, str):  # The status for a reply that is too deep is unspecified.
                with contextlib.suppress(RpcError):
                    check_reply_depth(service.get_message(parent, scope))
            raise


def reply(
    service: Service, message: Message, content: str, step: str, delegate_to: ParticipantLike | None, scope: Scope
) -> PostResult:
    parent_id = parent_for_reply(service, message, 1, scope)
    key = keys.reply_key(message.id, step)
    with _with_key(key):
        delegation = _delegation(service, delegate_to, INVESTIGATE, message.topic_id, scope)
        post = Post(message.topic_id, marks.escape(content), key, parent_id, delegation, may_have_moved=True)
        result = _post_text(service, post, scope, lambda refusal: _parent_of_head(service, message, refusal, scope))
    if result.duplicated and not says(result.message, content):
        log.warning("message %s already has a reply with step=%r, so a different text was dropped", message.id, step)
    return result


def post_task(
    service: Service, message: Message, content: str, step: str, target_uuid: str, parent_id: str, scope: Scope
) -> Message:
    """Post one task of ``ask``, which has chosen the parent for all its tasks."""
    key = keys.reply_key(message.id, step)
    delegation = Delegation(target_uuid, INVESTIGATE)
    with _with_key(key):
        post = Post(message.topic_id, marks.escape(content), key, parent_id, delegation, may_have_moved=True)
        return service.post(post, scope).message


def says(stored: Message, content: str) -> bool:
    """Whether a stored message is what posting this content would have stored."""
    return stored.content.strip() == marks.escape(content).strip()


def _post_text(
    service: Service, post: Post, scope: Scope, parent_of_head: Callable[[ChatError], str | None]
) -> PostResult:
    """Post it whole first, since only the server knows its limit. A task is never split."""
    if post.delegation:
        return service.post(post, scope)
    try:
        result = service.post(post, scope)
    except TOO_LONG as error:
        refusal = error
    else:
        if result.duplicated and marks.is_head(result.message):
            return LongPost(service, post, scope, parent_of_head).after_head(result.message)
        return result
    return LongPost(service, post, scope, parent_of_head).after_refusal(refusal)


def _delegation(
    service: Service, target: ParticipantLike | None, kind: str, topic_id: str, scope: Scope
) -> Delegation | None:
    if target is None:
        return None
    (uuid,) = service.agent_uuids([checks.author_id("delegate_to", target)], topic_id, scope)
    return Delegation(uuid, kind)


@contextlib.contextmanager
def _with_key(key: str) -> Iterator[None]:
    """Put the post's own key on any error, even one from a later part. The application needs it to repeat the post."""
    try:
        yield
    except ChatError as error:
        error.idempotency_key = key
        raise


# The depth limit


def check_reply_depth(parent: Message, room: int = 1) -> None:
    if parent.reply_depth + room > MAX_REPLY_DEPTH:
        raise ReplyDepthError(
            f"message {parent.id} is {parent.reply_depth} replies deep; the limit is {MAX_REPLY_DEPTH}"
        )


def parent_for_reply(service: Service, message: Message, room: int, scope: Scope) -> str:
    """Return the id to post under, with room for this many levels.

    A person is answered at any depth, further up the chain if need be. For anybody else the limit
    is an error, which ends a loop of agents.
    """
    if message.author_type is not AuthorType.HUMAN:
        check_reply_depth(message, room)
    parent_id = message.id
    for level in range(message.reply_depth + room - MAX_REPLY_DEPTH):
        child = service.get_message(parent_id, scope) if level else message
        if child.reply_depth + room <= MAX_REPLY_DEPTH:  # A reply to a later part names the head, two levels up.
            break
        parent_id = child.reply_to_message_id or parent_id
    return parent_id


def _parent_of_head(service: Service, message: Message, refusal: ChatError, scope: Scope) -> str:
    """Return the id under which a head has room for its parts."""
    # A long answer to a deep task has no room. After ReplyDepthError, an agent would count the task as processed, and
    # its asker would get nothing. So raise the server's refusal, which fails the handler.
    if message.delegation and message.reply_depth + _ROOM_FOR_HEAD_AND_PARTS > MAX_REPLY_DEPTH:
        raise refusal
    return parent_for_reply(service, message, _ROOM_FOR_HEAD_AND_PARTS, scope)
