"""Stopping agents on signals. The first one drains them, and a later one abandons their handlers.

One Ctrl-C often arrives twice. The terminal or a supervisor signals the whole process group, and a launcher in
that group, such as ``uv run``, passes its own copy on as well. So signals that come close together are one stop.
"""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from .._process.clock import monotonic
from .._process.signals import STOP_SIGNALS, on_main_thread
from .runner import Phase, Runner

ONE_STOP = 1.0
"""Signals within this many seconds of the first are copies of it."""
_WAIT_FOR_COPY = 0.4  # uv passes SIGINT on after 0.2 s.


class _StoppedWhileStarting(KeyboardInterrupt):
    """Raised by the signal handler while the agent is subscribing, to end those blocking calls at once."""


class SignalHandler:
    """Stops one or several agents. ``interrupts_start`` is for ``run``, whose start blocks the main thread."""

    def __init__(self, *, interrupts_start: bool) -> None:
        self.runners: list[Runner] = []
        self._interrupts_start = interrupts_start
        self._first_signal_at: float | None = None
        self._previous: dict[int, Any] = {}

    def __call__(self, number: int, _: object) -> None:
        now = monotonic()
        is_first = self._first_signal_at is None
        if self._first_signal_at is None:
            self._first_signal_at = now
        elif now - self._first_signal_at < ONE_STOP:
            return
        for runner in list(self.runners):
            runner.stop(hurry=not is_first, by_signal=True)
            # Raising skips the drain. That is safe, since Runner._start changes the phase before any handler can run.
            if self._interrupts_start and runner.phase is Phase.STARTING:
                raise _StoppedWhileStarting

    def wait_for_copy(self) -> float:
        """Return for how many more seconds this handler should stay installed, now that the agent has stopped.

        An idle agent stops before the signal's copy arrives. If the usual handler were back by then, the copy would
        interrupt the application's cleanup.
        """
        if self._first_signal_at is None:
            return 0.0
        return max(self._first_signal_at + _WAIT_FOR_COPY - monotonic(), 0.0)

    def install(self, number: int) -> None:
        self._previous[number] = signal.signal(number, self)

    def uninstall(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) is self:  # Otherwise the application has installed its own since.
                signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def stopping_on_signals(runner: Runner) -> Iterator[None]:
    """Handle the stop signals during the block. This is for ``run``, and does nothing off the main thread."""
    if not on_main_thread():
        yield
        return
    handler = SignalHandler(interrupts_start=True)
    handler.runners.append(runner)
    try:
        with suppress(_StoppedWhileStarting):
            for number in STOP_SIGNALS:
                handler.install(number)
            yield
        time.sleep(handler.wait_for_copy())
    finally:
        handler.uninstall()


@contextmanager
def stopping_on_free_signals(runner: Runner) -> Iterator[SignalHandler]:
    """Handle those stop signals for which the application has installed no handler. This is for ``serve``.

    An agent often serves beside a web server, which needs its own handlers. Several agents that serve share one
    ``SignalHandler``, so that one Ctrl-C stops them all.
    """
    current = {number: signal.getsignal(number) for number in STOP_SIGNALS} if on_main_thread() else {}
    shared = [one for one in current.values() if isinstance(one, SignalHandler)]
    handler = shared[0] if shared else SignalHandler(interrupts_start=False)
    handler.runners.append(runner)
    try:
        for number in current:
            if _is_default(current[number]):
                handler.install(number)
        yield handler
    finally:
        handler.runners.remove(runner)
        if not handler.runners:
            handler.uninstall()


@contextmanager
def ignoring_copy_of_signal(error: BaseException | None) -> Iterator[None]:
    """Ignore stop signals for the first second of the drain at the end of ``with agent``, if one may have ended it.

    ``error`` is the exception that ended the block. An agent in the background installs no signal handler, so the copy
    of that signal would raise the same exception again, and cut the drain short.
    """
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS} if on_main_thread() else {}
    began = monotonic()

    def may_have_raised(handler: object) -> bool:
        if isinstance(error, asyncio.CancelledError):  # asyncio.run() turns Ctrl-C into a cancellation.
            return _is_default(handler)
        return isinstance(error, (KeyboardInterrupt, SystemExit))

    def pass_on_later_signals(number: int, frame: FrameType | None) -> None:
        if monotonic() - began >= ONE_STOP:
            handlers[number](number, frame)

    handlers = {int(number): one for number, one in previous.items() if callable(one) and may_have_raised(one)}
    for number in handlers:
        signal.signal(number, pass_on_later_signals)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is pass_on_later_signals:
                signal.signal(number, handler)


def _is_default(handler: object) -> bool:
    # Since Python 3.11, asyncio.run() installs a handler for SIGINT. The application did not choose it, and it would
    # cancel the running handlers. So it counts as a default, which the agent may replace.
    is_asyncios = getattr(getattr(handler, "func", None), "__module__", "") == "asyncio.runners"
    return handler is signal.SIG_DFL or handler is signal.default_int_handler or is_asyncios


# A forked child inherits the agent's signal handler, but has no agent to stop, so terminate() would not end it.
# Another Python handler would not do either, since none runs while the child is busy in C. So the hooks below give
# the child the system's default action.
#
# Python drops a signal that reaches a child before its fork hooks have run. So the signals are blocked from just before
# the fork until then, which makes the kernel keep them.

if sys.platform != "win32":
    _forking = threading.local()

    def _taken_signals() -> set[int]:
        return {number for number in STOP_SIGNALS if isinstance(signal.getsignal(number), SignalHandler)}

    def _block_before_fork() -> None:
        taken = _taken_signals()
        newly_blocked = taken - signal.pthread_sigmask(signal.SIG_BLOCK, taken)
        # Under gevent, another greenlet of this thread may be in the middle of a fork too.
        vars(_forking).setdefault("blocked", set()).update(newly_blocked)

    def _unblock_after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("blocked", ()))

    def _reset_in_child() -> None:
        taken = _taken_signals()
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        _unblock_after_fork()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, taken)  # That other greenlet may have blocked them.

    os.register_at_fork(before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_reset_in_child)
