"""Threads, descriptors and memory, each measured in a fresh process."""

import functools
import itertools
import os
import time
from functools import partial

from laichat_client import Client

from . import loops
from .rows import RESOURCES, Row
from .stage import AGENT, TOKEN, in_fresh_process, resident_mib
from .topics import MANY


def _usage():
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "MiB": resident_mib(),
    }


def _idle_topics(address, ids, seconds):
    """Return what the topics cost, by unit."""
    with Client(address, TOKEN, insecure=True) as client:
        topics = list(map(client.get_topic, ids))
        before = _usage()
        began = time.perf_counter()
        sub = client.subscribe_many(topics)
        costs = {"s to open": time.perf_counter() - began}
        began = time.process_time()
        time.sleep(seconds)
        costs["% of a core"] = 100 * (time.process_time() - began) / seconds
        costs |= {unit: now - before[unit] for unit, now in _usage().items()}
        began = time.perf_counter()
        sub.close()
        costs["s to close"] = time.perf_counter() - began
        return costs


def _stalled_growth(address, ids, seconds):
    before = resident_mib()
    with Client(address, TOKEN, insecure=True) as client, client.subscribe_many(ids):
        time.sleep(seconds)
        return resident_mib() - before


def resources(stage):
    @functools.cache
    def idle():
        ids = [stage.topic() for _ in range(round(stage.shortened(MANY)))]
        return in_fresh_process(_idle_topics, stage.address, ids, stage.shortened(16))  # A whole round of probes.

    for unit in ["s to open", "s to close", "threads", "descriptors", "MiB", "% of a core"]:
        yield Row("1,000 idle topics", lambda unit=unit: idle()[unit], unit=unit, rounds=1, place=RESOURCES)

    def stalled():
        ids = [backlog.topic for backlog in stage.backlogs(30, topics=16, size=1 << 20)]
        for topic in ids:
            stage.peer.rewind(AGENT, topic)
        return in_fresh_process(_stalled_growth, stage.address, ids, stage.shortened(3))

    yield Row("16 stalled topics of 1 MiB messages", stalled, target=250, unit="MiB", rounds=1, place=RESOURCES)


def _mark_out_of_order(address, backlog, held_back):
    """Return the microseconds for each delivery, and the resident memory before the last mark."""
    with Client(address, TOKEN, insecure=True) as client, client.subscribe(backlog.topic) as sub:
        began = time.perf_counter()
        held = list(itertools.islice(sub, held_back))
        loops.sdk_loop(sub, backlog.count - len(held))
        while len(held) > 1:
            sub.mark_processed(held.pop())
        resident = resident_mib()
        sub.mark_processed(held.pop())
        sub.flush()
        assert sub.stats().acked_sequence == backlog.last
        return {"µs": 1e6 * (time.perf_counter() - began) / backlog.count, "MiB": resident}


def marks(stage):
    """Neither the time for a mark nor the memory behind an unfinished message may grow with their number."""

    def cost(count, reverse, unit):
        (backlog,) = stage.backlogs(count, size=20)
        stage.peer.rewind(AGENT, backlog.topic)
        return in_fresh_process(_mark_out_of_order, stage.address, backlog, backlog.count if reverse else 1)[unit]

    for name, reverse, unit, target in [
        ("Each mark, in reverse order", True, "µs", 1.5),
        ("Memory, all marked but the first", False, "MiB", 1.1),
    ]:
        ours = partial(cost, 100_000, reverse, unit)
        yield Row(name, ours, "a tenth as many", partial(cost, 10_000, reverse, unit), target, unit, rounds=1)
