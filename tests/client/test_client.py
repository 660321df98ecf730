import uuid
from contextlib import closing, suppress

import pytest

import laichat_client
from laichat_client import (
    AuthorType,
    ClosedError,
    DeadlineExceededError,
    Delegation,
    IdempotencyConflictError,
    MembershipChange,
    MessageSource,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
    RpcError,
    UnavailableError,
)
from laichat_client._calls import participants
from laichat_client._calls.keys import reply_key
from laichat_client._proto import chat_pb2 as pb

from ..support.services import FakeService
from ..support.waiting import in_thread, until

UNKNOWN_ID = "0b6f6c1e-6d0c-4a53-9a43-1c2f5f0e7a11"
PNG, JPEG, WEBP = b"\x89PNG\r\n\x1a\n" + bytes(30), b"\xff\xd8\xff\xe0" + bytes(30), b"RIFF\0\0\0\0WEBPVP8 " + bytes(30)


def test_making_a_client_touches_no_network(service, client):
    assert service.connections() == 0


def test_a_topic_is_a_topic_a_uuid_or_a_slug(service, client):
    topic = client.get_topic("ops")
    for name in [topic, topic.id, topic.id.upper(), uuid.UUID(topic.id), " ops\n", "Ops"]:
        assert client.get_topic(name) == topic
        assert client.post_message(name, "hello", idempotency_key="key").message.topic_id == topic.id


def test_a_slug_is_resolved_once(service, client):
    for _ in range(3):
        client.post_message("ops", "hello")
    assert service.calls("GetTopic") == 1


def test_what_is_unknown_is_named(client):
    for call, name in [
        (client.history, "opps"),
        (client.subscribe, "opps"),
        (client.get_message, UNKNOWN_ID),
        (client.get_participant, UNKNOWN_ID),
    ]:
        with pytest.raises(NotFoundError, match=name):
            call(name)


BAD_INPUT = [
    (lambda c: c.post_message("ops", " \n"), ValueError, "content is empty"),
    (lambda c: c.post_message("ops", b"hi"), TypeError, "content"),
    (lambda c: c.post_message("ops", "a\ud800"), ValueError, "content .*surrogate"),
    (lambda c: c.post_message("ops", "a\0b"), ValueError, "content .*NUL"),
    (lambda c: c.update_profile(aliases={"ru": "\0"}), ValueError, "alias .*NUL"),
    (lambda c: c.get_context(UNKNOWN_ID, recent=-1), ValueError, "recent"),
    (lambda c: c.wait_for_reply(UNKNOWN_ID, timeout=None), TypeError, "timeout"),
    (lambda c: c.wait_for_reply(UNKNOWN_ID, timeout=1, when="yes"), TypeError, "when"),
    (lambda c: c.subscribe("ops", after=None), ValueError, "after=0"),
    (lambda c: c.subscribe("ops", after="7"), TypeError, "after"),
    (lambda c: c.subscribe("ops", after=True), TypeError, "after"),
    (lambda c: c.subscribe("ops", after=-1), ValueError, "after"),
    (lambda c: c.subscribe_many([]), ValueError, "topics is empty"),
    (lambda c: c.subscribe_many("ops"), TypeError, "topics must be a list"),
    (lambda c: c.subscribe_many(["ops", 7]), TypeError, "topic"),
    (lambda c: c.subscribe_many(["ops"], after=7), ValueError, "after must be 0 or a function"),
    (lambda c: c.subscribe_many(["ops"], max_queue=7), TypeError, "subscribe_many.*'max_queue'"),
    (lambda c: c.post_message("", "hi"), ValueError, "topic is empty"),
    (lambda c: c.post_message(["ops"], "hi"), TypeError, "topic"),
    (lambda c: c.post_message("ops", "hi", idempotency_key=""), ValueError, "idempotency_key"),
    (lambda c: c.post_message("ops", "hi", reply_to=7), TypeError, "reply_to"),
    (lambda c: c.post_message("ops", "hi", delegate_to="x", delegation_kind=""), ValueError, "delegation_kind"),
    (lambda c: c.reply(UNKNOWN_ID, ""), ValueError, "content"),
    (lambda c: c.reply(UNKNOWN_ID, "hi", step=""), ValueError, "step"),
    (lambda c: c.history("ops", limit=-1), ValueError, "limit"),
    (lambda c: c.history("ops", before="7"), TypeError, "before"),
    (lambda c: c.history("ops", after=None), ValueError, "after=0"),
    (lambda c: c.list_topics(timeout=-1), ValueError, "timeout"),
    (lambda c: c.sync_topic_memberships("ops"), TypeError, "topics must be a list"),
    (lambda c: c.get_participants(UNKNOWN_ID), TypeError, "ids must be a list"),
    (lambda c: c.update_profile(aliases=["Mira"]), TypeError, "aliases"),
    (lambda c: c.upload_avatar(b"GIF89a"), ValueError, "PNG, JPEG or WebP"),
    (lambda c: c.upload_avatar("absent.png"), FileNotFoundError, "absent.png"),
    (lambda c: c.subscribe("ops", max_queued=0), ValueError, "max_queued"),
    (lambda c: c.subscribe("ops", probe_interval=0), ValueError, "probe_interval"),
]


def test_bad_input_is_named_before_anything_is_sent(service, client):
    for call, error, cause in BAD_INPUT:
        with pytest.raises(error, match=cause):
            call(client)
    assert service.connections() == 0


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("INVALID_ARGUMENT", "InvalidArgumentError"),
        ("PERMISSION_DENIED", "PermissionDeniedError"),
        ("FAILED_PRECONDITION", "FailedPreconditionError"),
        ("DATA_LOSS", "RpcError"),
    ],
)
def test_a_refusal_is_raised_without_a_retry(service, client, code, error):
    service.fail("ListTopics", code, details="no")
    with pytest.raises(RpcError) as caught:
        client.list_topics()
    assert (type(caught.value), caught.value.code, caught.value.details) == (getattr(laichat_client, error), code, "no")


@pytest.mark.parametrize("code", ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"])
def test_a_lost_reply_to_a_post_is_retried_with_the_same_key(service, client, code):
    service.fail("AgentPostMessage", code, count=2, after_commit=True)
    result = client.post_message("ops", "hello")
    assert list(client.history("ops")) == [result.message]
    assert service.calls("AgentPostMessage") == 3


def test_a_failed_post_carries_its_key(service, client):
    service.fail("AgentPostMessage", "UNAVAILABLE", count=10_000, after_commit=True)
    with pytest.raises(UnavailableError) as caught:
        client.post_message("ops", "hello", timeout=0.5)
    assert service.calls("AgentPostMessage") < 10
    service.heal("AgentPostMessage")
    assert client.post_message("ops", "hello", idempotency_key=caught.value.idempotency_key).duplicated


def test_one_timeout_covers_all_steps_of_a_call(service):
    service.delay("GetTopic", 0.8)
    service.delay("AgentPostMessage", 0.8)
    with pytest.raises(DeadlineExceededError):
        service.client(timeout=1).post_message("ops", "hello")
    assert service.client(timeout=0.1).post_message("ops", "hello", timeout=60).message.content == "hello"


@pytest.mark.parametrize("trouble", ["slow", "retrying"])
def test_close_ends_calls_in_flight_and_refuses_new_ones(service, trouble):
    client = service.client(timeout=60)
    service.delay("ListTopics", 60) if trouble == "slow" else service.fail("ListTopics", "UNAVAILABLE", count=10_000)
    call = in_thread(client.list_topics)
    until(lambda: service.calls("ListTopics"))
    client.close()
    assert isinstance(call.exception(5), ClosedError)
    for later in (client.list_topics, lambda: client.subscribe(service.topic_id)):
        pytest.raises(ClosedError, later)


def test_a_key_from_another_topic_or_parent_is_a_conflict(service, client):
    service.add_topic("dev")
    first = client.post_message("ops", "first", idempotency_key="key")
    again = client.post_message("ops", "other words", idempotency_key="key")
    assert (first.duplicated, again.duplicated, again.message) == (False, True, first.message)
    for topic, parent in [("dev", None), ("ops", first)]:
        with pytest.raises(IdempotencyConflictError, match=first.message.id):
            client.post_message(topic, "first", reply_to=parent, idempotency_key="key")


def test_a_reply_is_posted_once_for_each_step(service, client, caplog):
    service.say()
    question = next(client.history("ops"))
    answer = client.reply(question, "yes").message
    assert (answer.reply_to_message_id, answer.root_message_id, answer.reply_depth) == (question.id, question.id, 1)
    assert (answer.author_type, answer.source) == (AuthorType.AGENT, MessageSource.AGENT)
    assert client.reply(question, "yes").duplicated and not caplog.messages
    assert service.client().reply(question.id.upper(), "yes, again").message == answer
    assert [question.id in text and "dropped" in text for text in caplog.messages] == [True]
    assert client.post_message(
        "ops", "?", reply_to=question, idempotency_key=reply_key(question.id, "reply")
    ).duplicated
    assert not client.reply(question, "more", step="details").duplicated


def test_the_depth_limit_ends_a_chain_of_agents(client):
    chain = [client.post_message("ops", "root").message]
    for _ in range(20):
        chain.append(client.reply(chain[-1], "deeper").message)
    assert client.get_reply_chain(chain[-1].id) == chain
    pytest.raises(ReplyDepthError, client.reply, chain[-1], "too deep")
    for parent in (chain[-1], chain[-1].id):
        pytest.raises(ReplyDepthError, client.post_message, "ops", "too deep", reply_to=parent)


def test_at_the_depth_limit_each_person_is_answered_beside_their_message(fake):
    client, parent = fake.client(), None
    for _ in range(20):
        parent = fake.server.say("ops", "deeper", reply_to=parent)
    for _ in range(2):
        question = fake.server.say("ops", "and?", reply_to=parent)
        answer = client.reply(question, "yes")
        assert (answer.message.reply_to_message_id, answer.duplicated) == (parent.id, False)
        assert client.reply(question, "yes").duplicated


def test_delegation_takes_a_participant_a_uuid_or_an_agent_id(service, client):
    expert = service.client("expert")
    target = expert.get_my_participant()
    with pytest.raises(NotFoundError, match=r"'expert'.*roster"):
        client.post_message("ops", "look", delegate_to="expert")
    expert.sync_topic_memberships(["ops"])
    for name in (target, target.author_id, "expert"):
        delegation = client.post_message("ops", "look", delegate_to=name).message.delegation
        assert delegation == Delegation(target.author_id, "INVESTIGATE")


def test_history_pages_in_both_directions_within_exclusive_bounds(service, client):
    said = service.say(2) + service.say(448, gap=2)

    def history(**bounds):
        return [message.sequence for message in client.history("ops", **bounds)]

    assert history() == said[::-1]
    assert history(after=0) == said
    assert history(after=1) == said[1:]
    assert history(after=0, limit=1) == [1]
    assert history(after=0, limit=201) == said[:201]
    assert history(limit=250) == said[:-251:-1]
    assert history(before=said[300]) == said[299::-1]
    assert history(after=said[10], before=said[300]) == said[11:300]
    assert history(before=0) == history(before=1) == history(limit=0) == history(after=said[-1]) == []


def test_history_fetches_only_the_pages_that_are_read(service, client):
    service.say(450)
    messages = client.history("ops")
    assert service.calls("History") == 0
    next(messages)
    assert service.calls("History") == 1


def test_a_page_over_4_mib_arrives(service, client):
    service.say(200, size=25_000)
    assert len(list(client.history("ops"))) == 200
    assert service.calls("History") == 1


def test_a_page_that_is_too_big_is_asked_for_in_pieces(service):
    client = service.client(channel_options=[("grpc.max_receive_message_length", 100_000)])
    said = service.say(10, size=60_000, gap=1) + service.say(400)
    assert [message.sequence for message in client.history("ops", after=0)] == said
    assert service.calls("History") < 40
    service.say(size=200_000)
    with pytest.raises(MessageTooLargeError):
        list(client.history("ops"))


def test_a_post_that_is_too_big_is_not_retried(service, client):
    for size in (5 << 20, 65 << 20):
        with pytest.raises(MessageTooLargeError):
            client.post_message("ops", "x" * size, timeout=60)


def test_smaller_caps_on_pages_and_batches_are_coped_with():
    with closing(FakeService(max_page=7, max_batch=3)) as fake:
        authors = [fake.server.say("ops", "hi", author=f"Person {n}").author_id for n in range(30)]
        client = fake.client()
        assert [message.author_id for message in client.history("ops", after=0)] == authors
        assert list(client.get_participants(authors)) == authors


@pytest.mark.parametrize("cap", [1, 7, 100])
@pytest.mark.parametrize("stubs", [False, True])
def test_batches_that_are_cut_short_or_hold_stubs_lose_nobody(cap, stubs):
    ids, known = [f"id{n}" for n in range(250)], ["id0", "id99", "id100", "id249"]

    def ask(batch):
        kinds = {name: AuthorType.HUMAN if name in [*known, "me"] else 0 for name in batch[:cap]}
        return {name: pb.Participant(author_type=kind) for name, kind in kinds.items() if kind or stubs}

    assert list(participants.look_up(ids, ask, lambda: "me")) == known


def test_any_number_of_participants_can_be_looked_up(service, client):
    me = client.get_my_participant()
    unknown = [uuid.uuid4() for _ in range(250)]
    assert client.get_participants([*unknown, me.author_id.upper(), me]) == {me.author_id: me}
    assert service.calls("BatchGetParticipants") <= 4
    assert client.get_participants([]) == {}
    assert client.get_participant(me.author_id) == me


def test_a_profile_update_keeps_what_it_leaves_out(client):
    client.update_profile(display_name="Mira", aliases={"ru": "Мира"}, role="Lead", bio="Helps.", status_text="busy")
    me = client.update_profile(status_text="")
    assert (me.display_name, me.aliases, me.role, me.bio, me.status_text) == (
        "Mira",
        {"ru": "Мира"},
        "Lead",
        "Helps.",
        "",
    )
    assert client.update_profile(aliases={}).aliases == {}


def test_a_sync_replaces_the_memberships(service, client):
    dev = service.add_topic("dev")
    assert client.sync_topic_memberships(["ops"]) == MembershipChange((service.topic_id,), added=1, removed=0)
    assert client.sync_topic_memberships(iter(["dev", dev])) == MembershipChange((dev,), added=1, removed=1)
    assert [[p.agent_id for p in client.list_topic_participants(slug)] for slug in ("ops", "dev")] == [[], ["bot"]]


def test_avatars_come_from_bytes_or_a_path(client, tmp_path):
    (tmp_path / "face").write_bytes(PNG)
    hashes = [client.upload_avatar(image).avatar_hash for image in (PNG, tmp_path / "face", JPEG, WEBP)]
    assert hashes[0] == hashes[1] and len({*hashes, ""}) == 4
    assert client.delete_avatar().avatar_hash == ""


@pytest.mark.parametrize(
    ("code", "details", "calls"),
    [
        ("NOT_FOUND", "no agent 'RST_STREAM'", 1),
        ("INVALID_ARGUMENT", "Stream removed", 1),
        ("INTERNAL", "Received RST_STREAM with error code 2", 2),
        ("UNAVAILABLE", "upstream connect error: TLS error: WRONG_VERSION_NUMBER", 2),
        ("UNAVAILABLE", "upstream: certificate has expired", 2),
    ],
)
def test_an_errors_text_counts_only_under_a_proxys_code(service, client, code, details, calls):
    service.fail("ListTopics", code, details=details)
    with suppress(RpcError):
        client.list_topics()
    assert service.calls("ListTopics") == calls
    service.fail("ListTopics", code, details=details, count=1000)
    assert str(pytest.raises(RpcError, client.list_topics, timeout=0.3).value) == f"{code}: {details}"
