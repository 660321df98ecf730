"""Running a call on a thread that it has to itself."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_Mailbox: TypeAlias = "queue.SimpleQueue[Callable[[], None]]"

_IDLE_THREAD_STAYS = 0.1  # Starting a thread for each of many quick calls costs a fifth of their speed.


class DaemonThreads(ThreadPoolExecutor):
    """Gives each call a daemon thread. In a pool, long calls would starve the rest and hold up the exit.

    It derives from the pool only because asyncio and gRPC ask for that class.
    """

    def __init__(self, thread_name: str) -> None:
        super().__init__()
        self._thread_name = thread_name
        self._idle: dict[int, list[_Mailbox]] = {}  # By process id, since threads do not survive a fork.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except StopIteration as error:  # asyncio refuses this one, and its caller would wait for ever.
                future.set_exception(RuntimeError(f"a function raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)

        idle = self._idle.setdefault(os.getpid(), [])
        try:
            mailbox = idle.pop()
        except IndexError:
            mailbox = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[mailbox, idle], name=self._thread_name, daemon=True).start()
        mailbox.put(run)
        return future


def _serve(mailbox: _Mailbox, idle: list[_Mailbox]) -> None:
    while True:
        try:
            run = mailbox.get(timeout=_IDLE_THREAD_STAYS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # If it is not listed, a call is on its way.
                idle.remove(mailbox)
                return
        else:
            run()
            idle.append(mailbox)


_threads = DaemonThreads("laichat-call")


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Like ``asyncio.to_thread``, but the call never waits for a free thread."""
    return asyncio.get_running_loop().run_in_executor(_threads, contextvars.copy_context().run, function)
