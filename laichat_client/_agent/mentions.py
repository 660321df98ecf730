"""Recognise ``@name`` as a reader would, in time and memory that are linear in the text.

Case is ignored. Code, quoted lines, links, paths, mail addresses and longer handles are not mentions.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator

_UNSPACED_SCRIPTS = {"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR"}
_AT_SIGN = re.compile(r"[@＠﹫](?=[^\s@])")
_CODE_DELIMITER = re.compile(r"`+|^ {0,3}~{3,}", re.MULTILINE)
_QUOTED_LINE = re.compile(r"^[ \t]*>.*", re.MULTILINE)
_LINK = re.compile(r"://[!-(*-~]+")  # Up to a space, or the bracket that ends a Markdown link.
_HANDLE_AND_SLASH = re.compile(r"(?<![^\W_])@[\w.-]+\**/\Z")
_LONGEST_HANDLE = 64


def prose(text: str) -> str:
    """Return the parts of a text that can hold a mention, or an empty string if there is no mention at all."""
    if not _AT_SIGN.search(text):
        return ""
    text = _LINK.sub(" ", " ".join(_outside_code(_QUOTED_LINE.sub("", text))))
    return text if any(_handle_starts(text)) else ""


def mentions(text: str, names: Iterable[str]) -> bool:
    """Whether a text from ``prose`` mentions one of the names."""
    folded = [_fold(name.strip()) for name in names if name.strip()]
    # Only a short window after each "@" is normalised, as that is quadratic in a run of combining marks.
    window = 2 * max((len(unicodedata.normalize("NFKD", name)) for name in folded), default=0) + 8
    for start in _handle_starts(text):
        handle = _fold(text[start : start + window])
        if any(handle.startswith(name) and not _continues_name(name[-1], handle[len(name) :]) for name in folded):
            return True
    return False


def _outside_code(text: str) -> Iterator[str]:
    """Code ends at the next delimiter of the same kind, or a longer fence. One that is never closed hides nothing."""
    delimiters = [(found[0].strip(), *found.span()) for found in _CODE_DELIMITER.finditer(text)]
    closed_at: dict[int, int] = {}
    next_of_kind: dict[tuple[str, int], int] = {}
    for kind, start, end in reversed(delimiters):
        close = next_of_kind.get((kind[0], len(kind)))
        if close is not None and (len(kind) >= 3 or text.find("\n", end, close) < 0):  # Only fences span lines.
            closed_at[start] = close
        for length in range(min(len(kind), 3), len(kind) + 1):
            next_of_kind[kind[0], length] = end
    position = 0
    for _, start, _ in delimiters:
        if start >= position and start in closed_at:
            yield text[position:start]
            position = closed_at[start]
    yield text[position:]


def _handle_starts(text: str) -> Iterator[int]:
    for found in _AT_SIGN.finditer(text):
        at = found.start()
        if text[at - 1 : at] == "/":  # A path, unless the slash stands between two handles.
            if _HANDLE_AND_SLASH.search(text, max(at - _LONGEST_HANDLE, 0), at):
                yield found.end()
            continue
        # An "@" inside a word is a mail address. Look past emphasis, and past the marks that emoji end in.
        while at and (text[at - 1] == "_" or unicodedata.category(text[at - 1])[0] == "M"):
            at -= 1
        before = text[at - 1 : at]
        if not _is_word_character(before) or _unspaced_script(before):
            yield found.end()


def _continues_name(last: str, rest: str) -> bool:
    """Whether the handle goes on, as in "@ops2", "@ops-lead", "@ops.smith", "@ops/core" and "@ops@social.example"."""
    following = rest.lstrip("_")[:1] if rest[:1] == "_" else rest[1:2] if rest[:1] in "-./@" else rest[:1]
    if following.isalpha() and _unspaced_script(last) != _unspaced_script(following):
        return False  # In "@helperさん", the change of script is the only boundary.
    return _is_word_character(following)


def _fold(text: str) -> str:
    """Make equal what people read as equal: letter case, accents typed apart, and the Turkish i's."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.replace("i\N{COMBINING DOT ABOVE}", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")


def _is_word_character(character: str) -> bool:
    # Unlike \w, this includes the marks that many scripts write their vowels with.
    return character != "" and unicodedata.category(character)[0] in "LMN"


def _unspaced_script(character: str) -> str | None:
    """Name the character's script if it joins words, or particles to names, without a space."""
    script = unicodedata.name(character, "").partition(" ")[0].partition("-")[0] if character else ""
    return script if script in _UNSPACED_SCRIPTS else None
