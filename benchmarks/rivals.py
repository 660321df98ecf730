"""The SDK beside the stub and two other blocking gRPC subscribers, all with default settings.

The other libraries speak other protocols, so the peer plays them recordings. Every measurement has a
fresh process, since the two register the same protobuf names.
"""

import functools
import itertools
import os
import tempfile
import threading
import time
import uuid
from functools import partial

import grpc

from laichat_client import Client
from tests.peer import Peer

from . import loops
from .agents import run_agent
from .rows import CHART, Row
from .stage import AGENT, TOKEN, generated, in_fresh_process, per_second

PAYLOAD = b"x" * 200
PUBSUB_STREAM = "/google.pubsub.v1.Subscriber/StreamingPull"
KURRENTDB_STREAM = "/event_store.client.persistent_subscriptions.PersistentSubscriptions/Read"


def rivals(stage):
    def on_the_peer(rate, count, acknowledged=True):
        (backlog,) = stage.backlogs(count)
        stage.peer.rewind(AGENT, backlog.topic)
        result = in_fresh_process(rate, stage.address, backlog)
        assert stage.peer.cursor(AGENT, backlog.topic) == (backlog.last if acknowledged else 0)
        return result

    def pubsub(count, per_frame):
        return _replayed(PUBSUB_STREAM, partial(_pubsub_recording, per_frame=per_frame), _pubsub_rate, count)

    # The slow ones get fewer messages, so that each takes a second or two.
    count = stage.scaled(30_000)
    row = partial(Row, rounds=3, place=CHART)
    loop = partial(row, "laichat-client, the loop", partial(on_the_peer, _loop_rate, 30_000))
    yield loop("generated stub, no ACK", partial(on_the_peer, _stub_rate, 30_000, acknowledged=False))
    yield loop("generated stub, an ACK for each", partial(on_the_peer, partial(_stub_rate, acknowledge=True), 3000))
    yield loop("kurrentdbclient", _replayed(KURRENTDB_STREAM, _kurrentdb_recording, _kurrentdb_rate, count), 5)
    yield loop("google-cloud-pubsub, 500 a frame", pubsub(count, 500), 2)
    agent = partial(on_the_peer, _agent_rate, 15_000)
    yield row("laichat-client, Agent", agent, "google-cloud-pubsub, 1 a frame", pubsub(stage.scaled(3000), 1), 10)


def _loop_rate(address, backlog):
    def consume():
        with client.subscribe(backlog.topic) as sub:
            loops.sdk_loop(sub, backlog.count)

    with Client(address, TOKEN, insecure=True) as client:
        return per_second(backlog.count, consume)


def _agent_rate(address, backlog):
    with Client(address, TOKEN, insecure=True) as client:
        return per_second(backlog.count, partial(run_agent, client, backlog))


def _stub_rate(address, backlog, acknowledge=False):
    with grpc.insecure_channel(address) as channel:
        stub = generated().Stub(channel)
        loop = partial(loops.acknowledging_stub_loop, stub) if acknowledge else loops.stub_loop
        return per_second(backlog.count, lambda: loop(loops.stub_stream(stub, backlog.topic), backlog.count))


def _replayed(method, record, rate, count):
    frames = functools.cache(partial(in_fresh_process, record, count))

    def once():
        with tempfile.NamedTemporaryFile() as recording:
            for frame in frames():
                recording.write(len(frame).to_bytes(4, "big"))
                recording.write(frame)
            recording.flush()
            with Peer("-replay-method", method, "-replay-file", recording.name) as peer:
                return in_fresh_process(rate, peer.address, count)

    return once


def _pubsub_recording(count, per_frame):
    from google.pubsub_v1.types import StreamingPullResponse

    published = {"seconds": int(time.time())}
    received = [
        {"ack_id": f"ack-{n}", "message": {"data": PAYLOAD, "message_id": f"{n}", "publish_time": published}}
        for n in range(count)
    ]
    frames = (received[start : start + per_frame] for start in range(0, count, per_frame))
    return [StreamingPullResponse.pb()(received_messages=frame).SerializeToString() for frame in frames]


def _pubsub_rate(address, count):
    os.environ["PUBSUB_EMULATOR_HOST"] = address  # Plaintext to that address, and no search for credentials.
    from google.cloud.pubsub_v1 import SubscriberClient

    handled = itertools.count(1)
    finished = threading.Event()

    def callback(message):
        len(message.data)
        message.ack()
        if next(handled) == count:
            finished.set()

    with SubscriberClient() as subscriber:
        began = time.perf_counter()
        streaming = subscriber.subscribe("projects/bench/subscriptions/bench", callback)
        assert finished.wait(300)
        rate = count / (time.perf_counter() - began)
        streaming.cancel()
        streaming.result()
    return rate


def _kurrentdb_recording(count):
    from kurrentdbclient.persistent import persistent_pb2

    def event(n):
        recorded = {
            "id": {"string": str(uuid.uuid4())},
            "stream_identifier": {"stream_name": b"bench"},
            "metadata": {"type": "Said", "content-type": "text/plain", "created": "18000000000000000"},
            "data": PAYLOAD,
            **dict.fromkeys(("stream_revision", "prepare_position", "commit_position"), n),
        }
        return persistent_pb2.ReadResp(event={"event": recorded, "commit_position": n})

    confirmation = persistent_pb2.ReadResp(subscription_confirmation={"subscription_id": "$all::bench"})
    return [response.SerializeToString() for response in (confirmation, *map(event, range(count)))]


def _kurrentdb_rate(address, count):
    from kurrentdbclient import KurrentDBClient

    with KurrentDBClient(f"kurrentdb://{address}?Tls=false") as client:
        began = time.perf_counter()
        events = client.read_subscription_to_all("bench")
        for event in itertools.islice(events, count):
            len(event.data)
            events.ack(event)
        rate = count / (time.perf_counter() - began)
        events.stop()
    return rate
