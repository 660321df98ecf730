"""What takes the place of threads, locks, conditions and asyncio's event loop."""

import asyncio
import contextvars
import math
import sys

from .scheduler import is_in_the_sdk, require, sim

owner = contextvars.ContextVar("owner", default=None)
"""The run of an application for which a thread works. Threads pass it on to those that they start."""


class Thread:
    def __init__(self, group=None, target=None, name="thread", args=(), kwargs=None, *, daemon=None):
        self.name = name
        self.daemon = daemon
        self.ident = None
        self._work = lambda: target(*args, **(kwargs or {}))
        self._hash = sim.dice.getrandbits(32) if sim.is_running else 0
        self._has_ended = False
        self._joiners = []

        # The scheduler owns these.
        self.greenlet = None
        self.blocked_on = None
        self.timeout = math.inf
        self.deadline = math.inf
        self.stalled_for = 0.0
        self.timer = None
        self.timed_out = False
        self.signal_handler = None
        """It runs on this thread when the present stall ends, and so between two of the SDK's lines."""

        # The invariants read these.
        self._first_owner = owner.get()
        self.is_the_sdks = True
        self.has_read_a_stream = False
        self.runs_a_loop = False
        self.calls_begun = 0
        self.locks_held = 0
        """Only re-entrant locks count. Those guard a subscription or an agent, which all their threads need."""

    def __hash__(self):
        return self._hash  # By default it is the address, and a set of threads would have another order in a replay.

    @property
    def owner(self):
        """A thread that is reused gets the context of each caller, and so changes its owner."""
        context = self.greenlet.gr_context
        return context.get(owner) if context else self._first_owner

    def start(self):
        sim.add(self)
        sim.note(f"starts {self.name}#{self.ident}")
        sim.preempt()

    def run(self):
        owner.set(self._first_owner)
        work = self._work
        del self._work
        work()

    def finish(self):
        self._has_ended = True
        for thread in self._joiners:
            sim.wake(thread)

    def is_alive(self):
        return self.ident is not None and not self._has_ended

    def join(self, timeout=None):
        require(self is not sim.current, f"{self.name} joins itself")
        if self.is_alive():
            _wait_among(self._joiners, f"the end of {self.name}", timeout)


def _wait_among(waiters, on, timeout):
    thread = sim.current
    waiters.append(thread)
    try:
        return sim.block(on, timeout)
    finally:
        waiters.remove(thread)


def require_no_lock(action):
    """A signal handler may interrupt a lock's holder, so this holds only for the SDK's own threads."""
    require(not (sim.current.is_the_sdks and sim.current.locks_held), f"{sim.current.name} {action} under a lock")


class Lock:
    def __init__(self):
        self.holder = None
        self._waiters = []

    def acquire(self, blocking=True, timeout=-1):
        sim.preempt()
        deadline = math.inf if timeout < 0 else sim.now + timeout
        while self.holder:
            if not blocking or not _wait_among(self._waiters, "a lock", deadline - sim.now):
                return False
        self.holder = sim.current or True  # There is no current thread while modules are imported.
        return True

    def release(self):
        require(self.holder, "a lock was released that nobody held")
        self.holder = None
        for thread in self._waiters:
            sim.wake(thread)

    def locked(self):
        return self.holder is not None

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *_):
        self.release()

    def _at_fork_reinit(self):
        """The standard library's fork hooks name this method."""

    def release_fully(self):
        Lock.release(self)

    def restore(self, _):
        Lock.acquire(self)


class RLock(Lock):
    _depth = 0

    def acquire(self, blocking=True, timeout=-1):
        if self.holder is not (sim.current or True) and not super().acquire(blocking, timeout):
            return False
        self._depth += 1
        self._count(1)
        return True

    def release(self):
        require(self.holder is sim.current, "a lock was released by a thread that did not hold it")
        self._depth -= 1
        self._count(-1)
        if not self._depth:
            super().release()

    def _count(self, change):
        if sim.current:
            sim.current.locks_held += change

    def release_fully(self):
        depth = self._depth
        self._depth = 0
        super().release_fully()
        return depth

    def restore(self, depth):
        super().restore(depth)
        self._depth = depth


class Condition:
    def __init__(self, lock=None):
        self.lock = lock or RLock()
        self.acquire = self.lock.acquire
        self.release = self.lock.release
        self.is_the_sdks = False
        """Whether the SDK waits on it directly. Only then is it woken for nothing, since an Event does not loop."""
        self._waiters = []

    def __enter__(self):
        return self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()

    def __str__(self):
        return "a notification"

    def wait(self, timeout=None):
        require(self.lock.holder is sim.current, "a thread waits on a condition without its lock")
        self.is_the_sdks = self.is_the_sdks or is_in_the_sdk(sys._getframe(1))
        thread = sim.current
        self._waiters.append(thread)
        depth = self.lock.release_fully()
        notified = sim.block(self, timeout)
        self.lock.restore(depth)
        # As in CPython, a waiter that has timed out stays listed until it has the lock, and can use up a notification.
        if thread in self._waiters:
            self._waiters.remove(thread)
        return notified

    def wait_for(self, predicate, timeout=None):
        self.is_the_sdks = self.is_the_sdks or is_in_the_sdk(sys._getframe(1))
        deadline = math.inf if timeout is None else sim.now + timeout
        while not (result := predicate()) and sim.now < deadline:
            self.wait(deadline - sim.now)
        return result

    def notify(self, n=1):
        require(self.lock.holder is sim.current, "a thread notifies a condition without its lock")
        if sim.is_running and sim.notifies_in_any_order:
            sim.dice.shuffle(self._waiters)
        for thread in self._waiters[:n]:
            sim.trace(f"notifies {thread.name}#{thread.ident}")
            self._waiters.remove(thread)
            if thread.blocked_on is self:
                sim.wake(thread)

    def notify_all(self):
        self.notify(len(self._waiters))


class EventLoop(asyncio.BaseEventLoop):
    """asyncio's own loop, with the scheduler where its sockets would be."""

    def __init__(self):
        super().__init__()
        self._selector = self
        self._sleepers = []
        self.set_exception_handler(lambda _, context: sim.fail(f"asyncio reports: {context['message']}"))

    def select(self, timeout):
        sim.current.runs_a_loop = True
        sim.preempt()
        if not self._ready:
            _wait_among(self._sleepers, "the event loop's next callback", timeout)
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        for thread in self._sleepers:
            sim.wake(thread)
