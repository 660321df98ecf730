"""Many topics, batches, remembered marks, a position of one's own, and lag."""

import threading
from contextlib import closing

import pytest

from laichat_client import (
    ALL_TOPICS,
    Backoff,
    Client,
    ClosedError,
    ConfigError,
    DeadlineExceededError,
    NotFoundError,
    SubscriptionReplacedError,
    UnavailableError,
)

from .support.link import Link
from .support.waiting import in_thread, is_full, sdk_threads, sequences, take, until

QUICK = Backoff(0.01, 0.02)


def reconnect(service, sub):
    generation = sub.stats().generation
    service.end_streams()
    until(lambda: sub.stats().generation > generation)


def restore(service, sequence):
    service.down()
    service.restore(sequence)


# Groups


def test_topics_take_turns_and_each_keeps_its_order(service, client):
    dev = service.add_topic("dev")
    with client.subscribe_many(["ops", dev, service.topic_id]) as sub:
        said = {"ops": service.say(20), "dev": service.say(20, topic=dev)}
        until(lambda: [topic.queued for topic in sub.stats().values()] == [20, 20])
        got = take(sub, 40)
        assert [d.topic.slug for d in got] in (["ops", "dev"] * 20, ["dev", "ops"] * 20)
        assert {slug: sequences(d for d in got if d.topic.slug == slug) for slug in sub.stats()} == said
        assert sub.mark_processed(got) is True
    assert (service.cursor(), service.cursor(topic=dev)) == (said["ops"][-1], said["dev"][-1])


def test_a_group_that_cannot_have_one_topic_keeps_none(service, client):
    before = sdk_threads()
    pytest.raises(NotFoundError, client.subscribe_many, ["ops", "opps", "dev"]).match("opps")
    assert service.calls("Subscribe") == 0
    service.add_topic("dev")
    service.fail("Subscribe", "NOT_FOUND")
    pytest.raises(NotFoundError, client.subscribe_many, ["ops", "dev"])
    until(lambda: not service.streams() and sdk_threads() <= before)


def test_topics_open_side_by_side(service, client):
    for number in range(30):
        service.add_topic(f"topic-{number}")
    service.delay("Subscribe", 60)
    opening = in_thread(client.subscribe_many, ALL_TOPICS)
    until(lambda: service.calls("Subscribe") == 31, timeout=5)
    client.close()
    assert isinstance(opening.exception(5), ClosedError)


def test_a_takeover_of_one_topic_ends_the_group_and_keeps_the_marks_of_the_others(service, client):
    dev = service.add_topic("dev")
    with client.subscribe_many(["ops", "dev"]) as sub:
        said = service.say(2, topic=dev)
        (d,) = take(sub, 1)
        service.client().subscribe("ops")
        until(lambda: sub.stats()["ops"].last_error)
        pytest.raises(SubscriptionReplacedError, sub.get).match("'ops'")
        assert sub.mark_processed(d) is True
    assert service.cursor(topic=dev) == said[0]


def test_topics_share_the_byte_bound_and_each_takes_one(service, client):
    topics = [service.add_topic(f"topic-{number}") for number in range(4)]
    for bound, queued in [(16_000, 3), (1, 1)]:
        with client.subscribe_many(topics, max_queued_bytes=bound) as sub:
            for topic in topics:
                service.say(10, size=1000, topic=topic)
            until(lambda sub=sub: is_full(sub))
            assert [topic.queued for topic in sub.stats().values()] == [queued] * 4


def test_all_topics_reads_a_new_topic_from_its_first_message(service, client):
    service.say()
    with client.subscribe_many(ALL_TOPICS, reconnect=QUICK) as sub:
        service.fail("ListTopics", "UNAVAILABLE", after_commit=True)
        dev = service.add_topic("dev")
        said = service.say(3, topic=dev)
        first, *_ = take(sub, 3)
        sub.mark_processed(first)
        service.end_streams()
        assert sequences(again := take(sub, 2)) == said[1:]
        said += service.say(topic=dev)
        sub.mark_processed(again + take(sub, 1))
    assert service.cursor(topic=dev) == said[-1]


def test_a_group_drains_every_topic(service, client):
    dev, idle = service.add_topic("dev"), service.add_topic("idle")
    service.say(topic=idle)
    client.subscribe_many(ALL_TOPICS).close()
    said = service.say(500) + service.say(3, topic=dev)
    sub = client.subscribe_many(ALL_TOPICS)
    drain = sub.drain(idle=0.2)
    later = service.say(topic=dev)
    assert sorted(sequences(drain)) == said and sequences(take(sub, 1)) == later


def test_a_list_with_a_strangers_delivery_marks_nothing(service, client):
    sub, other = client.subscribe("ops"), service.client("other").subscribe("ops")
    service.say()
    ours, theirs = take(sub, 1), take(other, 1)
    pytest.raises(ValueError, sub.mark_processed, ours + theirs).match("another subscription")
    pytest.raises(TypeError, sub.mark_processed, [*ours, None]).match("NoneType")
    assert sub.stats().unmarked == 1 and sub.mark_processed([]) is True


# Batches


def test_a_batch_ends_at_its_size_its_bytes_or_its_time(service, client):
    said = service.backlog(25, size=1000)
    sub = client.subscribe("ops", max_queued=3, max_queued_bytes=12_000)
    pytest.raises(ValueError, sub.batches, 0).match("size")
    pytest.raises(TypeError, sub.batches, 5, "1").match("max_wait")
    by_size, by_bytes, by_time = next(sub.batches(8, 60)), next(sub.batches(99, 60)), next(sub.batches(99, 1))
    assert len(by_size) == 8 and len(by_bytes) in (10, 11)
    assert sequences(by_size + by_bytes + by_time) == said


@pytest.mark.parametrize("remember", [False, True])
def test_a_batch_that_is_gathering_drops_an_ended_streams_deliveries(service, client, remember):
    sub = client.subscribe("ops", remember_marks=remember)
    said, batches = service.say(3), sub.batches(5, max_wait=60)
    gathering = in_thread(next, batches)
    until(lambda: sub.stats().unmarked == 3 and not sub.stats().queued)
    reconnect(service, sub)
    said += service.say(2)
    assert sequences(batch := gathering.result(10)) == said and sub.mark_processed(batch)
    service.say()
    rest = in_thread(list, batches)
    until(lambda: sub.stats().unmarked and not sub.stats().queued)
    sub.stop()
    assert rest.result(5) == []


# Remembered marks


@pytest.mark.parametrize("late", ["in the outage", "behind a queued replay", "after its replay"])
def test_a_remembered_mark_counts_whenever_it_comes(service, client, late):
    sub = client.subscribe("ops", remember_marks=True, reconnect=QUICK)
    said = service.say(3)
    first, *rest = take(sub, 3)
    sub.mark_processed(rest)
    if late == "in the outage":
        service.down()
        until(lambda: not sub.stats().connected)
    else:
        reconnect(service, sub)
        until(lambda: sub.stats().queued == 3)
    if late == "after its replay":
        assert sequences(take(sub, 1)) == said[:1]
    assert sub.mark_processed(first) is True
    if late == "in the outage":
        pytest.raises(DeadlineExceededError, sub.flush, timeout=0.1)
        service.up()
    sub.flush()
    assert service.cursor() == said[-1] and sub.get(0) is None


@pytest.mark.parametrize("max_queued", [1, 1000])
def test_a_handler_that_outlasts_every_stream_gets_through_with_two_extra_runs_at_most(service, client, max_queued):
    said, runs = service.backlog(5), []
    with client.subscribe("ops", reconnect=QUICK, max_queued=max_queued) as sub:
        while service.cursor() < said[-1] and len(runs) < 20:
            if d := sub.get(timeout=0.05):
                runs.append(d.message.sequence)
                until(lambda: sub.stats().connected)
                generation = sub.stats().generation
                service.end_streams()  # A reader that waits for room does not see it, so the mark seems to count.
                until(lambda generation=generation: is_full(sub) or sub.stats().generation > generation)
                sub.mark_processed(d)
                until(lambda generation=generation: sub.stats().generation > generation)
    assert sorted(set(runs)) == said and len(runs) <= len(said) + 2


@pytest.mark.parametrize("remember", [False, True])
def test_after_a_restore_every_new_message_is_handed_out_and_flush_tells_the_truth(service, client, remember):
    sub = client.subscribe("ops", remember_marks=remember, reconnect=QUICK)
    service.say(100)
    old = take(sub, 100)
    sub.mark_processed(old[:60] + old[61:])
    sub.flush()
    restore(service, 40)
    said = service.say(50)
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    service.up()
    assert sequences(new := take(sub, 50)) == said
    sub.mark_processed(new[:20] + new[21:] + old[60:61])
    pytest.raises(DeadlineExceededError, sub.flush, timeout=0.2)
    service.heal("Acknowledge")
    sub.flush()
    assert service.cursor() == sub.stats().acked_sequence == 60


# A position of one's own


@pytest.mark.parametrize("cursor", ["none", "behind", "ahead"])
def test_after_gives_the_later_messages_once_wherever_the_cursor_is(service, client, cursor):
    said = service.say(450, gap=1) if cursor == "none" else service.backlog(450, gap=1)
    if cursor == "ahead":
        with client.subscribe("ops") as earlier:
            earlier.mark_processed(take(earlier, 300))
    service.delay("History", 0.02)
    with client.subscribe("ops", after=said[99]) as sub:
        got = []
        for _ in range(4):
            said += service.say(gap=1)
            got += take(sub, 50)
        got += take(sub, len(said) - 300)
        assert sequences(got) == said[100:] and sub.get(0.05) is None and got[0].replay
        assert service.cursor() <= said[99] or cursor != "behind"
        sub.mark_processed(got)
    assert service.cursor() == said[-1]


def test_earlier_messages_are_acknowledged_unseen_and_a_backfill_needs_no_ack(service, client, caplog):
    said = service.backlog(5)
    with client.subscribe("ops", after=said[-1]) as sub:
        until(lambda: service.cursor() == said[-1])
        assert sub.get(0) is None
    acks = service.calls("Acknowledge")
    with client.subscribe("ops", after=0) as sub:
        assert sequences(got := list(sub.drain(idle=60))) == said and sub.mark_processed(got)
        sub.flush()
    assert service.calls("Acknowledge") == acks and not caplog.records


def test_a_backfill_survives_outages_and_repeats_only_what_is_unmarked(service, client):
    said = service.say(500)
    service.fail("History", "UNAVAILABLE", count=2)
    sub = client.subscribe("ops", after=0, max_queued=10, reconnect=QUICK)
    got = take(sub, 100)
    sub.mark_processed(got[:50] + got[51:])
    service.reset()
    got = []
    while said[50] not in sequences(got):
        got += take(sub, 1)
    assert sequences(take(sub, 400)) == said[100:]


def test_the_function_is_called_once_for_each_topic_on_the_callers_thread(service, client):
    said, calls = service.say(3), []

    def position(topic):
        calls.append((topic.slug, threading.current_thread()))
        return {"ops": said[1], "dev": 0}[topic.slug]

    sub = client.subscribe_many(ALL_TOPICS, after=position)
    new = service.say(topic=service.add_topic("dev"))
    assert sequences(take(sub, 2)) == said[2:] + new
    broken = service.add_topic("broken")
    service.say(topic=broken)
    pytest.raises(KeyError, sub.get, timeout=10).match("broken")
    assert calls == [(slug, threading.current_thread()) for slug in ("ops", "dev", "broken")]
    assert service.calls("Subscribe") == 2


@pytest.mark.parametrize(("returned", "error"), [(None, ValueError), ("3", TypeError), (-1, ValueError)])
def test_a_bad_position_from_the_function_is_named(service, client, returned, error):
    pytest.raises(error, client.subscribe, "ops", after=lambda topic: returned).match("after= returned for 'ops'")
    assert service.calls("Subscribe") == 0


@pytest.mark.parametrize(("new", "cause"), [(2, "beyond its newest message"), (20, "no longer has")])
def test_a_position_that_the_server_does_not_have_is_terminal(service, client, new, cause):
    service.say(10)
    pytest.raises(ConfigError, client.subscribe, "ops", after=11).match("position 11 in 'ops' is beyond")
    sub = client.subscribe("ops", after=0, reconnect=QUICK)
    sub.mark_processed(take(sub, 10))
    restore(service, 4)
    service.say(new)
    service.up()
    pytest.raises(ConfigError, sub.get, timeout=10).match(cause)
    assert service.cursor() == 4


def test_a_mirrors_flush_does_not_hide_a_lost_ack(service, client):
    sub = client.subscribe("ops", after=0)
    service.say()
    got = take(sub, 1)
    until(lambda: sub._engine.driver.feeds[0].ledger.first)
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(got)
    pytest.raises((DeadlineExceededError, UnavailableError), sub.flush, timeout=0.2)
    service.heal("Acknowledge")


def test_a_restore_is_noticed_before_anything_was_handed_out(service, client):
    said = service.say(10)
    with client.subscribe("ops", after=said[-1], reconnect=QUICK) as sub:
        restore(service, said[3])
        service.say(10)
        service.up()
        pytest.raises(ConfigError, sub.get, 15).match("no longer has")


def test_a_restore_between_two_pages_of_a_backfill_is_noticed(service, client):
    said = service.say(40)
    with client.subscribe("ops", after=0, max_queued=2, reconnect=QUICK) as sub:
        sub.mark_processed(take(sub, 10))
        until(lambda: is_full(sub))
        restore(service, said[4])
        newest = service.say(60)[-1]
        service.up()
        with pytest.raises(ConfigError, match="no longer has"):
            for d in sub:
                assert d.message.sequence < newest and sub.mark_processed(d)


def test_drain_with_a_position_reads_to_the_head_through_a_reconnect(service, client):
    said, seen = service.say(30), []
    with client.subscribe("ops", after=0, reconnect=QUICK) as sub:
        deliveries = sub.drain()
        service.say()
        until(lambda: sub.stats().queued == 31)
        for d in deliveries:
            seen.append(d.message.sequence), sub.mark_processed(d)
            if len(seen) == 10:
                service.down()
                until(lambda: not sub.stats().connected)
                service.up()
    assert seen == said


def test_drain_after_a_restore_does_not_trust_the_old_cursor(service, client):
    said = service.backlog(20)
    with client.subscribe("ops", reconnect=Backoff(1, 1)) as sub:
        sub.mark_processed(take(sub, 20)), sub.flush()
        restore(service, said[4])
        until(lambda: not sub.stats().connected)
        new = service.say(5)
        service.up()
        assert sequences(sub.drain()) == new


@pytest.mark.parametrize("after", [0, 1])
def test_a_backfill_gets_more_time_on_a_slow_link(fake, after, caplog):
    said = fake.say(2, size=500_000)
    with closing(Link(fake.server.address, rate=400_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot"), timeout=1) as client:
            assert sequences(take(client.subscribe("ops", after=after, timeout=10), 2 - after)) == said[after:]
    assert "slow to come" in caplog.text


def test_stop_iteration_from_the_function_does_not_end_the_loop_quietly(service, client):
    pytest.raises(RuntimeError, client.subscribe, "ops", after=lambda topic: next(iter([]))).match("StopIteration")


def test_a_batch_is_yielded_although_every_stream_ends_within_max_wait(service, client):
    said = service.backlog(1)
    with client.subscribe("ops", reconnect=QUICK) as sub:
        batch = in_thread(next, sub.batches(500, max_wait=1))
        until(lambda: batch.done() or reconnect(service, sub))
        assert sequences(batch.result()) == said


# Lag


@pytest.mark.parametrize("size", [1, 5000, 100_000])
def test_lag_is_the_age_of_the_oldest_unmarked_message_also_in_an_outage(fake, size):
    sub = fake.client().subscribe("ops", reconnect=QUICK)

    def hours():
        return round(sub.stats().lag / 3600)

    assert sub.stats().lag == 0.0
    for age in (3, 2, 1):
        fake.server.say("ops", "x" * size, age=age * 3600)
    until(lambda: sub.stats().queued == 3)
    assert hours() == 3
    first, second = take(sub, 2)
    sub.mark_processed(first)
    assert hours() == 2
    sub.mark_processed(second)
    sub.flush()
    fake.down()
    until(lambda: not sub.stats().connected)
    assert hours() == 1 and sub.stats().to_dict()["lag"] > 3599
    fake.up()
    sub.mark_processed(take(sub, 1))
    assert sub.stats().lag == 0.0


def test_lag_ends_when_a_backfill_that_was_cut_has_been_repeated(service, client):
    service.say(5)
    with client.subscribe("ops", after=0, reconnect=QUICK) as sub:
        until(lambda: sub.stats().queued == 5)
        reconnect(service, sub)
        until(lambda: sub.stats().queued == 5)
        assert sub.stats().lag > 0 and sub.mark_processed(take(sub, 5))
        assert sub.stats().lag == 0.0


def test_a_finished_message_is_skipped_although_its_reader_has_yet_to_look(service, client):
    said = service.backlog(1)
    with client.subscribe("ops", remember_marks=True, reconnect=QUICK) as sub:
        said += service.say()
        (feed,), inbox = sub._engine.driver.feeds, sub._engine.inbox
        until(lambda: len(feed.frames) == 2)
        second = feed.frames[1]
        sub.mark_processed(take(sub, 2)[1])
        reconnect(service, sub)
        until(lambda: len(feed.frames) == 2)
        with inbox.lock:
            feed.frames.pop()
            assert sub.get().message.sequence == said[0]
            feed.frames.append(second)  # As put() does, before it takes the lock.
            assert sub.get(0) is None
