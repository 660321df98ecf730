"""Reading up to the head."""

import pytest

from laichat_client import ALL_TOPICS, Backoff, UnavailableError
from laichat_client._process.clock import monotonic

from ..support.waiting import QUICK, in_thread, sequences, take, until


def test_drain_ends_at_the_head_that_it_found(service, client):
    said = service.backlog(5)
    sub = client.subscribe("ops")
    drain = sub.drain(idle=60)
    later = service.say()
    assert sequences(drain) == said
    assert sequences(take(sub, 1)) == later


def test_drain_confirms_the_quiet_with_a_probe(service, client):
    service.say()
    sub = client.subscribe(service.topic_id)
    assert list(sub.drain(idle=0.1)) == []
    assert service.calls("History") == 3  # The head at ready, the head of the drain, and the probe.


def test_drain_carries_on_through_a_short_outage(service, client):
    said = service.backlog(3)
    sub = client.subscribe("ops")
    drain = sub.drain(idle=0.3)
    service.fail("Subscribe", "UNAVAILABLE", count=3)
    service.end_streams()
    until(lambda: not sub.stats().connected)
    assert sequences(drain) == said


@pytest.mark.parametrize("outage", ["down", "silent"])
def test_an_outage_never_looks_like_a_drained_topic(service, outage):
    service.say()
    sub = service.client(timeout=0.7).subscribe("ops")
    drain = sub.drain(idle=0.1)
    service.fail("Subscribe", "UNAVAILABLE", count=10_000)
    service.down() if outage == "down" else service.freeze()
    pytest.raises(UnavailableError, list, drain)


def test_drain_reads_a_backlog_that_it_has_seen_begin_however_slowly_it_resumes(fake):
    said = fake.backlog(100)
    seen = []
    sub = fake.client().subscribe("ops")
    fake.server.delay_first_delivery(1)
    for d in sub.drain(idle=0.1):
        seen.append(d.message.sequence)
        sub.mark_processed(d)
        if len(seen) == 10:
            sub.flush()
            fake.reset()
            until(lambda: sub.stats().generation == 2)
    assert seen == said


def test_a_group_drains_every_topic(service, client):
    dev = service.add_topic("dev")
    idle = service.add_topic("idle")
    service.say(topic=idle)
    client.subscribe_many(ALL_TOPICS).close()
    said = service.say(500) + service.say(3, topic=dev)
    sub = client.subscribe_many(ALL_TOPICS)
    drain = sub.drain(idle=0.2)
    later = service.say(topic=dev)
    assert sorted(sequences(drain)) == said and sequences(take(sub, 1)) == later


def test_drain_with_a_position_reads_to_the_head_through_a_reconnect(service, client):
    said = service.say(30)
    seen = []
    with client.subscribe("ops", after=0, reconnect=QUICK) as sub:
        deliveries = sub.drain()
        service.say()
        until(lambda: sub.stats().queued == 31)
        for d in deliveries:
            seen.append(d.message.sequence)
            sub.mark_processed(d)
            if len(seen) == 10:
                service.down()
                until(lambda: not sub.stats().connected)
                service.up()
    assert seen == said


def test_drain_after_a_restore_does_not_trust_the_old_cursor(service, client):
    said = service.backlog(20)
    with client.subscribe("ops", reconnect=Backoff(1, 1)) as sub:
        sub.mark_processed(take(sub, 20))
        sub.flush()
        service.down()
        service.restore(said[4])
        until(lambda: not sub.stats().connected)
        new = service.say(5)
        service.up()
        assert sequences(sub.drain()) == new


@pytest.mark.parametrize("taken", [0, 1], ids=["before the loop", "in the loop"])
def test_an_hour_that_the_application_takes_does_not_look_like_a_stall(service, client, monkeypatch, taken):
    service.say(topic=service.add_topic("dev"))  # It precedes the cursor, so the drain has to wait for a probe.
    sub = client.subscribe_many(["ops", "dev"])
    said = service.say()
    until(lambda: sub.stats()["ops"].queued)
    with monkeypatch.context() as an_hour_ago:
        an_hour_ago.setattr("laichat_client._subscription.api.drain.monotonic", lambda: monotonic() - 3600)
        deliveries = sub.drain(idle=0.3)
        first = [next(deliveries) for _ in range(taken)]
    assert sequences([*first, *deliveries]) == said


@pytest.mark.parametrize("way", [lambda sub: [sub.get()], lambda sub: next(sub.batches(1))], ids=["get", "batches"])
def test_a_drain_that_waits_does_not_use_up_another_threads_wake_up(service, client, monkeypatch, way):
    monkeypatch.setattr("laichat_client._subscription.api.drain._CHECK_INTERVAL", 60)
    service.say()  # It precedes the cursor, so the drain waits for the stream to be quiet for long enough.
    sub = client.subscribe_many(["ops", dev := service.add_topic("dev")])
    draining = in_thread(list, sub.drain(idle=60))
    until(lambda: sub._driver.inbox._sleepers == 1)
    taking = in_thread(way, sub)
    until(lambda: sub._driver.inbox._sleepers == 2)
    said = service.say(topic=dev)
    assert sequences(taking.result(10)) == said
    sub.stop()
    assert draining.result(10) == []
