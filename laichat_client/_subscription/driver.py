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

import heapq
import itertools
import logging
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial

from .._process import fork, greenlets
from .._process.clock import monotonic
from .._process.signals import Condition
from .._proto import chat_pb2 as pb
from .._proto import rpc
from .._transport.checks import MAX_SEQUENCE
from .._transport.connection import Connection
from .._transport.transport import Transport
from ..errors import ChatError, ClosedError, RpcError
from .events import AckAnswered, Acknowledge, Cancel, Event, Fail, Log, Notice, Open, Probe, ProbeAnswered, Question
from .inbox import Feed, Inbox, peek
from .machine import Phase
from .options import SubscriptionOptions

log = logging.getLogger("laichat_client.subscription")

_IDLE_THREADS = 2


class Driver:
    def __init__(self, transport: Transport, options: SubscriptionOptions) -> None:
        self.transport = transport
        self.inbox = Inbox(options.max_queued, options.max_queued_bytes, self.wake)
        self.lock = self.inbox.lock
        self.changed = Condition(self.lock)
        """Notified after every event, for all that wait for something other than a frame."""
        self.feeds: list[Feed] = []
        self.threads: set[threading.Thread] = set()
        self.failure: BaseException | None = None
        self.stopped = False
        self.stop_requested = False  # The application's own stop ends its loop quietly, whatever fails later.
        self.stopped_by_failure = False
        self.cancelling = 0
        self._ended_feeds = 0
        self._work = Condition(self.lock)
        self._notices: deque[tuple[Feed, Notice]] = deque()
        self._timers: list[tuple[float, int, Feed]] = []
        self._tiebreak = itertools.count()
        self._jobs: deque[Callable[[], None]] = deque()
        self._idle_threads = 0

    # For any thread

    def post(self, feeds: list[Feed], notice: Notice) -> None:
        with self.lock:
            self._notices.extend((feed, notice) for feed in feeds)
            self._work.notify_all()

    def wake(self, feed: Feed) -> None:
        """Tell the machine of a mark. Later marks cost nothing until it asks for them again."""
        self._notices.append((feed, Notice.MARKED))
        self._work.notify()
        feed.wants_marks = False

    @property
    def caught_up(self) -> bool:
        """Whether the machines have seen every notice."""
        return not self._notices or not self.threads

    def stop(self, failure: BaseException | None = None) -> None:
        """Hand out nothing more. Open streams stay, so that deliveries in hand can still be acknowledged."""
        with self.lock:
            self.stopped_by_failure |= failure is not None and not self.stopped
            self.failure = failure if self.failure is None else self.failure
            self.stop_requested |= failure is None
            first, self.inbox.halted, self.stopped = not self.stopped, True, True
            if first:
                self.post(self.feeds, Notice.STOP)
            self.inbox.not_empty.notify_all()
            self.changed.notify_all()

    def require_running(self) -> None:
        if self.stopped:
            raise ClosedError("the subscription is stopped; subscribe again for more")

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

    # For the SDK's threads

    def dispatch(self, feed: Feed, event: Event) -> None:
        with self.lock:
            self._handle_notices()  # First, so that no stream is opened after stop() has returned.
            self._handle(feed, event)
            if self._jobs:
                self._work.notify()

    def _handle_notices(self) -> None:
        while self._notices:
            self._handle(*self._notices.popleft())

    def _handle(self, feed: Feed, event: Event) -> None:
        machine, generation = feed.machine, feed.ledger.live
        was_ended, machine.topic_count = machine.phase is Phase.ENDED, len(self.feeds)
        for command in machine.handle(event, monotonic()):
            match command:
                case Open():
                    feed.to_open = command
                    feed.reader_wakeup.notify_all()
                case Acknowledge() if feed.connection:
                    self._jobs.append(partial(self._acknowledge, feed, feed.connection, command))
                case Probe() if feed.connection:
                    queued = peek(feed.frames[-1]).sequence if feed.frames else 0
                    self._jobs.append(partial(self._probe, feed, feed.connection, command, queued))
                case Cancel(silent) if feed.connection:
                    self._jobs.append(partial(self._cancel, feed.connection, silent))
                    feed.connection, self.cancelling = None, self.cancelling + 1
                case Fail(error):
                    self.stop(error)
                case Log(level, text):
                    self._jobs.append(partial(log.log, level, "%s", text))
        if (feed.accepting and not machine.delivering) or generation not in (None, feed.ledger.live):
            self.inbox.drop(feed)
        if feed.ledger.live is None:
            feed.held = False
        if machine.phase is Phase.ENDED and not was_ended:
            self._ended_feeds += 1
            feed.reader_wakeup.notify_all()
            self._work.notify_all()
        feed.wants_marks = machine.wants_marks
        self._set_timer(feed, machine.next_deadline())
        self.changed.notify_all()

    def _set_timer(self, feed: Feed, at: float) -> None:
        # A timer that moves later keeps its old entry, and so costs one early tick.
        if at < (feed.timer_at or math.inf):
            if not self._timers or at < self._timers[0][0]:
                self._work.notify()
            feed.timer_at = at
            heapq.heappush(self._timers, (at, next(self._tiebreak), feed))

    def _serve(self) -> None:
        while job := self._next_job():
            self._guard(job)
            with self.lock:
                self._idle_threads += 1

    def _next_job(self) -> Callable[[], None] | None:
        with self.lock:
            try:
                while True:
                    self._tick()
                    if self._jobs:
                        if self._idle_threads == 1:
                            self.start_driver_thread()
                        if len(self._jobs) > 1 or self._timers:
                            self._work.notify()
                        return self._jobs.popleft()
                    if self._idle_threads > _IDLE_THREADS or (self.stopped and self._ended_feeds == len(self.feeds)):
                        self._work.notify()
                        return None
                    self._work.wait(self._timers[0][0] - monotonic() if self._timers else None)
            finally:
                self._idle_threads -= 1

    def _tick(self) -> None:
        self._handle_notices()
        now = monotonic()
        while self._timers and self._timers[0][0] <= now:
            at, _, feed = heapq.heappop(self._timers)
            if at == feed.timer_at:
                feed.timer_at = 0.0
                self._handle(feed, Notice.TICK)

    def _guard(self, work: Callable[[], None]) -> None:
        """Turn a thread's crash into a failure. The error's text is withheld, as it may be a token provider's."""
        try:
            work()
        except BaseException as error:
            greenlets.forward_interrupt(error)
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            self.stop(ChatError(f"a thread of the subscription died of {cause}"))
            for feed in list(self.feeds):
                self.dispatch(feed, Notice.CLOSE)

    # Commands

    def _acknowledge(self, feed: Feed, connection: Connection, ack: Acknowledge) -> None:
        request = pb.AcknowledgeRequest(
            topic_id=feed.topic.id, last_ack_sequence=ack.sequence, subscription_id=ack.subscription_id
        )
        try:
            cursor = self._call(connection, rpc.Acknowledge, request, ack).last_ack_sequence
            if cursor < ack.sequence:
                raise RpcError(f"the server answered the ACK of {ack.sequence} with the cursor {cursor}", "INTERNAL")
            answer = AckAnswered(ack, cursor)
        except ChatError as error:
            answer = AckAnswered(ack, error=error.with_traceback(None))
        self.dispatch(feed, answer)

    def _probe(self, feed: Feed, connection: Connection, probe: Probe, queued: int) -> None:
        request = pb.HistoryRequest(topic_id=feed.topic.id, limit=1)
        if probe.question is Question.HEAD:
            request.before_sequence = MAX_SEQUENCE
        else:
            request.after_sequence = max(probe.after, queued)
        try:
            answer = ProbeAnswered(probe)
            if probe.question is Question.PING:
                self._call(connection, rpc.GetTopic, pb.GetTopicRequest(id=feed.topic.id), probe)
            elif found := self._call(connection, rpc.History, request, probe).messages:
                answer = ProbeAnswered(probe, found[0].sequence)
        except ChatError as error:
            answer = ProbeAnswered(probe, error=error.with_traceback(None))
        self.dispatch(feed, answer)

    def _call(
        self,
        connection: Connection,
        method: rpc.Method[rpc.Request, rpc.Response],
        request: rpc.Request,
        command: Acknowledge | Probe,
    ) -> rpc.Response:
        bearer = self.transport.endpoint.auth.bearer(command.reuse_token)
        with fork.gate:
            return connection.call(method, request, bearer, command.deadline)

    def _cancel(self, connection: Connection, silent: bool) -> None:
        with fork.gate:
            if silent:
                self.transport.retire_connections()
            connection.close()
        with self.lock:
            self.cancelling -= 1
            self.changed.notify_all()
