"""Marks that count after a reconnect."""

import pytest

from laichat_client import DeadlineExceededError, UnavailableError

from ..support.waiting import QUICK, is_full, reconnect, sequences, take, until, warnings_in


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
    said = service.backlog(5)
    runs = []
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
    service.down()
    service.restore(40)
    said = service.say(50)
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    service.up()
    assert sequences(new := take(sub, 50)) == said
    sub.mark_processed(new[:20] + new[21:] + old[60:61])
    pytest.raises(DeadlineExceededError, sub.flush, timeout=0.2)
    service.heal("Acknowledge")
    sub.flush()
    assert service.cursor() == sub.stats().acked_sequence == 60


def test_a_marked_message_is_skipped_although_its_reader_has_yet_to_look(service, client):
    said = service.backlog(1)
    with client.subscribe("ops", remember_marks=True, reconnect=QUICK) as sub:
        said += service.say()
        (feed,) = sub._driver.feeds
        inbox = sub._driver.inbox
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


@pytest.mark.parametrize("new", [0, 2, 8])
@pytest.mark.parametrize("taken", [False, True])
def test_flush_and_close_do_not_wait_for_marked_messages_that_a_restore_has_removed(service, caplog, new, taken):
    sub = service.client(timeout=5).subscribe("ops", remember_marks=True, reconnect=QUICK)
    kept = service.say(2)
    sub.mark_processed(take(sub, 2))
    sub.flush()
    service.say(3, gap=9)
    gone = take(sub, 3)
    service.down()
    until(lambda: not sub.stats().connected)
    assert sub.mark_processed(gone)
    service.restore(kept[-1])
    said = service.say(new, gap=2)
    assert not set(said) & set(sequences(gone))
    service.up()
    if taken:
        sub.mark_processed(take(sub, new))
    sub.flush()
    sub.close()
    assert service.cursor() == (kept + said * taken)[-1]
    assert not [text for text in warnings_in(caplog) if "unconfirmed" in text]


def test_a_flush_reports_marks_that_were_lost_before_remembering_began(service, client):
    sub = client.subscribe("ops", reconnect=QUICK)
    service.say()
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    for _ in range(2):
        assert sub.mark_processed(take(sub, 1))
        reconnect(service, sub)
    until(lambda: sub.stats().queued)
    pytest.raises(UnavailableError, sub.flush).match("may be replayed")


def test_the_replays_of_marked_messages_are_acknowledged_although_nobody_takes_or_flushes(service, client):
    sub = client.subscribe("ops", remember_marks=True, reconnect=QUICK)
    said = service.say(3)
    deliveries = take(sub, 3)
    service.down()
    until(lambda: not sub.stats().connected)
    sub.mark_processed(deliveries)
    service.up()
    until(lambda: service.cursor() == said[-1])


def test_replays_that_are_skipped_give_their_room_back(service, client):
    sub = client.subscribe("ops", remember_marks=True, max_queued_bytes=3900, reconnect=QUICK)
    service.say(3, size=1000)
    deliveries = take(sub, 3)
    service.down()
    until(lambda: not sub.stats().connected)
    sub.mark_processed(deliveries)
    service.up()
    sub.flush()
    service.say(4, size=1000)
    until(lambda: is_full(sub))
    assert sub.stats().queued == 3
