"""A fake server on loopback, and a person's side of the chat on the terminal."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator

from .. import _arguments as checks
from .._client import Client
from .._transport.sanitize import printable, trimmed
from ..errors import ChatError, ClosedError
from ..models import Message, Topic
from .commands import find_message
from .sandbox_server import SandboxServer
from .terminal import exit_on_sigterm, tell_user, understands_escapes, write
from .transcript import LiveTranscript, Transcript

_POLL_INTERVAL = 0.1
_LAST_ROUND_AFTER_A_SIGNAL = 1.0  # The screen may be stuck, as on a full pipe, and must not hold up the exit.
_COMMANDS = ":reply N TEXT answers message N, :topic SLUG opens or creates a topic, :as NAME changes who you are"
# Any of these, left over from work with the real service, would clash with the sandbox's two variables.
_CLASHING_VARIABLES = ("LAICHAT_TOKEN_FILE", "LAICHAT_CA_FILE", "LAICHAT_CERT_FILE", "LAICHAT_KEY_FILE")


def sandbox(options: Namespace) -> None:
    """run a fake server, and chat as a person with the agents that you are writing"""
    slugs = list(dict.fromkeys(slug.strip() for slug in options.topic or ["general"]))
    agents = list(dict.fromkeys(agent.strip() for agent in options.agent or ["helper"]))
    name = checks.text("--name", options.name).strip()
    if sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Not every Python has it.
            importlib.import_module("readline")  # Gives input() arrow keys, and lines of over 4 KiB.
    exit_on_sigterm()  # Dying at once would leave the terminal as readline has set it, without an echo.
    with SandboxServer(options.port, slugs, agents, options.max_content) as server:
        # The keyboard and the screen get a client each. Ctrl-C can strike inside one of the keyboard's calls and leave
        # its channel locked, which would hang the screen's thread.
        keyboard = _Keyboard(server, server.client("sandbox"), slugs, name)
        screen = _Screen(server.client("sandbox"), slugs[0])
        write(_instructions(server, agents, slugs))
        done = threading.Event()
        watcher = threading.Thread(target=screen.watch, args=[done], daemon=True)
        watcher.start()
        try:
            keyboard.run()
        finally:
            done.set()
            watcher.join(_LAST_ROUND_AFTER_A_SIGNAL)
        watcher.join()


def _instructions(server: SandboxServer, agents: list[str], slugs: list[str]) -> Iterator[str]:
    windows = sys.platform == "win32"
    shell = "PowerShell" if windows else "terminal"
    commands = _powershell_commands if windows else _posix_commands
    end_of_input = "Ctrl-Z and then Enter" if windows else "Ctrl-D"
    # The comments hold no quotes, which would derail a paste into zsh.
    for agent in agents:
        yield printable(f"# Paste this into the {shell} of the agent @{agent}:")
        yield from commands({"LAICHAT_ADDRESS": f"http://{server.address}", "LAICHAT_TOKEN": server.token(agent)})
    yield printable(f"# Topics: {', '.join(slugs)}. Type a message for {slugs[0]}.")
    yield f"# {_COMMANDS}, {end_of_input} ends."


def _posix_commands(variables: dict[str, str]) -> Iterator[str]:
    yield f"unset {' '.join(_CLASHING_VARIABLES)}"
    for name, value in variables.items():
        yield f"export {name}={value}"


def _powershell_commands(variables: dict[str, str]) -> Iterator[str]:
    yield "; ".join(f"$env:{name}=$null" for name in _CLASHING_VARIABLES)
    for name, value in variables.items():
        yield f"$env:{name}='{value}'"


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield input()


@contextlib.contextmanager
def _above_the_typed_line() -> Iterator[None]:
    """Take a half-typed line off the screen, and put it back below what is written meanwhile."""
    readline = sys.modules.get("readline") if understands_escapes() else None
    if readline:
        sys.stdout.write("\r\x1b[K")
    yield
    if readline:
        print(printable(readline.get_line_buffer().rstrip("\n")), end="", flush=True)


class _Keyboard:
    """Posts each typed line, or obeys it if it is a command."""

    def __init__(self, server: SandboxServer, client: Client, slugs: list[str], name: str) -> None:
        self._server = server
        self._client = client
        self._topics = {slug: client.get_topic(slug) for slug in slugs}
        self._topic = self._topics[slugs[0]]
        self._name = name

    def run(self) -> None:
        for typed in _typed_lines():
            if line := trimmed(typed):
                try:
                    self._obey(line)
                except (ChatError, ValueError) as error:
                    tell_user(str(error))

    def _obey(self, line: str) -> None:
        command, rest = _first_word(line)
        if command == ":topic":
            self._topic = self._topics.get(rest) or self._create_topic(rest)
        elif command == ":as":
            self._name = checks.text("the name after :as", rest)
        elif command == ":reply":
            number, text = _first_word(rest)
            if not text:
                raise ValueError(_COMMANDS)
            parent = find_message(self._client, self._topic, number)
            self._server.say(self._topic, text, author=self._name, reply_to=parent)
        elif re.fullmatch(":[a-z]{2,}", command):  # A mistyped command, and not a smiley such as :p.
            raise ValueError(f"there is no {command}; {_COMMANDS}")
        else:
            self._server.say(self._topic, line, author=self._name)

    def _create_topic(self, slug: str) -> Topic:
        """As on the real service, no agent has a cursor in the new topic or is on its roster."""
        if not re.fullmatch(r"[\w-]+", slug):
            raise ValueError(f"the topics are {', '.join(self._topics)}; a new one needs a slug of one word")
        self._topics[slug] = self._server.add_topic(slug)
        tell_user(f"created the topic {slug}")  # The slug may be a typing mistake.
        return self._topics[slug]


def _first_word(text: str) -> tuple[str, str]:
    """Return the first word and the rest."""
    word, _, rest = text.partition(" ")
    return word, rest.strip()


class _Screen:
    """Shows the messages of all topics."""

    def __init__(self, client: Client, first_slug: str) -> None:
        self._client = client
        self._shown_topic = first_slug
        self._transcripts: dict[str, LiveTranscript] = {}

    def watch(self, done: threading.Event) -> None:
        last_round = False  # One more after the input has ended, so that its last lines show too.
        with contextlib.suppress(BrokenPipeError, ClosedError):
            while not last_round:
                last_round = done.wait(_POLL_INTERVAL)
                for topic in self._client.list_topics():
                    self._update(topic)

    def _update(self, topic: Topic) -> None:
        if topic.id not in self._transcripts:
            self._transcripts[topic.id] = LiveTranscript(self._client, topic.id, self._printer_for(topic.slug), after=0)
        self._transcripts[topic.id].update()

    def _printer_for(self, slug: str) -> Callable[[list[Message]], None]:
        def show(batch: list[Message]) -> None:
            with _above_the_typed_line():
                if slug != self._shown_topic:
                    self._shown_topic = slug
                    write([printable(f"-- {slug} --")])
                Transcript(self._client).write(batch)  # A new one each time, so that a rename shows at once.

        return show
