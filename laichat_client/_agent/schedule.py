"""Which job may run now. No threads, I/O or clock; the workers call it with the agent's lock held.

Order. Jobs with the same key wait in a **line**, and only the first of a line can start. Among those the
oldest goes first, which lets the cursor advance, and the topics alternate.

Replays. A message has one job, which adopts each replay. A job starts only while its delivery is pending,
since without a stream the topic may have a new owner. Until the replay it is **parked**, and so is the line
behind it. If the new stream passes it by, a rival has finished it or a restore has removed it, and it is dropped.

Lending. Each job at work holds a **place**, and there are as many places as workers. A job that waits in
``ask`` lends its place to tasks that are delegated to this agent, and those pass it in line. Two rules hold:

- In each place and each line, one job at most is outside ``ask``, unless an ``ask`` has timed out or was cancelled.
- A task lends only to deeper tasks. Otherwise a whole backlog could open at once. Every task that is
  waited for is deeper than its asker, so the deepest one can always run.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from .._subscription import Delivery
from .arrival import Arrival
from .record import JobRecord


class JobState(enum.Enum):
    QUEUED = enum.auto()
    STARTED = enum.auto()
    POSTPONED = enum.auto()
    REMOVED = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """A message that is not processed yet."""

    id: str
    latest: Arrival
    order: int
    lane: TopicJobs
    line: OrderedJobs
    record: JobRecord = field(default_factory=JobRecord)
    state: JobState = JobState.QUEUED
    passed_by: bool = False
    """A new stream has gone past it while it was running."""
    place: list[Job] = field(default_factory=list)
    """While it is started: the jobs that share its place, itself included."""
    asks: dict[object, bool] = field(default_factory=dict)
    """Its calls of ``ask``, each with whether it has finished waiting and wants the place back."""

    @property
    def delivery(self) -> Delivery:
        return self.latest.delivery

    @property
    def lends_from(self) -> float:
        """The depth of the shallowest task that it would lend to now."""
        if not self.asks or any(self.asks.values()):
            return math.inf
        return self.delivery.message.reply_depth + 1 if self.latest.is_task else 0


@dataclass(slots=True, eq=False, repr=False)
class OrderedJobs:
    key: Hashable
    jobs: deque[Job] = field(default_factory=deque)
    started: list[Job] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class TopicJobs:
    """The jobs of one topic."""

    generation: int = 0
    jobs: dict[str, Job] = field(default_factory=dict)
    """By message id, oldest first."""
    awaiting_replay: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    """Those that the latest stream has neither replayed nor passed by."""
    lines: dict[Hashable, OrderedJobs] = field(default_factory=dict)
    ready: list[tuple[int, Job]] = field(default_factory=list)
    """A heap of the first jobs of lines. Each is checked again when it comes out."""


class _QueuedTasks:
    """The tasks that could borrow, by depth and line, so that looking for one never walks through a backlog."""

    def __init__(self) -> None:
        self._by_depth: dict[int, dict[OrderedJobs, dict[Job, None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_depth)

    def add(self, task: Job) -> None:
        lines = self._by_depth.setdefault(task.delivery.message.reply_depth, {})
        lines.setdefault(task.line, {})[task] = None

    def remove(self, task: Job) -> None:
        depth = task.delivery.message.reply_depth
        lines = self._by_depth[depth]
        del lines[task.line][task]
        if not lines[task.line]:
            del lines[task.line]
        if not lines:
            del self._by_depth[depth]

    def candidates(self, shallowest: float) -> Iterator[tuple[int, Job]]:
        """Yield the first task of each line at each depth. The deepest come first, since others wait for them."""
        for depth in sorted(self._by_depth, reverse=True):
            if depth >= shallowest:
                for tasks in self._by_depth[depth].values():
                    yield depth, next(iter(tasks))


class Schedule:
    def __init__(self, places: int, is_pending: Callable[[Delivery], bool]) -> None:
        self._free_places = places
        self._is_pending = is_pending
        self._lanes: dict[str, TopicJobs] = {}
        self._ready_lanes: OrderedDict[TopicJobs, None] = OrderedDict()
        self._postponed: list[tuple[float, int, Job]] = []
        self._queued_tasks = _QueuedTasks()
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
        lane = self._lanes.get(message.topic_id) or self._lanes.setdefault(message.topic_id, TopicJobs())
        if lane.generation != arrival.generation:
            lane.generation = arrival.generation
            lane.awaiting_replay = OrderedDict.fromkeys(lane.jobs.values())
        job = lane.jobs.get(message.id)
        if job:
            # Keep the first time of arrival, so that a reconnect does not make the message too old for max_age.
            job.latest = arrival._replace(arrived_at=job.latest.arrived_at)
            job.passed_by = False
            if job in lane.awaiting_replay:
                self._pass_by(lane, until=job)
        elif self._is_pending(arrival.delivery):  # Otherwise it was marked just now, or will be replayed.
            self._pass_by(lane, until=None)
            job = self._add(lane, message.id, arrival)
        else:
            return
        if job is job.line.jobs[0]:
            self._offer(job.line)

    def _add(self, lane: TopicJobs, message_id: str, arrival: Arrival) -> Job:
        line = lane.lines.get(arrival.key) or lane.lines.setdefault(arrival.key, OrderedJobs(arrival.key))
        job = Job(message_id, arrival, next(self._order), lane, line)
        lane.jobs[message_id] = job
        line.jobs.append(job)
        self._set_state(job, JobState.QUEUED)
        return job

    def _pass_by(self, lane: TopicJobs, until: Job | None) -> None:
        """A stream replays in order, so the jobs before one that has arrived are not coming."""
        while lane.awaiting_replay:
            job, _ = lane.awaiting_replay.popitem(last=False)
            if job is until:
                return
            if job.state is JobState.STARTED:
                job.passed_by = True
            else:
                self._remove(job)

    # Starting

    def start(self, now: float) -> Job | None:
        while self._postponed and self._postponed[0][0] <= now:
            job = heapq.heappop(self._postponed)[2]
            if job.state is JobState.POSTPONED:
                self._set_state(job, JobState.QUEUED)
                self._offer(job.line)
        return self._start_first_in_line() or self._start_borrower()

    def _start_first_in_line(self) -> Job | None:
        while self._free_places and self._ready_lanes:
            lane, _ = self._ready_lanes.popitem(last=False)
            _, job = heapq.heappop(lane.ready)
            if lane.ready:
                self._ready_lanes[lane] = None
            if job.state is JobState.QUEUED and not job.line.started and self._is_pending(job.delivery):
                return self._begin(job, [])
        return None

    def _start_borrower(self) -> Job | None:
        if not self._askers:
            return None
        places = [asker.place for asker in self._askers]
        lines = [asker.line.started for asker in self._askers] if self._free_places else []
        for depth, task in self._queued_tasks.candidates(min(map(_lends_from, places + lines))):
            if (place := self._place_for(task, depth)) is not None and self._is_pending(task.delivery):
                return self._begin(task, place)
        return None

    def _place_for(self, task: Job, depth: int) -> list[Job] | None:
        """Return the place that the task may borrow, or an empty list for a free one."""
        in_line = task.line.started
        if _lends_from(in_line) > depth or (self._free_places and not in_line):
            return None
        for asker in itertools.chain(in_line, self._askers):
            if _lends_from(asker.place) <= depth:
                return asker.place
        return [] if self._free_places else None

    def _begin(self, job: Job, place: list[Job]) -> Job:
        if not place:
            self._free_places -= 1
        place.append(job)
        job.place = place
        job.line.started.append(job)
        self._set_state(job, JobState.STARTED)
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
        self._set_state(job, JobState.POSTPONED)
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
        self._set_state(job, JobState.REMOVED)
        del job.lane.jobs[job.id]
        job.lane.awaiting_replay.pop(job, None)
        job.line.jobs.remove(job)
        if job.line.jobs:
            self._offer(job.line)
        else:
            job.lane.lines.pop(job.line.key, None)

    def _offer(self, line: OrderedJobs) -> None:
        """Let the first in line start when a place is free."""
        job = line.jobs[0]
        if job.state is JobState.QUEUED:
            heapq.heappush(job.lane.ready, (job.order, job))
            self._ready_lanes[job.lane] = None

    def _set_state(self, job: Job, state: JobState) -> None:
        if job.latest.is_task and state is JobState.QUEUED:
            self._queued_tasks.add(job)
        elif job.latest.is_task and job.state is JobState.QUEUED:
            self._queued_tasks.remove(job)
        job.state = state


def _lends_from(jobs: list[Job]) -> float:
    """Return the depth of the shallowest task that all of these jobs would lend to."""
    return max((job.lends_from for job in jobs), default=0)
