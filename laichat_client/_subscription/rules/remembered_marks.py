"""The marks that outlive their stream, so that a replay of a processed message is skipped. No threads or I/O."""

from __future__ import annotations

from array import array
from bisect import bisect_left

LIMIT = 1_000_000
# Stands in the place of a fingerprint. No fingerprint is 0.
NOT_MARKED = 0


def fingerprint(message_id: str) -> int:
    """Identify a message in 64 bits. Its sequence alone will not do, since a restored database reuses it."""
    return hash(message_id) or 1


class RememberedMarks:
    """A sorted map from sequences to fingerprints, at 16 bytes an entry.

    Marks come in any order, and inserting into a large array is slow. So the ledger adds each message as it hands it
    out, which is an append, and a mark does not touch this map. When the generation ends, the ledger sets the entries
    of the messages that are still unmarked to ``NOT_MARKED``.
    """

    def __init__(self) -> None:
        # Sequences and fingerprints alternate in one array. With two, Ctrl-C could strike between the two appends.
        self._pairs = array("q")
        self.highest = 0
        """The highest sequence that has an entry, or 0."""

    def get(self, sequence: int) -> int:
        """Return the fingerprint for this sequence, or ``NOT_MARKED``."""
        at = self._find(sequence)
        if at < len(self._pairs) and self._pairs[at] == sequence:
            return self._pairs[at + 1]
        return NOT_MARKED

    def set(self, sequence: int, value: int) -> bool:
        """Add or replace an entry. If the map is full, return ``False``: the oldest stay, as they replay first."""
        pairs = self._pairs
        if sequence > self.highest and len(pairs) < 2 * LIMIT:
            self.highest = sequence
            pairs.fromlist([sequence, value])
            return True
        at = self._find(sequence)
        if at < len(pairs) and pairs[at] == sequence:
            pairs[at + 1] = value
        elif len(pairs) < 2 * LIMIT:
            pairs[at:at] = array("q", (sequence, value))
        else:
            return False
        return True

    def end_of_run(self, after: int) -> int:
        """Return the last sequence of the unbroken run of marks that follows ``after``, or ``after`` itself."""
        start = self._find(after + 1)
        try:
            end = self._pairs.index(NOT_MARKED, start) - 1  # No sequence is 0, so this finds a fingerprint.
        except ValueError:
            end = len(self._pairs)
        return self._pairs[end - 2] if end > start else after

    def forget_up_to(self, sequence: int) -> None:
        del self._pairs[: self._find(sequence + 1)]
        self.highest = self._pairs[-2] if self._pairs else 0

    def forget_from(self, sequence: int) -> None:
        del self._pairs[self._find(sequence) :]
        self.highest = self._pairs[-2] if self._pairs else 0

    def _find(self, sequence: int) -> int:
        """Return the index of the first pair whose sequence is not below this one."""
        return 2 * bisect_left(range(0, len(self._pairs), 2), sequence, key=self._pairs.__getitem__)
