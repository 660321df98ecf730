"""A row of the benchmark, how it is measured, and how its result reads."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

RATE = "/s"
STUB = "stub"

# Where on the performance page a row appears.
HEADLINES = "headlines"
RESOURCES = "resources"
CHART = "chart"


class Row(NamedTuple):
    name: str
    ours: Callable[[], float]
    baseline: str = ""
    theirs: Callable[[], float] | None = None
    target: float | None = None
    """A bound on the ratio, or on the figure if there is no baseline. Only for a rate is it a lower bound."""
    unit: str = RATE
    rounds: int = 5
    place: str | None = None


class Result(NamedTuple):
    name: str
    ours: float
    baseline: str = ""
    theirs: float | None = None
    target: float | None = None
    unit: str = RATE
    place: str | None = None

    @property
    def ratio(self):
        return None if self.theirs is None else self.ours / self.theirs

    @property
    def missed(self):
        if self.target is None:
            return False
        value = self.ours if self.theirs is None else self.ratio
        return value < self.target if self.unit == RATE else value > self.target

    def __str__(self):
        line = f"{self.name:<46}{figure(self.ours):>9} {self.unit:<12}"
        if self.theirs is not None:
            line += f"{self.baseline:<32}{figure(self.theirs):>9}{self.ratio:>7.2f}x"
        if self.target is not None:
            bound = "at least" if self.unit == RATE else "at most"
            line = f"{line:<117}  {bound} {self.target:g}: {'MISSED' if self.missed else 'met'}"
        return line.rstrip()


def figure(value):
    """Three significant digits, which is already more than two runs agree on."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def measure(rows, most_rounds=None):
    """Yield each row's medians. The sides take turns, so that a slow spell of the machine hits them all."""
    for related in _sharing_a_side(rows):
        samples = {side: [] for row in related for side in _sides(row)}
        rounds = max(row.rounds for row in related)
        for number in range(min(rounds, most_rounds or rounds)):
            for side in reversed(samples) if number % 2 else samples:
                samples[side].append(side())
        medians = {side: statistics.median(values) for side, values in samples.items()}
        for row in related:
            theirs = medians.get(row.theirs)
            yield Result(row.name, medians[row.ours], row.baseline, theirs, row.target, row.unit, row.place)


def _sides(row):
    return [side for side in (row.ours, row.theirs) if side]


def _sharing_a_side(rows):
    """Collect neighbouring rows that have a side in common, so that it runs once a round for all of them."""
    related = []
    for row in rows:
        if related and not any(side in _sides(other) for other in related for side in _sides(row)):
            yield related
            related = []
        related.append(row)
    if related:
        yield related
