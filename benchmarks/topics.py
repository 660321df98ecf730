"""Many topics at once: rates, the cost of a message, and the return after a reset."""

import queue
import threading
import time
from contextlib import contextmanager
from functools import partial

from laichat_client import Agent

from . import loops
from .rows import HEADLINES, RESOURCES, Row

MANY = 1000


def group(stage):
    backlogs = stage.backlogs(3000, topics=10)

    def consume():
        with stage.client() as client:
            sub = client.subscribe_many(one.topic for one in backlogs)
            loops.sdk_loop(sub, sum(one.count for one in backlogs))

    ours = partial(stage.rate, backlogs, consume, acknowledged=True)
    stub = partial(loops.stub_backlogs, stage, backlogs)
    baseline = "stub on ten threads"
    yield Row("subscribe_many, ten topics", ours, baseline, stub, 2.4, rounds=3, place=HEADLINES)
    yield Row(
        "Ten subscriptions on ten threads", partial(loops.sdk_backlogs, stage, backlogs), baseline, stub, rounds=3
    )


@contextmanager
def _group(client, topics):
    """Yield a function that handles so many messages."""
    with client.subscribe_many(topics) as sub:
        yield partial(loops.sdk_loop, sub)


@contextmanager
def _agent(client, topics):
    handled = queue.SimpleQueue()
    agent = Agent(client, topics)
    agent.on_message()(lambda d: handled.put(None))

    def wait_for(count):
        for _ in range(count):
            handled.get(timeout=120)

    with agent:
        yield wait_for


def _burst_cost(stage, consumer, topic_count):
    """Return the microseconds of this process's processor time for each message."""
    topics = [stage.topic() for _ in range(topic_count)]
    each = max(stage.scaled(50_000) // topic_count, 1)
    with stage.client() as client, consumer(client, topics) as handle:
        sender = threading.Thread(target=lambda: [stage.peer.say(topic, each) for topic in topics])
        began = time.process_time()
        sender.start()
        handle(each * topic_count)
        spent = time.process_time() - began
        sender.join()
    return 1e6 * spent / (each * topic_count)


def _seconds_to_recover(stage, topic_count):
    """From the reset of every connection until each topic has delivered a new message."""
    topics = [stage.topic() for _ in range(topic_count)]
    with stage.client() as client, client.subscribe_many(topics) as sub:
        began = time.perf_counter()
        stage.peer.reset()
        for topic in topics:
            stage.peer.say(topic)
        silent = set(topics)
        while silent:
            d = sub.get(timeout=120)
            silent.discard(d.message.topic_id)
            sub.mark_processed(d)
        return time.perf_counter() - began


def topics(stage):
    many = round(stage.shortened(MANY))
    ours = partial(_seconds_to_recover, stage, many)
    yield Row("1,000 topics deliver again after a reset", ours, target=5, unit="s", rounds=3, place=RESOURCES)
    for name, consumer in [("a group", _group), ("Agent", _agent)]:
        cost = partial(_burst_cost, stage, consumer)
        name = f"CPU a message over 1,000 topics, {name}"
        yield Row(name, partial(cost, many), "over ten", partial(cost, 10), unit="µs", rounds=1)
