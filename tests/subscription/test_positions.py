"""A position of one's own, with after=, and its backfill."""

from contextlib import closing

import pytest

from laichat_client import Client, ConfigError, DeadlineExceededError, UnavailableError

from ..support.link import Link
from ..support.waiting import QUICK, is_full, sdk_threads, sequences, take, until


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
    service.down()
    service.restore(4)
    service.say(new)
    service.up()
    pytest.raises(ConfigError, sub.get, timeout=10).match(cause)
    assert service.cursor() == 4


def test_a_mirrors_flush_does_not_hide_a_lost_ack(service, client):
    sub = client.subscribe("ops", after=0)
    service.say()
    got = take(sub, 1)
    until(lambda: sub._driver.feeds[0].ledger.stream_first)
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(got)
    pytest.raises((DeadlineExceededError, UnavailableError), sub.flush, timeout=0.2)
    service.heal("Acknowledge")


def test_a_restore_is_noticed_before_anything_was_handed_out(service, client):
    said = service.say(10)
    with client.subscribe("ops", after=said[-1], reconnect=QUICK) as sub:
        service.down()
        service.restore(said[3])
        service.say(10)
        service.up()
        pytest.raises(ConfigError, sub.get, 15).match("no longer has")


def test_a_restore_between_two_pages_of_a_backfill_is_noticed(service, client):
    said = service.say(40)
    with client.subscribe("ops", after=0, max_queued=2, reconnect=QUICK) as sub:
        sub.mark_processed(take(sub, 10))
        until(lambda: is_full(sub))
        service.down()
        service.restore(said[4])
        newest = service.say(60)[-1]
        service.up()
        with pytest.raises(ConfigError, match="no longer has"):
            for d in sub:
                assert d.message.sequence < newest and sub.mark_processed(d)


@pytest.mark.parametrize("after", [0, 1])
def test_a_backfill_gets_more_time_on_a_slow_link(fake, after, caplog):
    said = fake.say(2, size=500_000)
    with closing(Link(fake.server.address, rate=400_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot"), timeout=1) as client:
            assert sequences(take(client.subscribe("ops", after=after, timeout=10), 2 - after)) == said[after:]
    assert "slow to come" in caplog.text


def test_of_the_slow_pages_that_follow_quick_ones_only_the_first_is_fetched_twice(fake):
    said = fake.say(700)
    counts = []
    for delay in (0, 0.9):
        before = fake.calls("History")
        with fake.client(f"mirror{len(counts)}").subscribe("ops", after=0, max_queued=20) as sub:
            got = take(sub, 50)
            fake.delay("History", delay)
            assert sequences(got + take(sub, 650)) == said
        counts.append(fake.calls("History") - before)
    assert counts[1] <= counts[0] + 1


def test_closing_ends_a_page_that_hangs_after_quick_ones(fake):
    fake.say(700)
    sub = fake.client(timeout=600).subscribe("ops", after=0, max_queued=20)
    take(sub, 50)
    fake.delay("History", 600)
    calls = fake.calls("History")
    until(lambda: sub.get(0) is None and fake.calls("History") > calls)
    readers = [thread for thread in sdk_threads() if "reader" in thread.name]
    sub.close()
    until(lambda: not any(thread.is_alive() for thread in readers))
    assert readers


def test_stop_iteration_from_the_function_does_not_end_the_loop_quietly(service, client):
    pytest.raises(RuntimeError, client.subscribe, "ops", after=lambda topic: next(iter([]))).match("StopIteration")
