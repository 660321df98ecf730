"""The standard streams: their setup, colour, tables, progress and notes. Foreign text passes through ``printable``."""

from __future__ import annotations

import io
import os
import signal
import stat
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NoReturn

from .._transport.text import printable

BOLD = "1"
DIM = "2"
RED = "31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"
_LONG_EXPORT_MESSAGES = 5000
_LONG_EXPORT_SECONDS = 1.0


def prepare_streams() -> None:
    """Make all three streams usable, and UTF-8 whatever the locale, since any message can hold any character."""
    for name, errors in (("stdin", "replace"), ("stdout", "backslashreplace"), ("stderr", "backslashreplace")):
        if getattr(sys, name) is None:  # Closed, as some supervisors leave it.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)


def discard_output() -> None:
    """Python flushes standard output at exit, which would fail on a closed pipe and hang on a full one."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def exit_on_sigterm() -> None:
    """Make SIGTERM raise ``SystemExit``, with the status that a shell shows for a terminated command."""

    def leave(number: int, _frame: object) -> NoReturn:
        discard_output()
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, leave)


def uses_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def write(lines: Iterable[str]) -> None:
    sys.stdout.write("".join(f"{line}\n" for line in lines))
    sys.stdout.flush()


def note(text: str) -> None:
    print(f"laichat: {printable(text)}", file=sys.stderr, flush=True)


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().isoformat(" ", "seconds")[:19] if moment else "-"


def _width(text: str) -> int:
    """Count terminal cells: two for a wide character, none for a combining one."""
    visible = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


def write_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(padded).rstrip())
    write([paint(lines[0], BOLD, uses_colour()), *lines[1:]])


class StatusLine:
    """Counts messages on stderr once an export to a file has turned out to be long."""

    def __init__(self) -> None:
        # Only for a file. At the other end of a pipe, a pager may be using the terminal.
        self._wanted = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode) and not _same_destination()
        self._in_place = sys.stderr.isatty()
        self._count = 0
        self._shown = False
        self._next_at = time.monotonic() + _LONG_EXPORT_SECONDS

    def add(self, count: int) -> None:
        self._count += count
        due = time.monotonic() >= self._next_at or (not self._shown and self._count >= _LONG_EXPORT_MESSAGES)
        if self._wanted and due:
            self._show("so far", "\r" if self._in_place else "\n")
            self._next_at = time.monotonic() + (0.2 if self._in_place else 10)

    def finish(self) -> None:
        if self._shown:
            self._show("written", "\n")

    def _show(self, state: str, end: str) -> None:
        self._shown = True
        print(f"{self._count:,} messages {state}", end=end, file=sys.stderr, flush=True)


def _same_destination() -> bool:
    """After ``2>&1``, progress would end up inside the export."""
    return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
