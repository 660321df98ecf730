"""Deliveries in lists."""

import pytest

from ..support.waiting import QUICK, in_thread, reconnect, sequences, until


def test_a_batch_ends_at_its_size_its_bytes_or_its_time(service, client):
    said = service.backlog(25, size=1000)
    sub = client.subscribe("ops", max_queued=3, max_queued_bytes=12_000)
    pytest.raises(ValueError, sub.batches, 0).match("size")
    pytest.raises(TypeError, sub.batches, 5, "1").match("max_wait")
    by_size = next(sub.batches(8, 60))
    by_bytes = next(sub.batches(99, 60))
    by_time = next(sub.batches(99, 1))
    assert len(by_size) == 8 and len(by_bytes) in (10, 11)
    assert sequences(by_size + by_bytes + by_time) == said


@pytest.mark.parametrize("remember", [False, True])
def test_a_batch_that_is_gathering_drops_an_ended_streams_deliveries(service, client, remember):
    sub = client.subscribe("ops", remember_marks=remember)
    said = service.say(3)
    batches = sub.batches(5, max_wait=60)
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


def test_a_batch_is_yielded_although_every_stream_ends_within_max_wait(service, client):
    said = service.backlog(1)
    with client.subscribe("ops", reconnect=QUICK) as sub:
        batch = in_thread(next, sub.batches(500, max_wait=1))
        until(lambda: batch.done() or reconnect(service, sub))
        assert sequences(batch.result()) == said
