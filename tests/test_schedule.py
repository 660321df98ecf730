"""The agent's schedule under seeded random events, without threads."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from laichat_client._agent.arrival import Arrival
from laichat_client._agent.schedule import Schedule


class World:
    """One topic's stream, and handlers that ask, resume, fail and finish as they are told."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.places = self.dice.choice([1, 2, 4])
        self.schedule = Schedule(self.places, self.is_pending)
        self.generation = 1
        self.said = 0
        self.unfinished = []
        self.delivered = set()
        self.finished = Counter()
        self.first_arrivals = {}
        self.working = []
        self.asking = []

    def is_pending(self, delivery):
        return delivery.generation == self.generation and delivery.message in self.unfinished

    def say(self):
        self.said += 1
        dice = self.dice
        message = SimpleNamespace(id=self.said, topic_id="ops", reply_depth=dice.randrange(4))
        message.key = dice.randrange(3)
        message.is_task = dice.random() < 0.5
        self.unfinished.append(message)

    def deliver(self):
        for message in self.unfinished:
            if message.id not in self.delivered:
                self.delivered.add(message.id)
                self.admit(message)
                return

    def admit(self, message):
        delivery = SimpleNamespace(message=message, generation=self.generation)
        self.first_arrivals.setdefault(message.id, self.generation)
        # The generation stands in for the time of arrival.
        self.schedule.admit(Arrival(delivery, self.generation, self.generation, 0.0, message.key, message.is_task))

    def reconnect(self):
        """A rival may have finished the oldest message meanwhile."""
        self.generation += 1
        self.delivered = set()
        started = [job.delivery.message for job in self.working + self.asking]
        if self.unfinished and self.unfinished[0] not in started and self.dice.random() < 0.5:
            self.finished[self.unfinished.pop(0).id] += 1

    def start(self):
        job = self.schedule.start(now=0.0)
        if not job:
            return
        message = job.delivery.message
        assert self.is_pending(job.delivery)
        assert job.latest.arrived_at == self.first_arrivals[message.id], "a job was dropped before its replay"
        if not message.is_task:
            assert not [other for other in self.asking if other.delivery.message.key == message.key]
            assert message is next(one for one in self.unfinished if one.key == message.key)
        self.working.append(job)

    def ask(self):
        if job := self.pick(self.working):
            self.working.remove(job)
            self.asking.append(job)
            self.schedule.lend(job, "ask")

    def resume(self):
        job = self.pick(self.asking)
        if job and self.schedule.reclaim(job, "ask"):
            self.schedule.resume(job, "ask")
            self.asking.remove(job)
            self.working.append(job)

    def fail(self):
        if job := self.pick(self.working):
            self.working.remove(job)
            self.schedule.postpone(job, until=0.0)

    def finish(self):
        if job := self.pick(self.working):
            self.working.remove(job)
            self.unfinished.remove(job.delivery.message)
            self.finished[job.id] += 1
            self.schedule.finish(job)
            if self.dice.random() < 0.3:
                self.admit(job.delivery.message)  # Its replay was taken just before the mark.

    def pick(self, jobs):
        return self.dice.choice(jobs) if jobs else None

    def check(self):
        keys = [job.delivery.message.key for job in self.working]
        assert len(set(keys)) == len(keys) <= self.places
        questions = [job for job in self.working + self.asking if not job.delivery.message.is_task]
        assert len(questions) <= self.places


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_workers_and_order_are_kept_and_every_message_is_finished_once(first_seed):
    for seed in range(first_seed, first_seed + 100):
        world = World(seed)
        events = [world.say, world.deliver, world.start, world.ask, world.resume, world.fail, world.finish]
        for event in world.dice.choices([*events, world.reconnect], [4, 10, 10, 5, 4, 2, 4, 1], k=300):
            event()
            world.check()
        for _ in range(3 * world.said + 20):
            for event in (world.deliver, world.start, world.resume, world.finish):
                event()
                world.check()
        assert world.finished == dict.fromkeys(range(1, world.said + 1), 1), seed


@pytest.mark.parametrize("lines", [1, 2000])
def test_looking_for_a_borrower_does_not_walk_through_a_backlog(monkeypatch, lines):
    world = World(seed=0)
    world.schedule = Schedule(2, world.is_pending)
    for number in range(2000):
        task = SimpleNamespace(id=number, topic_id="ops", reply_depth=1, key=number % lines, is_task=True)
        world.unfinished.append(task)
        world.admit(task)
    for _ in range(2):
        world.start()
        world.ask()
    monkeypatch.setattr(world.schedule, "_place_for", lambda task, depth: pytest.fail("no task can borrow"))
    assert world.asking and world.schedule.start(now=0.0) is None
