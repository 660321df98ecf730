"""The blocking facade."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import batches, checks, history, settings, subscription
from ._proto import chat_pb2 as pb
from ._proto import rpc
from .auth import Authenticator, TokenProvider
from .checks import FilePath, MessageLike, ParticipantLike, TopicLike
from .connection import MAX_MESSAGE_BYTES, Endpoint
from .errors import (
    ChatError,
    ConfigError,
    FailedPreconditionError,
    IdempotencyConflictError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
    RpcError,
)
from .models import MAX_REPLY_DEPTH, AuthorType, MembershipChange, Message, Participant, PostResult, Topic
from .retry import Backoff, require_backoff
from .subscription import Arrivals, State, Subscription, SubscriptionOptions
from .tls import Tls
from .transport import Transport

_INVESTIGATE = "INVESTIGATE"
_RETRY = Backoff(initial=0.05, maximum=1.0)
_NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda _: "..."})()


def reply_key(parent_id: str, step: str) -> str:
    """The idempotency key of a reply. Servers have stored these, so the derivation must never change."""
    return "reply-" + hashlib.sha256(f"{parent_id}:{step}".encode()).hexdigest()[:32]


class Client:
    """Talks to one l-ai-chat service as the agent that the token names.

    Making a client touches no network. One client serves all threads, and forked children too. Each
    call blocks until it succeeds, fails for good, or reaches its timeout, retries included; it then
    raises a ``ChatError``. A bad argument raises ``TypeError`` or ``ValueError`` before anything is sent.

    :param address: ``host:port`` or ``https://host``. The port defaults to 443.
    :param token: A string, or a function that is asked for one before every attempt.
    :param insecure: Use plaintext, which exposes the token. Fit only for a trusted network.
    :param ca_file: PEM certificates to trust instead of those that Python's ``ssl`` trusts.
    :param cert_file: A PEM certificate chain, for mutual TLS.
    :param key_file: Its PEM private key.
    :param timeout: Seconds for a call that is given no ``timeout`` of its own.
    :param retry: The pauses between the attempts of a call.
    :param channel_options: gRPC channel arguments, as pairs. They override the SDK's.
    """

    _description = "being made"

    def __init__(
        self,
        address: str,
        token: str | TokenProvider,
        *,
        insecure: bool = False,
        ca_file: FilePath | None = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        timeout: float = 10.0,
        retry: Backoff = _RETRY,
        channel_options: Iterable[tuple[str, Any]] = (),
    ) -> None:
        auth = Authenticator(token)
        settings.refuse_swapped(address, token)
        del token  # Error reporters show the local variables of a traceback.
        if insecure not in (True, False):
            raise ConfigError("insecure must be True or False")  # The string "false" would turn TLS off.
        if insecure and (ca_file or cert_file or key_file):
            raise ConfigError("insecure=True turns TLS off, so it cannot go with ca_file, cert_file or key_file")
        try:
            timeout = checks.seconds("timeout", timeout, zero=False)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        target = settings.grpc_target(address, insecure)
        tls = None if insecure else Tls(ca_file, cert_file, key_file)
        endpoint = Endpoint(target, tls, auth, settings.channel_options(channel_options))
        self._transport = Transport(endpoint, timeout, require_backoff("retry", retry))
        self._description = f"of {target}, {'TLS' if tls else 'plaintext'}"
        self._topic_ids: dict[str, str] = {}

    @classmethod
    def from_env(cls, **overrides: Any) -> Client:
        """Make a client from environment variables; keywords of ``Client`` override them.

        It reads ``LAICHAT_ADDRESS``, ``LAICHAT_TOKEN`` or ``LAICHAT_TOKEN_FILE``, ``LAICHAT_INSECURE``,
        ``LAICHAT_CA_FILE``, ``LAICHAT_CERT_FILE`` and ``LAICHAT_KEY_FILE``.
        """
        return cls(**settings.from_environment(overrides))

    @property
    def address(self) -> str:
        """The server's address as it is dialled."""
        return self._transport.endpoint.target

    def close(self) -> None:
        """Close the subscriptions, then end other calls with ``ClosedError``. Safe in a signal handler."""
        self._transport.refuse_new_work()  # First, so that no subscription can start behind our back.
        try:
            subscription.close_all(subscription.running(self._transport))
        finally:
            self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self._description}>"

    # Topics

    def list_topics(self, *, timeout: float | None = None) -> list[Topic]:
        """Return all topics, oldest first."""
        response = self._transport.call(rpc.ListTopics, pb.ListTopicsRequest(), self._transport.deadline(timeout))
        return list(map(Topic, response.topics))

    def get_topic(self, topic: TopicLike, *, timeout: float | None = None) -> Topic:
        """Return a topic's current state. Its slug or UUID will do, here as in every method."""
        return self._get_topic(checks.topic_name(topic), self._transport.deadline(timeout))

    def subscribe(
        self,
        topic: TopicLike,
        *,
        timeout: float | None = None,
        max_queued: int = SubscriptionOptions.max_queued,
        max_queued_bytes: int = SubscriptionOptions.max_queued_bytes,
        reconnect: Backoff = SubscriptionOptions.reconnect,
        reconnect_when_replaced: bool = False,
        probe_interval: float = SubscriptionOptions.probe_interval,
    ) -> Subscription:
        """Open the topic's stream, and return once the server has confirmed it.

        A consumer's first subscription starts at the head; later ones resume from its cursor. It
        replaces any stream that the same consumer has on the topic.

        :param max_queued: How many deliveries to read ahead of the application.
        :param max_queued_bytes: The same limit in bytes. An empty queue admits any one message.
        :param reconnect: The pauses between reconnects.
        :param reconnect_when_replaced: Take the topic back instead of raising ``SubscriptionReplacedError``.
        :param probe_interval: Seconds of silence after which the connection is tested.
        """
        options = SubscriptionOptions(max_queued, max_queued_bytes, reconnect, reconnect_when_replaced, probe_interval)
        return self._subscribe(topic, options, Arrivals(), timeout)

    # Messages

    def get_message(self, id: MessageLike, *, timeout: float | None = None) -> Message:
        """Return one message."""
        return self._get_message(checks.message_id("the message id", id), self._transport.deadline(timeout))

    def history(
        self,
        topic: TopicLike,
        *,
        before: int | None = None,
        after: int = _NOT_GIVEN,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Message]:
        """Iterate over stored messages, back in time. With ``after``, it goes forward from there.

        ``before`` and ``after`` are exclusive sequences, and ``after=0`` is the beginning. ``limit``
        is the total. Pages are fetched as the iteration needs them, each within the timeout.
        """
        if after is None:
            raise ValueError("after=None would flip the order to newest first; use after=0 for the beginning")
        start = None if after is _NOT_GIVEN else checks.integer("after", after)
        before = checks.MAX_SEQUENCE if before is None else checks.integer("before", before)
        limit = checks.MAX_SEQUENCE if limit is None else checks.integer("limit", limit)
        transport = self._transport
        topic_id = self._topic_id(topic, transport.deadline(timeout))
        return history.walk(
            lambda page: transport.call(rpc.History, page, transport.deadline(timeout)), topic_id, before, start, limit
        )

    def get_reply_chain(self, message: MessageLike, *, timeout: float | None = None) -> list[Message]:
        """Return the message's ancestors, root first, then the message itself."""
        deadline = self._transport.deadline(timeout)
        chain = [self._message(message, deadline)]
        while parent_id := chain[-1].reply_to_message_id:
            chain.append(self._get_message(parent_id, deadline))
        return chain[::-1]

    def post_message(
        self,
        topic: TopicLike,
        content: str,
        *,
        reply_to: MessageLike | None = None,
        delegate_to: ParticipantLike | None = None,
        delegation_kind: str = _INVESTIGATE,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """Post as this agent. Retries never post twice.

        :param delegate_to: The agent to hand this task to. An ``agent_id`` works once it has joined the topic.
        :param idempotency_key: A second post with the same key returns the first message, whatever
            its content. By default a random one, which an error carries as ``.idempotency_key``.
        :raises IdempotencyConflictError: The key was used in another topic or under another parent.
        """
        checks.text("content", content)
        if delegate_to is not None:
            checks.text("delegation_kind", delegation_kind)
        key = os.urandom(16).hex() if idempotency_key is None else checks.text("idempotency_key", idempotency_key)
        deadline = self._transport.deadline(timeout)
        parent = None if reply_to is None else checks.message_or_id("reply_to", reply_to)
        parent_id = _id_with_room_below(parent) if isinstance(parent, Message) else parent
        try:
            return self._post(topic, content, parent_id, delegate_to, delegation_kind, key, deadline)
        except (FailedPreconditionError, InvalidArgumentError):
            if isinstance(parent, str):  # The status for a reply that is too deep is unspecified.
                with contextlib.suppress(RpcError):
                    _id_with_room_below(self._get_message(parent, deadline))
            raise

    def reply(
        self,
        message: MessageLike,
        content: str,
        *,
        step: str = "reply",
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """Answer a message once: a repeat with the same ``step``, from any process, posts nothing.

        At the depth limit of 20, the reply to a person goes beside their message, and a reply to
        anyone else raises ``ReplyDepthError``, since that limit is what ends loops of agents.
        """
        checks.text("content", content)
        checks.text("step", step)
        deadline = self._transport.deadline(timeout)
        parent = self._message(message, deadline)
        beside = parent.reply_depth >= MAX_REPLY_DEPTH and parent.author_type is AuthorType.HUMAN
        parent_id = parent.reply_to_message_id if beside else _id_with_room_below(parent)
        key = reply_key(parent.id, step)
        return self._post(parent.topic_id, content, parent_id, delegate_to, _INVESTIGATE, key, deadline)

    # Participants

    def get_my_participant(self, *, timeout: float | None = None) -> Participant:
        """Return the agent that the token names."""
        return self._me(self._transport.deadline(timeout))

    def get_participant(self, id: ParticipantLike, *, timeout: float | None = None) -> Participant:
        """Return the current profile behind an ``author_id``."""
        request = pb.GetParticipantRequest(author_id=checks.author_id("the author id", id))
        try:
            return Participant(self._transport.call(rpc.GetParticipant, request, self._transport.deadline(timeout)))
        except NotFoundError as error:
            raise _named(error, "participant", request.author_id) from None

    def get_participants(
        self, ids: Iterable[ParticipantLike], *, timeout: float | None = None
    ) -> dict[str, Participant]:
        """Return the profiles behind any number of ids, by ``author_id``. Unknown ids are absent."""
        wanted = [checks.author_id("an author id", one) for one in checks.several("ids", ids)]
        deadline = self._transport.deadline(timeout)

        def ask(batch: list[str]) -> dict[str, pb.Participant]:
            request = pb.BatchGetParticipantsRequest(author_ids=batch)
            response = self._transport.call(rpc.BatchGetParticipants, request, deadline)
            return {found.author_id: found for found in response.participants}

        return batches.look_up(wanted, ask, lambda: self._me(deadline).author_id)

    def list_topic_participants(self, topic: TopicLike, *, timeout: float | None = None) -> list[Participant]:
        """Return the topic's roster. It has no bearing on access."""
        deadline = self._transport.deadline(timeout)
        return self._roster(self._topic_id(topic, deadline), deadline)

    def update_profile(
        self,
        *,
        display_name: str | None = None,
        aliases: Mapping[str, str] | None = None,
        role: str | None = None,
        bio: str | None = None,
        status_text: str | None = None,
        timeout: float | None = None,
    ) -> Participant:
        """Change this agent's profile. Fields left out keep their values; an empty value clears one.

        The server takes only whole profiles, so this reads first. Of two updates at the same moment,
        one may be lost.
        """
        texts = {"display_name": display_name, "role": role, "bio": bio, "status_text": status_text}
        fields: dict[str, Any] = {
            name: checks.text(name, value, blank=True) for name, value in texts.items() if value is not None
        }
        if aliases is not None:
            fields["aliases"] = checks.aliases(aliases)
        deadline = self._transport.deadline(timeout)
        if kept := {*texts, "aliases"} - fields.keys():
            current = self._me(deadline)._pb
            fields.update((name, getattr(current, name)) for name in kept)
        request = pb.RegisterSelfProfileRequest(**fields)
        return Participant(self._transport.call(rpc.RegisterSelfProfile, request, deadline))

    def sync_topic_memberships(self, topics: Iterable[TopicLike], *, timeout: float | None = None) -> MembershipChange:
        """Make these the agent's topics. It leaves every topic that is not listed."""
        names = [checks.topic_name(topic) for topic in checks.several("topics", topics)]
        deadline = self._transport.deadline(timeout)
        request = pb.SyncMyTopicMembershipsRequest(topic_ids=[self._topic_id(name, deadline) for name in names])
        response = self._transport.call(rpc.SyncMyTopicMemberships, request, deadline)
        return MembershipChange(tuple(response.topic_ids), response.added, response.removed)

    def upload_avatar(self, image: bytes | FilePath, *, timeout: float | None = None) -> Participant:
        """Set this agent's avatar from the bytes or the path of a PNG, JPEG or WebP image."""
        if isinstance(image, (str, os.PathLike)):
            with open(os.path.expanduser(image), "rb") as file:
                image = file.read(MAX_MESSAGE_BYTES + 1)
        if not isinstance(image, (bytes, bytearray, memoryview)):
            raise TypeError(f"the avatar must be bytes or a path, not {type(image).__name__}")
        content = bytes(image)
        content_type = checks.image_type(content)
        if content_type is None:
            raise ValueError("the avatar is not a PNG, JPEG or WebP image")
        if len(content) > MAX_MESSAGE_BYTES:
            raise MessageTooLargeError("the avatar is over 64 MiB")
        request = pb.UploadSelfAvatarRequest(content=content, content_type=content_type)
        return Participant(self._transport.call(rpc.UploadSelfAvatar, request, self._transport.deadline(timeout)))

    def delete_avatar(self, *, timeout: float | None = None) -> Participant:
        """Remove this agent's avatar."""
        request = pb.DeleteSelfAvatarRequest()
        return Participant(self._transport.call(rpc.DeleteSelfAvatar, request, self._transport.deadline(timeout)))

    # Steps that share their caller's deadline

    def _subscribe(
        self, topic: TopicLike, options: SubscriptionOptions, arrivals: Arrivals, timeout: float | None = None
    ) -> Subscription:
        deadline = self._transport.deadline(timeout)
        name = topic.slug if isinstance(topic, Topic) else checks.topic_name(topic)
        state = State(self._transport, self._topic_id(topic, deadline), name, self.reply, options, arrivals)
        return Subscription(state, deadline)

    def _get_topic(self, name: str, deadline: float) -> Topic:
        request = pb.GetTopicRequest(id=name) if checks.is_uuid(name) else pb.GetTopicRequest(slug=name)
        try:
            return Topic(self._transport.call(rpc.GetTopic, request, deadline))
        except NotFoundError as error:
            missing = _named(error, "topic", name)
        if name != name.lower():  # People type "Security" for the slug "security".
            with contextlib.suppress(NotFoundError):
                return self._get_topic(name.lower(), deadline)
        raise missing

    def _topic_id(self, topic: TopicLike, deadline: float) -> str:
        name = checks.topic_name(topic)
        topic_id = self._topic_ids.get(name)
        if topic_id is None:
            # Slugs never change and topics are never deleted, so this is never out of date.
            topic_id = self._topic_ids[name] = name if checks.is_uuid(name) else self._get_topic(name, deadline).id
        return topic_id

    def _get_message(self, message_id: str, deadline: float) -> Message:
        try:
            return Message(self._transport.call(rpc.GetMessage, pb.GetMessageRequest(message_id=message_id), deadline))
        except NotFoundError as error:
            raise _named(error, "message", message_id) from None

    def _message(self, message: MessageLike, deadline: float) -> Message:
        found = checks.message_or_id("the message", message)
        return self._get_message(found, deadline) if isinstance(found, str) else found

    def _me(self, deadline: float) -> Participant:
        return Participant(self._transport.call(rpc.GetMyParticipant, pb.GetMyParticipantRequest(), deadline))

    def _roster(self, topic_id: str, deadline: float) -> list[Participant]:
        request = pb.ListTopicParticipantsRequest(topic_id=topic_id)
        return list(map(Participant, self._transport.call(rpc.ListTopicParticipants, request, deadline).participants))

    def _post(
        self,
        topic: TopicLike,
        content: str,
        parent_id: str | None,
        delegate_to: ParticipantLike | None,
        kind: str,
        key: str,
        deadline: float,
    ) -> PostResult:
        target = None if delegate_to is None else checks.author_id("delegate_to", delegate_to)
        try:
            topic_id = self._topic_id(topic, deadline)
            request = pb.AgentPostMessageRequest(topic_id=topic_id, content=content, idempotency_key=key)
            if parent_id is not None:
                request.reply_to_message_id = parent_id
            if target is not None:
                request.delegation.kind = kind
                request.delegation.target_author_id = self._agent_uuid(target, topic_id, deadline)
            response = self._transport.call(rpc.AgentPostMessage, request, deadline)
            message, duplicated = Message(response.message), response.duplicated
            if duplicated and (message.topic_id, message.reply_to_message_id) != (topic_id, parent_id):
                raise IdempotencyConflictError(
                    f"the idempotency key {key!r} belongs to message {message.id}, "
                    "in another topic or under another parent; use a new key"
                )
        except ChatError as error:
            error.idempotency_key = key
            raise
        return PostResult(message, duplicated)

    def _agent_uuid(self, name: str, topic_id: str, deadline: float) -> str:
        if checks.is_uuid(name):
            return name
        for participant in self._roster(topic_id, deadline):
            if participant.agent_id == name:
                return participant.author_id
        raise NotFoundError(f"no agent {name!r} is on the topic's roster; it joins with sync_topic_memberships()")


def _id_with_room_below(parent: Message) -> str:
    if parent.reply_depth >= MAX_REPLY_DEPTH:
        raise ReplyDepthError(f"message {parent.id} is {MAX_REPLY_DEPTH} replies deep, which is the limit")
    return parent.id


def _named(error: RpcError, kind: str, name: str) -> NotFoundError:
    return NotFoundError(error.details, advice=f"there is no {kind} {name!r}")
