"""Recognise ``@name``: case is ignored, and so is a longer word that only starts with the name."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

_UNSPACED_SCRIPTS = {"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR"}


def fold(text: str) -> str:
    """Make equal what people read as equal: letter case, accents typed apart, and the Turkish i's."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.replace("i\N{COMBINING DOT ABOVE}", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")


def _continues_word(character: str) -> bool:
    # Unlike \w, this includes the marks that many scripts write their vowels with.
    return character == "_" or (character != "" and unicodedata.category(character)[0] in "LMN")


def _unspaced_script(character: str) -> str | None:
    """Name the character's script if it joins words, or particles to names, without a space."""
    script = unicodedata.name(character, "").partition(" ")[0].partition("-")[0] if character else ""
    return script if script in _UNSPACED_SCRIPTS else None


def _continues_name(last: str, rest: str) -> bool:
    if _unspaced_script(last) != _unspaced_script(rest[:1]) and rest[:1].isalpha():
        return False  # "@helperさん": the change of script is all the boundary there is.
    # "@ops-lead" does not mention "ops", but "@ops- wake up" does.
    return _continues_word(rest[:1]) or (rest[:1] == "-" and _continues_word(rest[1:2]))


def _starts_mention(text: str, at: int) -> bool:
    # An "@" inside a word is a mail address. Emoji end in a mark, so look past marks for a letter.
    while at and unicodedata.category(text[at - 1])[0] == "M":
        at -= 1
    before = text[at - 1 : at]
    return not _continues_word(before) or _unspaced_script(before) is not None


def could_mention(folded: str) -> bool:
    """Whether any name at all is worth looking up for this text."""
    return _find(folded, "@", whole=False)


def mentions(folded: str, names: Iterable[str]) -> bool:
    return any(_find(folded, f"@{fold(name.strip())}", whole=True) for name in names if name.strip())


def _find(text: str, needle: str, *, whole: bool) -> bool:
    at = text.find(needle)
    while at >= 0:
        end = at + len(needle)
        if _starts_mention(text, at) and not (whole and _continues_name(needle[-1], text[end : end + 2])):
            return True
        at = text.find(needle, at + 1)
    return False
