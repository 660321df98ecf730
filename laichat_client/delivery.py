"""A message as one subscription handed it out."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from .checks import ParticipantLike
from .errors import InvalidArgumentError, MessageTooLargeError, NotFoundError, ReplyDepthError
from .models import Message, PostResult

_NOTHING_WAS_STORED = (
    TypeError,
    ValueError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
)


class Origin:
    """What the deliveries of one generation of one subscription have in common."""

    __slots__ = ("generation", "replaying", "reply", "subscription", "subscription_id")

    def __init__(self, subscription: object, generation: int, reply: Callable[..., PostResult]) -> None:
        self.subscription = subscription
        self.generation = generation
        self.reply = reply
        self.replaying = False
        """Whether backlog is being handed out; the reader then takes turns with other readers."""
        self.subscription_id = ""
        """From the first delivery: the ready marker need not carry it."""


class Delivery:
    """One delivery of a message. Pass it to ``mark_processed`` when the work on it is done."""

    __slots__ = ("_message", "_origin", "_replay", "_replies", "_sequence", "_size", "_step")

    def __init__(self, message: Message, replay: bool, origin: Origin, sequence: int, size: int) -> None:
        self._message = message
        self._replay = replay
        self._origin = origin
        self._sequence = sequence
        self._size = size
        self._step = "reply"
        self._replies: dict[str, object] = {}

    @property
    def message(self) -> Message:
        """The message. The consumer's own posts are delivered too."""
        return self._message

    @property
    def replay(self) -> bool:
        """Whether the message was stored before this stream began. You may or may not have seen it."""
        return self._replay

    def reply(
        self,
        content: str,
        *,
        step: str | None = None,
        delegate_to: ParticipantLike | None = None,
        timeout: float | None = None,
    ) -> PostResult:
        """Answer the message as ``Client.reply`` does: once, however often it is delivered.

        ``step`` defaults to ``"reply"``, and to ``"error"`` in an agent's ``on_error``. Using a
        step again for another text raises ``ValueError``, since the server would drop that one.
        Blocks for up to the timeout; any thread may call it.
        """
        step = self._step if step is None else step
        reply = content, delegate_to
        first = self._replies.setdefault(step, reply)
        if first != reply:
            raise ValueError(
                f"this delivery already has a different reply with step={step!r}; "
                "name each further reply, as in d.reply(text, step='result')"
            )
        try:
            return self._origin.reply(self._message, content, step=step, delegate_to=delegate_to, timeout=timeout)
        except _NOTHING_WAS_STORED:  # After any other error the step stays taken.
            if first is reply:
                del self._replies[step]
            raise

    def _for_another_attempt(self, step: str) -> Delivery:
        """Return a copy that knows of no replies, with this default step."""
        copy = Delivery(self._message, self._replay, self._origin, self._sequence, self._size)
        copy._step = step
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Delivery belongs to its subscription; send d.message or d.message.to_dict() instead")

    def __repr__(self) -> str:
        return f"<Delivery of message {self._message.id!r}, sequence {self._sequence}, replay={self._replay}>"
