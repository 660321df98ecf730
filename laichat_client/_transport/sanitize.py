"""Clean up text that people typed, and make other people's text safe to print or log."""

import re

# C0 and C1 controls, line separators, the controls that reorder text, and lone surrogates.
_UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Return the text on one line, with every control character written as its escape."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: found[0].encode("unicode_escape").decode(), text)


def trimmed(text: str) -> str:
    """Drop what editors and shells leave around a value: a byte order mark, spaces and line ends."""
    return text.strip().lstrip("\ufeff").strip()


def unquoted(setting: str) -> str:
    """Trim a setting, and drop a matching pair of quotes, which ``docker --env-file`` passes on."""
    setting = trimmed(setting)
    if len(setting) >= 2 and setting[0] == setting[-1] and setting[0] in "\"'":
        return setting[1:-1].strip()
    return setting
