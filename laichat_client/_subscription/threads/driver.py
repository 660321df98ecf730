"""The threads that run the state machines and carry out their commands.

    application threads              driver threads                    one reader for each topic
    get  <------------------------------- inbox <--------------------- reads the stream
    mark_processed --> ledger --> machine --> Acknowledge, Probe, ...
    flush, stop, close --> notices --^   '--> Open ------------------> subscribes, backfills

One re-entrant lock guards all of it, and no I/O, logging or user code runs under that lock.
Application threads never run a machine. They only post notices, which is safe in a signal handler.

A driver thread waits for notices and timers. When a command is due it carries that out itself, after
making sure that another thread is there to wait in its place. So a slow call delays nothing else.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial

from ..._process import fork, greenlets
from ..._process.clock import monotonic
from ..._process.signals import Condition
from ..._transport.connection import Connection
from ..._transport.transport import Transport
from ...errors import ChatError, ClosedError
from ..rules.ending import Ending
from ..rules.events import Acknowledge, Cancel, Command, Event, Fail, Log, Notice, Open, Probe
from ..rules.feed import Feed
from ..rules.options import SubscriptionOptions
from .inbox import Inbox
from .stream_calls import StreamCalls

log = logging.getLogger("laichat_client.subscription")

# All times are in seconds.
_SPARE_THREAD_STAYS = 0.2  # Longer than the ACK interval, so that a busy loop starts no thread for each ACK.
_JOIN_TIMEOUT = 2.0  # Only a token provider that hangs makes a thread take longer.
_CALL_JOIN_TIMEOUT = 0.2


class Driver:
    def __init__(self, transport: Transport, options: SubscriptionOptions) -> None:
        self.transport = transport
        self.inbox = Inbox(options.max_queued, options.max_queued_bytes)
        self.feeds = self.inbox.feeds
        self.lock = self.inbox.lock
        self.changed = Condition(self.lock)
        """Notified after every event, for all that wait for something other than a frame."""
        self.threads: set[threading.Thread] = set()
        self.ending: Ending | None = None
        """``None`` while it runs. It is set once."""

        self._work = Condition(self.lock)
        self._notices: deque[tuple[Feed, Notice]] = deque()
        self._jobs: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, int, Feed]] = []
        self._tiebreak = itertools.count()  # Feeds cannot be compared.
        self._timer_at: dict[Feed, float] = {}  # Each topic's valid entry among the timers.
        self._to_open: dict[Feed, Open] = {}
        self._streams: dict[Feed, StreamCalls] = {}
        self._ended: set[Feed] = set()  # Kept so that an idle thread need not ask every feed.
        self._cancelling = 0
        self._disowned = False
        self._idle_threads = 0  # The driver threads that have no job, whether or not they are waiting yet.
        self._last_job_at = 0.0
        self._in_call: set[threading.Thread] = set()  # Those that wait for the answer to an ACK or a probe.

    # For any thread

    def post(self, feeds: list[Feed], notice: Notice) -> None:
        with self.lock:
            self._notices.extend((feed, notice) for feed in feeds)
            self._work.notify_all()

    def post_mark(self, feed: Feed) -> None:
        """A cheaper ``post`` of MARKED. The lock must be held."""
        self._notices.append((feed, Notice.MARKED))
        self._work.notify()

    def has_caught_up(self) -> bool:
        """Whether the machines have seen every notice."""
        return not self._notices or not self.threads

    def is_cancelling(self) -> bool:
        """Whether a cancelled stream's connection has yet to be closed."""
        return self._cancelling > 0

    @property
    def stopped(self) -> bool:
        """Whether a stop or a failure has ended it. To learn which, read ``ending`` instead."""
        return self.ending is not None

    def stop(self, failure: BaseException | None = None) -> None:
        """Hand out nothing more. Open streams stay, so that deliveries in hand can still be acknowledged."""
        with self.lock:
            was_stopped = self.stopped
            self.ending = self.ending or Ending(failure)
            self.inbox.shut()
            if not was_stopped:
                self.post(self.feeds, Notice.STOP)
            self.changed.notify_all()

    def require_running(self) -> None:
        """Interrupt one of the SDK's own calls. It raises ``ClosedError`` after a failure too, so that nothing retries.

        Do not let that error reach the application, for which it means a stop.
        """
        if self.stopped:
            raise ClosedError("the subscription has ended")

    def disown(self) -> None:
        """Stop in a forked child, where a thread that is gone may hold the lock."""
        self.ending = self.ending or Ending()
        self._disowned = True
        self.inbox.disown()

    def start_thread(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            self._guard(target)
            with self.lock:
                self.threads.discard(thread)
                self.changed.notify_all()

        thread = threading.Thread(target=run, name=f"laichat-{name}", daemon=True)
        with self.lock:  # The thread cannot end before it is listed, and is not listed if it cannot start.
            thread.start()
            self.threads.add(thread)

    def start_driver_thread(self) -> None:
        with self.lock:
            self.start_thread("driver", self._serve)
            self._idle_threads += 1

    def join(self) -> None:
        """Wait for the threads after CLOSE. The interpreter can hang at exit while a reader is still inside gRPC."""
        seen: set[threading.Thread] = set()
        # Wait on the condition first: it releases the lock even if a signal handler interrupted its holder.
        while self._wait_for_a_thread(seen):
            pass
        for thread in seen - self.threads:
            thread.join(_JOIN_TIMEOUT)

    def _wait_for_a_thread(self, seen: set[threading.Thread]) -> bool:
        """Return whether a thread began or ended in time. Those that are running are added to ``seen``."""
        with self.lock:
            count = len(self.threads)
            seen.update(self.threads)
            # Closing a stream does not end a call on the shared connection. If that hangs, it ends by its deadline.
            timeout = _CALL_JOIN_TIMEOUT if self.threads <= self._in_call else _JOIN_TIMEOUT
            return count > 0 and self.changed.wait_until(lambda: len(self.threads) != count, monotonic() + timeout)

    # For the readers

    def next_open(self, feed: Feed) -> Open | None:
        """Wait until the machine wants a stream. Return ``None`` once it has ended."""
        with self.lock:
            feed.reader_wakeup.wait_until(lambda: feed in self._to_open or feed.ended)
            return None if feed.ended else self._to_open.pop(feed)

    def attach(self, feed: Feed, command: Open, connection: Connection) -> None:
        """Note the connection of a new stream, or raise if that has been cancelled already."""
        with self.lock:
            feed.require_current(command)
            self._streams[feed] = StreamCalls(self.transport, feed.topic.id, connection)

    def dispatch(self, feed: Feed, event: Event) -> None:
        """Run the machine on the calling thread, which must be one of the SDK's."""
        with self.lock:
            self._handle_notices()  # First, so that no stream is opened after stop() has returned.
            self._handle(feed, event)
            if self._jobs:
                self._work.notify()

    # Running the machines

    def _handle_notices(self) -> None:
        while self._notices:
            self._handle(*self._notices.popleft())

    def _handle(self, feed: Feed, event: Event) -> None:
        generation = feed.ledger.live
        for command in feed.handle(event, monotonic()):
            self._begin(feed, command)
        if generation is not None and generation != feed.ledger.live:
            self.inbox.end_generation(feed)
        if feed.ended and feed not in self._ended:
            self._ended.add(feed)
            feed.reader_wakeup.notify_all()
            self._work.notify_all()
        self._set_timer(feed, feed.machine.next_deadline())
        self.changed.notify_all()

    def _begin(self, feed: Feed, command: Command) -> None:
        """Pass a command to the thread that is to carry it out."""
        stream = self._streams.get(feed)
        match command:
            case Open():
                self._to_open[feed] = command
                feed.reader_wakeup.notify_all()
            case Acknowledge() if stream:
                self._jobs.append(partial(self._call, feed, partial(stream.acknowledge, command)))
            case Probe() if stream:
                self._jobs.append(partial(self._call, feed, partial(stream.probe, command, feed.probe_after(command))))
            case Cancel(silent) if stream:
                del self._streams[feed]
                self._cancelling += 1
                self._jobs.append(partial(self._cancel, stream.connection, silent))
            case Fail(error):
                self.stop(error)
            case Log(level, text):
                self._jobs.append(partial(log.log, level, "%s", text))

    def _set_timer(self, feed: Feed, at: float) -> None:
        # A timer that moves later keeps its old entry, and so costs one early tick.
        if at < self._timer_at.get(feed, math.inf):
            if not self._timers or at < self._timers[0][0]:
                self._work.notify()
            self._timer_at[feed] = at
            heapq.heappush(self._timers, (at, next(self._tiebreak), feed))

    def _tick(self) -> None:
        self._handle_notices()
        now = monotonic()
        while self._timers and self._timers[0][0] <= now:
            at, _, feed = heapq.heappop(self._timers)
            if at == self._timer_at.get(feed):
                del self._timer_at[feed]
                self._handle(feed, Notice.TICK)

    # The driver threads

    def _serve(self) -> None:
        while job := self._next_job():
            self._guard(job)
            with self.lock:
                self._idle_threads += 1

    def _next_job(self) -> Callable[[], None] | None:
        """Run the machines until there is a job. Return ``None`` if this thread is no longer needed."""
        with self.lock:
            try:
                if not self._wait_for_job():
                    self._work.notify()  # Another thread takes over the timers, or ends too.
                    return None
                if self._idle_threads == 1:
                    self._start_spare_thread()
                if len(self._jobs) > 1 or self._timers:  # Another thread must see to those meanwhile.
                    self._work.notify()
                self._last_job_at = monotonic()
                return self._jobs.popleft()
            finally:
                self._idle_threads -= 1

    def _start_spare_thread(self) -> None:
        # A process at its limit of threads can start none, nor can early releases of Python 3.12 at exit:
        # https://github.com/python/cpython/issues/113964
        # The timers then wait for the job, which is better than leaving its marks unsent and its stream open.
        with contextlib.suppress(RuntimeError):
            self.start_driver_thread()

    def _wait_for_job(self) -> bool:
        while True:
            # Greenlets survive a fork. One that ended in the child would make `threading` print a traceback.
            self._work.wait_until(lambda: not self._disowned)
            self._tick()
            if self._jobs:
                return True
            now = monotonic()
            leave_at = self._leave_at()
            if now >= leave_at:
                return False
            wake_at = min(leave_at, self._timers[0][0] if self._timers else math.inf)
            self._work.wait(None if wake_at == math.inf else wake_at - now)

    def _leave_at(self) -> float:
        """Return when an idle thread is to end. One stays until the end, and a second while jobs keep coming."""
        if self._idle_threads > 2 or (self.stopped and len(self._ended) == len(self.feeds)):
            return 0.0
        if self._idle_threads == 2:
            return self._last_job_at + _SPARE_THREAD_STAYS
        return math.inf

    def _guard(self, work: Callable[[], None]) -> None:
        """Turn a thread's crash into a failure. The error's text is withheld, as it may be a token provider's."""
        try:
            work()
        except BaseException as error:
            greenlets.forward_interrupt(error)
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            self.stop(ChatError(f"a thread of the subscription died of {cause}"))
            for feed in self.feeds.copy():
                self.dispatch(feed, Notice.CLOSE)

    # Jobs

    def _call(self, feed: Feed, call: Callable[[], Event]) -> None:
        thread = threading.current_thread()
        self._in_call.add(thread)
        try:
            answer = call()
        finally:
            self._in_call.discard(thread)
        self.dispatch(feed, answer)

    def _cancel(self, connection: Connection, silent: bool) -> None:
        with fork.gate:
            if silent:
                self.transport.retire_connections()
            connection.close()
        with self.lock:
            self._cancelling -= 1
            self.changed.notify_all()
