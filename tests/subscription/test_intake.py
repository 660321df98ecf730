"""What an agent sees of its subscription."""

import threading
from contextlib import ExitStack

import pytest

from laichat_client import ALL_TOPICS, ClosedError, SubscriptionReplacedError
from laichat_client._process.clock import monotonic
from laichat_client._subscription import Intake, SubscriptionOptions
from laichat_client._subscription.api import intake as intake_module

from ..support.waiting import QUICK, in_thread, sequences, until


@pytest.fixture
def new_intake(monkeypatch):
    monkeypatch.setattr(intake_module, "_MOST_AT_ONCE", 1)  # So that a test can look after each delivery.
    with ExitStack() as stack:

        def make(service, topics=("ops",), **options):
            intake = Intake(service.client()._service, SubscriptionOptions(reconnect=QUICK, **options))
            stack.callback(intake.close, hurry=True)
            if topics:
                intake.open(topics if topics is ALL_TOPICS else list(topics))
            return intake

        yield make


def take(intake, count):
    return [in_thread(intake.take).result(15)[0][0] for _ in range(count)]


def age_on_arrival(intake):
    [(d, arrived_at)] = in_thread(intake.take).result(15)
    intake.mark(d)
    return d.message.age - (monotonic() - arrived_at)


def reconnect(service, intake):
    generation = intake.stats()["ops"].generation
    service.end_streams()
    until(lambda: intake.stats()["ops"].generation > generation)


def test_what_is_taken_and_marked_is_stored_at_close(service, new_intake):
    intake = new_intake(service, ALL_TOPICS)
    assert intake.ready_topic_ids() == {service.topic_id}
    said = service.say(2)
    first, second = take(intake, 2)
    assert intake.mark(first) and intake.mark(first)
    assert [intake.is_pending(first), intake.is_pending(second)] == [False, True]
    waiting = in_thread(intake.take)
    intake.stop()
    assert waiting.result(5) == [] and intake.is_stopped()
    assert intake.mark(second)
    intake.close(hurry=False)
    assert service.cursor() == said[-1] and not intake.mark(second)


@pytest.mark.parametrize("slow_call", [None, "GetTopic", "Subscribe"])
def test_a_stop_before_or_during_open_ends_it(service, new_intake, slow_call):
    intake = new_intake(service, topics=None)
    if slow_call:
        service.delay(slow_call, 60)
    else:
        intake.stop()
    opening = in_thread(intake.open, ["ops"])
    until(lambda: not slow_call or service.calls(slow_call))
    intake.stop()
    assert isinstance(opening.exception(5), ClosedError)
    assert service.calls("Subscribe") == (slow_call == "Subscribe")


def test_a_failure_is_raised_although_a_stop_follows_it(service, new_intake):
    intake = new_intake(service)
    service.client().subscribe("ops")
    until(intake.is_stopped)
    intake.stop()
    pytest.raises(SubscriptionReplacedError, intake.take)


def test_a_failure_that_follows_a_stop_is_not_raised(service, new_intake):
    intake = new_intake(service)
    intake.stop()
    service.client().subscribe("ops")
    until(lambda: intake.stats()["ops"].last_error)
    assert intake.take() == []


def test_the_position_of_a_new_topic_is_asked_for_by_the_thread_that_takes(service, new_intake, monkeypatch):
    monkeypatch.setattr("laichat_client._subscription.threads.opening._NEW_TOPIC_INTERVAL", 0.01)
    threads = []
    intake = new_intake(service, ALL_TOPICS, after=lambda topic: threads.append(threading.current_thread()) or 0)
    dev = service.add_topic("dev")
    service.say(topic=dev)
    [(d, _)] = intake.take()
    assert d.topic.id == dev and intake.ready_topic_ids() == {service.topic_id, dev}
    assert threads == [threading.current_thread()] * 2


def test_either_delivery_of_a_replayed_message_marks_it(service, new_intake):
    intake = new_intake(service)
    said = service.say(3)
    old = take(intake, 3)
    reconnect(service, intake)
    assert not any(map(intake.is_pending, old))
    assert intake.mark(old[1])
    first, third = take(intake, 2)
    assert sequences([first, third]) == [said[0], said[2]]
    assert intake.is_pending(first) and not intake.is_pending(old[0])
    assert intake.mark(old[0]) and not intake.is_pending(first)
    assert intake.mark(first) and intake.mark(third) and intake.mark(old[2])
    until(lambda: service.cursor() == said[-1])


def test_a_delivery_of_an_ended_stream_cannot_end_the_next_one(service, new_intake):
    intake = new_intake(service)
    service.say()
    (old,) = take(intake, 1)
    intake.reconnect(old)
    (replay,) = take(intake, 1)
    intake.reconnect(old)
    assert intake.is_pending(replay)


@pytest.mark.parametrize("bound", ["count", "bytes"])
def test_a_topic_is_held_back_until_a_mark_or_a_reconnect(service, new_intake, monkeypatch, bound):
    if bound == "count":
        monkeypatch.setattr(intake_module, "MAX_UNMARKED", 3)
    intake = new_intake(service, max_queued_bytes=6000 if bound == "bytes" else 1 << 20)
    said = service.say(5)
    old = take(intake, 2)
    assert intake.is_flowing(old[0])
    old += take(intake, 1)
    assert not intake.is_flowing(old[0])

    waiting = in_thread(intake.take)
    until(lambda: intake.stats()["ops"].queued == 2)
    intake.mark(old[1])
    assert waiting.result(5)[0][0].message.sequence == said[3]
    assert not intake.is_flowing(old[0])

    reconnect(service, intake)
    assert sequences(take(intake, 3)) == [said[0], said[2], said[3]]
    assert not intake.is_flowing(old[0])
    intake.mark(old[0])
    assert sequences(take(intake, 1)) == said[4:]


def test_one_take_brings_what_is_waiting_up_to_the_bounds(service, new_intake, monkeypatch):
    monkeypatch.setattr(intake_module, "_MOST_AT_ONCE", 4)
    monkeypatch.setattr(intake_module, "MAX_UNMARKED", 6)
    intake = new_intake(service)
    said = service.say(10)
    until(lambda: intake.stats()["ops"].queued == 10)
    assert sequences([d for d, _ in intake.take()]) == said[:4]
    assert sequences([d for d, _ in intake.take()]) == said[4:6]


def test_a_replay_that_a_late_mark_finishes_while_it_is_taken_is_left_out(service, new_intake, monkeypatch):
    intake = new_intake(service)
    said = service.say(2)
    (old,) = take(intake, 1)
    reconnect(service, intake)
    get = intake._driver.get

    def get_and_mark(timeout):
        replay = get(timeout)
        intake.mark(old)
        return replay

    monkeypatch.setattr(intake._driver, "get", get_and_mark)
    assert sequences(take(intake, 1)) == said[1:]


def test_a_topic_without_a_stream_is_not_flowing(service, new_intake):
    intake = new_intake(service)
    service.say()
    (d,) = take(intake, 1)
    service.down()
    until(lambda: not intake.is_flowing(d))
    service.up()
    until(lambda: intake.is_flowing(d))


def test_a_busy_topic_may_use_the_whole_budget_but_leaves_each_other_its_share(service, new_intake):
    dev = service.add_topic("dev")
    intake = new_intake(service, ["ops", "dev"], max_queued_bytes=13_000)
    service.say(10)
    busy = take(intake, 6)
    assert not intake.is_flowing(busy[0])
    service.say(10, topic=dev)
    quiet = take(intake, 3)
    assert {d.topic.slug for d in quiet} == {"dev"} and not intake.is_flowing(quiet[0])


def test_deliveries_that_await_their_replay_still_count_against_the_budget(service, new_intake):
    dev = service.add_topic("dev")
    intake = new_intake(service, ["ops", "dev"], max_queued_bytes=13_000)
    service.say(topic=dev)
    intake.mark(*take(intake, 1))
    service.say(10)
    take(intake, 6)
    reconnect(service, intake)
    assert not intake.is_flowing(take(intake, 3)[0])


@pytest.mark.parametrize("reconnects", [False, True])
def test_the_time_that_a_topic_was_held_is_no_part_of_a_message_s_age(fake, new_intake, monkeypatch, reconnects):
    monkeypatch.setattr(intake_module, "MAX_UNMARKED", 1)
    intake = new_intake(fake)
    fake.say()
    (first,) = take(intake, 1)
    waiting = [fake.server.say("ops", "waits") for _ in range(2)]
    until(lambda: waiting[-1].age > 0.6)
    if reconnects:
        reconnect(fake, intake)
        take(intake, 1)
    intake.mark(first)
    released_at = monotonic()
    for _ in waiting:
        assert age_on_arrival(intake) < monotonic() - released_at + 0.3


def test_a_message_that_is_old_when_it_arrives_stays_old_after_a_burst(fake, new_intake, monkeypatch):
    monkeypatch.setattr(intake_module, "MAX_UNMARKED", 2)
    intake = new_intake(fake)
    fake.say(2)
    _, second = take(intake, 2)  # The first stays at work.
    until(lambda: second.message.age > 0.3)
    intake.mark(second)
    released_at = monotonic()
    until(lambda: monotonic() > released_at + 0.3)
    fake.server.say("ops", "late", age=0.25)
    assert age_on_arrival(intake) > 0.24
