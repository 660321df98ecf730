from collections.abc import Callable
from typing import NamedTuple


class Comparison(NamedTuple):
    path: str
    ours: Callable[[], float]
    baseline: str
    theirs: Callable[[], float] | None
    target: float | None = None
    unit: str = "/s"
    """For every unit but "/s", less is better and the target is an upper bound."""
    rounds: int | None = None
