"""The event loop that runs an agent's ``async def`` handlers.

``serve`` and ``async with`` use the application's loop (``ApplicationLoop``). ``run`` and ``with`` have no loop to use,
so the SDK runs one on a thread of its own (``HandlerLoop``). Either way, a worker thread starts the handler on the
loop, and blocks until it has finished.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable

from ..errors import ConfigError
from . import greenlets
from .threads import DaemonThreads

_CLOSED_CHECK_INTERVAL = 0.2

_own_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id, since a loop's thread does not survive a fork.


class LoopEndedError(Exception):
    """The application's loop has closed or is shutting down. That is no fault of the handler."""


def require_threads(name: str) -> None:
    """Raise ``ConfigError`` under gevent, where the async function with this name could not run."""
    if greenlets.under_gevent():
        raise ConfigError(f"{name} is async, which does not work under gevent; write a plain function")


def shield_from_anyio() -> contextlib.AbstractContextManager[object]:
    """Keep anyio's cancellations out of a block. asyncio's own still get in.

    Once an anyio scope is cancelled, anyio cancels its tasks again at every ``await``, so none of them could wait
    for anything. The SDK does not depend on anyio: if nobody has imported it, there is no such scope.
    """
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext()


def is_cancelled_by_anyio() -> bool:
    """Whether the current task is in a cancelled anyio scope, and outside a shield."""
    anyio = sys.modules.get("anyio")
    return anyio is not None and anyio.current_effective_deadline() == -math.inf


class HandlerLoop:
    """Runs handlers on the SDK's own loop, which starts when the first one needs it."""

    def is_current(self) -> bool:
        """Whether the caller is running on the loop."""
        try:
            running = asyncio.get_running_loop()
        except RuntimeError:
            return False
        return self._is(running)

    def has_ended(self) -> bool:
        return False

    def start(self, awaitable: Awaitable[object]) -> HandlerCall:
        """Await it on the loop, with the caller's context variables."""
        return HandlerCall(awaitable, self._loop(), self.has_ended)

    def _is(self, loop: asyncio.AbstractEventLoop) -> bool:
        return loop is _own_loops.get(os.getpid())

    def _loop(self) -> asyncio.AbstractEventLoop:
        return _own_loop()


class ApplicationLoop(HandlerLoop):
    """Runs handlers on the application's loop, which is the one that is running when this is made.

    ``asyncio.run`` ends by cancelling every asyncio task. To a handler, that looks like any other cancellation, which
    would count as its failure. So this class adds a **watcher**, an asyncio task that does nothing but wait. If the
    watcher is cancelled, the loop is shutting down.
    """

    def __init__(self) -> None:
        self._borrowed = asyncio.get_running_loop()
        self._released: asyncio.Future[None] = self._borrowed.create_future()
        self._watcher = self._borrowed.create_task(self._watch(), name="laichat-agent")

    def has_ended(self) -> bool:
        # Cancelling the watcher cancels its future at once, before any handler sees its own cancellation.
        return self._released.cancelled() or self._watcher.cancelled() or self._borrowed.is_closed()

    def is_closed(self) -> bool:
        return self._borrowed.is_closed()

    def call_at_end(self, callback: Callable[[], None]) -> None:
        """Have the loop call this when it shuts down, or after ``release``."""
        self._watcher.add_done_callback(lambda _: callback())

    async def release(self) -> None:
        """End the watcher, so that the agent leaves no asyncio task behind."""
        if not self._released.done():
            self._released.set_result(None)
        with shield_from_anyio():
            await asyncio.wait([self._watcher])

    async def _watch(self) -> None:
        await self._released

    def _is(self, loop: asyncio.AbstractEventLoop) -> bool:
        return loop is self._borrowed

    def _loop(self) -> asyncio.AbstractEventLoop:
        return self._borrowed


class HandlerCall:
    """One call of an async handler, which runs on the loop while other threads wait for it or cancel it."""

    def __init__(
        self, awaitable: Awaitable[object], loop: asyncio.AbstractEventLoop, loop_has_ended: Callable[[], bool]
    ) -> None:
        self._awaitable = awaitable
        self._loop = loop
        self._loop_has_ended = loop_has_ended
        self._task: asyncio.Task[BaseException | None] | None = None
        self._error: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._call_soon(self._begin)

    def wait(self) -> None:
        """Block until it has finished, and raise what it raised, or ``LoopEndedError``."""
        error = self._wait_for_error()
        if self._task is None and asyncio.iscoroutine(self._awaitable):
            self._awaitable.close()  # It never started, and Python would warn of that.
        if error is not None:
            raise error

    def cancel(self) -> None:
        self._call_soon(lambda: self._task and self._task.cancel())

    def _wait_for_error(self) -> BaseException | None:
        while True:
            try:
                return self._error.get(timeout=_CLOSED_CHECK_INTERVAL)
            except queue.Empty:
                # A loop that is closed just drops its asyncio tasks, and no callback reports that. So look now and
                # then.
                if self._loop.is_closed() and self._error.empty():
                    return LoopEndedError()

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, which wait() reports.
            self._loop.call_soon_threadsafe(callback)

    def _begin(self) -> None:
        if self._loop_has_ended():
            self._error.put(LoopEndedError())
            return
        self._task = self._loop.create_task(self._run())
        self._task.add_done_callback(self._report)

    async def _run(self) -> BaseException | None:
        error = None
        try:
            result = await self._awaitable
            while asyncio.iscoroutine(result):  # The handler ended with `return d.aio.reply(...)`, and no await.
                result = await result
        except BaseException as raised:  # Left to asyncio, a SystemExit would stop the loop.
            error = raised
        # A handler may catch the cancellation of a shutdown, and return. Its work is still not done.
        return LoopEndedError() if self._loop_has_ended() else error

    def _report(self, task: asyncio.Task[BaseException | None]) -> None:
        if not task.cancelled():
            self._error.put(task.result())
            return
        self._task = None  # It was cancelled before its first step.
        self._error.put(LoopEndedError() if self._loop_has_ended() else asyncio.CancelledError())


def _own_loop() -> asyncio.AbstractEventLoop:
    """Return the SDK's loop, and start it if this is its first use.

    It lives as long as the process, and not just for one run of an agent. An async client, such as a model's, binds its
    connections to the first loop that it is used on, and would fail on a second.
    """
    pid = os.getpid()
    if pid not in _own_loops:
        loop = asyncio.new_event_loop()
        # Python waits at exit for the threads of the usual executor, even for those of an abandoned handler.
        loop.set_default_executor(DaemonThreads("laichat-executor"))
        if _own_loops.setdefault(pid, loop) is loop:
            threading.Thread(target=_run_forever, args=[loop], name="laichat-event-loop", daemon=True).start()
        else:
            loop.close()  # Another thread made one first.
    return _own_loops[pid]


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while not loop.is_closed():
        # A handler may start an asyncio task that raises SystemExit, which ends run_forever(). Other handlers still
        # need the loop.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
