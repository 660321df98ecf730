"""Locking and waiting in a way that survives Ctrl-C and signal handlers.

Python can run a signal handler between almost any two steps of the main thread. That causes two kinds of trouble:

- The handler may call ``stop`` or ``close``, which need a lock that the interrupted code holds. So those locks are
  re-entrant. ``threading.Event`` has a plain lock inside, and must not be used where a handler may set it.
- The handler may raise, as Ctrl-C does, just as a lock is taken or released. If the lock then stays held, every other
  thread hangs. ``reentrant_lock`` and ``Condition`` close those gaps.

One gap has to be avoided by hand. Since Python 3.13, the jump back to the top of a loop can lie outside the ``with``
statement around that loop. Ctrl-C at that jump would skip the release of the lock
(https://github.com/python/cpython/issues/130279). A test looks for such loops. If it finds yours, move the loop into a
function of its own.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from typing import cast

from .clock import monotonic

SIGNAL_CHECK_INTERVAL = 0.2

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
"""The signals that ask a program to stop."""
if sys.platform == "win32":
    STOP_SIGNALS.append(signal.SIGBREAK)  # No process can send SIGTERM there, so supervisors send Ctrl-Break.


def on_main_thread() -> bool:
    """Only the main thread runs signal handlers, or can install them."""
    return threading.current_thread() is threading.main_thread()


def reentrant_lock() -> threading.RLock:
    """Return an ``RLock`` that a ``with`` statement releases wherever Ctrl-C strikes."""
    lock = threading.RLock()
    if sys.version_info[:2] != (3, 14):
        return lock
    # Python 3.14 runs signal handlers just after a call to a built-in __enter__. If one raises there, the lock is
    # taken, but __exit__ is never called: https://github.com/python/cpython/pull/150911
    # It runs no handler after an operator. So this subclass takes the lock through the ~ operator.
    methods = {"__invert__": type(lock).acquire, "__enter__": lambda self: ~self}
    lock_class = type("RLock", (type(lock),), methods)
    return cast("threading.RLock", lock_class())


class Condition(threading.Condition):
    """A condition that survives a signal at any point of its methods, which the standard one does not.

    Give it a re-entrant lock. Waiting releases all of that lock's levels, so a signal handler that
    interrupts the holder can take the lock too, and can even wait for other threads.
    """

    def wait(self, timeout: float | None = None) -> bool:
        """Wait as usual. It may return early, so call it in a loop."""
        # The main thread wakes every 200 ms to run signal handlers. The kernel may have given the
        # signal to another thread, or a handler may have notified just before the wait began.
        if on_main_thread():
            timeout = SIGNAL_CHECK_INTERVAL if timeout is None else min(timeout, SIGNAL_CHECK_INTERVAL)
        try:
            return super().wait(timeout)
        except BaseException:
            # An interrupted wait() can leave two things wrong. Its waiter may still be listed, and would swallow a
            # later notify(), so wake them all. And it may have released the lock without taking it back.
            try:
                self.notify_all()
            except RuntimeError:  # The lock is not held.
                self.acquire()
                self.notify_all()
            raise

    def wait_until(self, done: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait until ``done()`` is true or the deadline has passed, and return whether it is true."""
        while not done():
            left = None if deadline is None else deadline - monotonic()
            if left is not None and left <= 0:
                return False
            self.wait(left)
        return True

    def notify(self, n: int = 1) -> None:
        """Wake waiters as usual, even if a signal handler interrupts this and wakes them too."""
        try:  # noqa: SIM105 - suppress() would add to the delay of a lone message.
            super().notify(n)
        except IndexError:
            pass  # A signal handler has woken the waiters in the meantime.
