"""What a test does with the fake: start it, talk as a person, look inside, and break things."""

from __future__ import annotations

import asyncio
import secrets
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import grpc

from .. import _arguments as checks
from .._arguments import FilePath, MessageLike, TopicLike
from .._calls.replies import check_when
from .._client import Client
from .._process import grpc_core
from .._process.clock import monotonic
from .._process.threads import DaemonThreads, in_thread
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._texts.joining import Joiner
from .._transport.backoff import Backoff
from .._transport.tls import read_pem
from ..errors import ClosedError, ConfigError
from ..models import AuthorType, Message, MessageSource, Topic
from .frontend import Frontend
from .service import InMemoryService, Refusal

_Self = TypeVar("_Self", bound="FakeChatServer")


class FakeChatServer:
    """A real gRPC server on loopback that follows the rules of the proto. Any thread may use it.

    It starts when it is made. Close it, or use it as a context manager. A bad argument to any of its
    methods raises ``ValueError`` or ``TypeError``.

    :param port: A fixed port, instead of a free one.
    :param cert_file: With ``key_file``, serve TLS with this PEM certificate.
    :param client_ca_file: Require client certificates that this PEM CA has signed.
    :param max_page: The most messages in a page of history.
    :param max_batch: The most ids in one lookup of participants.
    :param max_content: The most characters in an agent's post. A longer one gets ``INVALID_ARGUMENT``,
        even under a known idempotency key. ``say`` has no limit.
    :ivar address: ``host:port``, for clients in other processes.
    """

    address: str

    def __init__(
        self,
        *,
        port: int = 0,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        client_ca_file: FilePath | None = None,
        max_page: int = 200,
        max_batch: int = 100,
        max_content: int | None = None,
    ) -> None:
        self._service = InMemoryService(
            max_page=checks.integer("max_page", max_page, least=1),
            max_batch=checks.integer("max_batch", max_batch, least=1),
            max_content=None if max_content is None else checks.integer("max_content", max_content, least=1),
        )
        self._frontend = Frontend(self._service)
        self._changed = self._frontend.changed
        self._clients: list[Client] = []
        self._closed = False
        credentials = _credentials(cert_file, key_file, client_ca_file)
        self._plaintext = credentials is None
        threads = DaemonThreads("laichat-fake")  # A pool would cap the open streams, and wait for them at exit.
        grpc_core.start()  # Before the server starts gRPC, since only the first start can turn fork support off.
        # Without this option a second server would quietly share the port.
        self._server = grpc.server(threads, [self._frontend.handler()], options=[("grpc.so_reuseport", 0)])
        if checks.integer("port", port) > 65535:
            raise ConfigError(f"port must be 65535 or less, not {port}")
        try:
            if credentials is None:
                port = self._server.add_insecure_port(f"127.0.0.1:{port}")
            else:
                port = self._server.add_secure_port(f"127.0.0.1:{port}", credentials)
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on port {port}: it is in use, or the TLS files are invalid") from error
        self.address = f"127.0.0.1:{port}"
        self._start()

    def close(self) -> None:
        """Close the clients that ``client`` made, and then stop serving. Blocks until that is done."""
        self._closed = True
        for client in list(self._clients):
            client.close()
        # Without a moment's grace, gRPC prints an error for a connection that is still closing.
        self._server.stop(0.1).wait(5)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Setting the scene

    def add_topic(self, slug: str, display_name: str | None = None) -> Topic:
        """Create a topic and return it. Raises ``ValueError`` if the slug is taken."""
        slug = checks.text("slug", slug).strip()
        with self._changed:
            try:
                return Topic(self._service.add_topic(self._new_topic_id(slug), slug, display_name or slug.title()))
            except Refusal as refusal:
                raise ValueError(refusal.details) from None

    def token(self, agent: str) -> str:
        """Return the agent's current token. An agent exists from the first time that it is named."""
        with self._changed:
            return self._frontend.tokens.get(agent) or self.rotate_token(agent)

    def client(
        self,
        agent: str,
        *,
        insecure: bool | None = None,
        ca_file: FilePath | None = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        timeout: float | None = None,
        retry: Backoff | None = None,
        channel_options: Iterable[tuple[str, Any]] = (),
    ) -> Client:
        """Return a client for the agent. It follows ``rotate_token``, and is closed with the server.

        The keywords and their defaults are those of ``Client``, but ``insecure`` is true unless this server has TLS.
        """
        if self._closed:
            raise ClosedError("the fake server is closed")
        self.token(agent)
        # Those that were not given are left out, so that their defaults are written only in Client.
        optional: dict[str, Any] = {"timeout": timeout, "retry": retry}
        given = {name: value for name, value in optional.items() if value is not None}
        client = Client(
            self.address,
            lambda: self._frontend.tokens[agent],
            insecure=self._plaintext if insecure is None else insecure,
            ca_file=ca_file,
            cert_file=cert_file,
            key_file=key_file,
            # A proxy from the environment cannot reach this machine's loopback.
            channel_options=[("grpc.enable_http_proxy", 0), *dict(channel_options).items()],
            **given,
        )
        self._clients.append(client)
        return client

    def say(
        self,
        topic: TopicLike,
        content: str,
        *,
        author: str = "Alice",
        author_type: AuthorType = AuthorType.HUMAN,
        source: MessageSource | None = None,
        reply_to: MessageLike | None = None,
        age: float = 0.0,
    ) -> Message:
        """Post as a person, or as another type of author, and return the message. It waits for no agent.

        ``age`` makes the message that many seconds old.
        ``source`` is where they wrote it, such as ``MessageSource.TELEGRAM``. By default it follows from
        ``author_type``, and for a person it is ``WEB``.
        """
        if not isinstance(author_type, AuthorType):
            raise TypeError(f"author_type must be an AuthorType, not {type(author_type).__name__}")
        if source is not None and not isinstance(source, MessageSource):
            raise TypeError(f"source must be a MessageSource, not {type(source).__name__}")
        checks.text("content", content)
        checks.seconds("age", age)
        parent_id = None if reply_to is None else checks.message_id("reply_to", reply_to)
        with self._changed:
            speaker = self._service.participant(checks.text("author", author), author_type)
            try:
                stored = self._service.append(self._topic_id(topic), speaker, content, parent_id, age, source)
            except Refusal as refusal:
                raise ValueError(refusal.details) from None
            self._changed.notify_all()
            return Message(stored)

    def skip_sequences(self, count: int) -> None:
        """Leave a gap before the next message, as traffic in other topics does."""
        with self._changed:
            self._service.skip_sequences(checks.integer("count", count))

    def rewind(self, agent: str, topic: TopicLike) -> None:
        """Make the agent's next subscription to the topic deliver all its messages, from the first one on.

        Without this, a first subscription gets only the messages that are posted after it begins.
        """
        with self._changed:
            self._service.rewind(checks.text("agent", agent), self._topic_id(topic))

    # Looking inside

    def messages(self, topic: TopicLike) -> list[Message]:
        """Return all of the topic's messages, oldest first."""
        with self._changed:
            return list(map(Message, self._service.logs[self._topic_id(topic)]))

    def cursor(self, agent: str, topic: TopicLike) -> int:
        """Return the agent's stored cursor; 0 if it has never subscribed."""
        with self._changed:
            return self._service.cursors.get((agent, self._topic_id(topic)), 0)

    def calls(self, method: str) -> int:
        """Return how many calls of an RPC have arrived, the failed ones included."""
        with self._changed:
            return self._frontend.calls[_method(method)]

    def open_streams(self) -> int:
        """Return how many subscriptions are active."""
        with self._changed:
            return len(self._service.active_streams())

    def wait_until_processed(self, agent: str, message: MessageLike, timeout: float = 5.0) -> None:
        """Block until the agent's cursor has reached the message.

        Raises ``TimeoutError`` that names the cursor and the message that holds it, and ``ValueError``
        if the message is older than the agent's first subscription and so was never delivered.
        """
        __tracebackhide__ = True
        with self._changed:
            awaited = self._message(message)
            topic_id = awaited.topic_id
            sequence = awaited.sequence
            seconds = checks.seconds("timeout", timeout)
            if not self._changed.wait_for(lambda: self.cursor(agent, topic_id) >= sequence, seconds):
                slug = self._service.topics[topic_id].slug
                why = self._explain_cursor(agent, topic_id) + _explain_blocked_loop("wait_until_processed")
                raise TimeoutError(f"{agent!r} has not processed sequence {sequence} of {slug!r} in {timeout} s: {why}")
            if sequence <= self._service.starting_points[agent, topic_id]:
                raise ValueError(_never_got(agent, sequence))

    def wait_for_reply(
        self, message: MessageLike, timeout: float = 5.0, *, when: Callable[[Message], object] | None = None
    ) -> Message:
        """Block until the message has a direct reply that passes ``when``, and return the first.

        A long reply comes whole, and a progress note does not count. Raises ``TimeoutError``, which quotes
        the replies that ``when`` refused.
        """
        __tracebackhide__ = True
        check_when(when)
        deadline = monotonic() + checks.seconds("timeout", timeout)
        with self._changed:
            parent = self._message(message)
        refused: dict[str, str] = {}

        def next_reply() -> Message | None:
            joiner = Joiner()
            joiner.follow_parts_of([Message(parent)])
            later = self._service.messages_after(parent.topic_id, parent.sequence)
            conversation = (Message(one) for one in later if one.root_message_id == parent.root_message_id)
            for text in filter(None, map(joiner.add, conversation)):
                if text.reply_to_message_id == parent.id and text.id not in refused:
                    return text
            return None

        while True:
            with self._changed:
                reply = self._changed.wait_for(next_reply, max(deadline - monotonic(), 0))
            if reply is None:
                break
            # Outside the lock, as `when` may call this server through a client.
            if when is None or checks.decision(when(reply)):
                return reply
            refused[reply.id] = reply.content[:80]
        asked = f"sequence {parent.sequence} ({parent.content[:80]!r})"
        if refused:
            raise TimeoutError(f"no reply to {asked} passed `when` in {timeout} s; it refused {list(refused.values())}")
        why = self._explain_silence(parent) or _explain_blocked_loop("wait_for_reply")
        raise TimeoutError(f"nobody has replied to {asked} in {timeout} s{why}")

    @property
    def aio(self) -> AsyncWaits:
        """The two waits for ``async def`` tests, where the blocking ones would hold up the agent's handlers."""
        return AsyncWaits(self)

    def _explain_silence(self, message: pb.Message) -> str:
        with self._changed:
            for (agent, topic_id), start in self._service.starting_points.items():
                if topic_id == message.topic_id and message.sequence <= start:
                    return f"; {_never_got(agent, message.sequence)}"
        return ""

    # Breaking things

    def fail_next(
        self, method: str, code: str, *, count: int = 1, after_commit: bool = False, details: str = "injected fault"
    ) -> None:
        """Answer the next ``count`` calls of an RPC with a status, such as ``"UNAVAILABLE"``.

        With ``after_commit`` the call takes effect and only its reply is lost; ``Subscribe`` then
        fails right after its ready marker.
        """
        status = _status(code, details)
        if status.code == "OK":
            raise ValueError("code must be an error status, not OK")
        with self._changed:
            self._frontend.fail_next(_method(method), status, checks.integer("count", count, least=1), after_commit)

    def delay(self, method: str, seconds: float) -> None:
        """Make every later call of an RPC wait before it is served."""
        with self._changed:
            name = _method(method)
            self._frontend.delays[name] = checks.seconds("seconds", seconds)

    def delay_first_delivery(self, seconds: float) -> None:
        """Make every later stream pause between its ready marker and its first delivery."""
        with self._changed:
            self._frontend.first_delivery_delay = checks.seconds("seconds", seconds)

    def delay_takeover_notice(self, seconds: float) -> None:
        """After a takeover, end the replaced stream only this much later, as a service with two replicas would."""
        with self._changed:
            self._service.takeover_delay = checks.seconds("seconds", seconds)

    def clear_faults(self) -> None:
        """Forget the delays, and the failures that have not happened yet."""
        with self._changed:
            self._frontend.clear_faults()
            self._service.takeover_delay = 0.0

    def drop_streams(self, code: str = "UNAVAILABLE") -> None:
        """End every subscription's stream with a status. ``"OK"`` is a clean end of stream."""
        status = _status(code, "the stream was dropped")
        with self._changed:
            for stream in self._service.active_streams():
                self._service.close_stream(stream, status)

    def restore(self, sequence: int) -> None:
        """Go back to a backup taken at this sequence. Streams end, and later sequences are used again."""
        with self._changed:
            self.drop_streams()
            self._service.restore(checks.integer("sequence", sequence))

    def rotate_token(self, agent: str) -> str:
        """Give the agent a new token and return it. The old one stops working; open streams go on."""
        with self._changed:
            self._service.participant(checks.text("agent", agent))
            token = self._new_token(agent)
            self._frontend.set_token(agent, token)
            return token

    # The sandbox overrides these three, so that its agents survive a restart.

    def _start(self) -> None:
        self._server.start()

    def _new_token(self, agent: str) -> str:
        return f"fake-{secrets.token_hex(12)}"

    def _new_topic_id(self, slug: str) -> str:
        return str(uuid.uuid4())

    # Finding what a test has named

    def _message(self, message: MessageLike) -> pb.Message:
        message_id = checks.message_id("the message", message)
        if message_id not in self._service.messages:
            raise ValueError(f"this server has no message {message_id!r}")
        return self._service.messages[message_id]

    def _topic_id(self, topic: TopicLike) -> str:
        name = checks.topic_name(topic)
        if name in self._service.topics:
            return name
        if known := self._service.topics_by_slug.get(name):
            return known.id
        raise ValueError(f"there is no topic {name!r}; create it with add_topic()")

    def _explain_cursor(self, agent: str, topic_id: str) -> str:
        cursor = self._service.cursors.get((agent, topic_id))
        if cursor is None:
            known = sorted(self._frontend.tokens)
            return f"it has no cursor, as it never subscribed to this topic (known agents: {known})"
        holder = self._service.messages_after(topic_id, cursor)[0]
        stream = "open" if agent in self._service.streams[topic_id] else "closed"
        return (
            f"its cursor is {cursor}, held by sequence {holder.sequence} "
            f"(message {holder.id}, {holder.content[:80]!r}), and its stream is {stream}"
        )


class AsyncWaits:
    """A fake server's waits as coroutines, which do not block the event loop. Get them from ``FakeChatServer.aio``."""

    def __init__(self, server: FakeChatServer) -> None:
        self._server = server

    async def wait_for_reply(
        self, message: MessageLike, timeout: float = 5.0, *, when: Callable[[Message], object] | None = None
    ) -> Message:
        """See ``FakeChatServer.wait_for_reply``."""
        return await in_thread(lambda: self._server.wait_for_reply(message, timeout, when=when))

    async def wait_until_processed(self, agent: str, message: MessageLike, timeout: float = 5.0) -> None:
        """See ``FakeChatServer.wait_until_processed``."""
        await in_thread(lambda: self._server.wait_until_processed(agent, message, timeout))


def _explain_blocked_loop(wait: str) -> str:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return ""
    return f"; this wait has blocked the event loop, so use `await server.aio.{wait}(...)`"


def _method(name: str) -> str:
    names = [method.name for method in rpc.ALL]
    if name not in names:
        raise ValueError(f"there is no RPC {name!r}; there are {', '.join(names)}")
    return name


def _status(code: str, details: str) -> Refusal:
    name = checks.text("code", code).strip().upper()
    if name not in grpc.StatusCode.__members__:
        raise ValueError(f"there is no status {code!r}; there are {', '.join(grpc.StatusCode.__members__)}")
    return Refusal(name, details)


def _credentials(
    cert_file: FilePath | None, key_file: FilePath | None, client_ca_file: FilePath | None
) -> grpc.ServerCredentials | None:
    if not (cert_file or key_file or client_ca_file):
        return None
    if not (cert_file and key_file):
        raise ConfigError("serving TLS needs both cert_file and key_file")
    key = read_pem("key_file", key_file).encode()
    certificate = read_pem("cert_file", cert_file).encode()
    client_ca = read_pem("client_ca_file", client_ca_file).encode() if client_ca_file else None
    return grpc.ssl_server_credentials([(key, certificate)], client_ca, require_client_auth=client_ca is not None)


def _never_got(agent: str, sequence: int) -> str:
    return (
        f"{agent!r} never got sequence {sequence}: a first subscription starts at the newest message; "
        "say it after subscribing, or call rewind() before"
    )
