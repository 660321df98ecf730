"""The subscription's threaded code: the driver, the readers and the inbox."""

import queue
import sys
import threading
from types import SimpleNamespace

import pytest

from laichat_client import Backoff, DeadlineExceededError
from laichat_client._process import fork
from laichat_client._process.clock import monotonic
from laichat_client._proto import chat_pb2 as pb
from laichat_client._subscription.rules import acks
from laichat_client._subscription.rules.events import StreamEnded, Trigger
from laichat_client._subscription.threads import reader_turns
from laichat_client.errors import UnavailableError

from ..support.waiting import QUICK, in_thread, is_full, reconnect, sdk_threads, sequences, take, until


def frame_of(sequence):
    return pb.DeliveryMessage(message={"sequence": sequence}).SerializeToString()


def test_messages_that_wait_in_the_queue_do_not_make_a_stream_look_dead(fake, monkeypatch):
    said = fake.backlog(3)
    sub = fake.client().subscribe("ops", probe_interval=0.01)
    until(lambda: sub.stats().queued == 3)
    answers = []
    history = fake.server._service.History

    def record(agent, request):
        answers.append(history(agent, request))
        return answers[-1]

    monkeypatch.setattr(fake.server._service, "History", record)
    until(lambda: len(answers) >= 5)
    assert not answers[-1].messages, "the probe took a queued message for one that the stream withholds"
    assert sequences(take(sub, 3)) == said


def test_no_stream_is_opened_once_stop_has_returned(service, client):
    sub = client.subscribe("ops", reconnect=Backoff(1e-9, 1e-9))
    driver = sub._driver
    (feed,) = driver.feeds
    with driver.lock:  # No driver thread can see the stop before the reader reports.
        sub.stop()
        driver.dispatch(feed, StreamEnded(feed.machine.stream.number, UnavailableError("down")))
        driver.dispatch(feed, Trigger.TICK)
        assert feed not in driver.streams._to_open


def test_an_answer_with_a_cursor_below_the_ack_is_a_failure(fake, monkeypatch):
    fake.backlog(2)
    sub = fake.client().subscribe("ops")
    with monkeypatch.context() as patch:
        patch.setattr(fake.server._service, "Acknowledge", lambda *_: pb.AcknowledgeResponse(last_ack_sequence=1))
        sub.mark_processed(take(sub, 2))
        error = until(lambda: sub.stats().last_error)
        assert "the ACK of 2 with the cursor 1" in str(error)
        pytest.raises(DeadlineExceededError, sub.flush, timeout=0)
    sub.flush()
    assert fake.cursor() == 2


def test_the_queue_has_all_its_room_again_after_a_reconnect(service, client):
    service.backlog(3, size=1000)
    sub = client.subscribe("ops", max_queued_bytes=3900, reconnect=QUICK)
    until(lambda: sub.stats().queued == 3)
    service.end_streams()
    until(lambda: sub.stats().generation == 2)
    service.say(size=1000)
    until(lambda: is_full(sub))
    assert sub.stats().queued == 3


def test_a_restore_during_a_fork_skips_none_of_the_new_messages(service, client):
    sub = client.subscribe("ops", reconnect=QUICK)
    said = service.say(3)
    take(sub, 3)
    sub._driver.prepare_for_fork()
    sub._driver.pause_for_fork(monotonic() + 10)
    service.down()
    service.restore(said[0])
    service.say(3, content="new")
    service.up()
    until(lambda: not service.streams())
    sub._driver.resume_after_fork()
    assert [d.message.content == "new" for d in take(sub, 4)] == [False, True, True, True]


def test_a_frame_that_arrives_at_any_line_of_get_is_handed_out(service, client):
    """A trace function stands in for the reader, which appends without the lock."""
    sub = client.subscribe("ops")
    inbox = sub._driver.inbox
    (feed,) = sub._driver.feeds

    def put(sequence):
        inbox.put((feed, frame_of(sequence), monotonic()))

    def put_at_the_moment(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        if lines == moment and event == "line":
            put(2 * moment + 1)
        return put_at_the_moment

    for moment in range(1, 1000):
        put(2 * moment)
        take(sub, 1)
        lines = 0
        sys.settrace(put_at_the_moment)
        try:
            delivery = sub.get(0)
        finally:
            sys.settrace(None)
        if lines < moment:
            break
        assert delivery or sub.get(0), f"a frame that came at line {moment} was left in the queue"
    assert moment > 10


def test_the_inbox_behaves_as_a_queue(service, client):
    sub = client.subscribe("ops", max_queued=2)
    inbox = sub._driver.inbox
    (feed,) = inbox.feeds
    assert isinstance(inbox, queue.Queue) and inbox.empty()
    pytest.raises(queue.Empty, inbox.get_nowait)
    pytest.raises(queue.Empty, inbox.get, timeout=0.01)
    pytest.raises(ValueError, inbox.get, timeout=-1)

    for sequence in (1, 2):
        assert not inbox.full()
        inbox.put_nowait((feed, frame_of(sequence), monotonic()))
    assert inbox.full() and inbox.qsize() == 2
    pytest.raises(queue.Full, inbox.put_nowait, (feed, frame_of(3), monotonic()))
    pytest.raises(queue.Full, inbox.put, (feed, frame_of(3), monotonic()), timeout=0.01)
    assert not is_full(sub)

    blocked = in_thread(inbox.put, (feed, frame_of(3), monotonic()))
    until(lambda: is_full(sub))
    assert sequences(inbox.get(timeout=15) for _ in range(3)) == [1, 2, 3]
    assert blocked.result(5) is None and inbox.empty()


def test_a_backfill_gives_work_to_every_thread_that_waits(service, client):
    service.say(32)
    service.fail("History", "UNAVAILABLE", count=10_000)
    sub = client.subscribe("ops", after=0)
    all_at_work = threading.Barrier(16)
    workers = [in_thread(lambda: (sub.get(), all_at_work.wait(15))) for _ in range(16)]
    until(lambda: sub._driver.inbox._sleepers == 16)
    service.heal("History")
    assert [worker.exception(20) for worker in workers] == [None] * 16


def test_a_quiet_subscription_keeps_two_threads(service, client):
    before = sdk_threads()
    subs = [client.subscribe(service.add_topic(f"topic-{number}")) for number in range(10)]
    until(lambda: len(sdk_threads() - before) == 2 * len(subs))


def test_a_timer_that_a_reader_brings_forward_wakes_the_driver(service):
    # The pause outlasts the spare thread, so the other one sleeps until the new stream's minute is over.
    sub = service.client(timeout=60).subscribe("ops", after=0, probe_interval=0.05, reconnect=Backoff(0.6, 0.6))
    until(lambda: sub._driver.feeds[0].machine.probes.head_answered)
    service.fail("History", "UNAVAILABLE", count=10_000)  # So the next backfill reports nothing, and probes ping.
    reconnect(service, sub)
    pings = service.calls("GetTopic")
    until(lambda: service.calls("GetTopic") > pings)


def test_a_fork_goes_ahead_as_soon_as_the_streams_are_cancelled(service, client, monkeypatch):
    monkeypatch.setattr("laichat_client._subscription.threads.driver._CANCEL_WAIT", 60)
    sub = client.subscribe("ops")
    sub._driver.prepare_for_fork()
    in_thread(sub._driver.pause_for_fork, monotonic() + 60).result(10)
    until(lambda: not service.streams())


def test_a_reader_that_found_no_room_does_not_wait_if_the_queue_has_emptied_since(service, client):
    inbox = client.subscribe("ops")._driver.inbox
    assert inbox._wait_for_room(inbox.feeds[0], monotonic())


def test_a_reader_that_begins_to_wait_for_room_starts_the_repeats_of_the_last_ack(service, client, monkeypatch):
    monkeypatch.setattr(acks, "_REPEAT_INTERVAL", 0.01)
    sub = client.subscribe("ops", max_queued=1, probe_interval=60)
    service.say()
    sub.mark_processed(take(sub, 1))
    sub.flush()
    until(lambda: sub._driver.feeds[0].machine.wants_marks)
    service.say(2)
    until(lambda: service.calls("Acknowledge") > 2)


def test_a_delivery_that_is_put_back_wakes_a_thread_that_waits(service, client):
    sub = client.subscribe("ops")
    service.say()
    batch = take(sub, 1)
    waiting = in_thread(sub.get)
    until(lambda: sub._driver.inbox._sleepers)
    sub._driver.inbox.put_back([(d._origin, d) for d in batch])
    assert [waiting.result(10)] == batch


def test_a_flush_does_not_wait_for_the_ack_interval(service, client, monkeypatch):
    monkeypatch.setattr(acks, "_INTERVAL", 60)
    sub = client.subscribe("ops", probe_interval=60)
    for sequence in service.say(2):
        sub.mark_processed(take(sub, 1))
        sub.flush()
        assert service.cursor() == sequence


def test_the_process_keeps_no_closed_subscription(service, client):
    with client.subscribe("ops") as sub:
        assert sub._driver in fork.stream_owners()
    assert sub._driver not in fork.stream_owners()


def test_marks_are_stored_although_no_further_thread_can_start(service, client, monkeypatch):
    before = sdk_threads()
    sub = client.subscribe("ops")
    (sequence,) = service.say()
    (d,) = take(sub, 1)
    until(lambda: len(sdk_threads() - before) == 2)

    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(sub._driver.threads, "start", refuse)
    sub.mark_processed(d)
    sub.close()
    assert service.cursor() == sequence
    until(lambda: not service.streams() and sdk_threads() <= before)


@pytest.mark.parametrize(("turn_lasts", "busy_for"), [(30, 0), (0.01, 30)], ids=["gone quiet", "had its time"])
def test_a_reader_loses_its_turn_once_it_has_gone_quiet_or_had_its_time(monkeypatch, turn_lasts, busy_for):
    monkeypatch.setattr(reader_turns, "_TURN", turn_lasts)
    first = SimpleNamespace(frame_at=monotonic() + busy_for)
    second = SimpleNamespace(frame_at=monotonic())
    turn = reader_turns.ReaderTurns()
    turn.take(first)
    in_thread(turn.take, second).result(10)
    assert turn.holder is second
