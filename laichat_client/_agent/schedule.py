"""Which delivery may run now. No threads or I/O; the runner calls it with the lock held.

A conversation's jobs wait in a line, and only the first of each line can run. Among those the
oldest goes first, which lets the cursor advance, and the topics take turns.

A job outlives its stream only if it has started. When its message is replayed, it adopts the new
delivery instead of running again. Jobs that had not started are dropped, and return with the replay.
Finished jobs need no record here, because the subscription remembers its marks.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._subscription import Delivery, Feed, origin_of, size_of
from .answers import Answers

if TYPE_CHECKING:
    from .outages import OutageJudge
    from .routing import Route

MAX_JOBS = 5000
"""The most unfinished messages of one topic."""
_JOB_OVERHEAD = 1000  # Bytes of Python objects, which outweigh a small message.


@dataclass(slots=True, eq=False, repr=False)
class Job:
    lane: Lane
    delivery: Delivery
    id: str
    order: int
    size: int
    conversation: str
    admitted_at: float
    arrived_at: float
    """For ``max_age``: when it would have been admitted, but for a full schedule or a reconnect."""
    started: bool = False
    has_run: bool = False
    route: Route | None = None
    failures: int = 0
    outages: int = 0
    judge: OutageJudge | None = None
    error: Exception | None = None
    """What the last attempt raised, once the job has passed to ``on_error``."""


@dataclass(eq=False, repr=False)
class Lane:
    """The unfinished work of one topic."""

    feed: Feed
    names: frozenset[str]
    generation: int = 0
    size: int = 0
    jobs: dict[str, Job] = field(default_factory=dict)
    lines: dict[str, deque[Job]] = field(default_factory=dict)
    runnable: list[tuple[int, Job]] = field(default_factory=list)
    first_arrivals: dict[str, float] = field(default_factory=dict)
    """When dropped jobs arrived, so that a reconnect does not make them too old for ``max_age``."""
    full_since: float | None = None
    """When its messages began to wait outside the schedule."""
    caught_up: bool = True
    """Whether its latest message left room, and none waiting."""
    answers: Answers = field(default_factory=Answers)

    @property
    def is_live(self) -> bool:
        """Without a stream nothing starts, since the topic may have a new owner."""
        return self.generation == self.feed.ledger.live


class Schedule:
    def __init__(self, max_bytes: int, *, serial: bool) -> None:
        """``serial`` treats each topic as one conversation."""
        self._max_bytes = max_bytes
        self._serial = serial
        self._size = 0
        self._lanes: dict[Feed, Lane] = {}
        self.turns: OrderedDict[Lane, None] = OrderedDict()
        """The topics that may have a job to start."""
        self._postponed: list[tuple[float, int, Job]] = []
        self._order = itertools.count()

    def admit(self, delivery: Delivery, now: float) -> Lane:
        origin, message = origin_of(delivery), delivery.message
        lane = self._lanes.get(origin.feed)
        if lane is None:
            topic = delivery.topic
            lane = self._lanes[origin.feed] = Lane(origin.feed, frozenset((topic.id, topic.slug.lower())))
        if lane.generation != origin.generation:
            self._begin_generation(lane, origin.generation)
        message_id = message.id
        if job := lane.jobs.get(message_id):
            job.delivery = delivery
            return lane
        conversation = "" if self._serial else message.root_message_id or message_id
        size = size_of(delivery) + _JOB_OVERHEAD
        arrived_at = lane.first_arrivals.pop(message_id, lane.full_since or now)
        job = Job(lane, delivery, message_id, next(self._order), size, conversation, now, arrived_at)
        if not lane.jobs and not lane.feed.frames:
            lane.full_since = None
        lane.jobs[message_id] = job
        lane.size += size
        self._size += size
        lane.caught_up = not lane.feed.frames and not self.is_full(lane)
        if line := lane.lines.get(conversation):
            line.append(job)
        else:
            lane.lines[conversation] = deque([job])
            self._release(job)
        return lane

    def is_full(self, lane: Lane) -> bool:
        """The topics share one budget, but each keeps an even share that no other can take."""
        over_budget = self._size >= self._max_bytes and lane.size * len(self._lanes) >= self._max_bytes
        return len(lane.jobs) >= MAX_JOBS or (over_budget and bool(lane.jobs))

    def start(self) -> Job | None:
        while self.turns:
            lane, _ = self.turns.popitem(last=False)
            if lane.runnable and lane.is_live:
                _, job = heapq.heappop(lane.runnable)
                job.started = True
                if lane.runnable:
                    self.turns[lane] = None
                return job
        return None

    def finish(self, job: Job) -> None:
        lane = job.lane
        self._forget(job)
        line = lane.lines[job.conversation]
        line.popleft()
        if line:
            self._release(line[0])
        else:
            del lane.lines[job.conversation]

    def postpone(self, job: Job, until: float) -> None:
        """The job keeps its place in its line, but no worker."""
        heapq.heappush(self._postponed, (until, job.order, job))

    def release_due(self, now: float) -> float | None:
        """Release the postponed jobs whose time has come, and return the seconds until the next one's."""
        while self._postponed and self._postponed[0][0] <= now:
            self._release(heapq.heappop(self._postponed)[2])
        return self._postponed[0][0] - now if self._postponed else None

    def _release(self, job: Job) -> None:
        heapq.heappush(job.lane.runnable, (job.order, job))
        self.turns[job.lane] = None

    def _forget(self, job: Job) -> None:
        del job.lane.jobs[job.id]
        job.lane.size -= job.size
        self._size -= job.size

    def _begin_generation(self, lane: Lane, generation: int) -> None:
        dropped = [job for job in lane.jobs.values() if not job.started]
        for job in dropped:
            self._forget(job)
        if lane.caught_up:  # What comes now was held up by the outage alone.
            lane.full_since = None
        arrivals = {job.id: job.arrived_at for job in dropped} | lane.first_arrivals
        lane.first_arrivals = dict(itertools.islice(arrivals.items(), MAX_JOBS))
        lane.lines = {job.conversation: deque([job]) for job in lane.jobs.values()}
        lane.runnable = sorted(entry for entry in lane.runnable if entry[1].started)
        lane.generation, lane.answers = generation, Answers()
        self.turns[lane] = None
