"""The two lines in which an agent says that it is ready, and that it is stopping."""

from __future__ import annotations

import contextlib
import logging
import sys

from .._transport.sanitize import printable

log = logging.getLogger("laichat_client.agent")

_MOST_TOPICS_NAMED = 10


class Announcer:
    """Logs the two lines, or prints them if they would otherwise be seen by nobody.

    A first bot sets up no logging, and would look dead in its terminal. ``may_print`` is false for an agent that runs
    in the background, where the terminal belongs to the rest of the application.
    """

    def __init__(self, *, may_print: bool) -> None:
        self._may_print = may_print

    def ready(self, name: str, slugs: list[str]) -> None:
        topics = ", ".join(slugs[:_MOST_TOPICS_NAMED]) or "no topic yet"
        if len(slugs) > _MOST_TOPICS_NAMED:
            topics += f" and {len(slugs) - _MOST_TOPICS_NAMED} more"
        self._say(f"Ready as {name}, listening to {topics}.")

    def draining(self, busy: int, *, by_signal: bool) -> None:
        """Say that the agent is waiting for its handlers.

        The hint about Ctrl-C is given only if a signal stopped the agent. Otherwise Ctrl-C would be a first signal, and
        only a second one ends the wait.
        """
        handlers = "1 handler" if busy == 1 else f"{busy} handlers"
        waiting = f"Stopping: waiting for {handlers} to finish." if busy else "Stopping."
        self._say(f"{waiting} Press Ctrl-C again to stop at once." if by_signal else waiting)

    def _say(self, line: str) -> None:
        line = printable(line)
        if self._may_print and not log.hasHandlers() and _stderr_is_terminal():
            with contextlib.suppress(OSError):  # A terminal that has hung up must not cut the drain short.
                print(line, file=sys.stderr, flush=True)
        else:
            log.info("%s", line)


def _stderr_is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None under pythonw, and a daemon may have closed it.
        return False
