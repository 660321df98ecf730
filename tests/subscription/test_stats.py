"""A subscription's stats and lag."""

from dataclasses import replace

import pytest

from laichat_client import SubscriptionStats

from ..support.waiting import QUICK, reconnect, take, until


def test_stats_are_a_snapshot(service, client):
    sub = client.subscribe("ops")
    said = service.say(4, gap=1)
    first, _, third = take(sub, 3)
    sub.mark_processed(first)
    sub.mark_processed(third)
    sub.flush()
    until(lambda: sub.stats().queued)
    assert replace(sub.stats(), lag=0.0) == SubscriptionStats(True, 1, 1, 2, said[0], said[1], None)
    sub.close()
    assert replace(sub.stats(), lag=0.0) == SubscriptionStats(False, 1, 0, 0, said[0], None, None)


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
