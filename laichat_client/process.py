"""What the SDK must know about its process: signals, forks and gevent."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator

from .errors import ConfigError

FORKED_BESIDE_STREAM = (
    "this process was forked while a subscription was open, and gRPC would crash in it; "
    "fork before subscribing, or use multiprocessing's 'spawn' method"
)
_SIGNAL_CHECK_INTERVAL = 0.2
_GEVENT_POOL_SIZE = 1024

open_streams: dict[object, int] = {}
"""Every running subscription, with the id of the process that started it."""


class Condition(threading.Condition):
    """A condition that survives a signal at any point of its methods, which the standard one does not."""

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            try:
                self.notify_all()  # Clears away the interrupted waiter, and tests who holds the lock.
            except RuntimeError:
                self.acquire()  # Ctrl-C struck just after the lock was released.
                self.notify_all()
            raise

    def notify(self, n: int = 1) -> None:
        with contextlib.suppress(IndexError):  # The handler has woken the waiters in the meantime.
            super().notify(n)


def wait(condition: threading.Condition, timeout: float | None) -> None:
    """Wait on a condition from an application thread. It may return early, so call it in a loop.

    The main thread looks up regularly. A signal handler may have notified just before the wait
    began, and a signal that the kernel gave to another thread does not interrupt the wait.
    """
    if threading.current_thread() is threading.main_thread():
        timeout = _SIGNAL_CHECK_INTERVAL if timeout is None else min(timeout, _SIGNAL_CHECK_INTERVAL)
    condition.wait(timeout)


def wait_until(condition: threading.Condition, done: Callable[[], object], deadline: float | None = None) -> bool:
    """Wait, with the condition's lock held, until ``done()`` or the deadline; return whether it is done."""
    while not done():
        left = None if deadline is None else deadline - time.monotonic()
        if left is not None and left <= 0:
            return False
        wait(condition, left)
    return True


def require_grpc_is_safe() -> None:
    pid = os.getpid()
    if any(owner != pid for owner in list(open_streams.values())):
        raise ConfigError(FORKED_BESIDE_STREAM)


@contextlib.contextmanager
def changing_channels() -> Iterator[None]:
    """Make and close channels inside this."""
    if not _gevent_is_on():
        yield
        return
    _adapt_to_gevent()
    # While gRPC knows of a channel under gevent, it parks a thread for credential plugins, which the
    # SDK does not use. A forked child inherits that thread's wait and hangs at exit. No public API
    # avoids the thread, so the SDK's channels come and go while gRPC's own flag is down.
    from grpc._cython import cygrpc

    activated, cygrpc.g_gevent_activated = getattr(cygrpc, "g_gevent_activated", True), False
    try:
        yield
    finally:
        cygrpc.g_gevent_activated = activated


def _gevent_is_on() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


@functools.cache
def _adapt_to_gevent() -> None:
    import gevent
    from grpc.experimental.gevent import init_gevent

    # Without this, a waiting call freezes every greenlet.
    init_gevent()
    # With it, each waiting call or stream holds a thread of gevent's pool, and ten would starve the
    # rest. The pool starts threads only on demand, so a high limit costs nothing.
    pool = gevent.get_hub().threadpool
    pool.maxsize = max(pool.maxsize, _GEVENT_POOL_SIZE)


def run_where_blocking_is_allowed(work: Callable[[], None], awaited: Container[threading.Thread]) -> None:
    """Run now, unless that would block gevent's hub or a thread that the work waits for.

    Under gevent a signal handler runs in whichever greenlet it finds, and those are among them.
    """
    if _gevent_is_on():
        import gevent

        if gevent.getcurrent() is gevent.get_hub() or threading.current_thread() in awaited:
            gevent.spawn(work)
            return
    work()


def pass_on_interrupt(error: BaseException | None) -> bool:
    """Under gevent, hand the main greenlet a Ctrl-C or exit that struck one of the SDK's; return whether it was one."""
    while error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
        error = error.__context__  # gRPC may stumble while it cleans up after one.
    if error is None or not _gevent_is_on():
        return False
    import gevent

    gevent.get_hub().handle_system_error(type(error), error)
    return True
