"""Stopping agents on SIGINT and SIGTERM. The first signal drains them, and the second abandons their handlers."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._process.signals import on_main_thread
from .runner import Lifecycle, Runner

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _StoppedWhileStarting(KeyboardInterrupt):
    """Ends the blocking calls of a start at once."""


class _SignalHandler:
    def __init__(self, *, interrupts_start: bool) -> None:
        self.runners: list[Runner] = []
        self._interrupts_start = interrupts_start
        self._pid = os.getpid()
        self._signalled = False
        self._previous: dict[int, Any] = {}

    def __call__(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:
            # A handler forked, and its child must not swallow the signal that is to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
        hurry = self._signalled
        self._signalled = True
        for runner in list(self.runners):
            runner.stop(hurry=hurry)
            if self._interrupts_start and runner.phase is Lifecycle.STARTING:
                raise _StoppedWhileStarting

    def install(self, number: int) -> None:
        self._previous[number] = signal.signal(number, self)

    def uninstall(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) is self:  # Otherwise the application has installed its own since.
                signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def stopping_on_signals(runner: Runner) -> Iterator[None]:
    """For ``run``, which takes both signals for as long as it blocks the main thread."""
    if not on_main_thread():
        yield
        return
    handler = _SignalHandler(interrupts_start=True)
    handler.runners.append(runner)
    try:
        with suppress(_StoppedWhileStarting):
            for number in _SIGNALS:
                handler.install(number)
            yield
    finally:
        handler.uninstall()


@contextmanager
def stopping_on_free_signals(runner: Runner) -> Iterator[None]:
    """For ``serve``, which leaves the signals to a web server that has them. Agents that serve share one handler."""
    if not on_main_thread():
        yield
        return
    current = {number: signal.getsignal(number) for number in _SIGNALS}
    shared = [one for one in current.values() if isinstance(one, _SignalHandler)]
    handler = shared[0] if shared else _SignalHandler(interrupts_start=False)
    handler.runners.append(runner)
    try:
        for number in _SIGNALS:
            if _is_default(current[number]):
                handler.install(number)
        yield
    finally:
        handler.runners.remove(runner)
        if not handler.runners:
            handler.uninstall()


def _is_default(handler: object) -> bool:
    # Since Python 3.11, asyncio.run() installs a handler for SIGINT. It would cancel the handlers at work.
    is_asyncios = getattr(getattr(handler, "func", None), "__module__", "") == "asyncio.runners"
    return handler is signal.SIG_DFL or handler is signal.default_int_handler or is_asyncios
