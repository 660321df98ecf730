"""Make ``os.fork()`` safe by having no channel open while it happens.

In a forked child, gRPC restarts its threads before it gives up the inherited sockets. Reads that
were queued then run in the child and take the parent's bytes, and on plaintext nothing notices.
No gRPC setting prevents that. So, before each fork:

1. Subscriptions send a last ACK and cancel their streams.
2. The gate closes to new calls, and the calls in flight finish.
3. Every channel is closed, and the SDK's threads leave gRPC.

Each step waits two seconds at most. Afterwards the parent opens the gate and resumes its streams,
and the child disowns them. All waits here poll: a lock that was made at import time would block
the whole process if gevent patched it later.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Protocol

import grpc

from .clock import monotonic
from .native_threads import wait_for_sleeping_threads

_LONGEST_STEP = 2.0
_POLL_INTERVAL = 0.0005
_TRIES = 3


class Closable(Protocol):
    def close(self) -> None: ...


class StreamOwner(Protocol):
    def prepare_for_fork(self) -> None: ...
    def pause_for_fork(self, deadline: float) -> None: ...
    def resume_after_fork(self) -> None: ...
    def disown(self) -> None: ...


class Gate:
    """Every use of gRPC happens inside ``with gate``, so that a fork can wait for it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.closed_by: int | None = None
        self.inside: dict[int, int] = {}  # How deep each thread is; a signal handler can enter again.
        self.queued: set[int] = set()

    def __enter__(self) -> None:
        me = threading.get_ident()
        depth = self.inside.get(me, 0)
        # Enter first and look second, so that a fork either sees this thread or is seen by it.
        self.inside[me] = depth + 1
        while self.closed_by is not None and self.closed_by != me and not depth:
            self.queued.add(me)
            del self.inside[me]
            try:
                time.sleep(_POLL_INTERVAL)
                self.inside[me] = 1
            finally:
                self.queued.discard(me)

    def __exit__(self, *_: object) -> None:
        me = threading.get_ident()
        if self.inside.get(me, 1) > 1:
            self.inside[me] -= 1
        else:
            self.inside.pop(me, None)

    def is_empty(self) -> bool:
        """The forking thread does not count, since it cannot wait for itself."""
        return self.inside.keys() <= {self.closed_by}


gate = Gate()
connections: weakref.WeakKeyDictionary[Closable, int] = weakref.WeakKeyDictionary()
"""The open connections, each with the id of the process that made it."""
stream_owners: dict[StreamOwner, int] = {}
"""The running subscriptions, likewise."""
_forking: dict[str, int] = {}  # setdefault() on this is the lock that lets one thread fork at a time.


@functools.cache
def keep_grpc_running() -> grpc.Channel:
    """Hold a channel that never dials. Closing the last one starts gRPC's shutdown, which deadlocks fork()."""
    return grpc.insecure_channel("127.0.0.1:1")


def _wait_until(done: Callable[[], object]) -> None:
    deadline = monotonic() + _LONGEST_STEP
    while not done() and monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def running() -> list[StreamOwner]:
    """Return this process's subscriptions. A fork that skipped Python's hooks leaves its parent's listed."""
    return [owner for owner, pid in stream_owners.copy().items() if pid == os.getpid()]


def _take_turn() -> None:
    me = threading.get_ident()
    while _forking.setdefault("thread", me) != me:
        time.sleep(_POLL_INTERVAL)
    _wait_until(lambda: not gate.queued)  # Otherwise forks in a row would starve the callers.


def _pause_streams() -> None:
    owners, deadline = running(), monotonic() + _LONGEST_STEP
    for owner in owners:
        owner.prepare_for_fork()
    for owner in owners:
        owner.pause_for_fork(deadline)


def _close_gate() -> None:
    gate.closed_by = _forking.get("thread")
    _wait_until(gate.is_empty)


def _close_channels() -> None:
    for reference in connections.keyrefs():
        if (connection := reference()) and connections.get(connection) == os.getpid():
            connection.close()
    _wait_until(gate.is_empty)


def _resume_streams() -> None:
    if _forking.get("thread") == threading.get_ident():
        gate.closed_by = None
        for owner in running():
            owner.resume_after_fork()
        _forking.clear()


def _before() -> None:
    if not _run_steps(_take_turn, _pause_streams, _close_gate, _close_channels):
        _forking["failed"] = True


def _after_in_parent() -> None:
    _run_steps(_resume_streams)


def _after_in_child() -> None:
    if "failed" in _forking:  # The parent gets an error instead of this child's id, so it could never end it.
        os._exit(1)
    gate.reset()
    _forking.clear()
    while stream_owners:
        stream_owners.popitem()[0].disown()
    if keep_grpc_running.cache_info().currsize:
        wait_for_sleeping_threads()


def _run_steps(*steps: Callable[[], None]) -> bool:
    """Finish the steps even if a signal handler raises, as Python forks in any case. Return whether none did."""
    undisturbed = True
    for step in steps:
        for _ in range(_TRIES):
            try:
                step()
                break
            except BaseException as error:
                undisturbed = False
                _raise_in(inspect.stack(0)[2].frame, error)
    return undisturbed


def _raise_in(caller: FrameType, error: BaseException) -> None:
    """Raise an error where ``fork()`` returns, since Python discards what a hook raises.

    The caller's trace function runs after all libraries' hooks. It replaces a debugger's.
    """

    def trace(*_: object) -> None:
        caller.f_trace_opcodes = False
        raise error  # This also ends the tracing.

    caller.f_trace, caller.f_trace_opcodes = trace, True
    sys.settrace(lambda *_: None)


if hasattr(os, "register_at_fork"):
    # The last hook to be registered runs first. These two modules' hooks take locks, and ours must not wait
    # while those are held: under gevent, the next greenlet to fork would block the whole process.
    for module in ("logging", "concurrent.futures.thread"):
        importlib.import_module(module)
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
    os.register_at_fork(after_in_parent=_after_in_parent)  # Again, in case a signal strikes as the first begins.
