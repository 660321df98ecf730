"""The ``Agent``, which decides which handler runs when. Start reading here.

Streams, reconnects and ACKs are the subscription's business. The agent reaches it only through an ``Intake``, from
which it takes deliveries, and to which it reports each message that is processed. That report is a **mark**.

Five words matter throughout:

- A **job** is a message that the agent has yet to finish. A message has one job, however often it is delivered.
- An **attempt** is one run of the job's handler, with its filters and hooks. A retry is a new attempt at the same job.
- A **group** is the jobs of one topic that are handled in order. With one slot that is all of them, and with several it
  is one conversation. ``order_by`` replaces that rule.
- A **slot** is the right to run one handler. ``Agent(workers=8)`` has eight slots.
- A **task** is a message that another agent has delegated to this one. It has nothing to do with an asyncio task.

The threads
-----------

    Intake --take--> dispatcher --admit--> Schedule --start--> workers --mark--> Intake

- The caller of ``run`` subscribes, and then only waits for the end. ``serve`` does the same on a thread of its own.
- The **dispatcher** (``runner``) takes deliveries and puts them into the schedule. After a stop, it waits for the
  running handlers, and closes the intake.
- A **worker** (``workers``) is a thread that takes a job from the schedule and makes one attempt at it. Workers start
  as they are needed. A worker hands an ``async def`` handler to an event loop, and waits for it there.
- With ``join=True`` and ``ALL_TOPICS``, one more thread joins the rosters of new topics.

The lock
--------

The runner makes one lock and shares it with ``Workers``. It guards the schedule, the slots, the throttles and the
waiting asks, so those need no lock of their own. No gRPC call, filter, hook or handler runs under it. A thread
that holds it uses only those methods of the intake that take no lock, so it cannot deadlock with the subscription's.
``Directory`` and ``Answers`` are caches that workers use outside it, and have their own locks.

A message
---------

1. The dispatcher takes the delivery. If it is the agent's own message, a progress note or an early part of a long text,
   the dispatcher marks it at once. Otherwise it finds the message's order key (``ordering``), and makes an ``Arrival``.
2. ``Schedule.admit`` makes a ``Job``, and adds it to the group of jobs that have the same order key.
3. When the job is the first of its group and a slot is free, ``Schedule.start`` gives it to a worker.
4. ``Invoker.run`` finds the handler (``routing``), calls it, and returns an ``Outcome``.
5. The worker marks the message, and ``Schedule.finish`` frees the slot. The group's next job can now start.

A retry
-------

1. The handler raises. ``FailureJudge`` (``failures``) decides whether that is an outage, which is retried without
   limit, or a failure, which uses up one of ``attempts``. The counts are kept in the job's ``JobRecord``.
2. ``Schedule.postpone`` frees the slot, and pauses the job. No worker is tied up meanwhile. The job stays in its group,
   so the later messages of its conversation wait for it.
3. When the pause ends, an idle worker wakes and makes a new attempt. If the error was one of ``retry_on``, the job must
   first get through its handler's ``RetryThrottle``.
4. When ``attempts`` are used up, the next attempt calls ``on_error``. If there is none, the agent stops.

An ask back
-----------

Suppose that agent A has one slot. Its handler asks agent B, and B asks A something back before it answers.

1. On A's worker, ``d.ask`` posts the task for B (``_calls.asking``), and enters ``Workers.asking``. The handler is now
   an **asker**: it keeps its thread, but lends its slot (``slots``). It polls History for the answer, and sleeps
   between the polls (``waiting_asks``).
2. B's task for A arrives like any message. No slot is free, and the asker is ahead of it in its group. But a task may
   borrow. So the dispatcher wakes or starts a second worker, to which ``Schedule.start`` gives the asker's slot.
3. That task is a reply in the asker's conversation, so the dispatcher wakes the ask too. Its poll finds no answer.
4. The second worker's handler replies to B, and ends. Its message is marked, but no ACK can pass the asker's message.
5. B posts its answer. The dispatcher wakes the ask again, and this poll finds the answer.
6. The asker waits until no borrower is using its slot, and ``d.ask`` returns.
7. B's answer has also become a job, like any other agent's message. It is no task, so it waits until the asker's
   handler has ended. Then it goes to a handler that matches, or is just marked.
"""

from .agent import Agent
from .runner import AgentHealth

__all__ = ["Agent", "AgentHealth"]
