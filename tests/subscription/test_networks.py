"""Bad networks, bad servers, rivals and rotating tokens."""

import logging
import math
import sys
from contextlib import closing

import grpc
import pytest

from laichat_client import (
    Backoff,
    ChatError,
    Client,
    DeadlineExceededError,
    FileToken,
    RpcError,
    SubscriptionReplacedError,
    UnauthenticatedError,
    UnavailableError,
)

from ..support.link import Link
from ..support.waiting import in_thread, is_full, sequences, take, until

QUICK = Backoff(initial=0.01, maximum=0.05)


def test_a_silent_connection_is_replaced_and_so_is_the_one_for_calls(service):
    client = service.client(timeout=1)
    sub = client.subscribe("ops", probe_interval=0.2)
    service.freeze()
    said = service.say()
    (d,) = take(sub, 1)
    assert sequences([d]) == said and "silent" in str(sub.stats().last_error)
    assert not d.reply("still here").duplicated


def test_an_idle_stream_is_probed_and_kept_whatever_the_probe_is_told(service, client):
    sub = client.subscribe(service.topic_id, probe_interval=0.05)
    service.fail("History", "UNIMPLEMENTED", count=10_000)
    for code in ("DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAVAILABLE"):
        service.fail("GetTopic", code)
        probes = service.calls("GetTopic")
        until(lambda probes=probes: service.calls("GetTopic") > probes + 2)
    assert sub.stats().generation == 1


def test_pings_are_rarer_than_the_five_minutes_that_grpc_go_allows(service, client, monkeypatch):
    options = {}
    make_channel = grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *args: options.update(args[1]) or make_channel(*args))
    client.subscribe("ops")
    assert options["grpc.keepalive_time_ms"] > 300_000 and "grpc.keepalive_permit_without_calls" not in options


def test_a_stream_outlives_the_clients_timeout(service):
    sub = service.client(timeout=0.5).subscribe("ops", timeout=10)
    assert sub.get(timeout=1) is None
    assert sub.stats().last_error is None


def test_a_reconnect_that_never_becomes_ready_is_given_up(service):
    sub = service.client(timeout=0.5).subscribe("ops")
    service.delay("Subscribe", 60)
    service.end_streams()
    until(lambda: service.calls("Subscribe") >= 3)
    service.heal("Subscribe")
    assert service.say() == sequences(take(sub, 1))


def test_calls_recover_from_a_silent_connection(service, client):
    client.list_topics()
    service.freeze()
    pytest.raises(DeadlineExceededError, client.list_topics, timeout=0.2)
    assert len(client.list_topics()) == 1


@pytest.mark.parametrize("timeout", [3600, math.inf])
def test_a_long_timeout_is_not_spent_on_a_silent_connection(service, timeout):
    client = service.client(timeout=0.5)
    client.get_topic("ops", timeout=15)
    service.freeze()
    post = in_thread(lambda: client.post_message("ops", "hello", timeout=timeout))
    assert [post.result(15).message] == list(client.history("ops", timeout=15))


def test_the_tries_of_a_very_long_call_grow_until_a_slow_server_can_answer(service):
    service.delay("ListTopics", 0.3)
    client = service.client(timeout=0.1)
    assert len(in_thread(lambda: client.list_topics(timeout=math.inf)).result(15)) == 1


def test_a_slow_call_gets_all_of_an_ordinary_timeout_for_one_try(service):
    service.delay("ListTopics", 0.5)
    assert len(service.client(timeout=0.1).list_topics(timeout=60)) == 1
    assert service.calls("ListTopics") == 1


def test_a_call_that_times_out_breaks_no_other(service, client):
    client.list_topics()
    service.delay("GetMyParticipant", 1)
    service.delay("ListTopics", 60)
    slow = in_thread(client.get_my_participant)
    until(lambda: service.calls("GetMyParticipant"))
    pytest.raises(DeadlineExceededError, client.list_topics, timeout=0.1)
    assert client.get_topic("ops").slug == "ops"
    assert slow.result(5).agent_id == "bot" and service.calls("GetMyParticipant") == 1


def test_a_replaced_connection_is_closed_after_its_last_call(fake):
    client = fake.client()
    fake.delay("ListTopics", 60)
    for _ in range(5):
        client.get_topic("ops")
        pytest.raises(DeadlineExceededError, client.list_topics, timeout=0.05)
    assert fake.connections() == 5
    until(lambda: fake.link.open_connections() == 0)


def test_grpcs_own_backoff_does_not_prolong_an_outage(service, caplog):
    patient = [("grpc.initial_reconnect_backoff_ms", 100_000), ("grpc.max_reconnect_backoff_ms", 100_000)]
    client = service.client(channel_options=patient)
    sub = client.subscribe("ops", reconnect=QUICK)
    service.down()
    post = in_thread(client.post_message, "ops", "hello")
    attempts = service.connections()
    until(lambda: service.connections() > attempts + 10)
    service.up()
    assert take(sub, 1)[0].message == post.result(10).message
    assert ["reconnecting to 'ops'" in message for message in caplog.messages] == [True]


def test_a_flapping_server_is_not_hammered(fake):
    fake.fail("Subscribe", "UNAVAILABLE", count=10_000, after_commit=True)
    sub = fake.client().subscribe("ops")
    assert sub.get(timeout=1) is None
    assert 2 <= fake.calls("Subscribe") <= 6


@pytest.mark.parametrize("code", ["INTERNAL", "UNKNOWN", "CANCELLED"])
def test_a_proxys_codes_are_transient_only_after_the_first_ready(service, client, code):
    service.fail("Subscribe", code)
    assert pytest.raises(RpcError, client.subscribe, "ops").value.code == code
    sub = client.subscribe("ops")
    service.end_streams(code)
    until(lambda: sub.stats().generation == 2)


@pytest.mark.parametrize("after_commit", [False, True])
@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL"])
def test_a_lost_ack_is_resent_without_a_reconnect(service, client, code, after_commit):
    said = service.backlog(50)
    sub = client.subscribe("ops", max_queued=5)
    service.fail("Acknowledge", code, count=5, after_commit=after_commit)
    sub.mark_processed(*take(sub, 1))
    sub.flush()
    assert service.cursor() == said[0]
    assert sequences(take(sub, 49)) == said[1:] and sub.stats().generation == 1


def test_flush_takes_only_a_later_delivery_as_proof_of_an_ack_whose_reply_was_lost_with_its_stream(service, client):
    sub = client.subscribe("ops")
    (sequence,) = service.say()
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000, after_commit=True)
    sub.mark_processed(*take(sub, 1))
    until(lambda: service.cursor() == sequence)
    service.end_streams()
    until(lambda: sub.stats().generation == 2)
    pytest.raises(UnavailableError, sub.flush)
    assert service.say() == sequences(take(sub, 1))
    sub.flush()


def test_a_thread_that_is_killed_fails_the_subscription(service):
    tokens = [service.token("bot")]
    sub = service.client(token=lambda: tokens[0] if tokens else sys.exit()).subscribe("ops")
    service.say()
    tokens.clear()
    sub.mark_processed(*take(sub, 1))
    pytest.raises(ChatError, sub.get, timeout=10).match("died of SystemExit")


@pytest.mark.parametrize("trouble", ["refusing", "swallowing", "failing"])
def test_failed_attempts_leave_no_channel_behind(fake, trouble):
    client = fake.client(timeout=0.02 if trouble == "swallowing" else 10)
    topic = fake.server.client("bot").get_topic("ops")
    sub = client.subscribe(topic, reconnect=Backoff(0.001, 0.002), timeout=0.5)
    fake.fail("Subscribe", "UNAVAILABLE", count=10_000)
    setattr(fake.link, trouble, True)
    fake.reset()
    until(lambda: fake.connections() > (300 if trouble == "failing" else 30), timeout=60)
    sub.close()
    fake.link.refusing = False
    fake.link.swallowing = False
    if trouble == "swallowing":
        fake.reset()  # gRPC gives a handshake 20 s, even on a closed channel.
    fake.heal("Subscribe")
    assert fake.client().subscribe(topic).get(timeout=1.2) is None  # Time for a channel that was left to redial.
    until(lambda: fake.link.open_connections() == 1, timeout=5)


def assert_replaced_without_a_fight(service, said):
    old = service.client().subscribe("ops", max_queued=10)
    until(lambda: old.stats().queued == 10)
    (first,) = take(old, 1)
    assert service.client("bystander").subscribe("ops").get(timeout=0.4) is None  # Time to fill gRPC's window.
    new = service.client().subscribe("ops")
    old.mark_processed(first)
    until(lambda: not old.stats().connected)  # Without the application reading on.
    pytest.raises(SubscriptionReplacedError, next, old)
    assert sequences(take(new, len(said))) == said and new.stats().generation == 1


@pytest.mark.parametrize("code", ["FAILED_PRECONDITION", "ABORTED", "UNAUTHENTICATED", "UNKNOWN", "UNAVAILABLE"])
def test_a_replaced_subscriber_with_a_backlog_stops_whatever_its_ack_is_told(service, code, monkeypatch):
    monkeypatch.setattr("laichat_client._subscription.rules.machine.FAILING_ACK_LIMIT", 1.0)
    said = service.backlog(1500, size=2000)
    service.fail("Acknowledge", code, count=10_000)
    assert_replaced_without_a_fight(service, said)


@pytest.mark.parametrize("code", [2, 3, 5, 7, 9, 14, 16])
def test_a_replaced_subscriber_with_a_deep_backlog_stops_against_grpc_go(start_peer, code):
    service = start_peer("-stale-code", str(code))
    assert_replaced_without_a_fight(service, service.backlog(100_000, size=200))


def test_connections_that_grpc_go_ages_out_lose_nothing(start_peer):
    service = start_peer("-max-age", "500ms")
    sub = service.client().subscribe("ops")
    service.peer.drip(service.topic_id, 100, every=0.04)
    loop = in_thread(lambda: {d.message.sequence for d in sub if sub.mark_processed(d)})
    until(lambda: service.cursor() == 100, timeout=30)
    sub.stop()
    assert loop.result(5) == set(range(1, 101)) and sub.stats().generation > 1


def test_a_stalled_subscriber_with_nothing_to_acknowledge_notices_a_takeover(service, client):
    service.backlog(100)
    sub = client.subscribe("ops", max_queued=10)
    until(lambda: sub.stats().queued == 10)
    sub.mark_processed(*take(sub, 1))
    sub.flush()
    service.client().subscribe("ops")
    until(lambda: isinstance(sub.stats().last_error, SubscriptionReplacedError), timeout=10)


def test_one_rejected_ack_leads_to_a_reconnect_also_on_a_busy_topic_without_history(service, client):
    service.fail("History", "UNIMPLEMENTED", count=10_000)
    sub = client.subscribe("ops")
    said = service.say()
    service.fail("Acknowledge", "FAILED_PRECONDITION", count=2)  # Once on each connection.
    sub.mark_processed(*take(sub, 1))
    until(lambda: said.extend(service.say()) or sub.stats().generation == 2)
    assert sequences(take(sub, len(said) - 1)) == said[1:]  # The repeated ACK was accepted.


def test_a_subscription_can_choose_to_take_its_topic_back(service, client):
    stubborn = client.subscribe("ops", reconnect_when_replaced=True)
    pytest.raises(SubscriptionReplacedError, service.client().subscribe("ops").get)
    assert service.say() == sequences(take(stubborn, 1))


def test_a_token_file_can_lag_behind_the_rotation(service, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "token"
    old = service.token("bot")
    file.write_text(old)
    sub = service.client(token=FileToken(file)).subscribe("ops", reconnect=QUICK)
    (sequence,) = service.say()
    new = service.rotate_token("bot")
    sub.mark_processed(*take(sub, 1))
    until(lambda: isinstance(sub.stats().last_error, UnauthenticatedError))
    file.write_text(new)
    sub.flush()
    assert (service.cursor(), sub.stats().generation) == (sequence, 1)
    file.unlink()
    service.end_streams()
    until(lambda: "cannot read the token file" in str(sub.stats().last_error))
    file.write_text(new)
    until(lambda: sub.stats().generation == 2)
    assert "<token>" in caplog.text and old not in caplog.text and new not in caplog.text


def test_a_revoked_static_token_is_terminal_at_once(service, client):
    sub = client.subscribe("ops", reconnect=QUICK)
    service.rotate_token("bot")
    service.end_streams()
    pytest.raises(UnauthenticatedError, sub.get, timeout=10)
    assert service.calls("Subscribe") == 2


@pytest.mark.parametrize("trouble", ["History is refused", "a slow link", "the notice comes late"])
def test_a_replaced_subscriber_never_evicts_its_successor(fake, trouble):
    fake.backlog(30, size=10_000)
    with closing(Link(fake.server.address, rate=100_000 if trouble == "a slow link" else None)) as link:
        with Client(f"http://{link.address}", fake.token("bot")) as client:
            old = client.subscribe("ops", max_queued=2)
            (first,) = take(old, 1)
            if trouble == "History is refused":
                fake.fail("History", "PERMISSION_DENIED", count=10_000)
            fake.server.delay_takeover_notice(1 if trouble == "the notice comes late" else 0)
            new = fake.client().subscribe("ops")
            old.mark_processed(first)
            until(lambda: fake.say() and isinstance(old.stats().last_error, SubscriptionReplacedError))
    assert fake.calls("Subscribe") == 3 and new.stats().connected


def test_a_stream_that_delivers_nothing_although_calls_work_is_replaced(fake):
    fake.server.delay_first_delivery(600)
    sub = fake.client(timeout=1).subscribe("ops", probe_interval=0.2)
    fake.heal("Subscribe")
    assert fake.say() == sequences(take(sub, 1)) and "silent" in str(sub.stats().last_error)


def test_a_stream_left_on_a_draining_connection_that_goes_silent_is_replaced(start_peer):
    service = start_peer("-max-age", "500ms", "-grace", "0")
    sub = service.client(timeout=1).subscribe("ops", probe_interval=0.3)
    until(lambda: service.connections() > 3)
    service.freeze()
    assert service.say() == sequences(take(sub, 1))


def test_a_message_that_takes_longer_than_the_probes_patience_arrives(fake):
    with closing(Link(fake.server.address, rate=100_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot"), timeout=0.5) as client:
            sub = client.subscribe("ops", probe_interval=0.2, timeout=10)
            assert fake.say(size=200_000) == sequences(take(sub, 1)) and sub.stats().generation > 1


def test_no_ack_waits_behind_a_probe(service, client):
    sub = client.subscribe("ops", probe_interval=0.1)
    (sequence,) = service.say()
    (d,) = take(sub, 1)
    service.delay("GetTopic", 60)
    service.fail("History", "UNIMPLEMENTED", count=10_000)
    probes = service.calls("GetTopic")
    until(lambda: service.calls("GetTopic") > probes)
    sub.mark_processed(d)
    sub.flush(timeout=2)
    assert service.cursor() == sequence


def test_a_full_queue_does_not_hide_an_outage(service, caplog):
    service.backlog(50)
    sub = service.client(timeout=1).subscribe("ops", max_queued=5, probe_interval=0.2)
    until(lambda: is_full(sub))
    service.down()
    until(lambda: not sub.stats().connected and sub.stats().last_error and "went silent" in caplog.text, timeout=5)


def test_a_token_that_is_revoked_under_a_live_stream_ends_it_at_the_next_ack(service, client):
    sub = client.subscribe("ops")
    service.say()
    service.rotate_token("bot")
    sub.mark_processed(*take(sub, 1))
    pytest.raises(UnauthenticatedError, sub.get, timeout=10)
