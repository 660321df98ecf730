"""A healthy team that asks each other, with ``order_by``, while streams end and calls fail at random."""

import contextlib
import random
import threading
import time
from collections import Counter, defaultdict

import pytest

from laichat_client import Agent

from .support.waiting import QUICK, until

NAMES = ["ann", "bob", "cat"]
DEEPEST_TASK = 3


def key_of(d):
    """Messages say who is to handle them, and their key. The key 0 waits for no other."""
    words = d.message.content.split()
    return (int(words[1]) or None) if len(words) == 2 else None


class Member:
    """An agent that records every breach of the schedule's promises."""

    def __init__(self, service, name, workers, seed):
        self.name = name
        self.workers = workers
        self.seed = seed
        self.runs = Counter()
        self.breaches = []
        self._lock = threading.Lock()
        self._working = []
        self._open_questions = 0
        self._last_question = defaultdict(int)
        client = service.client(name, retry=QUICK)
        self.agent = Agent(client, ["ops"], workers=workers, order_by=key_of, attempts=1, reconnect=QUICK, join=True)
        self.agent.on_message(f"^{name} ")(self.answer_question)
        self.agent.on_delegation()(self.handle)

    def answer_question(self, d):
        key = key_of(d)
        with self._lock:
            self._open_questions += 1
            self._check(self._open_questions <= self.workers, "too many open questions")
            self._check(key is None or self._last_question[key] < d.message.sequence, "a question overtook another")
            self._last_question[key] = d.message.sequence
        self.handle(d)
        with self._lock:
            self._open_questions -= 1

    def handle(self, d):
        dice = random.Random(f"{self.seed} {d.message.sequence}")
        self.runs[d.message.id] += 1
        self._work(d, dice)
        if d.message.reply_depth < DEEPEST_TASK and dice.random() < 0.6:
            others = dice.sample([name for name in NAMES if name != self.name], dice.choice([1, 1, 2]))
            answers = d.ask({name: f"{name} {dice.randrange(4)}" for name in others}, timeout=60)
            self._check(None not in answers.values(), "no answer from a healthy team")
            self._work(d, dice)
        d.reply("done")

    def _work(self, d, dice):
        key = key_of(d)
        with self._lock:
            self._check(len(self._working) < self.workers, "more handlers at work than workers")
            self._check(key is None or key not in self._working, "two handlers at work on one key")
            self._working.append(key)
        time.sleep(dice.random() / 200)
        with self._lock:
            self._working.remove(key)

    def _check(self, holds, breach):
        if not holds:
            self.breaches.append(breach)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_team_that_asks_each_other_keeps_every_promise_through_faults(service, request, workers):
    dice = random.Random(workers)
    rounds = 100 if request.config.getoption("--soak") else 4
    team = [Member(service, name, workers, seed=workers) for name in NAMES]
    faults = [
        service.end_streams,
        service.reset,
        lambda: service.fail("AgentPostMessage", "UNAVAILABLE", count=2, after_commit=True),
        lambda: service.fail("History", "INTERNAL"),
    ]
    with contextlib.ExitStack() as running:
        for member in team:
            running.enter_context(member.agent)
        for _ in range(rounds):
            for _ in range(9):
                (last,) = service.say(content=f"{dice.choice(NAMES)} {dice.randrange(4)}")
            posts = service.calls("AgentPostMessage") + dice.randrange(1, 6)
            until(lambda posts=posts: service.calls("AgentPostMessage") >= posts, timeout=60)
            dice.choice(faults)()
        until(lambda: min(map(service.cursor, NAMES)) >= last, timeout=100)
    assert [member.breaches for member in team] == [[], [], []]
    runs = sum((member.runs for member in team), Counter())
    assert len(runs) > 9 * rounds and set(runs.values()) == {1}
