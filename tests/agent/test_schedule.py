"""The agent's schedule without threads: under seeded random events, and on a clock of the test's."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from laichat_client._agent.arrival import Arrival
from laichat_client._agent.retry_throttle import RetryThrottle
from laichat_client._agent.schedule import Schedule
from laichat_client._agent.slots import Slots


class World:
    """One topic's stream, and handlers that ask, resume, fail and finish as they are told."""

    def __init__(self, seed, workers=None):
        self.dice = random.Random(seed)
        self.workers = workers or self.dice.choice([1, 2, 4])
        self.slots = Slots(self.workers)
        self.schedule = Schedule(self.slots, self.is_pending)
        self.throttles = [None, RetryThrottle(1), RetryThrottle(1)]
        self.now = 0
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
        self.now += 0.5
        needs_a_thread = self.schedule.needs_a_thread
        job = self.schedule.start(self.now)
        if not job:
            assert (self.schedule.next_due(self.now) or math.inf) > self.now, "a worker would spin"
            return
        assert needs_a_thread, "no worker would have been woken for this job"
        message = job.delivery.message
        assert self.is_pending(job.delivery)
        assert job.arrival.arrived_at == self.first_arrivals[message.id], "a job was dropped before its replay"
        if not message.is_task:
            assert not [other for other in self.asking if other.delivery.message.key == message.key]
            assert message is next(one for one in self.unfinished if one.key == message.key)
        else:
            alike = (message.key, True, message.reply_depth)
            assert message is next(one for one in self.unfinished if (one.key, one.is_task, one.reply_depth) == alike)
        self.working.append(job)

    def ask(self):
        if job := self.pick(self.working):
            self.working.remove(job)
            self.asking.append(job)
            self.slots.lend(job, job.id)

    def resume(self):
        job = self.pick(self.asking)
        if job and self.slots.reclaim(job, job.id):
            self.slots.resume(job, job.id)
            self.asking.remove(job)
            self.working.append(job)

    def fail(self):
        if job := self.pick(self.working):
            self.working.remove(job)
            self.schedule.postpone(job, self.now + self.dice.random(), self.dice.choice(self.throttles))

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
        assert len(set(keys)) == len(keys) <= self.workers
        questions = [job for job in self.working + self.asking if not job.delivery.message.is_task]
        assert len(questions) <= self.workers


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_workers_and_order_are_kept_and_every_message_is_finished_once(first_seed):
    for seed in range(first_seed, first_seed + 100):
        world = World(seed)
        events = [world.say, world.deliver, world.start, world.ask, world.resume, world.fail, world.finish]
        for event in world.dice.choices([*events, world.reconnect], [4, 10, 10, 5, 4, 2, 4, 1], k=300):
            event()
            world.check()
        for _ in range(5 * world.said + 20):
            for event in (world.deliver, world.start, world.resume, world.finish):
                event()
                world.check()
        assert world.finished == dict.fromkeys(range(1, world.said + 1), 1), seed


@pytest.mark.parametrize("groups", [1, 2000])
def test_looking_for_a_borrower_does_not_walk_through_a_backlog(monkeypatch, groups):
    world = World(seed=0, workers=2)
    for number in range(2000):
        task = SimpleNamespace(id=number, topic_id="ops", reply_depth=1, key=number % groups, is_task=True)
        world.unfinished.append(task)
        world.admit(task)
    for _ in range(2):
        world.start()
        world.ask()
    monkeypatch.setattr(world.slots, "slot_to_borrow", lambda task: pytest.fail("no task can borrow"))
    assert world.asking and world.schedule.start(now=0.0) is None


class Outage:
    """Messages that have all failed once on one handler's model, and a worker whose attempts take no time."""

    def __init__(self, count, workers=1, **message):
        self.slots = Slots(workers)
        self.generation = 1
        self.schedule = Schedule(self.slots, lambda delivery: delivery.generation == self.generation)
        self.throttle = RetryThrottle(0.5)
        self.now = 0.0
        self.failures = Counter()
        for number in range(count):
            self.admit(number, **message)
        for job in iter(lambda: self.schedule.start(0.0), None):
            self.fail(job)

    def admit(self, number, *, is_task=False):
        message = SimpleNamespace(id=number, topic_id="ops", reply_depth=0)
        delivery = SimpleNamespace(message=message, generation=self.generation)
        self.schedule.admit(Arrival(delivery, self.generation, 0.0, 0.0, number, is_task))

    def fail(self, job):
        self.failures[job.id] += 1
        self.schedule.postpone(job, self.now + min(0.25 * 2 ** self.failures[job.id], 10), self.throttle)

    def run(self, seconds, succeeds=lambda number: False):
        """Return the messages that were tried."""
        end = self.now + seconds
        tried = []
        while self.now < end:
            if job := self.schedule.start(self.now):
                tried.append(job.id)
                self.schedule.finish(job) if succeeds(job.id) else self.fail(job)
            else:
                self.now = min(self.schedule.next_due(self.now) or end, end)
        return tried


def test_a_model_that_is_down_gets_one_retry_in_each_interval():
    assert len(Outage(1000).run(60.25)) == 120


def test_the_newest_message_and_the_one_that_has_waited_longest_take_turns():
    assert Outage(10).run(2.25) == [9, 0, 9, 1]


def test_a_backlog_clears_at_the_first_retry_after_the_model_is_back():
    outage = Outage(1000)
    outage.run(1.25)
    assert sorted(outage.run(1, succeeds=lambda number: True)) == list(range(1000))


def test_credit_from_one_recovery_is_soon_gone_in_the_next_outage():
    outage = Outage(1000)
    assert len(outage.run(0.75, succeeds=lambda number: number >= 750 or number < 250)) < 500 + 15


def test_a_model_that_allows_five_calls_a_second_is_used_and_not_flooded():
    outage = Outage(1000)
    calls = Counter()

    def is_allowed(number):
        calls[int(outage.now)] += 1
        return calls[int(outage.now)] <= 5

    outage.run(60, is_allowed)
    assert max(calls.values()) <= 15
    assert sum(min(count, 5) for count in calls.values()) >= 5 * 58


def test_first_attempts_that_succeed_open_no_throttle():
    outage = Outage(100)
    outage.run(1.25)
    for number in range(100, 200):
        outage.admit(number)
    assert outage.run(0.1, succeeds=lambda number: number >= 100) == list(range(100, 200))


def test_retries_take_turns_with_new_messages():
    outage = Outage(100)
    outage.now = 1
    for number in range(100, 200):
        outage.admit(number)
    tried = outage.run(0.1, succeeds=lambda number: True)
    assert [number < 100 for number in tried] == [False, True] * 100


def test_retries_do_not_pile_up_behind_the_throttle_while_the_workers_are_busy():
    outage = Outage(100)
    outage.admit(100)
    slow = outage.schedule.start(0.0)
    assert not any(outage.schedule.start(now) for now in range(60))
    outage.now = 60
    outage.schedule.finish(slow)
    assert len(outage.run(0.25)) == 1


def test_a_reconnect_neither_opens_the_throttle_nor_loses_what_waits_there():
    outage = Outage(100)
    outage.generation += 1
    assert outage.run(5) == []
    for number in range(100):
        outage.admit(number)
    assert len(outage.run(0.75)) == 2
    assert len(outage.run(10, succeeds=lambda number: True)) == 100


def test_a_task_at_the_throttle_borrows_the_slot_of_an_asker_at_the_throttles_pace():
    outage = Outage(100, is_task=True)
    outage.admit(100)
    outage.slots.lend(outage.schedule.start(0.0), "ask")
    assert len(outage.run(5.25)) == 10
