"""Spread a topic over many machines: one subscriber hands its messages to Celery workers.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt REDIS_URL=redis://localhost
    PYTHONPATH=examples celery --app celery_fanout worker    # as many as you like
    python examples/celery_fanout.py ops                     # exactly one

A delivery is marked only after its task has succeeded, so any process may be killed. A task may
run twice, and its reply is posted once. Tasks finish in any order.

A task that has not succeeded within FANOUT_PATIENCE seconds, because it failed or was lost, is sent again.
After five attempts the subscriber exits and names the message, at which the next run resumes. To
skip such a message instead, let the task catch the error, store the message somewhere and return.
"""

import argparse
import logging
import os
import signal
import time
from dataclasses import dataclass, field
from typing import Any

from celery import Celery
from celery.result import AsyncResult

from laichat_client import AuthorType, Client, Delivery, Message, Subscription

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
    client.reply(message, f"You said: {message.content}")


@dataclass
class Job:
    delivery: Delivery
    attempts: list[AsyncResult] = field(default_factory=list)
    overdue_at: float = 0.0
    done: bool = False

    def advance(self) -> None:
        """Notice success, and send the task if it is new or overdue."""
        self.done = self.done or any(attempt.successful() for attempt in self.attempts)
        if self.done or time.monotonic() < self.overdue_at:
            return
        message = self.delivery.message
        if self.attempts:
            log.warning("the task for message %s is overdue, in state %s", message.id, self.attempts[-1].state)
        if len(self.attempts) == ATTEMPTS:
            raise SystemExit(f"giving up on message {message.id}, which stays unacknowledged")
        # Expiry spares returning workers the stale copies, and argsrepr keeps the text out of Celery's logs.
        self.attempts.append(answer.apply_async([message.to_dict()], expires=PATIENCE, argsrepr=message.id))
        self.overdue_at = time.monotonic() + PATIENCE


class FanOut:
    def __init__(self, sub: Subscription) -> None:
        self.sub = sub
        self.jobs: dict[str, Job] = {}
        self.stopped = False

    def run(self) -> None:
        while not self.stopped:
            self.take_deliveries()
            for message_id, job in list(self.jobs.items()):
                job.advance()
                # A mark is refused after a reconnect. The job then waits for the replayed delivery.
                if job.done and self.sub.mark_processed(job.delivery):
                    for attempt in self.jobs.pop(message_id).attempts:
                        attempt.forget()
            time.sleep(POLL_INTERVAL)

    def take_deliveries(self) -> None:
        while sum(not job.done for job in self.jobs.values()) < MAX_IN_FLIGHT and (d := self.sub.get(timeout=0)):
            if d.message.author_type is AuthorType.HUMAN:
                self.jobs.setdefault(d.message.id, Job(d)).delivery = d  # A replay joins the job that it had.
            else:
                self.sub.mark_processed(d)

    def stop(self, *_: object) -> None:
        """Unfinished messages stay unmarked, so the next run gets them."""
        self.stopped = True


def main(topic: str) -> None:
    with client, client.subscribe(topic) as sub:
        fan_out = FanOut(sub)
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, fan_out.stop)
        log.info("listening to %s", topic)
        fan_out.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Hand a topic's messages to Celery workers.")
    parser.add_argument("topic")
    logging.basicConfig(level=logging.INFO)
    main(parser.parse_args().topic)
