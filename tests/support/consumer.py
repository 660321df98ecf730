"""The chaos test's application. It has a process of its own, so that it can fork apart from the server.

Each line of standard input calls a method of ``Process``, and gets one line of JSON in answer. Work on
a message is one line in a journal, written before the mark. A message's content is the number of its
round, and with ``slow`` after it, the work lasts until that round is over.
"""

import json
import logging
import os
import random
import sys
import threading
import warnings
from collections import Counter

from laichat_client import Agent, Backoff, ChatError, Client, ClosedError

from .waiting import in_thread

OPTIONS = {"max_queued": 30, "reconnect": Backoff(0.001, 0.005)}
BATCH = 16


class Consumer:
    """One subscription or one run of an agent, from its start until it ends."""

    def __init__(self, process, positions):
        self.process = process
        self.positions = positions
        self.worked_on = Counter()
        client = Client.from_env()
        self.client = client
        if process.shape == "agent":
            agent = Agent(client, list(positions), workers=8, **OPTIONS)
            self.source = agent
            agent.on_message()(self.handle)
            self.loops = [in_thread(agent.run)]
            return
        if process.shape == "single":
            self.source = client.subscribe(*positions, **OPTIONS)
        elif process.shape == "after":
            self.source = client.subscribe_many(list(positions), after=lambda topic: positions[topic.slug], **OPTIONS)
        else:
            self.source = client.subscribe_many(list(positions), **OPTIONS)
        loop = self.mark_in_random_order if process.shape in ("single", "group") else self.mark_batches
        self.loops = [in_thread(loop, random.Random(process.dice.random())) for _ in range(3)]

    def work(self, d):
        self.worked_on[d.message.sequence, d.message.content] += 1
        os.write(self.process.journal, f"{d.message.sequence} {d.message.content}\n".encode())

    def finish(self, deliveries):
        for d in deliveries:
            self.work(d)
        self.source.mark_processed(deliveries[0] if len(deliveries) == 1 else deliveries)

    def finish_or_put_off(self, deliveries):
        with self.process.changed:
            slow = [d for d in deliveries if self.process.is_slow(d)]
            self.process.put_off += [(self, d) for d in slow]
        self.finish([d for d in deliveries if d not in slow])

    def mark_in_random_order(self, dice):
        held = []
        while True:
            try:
                d = self.source.get(timeout=0.005)
            except ClosedError:
                return
            held.extend([d] * (d is not None))
            while held and (d is None or dice.random() < len(held) / 20):
                self.finish_or_put_off([held.pop(dice.randrange(len(held)))])

    def mark_batches(self, dice):
        for batch in self.source.batches(BATCH, max_wait=dice.choice([0, 0.002, 0.01])):
            assert 0 < len({d.message.id for d in batch}) == len(batch) <= BATCH
            for slug, position in self.positions.items():
                found = [d.message.sequence for d in batch if d.topic.slug == slug]
                assert found == sorted(found), "a batch is out of order"
                assert self.process.shape != "after" or all(n > position for n in found), "after= was ignored"
            self.finish_or_put_off(batch)

    def handle(self, d):
        with self.process.changed:
            self.process.changed.wait_for(lambda: not self.process.is_slow(d))
        self.work(d)

    def generations(self):
        """Each topic's generation, or ``None`` unless all deliver. ``stats`` would not show a fork's pause."""
        if self.process.shape == "agent" and self.source._runner is None:  # Its thread has yet to call run().
            return None
        engine = self.source._runner._intake._engine if self.process.shape == "agent" else self.source._engine
        with engine.lock:
            found = [feed.ledger.generation for feed in engine.driver.feeds if feed.machine.delivering]
            return found if len(found) == len(self.positions) and not engine.driver.stopped else None

    def wait(self):
        """Wait for its loops to end, and return the name of the error that ended them."""
        errors = [loop.exception(15) for loop in self.loops]
        self.client.close()
        for error in errors:
            if error and not isinstance(error, ChatError):
                raise error
        if self.process.shape == "agent":
            repeated = [message for message, runs in self.worked_on.items() if runs > 1]
            assert not repeated, f"a handler ran twice for {repeated}"
        return next((type(error).__name__ for error in errors if error), None)


class Process:
    def __init__(self, shape, journal, seed):
        self.shape = shape
        self.dice = random.Random(seed)
        self.journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        self.consumers = []
        self.put_off = []
        self.changed = threading.Condition()
        self.rounds_over = 0

    def is_slow(self, d):
        number, _, slow = d.message.content.partition(" ")
        return slow and int(number) > self.rounds_over

    def start(self, positions):
        self.consumers.append(Consumer(self, positions))

    def state(self):
        newest = self.consumers[-1]
        return {"generations": newest.generations(), "ended": any(loop.done() for loop in newest.loops)}

    def end_round(self, number):
        with self.changed:
            self.rounds_over = number
            due = self.put_off
            self.put_off = []
            self.changed.notify_all()
        for consumer, d in due:
            consumer.finish([d])

    def fork(self):
        if (pid := os.fork()) == 0:
            try:
                os._exit(not self.consumers[-1].client.list_topics())
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1]

    def stop(self):
        self.consumers[-1].source.stop()

    def wait_for_oldest(self):
        return self.consumers.pop(0).wait()


if __name__ == "__main__":
    logging.getLogger("laichat_client").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*multi-threaded")
    sys.setswitchinterval(1e-5)  # Threads change places more often, which brings out races.
    process = Process(*sys.argv[1:])
    for line in iter(sys.stdin.readline, "\n"):
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(process, name)(*arguments)))
