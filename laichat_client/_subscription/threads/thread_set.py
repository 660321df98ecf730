"""Start a subscription's threads, report their crashes, and wait for them at the end."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator

from ..._process import greenlets
from ..._process.clock import monotonic
from ..._process.signals import Condition
from ...errors import ChatError

# All times are in seconds.
_JOIN_TIMEOUT = 2.0  # Only a token provider that hangs makes a thread take longer.
_CALL_JOIN_TIMEOUT = 0.2


class ThreadSet:
    def __init__(self, lock: threading.RLock, changed: Condition, on_crash: Callable[[ChatError], None]) -> None:
        self.running: set[threading.Thread] = set()
        self._lock = lock
        self._changed = changed
        self._on_crash = on_crash
        self._in_call: set[threading.Thread] = set()

    def start(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            self.guard(target)
            with self._lock:
                self.running.discard(thread)
                self._changed.notify_all()

        thread = threading.Thread(target=run, name=f"laichat-{name}", daemon=True)
        # Hold the lock, so that the thread cannot end before it is listed. If it cannot start, it is not listed.
        with self._lock:
            thread.start()
            self.running.add(thread)

    def guard(self, work: Callable[[], None]) -> None:
        """Run the work. If it raises, fail the subscription, or the application would wait for a dead thread."""
        try:
            work()
        except BaseException as error:
            greenlets.forward_interrupt(error)
            # Report where the error was raised, but not its text. That may come from a token provider, and hold a
            # token.
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            self._on_crash(ChatError(f"a thread of the subscription died of {cause}"))

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        """Wrap an ACK or a probe, so that ``join`` waits only a moment for it.

        Such a call may use the client's shared connection, which closing the subscription leaves open.
        If the server hangs, the call ends only at its deadline.
        """
        thread = threading.current_thread()
        self._in_call.add(thread)
        try:
            yield
        finally:
            self._in_call.discard(thread)

    def join(self) -> None:
        """Wait for the threads to end, after CLOSE. The interpreter can hang at exit if a reader is still in gRPC."""
        seen: set[threading.Thread] = set()
        # Wait on the condition first, and join second. This may run in a signal handler that has interrupted the lock's
        # holder. The threads need the lock in order to end, and only waiting on the condition releases it.
        while self._wait_for_a_thread(seen):
            pass
        for thread in seen - self.running:
            thread.join(_JOIN_TIMEOUT)

    def _wait_for_a_thread(self, seen: set[threading.Thread]) -> bool:
        """Return whether a thread began or ended in time. Those that are running are added to ``seen``."""
        with self._lock:
            count = len(self.running)
            seen.update(self.running)
            timeout = _CALL_JOIN_TIMEOUT if self.running <= self._in_call else _JOIN_TIMEOUT
            return count > 0 and self._changed.wait_until(lambda: len(self.running) != count, monotonic() + timeout)
