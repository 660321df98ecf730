"""The process's one event loop for ``async def`` handlers.

It lives as long as the process, because async clients bind their connections to the loop that first uses them.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from ..errors import ConfigError
from . import greenlets

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id, since the loop's thread does not survive a fork.


def require_threads(name: str) -> None:
    if greenlets.under_gevent():
        raise ConfigError(f"{name} is async, which does not work under gevent; write a plain function")


def is_current() -> bool:
    """Whether the caller is running on the loop."""
    try:
        return asyncio.get_running_loop() is _loops.get(os.getpid())
    except RuntimeError:
        return False


def start(awaitable: Awaitable[object]) -> tuple[Future[None], Callable[[], object]]:
    """Await it on the loop, with the caller's context variables. Return its outcome, and a way to cancel it."""
    outcome: Future[None] = Future()

    async def run() -> None:
        try:
            result = await awaitable
            while asyncio.iscoroutine(result):  # As in `return d.aio.reply(...)`.
                result = await result
        except BaseException as error:  # Left to asyncio, a SystemExit would stop the loop.
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    return outcome, asyncio.run_coroutine_threadsafe(run(), _loop()).cancel


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=_run_forever, args=[loop], name="laichat-event-loop", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while not loop.is_closed():
        # A task that a handler has started can still raise SystemExit through the loop.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
