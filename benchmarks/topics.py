"""Many topics at once: rates, the cost of a message, and what the topics themselves take."""

import itertools
import os
import resource
import threading
import time
from contextlib import contextmanager
from functools import partial

from laichat_client import Agent, Client

from . import loops
from .comparison import Comparison
from .stage import TOKEN, Stage, in_fresh_process, resident_mib

BURST = 100_000


def _allow_descriptors():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))


@contextmanager
def _group(client, topics):
    """Yield a function that handles so many messages."""
    with client.subscribe_many(topics) as sub:
        yield partial(loops.sdk_loop, sub)


@contextmanager
def _agent(client, topics):
    agent, handled, goal, reached = Agent(client, topics), itertools.count(1), [0], threading.Event()
    agent.on_message()(lambda d: next(handled) == goal[0] and reached.set())

    def wait_for(count):
        goal[0] += count
        assert reached.wait(120)
        reached.clear()

    with agent:
        yield wait_for


def _burst_cost(stage, consumer, count):
    """Microseconds of this process's processor time for each message."""
    with stage.client() as client:
        topics = [client.get_topic(stage.topic()) for _ in range(count)]
        with consumer(client, topics) as handle:
            sender = threading.Thread(target=lambda: [stage.server.say(t.id, BURST // count) for t in topics])
            began = time.process_time()
            sender.start()
            handle(BURST)
            spent = time.process_time() - began
            sender.join()
    return 1e6 * spent / BURST


def _lone_cost(stage, count, messages=300, every=0.005):
    with stage.client() as client:
        topics = [client.get_topic(stage.topic()) for _ in range(count)]
        with _group(client, topics) as handle:
            began = time.process_time()
            time.sleep(messages * every)
            idle_rate = (time.process_time() - began) / (messages * every)
            stage.server.drip(topics[0].id, messages, every=every)
            began, wall = time.process_time(), time.perf_counter()
            handle(messages)
            return 1e6 * (time.process_time() - began - idle_rate * (time.perf_counter() - wall)) / messages


def _footprint(address, ids):
    """Return the seconds to open and to close, the share of a core when idle, and the threads and descriptors."""

    def usage():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident_mib()

    with Client(address, TOKEN, insecure=True) as client:
        topics = list(map(client.get_topic, ids))
        before, began = usage(), time.perf_counter()
        sub = client.subscribe_many(topics)
        opened, cpu = time.perf_counter() - began, time.process_time()
        time.sleep(16)  # A whole round of probes.
        idle = 100 * (time.process_time() - cpu) / 16
        grown, began = [now - then for now, then in zip(usage(), before, strict=True)], time.perf_counter()
        sub.close()
        return opened, time.perf_counter() - began, idle, *grown


def _stalled_growth(address, ids):
    before = resident_mib()
    with Client(address, TOKEN, insecure=True) as client, client.subscribe_many(ids):
        time.sleep(3)
        return resident_mib() - before


def many_topics(peer):
    _allow_descriptors()
    with Stage(peer) as stage:
        ten = [stage.backlog(8000) for _ in range(10)]

        def as_group():
            with stage.client() as client:
                loops.sdk_loop(client.subscribe_many(one.topic for one in ten), 80_000)

        stub = loops.stub_backlogs(stage, ten)
        yield Comparison("a group of ten", partial(stage.rate, ten, as_group, acknowledged=True), "stub", stub, 2.0)
        yield Comparison("ten subscriptions", loops.sdk_backlogs(stage, ten), "stub", stub)
        for name, consumer in [("a group", _group), ("Agent", _agent)]:
            ours, theirs = (partial(_burst_cost, stage, consumer, count) for count in (1000, 10))
            yield Comparison(f"a burst over 1,000 topics, {name}", ours, "over ten", theirs, 2.0, "µs each", 3)
        ours, theirs = (partial(_lone_cost, stage, count) for count in (1000, 10))
        yield Comparison("a lone message beside 1,000 topics", ours, "beside ten", theirs, 1.5, "µs each", 3)


def footprint(peer):
    _allow_descriptors()
    with Stage(peer) as stage:
        figures = in_fresh_process(_footprint, stage.address, [stage.topic() for _ in range(1000)])
        for unit, figure in zip(
            ["s to open", "s to close", "% of a core", "threads", "descriptors", "MiB"], figures, strict=True
        ):
            yield Comparison("1,000 idle topics", lambda figure=figure: figure, "", None, None, unit, 1)
        ids = [stage.backlog(30, size=1 << 20).topic for _ in range(16)]
        for topic in ids:
            stage.server.rewind("bot", topic)
        stalled = partial(in_fresh_process, _stalled_growth, stage.address, ids)
        yield Comparison("16 stalled topics of 1 MiB messages", stalled, "the limit", lambda: 250, 1.0, "MiB", 1)
