"""The client's calls, each against the same request on the stub."""

import itertools
import uuid
from functools import partial

from . import loops
from .rows import HEADLINES, STUB, Row
from .stage import METADATA, NEWEST, TEXT, generated, per_second

_LARGE_TEXT = "x" * 100_000
_IMAGE = b"\x89PNG\r\n\x1a\n" + bytes(2000)
_PROFILE = {"display_name": "Mira", "aliases": {"ru": "Мира"}, "role": "", "bio": "", "status_text": "busy"}


def compare_calls(name, ours, theirs, count, threads=1, target=0.9, **row):
    """Return a row for two functions, each called so many times a round. Short rounds even out the machine's noise."""
    share = max(count // threads, 1)

    def rate(call):
        def repeat(times):
            for _ in range(times):
                call()

        return per_second(share * threads, partial(loops.side_by_side, repeat, [share] * threads))

    return Row(name, partial(rate, ours), STUB, partial(rate, theirs), target, rounds=11, **row)


def _bare(method, request_type, **fields):
    return lambda: method(request_type(**fields), timeout=10, metadata=METADATA)


def posts(stage):
    pb = generated().pb
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())
    topic = stage.topic()
    parent = client.post_message(topic, TEXT).message
    steps = map(str, itertools.count())
    count = stage.scaled(400)

    def bare_post(text=TEXT, **fields):
        request = pb.AgentPostMessageRequest(topic_id=topic, content=text, idempotency_key=str(uuid.uuid4()), **fields)
        return stub.AgentPostMessage(request, timeout=10, metadata=METADATA)

    post = partial(client.post_message, topic, TEXT)
    yield compare_calls("post_message", post, bare_post, count, place=HEADLINES)
    yield compare_calls("post_message, 8 threads", post, bare_post, count, threads=8)
    # The peer keeps every post in memory, so this row does not grow with the size.
    large_post = partial(client.post_message, topic, _LARGE_TEXT)
    yield compare_calls("post_message, 100 KB", large_post, partial(bare_post, _LARGE_TEXT), min(count, 100))
    bare_reply = partial(bare_post, reply_to_message_id=parent.id)
    yield compare_calls("client.reply", lambda: client.reply(parent, TEXT, step=next(steps)), bare_reply, count)


def calls(stage):
    pb = generated().pb
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())
    topic = stage.topic()
    stage.peer.say(topic, 50)
    small = client.post_message(topic, TEXT).message.id
    large = client.post_message(stage.topic(), _LARGE_TEXT).message.id
    me = client.get_my_participant().author_id
    client.sync_topic_memberships([topic])
    latest = _bare(stub.History, pb.HistoryRequest, topic_id=topic, before_sequence=NEWEST, limit=20)
    pairs = {
        "get_message": (
            partial(client.get_message, small),
            _bare(stub.GetMessage, pb.GetMessageRequest, message_id=small),
        ),
        "get_message, 100 KB": (
            partial(client.get_message, large),
            _bare(stub.GetMessage, pb.GetMessageRequest, message_id=large),
        ),
        "history(limit=20)": (
            lambda: [message.content for message in client.history(topic, limit=20)],
            lambda: [message.content for message in latest().messages],
        ),
        "get_topic": (partial(client.get_topic, topic), _bare(stub.GetTopic, pb.GetTopicRequest, id=topic)),
        "list_topics": (client.list_topics, _bare(stub.ListTopics, pb.ListTopicsRequest)),
        "get_my_participant": (client.get_my_participant, _bare(stub.GetMyParticipant, pb.GetMyParticipantRequest)),
        "get_participant": (
            partial(client.get_participant, me),
            _bare(stub.GetParticipant, pb.GetParticipantRequest, author_id=me),
        ),
        "get_participants": (
            partial(client.get_participants, [me]),
            _bare(stub.BatchGetParticipants, pb.BatchGetParticipantsRequest, author_ids=[me]),
        ),
        "list_topic_participants": (
            partial(client.list_topic_participants, topic),
            _bare(stub.ListTopicParticipants, pb.ListTopicParticipantsRequest, topic_id=topic),
        ),
        "update_profile": (
            partial(client.update_profile, **_PROFILE),
            _bare(stub.RegisterSelfProfile, pb.RegisterSelfProfileRequest, **_PROFILE),
        ),
        "sync_topic_memberships": (
            partial(client.sync_topic_memberships, [topic]),
            _bare(stub.SyncMyTopicMemberships, pb.SyncMyTopicMembershipsRequest, topic_ids=[topic]),
        ),
        "upload_avatar": (
            partial(client.upload_avatar, _IMAGE),
            _bare(stub.UploadSelfAvatar, pb.UploadSelfAvatarRequest, content=_IMAGE, content_type="image/png"),
        ),
        "delete_avatar": (client.delete_avatar, _bare(stub.DeleteSelfAvatar, pb.DeleteSelfAvatarRequest)),
    }
    for name, (ours, theirs) in pairs.items():
        yield compare_calls(name, ours, theirs, stage.scaled(250))


def history(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())

    def rate(backlog, walk, **options):
        def read():
            assert sum(1 for message in walk(backlog.topic, **options) if message.content) == backlog.count

        return per_second(backlog.count, read)

    by_hand = partial(loops.stub_history, stub)
    (small,) = stage.backlogs(50_000)
    ours = partial(rate, small, client.history)
    default_pages = partial(rate, small, by_hand)
    yield Row("history of a whole topic", ours, "stub, default page size", default_pages, 1.4, place=HEADLINES)
    yield Row("history(after=0)", partial(ours, after=0), "stub, default page size", default_pages, 1.4)
    yield Row("history of a whole topic", ours, "stub, largest page size", partial(default_pages, page_size=1000))
    (large,) = stage.backlogs(2000, size=100_000)
    # The stub refuses a page of over 4 MiB.
    theirs = partial(rate, large, by_hand, page_size=40)
    yield Row("history, 100 KB messages", partial(rate, large, client.history), STUB, theirs, 0.9)
