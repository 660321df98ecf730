"""What an agent makes of errors that are not quite the handler's, and of streams that end at a bad time."""

import asyncio
import signal
import time

import pytest

from laichat_client import (
    Agent,
    Backoff,
    NotFoundError,
    ReplyDepthError,
    RpcError,
    SubscriptionReplacedError,
    TokenError,
    UnauthenticatedError,
    UnavailableError,
)
from laichat_client._subscription.api import intake

from ..support.waiting import QUICK, Child, until
from .test_running import Gate


class Empty(list):
    """A dead-letter box, which is false while it is empty."""

    def __call__(self, d, error):
        self.append(error)


class FalseError(Exception):
    def __bool__(self):
        return False


def outage():
    raise UnavailableError


def wrapped(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


def outcome(fake, errors, **options):
    """Let a handler raise these errors in turn; return when it ran, and what reached on_error."""
    agent, runs, parked = Agent(fake.server.client("bot"), ["ops"], **{"retry": QUICK, **options}), [], Empty()
    agent.on_error(parked)

    @agent.on_message(when=lambda d: not runs)  # True only once, like a rate limit.
    def handle(d):
        runs.append(time.monotonic())
        if len(runs) <= len(errors):
            raise errors[len(runs) - 1]

    with agent:
        fake.server.wait_until_processed("bot", fake.server.say("ops", "hello"))
    return runs, parked


@pytest.mark.parametrize(
    "error",
    [wrapped(UnavailableError()), TokenError(), UnauthenticatedError(), RpcError("db is down", "INTERNAL")],
    ids=repr,
)
def test_these_count_as_an_outage(fake, error):
    runs, parked = outcome(fake, [error] * 4, attempts=1)
    assert (len(runs), parked) == (5, [])


@pytest.mark.parametrize(
    "error", [FalseError(), asyncio.CancelledError(), SystemExit(0), NotFoundError("no agent 'RST_STREAM'")], ids=repr
)
def test_these_use_up_attempts_and_reach_on_error(fake, error, caplog):
    runs, (parked,) = outcome(fake, [error] * 9)
    assert len(runs) == 3 and error in (parked, parked.__cause__) and "gave up on" in caplog.text


def test_a_wrapped_depth_error_ends_only_the_loop(fake):
    runs, parked = outcome(fake, [wrapped(ReplyDepthError())] * 9)
    assert (len(runs), parked) == (1, [])


@pytest.mark.parametrize("error", [KeyError(), UnavailableError()], ids=repr)
def test_attempts_are_paused_by_the_backoff(fake, error):
    (first, second), _ = outcome(fake, [error], retry=Backoff(0.4, 0.4))
    assert second - first >= 0.2


def test_nothing_starts_without_a_stream(service, client):
    agent = Agent(client, ["ops"], retry=QUICK, reconnect=QUICK)
    runs, healthy = [], []
    agent.on_message()(lambda d: runs.append(1) or healthy or outage())
    with agent:
        service.say()
        until(lambda: runs)
        service.down()
        until(lambda: not agent.stats()["ops"].connected and not agent.health().busy)
        before, dials = len(runs), service.connections()
        until(lambda: service.connections() > dials + 10)
        assert len(runs) == before
        healthy.append(True)
        service.up()
        until(lambda: service.cursor())


def test_a_topic_that_is_full_of_postponed_jobs_survives_a_reconnect(service, client, monkeypatch):
    monkeypatch.setattr(intake, "MAX_UNMARKED", 2)
    agent, tried, healthy = Agent(client, ["ops"], workers=2, retry=QUICK), set(), []
    agent.on_message()(lambda d: tried.add(d.message.id) or healthy or outage())
    with agent:
        said = service.say(4)
        until(lambda: len(tried) == 2)
        service.end_streams()
        until(lambda: agent.stats()["ops"].generation == 2)
        healthy.append(True)
        until(lambda: service.cursor() == said[-1])


def test_waiting_jobs_that_another_subscriber_has_done_are_dropped(service, client):
    agent = Agent(client, ["ops"], reconnect_when_replaced=True, reconnect=Backoff(1, 1))
    gate = Gate(agent)
    with agent:
        said = service.say(content="slow") + service.say(3)
        until(lambda: gate.runs and agent.stats()["ops"].unmarked == 4)
        with service.client().subscribe("ops") as other:
            for d in other.drain():
                other.mark_processed(d)
        until(lambda: agent.stats()["ops"].generation == 2)
        (later,) = service.say()
        gate.open()
        until(lambda: service.cursor() == later)
    assert gate.runs == [said[0], later]


def test_a_takeover_is_noticed_although_one_slow_job_leaves_nothing_to_acknowledge(service, monkeypatch, caplog):
    monkeypatch.setattr(intake, "MAX_UNMARKED", 5)
    agent = Agent(service.client(), ["ops"], workers=2, max_queued=4)
    agent.on_message("^x")(lambda d: time.sleep(0.1))
    gate = Gate(agent)
    with pytest.raises(SubscriptionReplacedError), agent:
        service.say(content="first"), service.say(content="slow"), service.say(1000)
        until(lambda: service.cursor() and len(gate.runs) == 2)
        service.client().subscribe("ops")
        noticed = until(lambda: "the agent is stopping: another subscriber" in caplog.text)
        gate.open()
    assert noticed  # The agent's own error would hide a failure inside the block.


@pytest.mark.posix
def test_a_child_that_a_handler_forks_can_be_terminated(service):
    source = """
        import os, signal, time, warnings
        from laichat_client import Agent, Client
        warnings.simplefilter("ignore")
        agent = Agent(Client.from_env(), ["ops"])
        @agent.on_message()
        def handle(d):
            if (pid := os.fork()) == 0:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(5)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        agent.run()
    """
    service.backlog(0)
    with Child.running(source, env=service.environment()) as child:
        until(lambda: service.calls("Subscribe") == 2)
        service.say()
        assert int(child.line()) == -signal.SIGTERM
