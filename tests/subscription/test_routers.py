"""A router answers HTTP 404 while the service is being deployed. gRPC reports that as UNIMPLEMENTED."""

from contextlib import closing, contextmanager

import pytest

from laichat_client import Agent, UnavailableError, UnimplementedError

from ..support.router import ANSWERS, Router
from ..support.waiting import QUICK, in_thread, sequences, take, until


@pytest.fixture(params=ANSWERS)
def router(request):
    with closing(Router(request.param)) as running:
        yield running


@contextmanager
def deploying(fake, router):
    """The router answers at the service's address."""
    service = fake.link._upstream
    fake.link._upstream = router.address
    fake.reset()
    yield
    fake.link._upstream = service
    fake.reset()


def test_a_subscription_outlasts_a_deploy(fake, router):
    topic = fake.client().get_topic("ops")  # By another client, so that a stream is this one's first answer.
    with fake.client().subscribe(topic, reconnect=QUICK) as sub:
        with deploying(fake, router):
            said = fake.say(3)
            until(lambda: router.requests >= 5)
        deliveries = take(sub, 3)
        for d in deliveries:
            sub.mark_processed(d)
    assert (sequences(deliveries), fake.cursor()) == (said, said[-1])


def test_a_call_is_retried_through_a_deploy_until_its_timeout(fake, router):
    client = fake.client(retry=QUICK, timeout=30)
    client.list_topics()
    with deploying(fake, router):
        pytest.raises(UnavailableError, client.list_topics, timeout=0.5)
        posting = in_thread(client.post_message, "ops", "hello")
        refused = router.requests
        until(lambda: router.requests >= refused + 3)
    assert posting.result(15).message.content == "hello"


def test_a_handlers_reply_waits_out_a_deploy_and_the_handler_runs_once(fake, router):
    agent = Agent(fake.client(retry=QUICK), ["ops"], attempts=1, reconnect=QUICK)
    runs = []

    @agent.on_message()
    def handle(d):
        runs.append(d)
        with deploying(fake, router):
            replying = in_thread(d.reply, "paid for")
            until(lambda: router.requests >= 10)
        replying.result()

    with agent:
        (question,) = fake.say()
        until(lambda: fake.cursor() >= question)
    assert (len(runs), fake.server.messages("ops")[-1].content) == (1, "paid for")


def test_an_address_that_has_never_answered_is_a_mistake_in_the_settings(fake, router):
    with deploying(fake, router):
        pytest.raises(UnimplementedError, fake.client().list_topics).match("check the address")
    assert router.requests == 1


def test_an_unknown_method_stays_terminal(service, client):
    words = "unknown method {} for service chat.ChatService"
    with client.subscribe("ops", reconnect=QUICK) as sub:
        service.fail("ListTopics", "UNIMPLEMENTED", details=words.format("ListTopics"))
        pytest.raises(UnimplementedError, client.list_topics)
        service.fail("Subscribe", "UNIMPLEMENTED", details=words.format("Subscribe"))
        service.end_streams()
        pytest.raises(UnimplementedError, sub.get, 15)
