"""Keep a Markdown code block readable when a cut goes through it.

The part before the cut gets a closing fence, and the part after it opens the block again. ``Fence.close``
and ``Fence.reopen`` add those lines, and ``remove_added`` takes them out. Stored parts have them, so
their form must never change.

A reader can tell added fences from the text's own. Where a part ends with the text's own fence, the cut
is at that line's end, so the next part begins with white space. An added fence begins with none.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from typing import NamedTuple

_LONGEST_INDENT = 8
_LONGEST_FENCE = 10
LONGEST_CLOSING = 1 + _LONGEST_INDENT + _LONGEST_FENCE

_FENCE_LINE = re.compile(r"^([ \t]*)(`{3,}|~{3,})(.*)", re.MULTILINE)
_LANGUAGE = re.compile(r"[A-Za-z0-9+#._-]{0,20}")
_REOPENING = re.compile(rf"(`{{3,}}|~{{3,}}){_LANGUAGE.pattern}(?: \n|(?=\n)|\Z)")


class Fence(NamedTuple):
    indent: int
    characters: str
    language: str

    def close(self, piece: str) -> str:
        return f"{piece}\n{' ' * self.indent}{self.characters}"

    def reopen(self, piece: str) -> str:
        # The fence needs a line to itself. A space before that line's end shows that the end was added too.
        line_end = "" if piece.startswith("\n") else " \n"
        return f"{self.characters}{self.language}{line_end}{piece}"


class Fences:
    """Where the code blocks of one text are."""

    def __init__(self, text: str) -> None:
        self._line_ends = [0]
        self._open_after: list[Fence | None] = [None]
        fence = None
        for line in _FENCE_LINE.finditer(text):
            fence = _after_line(fence, *line.groups())
            self._line_ends.append(line.end())
            self._open_after.append(fence)

    def open_at(self, position: int) -> Fence | None:
        """Return the fence of the block that a cut here would go through."""
        fence = self._open_after[bisect_right(self._line_ends, position) - 1]
        return fence if fence and len(fence.characters) <= _LONGEST_FENCE else None


def _after_line(fence: Fence | None, indent: str, characters: str, rest: str) -> Fence | None:
    """Return the fence that is open after a line that begins like one."""
    if fence is not None:
        closes = characters.startswith(fence.characters) and not rest.strip()
        return None if closes else fence
    if characters[0] == "`" and "`" in rest:  # This is code within one line.
        return None
    language = _LANGUAGE.match(rest.lstrip())
    return Fence(min(len(indent), _LONGEST_INDENT), characters, language[0] if language else "")


def remove_added(before: str, after: str) -> tuple[str, str]:
    """Return the bodies on the two sides of a cut, without the fences that cutting added there."""
    reopening = _REOPENING.match(after)
    line_start = before.rfind("\n", -LONGEST_CLOSING)
    if reopening and line_start >= 0 and before[line_start + 1 :].lstrip(" ") == reopening[1]:
        return before[:line_start], after[reopening.end() :]
    return before, after
