"""Which messages are finished, for ``remember_marks``. No threads or I/O."""

from __future__ import annotations

from array import array
from bisect import bisect_left

LIMIT = 1_000_000
NOT_MARKED = 0


def fingerprint(message_id: str) -> int:
    """Identify a message in 64 bits. Its sequence alone will not do, since a restored database reuses it."""
    return hash(message_id) or 1


class RememberedMarks:
    """A sorted map from sequences to fingerprints, at 16 bytes an entry.

    Entries are added as messages are handed out, which is in ascending order, so that marks in any
    order cost nothing. The ledger sets those of unmarked messages to ``NOT_MARKED`` when a stream ends.
    """

    def __init__(self) -> None:
        # Sequences and fingerprints alternate in one array, so that Ctrl-C cannot part a pair.
        self._pairs = array("q")
        self.highest = 0

    def get(self, sequence: int) -> int:
        at = self._find(sequence)
        if at < len(self._pairs) and self._pairs[at] == sequence:
            return self._pairs[at + 1]
        return NOT_MARKED

    def set(self, sequence: int, value: int) -> bool:
        """Return ``False`` if there is no room. The oldest entries stay, as they are replayed first."""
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
        """Return the last of the finished sequences that directly follow this one, or that sequence itself."""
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
