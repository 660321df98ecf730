"""The blocking facade."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from .._calls import context, replies
from .._calls.service import INVESTIGATE, Service, check_reply_depth, not_found
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._subscription import (
    ALL_TOPICS,
    AllTopics,
    Engine,
    Position,
    Subscription,
    SubscriptionGroup,
    SubscriptionOptions,
    close_all,
    running,
)
from .._transport import checks, settings
from .._transport.auth import TokenProvider, hide_locals
from .._transport.backoff import Backoff, require_backoff
from .._transport.checks import NOT_GIVEN, FilePath, MessageLike, ParticipantLike, TopicLike
from .._transport.connection import MAX_MESSAGE_BYTES
from .._transport.transport import Transport
from ..errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    RpcError,
)
from ..models import MembershipChange, Message, Participant, PostResult, Topic
from .delivery_calls import DeliveryCalls, client_session

_RETRY = Backoff(initial=0.05, maximum=1.0)


class Client:
    """Talks to one l-ai-chat service as the agent that the token names.

    Making a client touches no network. One client serves all threads, and forked children too. Each
    call blocks until it succeeds, fails for good, or reaches its timeout, retries included; it then
    raises a ``ChatError``. A bad argument raises ``TypeError`` or ``ValueError`` before anything is sent.

    :param address: ``host:port`` or ``https://host``; the port defaults to 443. For a loopback
        address, ``http://`` means plaintext.
    :param token: A string, or a function that is asked for one before every attempt.
    :param insecure: Use plaintext, which exposes the token. Fit only for a trusted network.
    :param ca_file: PEM certificates to trust instead of those that Python's ``ssl`` trusts.
    :param cert_file: A PEM certificate chain, for mutual TLS.
    :param key_file: Its PEM private key.
    :param timeout: Seconds for a call that is given no ``timeout`` of its own.
    :param retry: The pauses between the attempts of a call.
    :param channel_options: gRPC channel arguments, as pairs. They override the SDK's.
    """

    @hide_locals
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
        endpoint = settings.make_endpoint(address, token, insecure, (ca_file, cert_file, key_file), channel_options)
        self._transport = Transport(endpoint, settings.default_timeout(timeout), require_backoff("retry", retry))
        self._service = Service(self._transport)

    @classmethod
    @hide_locals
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
        self._transport.closed = True  # First, so that no further subscription can start.
        try:
            close_all(running(self._transport))
        finally:
            self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_transport"):  # Error reporters show a client whose constructor has failed.
            return "<Client>"
        return f"<Client of {self.address}, {'TLS' if self._transport.endpoint.tls else 'plaintext'}>"

    # Topics

    def list_topics(self, *, timeout: float | None = None) -> list[Topic]:
        """Return all topics, oldest first."""
        return self._service.list_topics(self._transport.deadline(timeout))

    def get_topic(self, topic: TopicLike, *, timeout: float | None = None) -> Topic:
        """Return a topic's current state. Its slug or UUID will do, here as in every method."""
        return self._service.get_topic(checks.topic_name(topic), self._transport.deadline(timeout))

    def subscribe(
        self,
        topic: TopicLike,
        *,
        after: Position = NOT_GIVEN,
        remember_marks: bool = False,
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

        :param after: Start after this position instead: a sequence, or a function from the ``Topic`` to one.
            0 is the beginning. It implies ``remember_marks``.
        :param remember_marks: Let a mark count after a reconnect too, and do not hand that message out again.
        :param max_queued: How many deliveries of a topic to read ahead of the application.
        :param max_queued_bytes: The same limit in bytes. An empty queue admits any one message.
        :param reconnect: The pauses between reconnects.
        :param reconnect_when_replaced: Take the topic back instead of raising ``SubscriptionReplacedError``.
        :param probe_interval: Seconds of silence after which the stream is tested.
        """
        options = SubscriptionOptions(
            after, remember_marks, max_queued, max_queued_bytes, reconnect, reconnect_when_replaced, probe_interval
        )
        return Subscription(open_engine(new_engine(self._service, options), self._service, [topic], timeout))

    def subscribe_many(
        self, topics: Iterable[TopicLike] | AllTopics, *, timeout: float | None = None, **options: Any
    ) -> SubscriptionGroup:
        """Subscribe to several topics at once, with the keywords of ``subscribe``.

        ``ALL_TOPICS`` takes every topic, and within about five seconds each new one, from its first
        message. Only ``after=``, a function or 0, guarantees those first messages through a restart.
        The topics share ``max_queued_bytes``. If one cannot be subscribed to, none stays subscribed.
        """
        engine = new_engine(self._service, SubscriptionOptions.for_group("subscribe_many", options))
        return SubscriptionGroup(open_engine(engine, self._service, topic_list(topics), timeout))

    # Messages

    def get_message(self, id: MessageLike, *, timeout: float | None = None) -> Message:
        """Return one message."""
        return self._service.get_message(checks.message_id("the message id", id), self._transport.deadline(timeout))

    def history(
        self,
        topic: TopicLike,
        *,
        before: int | None = None,
        after: int = NOT_GIVEN,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Message]:
        """Iterate over stored messages, newest first, or oldest first if you pass ``after``.

        ``before`` and ``after`` are exclusive sequences, and ``after=0`` is the beginning. ``limit``
        is the total. Pages are fetched as the iteration needs them, each within the timeout.
        """
        if after is None:
            raise ValueError("after=None would flip the order to newest first; use after=0 for the beginning")
        start = None if after is NOT_GIVEN else checks.integer("after", after)
        before = checks.MAX_SEQUENCE if before is None else checks.integer("before", before)
        limit = checks.MAX_SEQUENCE if limit is None else checks.integer("limit", limit)
        topic_id = self._service.topic_id(topic, self._transport.deadline(timeout))
        return self._service.history(
            topic_id, lambda: self._transport.deadline(timeout), before=before, after=start, limit=limit
        )

    def get_reply_chain(self, message: MessageLike, *, timeout: float | None = None) -> list[Message]:
        """Return the message's ancestors, root first, then the message itself."""
        deadline = self._transport.deadline(timeout)
        return context.reply_chain(self._service, self._service.message(message, deadline), deadline)

    def get_context(
        self, message: MessageLike, recent: int = 20, *, timeout: float | None = None
    ) -> list[tuple[Message, Participant]]:
        """Return what a model needs to answer a message, as pairs of a message and its author.

        These are its ancestors, the ``recent`` messages before it in its topic, and the message itself:
        oldest first, and each once. An unknown author gets a stub with only an id and a type.
        """
        recent, deadline = checks.integer("recent", recent), self._transport.deadline(timeout)
        return context.with_authors(self._service, self._service.message(message, deadline), recent, deadline)

    def wait_for_reply(
        self, message: MessageLike, *, timeout: float, when: Callable[[Message], object] | None = None
    ) -> Message | None:
        """Return the first direct reply that passes ``when``, or ``None`` after ``timeout`` seconds.

        For a delegation only its target's replies count; otherwise all but this agent's own. A reply that
        delegates never counts. This polls history and never subscribes, so it works in a web worker and
        finds a reply that came long ago. It keeps polling through an outage, but raises if the last poll failed.
        """
        replies.check_when(when)
        deadline = self._transport.deadline(checks.seconds("timeout", timeout))
        question = checks.message_or_id("the message", message)
        with client_session.get()(self._service) as service:
            return replies.wait_for_one(service, question, deadline, when)

    def post_message(
        self,
        topic: TopicLike,
        content: str,
        *,
        reply_to: MessageLike | None = None,
        delegate_to: ParticipantLike | None = None,
        delegation_kind: str = INVESTIGATE,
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
        parent_id = check_reply_depth(parent).id if isinstance(parent, Message) else parent
        try:
            with client_session.get()(self._service):
                return self._service.post(topic, content, parent_id, delegate_to, delegation_kind, key, deadline)
        except (FailedPreconditionError, InvalidArgumentError):
            if isinstance(parent, str):  # The status for a reply that is too deep is unspecified.
                with contextlib.suppress(RpcError):
                    check_reply_depth(self._service.get_message(parent, deadline))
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

        That holds even if the text differs, which is logged. For comments, of which a message may get
        many, use ``post_message(reply_to=...)``. At the depth limit of 20, the reply to a person goes
        beside their message. A reply to anyone else raises ``ReplyDepthError``, which ends loops of agents.
        """
        checks.text("content", content)
        checks.text("step", step)
        deadline = self._transport.deadline(timeout)
        with client_session.get()(self._service):
            return self._service.reply(self._service.message(message, deadline), content, step, delegate_to, deadline)

    # Participants

    def get_my_participant(self, *, timeout: float | None = None) -> Participant:
        """Return the agent that the token names."""
        return self._service.me(self._transport.deadline(timeout))

    def get_participant(self, id: ParticipantLike, *, timeout: float | None = None) -> Participant:
        """Return the current profile behind an ``author_id``."""
        request = pb.GetParticipantRequest(author_id=checks.author_id("the author id", id))
        try:
            return Participant(self._transport.call(rpc.GetParticipant, request, self._transport.deadline(timeout)))
        except NotFoundError as error:
            raise not_found(error, "participant", request.author_id) from None

    def get_participants(
        self, ids: Iterable[ParticipantLike], *, timeout: float | None = None
    ) -> dict[str, Participant]:
        """Return the profiles behind any number of ids, by ``author_id``. Unknown ids are absent."""
        wanted = [checks.author_id("an author id", one) for one in checks.several("ids", ids)]
        return self._service.participants(wanted, self._transport.deadline(timeout))

    def list_topic_participants(self, topic: TopicLike, *, timeout: float | None = None) -> list[Participant]:
        """Return the topic's roster. It has no bearing on access."""
        deadline = self._transport.deadline(timeout)
        return self._service.roster(self._service.topic_id(topic, deadline), deadline)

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
            current = self._service.me(deadline)
            fields.update(
                (name, dict(current.aliases) if name == "aliases" else getattr(current, name)) for name in kept
            )
        request = pb.RegisterSelfProfileRequest(**fields)
        return Participant(self._transport.call(rpc.RegisterSelfProfile, request, deadline))

    def sync_topic_memberships(self, topics: Iterable[TopicLike], *, timeout: float | None = None) -> MembershipChange:
        """Make these the agent's topics. It leaves every topic that is not listed."""
        names = [checks.topic_name(topic) for topic in checks.several("topics", topics)]
        deadline = self._transport.deadline(timeout)
        request = pb.SyncMyTopicMembershipsRequest(topic_ids=[self._service.topic_id(name, deadline) for name in names])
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


def service_of(client: Client) -> Service:
    """Give the layers above the calls behind a client."""
    return client._service  # noqa: SLF001


def topic_list(topics: Iterable[TopicLike] | AllTopics) -> list[TopicLike] | AllTopics:
    if topics is ALL_TOPICS:
        return ALL_TOPICS
    listed = checks.several("topics", topics)
    if not listed:
        raise ValueError("topics is empty; name at least one, or pass ALL_TOPICS")
    for topic in listed:
        checks.topic_name(topic)
    return listed


def new_engine(service: Service, options: SubscriptionOptions) -> Engine:
    return Engine(service.transport, options, partial(DeliveryCalls, service))


def open_engine(
    engine: Engine, service: Service, topics: list[TopicLike] | AllTopics, timeout: float | None = None
) -> Engine:
    """Subscribe, or raise with nothing left running."""
    deadline = service.transport.deadline(timeout)
    try:
        found = service.list_topics(deadline) if topics is ALL_TOPICS else service.find_topics(topics, deadline)
        engine.open(found, deadline, follow_new=topics is ALL_TOPICS)
    except BaseException:
        close_all([engine])
        raise
    return engine
