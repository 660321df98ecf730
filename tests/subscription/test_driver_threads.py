"""The threads that watch a subscription's timers and make its calls."""

import math
import threading

from laichat_client._process.clock import monotonic
from laichat_client._process.signals import Condition, reentrant_lock
from laichat_client._subscription.threads import driver_threads
from laichat_client._subscription.threads.thread_set import ThreadSet

from ..support.waiting import until


def test_the_thread_that_takes_a_slow_call_has_another_watch_the_timers(monkeypatch):
    """The simulation does not see this: there, setting a timer nearly always wakes the other thread as well."""
    monkeypatch.setattr(driver_threads, "_SPARE_THREAD_STAYS", 600)  # Its timeout would wake it too.
    ticks = []
    crashes = []
    due_at = math.inf
    call_may_end = threading.Event()

    def tick():
        ticks.append(monotonic())
        return due_at if ticks[-1] < due_at else math.inf

    lock = reentrant_lock()
    threads = ThreadSet(lock, Condition(lock), crashes.append)
    pool = driver_threads.DriverThreads(lock, threads, tick, is_over=call_may_end.is_set)
    try:
        with lock:
            pool.add(lambda: None)
            pool.start_thread()
        until(lambda: len(ticks) == 3)  # One before the work, one after it, and one of the spare thread.
        with lock:
            due_at = monotonic() + 0.2
            pool.add(call_may_end.wait)
            pool.wake_for_work()
        until(lambda: ticks[-1] >= due_at)
    finally:
        call_may_end.set()
        threads.join()
    assert not crashes and not threads.running
