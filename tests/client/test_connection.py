"""One attempt on one channel, below the retries."""

from contextlib import closing

import pytest

from laichat_client import UnavailableError
from laichat_client._process.clock import monotonic
from laichat_client._proto import chat_pb2 as pb
from laichat_client._proto import rpc
from laichat_client._transport import connection, settings

from ..support.waiting import in_thread, until


@pytest.fixture
def endpoint(fake):
    return settings.make_endpoint(fake.address, fake.token("bot"), True, (None, None, None), ())


@pytest.fixture
def opened(endpoint):
    with closing(connection.Connection(endpoint)) as opened:
        yield opened


@pytest.fixture
def list_topics(opened, endpoint):
    def call(interrupt=None):
        return opened.call(rpc.ListTopics, pb.ListTopicsRequest(), endpoint.auth.bearer(), monotonic() + 60, interrupt)

    return call


def test_closing_ends_a_call_in_flight_and_later_ones_as_an_outage(fake, opened, list_topics):
    fake.delay("ListTopics", 60)
    call = in_thread(list_topics)
    until(lambda: fake.calls("ListTopics"))
    opened.close()
    with pytest.raises(UnavailableError, match="the connection was closed"):
        call.result(15)
    with pytest.raises(UnavailableError, match="the connection was closed"):
        list_topics()


def test_an_interrupted_call_is_cancelled_and_not_left_to_its_deadline(fake, opened, list_topics, monkeypatch):
    monkeypatch.setattr(connection, "INTERRUPT_AFTER", 0.01)
    list_topics()
    stub = opened._stubs[rpc.ListTopics]
    futures = []

    class RecordingStub:
        def future(self, *arguments):
            futures.append(stub.future(*arguments))
            return futures[-1]

    def interrupt():
        raise InterruptedError

    opened._stubs[rpc.ListTopics] = RecordingStub()
    fake.delay("ListTopics", 60)
    with pytest.raises(InterruptedError):
        list_topics(interrupt)
    assert futures[0].cancelled()


@pytest.mark.parametrize("has_answered", [False, True])
def test_only_a_server_that_has_never_answered_is_suspected_of_wanting_tls(fake, endpoint, list_topics, has_answered):
    if has_answered:
        list_topics()
    fake.down()
    with closing(connection.Connection(endpoint)) as fresh, pytest.raises(UnavailableError) as caught:
        fresh.call(rpc.ListTopics, pb.ListTopicsRequest(), endpoint.auth.bearer(), monotonic() + 15)
    assert ("if it expects TLS" in str(caught.value)) is not has_answered
