"""How a handler's ``ask`` sleeps between its polls of History.

An ask finds its answer by polling (see ``_calls.replies``), and outside an agent it polls each second. But an agent's
stream brings every reply anyway. So here an ask sleeps until the stream shows a reply in its conversation, and only
then polls to see whether that is its answer. Hundreds of asks can wait at little cost.

While the stream is down, or flow control holds its topic back, no reply can wake an ask. It then polls as usual.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from .._process.clock import monotonic
from .._process.signals import Condition
from .._transport.scope import Interrupt
from ..models import Message

# A stream can lose a message or fall silent unnoticed, so an ask polls this often even if nothing wakes it.
_POLL_INTERVAL_WITH_A_STREAM = 10.0
# Streams stay open while the service's database is down, so only a poll can notice that outage and extend the timeout.
# An ask with a short timeout therefore polls more often, so that an unnoticed outage takes only a small share of it.
_POLLS_IN_A_TIMEOUT = 10
_SHORTEST_POLL_INTERVAL = 1.0
# With hundreds of asks those polls add up, for the agent and for the service. Each ask then polls less often.
_MOST_POLLS_A_SECOND = 20
# Nothing wakes an ask when its stream stops flowing, or when its asyncio task is cancelled. So it wakes this often to
# check for both, which takes no call.
_CHECK_INTERVAL = 0.75


class WaitingAsk:
    """One call of ``ask``. That call's ``Waiter`` uses it as its ``PollTimer``."""

    def __init__(
        self,
        lock: threading.RLock,
        conversation: str,
        deadline: float,
        interrupt: Interrupt,
        stream_is_flowing: Callable[[], bool],
        rare_poll_interval: Callable[[float], float],
    ) -> None:
        self.conversation = conversation
        self.deadline = deadline
        self.interrupt = interrupt
        self._stream_is_flowing = stream_is_flowing
        self._timeout = deadline - monotonic()
        self._rare_poll_interval = rare_poll_interval
        self._woken = Condition(lock)  # Not an Event, since a signal handler that sets one can deadlock.
        self._should_poll = False

    def wake(self) -> None:
        """Make the ask poll. If it is polling just now, it will poll once more. Hold the agent's lock."""
        self._should_poll = True
        self._woken.notify()

    def wait_for_poll(self, poll_at: float) -> None:
        """Sleep until a poll is worth making. ``poll_at`` counts only while the stream is not flowing."""
        with self._woken:
            self._sleep(poll_at)
            # Clear the flag before the poll, not after it. A reply that comes during the poll may be too late for it.
            self._should_poll = False

    def _sleep(self, poll_at: float) -> None:
        began = monotonic()
        while True:
            self.interrupt()
            rare_poll_at = min(began + self._rare_poll_interval(self._timeout), self.deadline)
            due_at = rare_poll_at if self._stream_is_flowing() else poll_at
            now = monotonic()
            if self._should_poll or now >= due_at:
                return
            self._woken.wait_until(lambda: self._should_poll, min(due_at, now + _CHECK_INTERVAL))


class WaitingAsks:
    """All the asks of an agent, by the id of their conversation's first message. The agent's lock guards it."""

    def __init__(self) -> None:
        self._by_conversation: dict[str, list[WaitingAsk]] = {}
        self._count = 0

    def rare_poll_interval(self, timeout: float) -> float:
        """Return the seconds between the polls of an ask that nothing wakes."""
        wanted = min(_POLL_INTERVAL_WITH_A_STREAM, timeout / _POLLS_IN_A_TIMEOUT)
        return max(wanted, _SHORTEST_POLL_INTERVAL, self._count / _MOST_POLLS_A_SECOND)

    def register(self, ask: WaitingAsk) -> None:
        self._count += 1
        self._by_conversation.setdefault(ask.conversation, []).append(ask)

    def unregister(self, ask: WaitingAsk) -> None:
        self._count -= 1
        self._by_conversation[ask.conversation].remove(ask)
        if not self._by_conversation[ask.conversation]:
            del self._by_conversation[ask.conversation]

    def wake_for(self, message: Message) -> None:
        """Wake the asks that this message may answer."""
        if self._by_conversation and message.reply_to_message_id:
            for ask in self._by_conversation.get(message.root_message_id, ()):
                ask.wake()

    def wake_all(self) -> None:
        for asks in list(self._by_conversation.values()):
            for ask in asks:
                ask.wake()
