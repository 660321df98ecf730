"""Calls through an outage of the service's database, and through other errors that may or may not be one."""

import asyncio
import copy
import pickle
import threading
from contextlib import closing

import pytest

from laichat_client import (
    Agent,
    Backoff,
    Client,
    DeadlineExceededError,
    HandlerError,
    InvalidArgumentError,
    NotFoundError,
    RpcError,
    UnavailableError,
)
from laichat_client._agent import record
from laichat_client._calls import attempt
from laichat_client._transport import transport

from ..support.link import Link
from ..support.services import FakeService
from ..support.waiting import QUICK, Child, in_thread, take, until

AMBIGUOUS = ["INTERNAL", "UNKNOWN", "CANCELLED"]


def contents(service):
    return [message.content for message in service.client("reader").history("ops", after=0)]


@pytest.fixture
def no_grace(monkeypatch):
    """Ends the 30 s for ambiguous errors at once, so that only a cheap read can explain a wait."""
    monkeypatch.setattr(attempt, "AMBIGUOUS_GRACE", 0.0)
    monkeypatch.setattr(record, "AMBIGUOUS_GRACE", 0.0)


@pytest.mark.parametrize("code", AMBIGUOUS)
def test_an_ambiguous_error_is_repeated_once_while_other_calls_work(service, client, code):
    service.fail("ListTopics", code)
    assert len(client.list_topics()) == 1
    service.fail("ListTopics", code, count=5)
    error = pytest.raises(RpcError, client.list_topics).value
    assert (type(error), error.code) == (RpcError, code)
    assert (service.calls("ListTopics"), service.calls("GetTopic")) == (4, 3)


@pytest.mark.parametrize("code", AMBIGUOUS)
def test_a_database_outage_is_retried_within_the_timeout(service, code):
    client = service.client(retry=QUICK, timeout=30)
    with client.subscribe("ops") as sub:
        service.say(content="why?")
        (d,) = take(sub, 1)
        service.database(code)
        replying = in_thread(d.reply, "because")
        until(lambda: service.calls("AgentPostMessage") > 5)
        service.database("OK")
        assert replying.result(15).message.content == "because"


def test_a_database_outage_that_outlasts_the_timeout_is_raised_as_one(service, client):
    client.list_topics()
    service.database("INTERNAL")
    error = pytest.raises(UnavailableError, client.post_message, service.topic_id, "hello", timeout=1.5).value
    assert "database" in str(error) and error.idempotency_key
    assert pickle.loads(pickle.dumps(error)).code == "INTERNAL"


@pytest.mark.parametrize("post", ["d.reply", "client.reply", "client.post_message"])
def test_a_handlers_post_waits_out_a_database_outage_and_the_handler_runs_once(service, no_grace, post):
    client = service.client(timeout=1, retry=QUICK)
    agent = Agent(client, ["ops"], attempts=1, reconnect=QUICK)
    runs = []

    @agent.on_message()
    def handle(d):
        runs.append(d)
        service.database("INTERNAL")
        if post == "d.reply":
            d.reply("paid for")
        elif post == "client.reply":
            client.reply(d.message.id, "paid for")
        else:
            client.post_message("ops", "paid for")

    with agent:
        (question,) = service.say(content="why?")
        until(lambda: service.calls("GetTopic") > 90, timeout=60)  # Longer than the client's timeout.
        assert agent.health().longest_handler < 1
        service.database("OK")
        until(lambda: service.cursor() >= question)
    assert (len(runs), contents(service)) == (1, ["why?", "paid for"])


def test_a_read_that_meets_a_database_outage_uses_up_no_attempt(service, no_grace):
    agent = Agent(service.client(timeout=1, retry=QUICK), ["ops"], attempts=1, retry=QUICK)

    @agent.on_message()
    def handle(d):
        if not agent.health().failed:
            service.database("INTERNAL")
        agent.client.list_topics()

    with agent:
        (question,) = service.say()
        until(lambda: agent.health().failed)
        service.database("OK")
        until(lambda: service.cursor() == question)


def test_lost_answers_to_a_handlers_post_leave_one_copy(service):
    agent = Agent(service.client(timeout=0.5, retry=QUICK), ["ops"], retry=QUICK)
    runs = []
    agent.on_message()(lambda d: runs.append(d) or agent.client.post_message("ops", "deployed"))
    service.fail("AgentPostMessage", "UNAVAILABLE", count=80, after_commit=True)
    with agent:
        (question,) = service.say(content="deploy")
        until(lambda: service.cursor() >= question, timeout=60)
    assert (len(runs), contents(service)) == (1, ["deploy", "deployed"])


def test_a_read_only_database_gets_one_grace_for_each_attempt(fake, monkeypatch):
    monkeypatch.setattr(attempt, "AMBIGUOUS_GRACE", 0.5)
    agent = Agent(fake.client(retry=QUICK), ["ops"], attempts=1)
    runs = []
    agent.on_message()(lambda d: runs.append(d) or d.reply("paid for"))
    fake.fail("AgentPostMessage", "INTERNAL", count=10_000)
    fake.backlog(1)
    pytest.raises(HandlerError, agent.run).match("INTERNAL")
    assert len(runs) == 1 and fake.calls("AgentPostMessage") > 2


def test_a_reply_is_retried_during_the_drain(fake, monkeypatch):
    monkeypatch.setattr(
        "laichat_client._subscription.api.delivery.REPLY_STOP_GRACE", 10
    )  # A busy machine needs longer.
    agent = Agent(fake.client(), ["ops"])
    agent.on_message()(lambda d: agent.stop() or d.reply("paid for"))
    fake.fail("AgentPostMessage", "UNAVAILABLE")
    (question,) = fake.backlog(1, content="why?")
    agent.run()
    assert (contents(fake), fake.cursor()) == (["why?", "paid for"], question)


@pytest.mark.parametrize("through_the_client", [False, True])
def test_a_stop_ends_a_post_that_waits_out_an_outage(fake, through_the_client):
    agent = Agent(fake.client(timeout=1 if through_the_client else 600), ["ops"], attempts=1)

    @agent.on_message()
    def handle(d):
        agent.client.post_message("ops", "lost") if through_the_client else d.reply("lost")

    fake.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
    with agent:
        fake.say()
        until(lambda: fake.calls("AgentPostMessage") > 1)
    assert (fake.cursor(), agent.health().failed) == (0, 0)


def test_a_post_on_the_handlers_loop_does_not_hold_it_through_an_outage(fake):
    agent = Agent(fake.client(timeout=0.5), ["ops"], retry=QUICK)

    @agent.on_message()
    async def handle(d):
        agent.client.reply(d.message, "blocking")

    fake.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
    with agent:
        (question,) = fake.say()
        until(lambda: agent.health().failed)
        fake.heal("AgentPostMessage")
        until(lambda: fake.cursor() >= question)


def test_a_handlers_read_is_made_once_when_the_server_has_turned_slow(fake):
    agent = Agent(fake.client(), ["ops"])
    contexts = []
    agent.on_message()(lambda d: contexts.append(d.context()))
    with agent:
        fake.say(3)
        until(lambda: len(contexts) == 3)
        fake.delay("BatchGetParticipants", 1.0)
        fake.say(2)
        until(lambda: len(contexts) == 5)
        assert agent.health().failed == 0
    assert fake.calls("BatchGetParticipants") == 5


def test_a_stop_ends_a_read_that_hangs(fake):
    agent = Agent(fake.client(timeout=600), ["ops"], drain_timeout=None)
    agent.on_message()(lambda d: d.context())
    running = in_thread(agent.run)
    until(lambda: agent.health().connected)
    answered = fake.say(3)
    until(lambda: fake.cursor() == answered[-1])
    fake.delay("BatchGetParticipants", 600)
    fake.say()
    until(lambda: fake.calls("BatchGetParticipants") > 3)
    agent.stop()
    running.result(15)
    assert fake.cursor() == answered[-1]


def test_a_cancelled_reply_is_not_spared(fake):
    with fake.client(retry=QUICK, timeout=600).subscribe("ops") as sub:
        fake.say()
        (d,) = take(sub, 1)
        fake.fail("AgentPostMessage", "UNAVAILABLE", count=100_000)
        pytest.raises(asyncio.TimeoutError, asyncio.run, asyncio.wait_for(d.aio.reply("late"), 0.1))
        until(lambda: not [thread for thread in threading.enumerate() if thread.name == "laichat-call"])


def test_lookups_for_routing_wait_out_no_outage_and_so_leave_a_worker_free(fake):
    agent = Agent(fake.client(timeout=0.5), ["ops"], workers=2, retry=Backoff(60, 60))
    parents = [agent.client.post_message("ops", "before the run") for _ in range(2)]
    seen = []
    agent.on_message(reply_to_me=True)(print)
    agent.on_message("status")(seen.append)
    fake.fail("GetMessage", "UNAVAILABLE", count=10_000)
    with agent:
        for parent in parents:
            fake.server.say("ops", "more", reply_to=parent)
        fake.say(content="status")
        until(lambda: seen)


def test_a_call_that_waits_without_limit_says_so(fake, monkeypatch, caplog):
    monkeypatch.setattr(transport, "_FIRST_WARNING_AFTER", 0.0)
    agent = Agent(fake.client(retry=QUICK), ["ops"])
    agent.on_message()(lambda d: d.reply("paid for"))
    fake.fail("AgentPostMessage", "RESOURCE_EXHAUSTED", count=5)
    with agent:
        fake.server.wait_until_processed("bot", fake.server.say("ops", "why?"))
    assert caplog.text.count("still retrying AgentPostMessage") == 1


def test_a_wait_that_cannot_read_everything_in_time_raises(fake):
    question = fake.client().post_message("ops", "anyone?")
    fake.say(2000, size=2000)
    with closing(Link(fake.server.address, rate=500_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot")) as client:
            pytest.raises(DeadlineExceededError, client.wait_for_reply, question, timeout=0.1)
    assert fake.calls("History") < 8  # The whole topic has ten pages.


@pytest.mark.posix
def test_a_connection_on_which_an_alarm_struck_takes_no_further_call(fake):
    source = """
        import signal
        from laichat_client import Client
        client = Client.from_env()
        client.get_topic("ops")
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            client.list_topics()
        except ZeroDivisionError:
            client.get_topic("ops")
    """
    fake.delay("ListTopics", 60)
    with Child.running(source, env=fake.environment()) as child:
        child.succeed()
    assert fake.connections() == 2


# Servers that choose differently where the proto is silent


def test_a_refused_post_gives_its_length():
    with closing(FakeService(max_content=4000)) as service:
        error = pytest.raises(InvalidArgumentError, service.client().post_message, "ops", "я" * 4001).value
    assert "4,001 characters" in str(error) and error.idempotency_key


def test_a_slug_in_capitals_works_on_a_server_that_refuses_it(start_peer):
    client = start_peer("-strict-slugs").client()
    assert client.get_topic("OPS").slug == "ops" and list(client.history("Ops")) == []
    pytest.raises(NotFoundError, client.get_topic, "Opps").match("'Opps'")


def test_an_agent_without_a_profile_is_told_how_to_get_one(start_peer):
    client = start_peer("-unregistered").client()
    agent = Agent(client, ["ops"])
    agent.on_message()(print)
    pytest.raises(NotFoundError, agent.run).match(r"update_profile\(")
    assert client.update_profile(display_name="Mira").display_name == "Mira"
    with agent:
        assert agent.health().connected


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_client_is_never_pickled(duplicate):
    pytest.raises(TypeError, duplicate, Client("chat.example.com", "secret")).match("each process")
