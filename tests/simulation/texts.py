"""Agents whose answers are too long for the server, and which post progress notes meanwhile."""

import collections
import itertools
import re

from laichat_client import ChatError, whole_texts

from .agents import Member, Shift
from .network import MAX_CONTENT
from .private import as_message
from .scheduler import require
from .world import new_client

_LAST_PART = re.compile(r"⟦(\d+)/\1⟧")


class Texts:
    """Every answer that anybody has written. Each attempt writes its own, as a model does."""

    def __init__(self, world, *, long_and_alike=False):
        self._world = world
        self._shared_lengths = [0, MAX_CONTENT // 12]
        self._own_lengths = [0, 1, MAX_CONTENT // 10, MAX_CONTENT // 5]
        if long_and_alike:  # Writers then share a head, and compete for each later part.
            self._shared_lengths = [MAX_CONTENT // 12]
            self._own_lengths = [MAX_CONTENT // 5, MAX_CONTENT // 3]
        self._written = collections.defaultdict(set)
        self._numbers = itertools.count()

    def write(self, question):
        """Answers often begin alike, and sometimes are alike."""
        dice = self._world.dice
        shared = "the same words " * dice.choice(self._shared_lengths)
        own = f"attempt {next(self._numbers)} " * dice.choice(self._own_lengths)
        text = f"answer {question.sequence}: {shared}{own}the end"
        self._written[question.id].add(text)
        return text

    def answer_as_a_replica(self, agent, stored_question):
        question = as_message(stored_question)

        def reply():
            with new_client(agent) as client:
                try:
                    self.require_whole(client.reply(question, self.write(question)).message, "reply()")
                except ChatError as error:
                    require(not self._world.is_calm, f"reply() raised {error!r}")

        self._world.errand("replica", reply)

    def require_whole(self, text, reader):
        if not self._world.was_restored:
            is_whole = text.content in self._written[text.reply_to_message_id]
            require(is_whole, f"{reader} got a text that nobody wrote: {text.content[:40]!r}")

    def answered(self):
        """Count the finished answers to each message. This reads the marks itself, and so does not trust the SDK."""
        messages = self._world.service.messages
        counts = collections.Counter()
        for message in messages.values():
            if _LAST_PART.match(message.content):
                counts[messages[message.reply_to_message_id].reply_to_message_id] += 1
            elif message.content.startswith("answer "):
                counts[message.reply_to_message_id] += 1
        return counts

    def stored(self):
        """Return the finished answers, joined."""
        logs = self._world.service.logs.values()
        texts = [text for log in logs for text in whole_texts(map(as_message, log))]
        return [text for text in texts if text.content.startswith("answer ")]

    def require_one_each(self):
        answers = self.stored()
        for answer in answers:
            self.require_whole(answer, "a reader of the history")
        counts = collections.Counter(answer.reply_to_message_id for answer in answers)
        require(max(counts.values(), default=1) == 1, "two texts were finished for one message")
        if not self._world.was_restored:
            require(counts == self.answered(), "a last part finishes no text")
            for application in self._world.applications.values():
                application.require_complete(answers)


class WriterShift(Shift):
    def register(self, handler):
        member = self.member
        self.agent.on_message(f"^{member.name} ", skip_answered=member.skips_answered)(handler)
        self.agent.on_delegation(skip_answered=member.skips_answered)(handler)
        self.agent.on_message(include_agents=True, when=lambda d: d.message.reply_to_message_id)(self.overhear)
        self._overheard = set()

    def overhear(self, d):
        message = d.message
        if message.delegation:
            return
        if not self.world.was_restored:
            require(message.id not in self._overheard, f"a handler got the text {message.sequence} twice")
        self._overheard.add(message.id)
        require("⏳" not in message.content, "a note reached a handler")
        self.member.texts.require_whole(message, "a handler")
        self.member.overheard.add(message.id)
        self.world.advance(f"overhears {message.sequence}")

    def notes(self, dice):
        return ["thinking", "still thinking"][: dice.randrange(3)]

    def answer(self, d):
        return self.member.texts.write(d.message)

    def check_answer(self, answer):
        self.member.texts.require_whole(answer, "ask() or reply()")


class Writer(Member):
    shift_class = WriterShift

    def __init__(self, world, name, texts, **options):
        super().__init__(world, name, **options)
        self.texts = texts
        self.skips_answered = self.dice.random() < 0.5
        self.overheard = set()

    def owes(self, message):
        if not super().owes(message):
            return False
        # After a restore, the answer for which a message was skipped may be gone.
        return not (self.skips_answered and (self.world.was_restored or message.id in self.texts.answered()))

    def second_writer(self):
        """Another replica has a question in hand too, and answers it with its own text."""
        questions = [message for message in self.world.service.messages.values() if self.is_for_me(message)]
        if questions:
            self.texts.answer_as_a_replica(self.name, self.dice.choice(questions[-3:]))

    def require_complete(self, answers):
        answered = {answer.reply_to_message_id for answer in answers}
        for message in self.world.service.messages.values():
            require(message.id in answered or not self.is_for_me(message), f"{message.sequence} has no finished answer")
        for answer in answers:
            is_own = answer.author_id == self.author_id
            require(is_own or answer.id in self.overheard, f"no handler of {self.name} got the text {answer.sequence}")
