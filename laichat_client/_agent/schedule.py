"""Which job starts next. No threads, I/O or clock; the workers call it with the agent's lock held.

    admit --> waiting --start--> running --finish--> gone
                 ^                  |
                 +---- paused <-----+ postpone

**Order.** Jobs with the same key form a group, an ``OrderedJobs``, and only the first of a group takes a free slot.
Among a topic's groups the oldest job goes first, since the cursor cannot pass it. The topics take turns, so that a
backlog in one does not hold up the others.

**Borrowing.** A task may start ahead of its group in a slot that an asker lends (see ``slots``). It must be its
group's first unfinished task at its depth. Otherwise, while one task paused before a retry, the next would pass it.

**Retries.** A job that failed with one of ``retry_on`` also waits at a ``RetryGate`` after its pause. The gates take
turns with the topics, so hundreds of retries do not hold up a new message.

**Replays.** When a stream ends, another subscriber may take the topic over. So no job starts until the next stream
has delivered its message again. If that stream skips the message, the other subscriber has finished it, or a restore
of the database has removed it, and the job is dropped.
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
from .retry_gate import RetryGate
from .slots import Slot, Slots


@dataclass(eq=False, repr=False)
class TopicJobs:
    generation: int = 0
    jobs: dict[str, Job] = field(default_factory=dict)
    """By message id, oldest first."""
    awaiting_replay: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    """Those that the latest stream has neither delivered again nor skipped."""
    groups: dict[Hashable, OrderedJobs] = field(default_factory=dict)
    ready: list[tuple[int, Job]] = field(default_factory=list)
    """A heap of the first jobs of groups. An entry can go stale, so each is checked when it comes out."""


class Schedule:
    def __init__(self, slots: Slots, is_pending: Callable[[Delivery], bool]) -> None:
        self._slots = slots
        self._is_pending = is_pending
        self._numbers = itertools.count()
        self._topics: dict[str, TopicJobs] = {}
        self._turns: OrderedDict[TopicJobs | RetryGate, None] = OrderedDict()  # Who gets the next free slots.
        self._borrowers: dict[int, OrderedDict[Job, None]] = {}  # The waiting tasks that may borrow, by depth.
        self._paused: set[Job] = set()
        self._pause_ends: list[tuple[float, int, Job]] = []  # A heap.
        self._gates: list[RetryGate] = []
        self._gate_of: dict[Job, RetryGate] = {}  # From a failure with retry_on until the end of the next attempt.
        self._skipped: set[Job] = set()  # Running jobs that a new stream has skipped. They get no further attempt.

    @property
    def needs_a_thread(self) -> bool:
        """Whether ``start`` may find a job, now or when some time has passed."""
        if not self._slots.any_free_or_lent:
            return False
        has_retries = self._paused or any(gate.has_jobs for gate in self._gates)
        return bool((self._turns and self._slots.free) or self._borrowers or has_retries)

    def next_due(self, now: float) -> float | None:
        """Return when a pause ends or a gate opens next. Call this after ``start`` has found nothing at ``now``."""
        if not self.needs_a_thread:  # Whoever frees or lends a slot has a thread look again.
            return None
        # The jobs at an open gate are waiting for a slot, and no timer will bring one.
        times = [gate.opens_at for gate in self._gates if gate.has_jobs and gate.opens_at > now]
        if self._pause_ends:
            times.append(self._pause_ends[0][0])
        return min(times, default=None)

    # Arriving

    def admit(self, arrival: Arrival) -> None:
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
            self._drop_skipped(topic, before=None)
            job = self._add(topic, arrival)
        else:  # A worker has marked the message just now, or its stream has ended and it will come again.
            return
        self._offer(job)

    def _add(self, topic: TopicJobs, arrival: Arrival) -> Job:
        group = topic.groups.get(arrival.key) or topic.groups.setdefault(arrival.key, OrderedJobs(arrival.key))
        job = Job(arrival, next(self._numbers), group)
        topic.jobs[job.id] = job
        group.join(job)
        return job

    def _drop_skipped(self, topic: TopicJobs, before: Job | None) -> None:
        """A stream replays in order. So once a message has come, the older ones that are missing will not."""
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
        if gate := self._gate_of.get(job):
            if is_first or may_borrow:
                gate.enter(job)
            return
        if is_first:
            topic = self._topics[job.topic_id]
            heapq.heappush(topic.ready, (job.number, job))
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
        open_gates = [gate for gate in self._gates if gate.has_jobs and gate.opens_at <= now]
        return self._start_in_turn(open_gates, now) or self._start_borrower(open_gates, now)

    def _start_in_turn(self, open_gates: list[RetryGate], now: float) -> Job | None:
        for gate in open_gates:
            self._turns[gate] = None  # A gate that is listed already keeps its position.
        while self._slots.free and self._turns:
            source, _ = self._turns.popitem(last=False)
            if isinstance(source, TopicJobs):
                job = self._start_oldest(source)
            else:
                job = self._start_retry(source, now) if source in open_gates else None
            if job:
                return job
        return None

    def _start_oldest(self, topic: TopicJobs) -> Job | None:
        _, job = heapq.heappop(topic.ready)
        if topic.ready:
            self._turns[topic] = None
        # A job that cannot start is offered again when its group's running job ends, or when it is replayed.
        is_stale = not self._is_waiting(job) or job in self._gate_of
        if is_stale or not self._slots.has_free_slot_for(job) or not self._is_pending(job.delivery):
            return None
        return self._begin(job, [])

    def _start_borrower(self, open_gates: list[RetryGate], now: float) -> Job | None:
        if self._borrowers:
            least_depth = self._slots.least_depth_to_borrow()
            # The deepest tasks go first, since the others may be waiting for them.
            for depth in sorted((depth for depth in self._borrowers if depth >= least_depth), reverse=True):
                for task in self._borrowers[depth]:
                    slot = self._slots.slot_to_borrow(task)
                    if slot is not None and self._is_pending(task.delivery):
                        return self._begin(task, slot)
        for gate in open_gates:
            if job := self._start_retry(gate, now):
                return job
        return None

    def _start_retry(self, gate: RetryGate, now: float) -> Job | None:
        """A job passes the gate only as it starts. If jobs passed while all slots were taken, they would pile up."""
        while found := self._find_retry(gate):
            job, slot = found
            if self._is_pending(job.delivery):
                gate.let_through(job, now)
                return self._begin(job, slot)
            gate.leave(job)  # Its stream has ended. The replay brings it back.
        return None

    def _find_retry(self, gate: RetryGate) -> tuple[Job, Slot] | None:
        least_depth = self._slots.least_depth_to_borrow()
        for job in gate.candidates():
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
        self._slots.vacate(job)
        if gate := self._gate_of.get(job):
            gate.note_success()
        self._remove(job)

    def postpone(self, job: Job, until: float, gate: RetryGate | None = None) -> None:
        """Free the job's slot, and try it again after a pause and then the gate. It keeps its position in its group."""
        self._slots.vacate(job)
        if passed_gate := self._gate_of.pop(job, None):
            passed_gate.note_failure()
        if job in self._skipped:
            self._remove(job)
            return
        if gate:
            self._gate_of[job] = gate
            if gate not in self._gates:
                self._gates.append(gate)
        self._paused.add(job)
        heapq.heappush(self._pause_ends, (until, job.number, job))
        self._offer_front(job.group)  # If the job had borrowed, the first of its group may have waited for it to end.

    def _remove(self, job: Job) -> None:
        topic = self._topics[job.topic_id]
        del topic.jobs[job.id]
        topic.awaiting_replay.pop(job, None)
        self._skipped.discard(job)
        self._withdraw_borrower(job)
        if gate := self._gate_of.pop(job, None):
            gate.leave(job)
        job.group.leave(job)
        if job.group:
            self._offer_front(job.group)
        else:
            topic.groups.pop(job.group.key, None)
