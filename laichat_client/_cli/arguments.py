"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from .. import __version__
from . import commands, doctor, sandbox
from .terminal import tell_user, write
from .times import EXAMPLES, parse_time
from .verify import verify

_LARGEST_RACE = 1000  # The messages stay for good, so a slip of the finger must not store a million.


class _Parser(argparse.ArgumentParser):
    """Never repeats a value that it refuses, since that may be the token."""

    def error(self, message: str) -> NoReturn:
        message = re.sub(
            r"(?s)(invalid choice|invalid float value|explicit argument).*?( \(choose from .*)?$", r"\1\2", message
        )
        tell_user(f"{message} (see {self.prog} --help)")
        self.exit(2)

    def print_help(self, file: object = None) -> None:
        """Write as the commands do, so that ``laichat --help | head`` ends quietly too."""
        write(self.format_help().splitlines())


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError("needs a whole number of zero or more")
    return int(text)


def _size(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError("needs a whole number of one or more")
    return int(text)


def _sequence(text: str) -> int:
    return _count(text.strip().removeprefix("#"))


def _start(text: str) -> int:
    try:
        return _sequence(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError("needs a sequence number; for a time, use --since") from None


def _race_size(text: str) -> int:
    if not (text.strip().isdecimal() and 2 <= int(text) <= _LARGEST_RACE):
        raise argparse.ArgumentTypeError(f"needs a whole number from 2 to {_LARGEST_RACE}")
    return int(text)


def _text(text: str) -> str:
    """Repair an argument that was typed in UTF-8 under another locale, such as the ASCII one of a container.

    Python has kept the bytes that it could not decode as surrogates. This decodes them again, as UTF-8.
    """
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # These flags have no defaults, so one that is not given is missing from the result. A default would override the
    # environment, and the command's parser would overwrite a flag that was given before the command.
    shared = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    flags = shared.add_argument_group("settings", "Each overrides the LAICHAT_* variable of its name.")
    flags.add_argument("--address", metavar="HOST:PORT")
    flags.add_argument("--token-file", metavar="FILE", help="the token itself goes in LAICHAT_TOKEN, never in a flag")
    flags.add_argument("--insecure", action="store_true", help="no TLS; only on a trusted network")
    flags.add_argument("--ca-file", metavar="FILE", help="trust this CA")
    flags.add_argument("--cert-file", metavar="FILE", help="the client certificate, for mutual TLS")
    flags.add_argument("--key-file", metavar="FILE", help="its key")
    shared.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for each call (default: 10; doctor: 4; verify: 5)"
    )
    shared.add_argument("--json", action="store_true", help="print one JSON object a line")

    # No abbreviations, here or below: with them, --token would pass for --token-file.
    description = "Look into an l-ai-chat service, or try an agent without one."
    parser = _Parser(prog="laichat", description=description, parents=[shared], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"laichat {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[argparse.Namespace], None], *, topic: bool = False, connects: bool = True) -> _Parser:
        parents = [shared] if connects else []
        sub = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, parents=parents, allow_abbrev=False
        )
        sub.set_defaults(command=run)
        if topic:
            sub.add_argument("topic", type=_text, metavar="TOPIC", help="a slug or a UUID")
        return sub

    command(commands.topics)
    command(commands.participants, topic=True)

    history = command(commands.history, topic=True)
    amount = history.add_mutually_exclusive_group()
    amount.add_argument(
        "--limit", type=_count, metavar="N", help="how many (default: 20, or all that follow --after or --since)"
    )
    amount.add_argument("--all", action="store_true", help="no limit")
    history.add_argument("--after", type=_start, metavar="SEQ", help="start after this sequence, not with the latest")
    times = history.add_argument_group("times", f"Such as {EXAMPLES}. They are local unless they name an offset.")
    times.add_argument("--since", type=parse_time, metavar="TIME", help="start at this time, not with the latest")
    times.add_argument("--until", type=parse_time, metavar="TIME", help="end before this time; a date is its 00:00")

    command(commands.tail, topic=True)

    post = command(commands.post, topic=True)
    post.add_argument("text", type=_text, metavar="TEXT", help="the content; - reads it from standard input")
    post.add_argument("--reply-to", metavar="MESSAGE", help="the parent's id, or its sequence as history shows it")
    post.add_argument("--key", type=_text, help="an idempotency key: repeating the command with it posts nothing")

    skip = command(commands.skip, topic=True)
    skip.add_argument("sequence", type=_sequence, metavar="SEQUENCE", help="it must be the first unacknowledged one")

    command(doctor.doctor)

    check = command(verify, topic=True)
    check.add_argument(
        "--race", type=_race_size, metavar="N", help="also store N posts at once, to see if all are delivered in order"
    )
    check.add_argument(
        "--ignore-online",
        action="store_true",
        help="go on although the token's agent is shown as online; if it really is running, this replaces it",
    )

    play = command(sandbox.sandbox, connects=False)
    play.add_argument("--topic", type=_text, action="append", metavar="SLUG", help="may be repeated (default: general)")
    play.add_argument(
        "--agent", type=_text, action="append", metavar="ID", help="an agent's id; may be repeated (default: helper)"
    )
    play.add_argument("--name", type=_text, default="You", help="your name in the chat (default: You)")
    play.add_argument("--port", type=_count, default=0, help="a fixed port, with which agents survive a restart")
    play.add_argument(
        "--max-content", type=_size, metavar="N", help="refuse an agent's post of more characters (default: no limit)"
    )

    if any(word.partition("=")[0] == "--token" for word in argv):
        parser.error("the token is never a flag, as other users could read it; set LAICHAT_TOKEN or use --token-file")
    # argparse's own error for extra arguments would repeat them.
    options, extra = parser.parse_known_args(argv)
    if extra:
        flag = re.match(r"--[a-z-]+|-[a-zA-Z]", extra[0])
        parser.error(f"there is no option {flag[0]}" if flag else "too many arguments; put quotes around a text")
    return options
