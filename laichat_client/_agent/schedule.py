"""Which job may run now. No threads, I/O or clock; the workers call it with the agent's lock held.

Order. Jobs with the same key wait in a **line**, and only the first of a line can start. Among those the
oldest goes first, which lets the cursor advance, and the topics alternate.

Replays. A message has one job, which adopts each replay. A job starts only while its delivery is pending,
since without a stream the topic may have a new owner. Until the replay it is **parked**, and so is the line
behind it. If the new stream passes it by, a rival has finished it or a restore has removed it, and it is dropped.

Lending. Each job at work holds a **place**, and there are as many places as workers. A job that waits in
``ask`` lends its place to tasks that are delegated to this agent, and those pass it in line. Two rules hold:

- In each place and each line, one job at most is working. Only an ``ask`` that has timed out breaks this.
- A task lends only to deeper tasks. Otherwise a whole backlog could open at once. Every task that is
  waited for is deeper than its asker, so the deepest one can always run.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._subscription import Delivery
from .progress import Progress


class Arrival(NamedTuple):
    """A delivery, and what the schedule needs to know about it."""

    delivery: Delivery
    generation: int
    arrived_at: float
    """For ``max_age``: when it would have been taken, but for flow control."""
    taken_at: float
    key: Hashable
    is_task: bool


class _State(enum.Enum):
    QUEUED = enum.auto()
    STARTED = enum.auto()
    POSTPONED = enum.auto()
    REMOVED = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """A message that is not processed yet."""

    id: str
    latest: Arrival
    arrived_at: float
    """When the message first arrived, so that a reconnect does not make it too old for ``max_age``."""
    order: int
    lane: _Lane
    line: _Line
    progress: Progress = field(default_factory=Progress)
    state: _State = _State.QUEUED
    passed_by: bool = False
    """A new stream has gone past it while it was running."""
    place: list[Job] = field(default_factory=list)
    """While it is started: the jobs that share its place, itself included."""
    asks: dict[object, bool] = field(default_factory=dict)
    """Its calls of ``ask``, each with whether it has finished waiting and wants the place back."""

    @property
    def delivery(self) -> Delivery:
        return self.latest.delivery

    def lends_to(self, task: Job) -> bool:
        is_deeper = task.delivery.message.reply_depth > self.delivery.message.reply_depth
        return bool(self.asks) and not any(self.asks.values()) and (is_deeper or not self.latest.is_task)


@dataclass(slots=True, eq=False, repr=False)
class _Line:
    key: Hashable
    jobs: deque[Job] = field(default_factory=deque)
    started: list[Job] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class _Lane:
    """The jobs of one topic."""

    jobs: OrderedDict[str, Job] = field(default_factory=OrderedDict)
    """By message id, in the order of their latest deliveries."""
    lines: dict[Hashable, _Line] = field(default_factory=dict)
    ready: list[tuple[int, Job]] = field(default_factory=list)
    """A heap of the first jobs of lines. Each is checked again when it comes out."""


class Schedule:
    def __init__(self, places: int, is_pending: Callable[[Delivery], bool]) -> None:
        self._free_places = places
        self._is_pending = is_pending
        self._lanes: dict[str, _Lane] = {}
        self._ready_lanes: OrderedDict[_Lane, None] = OrderedDict()
        self._postponed: list[tuple[float, int, Job]] = []
        self._queued_tasks: dict[Job, None] = {}
        self._askers: dict[Job, None] = {}
        self._order = itertools.count()

    @property
    def may_start(self) -> bool:
        """Whether it is worth waking a worker."""
        return bool((self._ready_lanes and self._free_places) or (self._askers and self._queued_tasks))

    @property
    def next_due(self) -> float | None:
        """When the first postponed job may be tried again."""
        return self._postponed[0][0] if self._postponed else None

    @property
    def askers(self) -> int:
        return len(self._askers)

    # Arriving

    def admit(self, arrival: Arrival) -> None:
        message = arrival.delivery.message
        lane = self._lanes.get(message.topic_id) or self._lanes.setdefault(message.topic_id, _Lane())
        job = lane.jobs.get(message.id)
        if job:
            job.latest = arrival
            job.passed_by = False
        elif self._is_pending(arrival.delivery):  # Otherwise it was marked just now, or will be replayed.
            job = self._add(lane, message.id, arrival)
        else:
            return
        self._drop_jobs_before(job)
        lane.jobs.move_to_end(job.id)
        if job is job.line.jobs[0]:
            self._offer(job.line)

    def _add(self, lane: _Lane, message_id: str, arrival: Arrival) -> Job:
        line = lane.lines.get(arrival.key) or lane.lines.setdefault(arrival.key, _Line(arrival.key))
        job = Job(message_id, arrival, arrival.arrived_at, next(self._order), lane, line)
        lane.jobs[message_id] = job
        line.jobs.append(job)
        self._set_state(job, _State.QUEUED)
        return job

    def _drop_jobs_before(self, arrived: Job) -> None:
        """A stream replays in order, so older streams' jobs that stand before this one are not coming."""
        jobs = arrived.lane.jobs
        while (oldest := next(iter(jobs.values()))).latest.generation != arrived.latest.generation:
            if oldest.state is _State.STARTED:
                oldest.passed_by = True
                jobs.move_to_end(oldest.id)
            else:
                self._remove(oldest)

    # Starting

    def start(self, now: float) -> Job | None:
        while self._postponed and self._postponed[0][0] <= now:
            job = heapq.heappop(self._postponed)[2]
            if job.state is _State.POSTPONED:
                self._set_state(job, _State.QUEUED)
                self._offer(job.line)
        return self._start_first_in_line() or self._start_borrower()

    def _start_first_in_line(self) -> Job | None:
        while self._free_places and self._ready_lanes:
            lane, _ = self._ready_lanes.popitem(last=False)
            _, job = heapq.heappop(lane.ready)
            if lane.ready:
                self._ready_lanes[lane] = None
            if job.state is _State.QUEUED and not job.line.started and self._is_pending(job.delivery):
                return self._begin(job, [])
        return None

    def _start_borrower(self) -> Job | None:
        if not self._askers:
            return None
        for task in self._queued_tasks:
            if (place := self._place_for(task)) is not None and self._is_pending(task.delivery):
                return self._begin(task, place)
        return None

    def _place_for(self, task: Job) -> list[Job] | None:
        """Return the place that the task may borrow, or an empty list for a free one."""
        in_line = task.line.started
        if not _all_lend(in_line, task) or (self._free_places and not in_line):
            return None
        for asker in itertools.chain(in_line, self._askers):
            if _all_lend(asker.place, task):
                return asker.place
        return [] if self._free_places else None

    def _begin(self, job: Job, place: list[Job]) -> Job:
        if not place:
            self._free_places -= 1
        place.append(job)
        job.place = place
        job.line.started.append(job)
        self._set_state(job, _State.STARTED)
        return job

    # Asking

    def lend(self, job: Job, ask: object) -> None:
        job.asks[ask] = False
        self._askers[job] = None

    def reclaim(self, job: Job, ask: object) -> bool:
        """Let no new task borrow from the job, and return whether those that did are done or waiting."""
        if ask not in job.asks:  # The ask has outlived its handler.
            return True
        job.asks[ask] = True
        return all(other.asks for other in (*job.place, *job.line.started))

    def resume(self, job: Job, ask: object) -> None:
        job.asks.pop(ask, None)
        if not job.asks:
            self._askers.pop(job, None)

    # Ending

    def finish(self, job: Job) -> None:
        self._vacate(job)
        self._remove(job)

    def postpone(self, job: Job, until: float) -> None:
        """The job stays in its line, but gives up its place."""
        self._vacate(job)
        if job.passed_by:
            self._remove(job)
            return
        self._set_state(job, _State.POSTPONED)
        heapq.heappush(self._postponed, (until, job.order, job))
        self._offer(job.line)  # A task that passed the first in line may have held it up.

    def _vacate(self, job: Job) -> None:
        job.asks.clear()
        self._askers.pop(job, None)
        job.line.started.remove(job)
        job.place.remove(job)
        if not job.place:
            self._free_places += 1

    def _remove(self, job: Job) -> None:
        self._set_state(job, _State.REMOVED)
        del job.lane.jobs[job.id]
        job.line.jobs.remove(job)
        if job.line.jobs:
            self._offer(job.line)
        else:
            job.lane.lines.pop(job.line.key, None)

    def _offer(self, line: _Line) -> None:
        """Let the first in line start when a place is free."""
        job = line.jobs[0]
        if job.state is _State.QUEUED:
            heapq.heappush(job.lane.ready, (job.order, job))
            self._ready_lanes[job.lane] = None

    def _set_state(self, job: Job, state: _State) -> None:
        job.state = state
        if state is _State.QUEUED and job.latest.is_task:
            self._queued_tasks[job] = None
        else:
            self._queued_tasks.pop(job, None)


def _all_lend(jobs: Iterable[Job], task: Job) -> bool:
    return all(job.lends_to(task) for job in jobs)
