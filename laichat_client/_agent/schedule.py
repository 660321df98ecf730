"""Which job starts next. No threads, I/O or clock; ``Workers`` calls it with the agent's lock held.

    admit --> waiting --start--> running --finish--> gone
                 ^                  |
                 +---- paused <-----+ postpone

**Order.** Jobs with the same order key form a group, an ``OrderedJobs``. Only the first of a group can take a free
slot. Among a topic's groups the oldest job goes first, since the cursor cannot move until it is done. The topics take
turns, so that a backlog in one does not hold up the others.

**Borrowing.** A task may start ahead of its group, in a slot that an asker lends (see ``slots``). It must be its
group's first unfinished task at its depth. Otherwise, while one task paused before a retry, the next would pass it.

**Retries.** A job that failed with one of ``retry_on`` also waits at a ``RetryThrottle`` after its pause. The throttles
take turns with the topics, so hundreds of retries do not hold up a new message.

**Replays.** When a stream ends, another subscriber may take the topic over. So a job starts only while its delivery is
**pending**, which means that it is unmarked and that its generation has not ended. After a reconnect, each job waits
until the new stream has delivered its message again. That stream may skip the message, because the other subscriber has
finished it or a restore has removed it. The job is then dropped.

``start`` does not search all the jobs. Whenever a job may have become able to start, ``_offer`` lists it in its topic's
heap, among the borrowers, or at its throttle. ``start`` looks only there.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .._subscription import Delivery
from .arrival import Arrival
from .job import Job, OrderedJobs
from .retry_throttle import RetryThrottle
from .slots import Slot, Slots


@dataclass(eq=False, repr=False)
class TopicJobs:
    """The unfinished jobs of one topic."""

    generation: int = 0
    """The generation of the last arrival. An arrival with another one shows that the topic has reconnected."""
    jobs: dict[str, Job] = field(default_factory=dict)
    """By message id, oldest first."""
    awaiting_replay: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    """The jobs from before the last reconnect that the new stream has neither delivered again nor skipped yet."""
    groups: dict[Hashable, OrderedJobs] = field(default_factory=dict)
    startable: list[tuple[int, Job]] = field(default_factory=list)
    """A heap of the jobs that are first in their groups, with the oldest on top.

    An entry is not removed when its job borrows a slot or is dropped. So each is checked again when it comes out.
    """


class Schedule:
    def __init__(self, slots: Slots, is_pending: Callable[[Delivery], bool]) -> None:
        self._slots = slots
        self._is_pending = is_pending
        self._numbers = itertools.count()
        self._topics: dict[str, TopicJobs] = {}
        # The topics and throttles that may have a job to start, in the order in which they get the next free slots.
        self._turns: OrderedDict[TopicJobs | RetryThrottle, None] = OrderedDict()
        self._borrowers: dict[int, OrderedDict[Job, None]] = {}  # The waiting tasks that may borrow, by depth.
        self._paused: set[Job] = set()
        self._pause_ends: list[tuple[float, int, Job]] = []  # A heap.
        self._throttles: list[RetryThrottle] = []
        # A job is in here from its failure with one of retry_on until the end of its next attempt.
        self._throttle_of: dict[Job, RetryThrottle] = {}
        # Running jobs whose message a new stream has skipped. Their attempt runs to its end, but is never retried.
        self._skipped: set[Job] = set()

    @property
    def needs_a_thread(self) -> bool:
        """Whether ``start`` may find a job, now or when some time has passed."""
        if not self._slots.any_free_or_lent:
            return False
        has_retries = self._paused or any(throttle.has_jobs for throttle in self._throttles)
        return bool((self._turns and self._slots.free) or self._borrowers or has_retries)

    def next_due(self, now: float) -> float | None:
        """Return when a pause ends or a throttle opens next. Call this after ``start`` has found nothing at ``now``."""
        # If every slot is taken, no timer is needed. The worker that frees or lends one has the schedule looked at
        # again.
        if not self.needs_a_thread:
            return None
        # Leave out the throttles that are open already. Their jobs lack a slot, and a worker that woke for them would
        # spin.
        times = [throttle.opens_at for throttle in self._throttles if throttle.has_jobs and throttle.opens_at > now]
        if self._pause_ends:
            times.append(self._pause_ends[0][0])
        return min(times, default=None)

    # Arriving

    def admit(self, arrival: Arrival) -> None:
        """Make a job for a new message. If the message has a job already, give that job the new delivery."""
        message = arrival.delivery.message
        topic = self._topics.get(message.topic_id) or self._topics.setdefault(message.topic_id, TopicJobs())
        if topic.generation != arrival.generation:
            topic.generation = arrival.generation
            topic.awaiting_replay = OrderedDict.fromkeys(topic.jobs.values())
        job = topic.jobs.get(message.id)
        if job:
            job.adopt(arrival)
            self._skipped.discard(job)
            if job in topic.awaiting_replay:
                self._drop_skipped(topic, before=job)
        elif self._is_pending(arrival.delivery):
            # A new message comes after all the replays, so the stream has skipped any job that still awaits one.
            self._drop_skipped(topic, before=None)
            job = self._add(topic, arrival)
        else:
            # Either the stream has ended, and the message will come again. Or this is a replay, and a worker has
            # just finished its job. Workers._run_jobs marks a message before it removes the job, so that it ends here.
            return
        self._offer(job)

    def _add(self, topic: TopicJobs, arrival: Arrival) -> Job:
        group = topic.groups.get(arrival.order_key) or topic.groups.setdefault(
            arrival.order_key, OrderedJobs(arrival.order_key)
        )
        job = Job(arrival, next(self._numbers), group)
        topic.jobs[job.id] = job
        group.add(job)
        return job

    def _drop_skipped(self, topic: TopicJobs, before: Job | None) -> None:
        """Drop the jobs that await a replay and are older than ``before``, or all of them if that is ``None``.

        A stream replays in order. So once a message has come, the older ones that are missing will not come.
        """
        while topic.awaiting_replay:
            job, _ = topic.awaiting_replay.popitem(last=False)
            if job is before:
                return
            if self._slots.is_running(job):
                self._skipped.add(job)
            else:
                self._remove(job)

    # Waiting

    def _is_waiting(self, job: Job) -> bool:
        is_unfinished = self._topics[job.topic_id].jobs.get(job.id) is job
        return is_unfinished and job not in self._paused and not self._slots.is_running(job)

    def _offer(self, job: Job) -> None:
        """Put a job where ``start`` will find it, if it is waiting and its order lets it start."""
        if not self._is_waiting(job):
            return
        is_first = job.group.is_first(job)
        may_borrow = job.group.is_first_task(job)
        if throttle := self._throttle_of.get(job):
            if is_first or may_borrow:
                throttle.add(job)
            return
        if is_first:
            topic = self._topics[job.topic_id]
            heapq.heappush(topic.startable, (job.number, job))
            self._turns[topic] = None
        if may_borrow:
            assert job.task_depth is not None
            self._borrowers.setdefault(job.task_depth, OrderedDict())[job] = None

    def _offer_front(self, group: OrderedJobs) -> None:
        for job in group.front():
            self._offer(job)

    def _withdraw_borrower(self, job: Job) -> None:
        if job.task_depth in self._borrowers:
            self._borrowers[job.task_depth].pop(job, None)
            if not self._borrowers[job.task_depth]:
                del self._borrowers[job.task_depth]

    def _end_pauses(self, now: float) -> None:
        while self._pause_ends and self._pause_ends[0][0] <= now:
            _, _, job = heapq.heappop(self._pause_ends)
            self._paused.discard(job)
            self._offer(job)

    # Starting

    def start(self, now: float) -> Job | None:
        """Give a slot to the next job and return it, if any job can start."""
        self._end_pauses(now)
        if not self._slots.any_free_or_lent:
            return None
        open_throttles = [throttle for throttle in self._throttles if throttle.has_jobs and throttle.opens_at <= now]
        return self._start_in_turn(open_throttles, now) or self._start_borrower(open_throttles, now)

    def _start_in_turn(self, open_throttles: list[RetryThrottle], now: float) -> Job | None:
        """Give a free slot to a job of the topic or throttle whose turn it is."""
        for throttle in open_throttles:
            self._turns[throttle] = None  # A throttle that is listed already keeps its position.
        while self._slots.free and self._turns:
            source, _ = self._turns.popitem(last=False)
            if isinstance(source, TopicJobs):
                job = self._start_oldest(source)
            else:
                job = self._start_retry(source, now) if source in open_throttles else None
            if job:
                return job
        return None

    def _start_oldest(self, topic: TopicJobs) -> Job | None:
        _, job = heapq.heappop(topic.startable)
        if topic.startable:
            self._turns[topic] = None
        # Dropping the entry loses no job. One that cannot start now is offered again when its group's running job ends,
        # when its pause ends, or when it is replayed.
        is_stale = not self._is_waiting(job) or job in self._throttle_of
        if is_stale or not self._slots.has_free_slot_for(job) or not self._is_pending(job.delivery):
            return None
        return self._begin(job, [])

    def _start_borrower(self, open_throttles: list[RetryThrottle], now: float) -> Job | None:
        """Start a task in a slot that an asker lends. Tasks that wait at an open throttle may borrow too."""
        if self._borrowers:
            least_depth = self._slots.least_depth_to_borrow()
            # The deepest tasks go first, since the others may be waiting for them.
            for depth in sorted((depth for depth in self._borrowers if depth >= least_depth), reverse=True):
                for task in self._borrowers[depth]:
                    slot = self._slots.slot_to_borrow(task)
                    if slot is not None and self._is_pending(task.delivery):
                        return self._begin(task, slot)
        for throttle in open_throttles:
            if job := self._start_retry(throttle, now):
                return job
        return None

    def _start_retry(self, throttle: RetryThrottle, now: float) -> Job | None:
        """Let one job through the throttle, if there is a slot for it.

        A job gets through only at the moment when it starts. If jobs got through while every slot was taken, they would
        pile up, and then all call the model at once.
        """
        while found := self._find_retry(throttle):
            job, slot = found
            if self._is_pending(job.delivery):
                throttle.let_through(job, now)
                return self._begin(job, slot)
            throttle.remove(job)  # Its stream has ended. The replay brings it back.
        return None

    def _find_retry(self, throttle: RetryThrottle) -> tuple[Job, Slot] | None:
        least_depth = self._slots.least_depth_to_borrow()
        for job in throttle.candidates():
            if self._slots.has_free_slot_for(job):
                return job, []
            may_borrow = job.task_depth is not None and job.task_depth >= least_depth
            if may_borrow and (slot := self._slots.slot_to_borrow(job)) is not None:
                return job, slot
        return None

    def _begin(self, job: Job, slot: Slot) -> Job:
        self._withdraw_borrower(job)
        self._slots.occupy(job, slot)
        return job

    # Ending

    def finish(self, job: Job) -> None:
        """Free the slot of a job whose message is processed, and forget the job."""
        self._slots.vacate(job)
        if throttle := self._throttle_of.get(job):
            throttle.retry_succeeded()
        self._remove(job)

    def postpone(self, job: Job, until: float, throttle: RetryThrottle | None = None) -> None:
        """Free the job's slot, and pause the job until that time. With a throttle, it then waits there as well.

        The job keeps its position in its group, so the later jobs of that group go on waiting.
        """
        self._slots.vacate(job)
        if passed_throttle := self._throttle_of.pop(job, None):
            passed_throttle.retry_failed()
        if job in self._skipped:
            self._remove(job)
            return
        if throttle:
            self._throttle_of[job] = throttle
            if throttle not in self._throttles:
                self._throttles.append(throttle)
        self._paused.add(job)
        heapq.heappush(self._pause_ends, (until, job.number, job))
        self._offer_front(job.group)  # If the job had borrowed, the first of its group may have waited for it to end.

    def _remove(self, job: Job) -> None:
        topic = self._topics[job.topic_id]
        del topic.jobs[job.id]
        topic.awaiting_replay.pop(job, None)
        self._skipped.discard(job)
        self._withdraw_borrower(job)
        if throttle := self._throttle_of.pop(job, None):
            throttle.remove(job)
        job.group.remove(job)
        if job.group:
            self._offer_front(job.group)
        else:
            topic.groups.pop(job.group.order_key, None)
