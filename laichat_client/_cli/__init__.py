"""The ``laichat`` command.

``arguments`` parses the command line, and picks a function from ``commands``, ``doctor``, ``sandbox`` or ``verify``.
That function reports a failure by raising. This file turns the error into one line and an exit status.
"""

from __future__ import annotations

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from .._transport import settings
from .._transport.auth import Bearer, FileToken
from ..errors import ChatError, TokenError, UnavailableError
from .arguments import parse
from .terminal import exit_on_sigterm, prepare_streams, tell_user

_SHORTEST_SECRET = 6  # Anything shorter would be found inside ordinary words.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    # gRPC's core would add log lines of its own to every failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    prepare_streams()
    # The kernel drops a SIGTERM for a container's first process unless that has a handler.
    # Other processes keep the default, since systemd counts dying of the signal as a clean stop.
    if os.getpid() == 1:
        exit_on_sigterm()
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130  # This and 141 are what a shell shows after SIGINT and SIGPIPE.
    except BrokenPipeError:
        return 141


def _run(argv: Sequence[str]) -> int:
    options = Namespace()
    try:
        options = parse(argv)
        options.command(options)
    except BrokenPipeError:
        raise  # As in `laichat history | head`. The reader has seen enough, so there is nothing to report.
    except (ChatError, ValueError, OSError) as error:
        hint = "; try laichat doctor" if isinstance(error, UnavailableError) else ""
        tell_user(_without_tokens(str(error), options) + hint)
        return 1
    return 0


def _without_tokens(text: str, options: Namespace) -> str:
    """Remove the token from an error's text. Errors quote topics and paths, and it may have been typed as one."""
    tokens = [settings.variable("TOKEN")]
    path = getattr(options, "token_file", settings.variable("TOKEN_FILE"))
    with contextlib.suppress(TokenError):
        if os.path.isfile(os.path.expanduser(path)):  # Reading a pipe a second time would hang.
            tokens.append(FileToken(path)())
    for token in tokens:
        if len(token) >= _SHORTEST_SECRET:
            text = Bearer(token).redact(text)
    return text
