"""Which jobs are running, and how one that waits in ``ask`` lends its slot. No threads, I/O or clock.

An agent has ``workers`` slots, and a job needs one to run. Suppose that agent A has one slot, and its handler asks B.
If B asks A back, that task would wait for the slot while the handler waits for B, until the timeout. So a job that
waits in ``ask``, an **asker**, lends its slot to tasks. A task that borrows may ask too, and then lends the slot on.

Lending keeps two promises:

1. Of the jobs that share a slot, only one at a time is outside ``ask``. So at most ``workers`` handlers are at work.
2. The same holds for the running jobs of one group. So two handlers never work on one conversation at once.

To keep them, an asker whose answers have come waits until its borrowers have ended, or are in ``ask`` themselves. It
does not wait past its timeout or a cancellation. Only then are the promises broken, until one of the two jobs ends.

A task lends only to tasks with a greater reply depth. Otherwise, in a backlog of tasks that all ask, each would borrow
from the one before, and all would be running at once. This rule cannot deadlock. A task that somebody waits for is
deeper than its asker, so the deepest task can always borrow.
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
        # For each asker, its calls of ask() that are in progress. Threads or asyncio tasks can make several at once.
        self._asks: dict[Job, set[object]] = {}
        # The calls of ask() that would return now, but are waiting for their borrowers.
        self._reclaiming: set[object] = set()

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
        """Return a reply depth below which no task can borrow now.

        The schedule passes over all shallower tasks at once. Trying each one would be slow in a backlog of thousands.
        """
        lenders = [self._slot_of[asker] for asker in self._asks]
        # A task may also take a free slot, if the running jobs of its group are all askers. See slot_to_borrow.
        if self.free:
            lenders += [self._running_in[asker.group] for asker in self._asks]
        return min(map(self._lent_from_depth, lenders), default=math.inf)

    def slot_to_borrow(self, task: Job) -> Slot | None:
        """Return the slot in which a task may start ahead of the rest of its group, or ``None``.

        The result can be an empty list, which stands for a free slot, so compare it with ``None``.
        """
        assert task.task_depth is not None
        running_in_group = self._running_in.get(task.group, [])
        # Every running job of the task's group must be willing to lend to it, or two would work on one conversation.
        if self._lent_from_depth(running_in_group) > task.task_depth:
            return None
        # If a slot is free and nothing runs in the task's group, no asker is in its way. So it has no reason to pass
        # the earlier jobs of its group, and waits for its turn like any job.
        if self.free and not running_in_group:
            return None
        # Try the slots of its own group's askers first, and then those of all other askers.
        for asker in itertools.chain(running_in_group, self._asks):
            if self._lent_from_depth(self._slot_of[asker]) <= task.task_depth:
                return self._slot_of[asker]
        # No asker can lend its slot, as when the one in this group has lent it to another task. A free slot will do.
        return [] if self.free else None

    def _lent_from_depth(self, jobs: Iterable[Job]) -> float:
        """Return the least reply depth that a task needs to borrow from all these jobs.

        It is infinite if one of them is outside ``ask``, or wants its slot back. For no jobs at all, it is 0.
        """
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

    # Asking. Each call of ask() goes through lend, reclaim and resume. Any object will do to stand for that call.

    def lend(self, job: Job, ask: object) -> None:
        self._asks.setdefault(job, set()).add(ask)

    def reclaim(self, job: Job, ask: object) -> bool:
        """Stop lending the job's slot to new tasks, and return whether the job may go on.

        It may when every other job in its slot and in its group has ended, or is in ``ask``. Call this until it may.
        """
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
