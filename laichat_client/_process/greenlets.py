"""What changes when gevent has turned threads into greenlets."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any

from ..errors import ConfigError

_POOL_SIZE = 16_384


def under_gevent() -> bool:
    """Whether gevent has patched ``threading``. That can happen after this module was imported."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def refuse_eventlet() -> None:
    """gRPC cannot yield to eventlet, so an open stream would freeze the whole process."""
    patcher = sys.modules.get("eventlet.patcher")
    if patcher and patcher.is_monkey_patched("thread"):
        raise ConfigError("subscriptions do not work under eventlet; use gevent or plain threads")


@contextlib.contextmanager
def changing_channels() -> Iterator[None]:
    """Make and close channels inside this block. Under gevent, it sets gRPC up for that; otherwise it does nothing."""
    if not under_gevent():
        yield
        return
    _init_grpc()
    # Under gevent, gRPC keeps a thread waiting for credential plugins for as long as it has a channel. The SDK uses no
    # such plugin, and a forked child that inherits the wait hangs at exit. No public API avoids the thread. So gRPC's
    # private flag for gevent is cleared while the SDK makes or closes a channel.
    cygrpc: Any = sys.modules.get("grpc._cython.cygrpc")
    if not getattr(cygrpc, "g_gevent_activated", False):  # It is clear already, or this grpcio has no such flag.
        yield
        return
    cygrpc.g_gevent_activated = False
    try:
        yield
    finally:
        cygrpc.g_gevent_activated = True


@functools.cache
def _init_grpc() -> None:
    import gevent
    from grpc.experimental.gevent import init_gevent

    # Without this, a waiting call freezes every greenlet: https://github.com/grpc/grpc/issues/4629
    init_gevent()
    # With it, each waiting call or stream holds a thread of gevent's pool, and ten would starve the
    # rest. The pool starts threads only on demand, so a high limit costs nothing.
    pool = gevent.get_hub().threadpool
    pool.maxsize = max(pool.maxsize, _POOL_SIZE)
    # On Windows gevent runs on libuv, which rounds a wait up to 1 ms and prints a warning. Any of the SDK's waits
    # can be that short, since the rest of a deadline can. The rounding does no harm, and a user could not avoid it.
    warnings.filterwarnings("ignore", "libuv only supports millisecond timer resolution", UserWarning)


def run_blocking(work: Callable[[], None], awaited: Container[threading.Thread]) -> None:
    """Run work that blocks until the ``awaited`` threads have ended. Under gevent, it may go to a new greenlet.

    A signal handler may close a subscription, and gevent runs that handler in whichever greenlet is current. That can
    be gevent's hub, which must never block. It can also be one of the awaited threads, which would wait for itself.
    """
    if under_gevent():
        import gevent

        if gevent.getcurrent() is gevent.get_hub() or threading.current_thread() in awaited:
            gevent.spawn(work)
            return
    work()


def forward_interrupt(error: BaseException | None) -> None:
    """Under gevent, pass a ``KeyboardInterrupt`` or ``SystemExit`` on to the main greenlet.

    With real threads, Ctrl-C is always raised in the main thread. Under gevent it is raised in whichever greenlet is
    running. If that is one of the SDK's, which catch every error, the application would never see it.
    """
    while error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
        error = error.__context__  # gRPC may raise another error while it cleans up.
    if error is not None and under_gevent():
        import gevent

        gevent.get_hub().handle_system_error(type(error), error)
