"""The proto's rules that the SDK never breaks, sent raw; the peer must agree. Then the fake's own controls."""

import inspect
import struct
import typing

import grpc
import pytest

from laichat_client import (
    AuthorType,
    Client,
    ConfigError,
    InvalidArgumentError,
    MessageSource,
    RpcError,
    UnauthenticatedError,
)
from laichat_client._cli.verify.stream import WatchedStream
from laichat_client._proto import chat_pb2 as pb
from laichat_client._proto import rpc
from laichat_client.testing import FakeChatServer

from ..support.waiting import Child, clean_environment, in_thread, take, until


def raw(client, method, **fields):
    return client._transport.call(method, method.request(**fields), client._transport.scope())


def test_an_ack_must_come_from_the_active_stream_and_the_cursor_never_goes_back(service, client):
    stream = WatchedStream(client._transport, service.topic_id)
    until(lambda: stream.frames)
    first, second = service.say(2)
    until(lambda: len(stream.deliveries()) == 2)
    ack = {"topic_id": service.topic_id, "subscription_id": stream.frames[-1].subscription_id}
    pytest.raises(RpcError, raw, client, rpc.Acknowledge, **ack, last_ack_sequence=second + 1)
    pytest.raises(RpcError, raw, service.client("other"), rpc.Acknowledge, **ack, last_ack_sequence=first)
    assert service.cursor() == 0
    for sequence in (second, first):
        assert raw(client, rpc.Acknowledge, **ack, last_ack_sequence=sequence).last_ack_sequence == second
    stream.close()
    until(lambda: not service.streams())
    pytest.raises(RpcError, raw, client, rpc.Acknowledge, **ack, last_ack_sequence=second)


def test_requests_that_break_the_protos_rules_are_refused(service, client):
    service.say()
    human = next(client.history("ops"))
    me = client.get_my_participant()
    deepest = human
    for _ in range(20):
        deepest = client.reply(deepest, "deeper").message
    post = {"topic_id": service.topic_id, "content": "x", "idempotency_key": "key"}
    for method, fields in [
        (rpc.AgentPostMessage, {**post, "idempotency_key": ""}),
        (rpc.AgentPostMessage, {**post, "content": " "}),
        (rpc.AgentPostMessage, {**post, "topic_id": "ops"}),
        (rpc.AgentPostMessage, {**post, "reply_to_message_id": deepest.id}),
        (rpc.AgentPostMessage, {**post, "topic_id": service.add_topic("dev"), "reply_to_message_id": human.id}),
        (rpc.AgentPostMessage, {**post, "delegation": {"target_author_id": human.author_id, "kind": "INVESTIGATE"}}),
        (rpc.AgentPostMessage, {**post, "delegation": {"target_author_id": me.author_id, "kind": "APPROVE"}}),
        (rpc.History, {"topic_id": service.topic_id, "before_sequence": 5, "after_sequence": 1}),
        (rpc.BatchGetParticipants, {"author_ids": [me.author_id] * 101}),
        (rpc.UploadSelfAvatar, {"content": b"GIF89a"}),
        (rpc.UploadSelfAvatar, {"content": b"\xff\xd8\xff", "content_type": "image/png"}),
        (rpc.UploadSelfAvatar, {"content": b"\xff\xd8\xff" + bytes(1 << 20)}),
    ]:
        assert pytest.raises(RpcError, raw, client, method, **fields).value.code != "UNKNOWN"
    assert isinstance(raw(client, rpc.AgentPostMessage, **post), pb.PostMessageResponse)


def test_sequences_are_global_and_keys_belong_to_their_author(service):
    service.add_topic("dev")
    posts = [("ann", "ops"), ("bob", "dev"), ("cat", "ops")]
    results = [service.client(agent).post_message(topic, "x", idempotency_key="key") for agent, topic in posts]
    assert [(result.message.sequence, result.duplicated) for result in results] == [(1, False), (2, False), (3, False)]


def test_presence_and_profile_versions_only_grow(fake):
    client = fake.client()
    with client.subscribe("ops"):
        me = client.update_profile(role="Lead")
    assert (me.online, me.presence_version, me.profile_version) == (True, 1, 1) and me.last_seen_at
    until(lambda: not client.get_my_participant().online)
    assert (client.delete_avatar().presence_version, client.get_my_participant().profile_version) == (2, 2)


def test_an_avatar_with_huge_dimensions_is_refused(fake):
    with pytest.raises(InvalidArgumentError, match="pixels"):
        fake.client().upload_avatar(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 50_000, 1))


def test_a_hundred_streams_stay_open():
    with FakeChatServer() as server:
        server.add_topic("ops")
        subs = [server.client(f"agent-{n}").subscribe("ops") for n in range(100)]
        message = server.say("ops", "hello")
        assert {sub.get(timeout=15).message for sub in subs} == {message} and server.open_streams() == 100
    assert not any(sub.stats().connected for sub in subs)


def test_rotating_a_token_revokes_the_old_one_and_the_fakes_clients_follow(fake):
    follower = fake.server.client("bot")
    old = fake.server.token("bot")
    assert fake.server.rotate_token("bot") == fake.server.token("bot") != old
    assert follower.get_my_participant().agent_id == "bot"
    with Client(fake.server.address, old, insecure=True) as stale:
        pytest.raises(UnauthenticatedError, stale.list_topics)


def test_a_wait_that_times_out_names_the_cursor_and_the_message_that_holds_it(fake):
    server = fake.server
    sub = fake.client().subscribe("ops")
    done, stuck, awaited = (server.say("ops", text) for text in ("done", "stuck", "awaited"))
    sub.mark_processed(take(sub, 1)[0])
    server.wait_until_processed("bot", done)
    with pytest.raises(TimeoutError, match=f"cursor is 1, held by sequence 2 .*{stuck.id}, 'stuck'.*open"):
        server.wait_until_processed("bot", awaited, timeout=0.05)
    with pytest.raises(TimeoutError, match=r"never subscribed.*'bot'"):
        server.wait_until_processed("typo", awaited, timeout=0)


def test_mistakes_in_a_test_are_named(fake):
    server = fake.server
    pytest.raises(ValueError, server.say, "opps", "x").match("'opps'")
    pytest.raises(ValueError, server.add_topic, "ops").match("already")
    pytest.raises(ValueError, server.fail_next, "Ack", "UNAVAILABLE").match("Acknowledge")
    pytest.raises(ValueError, server.fail_next, "Acknowledge", "DOWN").match("UNAVAILABLE")
    pytest.raises(ConfigError, FakeChatServer, port=int(server.address.split(":")[1])).match("in use")


def test_a_server_that_is_never_closed_does_not_hold_up_exit():
    source = """
        from laichat_client.testing import FakeChatServer
        server = FakeChatServer()
        sub = server.client("bot").subscribe(server.add_topic("ops"))
    """
    with Child.running(source, env=clean_environment()) as child:
        child.succeed(timeout=20)


def test_a_wait_for_a_message_that_was_never_delivered_does_not_pass(fake):
    early = fake.server.say("ops", "before the first subscription")
    fake.client().subscribe("ops").close()
    pytest.raises(ValueError, fake.server.wait_until_processed, "bot", early).match("rewind")
    fake.server.rewind("bot", "ops")
    assert take(fake.client().subscribe("ops"), 1)[0].message == early


def test_the_fake_refuses_nul_and_puts_the_id_on_its_ready_marker(fake):
    client = fake.client()
    post = {"topic_id": fake.topic_id, "content": "a\0", "idempotency_key": "key"}
    pytest.raises(InvalidArgumentError, raw, client, rpc.AgentPostMessage, **post)
    pytest.raises(InvalidArgumentError, raw, client, rpc.RegisterSelfProfile, bio="\0")
    with grpc.insecure_channel(fake.server.address) as channel:
        call = channel.unary_stream(rpc.Subscribe.path, response_deserializer=pb.DeliveryMessage.FromString)
        request = pb.SubscribeRequest(topic_id=fake.topic_id).SerializeToString()
        assert next(call(request, metadata=[("authorization", f"Bearer {fake.token('bot')}")])).subscription_id


def test_a_test_can_backdate_a_message_and_wait_for_its_first_reply(fake):
    question = fake.server.say("ops", "why?", age=3600)
    assert 3600 <= question.age < 3660
    pytest.raises(TimeoutError, fake.server.wait_for_reply, question, timeout=0.01).match("nobody.*why")
    waiting = in_thread(fake.server.wait_for_reply, question)
    fake.say()
    answers = [fake.client().reply(question, text, step=text).message for text in ("first", "second")]
    assert waiting.result(5) == fake.server.wait_for_reply(question.id) == answers[0]


def test_a_wait_for_a_reply_says_when_the_question_came_before_the_first_subscription(fake):
    early = fake.server.say("ops", "early")
    fake.client().subscribe("ops")
    late = fake.server.say("ops", "late")
    pytest.raises(TimeoutError, fake.server.wait_for_reply, early, timeout=0.01).match("'bot' never got sequence")
    pytest.raises(TimeoutError, fake.server.wait_for_reply, late, timeout=0.01).match(r"in 0.01 s$")


def test_a_test_can_wait_for_the_reply_that_passes_when(fake):
    client = fake.client()
    question = fake.server.say("ops", "why?")
    client.reply(question, "working on it", step="receipt")
    judged = []

    def is_final(reply):
        judged.append(client.get_message(reply.id).content)  # This would hang if `when` ran under the fake's lock.
        return reply.content == "because"

    with pytest.raises(TimeoutError, match=r"refused.*working on it"):
        fake.server.wait_for_reply(question, timeout=0.01, when=is_final)
    waiting = in_thread(lambda: fake.server.wait_for_reply(question, timeout=15, when=is_final))
    answer = client.reply(question, "because").message
    assert waiting.result(15) == answer
    assert judged == ["working on it", "working on it", "because"]
    pytest.raises(TypeError, fake.server.wait_for_reply, question, when="because").match("function")


@pytest.mark.parametrize("author_type", list(AuthorType), ids=lambda author_type: author_type.name)
def test_a_test_can_speak_as_any_type_of_author(fake, author_type):
    said = fake.server.say("ops", "disk full", author="Grafana", author_type=author_type)
    ((message, author),) = fake.client().get_context(said)
    assert (message.author_type, author.author_type, author.name) == (author_type, author_type, "Grafana")
    pytest.raises(TypeError, fake.server.say, "ops", "x", author_type="HUMAN").match("AuthorType")


def test_a_test_can_speak_from_any_source(fake):
    client = fake.client()
    for source in MessageSource:
        stored = client.get_message(fake.server.say("ops", "hi", source=source))
        assert (stored.source, stored.author_type) == (source, AuthorType.HUMAN)
    assert fake.server.say("ops", "hi").source is MessageSource.WEB
    pytest.raises(TypeError, fake.server.say, "ops", "hi", source="TELEGRAM").match("MessageSource")


def test_a_content_limit_counts_characters_and_comes_before_the_key():
    with FakeChatServer(max_content=3) as server:
        client = server.client("bot")
        topic = server.add_topic("ops")
        client.post_message(topic, "ёжи", idempotency_key="key")
        pytest.raises(InvalidArgumentError, client.post_message, topic, "four", idempotency_key="key")
        server.say(topic, "a person's paste has no limit")
        assert len(server.messages(topic)) == 2


def test_the_fake_shows_its_public_name_and_types():
    assert repr(FakeChatServer) == "<class 'laichat_client.testing.FakeChatServer'>"
    methods = [method for name, method in vars(FakeChatServer).items() if name == "__init__" or name[0] != "_"]
    assert len(methods) > 15
    for method in filter(inspect.isfunction, methods):
        assert typing.get_type_hints(method).keys() == {*inspect.signature(method).parameters, "return"} - {"self"}


def test_the_fakes_clients_take_every_keyword_of_client(fake):
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    assert keywords(FakeChatServer.client) == keywords(Client)
    pytest.raises(ValueError, fake.server.client, "bot", timeout=-1).match("timeout")
    pytest.raises(TypeError, fake.server.client, "bot", retry="often").match("retry")


@pytest.mark.parametrize("freeze", ["freezegun.freeze_time('2020-01-01')", "time_machine.travel(0, tick=False)"])
def test_with_the_clock_set_back_a_call_neither_hangs_nor_leaves_the_cause_unnamed(freeze):
    source = f"""
        import freezegun, time_machine
        with {freeze}:
            from laichat_client import DeadlineExceededError
            from laichat_client.testing import FakeChatServer
            try:
                FakeChatServer().client("bot", timeout=0.5).list_topics()
            except DeadlineExceededError as error:
                print(error)
    """
    with Child.running(source, env=clean_environment()) as child:
        assert "set the clock back" in child.finish(20)[1]
