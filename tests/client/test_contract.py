"""The promises of the service's Go SDK, which this one keeps. docs/go-sdk.rst numbers them."""

import inspect
import pickle
import subprocess
import sys
import traceback

import grpc
import pytest

from laichat_client import (
    Backoff,
    ChatError,
    Client,
    SubscriptionReplacedError,
    TokenError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from laichat_client._proto import rpc
from laichat_client.testing import FakeChatServer

from ..support.waiting import ROOT, sequences, take, until


def test_01_tls_is_the_default(service):
    with Client(service.address, service.token("bot"), timeout=1) as client, pytest.raises(UnavailableError):
        client.list_topics()
    assert service.calls("ListTopics") == 0


def test_02_every_call_carries_the_current_token(service):
    token = service.token("bot")
    client = service.client(token=lambda: token)
    sub = client.subscribe("ops")
    token = service.rotate_token("bot")
    service.end_streams()
    until(lambda: sub.stats().generation == 2)
    token = service.rotate_token("bot")
    posted = client.post_message("ops", "hello").message
    token = service.rotate_token("bot")
    sub.mark_processed(*take(sub, 1))
    sub.flush()
    assert service.cursor() == posted.sequence
    assert [service.calls(name) for name in ("Subscribe", "AgentPostMessage", "Acknowledge")] == [2, 1, 1]


@pytest.mark.parametrize("provider", [lambda: "", lambda: " \n", lambda: None, lambda: 1 / 0])
def test_03_without_a_token_no_call_is_sent(service, provider):
    client = service.client(token=provider)
    with pytest.raises(TokenError):
        client.list_topics()
    with pytest.raises(TokenError):
        client.subscribe(service.topic_id)
    assert service.calls("ListTopics") == service.calls("Subscribe") == 0


@pytest.mark.parametrize("use", [Client.get_topic, Client.subscribe])
def test_04_no_error_holds_the_token(service, use):
    revoked = service.token("bot")
    client = service.client()
    service.rotate_token("bot")
    with pytest.raises(UnauthenticatedError, match="<token>") as caught:
        use(client, service.topic_id)
    error = caught.value
    assert error.__context__ is None and error.__cause__ is None
    report = traceback.TracebackException(type(error), error, error.__traceback__.tb_next, capture_locals=True)
    assert revoked not in "".join(report.format()) + repr(error) + repr(vars(error)) + repr(pickle.dumps(error))


def test_05_the_token_alone_names_the_consumer(service):
    ann = service.client("ann").subscribe("ops")
    bob = service.client("bob").subscribe("ops")
    (sequence,) = service.say()
    ann.mark_processed(*take(ann, 1))
    ann.flush()
    assert sequences(take(bob, 1)) == [sequence]
    assert (service.cursor("ann"), service.cursor("bob")) == (sequence, 0)
    assert not any("consumer" in name for name in inspect.signature(Client.subscribe).parameters)


def test_06_only_marked_deliveries_are_acknowledged_and_the_rest_is_replayed(service, client):
    with client.subscribe("ops") as sub:
        said = service.say(3)
        first, _, third = take(sub, 3)
        sub.mark_processed(first)
        sub.mark_processed(third)
    assert service.cursor() == said[0]
    assert sequences(take(client.subscribe("ops"), 2)) == said[1:]


def test_07_an_ack_follows_the_order_of_delivery(service, client):
    sub = client.subscribe("ops")
    assert service.say(gap=99) + service.say(gap=3) + service.say(gap=6) == [100, 104, 111]
    d100, d104, d111 = take(sub, 3)
    for delivery, acks, cursor in [(d104, 0, 0), (d100, 1, 104), (d111, 2, 111)]:
        assert sub.mark_processed(delivery) is True
        sub.flush()
        assert (service.calls("Acknowledge"), service.cursor()) == (acks, cursor)


def test_08_subscribe_waits_for_the_ready_marker_and_hides_it(service, client):
    service.delay("Subscribe", 0.3)
    sub = client.subscribe("ops")
    assert service.streams() == service.calls("Subscribe") == 1
    assert sub.get(timeout=0.05) is None
    assert service.say() == sequences(take(sub, 1))


def test_09_an_older_generation_cannot_acknowledge(service, client):
    sub = client.subscribe("ops")
    (sequence,) = service.say()
    (old,) = take(sub, 1)
    service.end_streams()
    (new,) = take(sub, 1)
    assert sub.stats().generation == 2
    assert sub.mark_processed(old) is False
    sub.flush()
    assert service.calls("Acknowledge") == 0
    assert sub.mark_processed(new) is True
    sub.flush()
    assert service.cursor() == sequence


@pytest.mark.parametrize("ending", ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "OK", "reset"])
def test_10_a_reconnect_resumes_from_the_servers_cursor(service, client, ending):
    sub = client.subscribe("ops")
    said = service.say(2)
    sub.mark_processed(take(sub, 2)[0])
    sub.flush()
    service.reset() if ending == "reset" else service.end_streams(ending)
    assert sequences(take(sub, 1)) == said[1:]


def test_10_backoff_is_exponential_bounded_and_jittered():
    backoff = Backoff(initial=0.1, maximum=10)
    for failures, ceiling in [(1, 0.1), (2, 0.2), (5, 1.6), (8, 10), (100_000, 10)]:
        delays = {backoff.delay(failures) for _ in range(50)}
        assert len(delays) > 40
        assert ceiling / 2 <= min(delays) and max(delays) <= ceiling


def test_11_being_replaced_ends_the_subscription(service, client):
    old = client.subscribe("ops")
    new = service.client().subscribe("ops")
    with pytest.raises(SubscriptionReplacedError, match="'ops'"):
        next(old)
    old.close()
    assert service.say() == sequences(take(new, 1))
    assert service.calls("Subscribe") == 2


def test_12_a_new_consumer_starts_at_the_head_and_a_known_one_at_its_cursor(service, client):
    before = service.say()
    client.subscribe("ops").close()
    missed = service.say()
    sub = client.subscribe("ops")
    live = service.say()
    assert [(d.message.sequence, d.replay) for d in take(sub, 2)] == [(*missed, True), (*live, False)]
    assert [m.sequence for m in client.history("ops", after=0)] == before + missed + live


def test_13_the_helpers_call_their_rpcs(service, client):
    (topic,) = client.list_topics()
    assert client.get_topic("ops") == topic
    sub = client.subscribe(topic)
    posted = client.post_message(topic, "hello").message
    assert client.get_message(posted.id) == posted == next(client.history(topic))
    sub.mark_processed(*take(sub, 1))
    sub.flush()
    used = ["ListTopics", "GetTopic", "Subscribe", "AgentPostMessage", "GetMessage", "History", "Acknowledge"]
    assert all(map(service.calls, used)) and service.calls("PostMessage") == 0


@pytest.mark.parametrize("method", [rpc.PostMessage, rpc.CreateTopic, rpc.UpdateTopic])
def test_14_unimplemented_rpcs_have_no_helper(client, method):
    with pytest.raises(UnimplementedError):
        client._transport.call(method, method.request(), client._transport.scope())
    paths = [*ROOT.glob("laichat_client/_client.py"), *ROOT.glob("laichat_client/_calls/*.py")]
    source = "".join(path.read_text("utf-8") for path in paths)
    assert "rpc.AgentPostMessage" in source and f"rpc.{method.name}" not in source


def test_15_generated_code_matches_the_proto_and_the_check_notices_a_change(tmp_path):
    pytest.importorskip("grpc_tools", reason="grpcio-tools needs the newest protobuf")
    check = [sys.executable, ROOT / "tools/generate_protos.py", "--check"]
    assert subprocess.run(check).returncode == 0
    (tmp_path / "chat.proto").write_bytes((ROOT / "protos/chat.proto").read_bytes() + b"message Added {}")
    stale = subprocess.run([*check, "--protos", tmp_path], capture_output=True, text=True)
    assert stale.returncode == 1 and "make protos" in stale.stderr


def test_16_the_fake_speaks_real_grpc():
    with FakeChatServer() as server, grpc.insecure_channel(server.address) as channel:
        server.add_topic("ops")
        call = channel.unary_unary("/chat.ChatService/ListTopics")
        assert b"ops" in call(b"", timeout=5, metadata=[("authorization", f"Bearer {server.token('bot')}")])
        with pytest.raises(grpc.RpcError) as caught:
            call(b"", timeout=5)
        assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
        assert not isinstance(caught.value, ChatError)
