"""Keep gRPC from aborting a forked child that is about to run a command.

gRPC restarts its threads in the child, and one of them polls a file descriptor. ``subprocess`` then closes the child's
descriptors. If that thread has not begun to wait on its descriptor by then, it aborts the process. That happens about
once in 70 forks: https://github.com/grpc/grpc/issues/43055

So a hook in ``fork`` holds the child up until gRPC's threads have gone to sleep.
"""

import contextlib
import os

from .clock import monotonic

_LONGEST_WAIT = 0.2


def wait_for_sleeping_threads() -> None:
    """Return once no other thread of the process is running, or after ``_LONGEST_WAIT``."""
    deadline = monotonic() + _LONGEST_WAIT
    with contextlib.suppress(OSError):  # Only Linux has /proc, and that poller.
        # Look twice, since one thread may wake another while the list is read.
        while monotonic() < deadline and any(_count_running() > 1 for _ in range(2)):
            os.sched_yield()  # Not time.sleep(): under gevent, that would run the parent's greenlets in the child.


def _count_running() -> int:
    """Count the threads that are not asleep. The caller is one of them."""
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/stat", "rb") as stat:
            # The state follows the thread's name, which is in brackets and may hold any character.
            _, _, state = stat.read().rpartition(b") ")
        if not state.startswith(b"S"):
            count += 1
    return count
