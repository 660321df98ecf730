"""The bounded queue between the reader threads and the application.

Frames wait as bytes, and the consumer's thread decodes them as it takes them. A delivery enters the
ledger as it leaves the queue. Sequences ascend, so no ACK can pass a message that is still queued.

Application threads run this code, so it is written to survive Ctrl-C or a signal handler at any line.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .._calls.paging import DECODE_ERRORS, garbled
from .._process.clock import monotonic
from .._process.signals import Condition, reentrant_lock
from .._proto import chat_pb2 as pb
from .._transport.checks import MAX_SEQUENCE
from .._transport.connection import Connection
from ..errors import UnavailableError
from ..models import Message, Topic
from .delivery import Delivery, Origin
from .events import Open
from .ledger import Ledger
from .machine import Machine

_LARGE_FRAME_BYTES = 32 << 10
# Reading a timestamp costs a backfill a tenth of its time, so the ledger keeps a small frame in its place.
_KEPT_FRAME_BYTES = 1 << 10
_BURST, _BURST_GAP = 3, 0.0002  # This many frames in a row, with no longer wait between them, are a burst.
_BURST_PAUSE = 0.005  # A longer pause was no faster.

_parse = pb.DeliveryMessage.FromString


class _LargeFrame:
    """A frame that the reader has decoded, so that the allocator can reuse its bytes for the next one."""

    def __init__(self, frame: bytes) -> None:
        self.decoded, self._size = _parse(frame), len(frame)

    def __len__(self) -> int:
        return self._size


def decode(frame: bytes) -> pb.DeliveryMessage:
    try:
        return _parse(frame)
    except DECODE_ERRORS:
        raise garbled() from None


def peek(frame: bytes | _LargeFrame) -> pb.Message:
    """Return a queued frame's message. A garbled one reads as empty here, and is reported when it is taken."""
    with contextlib.suppress(*DECODE_ERRORS):
        return (_parse(frame) if isinstance(frame, bytes) else frame.decoded).message
    return pb.Message()


def oldest_posted_at(ledger: Ledger, first_queued: pb.Message | None) -> float:
    """Return when the oldest unmarked message that was received was posted, or 0.0 if there is none."""
    for entries in (ledger.unmarked, ledger.awaiting_replay):
        for _, posted in entries.values():
            return posted if isinstance(posted, float) else _seconds(peek(posted))
    return _seconds(first_queued) if first_queued else 0.0


def _seconds(message: pb.Message) -> float:
    stamp = message.created_at
    return stamp.seconds + stamp.nanos * 1e-9


class Feed:
    """All that the threads share about one topic. The subscription's lock guards it."""

    origin: Origin

    def __init__(self, topic: Topic, machine: Machine, ledger: Ledger, lock: threading.RLock) -> None:
        self.topic = topic
        self.machine = machine
        self.ledger = ledger
        self.lock = lock
        self.frames: deque[bytes | _LargeFrame] = deque()
        self.bytes_in = self.bytes_out = 0  # Two counters, so that the reader and the consumers write one each.
        self.accepting = False  # Otherwise the reader's frames are discarded.
        self.has_turn = False  # Whether it is in the inbox's line of topics.
        self.held = False  # An agent that has enough of this topic's work leaves it out of that line.
        self.has_received = False
        self.wants_marks = False  # A copy of the machine's answer, so that a mark costs one lookup.
        self.reader_wakeup = Condition(lock)
        self.to_open: Open | None = None
        self.connection: Connection | None = None
        self.asking_for_token = False
        self.timer_at = 0.0

    def require_current(self, command: Open) -> None:
        if self.machine.stream.number != command.stream:
            raise UnavailableError("the stream was cancelled")


class Inbox(queue.Queue[Any]):
    """Readers ``put`` a feed and a frame, and consumers ``get`` deliveries.

    ``queue`` is the line of topics that have frames: they take turns, and each keeps its order. The
    methods are overridden because the standard ones know nothing of bytes, and wake the other side
    for every item.
    """

    queue: deque[Feed]

    def __init__(self, max_count: int, max_bytes: int, wake_machine: Callable[[Feed], None]) -> None:
        super().__init__(max_count)
        self.lock = reentrant_lock()
        self.mutex = self.lock  # type: ignore[assignment]
        self.not_empty: Condition = Condition(self.lock)
        self.bytes_each = max_bytes
        """Each topic's share of ``max_queued_bytes``."""
        self.halted = False
        """While this is set, ``get`` raises ``Empty`` at once."""
        self.drops = 0
        self._wake_machine = wake_machine
        self._sleepers = 0
        self._streak = 0

    def put(self, item: tuple[Feed, bytes], block: bool = True, timeout: float | None = None) -> None:
        """Append a frame, waiting for room. A topic's empty queue admits any size.

        A feed has only one reader, so the usual case needs no lock.
        """
        frame: bytes | _LargeFrame
        feed, frame = item
        if (size := len(frame)) >= _LARGE_FRAME_BYTES:
            with contextlib.suppress(*DECODE_ERRORS):  # A garbled frame is reported when its turn comes.
                frame = _LargeFrame(item[1])
        frames, feed.machine.frame_at = feed.frames, monotonic()  # Before the check below: drop() replaces the deque.
        if feed.bytes_in - feed.bytes_out + size > self.bytes_each or len(frames) >= self.maxsize:
            self._wait_for_room(feed)
        if feed.accepting:
            frames.append(frame)
            feed.bytes_in += size
            finished = feed.ledger.finished
            if not feed.has_turn or self._sleepers or (finished and finished.highest > feed.ledger.newest):
                with self.lock:
                    self.skip_finished(feed)
                    self.offer(feed)

    def put_page(self, feed: Feed, page: list[bytes]) -> None:
        """Append a backfill's frames, half a queue at a time, which is what a wait frees. The lock must be held."""
        step = max(self.maxsize // 2, 1)
        for start in range(0, len(page), step):
            frames = page[start : start + step]
            size, feed.machine.frame_at = sum(map(len, frames)), monotonic()
            if feed.bytes_in - feed.bytes_out + size > self.bytes_each or len(feed.frames) + len(frames) > self.maxsize:
                self._wait_for_room(feed)
            if feed.accepting:
                feed.frames.extend(frames)
                feed.bytes_in += size
                self.skip_finished(feed)
                self.offer(feed)
                self.not_empty.notify()  # The consumer can work on this page while the server prepares the next.

    def get(self, block: bool = True, timeout: float | None = None) -> Delivery:
        """Return the next delivery, or raise ``Empty``."""
        line, deadline = self.queue, None if timeout is None else monotonic() + timeout
        while True:
            with self.lock:
                if self.halted or not (line or (block and self.wait(deadline))):
                    break
                if line and not self.halted:
                    if not line[0].held and (delivery := self.take(line[0])) is not None:
                        line.rotate(-1)
                        return delivery
                    self._end_turn()
        raise queue.Empty  # Not inside the with: on Python 3.10, Ctrl-C at that moment would keep the lock.

    def get_many(self, batch: list[Delivery], count: int, size: int) -> int:
        """Fill a batch up to a count or just past a size, and return the bytes added. The lock must be held."""
        line, take, left = self.queue, self.take, size
        while line and len(batch) < count and left > 0 and not self.halted:
            feed = line[0]
            before = feed.bytes_out
            for _ in range(max((count - len(batch)) // len(line), 1)):
                if (delivery := take(feed)) is None:
                    self._end_turn()
                    break
                batch.append(delivery)
                if feed.bytes_out - before >= left:
                    break
            else:
                line.rotate(-1)
            left -= feed.bytes_out - before
        return size - left

    def take(self, feed: Feed, up_to: int = MAX_SEQUENCE) -> Delivery | None:
        """Hand out one topic's next message, if there is one up to that sequence. The lock must be held."""
        frames, ledger = feed.frames, feed.ledger
        while frames:
            frame = frames[0]
            if replaying := (ledger.finished and ledger.finished.highest > ledger.newest):
                self.skip_finished(feed)  # The reader appends before it takes the lock, so it may not have looked yet.
                if not frames or frames[0] is not frame:
                    continue
            try:
                decoded = _parse(frame) if type(frame) is bytes else frame.decoded  # type: ignore[union-attr]
            except DECODE_ERRORS:
                raise garbled() from None
            message, size = decoded.message, len(frame)
            sequence = message.sequence
            if sequence > up_to:
                return None
            if sequence:  # A marker has none.
                # Into the ledger before it leaves the queue: wherever Ctrl-C strikes, no ACK can pass it.
                ledger.deliver(sequence, message.id, frame if size < _KEPT_FRAME_BYTES else _seconds(message))
            feed.bytes_out += size
            frames.popleft()
            self._streak += 1
            if replaying:
                self.skip_finished(feed)
            if feed.machine.reader_blocked:
                self._wake_reader_if_half_empty(feed)
            if sequence:
                return Delivery(Message(message), decoded.replay, feed.origin, sequence, size)
        if feed.machine.reader_blocked:  # In case Ctrl-C has cut the last take short.
            self._wake_reader_if_half_empty(feed)
        return None

    def _end_turn(self) -> None:
        feed = self.queue[0]
        feed.has_turn = False
        self.queue.popleft()
        self.offer(feed)  # Its reader may have added a frame just before has_turn was cleared.

    def wait(self, deadline: float | None) -> bool:
        """Wait for a frame, with the lock held. It may return early; ``False`` means halted or timed out."""
        left = None if deadline is None else deadline - monotonic()
        if self.halted or (left is not None and left <= 0):
            return False
        streak, self._streak = self._streak, 0
        if streak >= _BURST:
            # Waking the consumer for each message of a burst passes the GIL back and forth, which halves
            # the rate. So let some gather. A lone message follows no streak, and is not delayed.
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

    def offer(self, feed: Feed) -> None:
        """Put a topic in the line if it has frames to hand out."""
        if feed.frames and not feed.held:
            if not feed.has_turn:
                self.queue.append(feed)
                feed.has_turn = True
            if self._sleepers:
                self.not_empty.notify()

    def skip_finished(self, feed: Feed) -> None:
        """Pass over replays of marked messages at the front, so that they are acknowledged without a ``get``."""
        frames, ledger = feed.frames, feed.ledger
        while frames and ledger.finished and ledger.finished.highest > ledger.newest:
            message = peek(frames[0])
            if not ledger.skip_if_finished(message.sequence, message.id):
                return
            feed.bytes_out += len(frames.popleft())
            self._wake_reader_if_half_empty(feed)
            if feed.wants_marks:
                self._wake_machine(feed)

    def drop(self, feed: Feed) -> None:
        """Discard the frames of a stream that has ended. The server will send them again."""
        if feed.frames and (oldest := peek(feed.frames[0])).sequence:
            feed.ledger.awaiting_replay[oldest.sequence] = 0, _seconds(oldest)
        # A new deque, since a signal handler may have interrupted a take from the old one.
        feed.accepting, feed.frames = False, deque()
        self.drops += 1
        self._wake_reader_if_half_empty(feed)
        self.not_empty.notify_all()

    def _wait_for_room(self, feed: Feed) -> None:
        with self.lock:
            if not feed.frames:
                return
            self.not_empty.notify_all()  # A consumer that is letting frames gather need not wait any longer.
            feed.machine.reader_blocked = True
            if feed.wants_marks:
                self._wake_machine(feed)
            feed.reader_wakeup.wait_until(lambda: not feed.machine.reader_blocked)
            feed.machine.frame_at = monotonic()

    def _wake_reader_if_half_empty(self, feed: Feed) -> None:
        # Waking the reader for each free place would pass the GIL back and forth too.
        if not feed.frames or (
            2 * len(feed.frames) <= self.maxsize and 2 * (feed.bytes_in - feed.bytes_out) <= self.bytes_each
        ):
            feed.reader_wakeup.notify_all()
            feed.machine.reader_blocked = False
