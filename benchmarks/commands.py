"""Whole processes: the command line, and the import."""

import subprocess
import sys
import time
import uuid
from functools import partial

from tests.support.waiting import clean_environment

from .rows import RESOURCES, Row
from .stage import TOKEN, generated, per_second

_EXPORT_BY_HAND = """
import json, os, sys, grpc
from google.protobuf.json_format import MessageToDict
sys.path.append(sys.argv[1])
import chat_pb2, chat_pb2_grpc
stub = chat_pb2_grpc.ChatServiceStub(grpc.insecure_channel(os.environ["LAICHAT_ADDRESS"]))
metadata = [("authorization", "Bearer " + os.environ["LAICHAT_TOKEN"])]
request = chat_pb2.HistoryRequest(topic_id=sys.argv[2], before_sequence=2**63 - 1, limit=1000)
while True:
    page = stub.History(request, timeout=10, metadata=metadata)
    for message in page.messages:
        print(json.dumps(MessageToDict(message, preserving_proto_field_name=True)))
    if not page.has_more:
        break
    request.before_sequence = message.sequence
"""


def commands(stage):
    def python(*arguments, token=TOKEN):
        env = clean_environment(LAICHAT_ADDRESS=stage.address, LAICHAT_TOKEN=token, LAICHAT_INSECURE="yes")
        del env["PYTHONUNBUFFERED"]
        return subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.PIPE, check=True).stdout

    (backlog,) = stage.backlogs(30_000)

    def export(*arguments):
        def run():
            assert python(*arguments).count(b"\n") == backlog.count

        return per_second(backlog.count, run)

    def verify():
        topic = stage.topic()
        stage.peer.say(topic, 2)
        began = time.perf_counter()
        python("-m", "laichat_client", "verify", topic, token=f"tok-{uuid.uuid4().hex}")
        return time.perf_counter() - began

    def milliseconds(module):
        source = f"import time\nbegan = time.perf_counter()\nimport {module}\nprint(time.perf_counter() - began)"
        return 1000 * float(python("-c", source))

    ours = partial(export, "-m", "laichat_client", "history", backlog.topic, "--all", "--json")
    script = partial(export, "-c", _EXPORT_BY_HAND, generated().folder, backlog.topic)
    yield Row("laichat history --all --json", ours, "stub in a script", script, 0.9, rounds=3)
    yield Row("laichat verify", verify, unit="s", rounds=3, place=RESOURCES)
    ours = partial(milliseconds, "laichat_client")
    theirs = partial(milliseconds, "grpc")
    yield Row("import laichat_client", ours, "import grpc", theirs, unit="ms", rounds=11, place=RESOURCES)
