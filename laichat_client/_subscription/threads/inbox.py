"""The bounded queue between the readers and the application, and all waiting on it.

Each topic's frames are in its ``Feed``. The inbox serves the topics in rotation, and each keeps its order. A *taker* is
any thread that takes deliveries: one of the application's, or the agent's dispatcher.

The application's threads run this code, so it is written to survive Ctrl-C or a signal handler at any line.
"""

from __future__ import annotations

import queue
from collections import deque
from typing import Any

from ..._process.clock import monotonic
from ..._process.signals import Condition, reentrant_lock
from ..rules.feed import Bounds, Feed, OpaqueDelivery, Origin

# This many deliveries in a row, each within the gap of the last, are a burst. Times are in seconds. See `Inbox.wait`.
_BURST = 3
_BURST_GAP = 0.0002
_BURST_PAUSE = 0.005  # A longer pause was no faster.


class Halted(Exception):
    """Nothing is handed out for now. The caller must call ``Driver.handle_halt`` to find out why."""


class Inbox(queue.Queue[Any]):
    """Readers ``put`` a feed, a frame and its time of arrival. Takers ``get`` deliveries.

    ``maxsize`` applies to each topic. ``put`` and ``get`` are overridden, because the standard ones do not count bytes,
    and wake the other side for every item. Marks take the place of ``task_done``.
    """

    queue: deque[Feed]
    """The topics that may have frames, in the order in which they are served."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        super().__init__(max_count)
        self.lock = reentrant_lock()
        self.mutex = self.lock  # type: ignore[assignment]
        self.not_empty: Condition = Condition(self.lock)
        self.bounds = Bounds(max_count, max_bytes)
        self.feeds: list[Feed] = []
        self.reader_wakeups: dict[Feed, Condition] = {}
        """Where each topic's reader waits: for room, or for the next stream to open."""
        self.halted = False
        """Whether nothing may be handed out: after a stop or a failure, or until a taker has run some work."""
        self.ended_generations = 0
        """How many generations have ended. When this changes, a batch drops the deliveries that have gone stale."""
        self._halted_for_good = False
        self._listed: set[Feed] = set()  # The members of the queue, for a quick test.
        self._held_back: set[Feed] = set()
        self._put_back: deque[tuple[Origin, OpaqueDelivery]] = deque()
        self._sleepers = 0  # The takers that wait, and want to be woken for each frame.
        self._choosers = 0  # The waiting takers that may not want the next frame. See `wait_as_chooser`.
        # How many deliveries were taken since a taker last had a real wait.
        self._streak = 0

    def add(self, feeds: list[Feed]) -> None:
        with self.lock:
            self.reader_wakeups.update({feed: Condition(self.lock) for feed in feeds})
            self.feeds += feeds
            self.bounds.share_among(len(self.feeds))

    def _qsize(self) -> int:
        return len(self._put_back) + sum(len(feed.frames) for feed in self.feeds)

    def full(self) -> bool:
        """Return whether no topic has room."""
        return not any(feed.has_room(1, 1) for feed in self.feeds)

    # The readers' side

    def put(self, item: tuple[Feed, bytes, float], block: bool = True, timeout: float | None = None) -> None:
        """Append a frame. If there is no room, wait for it, or raise ``Full``. In a backlog this takes no lock."""
        feed, frame, now = item
        deadline = None if timeout is None else _deadline(timeout)
        while not feed.append(frame, now):
            if not block or not self._wait_for_room(feed, deadline):
                raise queue.Full
            now = monotonic()  # The time spent waiting for room must not count as the stream's silence.
        # Append first, and look at the list second; `take` relies on that. The lock is needed only to wake a taker, to
        # list the topic, or to skip a message whose mark is remembered.
        if self._sleepers or feed not in self._listed or (feed.ledger.remembered_marks and feed.ledger.has_marks_ahead):
            with self.lock:
                feed.skip_marked()
                self._offer(feed)

    def put_page(self, feed: Feed, page: list[bytes]) -> None:
        """Append a backfill's frames, and wait for room as needed. The lock must be held; waiting releases it."""
        # A blocked reader is woken when the queue is half empty, so that much is sure to fit by count.
        chunk = max(self.maxsize // 2, 1)
        for start in range(0, len(page), chunk):
            while not feed.extend(page[start : start + chunk], monotonic()):
                self._wait_for_room(feed, None)
            feed.skip_marked()
            self._offer(feed)
            self.not_empty.notify()  # A taker can work on this page while the server prepares the next.

    def _wait_for_room(self, feed: Feed, deadline: float | None) -> bool:
        with self.lock:
            self.not_empty.notify_all()  # The queue is full, so a taker that is letting frames gather can go on.
            feed.block_reader()
            in_time = self.reader_wakeups[feed].wait_until(lambda: not feed.reader_blocked, deadline)
            if not in_time:
                feed.unblock_reader()
            return in_time

    def wake_reader(self, feed: Feed) -> None:
        """The lock must be held."""
        self.reader_wakeups[feed].notify_all()

    def _offer(self, feed: Feed) -> None:
        """Put a topic into the rotation if it has frames to hand out, and wake a taker for each frame."""
        if feed.frames and feed not in self._held_back:
            if feed not in self._listed:
                self.queue.append(feed)
                self._listed.add(feed)
            if self._sleepers:
                # A chooser may be woken and leave the frame alone, so wake one more taker for each chooser.
                self.not_empty.notify(len(feed.frames) + self._choosers)

    # The takers' side

    def get(self, block: bool = True, timeout: float | None = None) -> OpaqueDelivery:
        """Return the next delivery, or raise ``Empty`` or ``Halted``."""
        deadline = None if timeout is None else _deadline(timeout)
        while True:
            with self.lock:
                if delivery := self.take():
                    return delivery
                if not block or not self.wait(deadline):
                    halted = self.halted  # Read under the lock, since another taker may resume the inbox.
                    break
        # Raise outside the `with`. On Python 3.10, Ctrl-C at the moment of raising inside it would keep the lock.
        raise Halted if halted else queue.Empty

    def take(self) -> OpaqueDelivery | None:
        """Return the next delivery if there is one now. The lock must be held."""
        if self._put_back and (delivery := self.take_put_back()):
            return delivery
        feeds = self.queue
        while feeds and not self.halted:
            feed = feeds[0]
            if feed not in self._held_back and (delivery := feed.take()):
                feeds.rotate(-1)
                self._streak += 1
                return delivery
            # This topic has nothing to hand out. Unlist it first, and look at its frames again second. `put` appends
            # first and looks at the list second, so a frame that arrives now is seen by one of the two.
            self._listed.discard(feed)
            feeds.popleft()
            self._offer(feed)
        return None

    def take_from(self, feed: Feed, up_to: int) -> OpaqueDelivery | None:
        """Return one topic's next delivery, if there is one up to that sequence. The lock must be held."""
        if self.halted:
            return None
        self._streak += 1
        return feed.take(up_to)

    def put_back(self, deliveries: list[tuple[Origin, OpaqueDelivery]]) -> None:
        """Have deliveries handed out again, ahead of all others. They are those of a batch that was interrupted."""
        with self.lock:
            self._put_back.extendleft(reversed(deliveries))
            self.not_empty.notify_all()

    def take_put_back(self) -> OpaqueDelivery | None:
        """Return the next delivery that was put back, unless its generation has ended. The lock must be held."""
        while self._put_back and not self.halted:
            origin, delivery = self._put_back.popleft()
            if origin.is_current:
                return delivery
        return None

    def wait(self, deadline: float | None) -> bool:
        """Wait for a frame, with the lock held. Return ``False`` at once if halted or past the deadline.

        ``True`` does not promise a frame, so call this in a loop.
        """
        left = None if deadline is None else deadline - monotonic()
        if self.halted or (left is not None and left <= 0):
            return False
        streak = self._streak
        self._streak = 0
        if streak >= _BURST:
            # In a burst, waking this thread for each frame passes the GIL back and forth, which halves the rate. So
            # pause without counting as a sleeper, and let frames gather. A lone message follows no streak, so it is not
            # delayed.
            self.not_empty.wait(_BURST_PAUSE if left is None else min(left, _BURST_PAUSE))
            return True
        began = monotonic()
        self._sleepers += 1
        try:
            self.not_empty.wait(left)
        finally:
            self._sleepers -= 1
        if monotonic() - began < _BURST_GAP:
            self._streak += streak
        return True

    def wait_as_chooser(self, deadline: float) -> None:
        """Like ``wait``, for a *chooser*: a taker that wants only some frames, as ``drain`` does."""
        self._choosers += 1
        try:
            self.wait(deadline)
        finally:
            self._choosers -= 1

    # Holding back. The lock must be held for these.

    def halt_for_good(self) -> None:
        """Halt after a stop or a failure. ``resume`` does not undo this."""
        self._halted_for_good = True
        self.halt()

    def halt(self) -> None:
        """Hand out nothing until ``resume``, and wake the takers so that they notice."""
        self.halted = True
        self.not_empty.notify_all()

    def resume(self) -> None:
        self.halted = self._halted_for_good

    def hold_back(self, feed: Feed) -> None:
        """Leave a topic's frames in its queue until ``release``, or until its generation ends."""
        self._held_back.add(feed)

    def release(self, feed: Feed) -> None:
        self._held_back.discard(feed)
        self._offer(feed)

    def end_generation(self, feed: Feed) -> None:
        """Release the topic, and wake the takers, since a batch may hold deliveries that are now stale."""
        self._held_back.discard(feed)
        self.ended_generations += 1
        self.not_empty.notify_all()

    # These need no lock.

    def is_held_back(self, feed: Feed) -> bool:
        return feed in self._held_back

    def disown(self) -> None:
        """Halt in a forked child. The lock may belong to a thread that the child does not have, so do not take it."""
        self._halted_for_good = True
        self.halted = True


def _deadline(timeout: float) -> float:
    if timeout < 0:
        raise ValueError("timeout must not be negative")
    return monotonic() + timeout
