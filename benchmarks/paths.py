"""The paths that are timed. Each group yields its comparisons while their server runs."""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time
import uuid
from functools import partial

from laichat_client import Client, Subscription
from tests.support.waiting import clean_environment

from . import loops, rivals
from .comparison import Comparison
from .stage import METADATA, TOKEN, Stage, generated, in_fresh_process, resident_mib


def _against_stub(path, stage, backlogs, target=None):
    return Comparison(path, loops.sdk_backlogs(stage, backlogs), "stub", loops.stub_backlogs(stage, backlogs), target)


def backlog(peer):
    with Stage(peer) as stage:
        small = [stage.backlog(100_000)]
        stub = loops.stub_backlogs(stage, small)
        yield _against_stub("backlog, 200 B", stage, small, 2.0)
        floor = loops.stub_backlogs(stage, small, options=[("SingleThreadedUnaryStream", 1)])
        yield Comparison("the ceiling: single-threaded stub, no ACK", floor, "stub", stub)
        yield Comparison("backlog, get()", loops.sdk_backlogs(stage, small, loop=loops.sdk_get_loop), "stub", stub, 1.6)
        yield Comparison("backlog, drain()", loops.sdk_backlogs(stage, small, loop=loops.sdk_drain_loop), "stub", stub)
        yield _against_stub("backlog of 1,000", stage, [stage.backlog(1000)])
        yield _against_stub(
            "backlog, 1.6 KB non-ASCII", stage, [stage.backlog(50_000, content="ошибка 错误 " * 80)], 1.6
        )
        yield _against_stub("backlog, 100 KB", stage, [stage.backlog(4000, size=100_000)], 0.95)
        yield _against_stub("backlog, 1 MB", stage, [stage.backlog(400, size=1_000_000)], 0.95)
        yield _against_stub("backlog of a million", stage, [stage.backlog(1_000_000)])._replace(rounds=1)


def mirroring(peer):
    with Stage(peer) as stage:
        small = [stage.backlog(100_000)]
        stub = loops.stub_backlogs(stage, small)
        yield Comparison("batches(500)", loops.sdk_backlogs(stage, small, loop=loops.sdk_batch_loop), "stub", stub, 2.3)
        yield Comparison("backlog, remember_marks", loops.sdk_backlogs(stage, small, remember_marks=True), "stub", stub)
        large = [stage.backlog(4000, size=100_000)]
        in_batches = loops.sdk_backlogs(stage, large, loop=loops.sdk_batch_loop)
        yield Comparison("batches(500), 100 KB", in_batches, "stub", loops.stub_backlogs(stage, large))

        def backfill(backlog, loop):
            began = time.perf_counter()
            with stage.client() as client:
                loop(client.subscribe(backlog.topic, after=0), backlog.count)
            return backlog.count / (time.perf_counter() - began)

        unread = stage.backlog(100_000)  # The consumer's cursor starts at its head.
        yield Comparison("backfill, after=0", partial(backfill, unread, loops.sdk_loop), "stub", stub, 5)
        yield Comparison("backfill in batches", partial(backfill, unread, loops.sdk_batch_loop), "stub", stub, 5)
        yield Comparison(
            "backfill from an old cursor, with ACKs", loops.sdk_backlogs(stage, small, after=0), "stub", stub
        )
        yield Comparison(
            "backfill, 100 KB",
            partial(backfill, stage.backlog(4000, size=100_000), loops.sdk_loop),
            "stub",
            loops.stub_backlogs(stage, large),
        )
        million = stage.backlog(1_000_000)
        yield Comparison(
            "backfill of a million", partial(backfill, million, loops.sdk_batch_loop), "stub", stub, rounds=1
        )


def fields(peer):
    with Stage(peer) as stage:
        small = [stage.backlog(40_000)]
        for path, ours, theirs in [
            ("backlog, every field", loops.sdk_fields, loops.stub_fields),
            ("backlog, to_dict()", loops.sdk_dict, loops.stub_dict),
        ]:
            yield Comparison(
                path, loops.sdk_backlogs(stage, small, ours), "stub", loops.stub_backlogs(stage, small, theirs)
            )


def links(peer):
    with Stage(peer, tls=True) as stage:
        yield _against_stub("backlog over TLS", stage, [stage.backlog(60_000)])
    with Stage(peer, round_trip=0.02) as stage:
        yield _against_stub("20 ms round trip, 200 B", stage, [stage.backlog(60_000)])
        yield _against_stub("20 ms round trip, 100 KB", stage, [stage.backlog(4000, size=100_000)])


def _cold_rate(address, backlog, through_agent):
    with Client(address, TOKEN, insecure=True) as client:
        began = time.perf_counter()
        if through_agent:
            loops.run_agent(client, backlog)
        else:
            with client.subscribe(backlog.topic) as sub:
                loops.sdk_loop(sub, backlog.count)
        return backlog.count / (time.perf_counter() - began)


def other_libraries(_peer):
    """Both sides get the same count, a fresh process and the benchmark's own server."""
    with Stage(None) as stage:

        def ours(backlog, through_agent=False):
            stage.server.rewind("bot", backlog.topic)
            rate = in_fresh_process(_cold_rate, stage.address, backlog, through_agent)
            assert stage.server.cursor("bot", backlog.topic) == backlog.last
            return rate

        loop = partial(ours, stage.backlog(50_000))
        yield Comparison("backlog, 200 B", loop, "kurrentdbclient", rivals.kurrentdb(50_000), 5)
        yield Comparison("backlog, 200 B", loop, "Pub/Sub, 500 a frame", rivals.pubsub(50_000, 500), 2)
        agent = partial(ours, stage.backlog(5000), through_agent=True)
        yield Comparison("Agent, no-op handler", agent, "Pub/Sub, 1 a frame", rivals.pubsub(5000, 1), 10)


def _end(stream):
    if isinstance(stream, Subscription):
        with stream:
            stream.flush()  # Unlike closing, this raises if an ACK is missing.
    else:
        stream.cancel()


def live(peer):
    with Stage(peer) as stage, stage.client() as client, stage.stub() as stub:

        def burst(open_stream, loop, count=60_000):
            stream = open_stream(topic := stage.topic())
            stage.server.say(topic, count)  # Returns when the server starts to send.
            began = time.perf_counter()
            loop(stream, count)
            _end(stream)
            return count / (time.perf_counter() - began)

        def delay(open_stream, loop, created_at, count=80):
            stream, arrivals = open_stream(topic := stage.topic()), []
            stage.server.drip(topic, count, every=0.025)
            loop(stream, count, lambda message: arrivals.append((time.time(), message)))
            _end(stream)
            return 1e6 * statistics.median(at - created_at(message) for at, message in arrivals)

        stub_stream = partial(loops.stub_stream, stub)
        stub_burst = partial(burst, stub_stream, loops.stub_loop)
        yield Comparison("live burst", partial(burst, client.subscribe, loops.sdk_loop), "stub", stub_burst, 1.6)
        yield Comparison(
            "live burst, get()", partial(burst, client.subscribe, loops.sdk_get_loop), "stub", stub_burst, 1.6
        )
        ours = partial(delay, client.subscribe, loops.sdk_loop, lambda m: m.created_at.timestamp())
        for baseline, loop, target in [
            ("stub", loops.stub_loop, 1.5),
            ("stub, an ACK for each", partial(loops.acknowledging_stub_loop, stub), None),
        ]:
            theirs = partial(delay, stub_stream, loop, lambda m: m.created_at.ToMicroseconds() / 1e6)
            yield Comparison("delay of a lone message", ours, baseline, theirs, target, "µs")


def unary(peer):
    pb = generated()[0]
    with Stage(peer) as stage, stage.client() as client, stage.stub() as stub:
        topic, text, image = stage.topic(), "x" * 200, b"\x89PNG\r\n\x1a\n" + bytes(2000)
        parent, me = client.post_message(topic, text).message, client.get_my_participant().author_id
        steps = map(str, itertools.count())
        profile = {"display_name": "Mira", "aliases": {"ru": "Мира"}, "role": "", "bio": "", "status_text": "busy"}

        def bare(method, request, **fields):
            return lambda: method(request(**fields), timeout=10, metadata=METADATA)

        def bare_post(**fields):
            request = pb.AgentPostMessageRequest(
                topic_id=topic, content=text, idempotency_key=str(uuid.uuid4()), **fields
            )
            return stub.AgentPostMessage(request, timeout=10, metadata=METADATA)

        helpers = {
            "post_message": (lambda: client.post_message(topic, text), bare_post),
            "reply": (
                lambda: client.reply(parent, text, step=next(steps)),
                lambda: bare_post(reply_to_message_id=parent.id),
            ),
            "get_message": (
                partial(client.get_message, parent.id),
                bare(stub.GetMessage, pb.GetMessageRequest, message_id=parent.id),
            ),
            "get_topic": (partial(client.get_topic, topic), bare(stub.GetTopic, pb.GetTopicRequest, id=topic)),
            "list_topics": (client.list_topics, bare(stub.ListTopics, pb.ListTopicsRequest)),
            "get_my_participant": (client.get_my_participant, bare(stub.GetMyParticipant, pb.GetMyParticipantRequest)),
            "get_participant": (
                partial(client.get_participant, me),
                bare(stub.GetParticipant, pb.GetParticipantRequest, author_id=me),
            ),
            "get_participants": (
                partial(client.get_participants, [me]),
                bare(stub.BatchGetParticipants, pb.BatchGetParticipantsRequest, author_ids=[me]),
            ),
            "list_topic_participants": (
                partial(client.list_topic_participants, topic),
                bare(stub.ListTopicParticipants, pb.ListTopicParticipantsRequest, topic_id=topic),
            ),
            "update_profile, all fields": (
                partial(client.update_profile, **profile),
                bare(stub.RegisterSelfProfile, pb.RegisterSelfProfileRequest, **profile),
            ),
            "sync_topic_memberships": (
                partial(client.sync_topic_memberships, [topic]),
                bare(stub.SyncMyTopicMemberships, pb.SyncMyTopicMembershipsRequest, topic_ids=[topic]),
            ),
            "upload_avatar": (
                partial(client.upload_avatar, image),
                bare(stub.UploadSelfAvatar, pb.UploadSelfAvatarRequest, content=image),
            ),
            "delete_avatar": (client.delete_avatar, bare(stub.DeleteSelfAvatar, pb.DeleteSelfAvatarRequest)),
        }

        def calls_a_second(call, threads, count=800):
            began = time.perf_counter()
            loops.side_by_side(lambda share: [call() for _ in range(share)], [count // threads] * threads)
            return count / (time.perf_counter() - began)

        for (name, calls), threads in itertools.product(helpers.items(), (1, 8)):
            ours, theirs = (partial(calls_a_second, call, threads) for call in calls)
            yield Comparison(f"{name}, {threads} thread{'s' * (threads > 1)}", ours, "stub", theirs, 0.9, rounds=11)


EXPORT_BY_HAND = """
import json, sys, grpc
from google.protobuf.json_format import MessageToDict
sys.path.append(sys.argv[3])
import chat_pb2, chat_pb2_grpc
stub = chat_pb2_grpc.ChatServiceStub(grpc.insecure_channel(sys.argv[1]))
request, more = chat_pb2.HistoryRequest(topic_id=sys.argv[2], before_sequence=2**63 - 1), True
while more:
    page = stub.History(request, timeout=10, metadata=[("authorization", "Bearer tok-bot")])
    for message in page.messages:
        print(json.dumps(MessageToDict(message, preserving_proto_field_name=True)))
    request.before_sequence, more = message.sequence, page.has_more
"""


def history(peer):
    with Stage(peer) as stage, stage.client() as client, stage.stub() as stub:
        topic, count, _ = stage.backlog(100_000)

        def walk(messages):
            began = time.perf_counter()
            assert sum(1 for message in messages() if message.content) == count
            return count / (time.perf_counter() - began)

        def export(*arguments):
            env = clean_environment(LAICHAT_ADDRESS=stage.address, LAICHAT_TOKEN=TOKEN, LAICHAT_INSECURE="yes")
            del env["PYTHONUNBUFFERED"]
            began = time.perf_counter()
            lines = subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.PIPE, check=True).stdout
            assert lines.count(b"\n") == count
            return count / (time.perf_counter() - began)

        by_hand = partial(walk, partial(loops.stub_history, stub, topic))
        yield Comparison(
            "history, whole topic", partial(walk, partial(client.history, topic)), "paging by hand", by_hand, 1.6
        )
        script = partial(export, "-c", EXPORT_BY_HAND, stage.address, topic, os.path.dirname(generated()[0].__file__))
        for flags in (["--all"], ["--all", "--json"]):
            command = partial(export, "-m", "laichat_client", "history", topic, *flags)
            yield Comparison(f"laichat history {' '.join(flags)}", command, "JSON script on the stub", script, rounds=3)


def agent(peer):
    with Stage(peer) as stage:
        small = stage.backlog(60_000)
        stub = loops.stub_backlogs(stage, [small])
        yield Comparison("Agent, no-op handler", loops.agent_backlog(stage, small), "stub", stub, 1.0)
        yield Comparison("Agent, no-op, 8 workers", loops.agent_backlog(stage, small, workers=8), "stub", stub, 1.0)
        hooked = loops.agent_backlog(stage, small, hook=loops.empty_hook)
        yield Comparison("Agent, no-op, one hook", hooked, "stub", stub, 0.7)
        skipping = loops.agent_backlog(stage, small, skip_answered=True, max_age=10**9)
        yield Comparison("Agent, skip_answered and max_age", skipping, "stub", stub)
        waiting = loops.agent_backlog(stage, stage.backlog(6000), lambda message: asyncio.sleep(0.1), workers=200)
        yield Comparison("Agent, 200 async handlers, 100 ms", waiting, "the ideal", lambda: 200 / 0.1, 0.9, rounds=3)
        slow = loops.agent_backlog(stage, stage.backlog(6400), lambda message: time.sleep(0.01), workers=32)
        yield Comparison("Agent, 32 workers, 10 ms", slow, "the ideal", lambda: 32 / 0.01, 0.9)


def startup(peer):
    def milliseconds(module):
        source = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        return 1000 * float(subprocess.check_output([sys.executable, "-c", source], env=env))

    ours, theirs = partial(milliseconds, "laichat_client"), partial(milliseconds, "grpc")
    yield Comparison("import laichat_client", ours, "import grpc", theirs, 1.8, "ms", rounds=15)
    with_agent = partial(milliseconds, "laichat_client._agent")
    yield Comparison("the same, with Agent", with_agent, "import grpc", theirs, None, "ms", rounds=15)


def _mark_out_of_order(address, backlog, reverse):
    """Return the microseconds for each delivery, and the resident memory before the last mark."""
    with Client(address, TOKEN, insecure=True) as client, client.subscribe(backlog.topic) as sub:
        began = time.perf_counter()
        held = list(itertools.islice(sub, backlog.count if reverse else 1))
        loops.sdk_loop(sub, backlog.count - len(held))
        while len(held) > 1:
            sub.mark_processed(held.pop())
        resident = resident_mib()
        sub.mark_processed(held.pop())
        sub.flush()
        assert sub.stats().acked_sequence == backlog.last
        return 1e6 * (time.perf_counter() - began) / backlog.count, resident


def marks(peer):
    with Stage(peer) as stage:
        million, tenth = stage.backlog(1_000_000, size=20), stage.backlog(100_000, size=20)

        def measure(backlog, reverse, figure):
            stage.server.rewind("bot", backlog.topic)
            return in_fresh_process(_mark_out_of_order, stage.address, backlog, reverse)[figure]

        for path, reverse, figure, unit, target in [
            ("a million marks in reverse", True, 0, "µs each", 1.5),
            ("a million marks, one held back", False, 0, "µs each", 1.5),
            ("a million marks, one held back", False, 1, "MiB resident", 1.1),
        ]:
            ours, theirs = (partial(measure, backlog, reverse, figure) for backlog in (million, tenth))
            yield Comparison(path, ours, "100,000 of them", theirs, target, unit, rounds=3)
