"""The centre of a subscription. It passes events to each topic's machine, and gives the actions to the threads.

    application threads               driver threads                    one reader for each topic
    get  <-------------------------------- inbox <--------------------- reads the stream
    mark_processed --> ledger ---> machine --> Acknowledge, Probe, ...
    flush, stop, close --> triggers --^   '--> Open ------------------> subscribes, backfills

One re-entrant lock guards all of it. No I/O, logging or application code runs under that lock. So an action is never
carried out where the machine returns it: ``_assign`` only passes it on.

The SDK's threads run a machine directly, with ``dispatch``. An application thread never does, since Ctrl-C could leave
the machine half changed. It calls ``queue_trigger`` instead, which is safe even in a signal handler.
"""

from __future__ import annotations

import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ..._calls.service import Service
from ..._process.clock import monotonic
from ..._process.signals import Condition
from ...errors import ChatError, ClosedError, ConfigError, RpcError
from ..rules.ending import Ending
from ..rules.events import Acknowledge, Action, Cancel, Event, Fail, Log, Open, Probe, Trigger
from ..rules.feed import Feed, MakeDelivery, OpaqueDelivery
from ..rules.options import SubscriptionOptions
from ..rules.stats import SubscriptionStats
from .driver_threads import DriverThreads
from .inbox import Halted, Inbox
from .streams import Streams
from .thread_set import ThreadSet
from .timers import Timers

log = logging.getLogger("laichat_client.subscription")

_CANCEL_WAIT = 2.0  # Seconds.


class Driver:
    """A new driver has no topics and no threads. ``opening`` gives it both.

    It winds down in three steps. ``stop`` ends the handing out, but marks still count. After ``begin_closing`` they no
    longer do, and the last ones are flushed. The trigger CLOSE then ends the streams and the threads.
    """

    def __init__(self, service: Service, options: SubscriptionOptions, make_delivery: MakeDelivery) -> None:
        self.service = service
        self.transport = service.transport
        self.options = options
        self.make_delivery = make_delivery
        self.closed = False
        """Whether the application has closed it. After a mere stop, marks still count."""
        self.ending: Ending | None = None
        """``None`` while it runs. The first stop or failure sets it, and only ``disown`` replaces it."""
        self._make_lock_and_state()

    def _make_lock_and_state(self) -> None:
        """Make the lock and all that it guards. A forked child does this again; see ``disown``."""
        self.inbox = Inbox(self.options.max_queued, self.options.max_queued_bytes)
        self.feeds = self.inbox.feeds
        self.lock = self.inbox.lock
        self.changed = Condition(self.lock)
        """Notified after every event. A wait for anything but a frame, room or a timer uses this."""
        self.threads = ThreadSet(self.lock, self.changed, self._crash)
        """All of the subscription's threads, the readers included."""
        self.streams = Streams(self.transport, self.inbox, self.changed)
        self.driver_threads = DriverThreads(self.lock, self.threads, self._tick, self._is_over)
        self._timers = Timers()
        self._triggers: deque[tuple[Feed, Trigger]] = deque()
        self._ended: set[Feed] = set()  # With this, `_is_over` need not ask every feed each time a thread wakes.
        self._for_application: list[Callable[[], None]] = []

    # For the application's threads

    def get(self, timeout: float | None) -> OpaqueDelivery | None:
        """Block for the next delivery. Return ``None`` after the timeout or a stop, and raise a terminal failure."""
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            try:
                return self.inbox.get(True, timeout)
            except queue.Empty:
                return None
            except Halted:
                pass
            except RpcError as error:  # The frame is garbled.
                self.fail(error)
            if not self.handle_halt():
                return None
            if deadline is not None:
                timeout = max(deadline - monotonic(), 0.0)

    def handle_halt(self) -> bool:
        """Deal with whatever has halted the inbox. Return ``False`` after a stop, and raise a terminal failure.

        The inbox is also halted to get an application thread here, for ``run_on_application_thread``. That work is the
        application's code, so do not hold the lock.
        """
        with self.lock:
            waiting = self._for_application
            self._for_application = []
            self.inbox.resume()
        try:
            while waiting and not self.stopped:
                waiting.pop(0)()
        except BaseException as error:
            self.stop(error)
            raise
        if ending := self.ending:
            ending.raise_failure()
        return ending is None

    def stats(self) -> dict[str, SubscriptionStats]:
        with self.lock:
            return {feed.topic.slug: feed.stats(time.time()) for feed in self.feeds}

    # For any thread

    def queue_trigger(self, feeds: list[Feed], trigger: Trigger) -> None:
        """Have one of the SDK's threads pass the trigger to these topics' machines. This does not wait for that."""
        with self.lock:
            self._triggers.extend((feed, trigger) for feed in feeds)
            self.driver_threads.wakeup.notify_all()

    def queue_marked(self, feed: Feed) -> None:
        """A cheaper ``queue_trigger`` for MARKED, which wakes only one thread. The lock must be held."""
        self._triggers.append((feed, Trigger.MARKED))
        self.driver_threads.wakeup.notify()

    def run_on_application_thread(self, work: Callable[[], None]) -> None:
        """Have the next thread that asks for a delivery do this first. If it raises, the subscription fails."""
        with self.lock:
            self._for_application.append(work)
            self.inbox.halt()

    def wait_until(self, done: Callable[[], object], deadline: float) -> bool:
        """Block until ``done()`` is true or the deadline has passed, and return whether it is true."""
        with self.lock:
            return self.changed.wait_until(done, deadline)

    # Ending

    @property
    def stopped(self) -> bool:
        """Whether a stop or a failure has ended it. To learn which, read ``ending`` instead."""
        return self.ending is not None

    def stop(self, failure: BaseException | None = None) -> None:
        """Hand out nothing more. Open streams stay, so that deliveries in hand can still be acknowledged."""
        with self.lock:
            was_stopped = self.stopped
            self.ending = self.ending or Ending(failure)
            self.inbox.halt_for_good()
            if not was_stopped:
                self.queue_trigger(self.feeds, Trigger.STOP)
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Stop with a failure, and end the streams too. This is for a garbled frame, which a replay would repeat."""
        self.stop(error)
        self.queue_trigger(self.feeds, Trigger.CLOSE)

    def begin_closing(self) -> None:
        """Stop, and let no further mark count."""
        with self.lock:
            self.closed = True
            self.stop()

    def require_running(self) -> None:
        """Raise ``ClosedError`` once the subscription has ended. The SDK's own calls use this as their interrupt.

        It raises the same after a failure, since the call might retry on the failure's own error. To the application
        ``ClosedError`` means a stop, so do not let it get there in place of a failure.
        """
        if self.stopped:
            raise ClosedError("the subscription has ended")

    def _crash(self, error: ChatError) -> None:
        """Fail the subscription because one of its threads has died."""
        self.stop(error)
        # Run the machines here. A queued trigger might never be read, since the dead thread may be the driver's.
        for feed in self.feeds.copy():
            self.dispatch(feed, Trigger.CLOSE)

    def _is_over(self) -> bool:
        """Whether every topic has ended and none can be added, so that the driver's threads may end."""
        return self.stopped and len(self._ended) == len(self.feeds)

    # Running the machines

    def dispatch(self, feed: Feed, event: Event) -> None:
        """Run a topic's machine on the calling thread, which must be one of the SDK's."""
        with self.lock:
            # Handle the queued triggers first. If a STOP is among them, this event must not lead to a new stream.
            self._handle_triggers()
            self._handle(feed, event)
            self.driver_threads.wake_for_work()

    def _tick(self) -> float:
        """Run the machines that have a trigger or a due timer, and return when the next timer is due."""
        self._handle_triggers()
        now = monotonic()
        while feed := self._timers.pop_due(now):
            self._handle(feed, Trigger.TICK)
        return self._timers.earliest

    def _handle_triggers(self) -> None:
        while self._triggers:
            self._handle(*self._triggers.popleft())

    def _handle(self, feed: Feed, event: Event) -> None:
        """Run one machine, pass on its actions, and wake every thread that the change concerns."""
        generation = feed.ledger.current_generation
        for action in feed.handle(event, monotonic()):
            self._assign(feed, action)
        if generation is not None and generation != feed.ledger.current_generation:
            self.inbox.end_generation(feed)
        if feed.ended and feed not in self._ended:
            self._ended.add(feed)
            self.inbox.wake_reader(feed)
            self.driver_threads.wakeup.notify_all()
        due_at = feed.machine.next_deadline
        if due_at < self._timers.earliest:  # The thread that watches the timers would sleep past this one.
            self.driver_threads.wakeup.notify()
        self._timers.set(feed, due_at)
        self.changed.notify_all()

    def _assign(self, feed: Feed, action: Action) -> None:
        """Pass an action to the thread that is to carry it out. A stream without a connection needs no cancelling."""
        calls = self.streams.calls.get(feed)
        match action:
            case Open():
                self.streams.open(feed, action)
            case Acknowledge() if calls:
                self.driver_threads.add(partial(self._call, feed, partial(calls.acknowledge, action)))
            case Probe() if calls:
                after = feed.probe_after(action)
                self.driver_threads.add(partial(self._call, feed, partial(calls.probe, action, after)))
            case Cancel(silent) if calls:
                self.driver_threads.add(self.streams.cancel(feed, silent))
            case Fail(error):
                self.stop(error)
            case Log(level, text):
                self.driver_threads.add(partial(log.log, level, "%s", text))

    def _call(self, feed: Feed, call: Callable[[], Event]) -> None:
        """Send an ACK or a probe, on a driver thread and without the lock. Then give the machine the answer."""
        with self.threads.in_call():
            answer = call()
        self.dispatch(feed, answer)

    # Forks. `_process.fork` calls these, and says when.

    def prepare_for_fork(self) -> None:
        self.queue_trigger(self.feeds, Trigger.FORK_BEGINS)

    def pause_for_fork(self, deadline: float) -> None:
        """Wait until the deadline for the last ACKs. Then cancel the streams, and wait for their connections."""
        # A machine that has not seen FORK_BEGINS yet could look ready before it has sent its last ACK.
        self.wait_until(self._has_handled_triggers, deadline)
        for feed in self.feeds:
            self.wait_until(partial(self._is_ready_for_fork, feed), deadline)
        self.queue_trigger(self.feeds, Trigger.FORK_PAUSES)
        # `_process.fork` closes its gate once this has returned. Closing a connection has to pass that gate, so wait
        # here until it is done.
        self.wait_until(
            lambda: self._has_handled_triggers() and not self.streams.cancelling, monotonic() + _CANCEL_WAIT
        )

    def resume_after_fork(self) -> None:
        self.queue_trigger(self.feeds, Trigger.FORK_ENDS)

    def disown(self) -> None:
        """In a forked child, end with a clear failure, and touch neither the parent's streams nor its lock.

        The child has only the thread that forked. Another thread may have held the lock at that moment, and will never
        release it. So the driver moves to a new lock.
        """
        feeds = self.feeds
        self.driver_threads.disowned = True
        self.inbox.disown()
        self._make_lock_and_state()
        self.ending = None
        self.stop(ConfigError("this subscription belongs to the parent process; subscribe again in the child"))
        for feed in feeds:
            feed.disown()
        self.inbox.add(feeds)

    def _has_handled_triggers(self) -> bool:
        """Whether the machines have seen every trigger, or no thread is left to show them one."""
        return not self._triggers or not self.threads.running

    def _is_ready_for_fork(self, feed: Feed) -> bool:
        # Do not wait for a reader that is in the token provider. It has no channel, and may be the one that is forking.
        return feed.ready_for_fork or feed in self.streams.in_token_provider
