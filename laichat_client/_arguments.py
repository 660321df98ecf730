"""Turn the application's arguments into clean values, or say what is wrong before anything is sent."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from typing import Any, TypeAlias, TypeVar
from uuid import UUID

from .models import Message, Participant, PostResult, Topic

T = TypeVar("T")
FilePath: TypeAlias = str | os.PathLike[str]
TopicLike: TypeAlias = Topic | UUID | str
MessageLike: TypeAlias = Message | PostResult | UUID | str
ParticipantLike: TypeAlias = Participant | UUID | str

MAX_SEQUENCE = 2**63 - 1
# Longer waits overflow the timers of locks and of gRPC. A month stands in for infinity.
_LONGEST_WAIT = 30 * 86400.0

is_uuid = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}").fullmatch


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


NOT_GIVEN: Any = _NotGiven()
"""The default of an argument for which ``None`` is a mistake."""


def seconds(name: str, value: float, *, zero: bool = True) -> float:
    """Return a duration that every timer can take. ``zero`` says whether zero is allowed."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not (value > 0 or (zero and value == 0)):  # Put this way round, it refuses NaN too.
        allowed = "zero or more" if zero else "more than zero"
        raise ValueError(f"{name} must be {allowed} seconds, not {value}")
    return min(value, _LONGEST_WAIT)


def integer(name: str, value: int, *, least: int = 0) -> int:
    """Return a number that fits the proto's int64."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return min(value, MAX_SEQUENCE)


def sequence(name: str, value: int, cure: str) -> int:
    """Return a message's sequence. ``cure`` is the advice for a caller who has passed a time instead."""
    if isinstance(value, date):
        raise TypeError(f"{name} must be a sequence number, not a {type(value).__name__}; {cure}")
    return integer(name, value)


def flag(name: str, value: bool) -> bool:
    if value not in (True, False):  # The string "false" would count as true.
        raise TypeError(f"{name} must be True or False")
    return value


def text(name: str, value: str, *, blank: bool = False) -> str:
    """Return a text that protobuf can encode and the service can store."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not blank and (not value or value.isspace()):
        raise ValueError(f"{name} is empty")
    if "\0" in value:
        raise ValueError(f"{name} contains a NUL character, which the service cannot store")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid text: character {error.start} is a lone surrogate") from None
    return value


def repaired_text(name: str, value: str) -> str:
    """Like ``text``, but characters that cannot be stored become U+FFFD. A model's answer is worth more than those."""
    if isinstance(value, str):
        value = value.replace("\0", "\ufffd")
        if not value.isascii():
            value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text(name, value)


def several(name: str, values: Iterable[T]) -> list[T]:
    """Return the values as a list. A string is refused, as it would count as a list of letters."""
    if isinstance(values, (str, bytes)) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}; wrap a single value in a list")
    return list(values)


def function(name: str, value: Callable[..., Any], parameters: str, *, may_be_async: bool = False) -> bool:
    """Check that it can be called with the parameters, which are separated by commas. Return whether it is async."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    candidates = (value, type(value).__call__)  # The second is for an object that can be called.
    if any(inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one) for one in candidates):
        cure = "decorate it with @contextmanager" if name == "the hook" else "remove its yield"
        raise TypeError(f"{name} is a generator, whose body would never run; {cure}")
    is_async = any(map(inspect.iscoroutinefunction, candidates))
    if is_async and not may_be_async:
        raise TypeError(f"{name} is async, but must be a plain function")
    try:
        _signature(value).bind(*parameters.split(","))
    except TypeError:
        raise TypeError(f"{name} must take ({parameters})") from None
    except ValueError:
        pass  # Some built-ins have no signature.
    return is_async


def _signature(value: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # By default Python evaluates the annotations here, and fails on a name imported under TYPE_CHECKING.
        return inspect.signature(value, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    return inspect.signature(value, follow_wrapped=False)


def decision(result: object) -> bool:
    """Check what a ``when`` function returned. A coroutine would always count as true."""
    if inspect.isawaitable(result) or inspect.isgenerator(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(f"when returned a {type(result).__name__}; it must be a plain function")
    return bool(result)


def aliases(value: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"aliases must be a mapping of locales to names, not {type(value).__name__}")
    return {text("an alias's locale", locale): text("an alias", name, blank=True) for locale, name in value.items()}


def identifier(name: str, value: UUID | str, kinds: str) -> str:
    """Return a UUID in the server's spelling, and any other name without the spaces around it."""
    if isinstance(value, str):
        value = text(name, value).strip()
        if not value.islower() and is_uuid(value):  # The cheap test first: most ids come from the server.
            return value.lower()
        return value
    if not isinstance(value, UUID):
        raise TypeError(f"{name} must be {kinds}, not {type(value).__name__}")
    return str(value)


def topic_name(topic: TopicLike) -> str:
    """Return a UUID or a slug."""
    return topic.id if isinstance(topic, Topic) else identifier("the topic", topic, "a Topic, a UUID or a slug")


def message_or_id(name: str, value: MessageLike) -> Message | str:
    """Return the message if the caller gave one, which saves fetching it, and otherwise its id."""
    if isinstance(value, Message):
        return value
    if isinstance(value, PostResult):
        return value.message
    return identifier(name, value, "a Message, a PostResult or a message id")


def message_id(name: str, value: MessageLike) -> str:
    found = message_or_id(name, value)
    return found if isinstance(found, str) else found.id


def author_id(name: str, value: ParticipantLike) -> str:
    return value.author_id if isinstance(value, Participant) else identifier(name, value, "a Participant or an id")


def image_type(image: bytes) -> str | None:
    """Return the content type that the first bytes announce, if the service takes it as an avatar."""
    if image.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if image.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if image.startswith(b"RIFF") and image[8:12] == b"WEBP":
        return "image/webp"
    return None
