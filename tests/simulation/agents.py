"""An application that is an agent. A message's text says who is to handle it, and its key for ``order_by``."""

import asyncio
import collections
import contextlib
import random

from laichat_client import ALL_TOPICS, Agent, Backoff, ChatError, HandlerError

from .scheduler import require, sim
from .world import PATIENT, Application, since

DEEPEST_TASK = 3
ATTEMPTS = 2


class ModelIsDown(Exception):
    """It is in ``retry_on``."""


class Bug(Exception):
    """It uses up an attempt."""


def key_of(d):
    """The key 0 waits for no other."""
    return int(d.message.content.split()[1]) or None if d.message.content[:3] in ("ann", "bob", "cat") else None


class Shift:
    """What happens during one run of an agent."""

    def __init__(self, member, run, agent):
        self.agent = agent
        self.has_begun = False
        self.running = set()
        self.has_given_up = False
        self.was_hurried = False
        self._task = None
        self._stops = 0
        self._may_be_cancelled = member.is_async and member.dice.random() < 0.5
        self.member = member
        self.world = member.world
        self._run = run
        self._finished = set()
        self._bugs = collections.Counter()
        self._at_work = []
        self._changed_at = 0.0  # When a handler last ended, or began to ask.
        self._has_given_up_asking = False
        self._is_outlasting = False
        self._loops = set()
        self.register(self.handle_async if member.is_async else self.handle)
        if member.has_on_error:
            agent.on_error(self.on_error)

    # A subclass replaces these to say more.

    def register(self, handler):
        self.agent.on_message(f"^{self.member.name} ")(handler)
        self.agent.on_delegation()(handler)

    def notes(self, dice):
        return []

    def answer(self, d):
        return "done"

    def check_answer(self, answer):
        require(answer.content in ("done", "sorry"), f"{answer.content!r} was taken for the answer")

    # Running

    def run(self):
        self.agent.run()

    def run_in_background(self):
        with self.agent:
            while self.agent.health().running and not self._run.was_stopped:
                sim.sleep(0.3)

    def serve(self):
        async def main():
            self._task = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self.agent.serve()

        try:
            asyncio.run(main())
        finally:
            self._task = None
            sim.current.runs_a_loop = False

    def stop(self):
        """Cancelling ``serve`` is a stop too. If the agent is stopping already, it abandons the handlers."""
        self.was_hurried |= self._may_be_cancelled and self._stops > 0
        self._stops += 1
        if self._task and self._may_be_cancelled:
            self.was_hurried |= self._run.client_was_closed or self._run.was_replaced
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        else:
            self.agent.stop()
            self._run.note_stop()

    def handle(self, d):
        with self._attempt(d) as dice:
            for note in self.notes(dice):
                d.progress(note)
            with self._working(d, dice) as seconds:
                sim.sleep(seconds)
                self._outlast_the_others(d)
            if tasks := self._tasks(d, dice):
                with self._asking(dice) as (timeout, answers):
                    answers.update(d.ask(tasks, timeout=timeout))
                with self._working(d, dice) as seconds:
                    sim.sleep(seconds)
            self.check_answer(d.reply(self.answer(d)).message)

    async def handle_async(self, d):
        self._loops.add(asyncio.get_running_loop())
        require(len(self._loops) == 1, "handlers run on two event loops")
        with self._attempt(d) as dice:
            for note in self.notes(dice):
                await d.aio.progress(note)
            with self._working(d, dice) as seconds:
                await asyncio.sleep(seconds)
            if tasks := self._tasks(d, dice):
                with self._asking(dice) as (timeout, answers):
                    answers.update(await d.aio.ask(tasks, timeout=timeout))
                with self._working(d, dice) as seconds:
                    await asyncio.sleep(seconds)
            self.check_answer((await d.aio.reply(self.answer(d))).message)

    def on_error(self, d, error):
        sim.note(f"on_error gets {d.message.sequence}: {error!r}")
        if self.world.is_calm:
            require(self._bugs[d.message.id] == ATTEMPTS, f"on_error got {error!r} before the attempts were used up")
        d.reply("sorry")
        self._finish(d.message)

    @contextlib.contextmanager
    def _attempt(self, d):
        """Yield dice that fall alike in every attempt at the message."""
        message = d.message
        self.world.advance(f"begins {message.sequence}")
        require(since(self._run.stopped_at) < 0.001, "a handler began after the stop")
        require(message.id not in self.running, f"two handlers run for {message.sequence}")
        if not self.world.was_restored:
            require(message.id not in self._finished, f"a handler ran again for {message.sequence}")
            self._require_order(d)
        self.has_begun = True
        self.member.attempts[message.id] += 1
        self.running.add(message.id)
        try:
            yield random.Random(message.id)
        finally:
            self.running.remove(message.id)
            self._changed_at = sim.now
        self._finish(message)

    def _require_order(self, d):
        """Only a task may pass the messages that have its key, and it passes no task of its own depth."""
        message = d.message
        for earlier in self.world.service.logs[d.topic.id]:
            if key_of(d) and earlier.sequence < message.sequence and earlier.content == message.content:
                may_pass = message.delegation and earlier.reply_depth != message.reply_depth
                require(may_pass or not self.member.owes(earlier), f"{message.sequence} overtook {earlier.sequence}")

    def _finish(self, message):
        self.world.advance(f"has handled {message.sequence}")
        self._finished.add(message.id)
        self.member.handled.add(message.id)

    @contextlib.contextmanager
    def _working(self, d, dice):
        """Yield how long to work, and perhaps fail afterwards."""
        key = (d.topic.id, key_of(d) or d.message.id)
        if not self._has_given_up_asking:  # After that, a handler goes on beside those that borrowed its worker.
            require(len(self._at_work) < self.member.workers, "more handlers are at work than there are workers")
            require(key not in self._at_work or self.world.was_restored, "two handlers are at work on one key")
        self._at_work.append(key)
        try:
            yield self.member.longest_work * dice.random()
        finally:
            self._at_work.remove(key)
        error, times = dice.choice([(None, 0), (None, 0), (ModelIsDown, 1), (ModelIsDown, 3), (Bug, 1), (Bug, 3)])
        if self.member.fails and self.member.attempts[d.message.id] <= times:
            self._bugs[d.message.id] += error is Bug
            self.has_given_up |= self._bugs[d.message.id] == ATTEMPTS and not self.member.has_on_error
            is_counted = not self._run.client_was_closed and not self.world.was_restored
            require(self._bugs[d.message.id] <= ATTEMPTS or not is_counted, "a handler got too many attempts")
            raise error

    def _outlast_the_others(self, d):
        """Now and then, work until every other message is handled, which the other workers must manage alone."""
        world = self.world
        if self.member.workers == 1 or key_of(d) or d.message.delegation or self._is_outlasting:
            return

        own_id = d.message.id

        def is_last():
            others = (message for message in world.service.messages.values() if message.id != own_id)
            return self._is_ending() or not world.is_calm or not any(map(self.member.owes, others))

        if world.dice.random() < 0.5:
            self._is_outlasting = True
            sim.until(is_last, PATIENT)
            self._is_outlasting = False

    def _is_ending(self):
        return self._run.was_replaced or self._run.was_stopped or self.has_given_up

    def _tasks(self, d, dice):
        others = [other for other in self.world.applications.values() if other is not self.member]
        if not self.member.asks or d.message.reply_depth >= DEEPEST_TASK or dice.random() < 0.4:
            return {}
        chosen = dice.sample(others, min(dice.choice([1, 1, 1, 2]), len(others)))
        return {other.author_id: f"{other.name} {dice.randrange(3)}" for other in chosen}

    @contextlib.contextmanager
    def _asking(self, dice):
        """Yield a timeout, and a dict for the answers."""
        is_hasty = dice.random() < 0.1
        answers = {}
        self._changed_at = sim.now
        began = sim.now
        yield (0.05 if is_hasty else 1000), answers
        self._has_given_up_asking |= is_hasty and sim.now - began >= 0.05
        self.world.advance(f"has the answers {[answer and answer.sequence for answer in answers.values()]}")
        for answer in filter(None, answers.values()):
            self.check_answer(answer)
        if is_hasty:
            return
        require(None not in answers.values(), "an ask got no answer")
        if self.world.is_calm and not self._is_ending():
            # After its last answer, an ask waits only for the handlers that have borrowed its worker.
            answered_at = sim.now - min(answer.age for answer in answers.values())
            require(since(max(answered_at, self._changed_at)) < 0.6, "an ask was slow to notice its answer")

    def require_stored(self):
        """After a stop, nothing that was handled may come again, unless an unfinished message precedes it."""
        if not self.world.is_calm or self._run.was_replaced or self._run.client_was_closed:
            return
        for topic_id in self.world.service.topics:
            cursor = self.world.cursor(self.member, topic_id)
            for message in self.world.service.messages_after(topic_id, cursor)[:1]:
                require(message.id not in self._finished, f"the agent ended before {message.sequence} was stored")


class Member(Application):
    shift_class = Shift

    def __init__(self, world, name, *, asks=False, fails=False, is_async=False, all_topics=False):
        super().__init__(world, name)
        self.asks = asks
        self.fails = fails
        self.is_async = is_async
        self.all_topics = all_topics
        self.workers = self.dice.choice([1, 2, 3])
        self.drain_timeout = self.dice.choice([None, None, None, 0.01])
        self.has_on_error = self.dice.random() < 0.7
        self.joins = all_topics or self.dice.random() < 0.4
        self.longest_work = self.dice.choice([0, 0.005, 0.1])
        self.author_id = world.service.participant(name).author_id
        self.attempts = collections.Counter()
        self.shift = None

    def is_for_me(self, message):
        return message.content.startswith(f"{self.name} ")

    def owes(self, message):
        return self.is_for_me(message) and super().owes(message)

    def live(self, run):
        self.shift = None
        agent = Agent(
            run.client,
            ALL_TOPICS if self.all_topics else [topic.slug for topic in self.world.service.topics.values()],
            workers=self.workers,
            order_by=key_of,
            attempts=ATTEMPTS,
            retry=Backoff(self.dice.choice([0.01, 0.25]), 0.5),
            retry_on=ModelIsDown,
            join=self.joins,
            drain_timeout=self.drain_timeout,
            **self.options,
        )
        shift = self.shift_class(self, run, agent)
        self.shift = shift
        if run.was_stopped:
            agent.stop()
        try:
            if self.is_async and self.dice.random() < 0.4:
                shift.serve()
            else:
                self.dice.choice([shift.run, shift.run, shift.run_in_background])()
        except HandlerError as error:
            may_give_up = shift.has_given_up or not self.world.is_calm
            require(may_give_up and not self.has_on_error, f"the agent raised {error!r}")
        except ChatError as error:
            explains = self.is_explained if shift.has_begun else self.explains_failed_start
            require(explains(run, error), f"the agent raised {error!r}")
        else:
            require(run.was_stopped, "a failure looks like a stop: the agent just returned")
        if self.drain_timeout is None and not shift.was_hurried:
            require(not shift.running, "the agent returned while a handler was running")
            shift.require_stored()
        if self.world.is_calm:
            require(since(run.stopped_at) < 1.5, "the agent was slow to stop")

    def ask_to_stop(self, run):
        if self.shift:
            self.world.errand("stopper", self.shift.stop)

    def look(self):
        if self.shift:
            self.world.errand("monitor", self.shift.agent.health)
