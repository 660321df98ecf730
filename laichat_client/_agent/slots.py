"""Which jobs are running, and how one that waits in ``ask`` lends its slot. No threads, I/O or clock.

An agent has ``workers`` **slots**, and a job needs one to run. Suppose that agent A has one slot, and its handler
asks B. If B asks A back, that task would wait for the slot while the handler waits for B, until the timeout. So a job
that waits in ``ask`` lends its slot to tasks, which are messages that are delegated to this agent. A task that
borrows may ask too, and then lends the same slot on.

- Of the jobs that share a slot, only one at a time is outside ``ask``. That keeps the limit of ``workers``.
- The same goes for the running jobs of one ``OrderedJobs``, so two handlers never work on one conversation at once.
- An asker whose answers have come waits for its borrowers, but not past its timeout or a cancellation. Only then are
  those two rules broken, for a while.
- A task lends only to tasks with a greater reply depth. Otherwise each task of a backlog would borrow from the one
  before, and all would be running at once. This cannot deadlock: a task that somebody waits for is deeper than its
  asker, so the deepest one can always borrow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TypeAlias

from .job import Job, OrderedJobs

Slot: TypeAlias = list[Job]
"""The running jobs that share a slot. An empty list stands for a free slot."""


class Slots:
    def __init__(self, count: int) -> None:
        self.free = count
        self._slot_of: dict[Job, Slot] = {}
        self._running_in: dict[OrderedJobs, list[Job]] = {}
        self._asks: dict[Job, set[object]] = {}  # The calls of ask() in progress. A job can have several.
        self._reclaiming: set[object] = set()  # Those of them that are done, and wait for their borrowers.

    @property
    def any_free_or_lent(self) -> bool:
        return bool(self.free or self._asks)

    def is_running(self, job: Job) -> bool:
        return job in self._slot_of

    # Finding a slot

    def has_free_slot_for(self, job: Job) -> bool:
        """Whether the job can start without borrowing."""
        return self.free > 0 and job.group not in self._running_in and job.group.is_first(job)

    def least_depth_to_borrow(self) -> float:
        """Return a depth below which no task can borrow now, so that a backlog of such tasks need not be searched."""
        lenders = [self._slot_of[asker] for asker in self._asks]
        if self.free:
            lenders += [self._running_in[asker.group] for asker in self._asks]
        return min(map(self._lent_from_depth, lenders), default=math.inf)

    def slot_to_borrow(self, task: Job) -> Slot | None:
        """Return the slot in which a task may run ahead of the rest of its group, or ``None``."""
        assert task.task_depth is not None
        running_in_group = self._running_in.get(task.group, [])
        if self._lent_from_depth(running_in_group) > task.task_depth:
            return None
        if self.free and not running_in_group:  # Only its order holds it back, and nobody in its group waits for it.
            return None
        for asker in itertools.chain(running_in_group, self._asks):
            if self._lent_from_depth(self._slot_of[asker]) <= task.task_depth:
                return self._slot_of[asker]
        # The asker in its group has lent its own slot to another task.
        return [] if self.free else None

    def _lent_from_depth(self, jobs: Iterable[Job]) -> float:
        """Return the least depth of a task that all these jobs would lend to. It is infinite if one is at work."""
        depth = 0
        for job in jobs:
            asks = self._asks.get(job)
            if not asks or not asks.isdisjoint(self._reclaiming):
                return math.inf
            if job.task_depth is not None:
                depth = max(depth, job.task_depth + 1)
        return depth

    # Running

    def occupy(self, job: Job, slot: Slot) -> None:
        if not slot:
            self.free -= 1
        slot.append(job)
        self._slot_of[job] = slot
        self._running_in.setdefault(job.group, []).append(job)

    def vacate(self, job: Job) -> None:
        self._asks.pop(job, None)  # An ask on another thread can outlive its handler, but has nothing left to lend.
        slot = self._slot_of.pop(job)
        slot.remove(job)
        if not slot:
            self.free += 1
        self._running_in[job.group].remove(job)
        if not self._running_in[job.group]:
            del self._running_in[job.group]

    # Asking. Any object will do to stand for one call of ask().

    def lend(self, job: Job, ask: object) -> None:
        self._asks.setdefault(job, set()).add(ask)

    def reclaim(self, job: Job, ask: object) -> bool:
        """Let no new task borrow from the job. Return whether those that did are done, or wait in ``ask`` too."""
        if ask not in self._asks.get(job, ()):  # The ask has outlived its handler.
            return True
        self._reclaiming.add(ask)
        return all(other in self._asks for other in (*self._slot_of[job], *self._running_in[job.group]))

    def resume(self, job: Job, ask: object) -> None:
        """Record that the call of ``ask`` has returned."""
        self._reclaiming.discard(ask)
        asks = self._asks.get(job, set())
        asks.discard(ask)
        if not asks:
            self._asks.pop(job, None)
