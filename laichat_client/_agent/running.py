"""An attempt as the runner sees it."""

from __future__ import annotations

from collections.abc import Callable

from .._calls import attempt


class Attempt(attempt.Attempt):
    failed = False
    cancel_task: Callable[[], object] | None = None

    def cancel(self) -> bool:
        """Cancel the handler if it is async, and return whether it is."""
        if self.cancel_task:
            self.void()
            self.cancel_task()
        return self.cancel_task is not None
