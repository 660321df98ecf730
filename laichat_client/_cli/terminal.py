"""Writing to the terminal: setting up the streams, colour, tables and the count of a long export.

Other people's text can hold escape sequences that steer a terminal. ``write`` does not remove them, so its callers pass
such text through ``printable``. The other writers do that themselves.
"""

from __future__ import annotations

import errno
import io
import json
import os
import signal
import stat
import sys
import time
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NoReturn, TextIO

from .._transport.sanitize import printable

BOLD = "1"
DIM = "2"
RED = "31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4  # The bit of a Windows console's mode that turns ANSI on.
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


def _discard(stream: TextIO) -> None:
    """Point a stream at the null device.

    Python flushes its streams at exit. That would fail on a pipe that is closed, and hang on one that is full.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _send(stream: TextIO, text: str) -> None:
    """Write at once. If nobody reads any more, raise ``BrokenPipeError`` on every system."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _discard(stream)
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # This is how Windows reports a closed pipe.
            raise BrokenPipeError from None
        raise


def exit_on_sigterm() -> None:
    """Make SIGTERM raise ``SystemExit``, with the status that a shell shows for a terminated command."""

    def leave(number: int, _frame: object) -> NoReturn:
        _discard(sys.stdout)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, leave)


def understands_escapes() -> bool:
    """Whether standard output is a terminal that obeys ANSI escapes, instead of showing them."""
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return False
    if sys.platform == "win32":
        import ctypes.wintypes
        import msvcrt

        # The mode is only read. It belongs to the console, so a change would outlast this command.
        mode = ctypes.wintypes.DWORD()
        console = ctypes.wintypes.HANDLE(msvcrt.get_osfhandle(sys.stdout.fileno()))
        ctypes.windll.kernel32.GetConsoleMode(console, ctypes.byref(mode))  # It stays zero if this fails.
        return bool(mode.value & _ENABLE_VIRTUAL_TERMINAL_PROCESSING)
    return True


def uses_colour() -> bool:
    return not os.environ.get("NO_COLOR") and understands_escapes()


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def write(lines: Iterable[str]) -> None:
    _send(sys.stdout, "".join(f"{line}\n" for line in lines))


def write_json(objects: Iterable[Mapping[str, object]]) -> None:
    """Write one object a line. Text in any script stays readable, and control characters become escapes."""
    write(map(_json_line, objects))


def _json_line(fields: Mapping[str, object]) -> str:
    line = json.dumps(fields, ensure_ascii=False)
    if line.isprintable():
        return line
    # json has escaped only the controls below U+0020. Others also steer a terminal, or split a line.
    controls = (character for character in set(line) if printable(character) != character)
    return line.translate({ord(control): f"\\u{ord(control):04x}" for control in controls})


def tell_user(text: str) -> None:
    """Write one line to standard error, where it does not mix with the command's output."""
    _send(sys.stderr, f"laichat: {printable(text)}\n")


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
        _send(sys.stderr, f"{self._count:,} messages {state}{end}")


def _same_destination() -> bool:
    """Whether both streams go to one file, as after ``2>&1``. The count would then end up inside the export."""
    return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
