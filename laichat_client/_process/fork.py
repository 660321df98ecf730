"""Make ``os.fork()`` safe by having no channel open while it happens.

In a forked child, gRPC restarts its threads before it gives up the inherited sockets. Reads that
were queued then run in the child and take the parent's bytes, and on plaintext nothing notices.
No gRPC setting prevents that and leaves the child able to connect. So, before each fork:

1. Subscriptions send a last ACK and cancel their streams.
2. The gate closes to new calls, and the calls in flight finish.
3. Every channel is closed, and the SDK's threads leave gRPC.

Each step waits two seconds at most. Afterwards the parent opens the gate and resumes its streams,
and the child disowns them.

This module has no lock, and all its waits poll. A lock would have to be made at import time. If gevent
patched ``threading`` after that, a wait for the lock would block every greenlet of the process.

Some forks run none of Python's hooks. ``fork_watch`` finds out about those afterwards.

gRPC's own plan for forks is in https://github.com/grpc/grpc/issues/15334
"""

from __future__ import annotations

import _thread
import importlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from . import grpc_core
from .clock import monotonic
from .native_threads import wait_for_sleeping_threads

_LONGEST_STEP = 2.0
_POLL_INTERVAL = 0.0005


class Closable(Protocol):
    def close(self) -> None: ...


class StreamOwner(Protocol):
    """A subscription, as a fork sees it.

    These methods run on the forking thread, and must not call gRPC. If a signal interrupts a hook, they are called
    again, so they must be safe to repeat.
    """

    def prepare_for_fork(self) -> None:
        """Begin to send the last ACKs, and open no new stream. Do not wait."""

    def pause_for_fork(self, deadline: float) -> None:
        """Wait for those ACKs until the deadline, and then cancel the streams."""

    def resume_after_fork(self) -> None:
        """In the parent: open the streams again."""

    def disown(self) -> None:
        """In the child: fail from now on, and touch neither the parent's streams nor its locks."""


class Gate:
    """Keeps threads out of gRPC during a fork. Every use of gRPC happens inside ``with gate``.

    Any number of threads may be inside at once. A fork closes the gate, and waits until they have left. It needs no
    lock, since each thread writes only its own entries.
    """

    def __init__(self) -> None:
        self._closed_by: set[int] = set()
        # How often each thread that is inside has entered. It can enter again, as when a signal handler makes a call.
        self._depths: dict[int, int] = {}
        self._waiting: set[int] = set()

    def __enter__(self) -> None:
        me = threading.get_ident()
        depth = self._depths.get(me, 0)
        # Enter first, and then look whether the gate is closed. A fork does the opposite: it closes the gate, and then
        # looks who is inside. So if both happen at once, at least one of the two sees the other.
        self._depths[me] = depth + 1
        # A thread that was inside already must go on, since the fork is waiting for it to leave.
        while self._closed_by and me not in self._closed_by and depth == 0:
            self._wait_outside(me)

    def __exit__(self, *_: object) -> None:
        me = threading.get_ident()
        if self._depths.get(me, 1) > 1:
            self._depths[me] -= 1
        else:
            self._depths.pop(me, None)

    def _wait_outside(self, me: int) -> None:
        """Step out for a moment, so that the fork finds the gate empty, and then step back in to look again."""
        self._waiting.add(me)
        del self._depths[me]
        try:
            time.sleep(_POLL_INTERVAL)
            self._depths[me] = 1
        finally:
            self._waiting.discard(me)

    def close(self) -> None:
        """Keep other threads out until this one calls ``open``."""
        self._closed_by.add(threading.get_ident())

    def open(self) -> None:
        self._closed_by.discard(threading.get_ident())

    def is_empty(self) -> bool:
        """Whether no other thread is inside. The caller does not count, since it cannot wait for itself."""
        return self._depths.keys() <= {threading.get_ident()}

    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def reset(self) -> None:
        """Forget the parent's threads, in a forked child."""
        self._closed_by.clear()
        self._depths.clear()
        self._waiting.clear()


class _Fork:
    """A fork in progress."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.is_prepared = False
        self.is_over = False

    def prepare(self) -> None:
        """Take the three steps that are listed at the head of this file."""
        if self.is_prepared:
            return
        # If a signal interrupted an earlier run of this method, the gate may be closed. The last ACKs have to pass it.
        gate.open()
        # Let in the threads that the previous fork kept out. If forks came in quick succession, they would never run.
        _wait_until(lambda: not gate.has_waiters())
        _pause_streams()
        gate.close()
        _wait_until(gate.is_empty)
        _close_channels()
        self.is_prepared = True


gate = Gate()
# Each entry has the id of the process that made it, since a fork that skips Python's hooks copies them all.
_connections: weakref.WeakKeyDictionary[Closable, int] = weakref.WeakKeyDictionary()
_stream_owners: dict[StreamOwner, int] = {}
# Holds the fork in progress, under the key "current". setdefault() is atomic, so it lets one thread fork at a time.
_forks: dict[str, _Fork] = {}


def add_connection(connection: Closable) -> None:
    """Have a connection closed before the next fork. This does not keep it alive."""
    _connections[connection] = os.getpid()


def remove_connection(connection: Closable) -> None:
    _connections.pop(connection, None)


def add_stream_owner(owner: StreamOwner) -> None:
    """Have a subscription paused around each fork, and list it in ``stream_owners()``."""
    _stream_owners[owner] = os.getpid()


def remove_stream_owner(owner: StreamOwner) -> None:
    _stream_owners.pop(owner, None)


def stream_owners() -> list[StreamOwner]:
    """Return this process's subscriptions."""
    return [owner for owner, pid in _stream_owners.copy().items() if pid == os.getpid()]


def is_under_way() -> bool:
    """Whether a fork has begun, and has not yet resumed the subscriptions.

    A subscription calls this when it opens a topic, which may have missed ``prepare_for_fork``. If the answer is yes,
    the topic waits, and can rely on ``resume_after_fork``. See the order in ``_after_in_parent``.
    """
    current = _forks.get("current")
    return current is not None and not current.is_over


def _wait_until(done: Callable[[], object]) -> None:
    deadline = monotonic() + _LONGEST_STEP
    while not done() and monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def _pause_streams() -> None:
    owners = stream_owners()
    deadline = monotonic() + _LONGEST_STEP
    # Two loops, so that all the last ACKs travel side by side.
    for owner in owners:
        owner.prepare_for_fork()
    for owner in owners:
        owner.pause_for_fork(deadline)


def _close_channels() -> None:
    """Close every connection, and wait until that is done.

    Another thread does the closing. This one may be the main thread, where Ctrl-C could strike inside gRPC and leave a
    channel's lock held for good.
    """
    references = _connections.keyrefs()

    def close_all() -> None:
        while references:
            connection = references[-1]()
            if connection is not None and _connections.get(connection) == os.getpid():
                connection.close()
            del connection  # If this frees the channel, that too must be over before the fork.
            references.pop()

    if references:
        _thread.start_new_thread(close_all, ())  # Thread.start() takes locks, which Ctrl-C could keep as well.
    _wait_until(lambda: not references and gate.is_empty())


def _before() -> None:
    if not grpc_core.is_started():
        # The SDK has not used gRPC, so there is nothing to close. Just keep a first connection out until the fork is
        # over. Look again once the gate is closed, since another thread may have been making one just now.
        gate.close()
        if gate.is_empty() and not grpc_core.is_started():
            return
        gate.open()  # Another fork may be ahead of this one, and its last ACKs have to pass.
    mine = _Fork()
    while (current := _forks.setdefault("current", mine)).thread != mine.thread:
        time.sleep(_POLL_INTERVAL)
    current.prepare()


def _after_in_parent() -> None:
    gate.open()
    current = _forks.get("current")
    if current is not None and current.thread == threading.get_ident():
        # Set this before listing the subscriptions. In the other order, one that began between the two would see
        # is_under_way(), and wait for a resume that never comes.
        current.is_over = True
        for owner in stream_owners():
            owner.resume_after_fork()
        _forks.clear()


def _after_in_child() -> None:
    gate.reset()
    _forks.clear()
    for owner in list(_stream_owners):
        owner.disown()
        remove_stream_owner(owner)


def _wait_for_grpc_threads() -> None:
    if grpc_core.is_started():
        wait_for_sleeping_threads()


def _register_hooks() -> None:
    # These two modules take locks in their own fork hooks. Our hook waits, and must do so before those locks are held.
    # Otherwise, under gevent, the next greenlet to fork would block the whole process on one of them. The last hook to
    # be registered runs first, so import the modules before registering ours.
    importlib.import_module("logging")
    importlib.import_module("concurrent.futures.thread")
    # If a signal handler raises in a hook, Python prints the error, drops it and forks all the same. So each
    # hook is registered twice. The second run has nothing to do unless the first was interrupted.
    for _ in range(2):
        os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
    os.register_at_fork(after_in_child=_wait_for_grpc_threads)


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    _register_hooks()
