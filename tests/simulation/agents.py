"""An application that is an agent. A message's text says who is to handle it, and its key for ``order_by``."""

import asyncio
import collections
import contextlib
import random

from laichat_client import Agent, Backoff, ChatError

from .scheduler import require, sim
from .world import Application

DEEPEST_TASK = 3
ATTEMPTS = 2


class ModelIsDown(Exception):
    """It is in ``retry_on``."""


class Bug(Exception):
    """It uses up an attempt."""


def key_of(d):
    """The key 0 waits for no other."""
    return int(d.message.content.split()[1]) or None if d.message.content[:3] in ("ann", "bob", "cat") else None


class Member(Application):
    def __init__(self, world, name, *, asks=False, fails=False, is_async=False):
        super().__init__(world, name)
        self.asks = asks
        self.fails = fails
        self.is_async = is_async
        self.workers = self.dice.choice([1, 2, 3])
        self.serves = is_async and self.dice.random() < 0.4
        self.joins = self.dice.random() < 0.4
        self.longest_work = self.dice.choice([0, 0.005, 0.1])
        self.author_id = world.service.participant(name).author_id
        self.shift = None

    def owes(self, message):
        return message.content.startswith(f"{self.name} ") and super().owes(message)

    def live(self, run):
        self.shift = None
        agent = Agent(
            run.client,
            [topic.slug for topic in self.world.service.topics.values()],
            workers=self.workers,
            order_by=key_of,
            attempts=ATTEMPTS,
            retry=Backoff(self.dice.choice([0.01, 0.25]), 0.5),
            retry_on=ModelIsDown,
            join=self.joins,
            **self.options,
        )
        shift = Shift(self, run, agent)
        self.shift = shift
        if run.was_stopped:
            agent.stop()
        try:
            if self.serves:
                asyncio.run(agent.serve())
                sim.current.runs_a_loop = False
            else:
                agent.run()
        except ChatError as error:
            explained = self.is_explained(run, error) or (not shift.began and self.explains_failed_start(run, error))
            require(explained, f"the agent raised {error!r}")
        else:
            require(run.was_stopped, "a failure looks like a stop: the agent just returned")
        require(not shift.running, "the agent returned while a handler was running")
        shift.require_stored()

    def ask_to_stop(self, run):
        if self.shift:
            self.world.errand("stopper", self.shift.agent.stop)


class Shift:
    """What happens during one run of an agent."""

    def __init__(self, member, run, agent):
        self.agent = agent
        self.began = collections.Counter()
        self.running = set()
        self._member = member
        self._world = member.world
        self._run = run
        self._finished = set()
        self._bugs = collections.Counter()
        self._at_work = []
        self._last_question = {}
        self._has_given_up_asking = False
        self._loops = set()
        handler = self.handle_async if member.is_async else self.handle
        agent.on_message(f"^{member.name} ")(handler)
        agent.on_delegation()(handler)
        agent.on_error(self.on_error)

    def handle(self, d):
        with self._attempt(d) as dice:
            with self._working(d, dice) as seconds:
                sim.sleep(seconds)
            if tasks := self._tasks(d, dice):
                with self._asking(dice) as (timeout, answers):
                    answers.update(d.ask(tasks, timeout=timeout))
                with self._working(d, dice) as seconds:
                    sim.sleep(seconds)
            d.reply("done")

    async def handle_async(self, d):
        self._loops.add(asyncio.get_running_loop())
        require(len(self._loops) == 1, "handlers run on two event loops")
        with self._attempt(d) as dice:
            with self._working(d, dice) as seconds:
                await asyncio.sleep(seconds)
            if tasks := self._tasks(d, dice):
                with self._asking(dice) as (timeout, answers):
                    answers.update(await d.aio.ask(tasks, timeout=timeout))
                with self._working(d, dice) as seconds:
                    await asyncio.sleep(seconds)
            await d.aio.reply("done")

    def on_error(self, d, error):
        sim.note(f"on_error gets {d.message.sequence}: {error!r}")
        if self._world.is_calm:
            require(self._bugs[d.message.id] == ATTEMPTS, f"on_error got {error!r} before the attempts were used up")
        d.reply("sorry")
        self._finish(d.message)

    @contextlib.contextmanager
    def _attempt(self, d):
        """Yield dice that fall alike in every attempt at the message."""
        message = d.message
        self._world.advance(f"begins {message.sequence}")
        require(message.id not in self.running, f"two handlers run for {message.sequence}")
        if not self._world.was_restored:
            require(message.id not in self._finished, f"a handler ran again for {message.sequence}")
            self._require_order(d)
        self.began[message.id] += 1
        self.running.add(message.id)
        try:
            yield random.Random(message.id)
        finally:
            self.running.remove(message.id)
        self._finish(message)

    def _require_order(self, d):
        """Only a task may pass the messages that have its key."""
        if key_of(d) is None or d.message.delegation:
            return
        for earlier in self._world.service.logs[d.topic.id]:
            if earlier.sequence < d.message.sequence and earlier.content == d.message.content:
                require(not self._member.owes(earlier), f"{d.message.sequence} overtook {earlier.sequence}")

    def _finish(self, message):
        self._world.advance(f"has handled {message.sequence}")
        self._finished.add(message.id)
        self._member.handled.add(message.id)

    @contextlib.contextmanager
    def _working(self, d, dice):
        """Yield how long to work, and perhaps fail afterwards."""
        key = (d.topic.id, key_of(d) or d.message.id)
        if not self._has_given_up_asking:  # After that, a handler goes on beside those that borrowed its worker.
            require(len(self._at_work) < self._member.workers, "more handlers are at work than there are workers")
            require(key not in self._at_work or self._world.was_restored, "two handlers are at work on one key")
        self._at_work.append(key)
        try:
            yield self._member.longest_work * dice.random()
        finally:
            self._at_work.remove(key)
        error, times = dice.choice([(None, 0), (None, 0), (ModelIsDown, 1), (ModelIsDown, 3), (Bug, 1), (Bug, 9)])
        if self._member.fails and self.began[d.message.id] <= times:
            self._bugs[d.message.id] += error is Bug
            is_counted = not self._run.client_was_closed and not self._world.was_restored
            require(self._bugs[d.message.id] <= ATTEMPTS or not is_counted, "a handler got too many attempts")
            raise error

    def _tasks(self, d, dice):
        others = [other for other in self._world.applications.values() if other is not self._member]
        if not self._member.asks or d.message.reply_depth >= DEEPEST_TASK or dice.random() < 0.4:
            return {}
        chosen = dice.sample(others, min(dice.choice([1, 1, 1, 2]), len(others)))
        return {other.author_id: f"{other.name} {dice.randrange(3)}" for other in chosen}

    @contextlib.contextmanager
    def _asking(self, dice):
        """Yield a timeout, and a dict for the answers."""
        is_hasty = dice.random() < 0.1
        self._has_given_up_asking |= is_hasty
        answers = {}
        yield (0.05 if is_hasty else 1000), answers
        self._world.advance(f"has the answers {[answer and answer.sequence for answer in answers.values()]}")
        require(is_hasty or None not in answers.values(), "an ask got no answer")

    def require_stored(self):
        """After a stop, nothing that was handled may come again, unless an unfinished message precedes it."""
        if not self._world.is_calm or self._run.was_replaced or self._run.client_was_closed:
            return
        for topic_id in self._world.service.topics:
            cursor = self._world.cursor(self._member, topic_id)
            for message in self._world.service.messages_after(topic_id, cursor)[:1]:
                require(message.id not in self._finished, f"the agent ended before {message.sequence} was stored")
