"""Many messages that wait on ``retry_on``, and the threads that watch and run them."""

import threading

import pytest

from laichat_client import Agent, Backoff

from ..support.waiting import QUICK, until


class Model:
    """A handler that raises ``OSError`` while it is down. Like any dataclass, it cannot be hashed."""

    __hash__ = None

    def __init__(self):
        self.is_down = True
        self.calls = 0

    def __call__(self, d, *error):
        self.calls += 1
        if self.is_down:
            raise OSError


@pytest.mark.parametrize("caller", ["handler", "filter", "on_error"])
def test_a_model_that_is_down_gets_few_calls_and_its_backlog_clears_when_it_is_back(fake, caller):
    agent = Agent(fake.client(), ["ops"], workers=4, attempts=1, retry_on=OSError, retry=Backoff(0.1, 0.1))
    model = Model()
    agent.on_message("ping")(lambda d: None)
    if caller == "handler":
        agent.on_message()(model)
    elif caller == "filter":
        agent.on_message(when=model)(lambda d: None)
    else:
        agent.on_message()(lambda d: 1 / 0)
        agent.on_error(model)
    said = fake.backlog(200)
    start = fake.server.say("ops", "ping")
    with agent:
        until(lambda: model.calls > 203)
        fake.server.say("ops", "ping")
        until(lambda: agent.health().processed == 2)
        assert model.calls <= 200 + 1 + start.age / 0.1
        model.is_down = False
        until(lambda: fake.cursor() >= said[-1])  # One retry in each 0.1 s would take 20 s.


def test_one_handlers_outage_does_not_hold_up_the_retries_of_another(fake):
    agent = Agent(fake.client(), ["ops"], workers=4, retry_on=OSError, retry=Backoff(0.2, 0.2))
    broken = Model()
    recovering = Model()
    agent.on_message("broken")(broken)
    agent.on_message("recovering")(recovering)
    fake.backlog(100, content="broken")
    fake.say(100, content="recovering")
    fake.say(100, content="broken")
    with agent:
        until(lambda: broken.calls >= 200 and recovering.calls >= 100)
        recovering.is_down = False
        until(lambda: agent.health().processed == 100)


def test_a_retry_starts_although_the_thread_that_postponed_it_has_taken_a_slow_job(fake):
    agent = Agent(fake.client(), ["ops"], workers=2, retry=Backoff(0.2, 0.2), order_by=lambda d: d.message.content)
    runs = []
    retried = threading.Event()

    @agent.on_message("flaky")
    def flaky(d):
        runs.append(d)
        if len(runs) == 1:
            raise KeyError
        retried.set()

    agent.on_message("slow")(lambda d: retried.wait(30))
    with agent:
        fake.say(content="flaky")
        until(lambda: agent.health().failed)
        fake.say(content="slow")
        assert retried.wait(15)


def test_an_agent_that_can_start_no_more_threads_works_on_with_those_it_has(fake, monkeypatch, caplog):
    start = threading.Thread.start

    def start_one_worker(thread):
        if thread.name == "laichat-worker-1":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_one_worker)
    agent = Agent(fake.client(), ["ops"], workers=4, retry=QUICK)
    agent.on_message()(lambda d: until(lambda: "could not start worker thread number 2" in caplog.text))
    said = fake.backlog(5)
    with agent:
        until(lambda: fake.cursor() == said[-1])
