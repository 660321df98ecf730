"""Running a call on a thread that it has to itself."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):
    """Gives each call a new daemon thread.

    A call can last for minutes, as an ``ask`` does. In a pool, a few of those would leave no thread for the other
    calls, and Python would wait for them at exit. This derives from the pool only because asyncio and gRPC ask for that
    class.
    """

    def __init__(self, thread_name: str) -> None:
        super().__init__()
        self._thread_name = thread_name

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except StopIteration as error:
                # An asyncio future refuses to hold this exception, so whoever awaits it would wait for ever.
                future.set_exception(RuntimeError(f"a function raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name=self._thread_name, daemon=True).start()
        return future


_threads = DaemonThreads("laichat-call")


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Like ``asyncio.to_thread``, but the call never waits for a free thread."""
    return asyncio.get_running_loop().run_in_executor(_threads, contextvars.copy_context().run, function)
