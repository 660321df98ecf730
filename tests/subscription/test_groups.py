"""Several topics in one subscription."""

import pytest

from laichat_client import ALL_TOPICS, ClosedError, NotFoundError, SubscriptionReplacedError

from ..support.waiting import in_thread, is_full, sdk_threads, sequences, take, until


def test_topics_are_served_in_rotation_and_each_keeps_its_order(service, client):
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


def test_the_first_failure_of_a_group_is_the_one_that_is_raised(service, client):
    sub = client.subscribe_many(["ops", service.add_topic("dev")])
    service.client().subscribe("ops")
    until(lambda: sub.stats()["ops"].last_error)
    service.end_streams("PERMISSION_DENIED")
    until(lambda: sub.stats()["dev"].last_error)
    pytest.raises(SubscriptionReplacedError, sub.get)


def test_a_flush_waits_for_the_other_topics_before_it_raises_for_one(service, client):
    dev = service.add_topic("dev")
    sub = client.subscribe_many(["ops", "dev"])
    service.say()
    (lost,) = take(sub, 1)
    (sequence,) = service.say(topic=dev)
    (kept,) = take(sub, 1)
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(lost)
    service.client().subscribe("ops")
    until(lambda: not sub.stats()["ops"].connected)
    service.heal("Acknowledge")
    service.delay("Acknowledge", 0.2)
    sub.mark_processed(kept)
    pytest.raises(SubscriptionReplacedError, sub.flush)
    assert service.cursor(topic=dev) == sequence


def test_topics_share_the_byte_bound_and_each_takes_one(service, client):
    topics = [service.add_topic(f"topic-{number}") for number in range(4)]
    for bound, queued in [(16_000, 3), (1, 1)]:
        with client.subscribe_many(topics, max_queued_bytes=bound) as sub:
            for topic in topics:
                service.say(10, size=1000, topic=topic)
            until(lambda sub=sub: is_full(sub))
            assert [topic.queued for topic in sub.stats().values()] == [queued] * 4


def test_a_list_with_a_strangers_delivery_marks_nothing(service, client):
    sub = client.subscribe("ops")
    other = service.client("other").subscribe("ops")
    service.say()
    ours = take(sub, 1)
    theirs = take(other, 1)
    pytest.raises(ValueError, sub.mark_processed, ours + theirs).match("another subscription")
    pytest.raises(TypeError, sub.mark_processed, [*ours, None]).match("NoneType")
    assert sub.stats().unmarked == 1 and sub.mark_processed([]) is True
