"""Spread a topic over many machines: one subscriber hands its messages to Celery workers.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt REDIS_URL=redis://localhost
    PYTHONPATH=examples celery --app celery_fanout worker    # as many as you like
    python examples/celery_fanout.py ops                     # exactly one

A delivery is marked only after its task has succeeded, so any process may be killed. A task may
run twice, and its reply is posted once. Tasks finish in any order.

A task that has not succeeded within FANOUT_PATIENCE seconds, because it failed or was lost, is sent again.
Nothing is sent while the chat service is down. After five attempts the subscriber exits and names the message,
at which the next run resumes. ``laichat skip TOPIC SEQUENCE`` gets past it.
"""

import logging
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from celery import Celery
from celery.result import AsyncResult, denied_join_result

from laichat_client import (
    AuthorType,
    Client,
    Delivery,
    InvalidArgumentError,
    Message,
    MessageTooLargeError,
    Subscription,
)

PATIENCE = float(os.environ.get("FANOUT_PATIENCE", 60))  # For the wait in the queue plus the work.
ATTEMPTS = 5
MAX_IN_FLIGHT = 32
POLL_INTERVAL = 0.05

log = logging.getLogger("fanout")
client = Client.from_env()  # Each forked pool process dials for itself.
app = Celery("fanout", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.worker_prefetch_multiplier = 1  # Slow tasks should not wait behind each other in one worker.


@app.task(name="fanout.answer", time_limit=PATIENCE)
def answer(data: dict[str, Any]) -> None:
    message = Message.from_dict(data)
    try:
        client.reply(message, f"You said: {message.content}")
    except (InvalidArgumentError, MessageTooLargeError):  # A paste can be too long even for 50 parts.
        client.reply(message, "Sorry, I cannot repeat that.")


@dataclass
class Job:
    delivery: Delivery
    attempts: list[AsyncResult] = field(default_factory=list)
    overdue_at: float = 0.0

    def send(self) -> None:
        message = self.delivery.message
        if self.attempts:
            log.warning("the task for message %s is overdue, in state %s", message.id, self.attempts[-1].state)
        if len(self.attempts) == ATTEMPTS:
            raise SystemExit(f"giving up on message {message.id} (sequence {message.sequence}), which stays unmarked")
        # Celery would subscribe to each result in Redis, and reads those subscriptions only while someone waits in
        # get(). This program polls instead, so they would pile up. Ruling out get() turns them off.
        with denied_join_result():
            # Expiry spares returning workers the stale copies, and argsrepr keeps the text out of Celery's logs.
            self.attempts.append(answer.apply_async([message.to_dict()], expires=PATIENCE, argsrepr=message.id))
        self.overdue_at = time.monotonic() + PATIENCE


def fan_out(sub: Subscription, stopped: threading.Event) -> None:
    jobs: dict[str, Job] = {}
    while not stopped.is_set():
        while len(jobs) < MAX_IN_FLIGHT and (d := sub.get(timeout=0)):
            if d.message.author_type is AuthorType.HUMAN:
                jobs.setdefault(d.message.id, Job(d))  # A reconnect brings unfinished messages again.
            else:
                sub.mark_processed(d)
        connected = sub.stats().connected  # An outage must not use up the attempts.
        for message_id, job in list(jobs.items()):
            if any(attempt.successful() for attempt in job.attempts):
                sub.mark_processed(job.delivery)
                for attempt in jobs.pop(message_id).attempts:
                    attempt.forget()
            elif connected and time.monotonic() >= job.overdue_at:
                job.send()
        time.sleep(POLL_INTERVAL)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    # With remember_marks, a task that outlasts a reconnect still counts.
    with client, client.subscribe(sys.argv[1], remember_marks=True) as sub:
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())  # The next run gets the unfinished messages.
        log.info("listening to %s", sys.argv[1])
        fan_out(sub, stopped)
