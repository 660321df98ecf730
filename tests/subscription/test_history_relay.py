"""What may follow a fork that runs no hooks.

A ``Thief`` stands in for the child and for the kernel, so that each test chooses which frames are lost.
``test_fork_without_hooks.py`` has real ones.
"""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from laichat_client import ALL_TOPICS, MessageTooLargeError, PermissionDeniedError, SubscriptionReplacedError
from laichat_client._process.clock import monotonic
from laichat_client._proto import chat_pb2 as pb
from laichat_client._subscription.rules.machine import Phase
from laichat_client._subscription.threads import reader
from laichat_client._transport.connection import Connection

from ..support.certificates import serving
from ..support.waiting import QUICK, is_full, reconnect, sequences, take, until


class Thief:
    """Forks whenever it meets a frame in ``plans``, and puts the plan's frames in its place."""

    def __init__(self):
        self.forks = 0
        self.plans = {}

    def fork(self):
        self.forks += 1
        time.sleep(0.001)  # A child takes time to start, and the reader relies on that.

    def steal(self, *stolen):
        """Take these sequences, once each. The ready marker counts as 0."""
        self.plans.update(dict.fromkeys(stolen, lambda frame: []))

    def watch(self):
        forks = self.forks
        return SimpleNamespace(has_forked=lambda: self.forks > forks)

    def filter(self, frames):
        with closing(frames):
            for frame in frames:
                decoded = pb.DeliveryMessage.FromString(frame)
                if plan := self.plans.pop(decoded.message.sequence, None):
                    self.fork()
                    yield from plan(decoded)
                else:
                    yield frame


@pytest.fixture
def thief(monkeypatch):
    thief = Thief()
    subscribe = Connection.subscribe
    monkeypatch.setattr(reader, "watch_for_forks", thief.watch)
    monkeypatch.setattr(Connection, "subscribe", lambda *arguments: thief.filter(subscribe(*arguments)))
    return thief


def finish(sub, count):
    deliveries = take(sub, count)
    sub.mark_processed(deliveries)
    sub.flush()
    return sequences(deliveries)


def restore(service, sequence, count):
    """Go back to a backup, and post new messages before any stream can return."""
    service.down()
    service.restore(sequence)
    said = service.say(count, content="new")
    service.up()
    return said


def changed(**fields):
    def plan(frame):
        frame.message.MergeFrom(pb.Message(**fields))
        return [frame.SerializeToString()]

    return plan


def test_stolen_messages_come_in_order_on_the_same_stream_with_their_replay_flags(service, client, thief):
    said = service.backlog(4, gap=2)
    thief.steal(said[1], said[2], said[-1] + 2)
    sub = client.subscribe("ops")
    said += service.say(3)
    deliveries = take(sub, 7)
    assert sequences(deliveries) == said and not thief.plans
    assert [d.replay for d in deliveries] == [True] * 4 + [False] * 3
    assert sub.mark_processed(deliveries) and sub.flush() is None
    assert service.cursor() == said[-1] and sub.stats().generation == 1


@pytest.mark.parametrize("max_queued", [1, 1000])
def test_a_backlog_is_read_by_the_page(service, client, thief, max_queued):
    said = service.backlog(500)
    thief.steal(*said[3:300:7])
    sub = client.subscribe("ops", max_queued=max_queued)
    assert finish(sub, 500) == said
    assert service.calls("History") < 20


def test_messages_that_are_queued_at_the_fork_come_once(service, client, thief):
    said = service.backlog(3)
    sub = client.subscribe("ops")
    first = take(sub, 1)
    until(lambda: sub.stats().queued == 2)
    thief.steal(said[-1] + 1)
    said += service.say(2)
    until(lambda: sub.stats().queued >= 4)
    assert sequences(first + take(sub, 4)) == said


def test_no_message_is_handed_out_before_the_stream_has_passed_it(service, client, thief):
    """The server would refuse its ACK."""
    said = service.backlog(4)
    thief.steal(said[1], said[3])
    sub = client.subscribe("ops")
    assert finish(sub, 3) == said[:3]
    assert sub.get(0.05) is None
    said += service.say()
    assert finish(sub, 2) == said[3:]


def test_tls_needs_no_watch(certificates, monkeypatch):
    watches = []
    monkeypatch.setattr(reader, "watch_for_forks", lambda: watches.append(None))
    with serving(certificates) as server:
        sub = server.client("bot", ca_file=certificates.ca).subscribe("ops")
        assert server.say("ops", "hello") == sub.get(15).message
    assert not watches


def test_a_probe_finds_a_stolen_message_that_none_follows(service, thief):
    said = service.backlog(2)
    thief.steal(said[1])
    sub = service.client(timeout=0.5).subscribe("ops", probe_interval=0.05, reconnect=QUICK, remember_marks=True)
    for sequence in said:
        (delivery,) = take(sub, 1)
        assert delivery.message.sequence == sequence and sub.mark_processed(delivery)


def test_a_stream_without_a_known_start_is_replaced(service, client, thief):
    said = service.backlog(3)
    thief.steal(said[0])
    sub = client.subscribe("ops", reconnect=QUICK)
    assert finish(sub, 3) == said and sub.stats().generation == 2


def test_after_a_reconnect_the_confirmed_cursor_is_the_start(service, client, thief):
    said = service.backlog(3)
    sub = client.subscribe("ops", reconnect=QUICK)
    finish(sub, 1)
    take(sub, 2)
    thief.steal(said[1])
    reconnect(service, sub)
    assert finish(sub, 2) == said[1:]
    assert service.cursor() == said[-1] and sub.stats().generation == 2


def test_the_next_stream_needs_no_history(service, client, thief):
    said = service.backlog(3)
    thief.steal(said[1])
    sub = client.subscribe("ops", reconnect=QUICK)
    finish(sub, 3)
    reconnect(service, sub)
    until(lambda: sub._driver.feeds[0].machine.settled)
    calls = service.calls("History")
    assert service.say(3) == finish(sub, 3)
    assert service.calls("History") == calls


@pytest.mark.parametrize("stolen", [1, 3], ids=["first frame below the old cursor", "first frame above it"])
def test_a_cursor_from_before_a_restore_is_no_start(service, client, thief, stolen):
    said = service.backlog(4)
    sub = client.subscribe("ops", reconnect=QUICK)
    finish(sub, 4)
    thief.steal(*said[1 : 1 + stolen])
    new = restore(service, said[0], 5)
    assert finish(sub, 5) == new


def test_a_restore_that_only_history_shows_ends_the_stream(fake, thief):
    """It comes between two pages. Going on would pass the new messages that have the first page's sequences."""
    said = fake.backlog(30)
    thief.steal(*said[1:20])
    sub = fake.client().subscribe("ops", max_queued=1, reconnect=QUICK)
    take(sub, 2)
    until(lambda: is_full(sub))
    new = restore(fake, said[0], 40)
    first_new = next(d for d in sub if d.message.content == "new")
    assert sequences([first_new, *take(sub, 39)]) == new


@pytest.mark.parametrize(
    "plan",
    [changed(id="another"), changed(sequence=1), changed(sequence=10**9), lambda frame: [b"\xff"]],
    ids=["id", "low sequence", "high sequence", "garbled"],
)
def test_a_frame_that_history_does_not_confirm_costs_only_a_reconnect(service, client, thief, plan):
    said = service.backlog(1)
    sub = client.subscribe("ops", reconnect=QUICK)
    finish(sub, 1)
    thief.plans[said[0] + 1] = plan
    said += service.say(2)
    until(lambda: sub.stats().generation == 2)
    assert finish(sub, 2) == said[1:]


def test_a_spliced_text_is_never_handed_out(service, client, thief):
    said = service.backlog(2, content="whole")
    thief.plans[said[1]] = changed(content="spliced")
    assert [d.message.content for d in take(client.subscribe("ops"), 2)] == ["whole", "whole"]


def test_a_garbled_length_is_an_outage(service, client, thief):
    def too_large(frame):
        raise MessageTooLargeError("a message is too large for this client")

    said = service.backlog(1)
    thief.plans[said[0]] = too_large
    assert finish(client.subscribe("ops", reconnect=QUICK), 1) == said


def test_a_real_error_still_ends_the_subscription_at_the_next_stream(service, client, thief):
    sub = client.subscribe("ops", reconnect=QUICK)
    thief.fork()
    service.fail("Subscribe", "PERMISSION_DENIED")
    service.end_streams("PERMISSION_DENIED")
    pytest.raises(PermissionDeniedError, sub.get, 15)


def test_subscribing_survives_a_stolen_ready_marker(service, client, thief):
    said = service.backlog(2)
    thief.steal(0)
    assert finish(client.subscribe("ops", reconnect=QUICK), 2) == said


def test_a_consumer_that_may_not_read_history_gets_its_messages_from_a_new_stream(service, client, thief):
    said = service.backlog(3)
    service.fail("History", "PERMISSION_DENIED", count=1000)
    thief.steal(said[1])
    sub = client.subscribe("ops", reconnect=QUICK)
    until(lambda: sub.stats().generation == 2)
    assert finish(sub, 3) == said


def test_a_takeover_is_raised_and_the_successor_stays(service, client, thief):
    said = service.backlog(3)
    thief.steal(said[1])
    sub = client.subscribe("ops", reconnect=QUICK)
    finish(sub, 3)
    service.client().subscribe("ops")
    pytest.raises(SubscriptionReplacedError, sub.get, 15)
    assert service.calls("Subscribe") == 3


def test_after_a_rejected_ack_no_frame_makes_the_reader_reconnect(fake, thief):
    """The fork is noticed only then, when the generation has ended and so there is no start."""
    said = fake.backlog(3)
    sub = fake.client().subscribe("ops", reconnect=QUICK)
    machine = sub._driver.feeds[0].machine
    deliveries = take(sub, 3)
    fake.fail("Acknowledge", "FAILED_PRECONDITION", count=1000)
    sub.mark_processed(deliveries)
    until(lambda: machine.phase is Phase.REJECTED)
    thief.steal(said[-1] + 1)
    thief.plans[said[-1] + 3] = lambda frame: []
    fake.say(3)
    until(lambda: not thief.plans)
    fake.client().subscribe("ops")
    pytest.raises(SubscriptionReplacedError, sub.get, 15)
    assert fake.calls("Subscribe") == 3


@pytest.mark.parametrize("stolen", [slice(0, 2), slice(2, 5), slice(0, 5)], ids=["before", "across", "up to past"])
def test_with_a_position_frames_may_be_stolen_anywhere_around_the_seam(service, client, thief, stolen):
    said = service.backlog(4)
    thief.steal(*[*said, said[-1] + 1][stolen])
    sub = client.subscribe("ops", after=said[0])
    backfilled = take(sub, 3)
    said += service.say(2)
    live = take(sub, 2)
    assert sequences(backfilled + live) == said[1:]
    sub.mark_processed(backfilled)
    sub.flush()
    assert service.cursor() == said[3], "a first frame after a gap was taken to show the cursor"
    assert sub.stats().generation == 1


def test_the_beginning_of_an_empty_topic_is_a_start(service, client, thief):
    sub = client.subscribe("ops", after=0)
    until(lambda: not sub._driver.feeds[0].machine.stream.backfilling)
    thief.steal(1)
    assert service.say(2) == finish(sub, 2) and not thief.plans
    assert sub.stats().generation == 1


def test_a_topic_that_all_topics_finds_later_loses_nothing(service, client, thief, monkeypatch):
    monkeypatch.setattr("laichat_client._subscription.threads.opening._NEW_TOPIC_INTERVAL", 0.02)
    sub = client.subscribe_many(ALL_TOPICS)
    topic = service.add_topic("dev")
    said = service.say(2, topic=topic)
    first = take(sub, 2)
    thief.steal(said[-1] + 1)
    said += service.say(2, topic=topic)
    sub.mark_processed(first)
    assert sequences(first) + finish(sub, 2) == said and not thief.plans
    assert service.cursor(topic=topic) == said[-1] and sub.stats()["dev"].generation == 1


@pytest.mark.parametrize("restored", [False, True])
def test_the_stream_that_follows_a_fork_with_hooks_may_lose_frames_too(service, client, thief, restored):
    said = service.backlog(3)
    sub = client.subscribe("ops", reconnect=QUICK)
    held = take(sub, 3)
    sub._driver.prepare_for_fork()
    sub._driver.pause_for_fork(monotonic() + 10)
    new = restore(service, said[0], 4) if restored else service.say(2)
    thief.steal(*said, said[-1] + 1)
    sub.mark_processed(held)
    sub._driver.resume_after_fork()
    expected = [said[0], *new] if restored else new
    assert finish(sub, len(expected)) == expected
