"""Two other blocking gRPC subscribers, with default settings. They speak other protocols and are fed recordings.

Each runs in a process of its own, since the two register the same protobuf names.
"""

import itertools
import os
import threading
import time
import uuid

from .server import Server
from .stage import in_fresh_process

PAYLOAD = b"x" * 200
PUBSUB_STREAM = "/google.pubsub.v1.Subscriber/StreamingPull"
KURRENTDB_STREAM = "/event_store.client.persistent_subscriptions.PersistentSubscriptions/Read"


def pubsub(count, per_frame):
    return _measure(PUBSUB_STREAM, in_fresh_process(_pubsub_recording, count, per_frame), _pubsub_rate, count)


def kurrentdb(count):
    return _measure(KURRENTDB_STREAM, in_fresh_process(_kurrentdb_recording, count), _kurrentdb_rate, count)


def _measure(path, recording, rate, count):
    def once():
        with Server() as server:
            server.record(path, recording)
            return in_fresh_process(rate, server.address, count)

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

    handled, finished = itertools.count(1), threading.Event()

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
