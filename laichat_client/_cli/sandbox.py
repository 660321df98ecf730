"""A fake server on loopback, and a person's side of the chat on the terminal."""

from __future__ import annotations

import contextlib
import importlib
import io
import re
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator

from .._transport.text import printable, trimmed
from ..errors import ChatError
from ..models import Message, Topic
from ..testing import FakeChatServer
from .commands import find_message
from .terminal import note, write
from .transcript import LiveTranscript, Transcript

_POLL_INTERVAL = 0.1
_COMMANDS = ":reply N TEXT answers message N, :topic SLUG changes the topic"


def sandbox(options: Namespace) -> None:
    """run a fake server, and chat as a person with the agents that you are writing"""
    slugs = list(dict.fromkeys(slug.strip() for slug in options.topic or ["general"]))
    agents = list(dict.fromkeys(agent.strip() for agent in options.agent or ["helper"]))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Not every Python has it.
            importlib.import_module("readline")  # Gives input() arrow keys, and lines of over 4 KiB.
    # As an exception, so that readline puts the terminal back in order.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with FakeChatServer(port=options.port) as server:
        topics = {slug: server.add_topic(slug) for slug in slugs}
        for agent in agents:
            for topic in topics.values():
                # With a cursor from the start, the agent also gets what was typed before it connected.
                server.rewind(agent, topic)
            server.client(agent).sync_topic_memberships(slugs)
        screen = _Screen(server, slugs)
        write(_instructions(server, agents, slugs))
        done = threading.Event()
        watcher = threading.Thread(target=screen.watch, args=[done], daemon=True)
        watcher.start()
        try:
            _chat(server, screen, topics, options.name)
        finally:
            done.set()
            watcher.join()


def _instructions(server: FakeChatServer, agents: list[str], slugs: list[str]) -> Iterator[str]:
    # The comments hold no quotes, which would derail a paste into zsh.
    for agent in agents:
        yield printable(f"# Paste this into the terminal of the agent @{agent}:")
        yield "unset LAICHAT_TOKEN_FILE LAICHAT_CA_FILE LAICHAT_CERT_FILE LAICHAT_KEY_FILE"
        yield f"export LAICHAT_ADDRESS=http://{server.address}"
        yield f"export LAICHAT_TOKEN={server.token(agent)}"
    yield printable(f"# Topics: {', '.join(slugs)}. Type a message for {slugs[0]}.")
    yield f"# {_COMMANDS}, Ctrl-D ends."


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield input()


@contextlib.contextmanager
def _above_the_typed_line() -> Iterator[None]:
    """Take a half-typed line off the screen, and put it back below what is written meanwhile."""
    readline = sys.modules.get("readline") if sys.stdout.isatty() else None
    if readline:
        sys.stdout.write("\r\x1b[K")
    yield
    if readline:
        print(printable(readline.get_line_buffer().rstrip("\n")), end="", flush=True)


def _chat(server: FakeChatServer, screen: _Screen, topics: dict[str, Topic], name: str) -> None:
    topic = next(iter(topics.values()))
    for line in filter(None, map(trimmed, _typed_lines())):
        command, _, rest = line.partition(" ")
        try:
            if command == ":topic":
                if rest.strip() not in topics:
                    raise ValueError(f"the topics are {', '.join(topics)}")
                topic = topics[rest.strip()]
            elif command == ":reply":
                number, _, text = rest.strip().partition(" ")
                if not text:
                    raise ValueError(_COMMANDS)
                server.say(topic, text, author=name, reply_to=find_message(screen.client, topic, number))
            elif re.fullmatch(":[a-z]{2,}", command):
                raise ValueError(f"there is no {command}; {_COMMANDS}")
            else:
                server.say(topic, line, author=name)
        except (ChatError, ValueError) as error:
            note(str(error))


class _Screen:
    """Shows the messages of all topics."""

    def __init__(self, server: FakeChatServer, slugs: list[str]) -> None:
        self.client = server.client("sandbox")
        self._shown_topic = slugs[0]
        self._transcripts = [LiveTranscript(self.client, slug, self._printer_for(slug)) for slug in slugs]

    def watch(self, done: threading.Event) -> None:
        last_round = False
        with contextlib.suppress(BrokenPipeError):
            while not last_round:
                last_round = done.wait(_POLL_INTERVAL)
                for transcript in self._transcripts:
                    transcript.update()

    def _printer_for(self, slug: str) -> Callable[[list[Message]], None]:
        def show(batch: list[Message]) -> None:
            with _above_the_typed_line():
                if slug != self._shown_topic:
                    self._shown_topic = slug
                    write([printable(f"-- {slug} --")])
                Transcript(self.client).write(batch)  # A new one each time, so that a rename shows at once.

        return show
