"""A job, which is a message that the agent has yet to finish, and the group in which it waits for its turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator

from .._subscription import Delivery
from .arrival import Arrival
from .record import JobRecord


class Job:
    """One unfinished message. It has one job, however often it is delivered or attempted."""

    def __init__(self, arrival: Arrival, number: int, group: OrderedJobs) -> None:
        message = arrival.delivery.message
        self.id = message.id
        self.topic_id = message.topic_id
        self.number = number
        """Jobs are numbered as they arrive, across all topics."""
        self.group = group
        self.task_depth = message.reply_depth if arrival.is_task else None
        """The message's reply depth if it is a task for this agent, and otherwise ``None``."""
        self.arrival = arrival
        self.record = JobRecord()

    @property
    def delivery(self) -> Delivery:
        """The message's newest delivery. A reconnect can replace it even while the handler is running."""
        return self.arrival.delivery

    def adopt(self, replay: Arrival) -> None:
        """Switch to the delivery that a new stream has brought.

        The first time of arrival is kept. Otherwise a reconnect could make the message too old for ``max_age``.
        """
        self.arrival = replay._replace(arrived_at=self.arrival.arrived_at)


class OrderedJobs:
    """A **group**: the unfinished jobs of one topic that have the same order key, oldest first.

    Usually that is one conversation. A job stays here while it runs and while it waits for a retry, so later jobs
    cannot pass it. The exception is a task that borrows a slot, which has to wait only for the earlier tasks of its own
    reply depth. That is why tasks are also listed by depth.
    """

    def __init__(self, order_key: Hashable) -> None:
        self.order_key = order_key
        self._jobs: deque[Job] = deque()
        self._tasks_by_depth: dict[int, deque[Job]] = {}

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def is_first(self, job: Job) -> bool:
        return self._jobs[0] is job

    def is_first_task(self, job: Job) -> bool:
        """Whether the job is a task, and no unfinished task of the same depth is ahead of it."""
        return job.task_depth is not None and self._tasks_by_depth[job.task_depth][0] is job

    def front(self) -> Iterator[Job]:
        """Yield the jobs that their order lets start: the first of all, and the first task at each depth."""
        if self._jobs and self._jobs[0].task_depth is None:
            yield self._jobs[0]
        for tasks in self._tasks_by_depth.values():
            yield tasks[0]

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        if job.task_depth is not None:
            self._tasks_by_depth.setdefault(job.task_depth, deque()).append(job)

    def remove(self, job: Job) -> None:
        self._jobs.remove(job)
        if job.task_depth is not None:
            tasks = self._tasks_by_depth[job.task_depth]
            tasks.remove(job)
            if not tasks:
                del self._tasks_by_depth[job.task_depth]
