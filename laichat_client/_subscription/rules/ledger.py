"""What may be acknowledged for one topic. No threads, I/O or clock.

The invariant: every message that this generation has handed out, up to ``ackable``, is marked, and
``due`` is never beyond that, nor beyond what the current stream has delivered.

Each unmarked sequence maps to the sequence that was handed out before it. The first entry therefore
names what can be acknowledged, whatever the gaps, and a mark is one removal, which Ctrl-C cannot
leave half done.

A generation is normally one stream. It has two sources when a fork replaces its stream, or when it
begins with a backfill from History. The stream then repeats messages that the generation already
has, up to the **seam**, and ``catch_up`` drops those.
"""

from __future__ import annotations

from typing import TypeAlias

from ..._arguments import MAX_SEQUENCE
from .remembered_marks import NOT_MARKED, RememberedMarks, fingerprint

Posted: TypeAlias = float | bytes
"""When a message was posted, or a frame that says so. The ledger only keeps it, for the lag."""


class Ledger:
    def __init__(self, remember: bool = False, position: int | None = None, *, borrowed: bool = False) -> None:
        self.generation = 0
        self.current_generation: int | None = None
        """The generation whose marks count, or ``None`` between generations."""
        self.last_handed_out = 0
        """The last sequence that this generation handed out."""
        self.last_handed_out_id = ""
        self.earlier_id = ""
        """The id of the last message that an ended generation handed out."""
        self.unmarked: dict[int, tuple[int, Posted]] = {}
        """For each unmarked sequence, the one before it, and when it was posted."""
        self.awaiting_replay: dict[int, tuple[int, Posted]] = {}
        """The same for earlier streams, until the next one delivers. It keeps the lag through an outage."""

        self.server_cursor = 0
        """The cursor that the server last confirmed."""
        self.stored = 0
        """The server is known to replay nothing up to here."""
        self.unconfirmed_ack = 0
        """What an ended generation could acknowledge but never saw confirmed, or 0."""
        self.last_subscription_id: str | None = None
        """That of the last stream to deliver. Its first frame showed where the server's cursor was."""

        self.position = position
        """With ``after=``, where the next backfill starts."""
        self.position_id = ""
        """The id of the last message handed out. If the server no longer has it, its database was restored."""
        self.borrowed_position = borrowed
        """The position only serves to read a new topic from its start, until the server's cursor takes over."""
        self._backfilled_to: int | None = None  # Where the last complete backfill ended.

        self._always_remembered = remember or position is not None
        self.remembered_marks = RememberedMarks() if self._always_remembered else None
        self._lost_marks: dict[int, int] = {}  # For each mark that did not count, the generation that lost it.
        self.start_stream()

    # Generations and streams

    def begin(self) -> None:
        self.generation += 1
        self.current_generation = self.generation
        self.last_handed_out = self.position or 0
        self.last_handed_out_id = self.position_id

    def start_stream(self, seam: int = 0, seam_id: str = "") -> None:
        self.stream_first = 0
        """The first sequence that the stream delivered. The server's cursor was below it."""
        self.ceiling = 0
        """The highest sequence that this stream may acknowledge."""
        self.seam = seam
        self.seam_id = seam_id

    def catch_up(self, sequence: int, message_id: str, subscription_id: str, *, after_gap: bool = False) -> bool:
        """Note a frame of a stream that has not ``joined`` yet. Return ``False`` if it shows a restored database.

        ``after_gap`` says that the frames before this one may have been lost.
        """
        if not self.stream_first:
            self._record_first_frame(sequence, subscription_id, after_gap)
        if sequence < self.seam:
            if not self.seam_id:  # With an id to compare, nothing is acknowledged until it has matched.
                self.ceiling = sequence
        elif self.seam_id and self.stream_first <= self.seam and (sequence, message_id) != (self.seam, self.seam_id):
            return False
        else:
            self.ceiling = MAX_SEQUENCE
        return True

    def _record_first_frame(self, sequence: int, subscription_id: str, after_gap: bool) -> None:
        self.stream_first = sequence
        self.last_subscription_id = subscription_id
        self.expect_no_replay()
        if self.server_cursor >= sequence:  # The database was restored, and the cursor went back with it.
            self.server_cursor = 0
        # A stream begins right after the cursor. If its first frames were lost, this one does not show where that is.
        self._set_stored(self.server_cursor if after_gap else sequence - 1)

    @property
    def subscription_id(self) -> str:
        """That of the current stream, which is known once it has delivered."""
        return (self.last_subscription_id or "") if self.stream_first else ""

    @property
    def reached_seam(self) -> bool:
        """Whether the stream has reached the seam, so that all its further frames are new."""
        return self.ceiling == MAX_SEQUENCE

    def end(self) -> None:
        """End the generation. Its unmarked messages will be handed out again."""
        if self.current_generation is None:
            return
        if due := self.due:
            self._record_lost_mark(due, self.generation)
        # A backfill that no stream has repeated cannot be acknowledged, so no ACK of it is missing.
        if self.ackable and (self.position is None or self.stream_first):
            self.unconfirmed_ack = self.ackable if self.ackable > self.stored else 0
        if self.position is not None:
            self.position = self.ackable
            self.position_id = self.last_handed_out_id
        if self.remembered_marks:
            for sequence in self.unmarked:
                self.remembered_marks.set(sequence, NOT_MARKED)
        self.awaiting_replay = self.unmarked or self.awaiting_replay
        self.earlier_id = self.last_handed_out_id or self.earlier_id
        self.current_generation = None
        self.last_handed_out = 0
        self.last_handed_out_id = ""
        self.unmarked = {}
        self.start_stream()

    def expect_replay(self, sequence: int, posted: Posted) -> None:
        """Note a message that was received, and then dropped before it was handed out."""
        self.awaiting_replay[sequence] = (0, posted)

    def expect_no_replay(self) -> None:
        """The earlier streams' messages are coming now, or never will."""
        self.awaiting_replay = {}

    # A position

    def backfill_start(self) -> tuple[int | None, str]:
        """Return the sequence after which a new stream needs a backfill, if it does, and an id to check."""
        if self.position is not None and self.current_generation is not None:  # A fork has replaced the stream.
            return self.last_handed_out, self.last_handed_out_id
        return self.position, self.position_id

    def end_backfill(self, sequence: int) -> None:
        """Note that a backfill has reached the head, which becomes the seam."""
        self._backfilled_to = sequence
        self.start_stream(seam=sequence)

    def restart_backfill(self) -> None:
        """Read a new topic from its start again, after a restore. Its finished messages are skipped by their ids."""
        self.end()
        self.position = 0
        self.position_id = ""
        self._backfilled_to = None

    def give_back_position(self, cursor: int) -> None:
        """Give up a borrowed position once the server's cursor is as good."""
        if self.borrowed_position and cursor >= self.ackable:
            self.borrowed_position = False
            self.position = None
            self.position_id = ""

    def stranded(self) -> tuple[int, int | None] | None:
        """After the last generation, return the range of unfinished messages that only a borrowed position had.

        Its end is ``None`` if no backfill has reached the head.
        """
        if not self.borrowed_position:
            return None
        last = self._backfilled_to
        if last is None:
            return (self.position or 0) + 1, None
        if not self.awaiting_replay:
            return None
        first = min(self.awaiting_replay)
        if self.last_subscription_id is not None:
            last = min(last, self.stored)
        return (first, last) if first <= last else None

    # Messages

    def hand_out(self, sequence: int, message_id: str, posted: Posted) -> None:
        if sequence > self.last_handed_out:
            self.unmarked[sequence] = (self.last_handed_out, posted)
            self.last_handed_out = sequence
            self.last_handed_out_id = message_id
        else:
            # The proto promises ascending order. If a server breaks it, no further ACK may pass this message.
            self.unmarked = dict(sorted({sequence: (0, posted), **self.unmarked}.items()))
        if self.remembered_marks:
            self.remembered_marks.set(sequence, fingerprint(message_id))
            self.unconfirmed_ack = 0  # The replay has reached the application, so flush must not wait for more of it.

    @property
    def has_marks_ahead(self) -> bool:
        """Whether the next message may be one that was finished before."""
        return self.remembered_marks is not None and self.remembered_marks.highest > self.last_handed_out

    def skip_if_marked(self, sequence: int, message_id: str) -> bool:
        """Count a replayed message as handed out and marked, if it was finished before."""
        if not self.remembered_marks or sequence <= self.last_handed_out:
            return False
        known = self.remembered_marks.get(sequence)
        if known == fingerprint(message_id):
            self.last_handed_out = sequence
            self.last_handed_out_id = message_id
            return True
        if known != NOT_MARKED:  # Another message has its sequence, so a restore has removed all from here on.
            self.remembered_marks.forget_from(sequence)
        return False

    def mark(self, sequence: int) -> None:
        """Record a delivery of the live generation as processed."""
        self.unmarked.pop(sequence, None)

    def mark_late(self, generation: int, sequence: int, message_id: str) -> bool:
        """Record a delivery of an ended generation as processed, and return whether that counts."""
        if sequence > self.stored:
            self._record_lost_mark(sequence, generation)
        if not self.remembered_marks:
            return False
        self.awaiting_replay.pop(sequence, None)
        if sequence in self.unmarked:  # Its replay has been handed out already.
            same_message = self.remembered_marks.get(sequence) == fingerprint(message_id)
            if same_message:
                del self.unmarked[sequence]
            return same_message
        passed = max(self.last_handed_out, self.stored if self.position is None else self.position)
        return sequence <= passed or self.remembered_marks.set(sequence, fingerprint(message_id))

    def _record_lost_mark(self, sequence: int, generation: int) -> None:
        """A mark that is lost twice shows a handler that takes longer than a stream lives, so start to remember."""
        if not self.remembered_marks and self._lost_marks.setdefault(sequence, generation) != generation:
            self.remembered_marks = RememberedMarks()
            self._lost_marks = {}

    # Acknowledging

    @property
    def ackable(self) -> int:
        """The end of the unbroken run of marked messages."""
        for before, _ in self.unmarked.values():
            return before
        return self.last_handed_out

    @property
    def due(self) -> int:
        """The sequence to acknowledge now, or 0."""
        sequence = min(self.ackable, self.ceiling)
        return sequence if sequence > self.stored else 0

    @property
    def repeatable(self) -> int:
        """A sequence whose ACK changes nothing, and so only tests that the stream is still the active one, or 0."""
        if self.stream_first and self.server_cursor <= max(self.stream_first, self.ackable):
            return self.server_cursor
        return 0

    @property
    def marked_up_to(self) -> int:
        """The sequence that ``flush`` must see stored."""
        if not self.remembered_marks:
            return self.ackable or self.unconfirmed_ack
        if self.unmarked:
            return self.ackable
        return max(
            self.remembered_marks.end_of_run(max(self.last_handed_out, self.position or 0)), self.unconfirmed_ack
        )

    def flush_limit(self, head: int | None, *, unmarked_queued: bool) -> int:
        """Return how far the stream can acknowledge remembered marks. After a restore, some are never replayed."""
        if not self.remembered_marks or (self.unconfirmed_ack and not self._always_remembered):
            return MAX_SEQUENCE  # Those marks were lost, and a flush must say so.
        if self.unmarked or unmarked_queued:
            return self.ackable
        return MAX_SEQUENCE if head is None else max(head, self.last_handed_out)

    def confirm(self, cursor: int) -> None:
        """Record the cursor that the server returned for an ACK."""
        self.server_cursor = max(self.server_cursor, cursor)
        self._set_stored(max(self.stored, cursor))

    def _set_stored(self, sequence: int) -> None:
        self.stored = sequence
        if sequence >= self.unconfirmed_ack:
            self.unconfirmed_ack = 0
        self.forget_past_messages()

    def forget_past_messages(self) -> None:
        """Drop what is remembered about messages that will not come again."""
        if self._lost_marks:
            self._lost_marks = {key: value for key, value in self._lost_marks.items() if key > self.stored}
        if (
            self.remembered_marks and not self.borrowed_position
        ):  # A restore sends a borrowed position back to the start.
            self.remembered_marks.forget_up_to(self.stored if self.position is None else self.ackable)
