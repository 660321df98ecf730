"""A thousand messages that wait on ``retry_on``, while their model is down, limited or back."""

import functools
import queue
import threading
import time
from collections import Counter
from functools import partial

from laichat_client import Agent
from tests.support.waiting import until

from .rows import RESOURCES, Row

_MESSAGES = 1000
_ALLOWANCE = 5
# By now, a message that had been retried after each of its pauses would have the longest pause.
_OUTAGE_SECONDS = 15
_LIMITED_SECONDS = 10


class _Model:
    """A handler whose model allows so many calls in each second, and refuses the rest."""

    def __init__(self):
        self.allowance = 0
        self.calls = 0
        self.answers = 0
        self._lock = threading.Lock()
        self._answers_by_second = Counter()

    def __call__(self, d):
        time.sleep(0.005)
        second = int(time.perf_counter())
        with self._lock:
            self.calls += 1
            if self._answers_by_second[second] >= self.allowance:
                raise ConnectionError
            self._answers_by_second[second] += 1
            self.answers += 1

    def rates(self, seconds):
        """Return the calls and the answers a second over the coming seconds."""
        calls, answers = self.calls, self.answers
        time.sleep(seconds)
        return (self.calls - calls) / seconds, (self.answers - answers) / seconds


def _outage(stage, *, then_limited):
    """Return the figures of one outage by name. It ends in a rate limit, or else in a full recovery."""
    topic = stage.topic()
    count = stage.scaled(_MESSAGES)
    model = _Model()
    pinged_at = queue.SimpleQueue()
    with stage.client() as client:
        agent = Agent(client, [topic], workers=8, retry_on=ConnectionError)
        agent.on_message("ping")(lambda d: pinged_at.put(time.perf_counter()))
        agent.on_message()(model)
        with agent:
            stage.peer.say(topic, count)
            until(lambda: agent.health().failed >= count)  # First attempts are not held back.
            if then_limited:
                model.allowance = _ALLOWANCE
                calls, answers = model.rates(stage.shortened(_LIMITED_SECONDS))
                return {"calls": calls, "unused": max(100 - 100 * answers / _ALLOWANCE, 0)}

            calls, _ = model.rates(stage.shortened(_OUTAGE_SECONDS))
            began = time.perf_counter()
            stage.peer.say(topic, content="ping")
            delay = pinged_at.get(timeout=60) - began

            began = time.perf_counter()
            model.allowance = count
            until(lambda: model.answers == count, timeout=120)
            return {"calls": calls, "delay": 1000 * delay, "recovery": time.perf_counter() - began}


def retries(stage):
    down = functools.cache(partial(_outage, stage, then_limited=False))
    limited = functools.cache(partial(_outage, stage, then_limited=True))
    once = partial(Row, rounds=1, place=RESOURCES)
    name = "1,000 on retry_on, the model is down"
    yield once(name, lambda: down()["calls"], target=5, unit="calls a second")
    yield once(name, lambda: down()["delay"], target=100, unit="ms until another handler runs")
    yield once("1,000 on retry_on, the model is back", lambda: down()["recovery"], target=15, unit="s to finish")
    name = f"1,000 on retry_on, {_ALLOWANCE} calls a second allowed"
    yield once(name, lambda: limited()["calls"], target=25, unit="calls a second")
    yield once(name, lambda: limited()["unused"], target=50, unit="% of the allowance unused")
