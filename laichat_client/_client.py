"""The blocking facade."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from . import _arguments as checks
from ._arguments import NOT_GIVEN, FilePath, MessageLike, ParticipantLike, TopicLike
from ._calls import context, periods, posting, replies, surroundings
from ._calls.attempt import Attempt, open_scope
from ._calls.posting import INVESTIGATE
from ._calls.service import Service
from ._proto import chat_pb2 as pb
from ._proto import rpc
from ._subscription import (
    ALL_TOPICS,
    AllTopics,
    Position,
    Subscription,
    SubscriptionGroup,
    SubscriptionOptions,
    close_client,
    subscribe,
)
from ._transport import settings
from ._transport.auth import TokenProvider, hide_locals
from ._transport.backoff import Backoff, require_backoff
from ._transport.connection import MAX_MESSAGE_BYTES
from ._transport.transport import Transport
from .errors import MessageTooLargeError, NotFoundError
from .models import MembershipChange, Message, Participant, PostResult, Topic

_TIMEOUT = 10.0
_RETRY = Backoff(initial=0.05, maximum=1.0)


class Client:
    """Talks to one l-ai-chat service as the agent that the token names.

    Making a client touches no network. One client serves all threads, and forked children too. Each
    call blocks until it succeeds, fails for good, or reaches its timeout, retries included; it then
    raises a ``ChatError``. A bad argument raises ``TypeError`` or ``ValueError`` before anything is sent.
    In an agent's handler, a post that is given no ``timeout`` waits out an outage, as ``Delivery.reply`` does.

    :param address: ``host:port`` or ``https://host``; the port defaults to 443. For a loopback
        address, ``http://`` means plaintext.
    :param token: A string, or a function that is asked for one before every try.
    :param insecure: Use plaintext, which exposes the token. Fit only for a trusted network.
    :param ca_file: PEM certificates to trust instead of those that Python's ``ssl`` trusts.
    :param cert_file: A PEM certificate chain, for mutual TLS.
    :param key_file: Its PEM private key.
    :param timeout: Seconds for a call that is given no ``timeout`` of its own.
    :param retry: The pauses between the tries of a call.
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
        timeout: float = _TIMEOUT,
        retry: Backoff = _RETRY,
        channel_options: Iterable[tuple[str, Any]] = (),
    ) -> None:
        endpoint = settings.make_endpoint(address, token, insecure, (ca_file, cert_file, key_file), channel_options)
        self._transport = Transport(endpoint, settings.default_timeout(timeout), require_backoff("retry", retry))
        self._service = Service(self._transport)

    @classmethod
    @hide_locals
    def from_env(
        cls,
        *,
        address: str = NOT_GIVEN,
        token: str | TokenProvider = NOT_GIVEN,
        insecure: bool = NOT_GIVEN,
        ca_file: FilePath | None = NOT_GIVEN,
        cert_file: FilePath | None = NOT_GIVEN,
        key_file: FilePath | None = NOT_GIVEN,
        timeout: float = _TIMEOUT,
        retry: Backoff = _RETRY,
        channel_options: Iterable[tuple[str, Any]] = (),
    ) -> Client:
        """Make a client from environment variables; keywords of ``Client`` override them.

        It reads ``LAICHAT_ADDRESS``, ``LAICHAT_TOKEN`` or ``LAICHAT_TOKEN_FILE``, ``LAICHAT_INSECURE``,
        ``LAICHAT_CA_FILE``, ``LAICHAT_CERT_FILE`` and ``LAICHAT_KEY_FILE``.
        """
        keywords = {
            "address": address,
            "token": token,
            "insecure": insecure,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
        }
        given = {name: value for name, value in keywords.items() if value is not NOT_GIVEN}
        return cls(**settings.from_environment(given), timeout=timeout, retry=retry, channel_options=channel_options)

    @property
    def address(self) -> str:
        """The server's address as it is dialled."""
        return self._transport.endpoint.target

    def close(self) -> None:
        """Close the subscriptions, then end other calls with ``ClosedError``. Safe in a signal handler."""
        close_client(self._transport)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Client holds a token, so it cannot be pickled or copied; make one in each process")

    def __repr__(self) -> str:
        if not hasattr(self, "_transport"):  # Error reporters show a client whose constructor has failed.
            return "<Client>"
        return f"<Client of {self.address}, {'TLS' if self._transport.endpoint.tls else 'plaintext'}>"

    # Topics

    def list_topics(self, *, timeout: float | None = None) -> list[Topic]:
        """Return all topics, oldest first."""
        return self._service.list_topics(self._transport.scope(timeout))

    def get_topic(self, topic: TopicLike, *, timeout: float | None = None) -> Topic:
        """Return a topic's current state. Its slug or UUID will do, here as in every method."""
        return self._service.get_topic(checks.topic_name(topic), self._transport.scope(timeout))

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

        A consumer's first subscription starts at the newest message; later ones resume from its cursor. It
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
        return Subscription(subscribe(self._service, options, [topic], timeout))

    def subscribe_many(
        self,
        topics: Iterable[TopicLike] | AllTopics,
        *,
        after: Position = NOT_GIVEN,
        remember_marks: bool = False,
        timeout: float | None = None,
        max_queued: int = SubscriptionOptions.max_queued,
        max_queued_bytes: int = SubscriptionOptions.max_queued_bytes,
        reconnect: Backoff = SubscriptionOptions.reconnect,
        reconnect_when_replaced: bool = False,
        probe_interval: float = SubscriptionOptions.probe_interval,
    ) -> SubscriptionGroup:
        """Subscribe to several topics at once, with the keywords of ``subscribe``.

        ``ALL_TOPICS`` takes every topic, and within about five seconds each new one, from its first
        message. Only ``after=``, a function or 0, guarantees those first messages through a restart.
        The topics share ``max_queued_bytes``. If one cannot be subscribed to, none stays subscribed.
        """
        options = SubscriptionOptions(
            after, remember_marks, max_queued, max_queued_bytes, reconnect, reconnect_when_replaced, probe_interval
        )
        options.check_for_group()
        return SubscriptionGroup(subscribe(self._service, options, topic_list(topics), timeout))

    # Messages

    def get_message(self, id: MessageLike, *, timeout: float | None = None) -> Message:
        """Return one message."""
        return self._service.get_message(checks.message_id("the message id", id), self._transport.scope(timeout))

    def history(
        self,
        topic: TopicLike,
        *,
        before: int | None = None,
        after: int = NOT_GIVEN,
        since: datetime = NOT_GIVEN,
        until: datetime | None = None,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Message]:
        """Iterate over stored messages, newest first, or oldest first if you pass ``after`` or ``since``.

        A message must be within all the bounds that you give. Pages are fetched as the iteration needs
        them, each within the timeout.

        :param before: Only messages with a lower sequence.
        :param after: Only messages with a higher sequence. 0 is the beginning.
        :param since: Only messages from this time on. It needs a time zone.
        :param until: Only messages before this time. It needs a time zone. The search by time is exact
            unless a message is over five minutes older than one with a lower sequence.
        :param limit: The most messages to return in all.
        """
        if after is None or since is None:
            name = "after" if after is None else "since"
            raise ValueError(f"{name}=None would flip the order to newest first; use after=0 for the beginning")
        start = None if after is NOT_GIVEN else checks.sequence("after", after, "for a time, use since=")
        if before is None:
            before = checks.MAX_SEQUENCE
        before = checks.sequence("before", before, "for a time, use until=")
        period = periods.Period(
            since=None if since is NOT_GIVEN else periods.check_time("since", since, "after"),
            until=None if until is None else periods.check_time("until", until, "before"),
        )
        limit = checks.MAX_SEQUENCE if limit is None else checks.integer("limit", limit)
        topic_id = self._service.topic_id(topic, self._transport.scope(timeout))
        walk = partial(self._service.history, topic_id, lambda: self._transport.scope(timeout))
        if period.since or period.until:
            return periods.messages_in(period, walk, before=before, after=start, limit=limit)
        return walk(before=before, after=start, limit=limit)

    def get_reply_chain(self, message: MessageLike, *, timeout: float | None = None) -> list[Message]:
        """Return the message's ancestors, root first, then the message itself."""
        scope = self._transport.scope(timeout)
        found = self._service.message(message, scope)
        return [*surroundings.ancestors(self._service, found, scope), found]

    def get_context(
        self, message: MessageLike, recent: int = 20, *, timeout: float | None = None
    ) -> list[tuple[Message, Participant]]:
        """Return what a model needs to answer a message, as pairs of a message and its author.

        These are its ancestors, the ``recent`` messages before it in its topic and as many in its
        conversation, and the answers that this agent has since given to any of those. They come oldest
        first and each once, and the message itself is last. An unknown author gets a stub with only an
        id and a type.
        """
        recent = checks.integer("recent", recent)
        scope = self._transport.scope(timeout)
        return context.with_authors(self._service, self._service.message(message, scope), recent, scope)

    def wait_for_reply(
        self, message: MessageLike, *, timeout: float, when: Callable[[Message], object] | None = None
    ) -> Message | None:
        """Return the first direct reply that passes ``when``, or ``None`` after ``timeout`` seconds.

        For a delegation only its target's replies count; otherwise all but this agent's own. A progress note
        or a reply that delegates never counts. A long reply is returned whole, once its last part is there.

        This polls history and never subscribes, so it works in a web worker and finds a reply that came long
        ago. It keeps polling through an outage. If it could not read all that was posted in time, it raises
        instead of returning ``None``.
        """
        replies.check_when(when)
        timeout = checks.seconds("timeout", timeout)
        question = checks.message_or_id("the message", message)
        with open_scope(self._service, Attempt.current(self._service), timeout) as scope:
            return replies.Waiter(self._service, scope, scope.deadline).wait_for_one(question, when)

    def post_message(
        self,
        topic: TopicLike,
        content: str,
        *,
        reply_to: MessageLike | None = None,
        delegate_to: ParticipantLike | None = None,
        delegation_kind: str = INVESTIGATE,
        idempotency_key: str | None = None,
        split: bool = False,
        timeout: float | None = None,
    ) -> PostResult:
        """Post as this agent. Retries never post twice.

        :param delegate_to: The agent to hand this task to. An ``agent_id`` works once it has joined the topic.
        :param idempotency_key: A second post with the same key returns the first message, whatever
            its content. By default a random one, which an error carries as ``.idempotency_key``.
        :param split: Treat the text as ``reply`` does, and post it in parts if the server finds it too long.
            Otherwise it is one message or an error, which a program that reads the topic may count on.
        :raises IdempotencyConflictError: The key was used in another topic or under another parent.
        """
        check_text = checks.repaired_text if checks.flag("split", split) else checks.text
        content = check_text("content", content)
        if delegate_to is not None:
            if split:
                raise ValueError("a task is never split, so split=True cannot go with delegate_to")
            checks.text("delegation_kind", delegation_kind)
        key = os.urandom(16).hex() if idempotency_key is None else checks.text("idempotency_key", idempotency_key)
        parent = None if reply_to is None else checks.message_or_id("reply_to", reply_to)
        attempt = Attempt.current(self._service)
        with open_scope(self._service, attempt, timeout, stop_grace=self._stop_grace(timeout)) as scope:
            result = posting.post_message(
                self._service,
                topic,
                content,
                scope,
                key=key,
                parent=parent,
                delegate_to=delegate_to,
                kind=delegation_kind,
                split=split,
            )
        if attempt and parent is not None and delegate_to is None:
            attempt.count_reply(checks.message_id("reply_to", parent), result.message.id)
        return result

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

        A text that the server finds too long is posted in up to 50 parts, unless it is a task. The result's
        message then has the first part's id and the whole text. The timeout applies to each part. NUL and half
        an emoji become U+FFFD.
        """
        content = checks.repaired_text("content", content)
        checks.text("step", step)
        parent_id = checks.message_id("the message", message)
        attempt = Attempt.current(self._service)
        if attempt and delegate_to is None:
            attempt.check_step(parent_id, step)
        with open_scope(self._service, attempt, timeout, stop_grace=self._stop_grace(timeout)) as scope:
            result = posting.reply(
                self._service, self._service.message(message, scope), content, step, delegate_to, scope
            )
        if attempt and delegate_to is None:
            attempt.count_reply(parent_id, result.message.id)
        return result

    def _stop_grace(self, timeout: float | None) -> float:
        """An agent's stop leaves the client's posts their whole timeout."""
        return self._transport.timeout if timeout is None else timeout

    # Participants

    def get_my_participant(self, *, timeout: float | None = None) -> Participant:
        """Return the agent that the token names."""
        return self._service.me(self._transport.scope(timeout))

    def get_participant(self, id: ParticipantLike, *, timeout: float | None = None) -> Participant:
        """Return the current profile behind an ``author_id``."""
        return self._service.participant(checks.author_id("the author id", id), self._transport.scope(timeout))

    def get_participants(
        self, ids: Iterable[ParticipantLike], *, timeout: float | None = None
    ) -> dict[str, Participant]:
        """Return the profiles behind any number of ids, by ``author_id``. Unknown ids are absent."""
        wanted = [checks.author_id("an author id", one) for one in checks.several("ids", ids)]
        return self._service.participants(wanted, self._transport.scope(timeout))

    def list_topic_participants(self, topic: TopicLike, *, timeout: float | None = None) -> list[Participant]:
        """Return the topic's roster. It has no bearing on access."""
        scope = self._transport.scope(timeout)
        return self._service.roster(self._service.topic_id(topic, scope), scope)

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
        scope = self._transport.scope(timeout)
        if kept := {*texts, "aliases"} - fields.keys():
            with contextlib.suppress(NotFoundError):  # An agent without a profile has nothing to keep.
                current = self._service.me(scope).to_dict()
                fields.update({name: current[name] for name in kept})
        request = pb.RegisterSelfProfileRequest(**fields)
        return Participant(self._transport.call(rpc.RegisterSelfProfile, request, scope))

    def sync_topic_memberships(self, topics: Iterable[TopicLike], *, timeout: float | None = None) -> MembershipChange:
        """Make these the agent's topics. It leaves every topic that is not listed."""
        names = [checks.topic_name(topic) for topic in checks.several("topics", topics)]
        scope = self._transport.scope(timeout)
        return self._service.sync_memberships([self._service.topic_id(name, scope) for name in names], scope)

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
        return Participant(self._transport.call(rpc.UploadSelfAvatar, request, self._transport.scope(timeout)))

    def delete_avatar(self, *, timeout: float | None = None) -> Participant:
        """Remove this agent's avatar."""
        request = pb.DeleteSelfAvatarRequest()
        return Participant(self._transport.call(rpc.DeleteSelfAvatar, request, self._transport.scope(timeout)))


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
