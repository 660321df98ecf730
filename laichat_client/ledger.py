"""The rules of cumulative acknowledgement, without threads or I/O.

The invariant: ``ackable`` is a sequence that this generation delivered, or 0, and every delivery of
this generation up to it is marked. It therefore follows the order of delivery and ignores gaps.

Each unmarked sequence maps to the sequence delivered before it. The first entry thus names what can
be acknowledged, nothing is kept for a marked delivery, and a mark is one removal, which a signal
handler or ``KeyboardInterrupt`` cannot leave half done.
"""

from __future__ import annotations


class Ledger:
    def __init__(self) -> None:
        self.generation = 0
        """How many streams have become ready."""
        self.live: int | None = None
        """The generation whose marks count; ``None`` between streams."""
        self.newest = 0
        """The highest sequence that this generation delivered."""
        self.confirmed = 0
        """The server's cursor, as far as this generation has been told."""
        self.stored = 0
        """The highest cursor that any generation has been told."""
        self.voided = 0
        """What an ended generation could have acknowledged and never saw confirmed, or 0."""
        self._unmarked: dict[int, int] = {}

    def begin(self) -> None:
        self.end()
        self.generation += 1
        self.live = self.generation

    def end(self) -> None:
        if self.ackable:
            self.voided = self.due
        self.live = None
        self.newest = self.confirmed = 0
        self._unmarked = {}

    def deliver(self, sequence: int) -> None:
        if sequence > self.newest:
            if not self.newest and sequence > self.voided > 0:
                # The server resumed beyond it, so only the reply to that ACK was lost.
                self.stored, self.voided = max(self.stored, self.voided), 0
            self._unmarked[sequence] = self.newest
            self.newest = sequence
        else:
            # The proto promises ascending order. Should a server break it, no further ACK may pass this one.
            self._unmarked = dict(sorted({sequence: 0, **self._unmarked}.items()))

    def mark(self, generation: int, sequence: int) -> bool:
        """Record a delivery as processed; ``False`` if its generation has ended."""
        if generation != self.live:
            return False
        self._unmarked.pop(sequence, None)
        return True

    def confirm(self, generation: int, cursor: int) -> None:
        """Record the cursor that the server returned for an ACK."""
        self.stored = max(self.stored, cursor)
        if cursor >= self.voided:
            self.voided = 0
        if generation == self.live:
            self.confirmed = max(self.confirmed, cursor)

    @property
    def ackable(self) -> int:
        return next(iter(self._unmarked.values()), self.newest)

    @property
    def due(self) -> int:
        """The sequence to acknowledge now, or 0."""
        ackable = self.ackable
        return ackable if ackable > self.confirmed else 0

    @property
    def repeatable(self) -> int:
        """A sequence whose ACK changes nothing, and so only tests that the stream is still the active one, or 0."""
        return self.stored if self.stored <= self.ackable or self.stored < (self.blocking or 0) else 0

    @property
    def blocking(self) -> int | None:
        """The unmarked sequence that holds the cursor back."""
        return next(iter(self._unmarked), None)

    @property
    def unmarked(self) -> int:
        return len(self._unmarked)
