"""One topic of a subscription: its queue of frames, its ledger and its machine. Nothing here waits or does I/O.

The reader appends frames as bytes, and the application's thread decodes each as it takes it. A message enters the
ledger as it leaves the queue. Sequences ascend, so no ACK can pass a message that is still queued.

The application's threads run this code, so it is written to survive Ctrl-C or a signal handler at any line. Callers
hold the subscription's lock, unless a method says otherwise.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from logging import WARNING
from typing import Any, TypeAlias

from ..._arguments import MAX_SEQUENCE
from ..._proto import chat_pb2 as pb
from ...errors import UnavailableError
from ...models import Message, Topic
from .events import Action, Event, Log, Open, Probe
from .frames import LARGE_BYTES, Frame, decode, decode_early, peek, posted_at
from .ledger import Ledger, Posted
from .machine import Inputs, Machine, Phase
from .stats import SubscriptionStats

# The lag in `stats()` needs each unmarked message's timestamp, and reading those costs a backfill a tenth of its
# time. So the ledger keeps a frame that is smaller than this, and its timestamp is read only on demand.
_KEPT_FRAME_BYTES = 1 << 10


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """Where a delivery came from. All the deliveries of one generation of one topic share one of these."""

    feed: Feed
    generation: int
    driver: Any
    """The subscription's driver. The rules only pass it on."""

    @property
    def is_current(self) -> bool:
        """Whether the generation has not ended. This needs no lock."""
        return self.generation == self.feed.ledger.current_generation


OpaqueDelivery: TypeAlias = Any
"""A ``Delivery``. That class makes calls, so it belongs to ``api``, and the layers below never look into one."""
MakeDelivery: TypeAlias = Callable[[Message, bool, Origin, int, int], OpaqueDelivery]
"""Takes a message, whether it is a replay, its origin, its sequence and the size of its frame."""


class Bounds:
    """How many frames and bytes each topic may queue. All the feeds of a subscription share one of these."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.count = max_count
        self.bytes = max_bytes
        self.topic_count = 1
        self._total_bytes = max_bytes

    def share_among(self, topic_count: int) -> None:
        """Divide the bytes evenly among the topics. The count applies to each topic in full."""
        self.topic_count = max(topic_count, 1)
        self.bytes = self._total_bytes // self.topic_count


class Feed:
    """Three kinds of thread meet here, and each has its section below.

    :param wake_machine: Queues MARKED for this feed.
    :param wake_reader: Wakes this feed's reader, which may be waiting for room.
    """

    def __init__(
        self,
        topic: Topic,
        machine: Machine,
        ledger: Ledger,
        *,
        bounds: Bounds,
        driver: object,
        make_delivery: MakeDelivery,
        wake_machine: Callable[[Feed], None],
        wake_reader: Callable[[Feed], None],
    ) -> None:
        self.topic = topic
        self.machine = machine
        self.ledger = ledger
        self.frames: deque[Frame] = deque()
        self.frame_at = 0.0
        """When the reader last received a frame."""
        self.has_received = False
        """Whether any stream has delivered a message."""
        self.reader_blocked = False
        """Whether the reader waits for room."""
        self.accepting = False
        """Whether the reader's frames are queued. Once the machine gives a stream up, its frames are discarded."""
        self._bounds = bounds
        self._wake_machine = wake_machine
        self._wake_reader = wake_reader
        self._make_delivery = make_delivery
        self._origin = Origin(self, 0, driver)
        # A copy of `machine.wants_marks`, so that a mark pays for one lookup and no call.
        self._wants_marks = False
        # The queue's size is the difference. The reader adds without the lock, so it needs a counter of its own.
        self._bytes_in = 0
        self._bytes_out = 0

    # The machine's side

    def handle(self, event: Event, now: float) -> list[Action]:
        """Run the machine, and return its actions. If it has given up the stream, drop the queued frames."""
        generation = self.ledger.current_generation
        was_ended = self.ended
        actions = self.machine.handle(event, now, Inputs(self.frame_at, self.reader_blocked, self._bounds.topic_count))
        stream_ended = self.accepting and not self.machine.delivering
        generation_ended = generation is not None and generation != self.ledger.current_generation
        if stream_ended or generation_ended:
            self._drop_frames()
        self._wants_marks = self.machine.wants_marks
        if self.ended and not was_ended:
            actions += self._warn_of_stranded_messages()
        return actions

    @property
    def ended(self) -> bool:
        return self.machine.phase is Phase.ENDED

    @property
    def connected(self) -> bool:
        """Whether a generation is under way, and no probe has found the service failing since the last frame.

        A fork keeps the generation, so it does not count as a loss of the connection. This needs no lock.
        """
        return self.ledger.current_generation is not None and self.machine.probes.outage_at <= self.frame_at

    def probe_after(self, probe: Probe) -> int:
        """Return the sequence after which a probe is to look. The machine's own choice leaves out queued frames."""
        return max(probe.after, peek(self.frames[-1]).sequence if self.frames else 0)

    def _drop_frames(self) -> None:
        """Discard the frames of a stream that has ended. The server will send them again."""
        if self.frames and (oldest := peek(self.frames[0])).sequence:
            self.ledger.expect_replay(oldest.sequence, posted_at(oldest))
        # Stop accepting first, and replace the queue second. `append` runs without the lock, and relies on this.
        self.accepting = False
        # Do not empty the old queue in place. The code that a signal handler has interrupted may be taking from it.
        self.frames = deque()
        self._unblock_reader_if_half_empty()

    def _report_marks(self) -> None:
        """Tell the machine that an ACK may be due. Until it has run, further marks need not tell it again."""
        if self._wants_marks:
            self._wake_machine(self)
            self._wants_marks = False

    def _warn_of_stranded_messages(self) -> list[Action]:
        """Return a warning if the topic has ended with messages that no later subscription will deliver."""
        stranded = self.ledger.stranded()
        if stranded is None:
            return []
        first, last = stranded
        slug = self.topic.slug
        which = f"from sequence {first} on" if last is None else f"among sequences {first} to {last}"
        text = (
            f"the unfinished messages of the new topic {slug!r}, {which}, will not be "
            "delivered again: they precede its first subscription, so the service has no cursor for them. "
            f"Read them with history({slug!r}, after={first - 1}); a subscription with after= does not have this gap."
        )
        return [Log(WARNING, text)]

    # The reader's side

    def require_current(self, open_action: Open) -> None:
        """Raise if the machine has given up the stream that it asked for. This needs no lock."""
        if self.machine.stream.number != open_action.stream:
            raise UnavailableError("the stream was cancelled")

    def begin_stream(self) -> None:
        """Accept frames, if the machine has accepted the stream. Call this under the same lock as ``Ready``."""
        self.accepting = self.machine.delivering
        self._bytes_out = self._bytes_in  # The last stream's frames were dropped without being counted.
        if self._origin.generation != self.ledger.generation:
            self._origin = Origin(self, self.ledger.generation, self._origin.driver)

    @property
    def catching_up(self) -> bool:
        """Whether the stream's next frame must go through ``catch_up``."""
        return self.accepting and not self.ledger.reached_seam

    def catch_up(self, frame: pb.DeliveryMessage, now: float, *, after_gap: bool = False) -> bool:
        """Show the ledger a frame that may repeat what the generation has, and return whether to queue it.

        Raises ``UnavailableError`` if the frame shows a restore, which ends the stream.
        """
        sequence = frame.message.sequence
        if not self.accepting or not sequence:
            return False
        self.frame_at = now
        self.has_received = True
        if not self.ledger.catch_up(sequence, frame.message.id, frame.subscription_id, after_gap=after_gap):
            raise UnavailableError("the database was restored while the stream was being replaced")
        self._report_marks()  # The stream may now acknowledge more.
        return sequence > self.ledger.seam

    def safe_start(self) -> tuple[int, str] | None:
        """Return a sequence after which History has all that this generation still needs, or ``None`` if unknown.

        ``history_relay`` reads from there. With the sequence comes a message's id to check: if the server no longer has
        that message, there was a restore, and the sequence cannot be trusted.
        """
        ledger = self.ledger
        if self.frames:
            last = decode(self.frames[-1]).message
            return (last.sequence, last.id) if last.sequence else None
        if ledger.last_handed_out or ledger.position is not None:
            return ledger.last_handed_out, ledger.last_handed_out_id
        # This generation has had no message yet, so start at the confirmed cursor. `stored` would not do: it can lie
        # beyond every message that was handed out, where no id would show a restore.
        return (ledger.server_cursor, ledger.earlier_id) if ledger.server_cursor else None

    def on_backfill_page(self) -> None:
        """A backfill has brought a page. From now on the lag counts its messages, and not the earlier streams'."""
        if self.accepting:
            self.ledger.expect_no_replay()

    def append(self, frame: bytes, now: float) -> bool:
        """Queue a frame, or return ``False`` if there is no room. The reader calls this without the lock.

        That is safe because a feed has only one reader, and ``deque.append`` is atomic. The reader appends at one end,
        and other threads take from the other.
        """
        self.frame_at = now
        # Read the queue first, and `accepting` second. `_drop_frames` writes them in the opposite order. So if it
        # runs in between, this frame goes into the old queue, and cannot pass for one of the next stream's.
        frames = self.frames
        size = len(frame)
        if not self.has_room(1, size):
            return False
        if self.accepting:
            frames.append(frame if size < LARGE_BYTES else decode_early(frame))
            self._bytes_in += size
        return True

    def extend(self, frames: list[bytes], now: float) -> bool:
        """Queue a backfill's frames, or return ``False`` if there is no room for all of them."""
        self.frame_at = now
        size = sum(map(len, frames))
        if not self.has_room(len(frames), size):
            return False
        if self.accepting:
            self.frames.extend(frames)
            self._bytes_in += size
        return True

    def has_room(self, count: int, size: int) -> bool:
        """Whether that many frames and bytes fit. An empty queue takes any size, or a huge message would never pass."""
        bounds = self._bounds
        if len(self.frames) + count <= bounds.count and self._bytes_in - self._bytes_out + size <= bounds.bytes:
            return True
        return not self.frames

    def block_reader(self) -> None:
        """Record that the reader has found no room. It must then wait for as long as ``reader_blocked`` is set."""
        # The reader looked for room without the lock. If the queue has been emptied since, no take would wake it.
        if self.frames:
            self.reader_blocked = True
            self._report_marks()  # Wake the machine, which repeats the last ACK while the reader is blocked.

    def unblock_reader(self) -> None:
        self._wake_reader(self)
        # Clear the flag last. If Ctrl-C strikes before this line, the next take sees it, and wakes the reader again.
        self.reader_blocked = False

    def _unblock_reader_if_half_empty(self) -> None:
        # Waking the reader for each free place would pass the GIL back and forth for each message.
        bounds = self._bounds
        half_empty = 2 * len(self.frames) <= bounds.count and 2 * (self._bytes_in - self._bytes_out) <= bounds.bytes
        if half_empty or not self.frames:
            self.unblock_reader()

    # The application's side

    def take(self, up_to: int = MAX_SEQUENCE) -> OpaqueDelivery | None:
        """Hand out the next message, if there is one up to that sequence."""
        frames = self.frames
        ledger = self.ledger
        while frames:
            frame = frames[0]
            # Test the attribute first, so that a subscription without remembered marks pays for no call.
            marks_ahead = ledger.remembered_marks and ledger.has_marks_ahead
            if marks_ahead:
                # The reader skips marked messages too, but only after it has appended them and got the lock. This
                # thread may have come in between.
                self.skip_marked()
                if not frames or frames[0] is not frame:
                    continue
            decoded = decode(frame)
            message = decoded.message
            sequence = message.sequence
            if sequence > up_to:
                return None
            size = len(frame)
            if sequence:  # A frame without a message, such as a ready marker, is passed over.
                # Enter it in the ledger before it leaves the queue. Wherever Ctrl-C strikes, the message is then in at
                # least one of the two, so no ACK can pass it.
                posted = frame if size < _KEPT_FRAME_BYTES else posted_at(message)
                ledger.hand_out(sequence, message.id, posted)  # type: ignore[arg-type]  # A small frame is bytes.
            self._bytes_out += size
            frames.popleft()
            if marks_ahead:
                self.skip_marked()
            if self.reader_blocked:
                self._unblock_reader_if_half_empty()
            if sequence:
                return self._make_delivery(Message(message), decoded.replay, self._origin, sequence, size)
        # Ctrl-C may have cut the last take short, after it emptied the queue and before it woke the reader.
        if self.reader_blocked:
            self._unblock_reader_if_half_empty()
        return None

    def skip_marked(self) -> None:
        """Remove the frames at the front of the queue whose marks are remembered.

        This runs whenever such a frame may have come to the front. So those messages are acknowledged even if the
        application is busy, or never asks for another delivery.
        """
        frames = self.frames
        while frames and self.ledger.has_marks_ahead:
            message = peek(frames[0])
            if not self.ledger.skip_if_marked(message.sequence, message.id):
                return
            self._bytes_out += len(frames.popleft())
            self._unblock_reader_if_half_empty()
            self._report_marks()

    def mark(self, generation: int, sequence: int, message: Message) -> bool:
        """Record a delivery as processed, and return whether that counts."""
        if generation == self.ledger.current_generation:
            self.ledger.mark(sequence)
        elif not self.ended and self.ledger.mark_late(generation, sequence, message.id):
            self.skip_marked()
        else:
            return False
        if self._wants_marks:
            self._report_marks()
        return True

    def is_stored(self, sequence: int) -> bool:
        """Whether a flush may stop waiting for this sequence. Usually that means that the server has confirmed it.

        It is also true where no ACK can come. ``Ledger.flush_limit`` lowers the goal for remembered marks that may
        never be replayed, and ``Machine.is_stored`` has the cases of a backfill.
        """
        if self.machine.delivering:
            self.skip_marked()
            limit = self.ledger.flush_limit(self.machine.probes.head, unmarked_queued=bool(self.frames))
            sequence = min(sequence, limit)
        return self.machine.is_stored(sequence, self.reader_blocked)

    def stats(self, wall_time: float) -> SubscriptionStats:
        ledger = self.ledger
        first_queued = peek(self.frames[0]) if self.frames else None
        oldest = self._oldest_posted_at(first_queued)
        return SubscriptionStats(
            connected=self.connected,
            generation=ledger.generation,
            queued=len(self.frames),
            unmarked=len(ledger.unmarked) + len(self.frames),
            acked_sequence=ledger.server_cursor,
            blocking_sequence=next(iter(ledger.unmarked), first_queued.sequence if first_queued else None),
            last_error=self.machine.last_error,
            lag=max(wall_time - oldest, 0.0) if oldest else 0.0,
        )

    def _oldest_posted_at(self, first_queued: pb.Message | None) -> float:
        """Return when the oldest unmarked message that was received was posted, or 0.0 if there is none."""
        posted: Posted
        for _, posted in (self.ledger.unmarked or self.ledger.awaiting_replay).values():
            return posted if isinstance(posted, float) else posted_at(peek(posted))
        return posted_at(first_queued) if first_queued else 0.0

    # Fork

    @property
    def ready_for_fork(self) -> bool:
        return self.machine.is_ready_for_fork(self.reader_blocked)

    def disown(self) -> None:
        """End in a forked child. The reader and the driver's threads do not exist there, so never wake them."""
        self.machine.disown()
        self._wants_marks = False
        self._wake_reader = lambda _: None
