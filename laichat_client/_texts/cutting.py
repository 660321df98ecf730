"""Cut a text into parts. ``joining`` gives it back exactly."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator

from .fences import LONGEST_CLOSING, Fences
from .marks import Part

MAX_PARTS = 50
# The proto states no limit on a post, so these are tried in turn. Each is the most characters in a part.
_SIZES = (4000, 2000, 1000, 500)

_ROOM_FOR_A_MARK = len(Part(MAX_PARTS, False, "").content().encode())
_SEPARATORS = ("\n\n", "\n\r\n", "\n", " ")  # The best place for a cut comes first.
_LONGEST_CLUSTER = 64  # No real one is longer, and searching on through a pile of accents would be slow.
_ZERO_WIDTH_JOINER = "\u200d"
_FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))
# These belong to the character before them, though they are no combining marks: the joiners, skin tones,
# the tags of regional flags, and the vowels and final consonants of Hangul that is written letter by letter.
_ATTACHED = (("\u200c", "\u200d"), ("\U0001f3fb", "\U0001f3ff"), ("\U000e0020", "\U000e007f"), ("\u1160", "\u11ff"))


def ways_to_cut(text: str) -> Iterator[list[Part]]:
    """Yield up to four ways to post the text, from the largest parts to the smallest. Each has 2 to 50 parts."""
    fences = Fences(text)
    # A huge text needs more than 50 parts of every usual size. Find a size at which it fits, and scale all four up, so
    # that this one is the smallest.
    smallest = _SIZES[0]
    while cut(text, smallest, fences) is None:
        smallest *= 2
    scale = 1 if smallest == _SIZES[0] else smallest // _SIZES[-1]
    for size in _SIZES:
        parts = cut(text, size * scale, fences)
        if parts and len(parts) > 1:
            yield parts


def cut(text: str, size: int, fences: Fences) -> list[Part] | None:
    """Return parts of at most ``size`` characters with their marks, or ``None`` if that takes too many.

    No later part is longer than the first, in characters or in bytes. A server may count either, and
    if it takes the first part it must take them all.
    """
    if len(text) > MAX_PARTS * size:
        return None
    parts: list[Part] = []
    max_characters = size
    max_bytes = 4 * size
    start = 0
    while start < len(text):
        if len(parts) == MAX_PARTS:
            return None
        reopened = fences.open_at(start) if start else None
        reserved = _ROOM_FOR_A_MARK + LONGEST_CLOSING + (len(reopened.reopen("")) if reopened else 0)
        fitting = text[start : start + max_characters - reserved].encode()[: max_bytes - reserved]
        end = start + len(fitting.decode(errors="ignore"))
        is_last = end == len(text)
        if not is_last:
            end = _best_cut(text, start, end)

        body = text[start:end]
        if reopened:
            body = reopened.reopen(body)
        if not is_last and (unclosed := fences.open_at(end)):
            body = unclosed.close(body)
        parts.append(Part(len(parts) + 1, is_last, body))
        if start == 0:
            max_characters = len(parts[0].content())
            max_bytes = len(parts[0].content().encode())
        start = end
    return parts


def _best_cut(text: str, start: int, end: int) -> int:
    """Return where to end a part that has room up to ``end``."""
    # Look for a separator in the last quarter, and at least as far back as a closing fence is long. Then a cut after
    # the text's own fence falls at that line's end, which is how `fences` tells it from an added one.
    earliest = end - max((end - start) // 4, LONGEST_CLOSING)
    for separator in _SEPARATORS:
        position = text.rfind(separator, earliest, end + len(separator))
        if position >= 0:
            break
    else:
        position = cluster_boundary(text, start, end)
    # A server may trim the end of a post. So white space goes to the next part, where it follows the mark.
    before_spaces = start + len(text[start:position].rstrip())
    return before_spaces if before_spaces >= (start + end) // 2 else position


def cluster_boundary(text: str, start: int, end: int) -> int:
    """Return the last position up to ``end`` that is not inside an emoji or a letter with its accents.

    ``start`` is such a position, from which flags are counted.
    """
    for position in range(end, max(end - _LONGEST_CLUSTER, (start + 3 * end) // 4), -1):
        character = text[position]
        is_attached = unicodedata.category(character)[0] == "M" or any(a <= character <= z for a, z in _ATTACHED)
        if is_attached or text[position - 1] == _ZERO_WIDTH_JOINER:
            continue
        # A flag is two letters, so only counting from the first flag in a row shows where one ends.
        if character in _FLAG_LETTERS and (position - start - len(text[start:position].rstrip(_FLAG_LETTERS))) % 2:
            continue
        return position
    return end
