"""The ``laichat`` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from ..errors import ChatError, UnavailableError
from .arguments import parse
from .terminal import note


def main(argv: Sequence[str] | None = None) -> int:
    # gRPC's core would add log lines of its own to every failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:  # Closed, as some supervisors leave it.
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
        note(f"{error}; try laichat doctor" if isinstance(error, UnavailableError) else str(error))
        return 1
    return 0
