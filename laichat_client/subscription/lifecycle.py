"""Starting a subscription's threads, and ending them: on request, at interpreter exit, and never in a forked child."""

from __future__ import annotations

import atexit
import copy
import logging
import os
import sys
import threading
from collections.abc import Iterable
from time import monotonic

from .. import process
from ..errors import ChatError, ClosedError
from ..transport import Transport
from .acker import Acker
from .reader import Reader
from .state import State

log = logging.getLogger(__package__)

_JOIN_TIMEOUT = 1.0  # Only a token provider that hangs makes a thread take longer.
_FLUSH_AFTER_CTRL_C = 0.5


class Threads:
    def __init__(self, state: State, ready_by: float) -> None:
        self.state = state
        self.pid = os.getpid()
        self._ready_by = ready_by
        self.reader = threading.Thread(target=self._read, name=f"laichat-reader-{state.name}", daemon=True)
        self.acker = threading.Thread(target=Acker(state).run, name=f"laichat-acker-{state.name}", daemon=True)

    def start(self) -> None:
        """Return after the first ready marker, or raise with nothing left running."""
        state = self.state
        process.require_grpc_is_safe()
        # Now, and not at the first failure: the ACK thread would wait for the import with the lock held.
        import tenacity  # noqa: F401

        try:
            process.open_streams[self] = self.pid
            self.acker.start()
            self.reader.start()
            with state.lock:
                process.wait_until(state.changed, lambda: state.ledger.generation or state.ended, self._ready_by)
                if state.ledger.generation:
                    return
                state.raise_failure()
                if state.stopped:
                    raise ClosedError("the client was closed while it was subscribing")
                raise copy.copy(state.last_error or state.not_ready())
        except BaseException:
            close_all([self])
            raise

    def join(self, deadline: float) -> None:
        if self.reader.ident is None:  # An interrupt came before the thread had started.
            process.open_streams.pop(self, None)
            return
        # Through the condition, which lets go of the lock even if a signal handler interrupted its holder.
        with self.state.lock:
            finished = process.wait_until(self.state.changed, lambda: self.state.finished, deadline)
        if finished:
            self.reader.join(_JOIN_TIMEOUT)

    def _read(self) -> None:
        Reader(self.state, self._ready_by).run()
        self.acker.join(_JOIN_TIMEOUT)
        with self.state.lock:
            self.state.finished = True
            process.open_streams.pop(self, None)
            self.state.changed.notify_all()


def close_all(subscriptions: Iterable[Threads], *, interrupted: bool = False) -> None:
    """Close subscriptions side by side, so that a dead server costs one timeout and not one each."""
    ours = [threads for threads in subscriptions if threads.pid == os.getpid()]
    states = [threads.state for threads in ours]
    sealed_here = [state for state in states if state.seal()]
    hurry = interrupted or isinstance(sys.exc_info()[1], KeyboardInterrupt)
    began = monotonic()

    def flush_and_join() -> None:
        try:
            for state in states:
                timeout = state.transport.timeout
                try:
                    state.flush(began + (min(timeout, _FLUSH_AFTER_CTRL_C) if hurry else timeout))
                except ChatError as error:
                    if state in sealed_here:
                        log.warning("closed %r with marks unconfirmed, so they may be replayed: %s", state.name, error)
        finally:
            for state in states:
                state.end()
            # The interpreter can hang at exit while a reader is still inside gRPC.
            deadline = monotonic() + 2 * _JOIN_TIMEOUT
            for threads in ours:
                threads.join(deadline)

    awaited = [thread for threads in ours for thread in (threads.reader, threads.acker)]
    process.run_where_blocking_is_allowed(flush_and_join, awaited)


def running(transport: Transport | None = None) -> list[Threads]:
    """Return the subscriptions that have threads: all, or those of one client."""
    everyone = [threads for threads in list(process.open_streams) if isinstance(threads, Threads)]
    return [threads for threads in everyone if transport in (None, threads.state.transport)]


@atexit.register
def _close_at_exit() -> None:
    close_all(running(), interrupted=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))


def _disown_after_fork() -> None:
    for threads in running():
        threads.state.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
