"""Which delivery may run now. No threads or I/O; the runner calls it with its lock held.

A conversation's jobs wait in a line, and only the first of each line can run. Among those the
oldest goes first, which lets the cursor advance, and the topics take turns.

A job outlives its stream only if it has started. When its message is replayed, it adopts the new
delivery instead of running again. Jobs that had not started are dropped, and return with the replay.
"""

from __future__ import annotations

import heapq
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from ..delivery import Delivery
from ..models import Topic
from ..subscription import Subscription

MAX_JOBS = 5000
MAX_BYTES = 32 << 20
_REMEMBERED_SEQUENCES = 20_000


@dataclass(slots=True, eq=False, repr=False)
class Job:
    lane: Lane
    delivery: Delivery
    sequence: int
    size: int
    conversation: str
    arrived_at: float
    started: bool = False
    handler: Callable[[Delivery], object] | None = None
    failures: int = 0
    outages: int = 0
    doubtful_since: float = 0.0
    error: Exception | None = None
    """What the last attempt raised, once the job has passed to ``on_error``."""


class Seen:
    """The sequences that have arrived: recent ones exactly, and older ones as a single bound.

    A bound alone would skip a message that was committed out of order and first came with a replay.
    """

    def __init__(self) -> None:
        self._recent = array("q")
        self._all_up_to = 0

    def add(self, sequence: int) -> bool:
        """Return whether the sequence is new."""
        recent = self._recent
        if not recent or sequence > recent[-1]:
            recent.append(sequence)
        elif sequence <= self._all_up_to or recent[bisect_left(recent, sequence)] == sequence:
            return False
        else:
            insort(recent, sequence)
        if len(recent) > 2 * _REMEMBERED_SEQUENCES:
            self._all_up_to = recent[_REMEMBERED_SEQUENCES - 1]
            del recent[:_REMEMBERED_SEQUENCES]
        return True


class Lane:
    """The unfinished work of one topic. ``serial`` treats all of it as one conversation."""

    def __init__(self, topic: Topic, subscription: Subscription, *, serial: bool) -> None:
        self.names = frozenset((topic.id, topic.slug.lower()))
        self.slug = topic.slug
        self.subscription = subscription
        self._mark = subscription.mark_processed
        self._is_current = subscription._is_current
        self._serial = serial
        self._jobs: dict[int, Job] = {}
        self._lines: dict[str, deque[Job]] = {}
        self._runnable: list[int] = []
        self._bytes = 0
        self._seen = Seen()
        self._dropped: set[int] = set()
        self._latest: Delivery | None = None

    def has_room(self) -> bool:
        if self._latest and not self._is_current(self._latest):
            self._drop_unstarted()
        # A new stream's first delivery always fits, since nothing starts before it has come.
        return self._latest is None or (len(self._jobs) < MAX_JOBS and self._bytes < MAX_BYTES)

    def admit(self, delivery: Delivery, now: float) -> None:
        self._latest, sequence = delivery, delivery._sequence
        if not self._seen.add(sequence):
            if sequence in self._jobs:
                self._jobs[sequence].delivery = delivery
                return
            if sequence not in self._dropped:
                self._mark(delivery)  # It is done, and only its ACK was lost.
                return
            self._dropped.remove(sequence)
        conversation = "" if self._serial else delivery.message.root_message_id or delivery.message.id
        job = self._jobs[sequence] = Job(self, delivery, sequence, delivery._size, conversation, now)
        self._bytes += job.size
        if line := self._lines.get(conversation):
            line.append(job)
        else:
            self._lines[conversation] = deque([job])
            self.release(job)

    def release(self, job: Job) -> None:
        """Let a job that is first in its line run."""
        heapq.heappush(self._runnable, job.sequence)

    def startable(self) -> int:
        """Count the jobs that can start. Without a stream none can: the topic may have a new owner."""
        return len(self._runnable) if self._latest and self._is_current(self._latest) else 0

    def start(self) -> Job:
        job = self._jobs[heapq.heappop(self._runnable)]
        job.started = True
        return job

    def finish(self, job: Job) -> bool:
        """Return whether the job's mark counted. If not, its replay is marked when it arrives."""
        marked = self._is_current(job.delivery) and self._mark(job.delivery)
        self._forget(job)
        line = self._lines[job.conversation]
        line.popleft()
        if line:
            self.release(line[0])
        else:
            del self._lines[job.conversation]
        return marked

    def _forget(self, job: Job) -> None:
        del self._jobs[job.sequence]
        self._bytes -= job.size

    def _drop_unstarted(self) -> None:
        self._latest = None
        for job in [job for job in self._jobs.values() if not job.started]:
            self._dropped.add(job.sequence)
            self._forget(job)
        self._lines = {job.conversation: deque([job]) for job in self._jobs.values()}
        self._runnable = sorted(sequence for sequence in self._runnable if sequence in self._jobs)


class Schedule:
    """Turns among the lanes, and the jobs that wait for another attempt."""

    def __init__(self) -> None:
        self._turns: OrderedDict[Lane, None] = OrderedDict()
        self._postponed: list[tuple[float, int, Job]] = []

    def offer(self, lane: Lane) -> int:
        """Give the lane a turn if it has use for one; return how many of its jobs can start."""
        if count := lane.startable():
            self._turns[lane] = None
        return count

    def start(self) -> Job | None:
        while self._turns:
            lane, _ = self._turns.popitem(last=False)
            if lane.startable():
                job = lane.start()
                self.offer(lane)
                return job
        return None

    def postpone(self, job: Job, until: float) -> None:
        """The job keeps its place in its line, but no worker."""
        heapq.heappush(self._postponed, (until, id(job), job))

    def release_due(self, now: float) -> float | None:
        """Release the postponed jobs whose time has come; return the seconds until the next one's."""
        while self._postponed and self._postponed[0][0] <= now:
            job = heapq.heappop(self._postponed)[2]
            job.lane.release(job)
        return self._postponed[0][0] - now if self._postponed else None
