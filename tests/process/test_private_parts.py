"""The SDK uses a few private parts of gRPC. One that is gone may cost its own benefit, and nothing else."""

import pytest

from ..support.scripts import GEVENT, script
from ..support.waiting import until

RENAME_GRPCS_STATE = r"""
import grpc._channel, inspect, re
exec(re.sub(r"\b_state\b", "_renamed", inspect.getsource(grpc._channel)), vars(grpc._channel))
"""
RENAME_GRPCS_EVENT_READER = RENAME_GRPCS_STATE.replace("_state", "_consume_next_event")
# gRPC's modules keep the extension that they have imported; only others no longer find it.
MOVE_GRPCS_EXTENSION = """
import grpc._channel, grpc.experimental.gevent, sys
del sys.modules["grpc._cython.cygrpc"]
sys.modules["grpc._cython"] = None
"""

CONSUME_TWO = """
with client.subscribe("ops") as sub:
    for _ in range(2):
        d = sub.get(15)
        sub.mark_processed(d)
        sub.flush()
        print(d.message.content)  # Last, since a flush raises if the test ends the stream before the ACK's answer.
"""


@pytest.mark.parametrize(
    "change",
    [RENAME_GRPCS_STATE, RENAME_GRPCS_EVENT_READER, GEVENT + MOVE_GRPCS_EXTENSION],
    ids=["_state", "_consume_next_event", "cygrpc"],
)
def test_a_subscription_reconnects_and_closes_without_the_part(service, change):
    service.backlog(1, content="first")
    with script(service, CONSUME_TWO, before=change) as child:
        assert child.line() == "first"
        until(lambda: service.cursor() == 1)
        service.fail("Subscribe", "UNAVAILABLE")
        service.end_streams()
        until(lambda: service.calls("Subscribe") == 4)
        service.say(content="second")
        assert child.succeed(20) == "second\n"
