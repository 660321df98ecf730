"""Topics that ALL_TOPICS finds after it has started."""

import sys
import threading

import pytest

from laichat_client import ALL_TOPICS
from laichat_client._subscription.threads import opening

from ..support.waiting import QUICK, sequences, take, until, warnings_in


@pytest.fixture
def quick_discovery(monkeypatch):
    monkeypatch.setattr(opening, "_NEW_TOPIC_INTERVAL", 0.01)


def new_topic(service, count):
    """Add a topic with its first messages, before the subscription can see it."""
    service.fail("ListTopics", "UNAVAILABLE", count=10_000)
    calls = service.calls("ListTopics")
    until(lambda: service.calls("ListTopics") > calls)
    topic = service.add_topic("dev")
    said = service.say(count, gap=1, topic=topic)
    service.heal("ListTopics")
    return topic, said


def test_all_topics_reads_a_new_topic_from_its_first_message(service, client, quick_discovery):
    service.say()
    with client.subscribe_many(ALL_TOPICS, reconnect=QUICK) as sub:
        dev, said = new_topic(service, 3)
        first, *_ = take(sub, 3)
        sub.mark_processed(first)
        service.end_streams()
        assert sequences(again := take(sub, 2)) == said[1:]
        said += service.say(topic=dev)
        sub.mark_processed(again + take(sub, 1))
    assert service.cursor(topic=dev) == said[-1]


def test_the_function_is_called_once_for_each_topic_on_the_callers_thread(service, client, quick_discovery):
    said = service.say(3)
    calls = []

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


def test_a_restore_keeps_the_unmarked_first_messages_that_survived_it(service, client, quick_discovery):
    sub = client.subscribe_many(ALL_TOPICS, reconnect=QUICK)
    dev, said = new_topic(service, 5)
    first = take(sub, 5)
    sub.mark_processed(first[:2] + first[4:])
    service.down()
    service.restore(said[3])
    later = service.say(topic=dev, content="after the restore")
    service.up()
    again = take(sub, 3)
    assert sequences(again) == said[2:4] + later
    sub.mark_processed(again)
    until(lambda: service.cursor(topic=dev) == later[-1])


@pytest.mark.parametrize(("taken", "marked"), [(0, 0), (3, 2), (5, 1), (5, 5)])
@pytest.mark.parametrize("later", [0, 1])
def test_a_stop_amid_the_first_messages_names_those_that_will_not_come_again(
    service, client, quick_discovery, caplog, taken, marked, later
):
    with client.subscribe_many(ALL_TOPICS) as sub:
        dev, said = new_topic(service, 5)
        until(lambda: "dev" in sub.stats() and sub.stats()["dev"].queued == 5)
        until(lambda: not sub._driver.feeds[-1].machine.stream.backfilling)
        service.say(later, topic=dev)  # The service has a cursor for this one.
        until(lambda: sub.stats()["dev"].queued == 5 + later)
        sub.mark_processed(take(sub, taken)[:marked])
    if marked == 5:
        assert warnings_in(caplog) == []
    else:
        (warning,) = warnings_in(caplog)
        assert f"'dev', among sequences {said[marked]} to {said[-1]}," in warning
        assert f"history('dev', after={said[marked] - 1})" in warning


def test_with_a_position_a_stop_amid_the_first_messages_needs_no_warning(service, client, quick_discovery, caplog):
    with client.subscribe_many(ALL_TOPICS, after=0) as sub:
        new_topic(service, 5)
        take(sub, 3)
    assert warnings_in(caplog) == []


def test_a_stop_before_the_first_page_of_a_new_topic_is_warned_of(service, client, quick_discovery, caplog):
    with client.subscribe_many(ALL_TOPICS) as sub:
        service.fail("History", "UNAVAILABLE", count=10_000)
        service.say(topic=service.add_topic("dev"))
        until(lambda: "dev" in sub.stats() and sub.stats()["dev"].connected)
    (warning,) = warnings_in(caplog)
    assert "'dev', from sequence 1 on," in warning


def test_a_stop_between_two_pages_names_no_last_sequence(service, client, quick_discovery, caplog):
    with client.subscribe_many(ALL_TOPICS, max_queued=10) as sub:
        _, said = new_topic(service, 1000)
        sub.mark_processed(take(sub, 3))
    (warning,) = warnings_in(caplog)
    assert f"'dev', from sequence {said[2] + 1} on," in warning


def test_a_loop_goes_on_when_another_thread_has_seen_to_the_new_topic(service, client):
    """A trace function stands in for the other thread, just after this one has found the inbox halted."""
    sub = client.subscribe_many(ALL_TOPICS, after=lambda topic: 0)
    inbox = sub._driver.inbox
    said = service.say()
    until(lambda: sub.stats()["ops"].queued)
    with inbox.lock:
        inbox.halt()
    has_looked = False

    def resume_afterwards(frame, event, argument):
        nonlocal has_looked
        if inbox.lock._is_owned():
            has_looked = True
        elif has_looked:
            inbox.resume()
        return resume_afterwards

    sys.settrace(resume_afterwards)
    try:
        delivery = next(sub)
    finally:
        sys.settrace(None)
    assert sequences([delivery]) == said
