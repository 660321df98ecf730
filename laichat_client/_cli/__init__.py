"""The ``laichat`` command."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from .._transport import settings
from .._transport.auth import Bearer, FileToken
from ..errors import ChatError, TokenError, UnavailableError
from .arguments import parse
from .terminal import note

_SHORTEST_SECRET = 6  # Anything shorter would be found inside ordinary words.


def main(argv: Sequence[str] | None = None) -> int:
    # gRPC's core would add log lines of its own to every failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:  # Closed, as some supervisors leave it.
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = Namespace()
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        options.command(options)
    except KeyboardInterrupt:
        return 130
    except (ChatError, ValueError, OSError) as error:
        if isinstance(error, OSError):
            # What is still buffered would fail once more at exit, with a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        hint = "; try laichat doctor" if isinstance(error, UnavailableError) else ""
        note(_without_tokens(str(error), options) + hint)
        return 1
    return 0


def _without_tokens(text: str, options: Namespace) -> str:
    """Errors quote topics and paths, and a token may have been typed in the place of one."""
    tokens = [settings.variable("TOKEN")]
    path = getattr(options, "token_file", settings.variable("TOKEN_FILE"))
    with contextlib.suppress(TokenError):
        tokens.append(FileToken(path)() if os.path.isfile(os.path.expanduser(path)) else "")
    for token in tokens:
        if len(token) >= _SHORTEST_SECRET:
            text = Bearer(token).redact(text)
    return text
