"""The plain loop: taking, marking, flushing and closing."""

import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from laichat_client import (
    ClosedError,
    DeadlineExceededError,
    MessageTooLargeError,
    PermissionDeniedError,
    RpcError,
    UnavailableError,
)
from laichat_client._proto import chat_pb2 as pb
from laichat_client._subscription.api.flush import Flush

from ..support.waiting import (
    Child,
    clean_environment,
    in_thread,
    is_full,
    sdk_threads,
    sequences,
    take,
    until,
    warnings_in,
)

BAD_UTF8 = b"\x0a\x05\x10\x02\x3a\x01\xff"  # Sequence 2, with one invalid byte as its content.


def test_a_backlog_goes_through_the_plain_loop_with_few_acks_and_no_log(service, client, caplog):
    caplog.set_level(logging.INFO, "laichat_client")
    said = service.backlog(3000, gap=1)
    seen = []
    with client.subscribe("ops") as sub:
        for d in sub:
            seen.append(d.message.sequence)
            sub.mark_processed(d)
            if len(seen) == len(said):
                sub.stop()
    assert seen == said and service.cursor() == said[-1]
    assert service.calls("Acknowledge") < 600
    assert caplog.records == []


def test_marks_are_acknowledged_without_a_flush(service, client):
    sub = client.subscribe("ops")
    for _ in range(3):
        (sequence,) = service.say()
        sub.mark_processed(*take(sub, 1))
        until(lambda sequence=sequence: service.cursor() == sequence, timeout=5)


def test_several_threads_share_the_deliveries(service, client):
    said = service.backlog(1000)
    sub = client.subscribe("ops", max_queued=7)
    loops = [in_thread(lambda: [d for d in sub if sub.mark_processed(d)]) for _ in range(4)]
    until(lambda: service.cursor() == said[-1])
    sub.stop()
    assert sorted(sequences(d for loop in loops for d in loop.result(5))) == said


def test_marking_twice_is_harmless_and_marking_the_wrong_thing_is_an_error(service, client):
    sub = client.subscribe("ops")
    other = service.client("other").subscribe("ops")
    said = service.say(2)
    first, _ = take(sub, 2)
    assert sub.mark_processed(first) is sub.mark_processed(first) is True
    pytest.raises(ValueError, other.mark_processed, first).match("another subscription")
    pytest.raises(TypeError, sub.mark_processed, first.message).match("takes a Delivery")
    pytest.raises(TypeError, pickle.dumps, first).match("to_dict")
    sub.flush()
    assert service.cursor() == said[0]


@pytest.mark.parametrize(
    ("bound", "queued"), [({"max_queued": 5}, 5), ({"max_queued_bytes": 3900}, 3), ({"max_queued_bytes": 1}, 1)]
)
def test_the_queue_is_bounded_and_always_admits_one(service, client, bound, queued):
    said = service.backlog(30, size=1000)
    sub = client.subscribe("ops", **bound)
    until(lambda: is_full(sub))
    assert sub.stats().queued == queued
    assert sequences(take(sub, 30)) == said


def test_stop_leaves_the_stream_open_for_the_last_marks(service, client):
    sub = client.subscribe("ops")
    said = service.say(3)
    first, second = take(sub, 2)
    sub.stop()
    assert list(sub) == []
    pytest.raises(ClosedError, sub.get)
    assert sub.mark_processed(first) is True
    sub.close()
    assert sub.mark_processed(second) is False
    assert service.cursor() == said[0]


def test_a_stopped_subscription_does_not_reconnect(service, client):
    before = sdk_threads()
    sub = client.subscribe("ops")
    sub.stop()
    service.end_streams()
    until(lambda: not sdk_threads() - before)
    assert service.calls("Subscribe") == 1


def test_closing_the_client_flushes_and_ends_the_threads(service, client):
    before = sdk_threads()
    sub = client.subscribe("ops")
    (sequence,) = service.say()
    service.delay("Acknowledge", 0.2)
    sub.mark_processed(*take(sub, 1))
    loop = in_thread(list, sub)
    client.close()
    assert service.cursor() == sequence and loop.result(5) == []
    assert sdk_threads() <= before
    until(lambda: service.streams() == 0)


def test_a_mark_that_comes_while_close_is_flushing_does_not_count(service, client):
    sub = client.subscribe("ops")
    said = service.say(2)
    first, second = take(sub, 2)
    service.delay("Acknowledge", 0.3)
    sub.mark_processed(first)
    closing = in_thread(sub.close)
    pytest.raises(ClosedError, sub.get, timeout=15)
    assert sub.mark_processed(second) is False
    closing.result(15)
    assert service.cursor() == said[0]


def test_the_subscriptions_of_a_client_share_one_timeout_at_close(service, client, monkeypatch):
    deadlines = []
    monkeypatch.setattr(Flush, "wait", lambda _, deadline: deadlines.append(deadline))
    client.subscribe("ops")
    client.subscribe(service.add_topic("dev"))
    client.close()
    first, second = deadlines
    assert first == second


def test_subscribe_raises_within_its_timeout_and_leaves_nothing_running(service, client):
    before = sdk_threads()
    service.delay("Subscribe", 60)
    pytest.raises(DeadlineExceededError, client.subscribe, "ops", timeout=0.3)
    service.down()
    pytest.raises(UnavailableError, client.subscribe, service.topic_id, timeout=0.5)
    assert sdk_threads() <= before


def test_subscribe_retries_until_the_server_is_ready(service, client):
    service.fail("Subscribe", "UNAVAILABLE", count=2)
    assert client.subscribe("ops").stats().generation == 1


def test_a_terminal_failure_drops_the_queue_and_is_raised_every_time(service, client):
    service.backlog(5)
    sub = client.subscribe("ops")
    until(lambda: sub.stats().queued == 5)
    service.end_streams("PERMISSION_DENIED")
    until(lambda: not sub.stats().connected)
    for read in (sub.get, lambda: list(sub), lambda: list(sub.drain())):
        pytest.raises(PermissionDeniedError, read)


def test_a_message_of_64_mib_arrives_and_a_larger_one_is_terminal(service):
    sub = service.client(timeout=60).subscribe("ops")
    service.say(size=64 << 20)
    assert len(sub.get(timeout=60).message.content) == 64 << 20
    service.say(size=65 << 20)
    pytest.raises(MessageTooLargeError, sub.get, timeout=60)
    assert service.calls("Subscribe") == 1


def test_flush_raises_until_the_server_confirms(service, client):
    sub = client.subscribe("ops")
    (sequence,) = service.say()
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(*take(sub, 1))
    pytest.raises(DeadlineExceededError, sub.flush, timeout=0.3).match(f"sequence {sequence}.*UNAVAILABLE")
    assert sub.stats().acked_sequence == 0
    service.heal("Acknowledge")
    sub.flush()
    assert service.cursor() == sub.stats().acked_sequence == sequence


def test_flush_raises_when_a_reconnect_voids_the_marks(service, client):
    sub = client.subscribe("ops")
    service.say()
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(*take(sub, 1))
    flush = in_thread(sub.flush)
    until(lambda: service.calls("Acknowledge"))
    service.end_streams()
    assert isinstance(flush.exception(5), UnavailableError)
    (replayed,) = take(sub, 1)
    service.heal("Acknowledge")
    pytest.raises(UnavailableError, sub.flush).match("replayed")
    sub.mark_processed(replayed)
    sub.flush()


def test_a_failed_flush_at_close_is_only_logged(service, caplog):
    sub = service.client(timeout=1).subscribe("ops")
    service.say()
    service.delay("Acknowledge", 60)
    sub.mark_processed(*take(sub, 1))
    sub.close()
    sub.close()
    assert ["replayed" in warning for warning in warnings_in(caplog)] == [True]


def test_a_second_different_reply_needs_a_step_of_its_own(service, client):
    sub = client.subscribe("ops")
    service.say()
    (d,) = take(sub, 1)
    pytest.raises(ValueError, d.reply, "").match("empty")
    assert [d.reply("working").duplicated, d.reply("working").duplicated] == [False, True]
    pytest.raises(ValueError, d.reply, "done").match("step=")
    service.fail("AgentPostMessage", "INTERNAL", count=2, after_commit=True)
    pytest.raises(RpcError, d.reply, "done", step="result")
    pytest.raises(ValueError, d.reply, "would be dropped", step="result")
    assert [own.message.content for own in take(sub, 2)] == ["working", "done"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("garbage", "runtime"),
    [(b"\xff", "upb"), (b"\xff" * 40_000, "upb"), (BAD_UTF8, "python")],
    ids=["small", "large", "UTF-8"],
)
def test_a_garbled_frame_is_one_terminal_error(garbage, runtime, first):
    streams = []
    good = pb.DeliveryMessage(message={"sequence": 1}, subscription_id="id").SerializeToString()

    def subscribe(request, context):
        streams.append(ended := threading.Event())
        context.add_callback(ended.set)
        yield from [pb.DeliveryMessage(ready=True).SerializeToString(), *[good] * (not first), garbage]
        ended.wait(30)

    methods = {
        "Subscribe": grpc.unary_stream_rpc_method_handler(subscribe),
        "GetTopic": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    }
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("chat.ChatService", methods)])
        address = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        source = f"from laichat_client import Client; list(Client({address!r}, 'token').subscribe('ops'))"
        with Child("-c", source, env=clean_environment(PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=runtime)) as child:
            errors = child.finish(20)[2]
        server.stop(None)
    assert (
        errors.endswith("RpcError: DATA_LOSS: the server sent a message that cannot be decoded\n") and len(streams) == 1
    )
