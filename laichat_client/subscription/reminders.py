"""Notice the two mistakes that stall a cursor without any error. No threads or I/O."""

from __future__ import annotations

UNMARKED_PATIENCE = 300.0
_WARNED = -1


class Reminders:
    def __init__(self) -> None:
        self._blocker: int | None = None
        self._blocker_since: float | None = None
        self._late_in: dict[int, int] = {}

    def is_overdue(self, blocker: int | None, now: float) -> bool:
        """Note which handed-out sequence holds the cursor; ``True``, once, when it has for too long."""
        if blocker is None:
            return False
        if blocker != self._blocker:
            self._blocker, self._blocker_since = blocker, now
        if self._blocker_since is None or now - self._blocker_since < UNMARKED_PATIENCE:
            return False
        self._blocker_since = None
        return True

    def is_late_again(self, sequence: int, generation: int) -> bool:
        """Note a late mark; ``True``, once, when the sequence was late in another generation too."""
        if self._late_in.setdefault(sequence, generation) in (generation, _WARNED):
            return False
        self._late_in[sequence] = _WARNED
        return True

    def forget_up_to(self, cursor: int) -> None:
        self._late_in = {sequence: late_in for sequence, late_in in self._late_in.items() if sequence > cursor}
