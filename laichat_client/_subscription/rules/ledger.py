"""How far one topic may be acknowledged. No threads, I/O or clock.

An ACK moves the server's cursor, and so covers every message up to its sequence. The application may mark in any order.
So the ledger keeps one rule: **an ACK never passes a message that is unmarked, or that the current stream has yet to
deliver.**

In these pictures, ``x`` is a marked message, ``o`` an unmarked one, and ``q`` one that is still queued. The ledger does
not know of the queued ones. No message has the sequence 0, so that stands for "none".

One stream::

     20     30     40     50     60     70     80     90     100    110
    --x------x------x------x------x------o------x------o------q------q-->
             |      |             |                    |
             |      |             ackable, due,        last_handed_out
             |      |             marked_up_to
             |      server_cursor, stored, repeatable
             stream_first

The stream began at 30, and the server has confirmed an ACK of 40. The next ACK is for 60, since 70 is unmarked. Until
the first confirmation, ``server_cursor`` was 0 and ``stored`` was 29: a stream begins right after the cursor.

If that stream ends now, so does its generation::

     20     30     40     50     60     70     80     90     100    110
    --x------x------x------x------x------o------x------o---------------->
                    |             |      |             |
                    |             |      '-------------'-- awaiting_replay
                    |             unconfirmed_ack, marked_up_to
                    server_cursor, stored

The server will send everything after 40 again. With ``remembered_marks``, 50, 60 and 80 are then skipped.

With ``after=30``, a backfill from History comes first, and the stream is read afterwards::

     20     30     40     50     60     70     80     90     100    110
    ----------------x------x------x------x------o------q---------------->
      |      |             |             |      |      |
      |      position      ceiling, due  |      |      seam
      stream_first                       |      last_handed_out
                                         ackable, marked_up_to

History has supplied 40 to 90. The stream began at 20, and has come as far as 50.

The stream starts at the server's cursor, so it repeats messages that the generation has already. ``catch_up`` follows
it up to the **seam**, and the reader discards those frames. The server refuses an ACK beyond what the stream has
delivered, so ``ceiling`` holds the ACKs back until then. The same happens when a fork replaces the stream, with the
seam at ``last_handed_out``.

A **restore** of the service's database takes the cursor back, and gives old sequences to new messages. So wherever the
ledger keeps a sequence from one stream to the next, it keeps a message's id with it, or lets the new stream's first
frame correct it.
"""

from __future__ import annotations

from typing import TypeAlias

from ..._arguments import MAX_SEQUENCE
from .remembered_marks import NOT_MARKED, RememberedMarks, fingerprint

Posted: TypeAlias = float | bytes
"""When a message was posted, or a small frame from which to read that. ``stats()`` computes the lag from it."""


class Ledger:
    """Change it only with the subscription's lock held.

    :param remember: Whether marks outlive their generation. With a position, they always do.
    :param position: The sequence after which the first backfill starts, or ``None`` for no backfill.
    :param borrowed: Whether the position is the SDK's own, and not the application's. See ``borrowed_position``.
    """

    def __init__(self, remember: bool = False, position: int | None = None, *, borrowed: bool = False) -> None:
        self.generation = 0
        """The number of the latest generation, even if it has ended. It is 0 until the first stream is ready."""
        self.current_generation: int | None = None
        """The same number while that generation lasts, and ``None`` between generations."""
        self.last_handed_out = 0
        """The last sequence that this generation has handed out or skipped. With a position, it starts there."""
        self.last_handed_out_id = ""
        self.earlier_id = ""
        """The id of the last message that an ended generation handed out."""
        self.unmarked: dict[int, tuple[int, Posted]] = {}
        """For each unmarked sequence, the sequence that was handed out before it, and when it was posted.

        Sequences have gaps, so "the one before" has to be kept. The first entry then says how far an ACK may go. A mark
        is a single removal, which Ctrl-C cannot leave half done.
        """
        self.awaiting_replay: dict[int, tuple[int, Posted]] = {}
        """What earlier streams left unmarked, in the same form, until the next stream or backfill delivers.

        Without it, ``stats()`` would report no lag during an outage. ``stranded`` reads it too.
        """

        self.server_cursor = 0
        """The cursor in the server's last answer to an ACK."""
        self.stored = 0
        """The server's cursor is known to cover everything up to here, from an answer or from a first frame."""
        self.unconfirmed_ack = 0
        """How far an ended generation had marked, if the server has not confirmed that. A flush must not forget it."""
        self.last_subscription_id: str | None = None
        """The server's id for the last stream that delivered a message. It is ``None`` until one has."""

        self.position = position
        """With ``after=``, the sequence after which the next generation's backfill starts. ``end`` moves it on."""
        self.position_id = ""
        """The id of the last message that was handed out. If the server no longer has it, there was a restore."""
        self.borrowed_position = borrowed
        """Whether the SDK has set the position to 0 itself, for a topic that ``ALL_TOPICS`` found later.

        The server starts a first subscription at the head, so only a backfill can read such a topic's first messages.
        The position is given back once the server's cursor covers them.
        """
        self._backfilled_to: int | None = None  # Where the last complete backfill ended.

        self._always_remembered = remember or position is not None
        self.remembered_marks = RememberedMarks() if self._always_remembered else None
        """The marks that outlive their generation, or ``None``. ``_record_lost_mark`` may turn this on later."""
        # For each sequence whose mark came to nothing because its stream had ended, the generation of that stream.
        self._lost_marks: dict[int, int] = {}
        self.start_stream()

    # Generations and streams

    def begin(self) -> None:
        """Begin the next generation, once its stream is ready."""
        self.generation += 1
        self.current_generation = self.generation
        self.last_handed_out = self.position or 0
        self.last_handed_out_id = self.position_id

    def start_stream(self, seam: int = 0, seam_id: str = "") -> None:
        """Forget what the last stream delivered. If the generation has messages already, the seam is the last one."""
        self.stream_first = 0
        """The first sequence that the current stream has delivered. The server's cursor was below it."""
        self.ceiling = 0
        """The highest sequence that this stream may acknowledge. From the seam on, it is ``MAX_SEQUENCE``."""
        self.seam = seam
        """The last sequence that the generation had before this stream. Frames up to here are repeats."""
        self.seam_id = seam_id
        """That message's id, if the stream has to show the same one there. It is empty after a backfill."""

    def catch_up(self, sequence: int, message_id: str, subscription_id: str, *, after_gap: bool = False) -> bool:
        """Record a frame of a stream that has not reached the seam. Return ``False`` if the frame shows a restore.

        Every stream's first frame comes here. Usually there is nothing to repeat, so that frame is past the seam.

        :param after_gap: Whether frames before this one may have been lost. See ``history_relay``.
        """
        if not self.stream_first:
            self._record_first_frame(sequence, subscription_id, after_gap)
        if sequence < self.seam:
            # If there is an id to compare, acknowledge nothing until it has matched. After a restore, these sequences
            # could belong to new messages that nobody has handed out.
            if not self.seam_id:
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
        if self.server_cursor >= sequence:
            # The stream begins below a cursor that the server once confirmed, so a restore has taken the cursor back.
            self.server_cursor = 0
        # A stream begins right after the cursor. If its first frames were lost, this one does not show where that is.
        self._set_stored(self.server_cursor if after_gap else sequence - 1)

    @property
    def subscription_id(self) -> str:
        """The server's id for the current stream, which an ACK must carry. It is empty until the first frame."""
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
        # Keep how far the marks had got, for a flush. Leave out a backfill whose stream delivered nothing: the cursor
        # may be past those messages already, so no ACK is known to be missing.
        if self.ackable and (self.position is None or self.stream_first):
            self.unconfirmed_ack = self.ackable if self.ackable > self.stored else 0
        if self.position is not None:
            self.position = self.ackable
            self.position_id = self.last_handed_out_id
        # `hand_out` entered every message as if it were marked. Take that back for those that were not.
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
        """Record a message that was dropped from the queue, so that it goes on counting toward the lag."""
        self.awaiting_replay[sequence] = (0, posted)

    def expect_no_replay(self) -> None:
        """Stop counting the earlier streams' messages toward the lag. They are arriving now, or never will."""
        self.awaiting_replay = {}

    # A position: after=, or a topic that ALL_TOPICS found later

    def backfill_start(self) -> tuple[int | None, str]:
        """Return the sequence after which a new stream needs a backfill, or ``None``, and a message id to check."""
        if self.position is not None and self.current_generation is not None:
            # A fork has replaced the stream. The generation keeps what it has handed out, so go on from there.
            return self.last_handed_out, self.last_handed_out_id
        return self.position, self.position_id

    def end_backfill(self, sequence: int) -> None:
        """Record that a backfill has reached the head. That sequence becomes the seam."""
        self._backfilled_to = sequence
        self.start_stream(seam=sequence)

    def restart_backfill(self) -> None:
        """After a restore, read a new topic from its start again. Remembered marks skip what was processed before."""
        self.end()
        self.position = 0
        self.position_id = ""
        self._backfilled_to = None

    def give_back_position(self, cursor: int) -> None:
        """Drop a borrowed position once the cursor has reached the marks. Later streams then need no backfill."""
        if self.borrowed_position and cursor >= self.ackable:
            self.borrowed_position = False
            self.position = None
            self.position_id = ""

    def stranded(self) -> tuple[int, int | None] | None:
        """Once the topic has ended, return the range of unmarked messages that no later subscription will deliver.

        They came from a borrowed position's backfill, and lie before the server's cursor. The range's end is ``None``
        if no backfill has reached the head.
        """
        if not self.borrowed_position:
            return None
        last = self._backfilled_to
        if last is None:
            return (self.position or 0) + 1, None
        if not self.awaiting_replay:
            return None
        first = min(self.awaiting_replay)
        # If a stream has shown where the cursor is, the messages after it will be replayed as usual.
        if self.last_subscription_id is not None:
            last = min(last, self.stored)
        return (first, last) if first <= last else None

    # Messages

    def hand_out(self, sequence: int, message_id: str, posted: Posted) -> None:
        """Record a message as handed out and unmarked. ``Feed.take`` calls this before the frame leaves the queue."""
        if sequence > self.last_handed_out:
            self.unmarked[sequence] = (self.last_handed_out, posted)
            self.last_handed_out = sequence
            self.last_handed_out_id = message_id
        else:
            # The proto promises ascending order, and this server has broken it. Nothing is known to come before this
            # message, so put 0 there: no further ACK is sent while it is the oldest unmarked one.
            self.unmarked = dict(sorted({sequence: (0, posted), **self.unmarked}.items()))
        if self.remembered_marks:
            # Enter it now, while that is a cheap append. `end` takes the entry back if the message is still unmarked.
            self.remembered_marks.set(sequence, fingerprint(message_id))
            # A message is reaching the application, so there are no more old marks to skip before it. From here on, a
            # flush goes by this generation's marks.
            self.unconfirmed_ack = 0

    @property
    def has_marks_ahead(self) -> bool:
        """Whether a remembered mark may lie beyond what was handed out, so that the next frame has to be checked."""
        return self.remembered_marks is not None and self.remembered_marks.highest > self.last_handed_out

    def skip_if_marked(self, sequence: int, message_id: str) -> bool:
        """If this message's mark is remembered, count it as handed out and marked, and return ``True``."""
        if not self.remembered_marks or sequence <= self.last_handed_out:
            return False
        known = self.remembered_marks.get(sequence)
        if known == fingerprint(message_id):
            self.last_handed_out = sequence
            self.last_handed_out_id = message_id
            return True
        if known != NOT_MARKED:
            # The mark was for another message with this sequence. A restore has removed that one, and all later ones.
            self.remembered_marks.forget_from(sequence)
        return False

    def mark(self, sequence: int) -> None:
        """Record a delivery of the current generation as processed."""
        self.unmarked.pop(sequence, None)

    def mark_late(self, generation: int, sequence: int, message_id: str) -> bool:
        """Record a delivery of an ended generation as processed, and return whether that counts.

        It counts only if marks are remembered. This very mark may turn that on; see ``_record_lost_mark``.
        """
        if sequence > self.stored:
            self._record_lost_mark(sequence, generation)
        if not self.remembered_marks:
            return False
        self.awaiting_replay.pop(sequence, None)
        if sequence in self.unmarked:
            # The current generation has handed this sequence out again. The mark counts for that delivery too, unless a
            # restore has made it another message.
            same_message = self.remembered_marks.get(sequence) == fingerprint(message_id)
            if same_message:
                del self.unmarked[sequence]
            return same_message
        # No message up to `passed` will come again, so there is nothing to remember for one of those. For a later one,
        # remember the mark, so that its replay is skipped. That fails only if the map is full.
        passed = max(self.last_handed_out, self.stored if self.position is None else self.position)
        return sequence <= passed or self.remembered_marks.set(sequence, fingerprint(message_id))

    def _record_lost_mark(self, sequence: int, generation: int) -> None:
        """Begin to remember marks once two generations have lost the mark of one message.

        The application then takes longer over a message than a stream lives. It would get that message again and again,
        and the cursor would never move.
        """
        if not self.remembered_marks and self._lost_marks.setdefault(sequence, generation) != generation:
            self.remembered_marks = RememberedMarks()
            self._lost_marks = {}

    # Acknowledging

    @property
    def ackable(self) -> int:
        """The last sequence before the oldest unmarked message. If all are marked, it is the last one handed out."""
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
        """The confirmed cursor, if the current stream can send it again as an ACK, or 0.

        Such an ACK moves nothing. But the server rejects it after a takeover, so it tests who has the topic.
        """
        if self.stream_first and self.server_cursor <= max(self.stream_first, self.ackable):
            return self.server_cursor
        return 0

    @property
    def marked_up_to(self) -> int:
        """How far the application has marked without a gap, in any generation. It is the goal of a flush."""
        if not self.remembered_marks:
            # The goal is an ended generation's lost marks, until this generation has marked its own first message.
            return self.ackable or self.unconfirmed_ack
        if self.unmarked:
            return self.ackable
        # Everything that was handed out is marked. Remembered marks may follow, whose replays have yet to come.
        last_marked = self.remembered_marks.end_of_run(max(self.last_handed_out, self.position or 0))
        return max(last_marked, self.unconfirmed_ack)

    def flush_limit(self, head: int | None, *, unmarked_queued: bool) -> int:
        """Return the highest sequence that a flush should wait for on the current stream.

        A remembered mark is acknowledged only when the stream replays its message. After a restore that message may be
        gone, and the flush would wait in vain. So it waits for nothing beyond the topic's head, or beyond an unmarked
        message.

        :param head: The topic's newest sequence when the stream began, if that is known.
        :param unmarked_queued: Whether the frame at the front of the queue has no remembered mark.
        """
        if not self.remembered_marks or (self.unconfirmed_ack and not self._always_remembered):
            return MAX_SEQUENCE  # Marks that were not remembered are lost, and no limit may hide that from a flush.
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
        # Keep a borrowed position's marks. A restore sends it back to 0, and they are needed again then.
        if self.remembered_marks and not self.borrowed_position:
            self.remembered_marks.forget_up_to(self.stored if self.position is None else self.ackable)
