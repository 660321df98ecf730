"""Recognise ``@name`` as a reader would, in time and memory that are linear in the text.

Case is ignored, and so are accents that a script's writers may leave out. A command in Telegram's form,
``/ask@name``, is a mention. Code, quoted lines, links, paths, mail addresses and longer handles are not.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator

_UNSPACED_SCRIPTS = {"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR"}
AT_SIGN = r"[@＠﹫](?=[^\s@])"
_AT_SIGN = re.compile(AT_SIGN)
# These begin with a plain character and not with "^", so that the search can skip through a long text.
_CODE_DELIMITER = re.compile(r"``*|\n {0,3}~{3,}")
_QUOTED_LINE = re.compile(r"\n[ \t]*>.*")
_LINK = re.compile(r"://[!-(*-~]+")  # Up to a space, or the bracket that ends a Markdown link.
_HANDLE_AND_SLASH = re.compile(r"(?<![^\W_])@[\w.-]+\**/\Z")
# Unlike the last part of a path, a command starts a word, and has only one slash.
_COMMAND = re.compile(r"""(?<![^\s(\[*_,"'«“])/\w[\w-]*\Z""")
_LONGEST_HANDLE = 64

# Letters that people type for one another. Latin accents and "й" are not here: they tell names apart.
_SPELLINGS = {
    "е": "ё",
    "i": "\N{LATIN SMALL LETTER DOTLESS I}",
    # Greek capitals are written without accents.
    "α": "ά",
    "ε": "έ",
    "η": "ή",
    "ι": "ί",
    "ο": "ό",
    "υ": "ύ",
    "ω": "ώ",
    # Arabic is often typed without the hamza, and Persian keyboards have their own yeh and kaf.
    "\N{ARABIC LETTER ALEF}": "\u0622\u0623\u0625",
    "\N{ARABIC LETTER YEH}": "\N{ARABIC LETTER FARSI YEH}\N{ARABIC LETTER ALEF MAKSURA}",
    "\N{ARABIC LETTER KAF}": "\N{ARABIC LETTER KEHEH}",
    # Phones and word processors replace these as one types.
    "'": "\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}",
    "-": "\N{HYPHEN}",
}
_PLAIN_SPELLING = {ord(variant): plain for plain, variants in _SPELLINGS.items() for variant in variants}
_OPTIONAL_MARKS = re.compile(
    "(?<=i)\N{COMBINING DOT ABOVE}"  # What is left of the Turkish capital İ.
    "|(?<=[\u0400-\u04ff])\N{COMBINING ACUTE ACCENT}"  # The stress mark in Cyrillic.
    "|[\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652]"  # The vowel points of Hebrew and Arabic.
    "|[\ufe0e\ufe0f]"  # The selectors that follow an emoji on some keyboards.
)


def prose(text: str) -> str:
    """Return the parts of a text that can hold a mention, or an empty string if there is no mention at all."""
    if not _AT_SIGN.search(text):
        return ""
    text = _QUOTED_LINE.sub("\n", "\n" + text)
    text = " ".join(_outside_code(text))
    text = _LINK.sub(" ", text)
    return text if any(_handle_starts(text)) else ""


def mentions(text: str, names: Iterable[str]) -> bool:
    """Whether a text from ``prose`` mentions one of the names."""
    folded, window = _folded_names(names)
    for start in _handle_starts(text):
        handle = _fold(text[start : start + window])
        if any(handle.startswith(name) and not _continues_name(name[-1], handle[len(name) :]) for name in folded):
            return True
    return False


def end_of_name(text: str, start: int, names: Iterable[str]) -> int | None:
    """Return where the longest of the names ends, if one of them begins at ``start`` as a word of its own."""
    folded, window = _folded_names(names)
    for end in range(min(start + window, len(text)), start, -1):
        if _fold(text[start:end]) in folded and not _continues_name(text[end - 1], text[end : end + 8]):
            return end
    return None


def _folded_names(names: Iterable[str]) -> tuple[list[str], int]:
    """Return the names as they are compared, and how many characters after an "@" can be one of them."""
    folded = [_fold(name.strip()) for name in names]
    folded = [name for name in folded if name]
    longest = max((len(unicodedata.normalize("NFKD", name)) for name in folded), default=0)
    # Only a short window after each "@" is normalised, as that is quadratic in a run of combining marks.
    # It has room for two optional marks on each letter, and for the characters that show where the name ends.
    return folded, 3 * longest + 8


def _outside_code(text: str) -> Iterator[str]:
    """Yield the pieces of the text that are not Markdown code.

    Code ends at the next delimiter of the same kind, or at a longer fence. One that is never closed hides nothing.
    """
    delimiters = [(found[0].strip(), *found.span()) for found in _CODE_DELIMITER.finditer(text)]
    # Going backwards finds the end of every span in one pass.
    closed_at: dict[int, int] = {}  # Where the code ends, for each place at which it could start.
    next_of_kind: dict[tuple[str, int], int] = {}  # Where the nearest delimiter ends, by its character and length.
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
    """Yield the position after each "@" that can begin a mention."""
    for found in _AT_SIGN.finditer(text):
        if _can_begin_mention(text, found.start()):
            yield found.end()


def _can_begin_mention(text: str, at: int) -> bool:
    earliest = max(at - _LONGEST_HANDLE, 0)
    if text[at - 1 : at] == "/":  # A path, unless the slash stands between two handles.
        return bool(_HANDLE_AND_SLASH.search(text, earliest, at))
    slash = text.rfind("/", earliest, at)
    if slash >= 0 and _COMMAND.match(text, slash, at):
        return True
    # An "@" inside a word is a mail address. Look past emphasis, and past the marks that emoji end in.
    while at and (text[at - 1] == "_" or unicodedata.category(text[at - 1]).startswith("M")):
        at -= 1
    before = text[at - 1 : at]
    return not _is_word_character(before) or _unspaced_script(before) is not None


def _continues_name(last: str, rest: str) -> bool:
    """Whether the handle goes on, as in "@ops2", "@ops-lead", "@ops.smith", "@ops/core" and "@ops@social.example"."""
    # A joining character counts only if a letter or a digit comes after it.
    if rest.startswith("_"):
        rest = rest.lstrip("_")
    elif rest.startswith(("-", ".", "/", "@")):
        rest = rest[1:]
    following = rest[:1]
    if following.isalpha() and _unspaced_script(last) != _unspaced_script(following):
        return False  # In "@helperさん", the change of script is the only boundary.
    return _is_word_character(following)


def _fold(text: str) -> str:
    """Make equal what people read as equal: letter case, accents typed apart, and other spellings of a letter."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _OPTIONAL_MARKS.sub("", folded).translate(_PLAIN_SPELLING)


def _is_word_character(character: str) -> bool:
    # Unlike \w, this includes the marks that many scripts write their vowels with.
    return character != "" and unicodedata.category(character)[0] in "LMN"


def _unspaced_script(character: str) -> str | None:
    """Name the character's script if it joins words, or particles to names, without a space."""
    if not character:
        return None
    # A character's name begins with its script, as in "THAI CHARACTER KO KAI" and "KATAKANA-HIRAGANA ...".
    script = unicodedata.name(character, "").replace("-", " ").partition(" ")[0]
    return script if script in _UNSPACED_SCRIPTS else None
