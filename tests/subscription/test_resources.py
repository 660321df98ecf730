"""Memory, threads and descriptors, measured in a subscriber's own process."""

import json
import sys
from contextlib import closing

import pytest

from ..support.link import Link
from ..support.waiting import Child, until

pytestmark = [pytest.mark.posix, pytest.mark.skipif(sys.platform == "darwin", reason="reads /proc")]

PRELUDE = """
import json, logging, os, threading
from laichat_client import *
logging.disable(logging.WARNING)
client = Client.from_env()
def report():
    status = dict(line.split(":") for line in open("/proc/self/status"))
    usage = {"MiB": int(status["RssAnon"].split()[0]) / 1024, "descriptors": len(os.listdir("/proc/self/fd"))}
    print(json.dumps({**usage, "threads": threading.active_count(), "native": int(status["Threads"])}))
"""


def growth(child):
    before = json.loads(child.line(600))
    after = json.loads(child.line(600))
    return {name: round(after[name] - before[name], 1) for name in before}


@pytest.mark.parametrize("round_trip", [0, 0.02])
def test_a_stalled_consumer_of_1_mib_messages_grows_by_less_than_200_mib(service, round_trip):
    service.backlog(400, size=1 << 20)
    source = """
report()
sub = client.subscribe("ops")
for _ in range(40): sub.mark_processed(sub.get())
while sub.stats().queued < 63: threading.Event().wait(0.05)
threading.Event().wait(1.5)  # The stall, in which gRPC reads ahead as far as it will.
report()
"""
    with (
        closing(Link(service.address, latency=round_trip / 2)) as link,
        Child("-c", PRELUDE + source, env={**service.environment(), "LAICHAT_ADDRESS": link.address}) as child,
    ):
        grown = growth(child)
    print(grown)
    # It is usually 110. On a busy machine, malloc can also keep what the first 40 messages took.
    assert 60 < grown["MiB"] < 200


@pytest.mark.parametrize(
    "consumer", ["client.subscribe_many(ALL_TOPICS)", "client.subscribe_many(ALL_TOPICS, after=0)", "agent.__enter__()"]
)
def test_16_stalled_topics_of_1_mib_messages_share_their_memory(service, consumer):
    topics = [service.add_topic(f"topic-{number}") for number in range(16)]
    for topic in topics:
        service.say(20, size=1 << 20, topic=topic)
        service.rewind(topic=topic)
    source = f"""
agent = Agent(client, ALL_TOPICS)
agent.on_message()(lambda d: threading.Event().wait())
report()
stalled = {consumer}
while sum(topic.queued > 0 for topic in stalled.stats().values()) < 16: threading.Event().wait(0.05)
threading.Event().wait(1.5)  # The stall, in which gRPC reads ahead as far as it will.
report()
"""
    with Child("-c", PRELUDE + source, env=service.environment()) as child:
        grown = growth(child)
    print(grown)
    assert 48 < grown["MiB"] < 250


def test_a_message_from_history_does_not_keep_its_page(service):
    service.say(6000, size=5000)
    source = """
kept = list(client.history("ops", limit=1000))[:1]
report()
kept = [message for number, message in enumerate(client.history("ops")) if number % 200 == 0]
report()
"""
    with Child("-c", PRELUDE + source, env=service.environment()) as child:
        assert growth(child)["MiB"] < 10


@pytest.mark.timeout(1200)
def test_nothing_grows_with_messages_or_reconnects(service, request):
    messages, reconnects = (1_000_000, 1000) if request.config.getoption("--soak") else (6000, 30)
    source = """
sub = client.subscribe("ops", reconnect=Backoff(0.001, 0.002))
print("ready")
for d in sub:
    sub.mark_processed(d)
    if d.message.content == "measure" and not d.replay:
        report()
"""
    with Child("-c", PRELUDE + source, env=service.environment()) as child:
        child.line()
        for share in (0.2, 1):  # The first part lets allocators and gRPC's pools reach their size.
            for _ in range(int(reconnects * share)):
                last = service.say(messages // reconnects, size=200)[-1]
                until(lambda last=last: service.cursor() == last)
                streams = service.calls("Subscribe")
                service.reset() if last % 3 else service.end_streams()
                until(lambda streams=streams: service.calls("Subscribe") > streams and service.streams())
            (last,) = service.say()
            until(lambda last=last: service.cursor() == last)
            (last,) = service.say(content="measure")
            until(lambda last=last: service.cursor() == last)
        grown = growth(child)
    print(f"growth over {messages} messages and {reconnects} reconnects: {grown}")
    # A call in flight has a thread of its own. A leak would be one for each reconnect.
    assert grown["MiB"] < 5 and grown["threads"] <= 2 and grown["descriptors"] <= 2 and grown["native"] <= 4


def test_refused_streams_leave_no_socket_behind(service):
    source = """
import gc; gc.disable()
sub = client.subscribe("ops", reconnect=Backoff(0.001, 0.002))
report(), sub.get(), report()
"""
    with Child("-c", PRELUDE + source, env=service.environment()) as child:
        before = json.loads(child.line())
        service.fail("Subscribe", "UNAVAILABLE", count=300)
        service.end_streams()
        service.say()
        assert json.loads(child.line())["descriptors"] <= before["descriptors"] + 2
