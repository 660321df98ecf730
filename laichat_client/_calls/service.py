"""The service's unary calls, one method each, on which the client, subscriptions and agents are built.

The caller has checked the arguments already. It also passes in the scope, so that a public method which makes several
calls has one timeout for them all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import _arguments as checks
from .._arguments import MAX_SEQUENCE, MessageLike, TopicLike
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport.scope import Scope
from .._transport.transport import Transport
from ..errors import IdempotencyConflictError, InvalidArgumentError, NotFoundError, RpcError
from ..models import MAX_REPLY_DEPTH, Delegation, MembershipChange, Message, Participant, PostResult, Topic
from . import paging, participants

# For this many unknown topics or more, make one call that lists all topics, and not a call for each.
_LOOKUPS_WORTH_A_LIST = 3

UNCLEAR_FROM_DEPTH = MAX_REPLY_DEPTH - 2
"""From this reply depth on, a reply's parent may not be the message that it answers.

Near the depth limit, a reply to a person is posted further up the chain. See ``posting.parent_for_reply``.
"""


class Post(NamedTuple):
    """One message, exactly as it is to be stored."""

    topic_id: str
    content: str
    key: str
    parent_id: str | None
    delegation: Delegation | None = None
    may_have_moved: bool = False
    """Near the depth limit, an earlier post with this key may have chosen another parent."""
    any_parent: bool = False
    """An earlier post with this key may have any parent. That is so for the last part of a long text."""

    def conflicts_with(self, stored: Message) -> bool:
        """Whether the message that already has this key is plainly another post, and not a repeat of this one.

        The server answers a known key with the stored message, and stores nothing. If the key was used by mistake for
        another topic or parent, the caller would believe that its post had been made.
        """
        parent_is_free = self.any_parent or (self.may_have_moved and stored.reply_depth >= UNCLEAR_FROM_DEPTH)
        return stored.topic_id != self.topic_id or (stored.reply_to_message_id != self.parent_id and not parent_is_free)


def names_of(agent: Participant) -> list[str]:
    """Return all that people may call an agent. Any of them may be empty."""
    return [agent.agent_id, agent.display_name, *agent.aliases.values()]


def _not_found(error: RpcError, kind: str, name: str) -> NotFoundError:
    return NotFoundError(error.details, advice=f"there is no {kind} {name!r}")


class Service:
    """One client's calls, and its caches of what never changes. Any thread may use it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        # Slugs never change, topics are never deleted, and a token's owner stays the same.
        self._topics: dict[str, Topic] = {}
        self._me: Participant | None = None

    # Topics

    def list_topics(self, scope: Scope) -> list[Topic]:
        return list(map(Topic, self.transport.call(rpc.ListTopics, pb.ListTopicsRequest(), scope).topics))

    def get_topic(self, name: str, scope: Scope) -> Topic:
        if name != name.lower():
            # People type "Security" for the slug "security". A server may not know the first, or may refuse it.
            with contextlib.suppress(NotFoundError, InvalidArgumentError):
                return Topic(self.transport.call(rpc.GetTopic, pb.GetTopicRequest(slug=name), scope))
        request = pb.GetTopicRequest(id=name) if checks.is_uuid(name) else pb.GetTopicRequest(slug=name.lower())
        try:
            return Topic(self.transport.call(rpc.GetTopic, request, scope))
        except NotFoundError as error:
            raise _not_found(error, "topic", name) from None

    def topic_id(self, topic: TopicLike, scope: Scope) -> str:
        name = checks.topic_name(topic)
        if name not in self._topics and checks.is_uuid(name):
            return name
        return self._known_topic(name, scope).id

    def find_topics(self, topics: list[TopicLike], scope: Scope) -> list[Topic]:
        """Look the topics up, and return each only once. A second stream to one topic would replace the first."""
        names = {checks.topic_name(topic) for topic in topics if not isinstance(topic, Topic)}
        if len(names - self._topics.keys()) >= _LOOKUPS_WORTH_A_LIST:
            for listed in self.list_topics(scope):
                self._topics[listed.id] = listed
                self._topics[listed.slug] = listed
        by_id = {}
        for topic in topics:
            found = topic if isinstance(topic, Topic) else self._known_topic(checks.topic_name(topic), scope)
            by_id[found.id] = found
        return list(by_id.values())

    def _known_topic(self, name: str, scope: Scope) -> Topic:
        if name not in self._topics:
            self._topics[name] = self.get_topic(name, scope)
        return self._topics[name]

    # Reading messages

    def get_message(self, message_id: str, scope: Scope) -> Message:
        try:
            return Message(self.transport.call(rpc.GetMessage, pb.GetMessageRequest(message_id=message_id), scope))
        except NotFoundError as error:
            raise _not_found(error, "message", message_id) from None

    def message(self, message: MessageLike, scope: Scope) -> Message:
        """Return the message, which takes a call only if it is given by its id."""
        found = checks.message_or_id("the message", message)
        return self.get_message(found, scope) if isinstance(found, str) else found

    def history(
        self,
        topic_id: str,
        page_scope: Callable[[], Scope],
        *,
        before: int = MAX_SEQUENCE,
        after: int | None = None,
        limit: int = MAX_SEQUENCE,
    ) -> Iterator[Message]:
        """Iterate lazily. The caller may take any time between pages, so each gets a scope of its own."""

        def fetch(request: pb.HistoryRequest) -> pb.RawHistoryResponse:
            return self.transport.call(rpc.RawHistory, request, page_scope())

        return paging.walk(fetch, topic_id, before=before, after=after, limit=limit)

    def newest_sequence(self, topic_id: str, scope: Scope) -> int:
        """Return the sequence of the topic's head, or 0 for an empty topic."""
        newest = next(self.history(topic_id, lambda: scope, limit=1), None)
        return newest.sequence if newest else 0

    # Posting

    def post(self, post: Post, scope: Scope) -> PostResult:
        request = pb.AgentPostMessageRequest(topic_id=post.topic_id, content=post.content, idempotency_key=post.key)
        if post.parent_id is not None:
            request.reply_to_message_id = post.parent_id
        if post.delegation is not None:
            request.delegation.kind = post.delegation.kind
            request.delegation.target_author_id = post.delegation.target_author_id
        try:
            response = self.transport.call(rpc.AgentPostMessage, request, scope)
        except InvalidArgumentError as error:
            # The server's limit on content is unknown, and is the likeliest reason.
            advice = f"the server refused a post of {len(post.content):,} characters"
            if post.delegation:
                advice += "; a task is never split, so keep it short, and let its receiver read d.chat_messages()"
            raise InvalidArgumentError(error.details, advice=advice) from None
        message = Message(response.message)
        if response.duplicated and post.conflicts_with(message):
            raise IdempotencyConflictError(
                f"the idempotency key {post.key!r} belongs to message {message.id}, "
                "in another topic or under another parent; use a new key"
            )
        return PostResult(message, response.duplicated)

    # Participants

    def me(self, scope: Scope) -> Participant:
        try:
            self._me = Participant(self.transport.call(rpc.GetMyParticipant, pb.GetMyParticipantRequest(), scope))
        except NotFoundError as error:
            advice = "this agent has no profile yet; register one with client.update_profile(display_name=...)"
            raise NotFoundError(error.details, advice=advice) from None
        return self._me

    def own_participant(self, scope: Scope) -> Participant:
        """Return this agent without a call if possible. Only its ids are sure to be current."""
        return self._me or self.me(scope)

    def own_names(self) -> list[str]:
        """Return this agent's names as the service last gave them. It makes no call, so there may be none."""
        return names_of(self._me) if self._me else []

    def participant(self, author_id: str, scope: Scope) -> Participant:
        request = pb.GetParticipantRequest(author_id=author_id)
        try:
            return Participant(self.transport.call(rpc.GetParticipant, request, scope))
        except NotFoundError as error:
            raise _not_found(error, "participant", author_id) from None

    def participants(self, ids: list[str], scope: Scope) -> dict[str, Participant]:
        def fetch(batch: list[str]) -> dict[str, pb.Participant]:
            request = pb.BatchGetParticipantsRequest(author_ids=batch)
            response = self.transport.call(rpc.BatchGetParticipants, request, scope)
            return {found.author_id: found for found in response.participants}

        return participants.look_up(ids, fetch, lambda: self.own_participant(scope).author_id)

    def roster(self, topic_id: str, scope: Scope) -> list[Participant]:
        request = pb.ListTopicParticipantsRequest(topic_id=topic_id)
        return list(map(Participant, self.transport.call(rpc.ListTopicParticipants, request, scope).participants))

    def sync_memberships(self, topic_ids: list[str], scope: Scope) -> MembershipChange:
        request = pb.SyncMyTopicMembershipsRequest(topic_ids=topic_ids)
        response = self.transport.call(rpc.SyncMyTopicMemberships, request, scope)
        return MembershipChange(tuple(response.topic_ids), response.added, response.removed)

    def agent_uuids(self, names: list[str], topic_id: str, scope: Scope) -> list[str]:
        """Turn agent ids into UUIDs, and leave UUIDs as they are."""
        uuids = {name: name for name in names if checks.is_uuid(name)}
        if not uuids.keys() >= set(names):
            uuids = {member.agent_id: member.author_id for member in self.roster(topic_id, scope)} | uuids
        for name in names:
            if name not in uuids:
                raise NotFoundError(
                    f"no agent {name!r} is on the topic's roster; it needs join=True or sync_topic_memberships()"
                )
        return [uuids[name] for name in names]
