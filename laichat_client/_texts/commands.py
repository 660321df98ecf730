"""Recognise ``/deploy x``, ``/deploy@name x`` and ``@name /deploy x`` at the start of a text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from . import mentions

_NAME = r"\w[\w-]{0,63}"
_SPACES = re.compile(r"[\s\ufeff]*")
_AFTER_MENTION = re.compile(r"[\s,:，：、]+")
_SLASH_AND_NAME = re.compile(rf"/({_NAME})")
# Any agent's name, as far as it can be told without knowing that agent.
_SOME_HANDLE = re.compile(r"[^\s,:，：、]{1,64}")
# People end a command as they end a sentence. But "/usr/bin" and "/deploy.sh" are paths.
_END = re.compile(r"[.,:;!?]{0,3}(?:\s|\Z)")
_MAY_BE_ADDRESSED = re.compile(rf"{_SPACES.pattern}(?:{mentions.AT_SIGN}[^/]{{1,200}}/|/{_NAME}{mentions.AT_SIGN})")
_AT_SIGN = re.compile(mentions.AT_SIGN)


class Command(NamedTuple):
    name: str
    """In lower case, without the slash."""
    argument: str
    is_for_me: bool
    """Whether it names this agent, or nobody."""


def check_name(name: str) -> str:
    """Return a command's name as ``parse`` gives it."""
    if callable(name):
        raise TypeError('this decorator needs the name of a command, as in @agent.on_command("deploy")')
    if not isinstance(name, str):
        raise TypeError(f"the command's name must be a string, not {type(name).__name__}")
    bare = name.strip().removeprefix("/")
    if not re.fullmatch(_NAME, bare):
        raise ValueError(f"a command's name is one word of up to 64 letters, digits, '_' and '-', not {name!r}")
    return bare.lower()


def may_be_addressed(text: str) -> bool:
    """Whether ``parse`` needs the agent's names for this text."""
    return _MAY_BE_ADDRESSED.match(text) is not None


def parse(text: str, own_names: Sequence[str]) -> Command | None:
    """Return the command that the text begins with, whoever it is for."""
    position = _end_of(_SPACES, text, 0)
    is_for_me = True
    if _AT_SIGN.match(text, position):
        position, is_for_me = _addressee(text, position + 1, own_names)
        position = _end_of(_AFTER_MENTION, text, position)
    found = _SLASH_AND_NAME.match(text, position)
    if found is None:
        return None
    position = found.end()
    if _AT_SIGN.match(text, position):
        position, is_mine = _addressee(text, position + 1, own_names)
        is_for_me = is_for_me and is_mine
    end = _END.match(text, position)
    return None if end is None else Command(found[1].lower(), text[end.end() :].strip(), is_for_me)


def _addressee(text: str, start: int, own_names: Sequence[str]) -> tuple[int, bool]:
    """Return where the name after an "@" ends, and whether it is this agent's."""
    end = mentions.end_of_name(text, start, own_names)
    return (_end_of(_SOME_HANDLE, text, start), False) if end is None else (end, True)


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
