"""The driver's own threads. They watch the timers and triggers, and do the work that must not hold the lock.

A quiet subscription has one of them, asleep until the next timer. When there is work, such as sending an ACK, that
thread does it itself. First it makes sure that a spare thread is there to watch in its place, so that a slow call
delays nothing else. The spare thread ends once work has stopped coming.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable

from ..._process.clock import monotonic
from ..._process.signals import Condition
from .thread_set import ThreadSet

# In seconds. It is longer than the usual ACK interval, so that a busy loop does not start a thread for each ACK.
_SPARE_THREAD_STAYS = 0.2


class DriverThreads:
    """Callers hold the subscription's lock.

    :param tick: Runs the machines that have a trigger or a due timer, and returns when the next timer is due.
    :param is_over: Whether every machine has ended, so that no further work can come.
    """

    def __init__(
        self, lock: threading.RLock, threads: ThreadSet, tick: Callable[[], float], is_over: Callable[[], bool]
    ) -> None:
        self.wakeup = Condition(lock)
        """Notify this after queueing a trigger, or a timer that is earlier than all others."""
        self._lock = lock
        self._threads = threads
        self._tick = tick
        self._is_over = is_over
        self._work: deque[Callable[[], None]] = deque()
        self._next_timer_at = math.inf
        self._idle = 0  # The threads that have no work, whether or not they are waiting yet.
        self._last_work_at = 0.0
        self.disowned = False
        """Set in a forked child, without the lock. It puts the threads to sleep for good."""

    def start_thread(self) -> None:
        self._threads.start("driver", self._serve)
        self._idle += 1

    def add(self, work: Callable[[], None]) -> None:
        """Queue some work, and wake nobody.

        A thread that is running ``tick`` finds the work by itself. Any other caller must call ``wake_for_work`` next,
        as ``Driver.dispatch`` does.
        """
        self._work.append(work)

    def wake_for_work(self) -> None:
        if self._work:
            self.wakeup.notify()

    def _serve(self) -> None:
        while work := self._next_work():
            self._threads.guard(work)
            with self._lock:
                self._idle += 1

    def _next_work(self) -> Callable[[], None] | None:
        """Run the machines until there is work. Return ``None`` if this thread is no longer needed."""
        with self._lock:
            try:
                if not self._wait_for_work():
                    self.wakeup.notify()  # Another thread takes over the timers, or ends too.
                    return None
                if self._idle == 1:
                    self._start_spare_thread()
                # The other threads may be asleep without a timeout. If there is more work, or a timer to watch while
                # this thread is busy, wake one.
                if len(self._work) > 1 or self._next_timer_at < math.inf:
                    self.wakeup.notify()
                self._last_work_at = monotonic()
                return self._work.popleft()
            finally:
                self._idle -= 1

    def _start_spare_thread(self) -> None:
        # A process at its limit of threads cannot start one. Nor can early releases of Python 3.12, at exit:
        # https://github.com/python/cpython/issues/113964
        # Go on without the spare. The timers wait for this work, which is better than leaving marks unsent.
        with contextlib.suppress(RuntimeError):
            self.start_thread()

    def _wait_for_work(self) -> bool:
        while True:
            # Under gevent these threads are greenlets, which a forked child inherits. They must not act on the parent's
            # streams there. They must not end either, or `threading` prints a traceback. So they sleep.
            self.wakeup.wait_until(lambda: not self.disowned)
            self._next_timer_at = self._tick()
            if self._work:
                return True
            now = monotonic()
            leave_at = self._leave_at()
            if now >= leave_at:
                return False
            wake_at = min(leave_at, self._next_timer_at)
            self.wakeup.wait(None if wake_at == math.inf else wake_at - now)

    def _leave_at(self) -> float:
        """Return when an idle thread is to end. One stays until the end, and a second while work keeps coming."""
        if self._idle > 2 or self._is_over():
            return 0.0
        if self._idle == 2:
            return self._last_work_at + _SPARE_THREAD_STAYS
        return math.inf
