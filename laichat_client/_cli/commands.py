"""The commands that talk to a live service. Their docstrings are their help."""

from __future__ import annotations

import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime

from .._arguments import NOT_GIVEN
from .._client import Client, service_of
from .._transport.auth import FileToken
from .._transport.connection import MAX_MESSAGE_BYTES
from .._transport.sanitize import printable
from .._transport.status import ErrorKind, classify
from ..errors import ChatError, RpcError
from ..models import Message, Topic
from . import transcript
from .terminal import StatusLine, local_time, tell_user, write, write_json, write_table

_DEFAULT_LIMIT = 20
_POLL_INTERVAL = 0.5
_SETTINGS = ("address", "insecure", "ca_file", "cert_file", "key_file", "timeout")

_SKIP_WAIT = 5  # A server may take seconds to begin a replay.


def connect(options: Namespace, *, default_timeout: float | None = None) -> Client:
    """Make a client from the environment and the flags."""
    overrides = {name: getattr(options, name) for name in _SETTINGS if name in options}
    if default_timeout is not None:
        overrides.setdefault("timeout", default_timeout)
    if "token_file" in options:
        overrides["token"] = FileToken(options.token_file)
    return Client.from_env(**overrides)


def topics(options: Namespace) -> None:
    """list the topics"""
    with connect(options) as client:
        found = client.list_topics()
    if "json" in options:
        write_json(topic.to_dict() for topic in found)
    else:
        rows = ((topic.slug, topic.display_name, local_time(topic.created_at), topic.id) for topic in found)
        write_table(("SLUG", "NAME", "CREATED", "ID"), rows)


def participants(options: Namespace) -> None:
    """list a topic's members"""
    with connect(options) as client:
        found = client.list_topic_participants(options.topic)
    if "json" in options:
        write_json(member.to_dict() for member in found)
    else:
        rows = (
            (p.display_name, p.author_type.name.lower(), p.agent_id, p.role, "yes" if p.online else "no", p.author_id)
            for p in found
        )
        write_table(("NAME", "TYPE", "AGENT", "ROLE", "ONLINE", "ID"), rows)


def history(options: Namespace) -> None:
    """show a topic's latest messages, oldest first"""
    with connect(options) as client:
        if options.all or options.after is not None or options.since:
            messages = client.history(
                options.topic,
                after=options.after or 0,
                since=options.since or NOT_GIVEN,
                until=options.until,
                limit=options.limit,
            )
        else:
            limit = _DEFAULT_LIMIT if options.limit is None else options.limit
            messages = _latest(client, options.topic, options.until, limit)
        show = transcript.writer(client, as_json="json" in options)
        progress = StatusLine()
        for batch in transcript.batches(messages):
            show(batch)
            progress.add(len(batch))
        progress.finish()


def _latest(client: Client, topic: str, until: datetime | None, limit: int) -> Iterator[Message]:
    """Return the latest messages, oldest first.

    History gives them newest first, and reversing them would hold them all in memory. So walk back once to find the
    start, and then read forward from there.
    """
    start = 0
    count = 0
    for message in client.history(topic, until=until, limit=limit):
        start = message.sequence - 1
        count += 1
    return client.history(topic, after=start, until=until, limit=count)


def tail(options: Namespace) -> None:
    """follow a topic's new messages, without disturbing its subscriber"""
    with connect(options) as client:
        head = max((message.sequence for message in client.history(options.topic, limit=1)), default=0)
        show = transcript.writer(client, as_json="json" in options)
        live = transcript.LiveTranscript(client, options.topic, show, after=head)
        policy = service_of(client).transport.retry_policy()
        failing = False
        if sys.stderr.isatty():
            tell_user(f"following {options.topic}; Ctrl-C ends it")
        while True:
            time.sleep(_POLL_INTERVAL)
            try:
                live.update()
            except ChatError as error:
                if not policy.should_retry(error, time.monotonic()):
                    raise
                if not failing:
                    tell_user(f"still trying after: {error}")
                failing = True
            else:
                policy.token_accepted()
                if failing:
                    tell_user("connected again")
                failing = False


def skip(options: Namespace) -> None:
    """acknowledge the message that a stopped consumer is stuck on; this subscribes, which replaces a running one"""
    with connect(options) as client:
        topic = client.get_topic(options.topic)
        # Subscribing replaces a running consumer. So find the message first, and a mistyped sequence does no harm.
        message = find_message(client, topic, str(options.sequence))
        with client.subscribe(topic, max_queued=1) as sub:
            first = next(sub.drain(_SKIP_WAIT), None)
            if first is None or first.message.id != message.id:
                if first is None:
                    state = f"the server delivered none within {_SKIP_WAIT} s"
                else:
                    state = f"let the consumer handle #{first.message.sequence} first"
                raise ValueError(
                    f"#{message.sequence} is not the first unacknowledged message of {topic.slug!r}: {state}"
                )
            transcript.writer(client, as_json="json" in options)([message])
            sub.mark_processed(first)
            sub.flush()


def post(options: Namespace) -> None:
    """post a message and print its id"""
    with connect(options) as client:
        content = _standard_input() if options.text == "-" else options.text
        topic = client.get_topic(options.topic)
        parent = None if options.reply_to is None else find_message(client, topic, options.reply_to)
        try:
            result = client.post_message(topic, content, reply_to=parent, idempotency_key=options.key)
        except RpcError as error:
            if classify(error) not in (ErrorKind.OUTAGE, ErrorKind.AMBIGUOUS):
                raise
            key = shlex.quote(error.idempotency_key or "")
            raise ChatError(f"{error}; it may have been posted, so repeat it with --key {key}") from None
    if result.duplicated and result.message.content.strip() != content.strip():
        tell_user("this key was used for another text, so nothing was posted")
    if "json" in options:
        write_json([result.message.to_dict()])
    else:
        write([printable(result.message.id)])


def find_message(client: Client, topic: Topic, name: str) -> Message:
    """Return the message with this id, or with this sequence as the transcript shows it, such as ``#12``."""
    number = name.strip().removeprefix("#")
    if not number.isdecimal():
        return client.get_message(name)
    for message in client.history(topic, before=int(number) + 1, limit=1):
        if message.sequence == int(number):
            return message
    raise ValueError(f"{topic.slug!r} has no message #{number}")


def _standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError("standard input is over 64 MiB, the limit for a message")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8, at byte {error.start}; save or convert it as UTF-8") from None
    if "\0" in text:
        raise ValueError("standard input holds NUL bytes, as UTF-16 and binary files do; save or convert it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
