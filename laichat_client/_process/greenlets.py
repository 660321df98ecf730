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
    """Make and close channels inside this, so that gRPC works with gevent if that is in use."""
    if not under_gevent():
        yield
        return
    _init_grpc()
    # While gRPC knows of a channel under gevent, it parks a thread for credential plugins, which the
    # SDK does not use. A forked child inherits that thread's wait and hangs at exit. No public API
    # avoids the thread, so the SDK's channels come and go while gRPC's own flag is down.
    cygrpc: Any = sys.modules.get("grpc._cython.cygrpc")
    if not getattr(cygrpc, "g_gevent_activated", False):  # It is down already, or this grpcio has no such flag.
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
    """Run the work now, or in a new greenlet if it would block gevent's hub or a thread that it waits for.

    Under gevent a signal handler runs in whichever greenlet is current, which can be one of those.
    """
    if under_gevent():
        import gevent

        if gevent.getcurrent() is gevent.get_hub() or threading.current_thread() in awaited:
            gevent.spawn(work)
            return
    work()


def forward_interrupt(error: BaseException | None) -> None:
    """Under gevent, pass the main greenlet a Ctrl-C or an exit that struck one of the SDK's."""
    while error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
        error = error.__context__  # gRPC may raise another error while it cleans up.
    if error is not None and under_gevent():
        import gevent

        gevent.get_hub().handle_system_error(type(error), error)
