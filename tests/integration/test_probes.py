import http.client
import json
import sys
import time
from contextlib import closing

import pytest

from .programs import EXAMPLES, ask, assert_all_answered_once, free_port

HUNG_AFTER = 1.0
# The example's probes around a handler that never returns.
HANGING = """
import sys, threading
from laichat_client import Agent, Client
from probes import run_with_probes

agent = Agent(Client.from_env(), topics=["ops"], drain_timeout=2)
agent.on_message()(lambda d: threading.Event().wait())
run_with_probes(agent, "127.0.0.1", int(sys.argv[1]), float(sys.argv[2]))
"""


class Probed:
    def __init__(self, program, port):
        self.program, self._port = program, port
        self.wait_for(live=200, ready=200)

    def get(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)) as connection:
            try:
                connection.request("GET", path)
            except ConnectionRefusedError:
                return None, {}
            response = connection.getresponse()
            return response.status, json.load(response)

    def health(self):
        return self.get("/live")[1]

    def statuses(self):
        return self.get("/live")[0], self.get("/ready")[0]

    def wait_for(self, live, ready):
        self.program.until(lambda: self.statuses() == (live, ready))


@pytest.fixture
def example(fake, start):
    def example():
        port = free_port()
        command = sys.executable, EXAMPLES / "probes.py", "ops", f"--port={port}", f"--hung-after={HUNG_AFTER}"
        return Probed(start(*command, env=fake.environment()), port)

    return example


@pytest.fixture
def hanging(fake, start):
    port = free_port()
    return Probed(
        start(sys.executable, "-c", HANGING, port, HUNG_AFTER, env=fake.environment(PYTHONPATH=EXAMPLES)), port
    )


def test_a_hung_agent_fails_liveness_and_can_still_be_stopped(fake, hanging):
    ask(fake.server)
    hanging.wait_for(live=503, ready=200)
    assert hanging.health()["longest_handler"] >= HUNG_AFTER
    assert hanging.program.stop() == 0


def test_a_healthy_agent_in_an_outage_is_live_but_not_ready(fake, example):
    agent = example()
    fake.delay("AgentPostMessage", 60)  # So the outage meets a handler at work.
    ask(fake.server)
    agent.program.until(lambda: fake.calls("AgentPostMessage"))
    fake.down()
    agent.wait_for(live=200, ready=503)

    end = time.monotonic() + 2 * HUNG_AFTER

    def has_passed_liveness_throughout():
        assert (agent.statuses(), agent.health()["busy"]) == ((200, 503), 1)
        return time.monotonic() > end

    agent.program.until(has_passed_liveness_throughout)
    fake.heal("AgentPostMessage")
    fake.up()
    agent.wait_for(live=200, ready=200)
    assert_all_answered_once(fake.server)
    assert agent.get("/other")[0] == 404


def test_an_old_unfinished_message_fails_only_the_lag_check(fake, example):
    agent = example()
    assert agent.get("/lag")[0] == 200
    fake.delay("AgentPostMessage", 60)
    fake.server.say("ops", "stuck", age=601)
    agent.program.until(lambda: agent.get("/lag")[0] == 503)
    assert agent.statuses() == (200, 200)


def test_after_a_takeover_the_process_stays_up_and_leaves_the_topic_alone(fake, example):
    old, new = example(), example()
    old.program.until(lambda: old.health()["replaced"])
    ask(fake.server, 3)
    assert_all_answered_once(fake.server)

    assert (old.statuses(), new.statuses()) == ((200, 503), (200, 200))
    assert (old.health()["processed"], fake.calls("Subscribe")) == (0, 2)
    assert (old.program.stop(timeout=3), new.program.stop(timeout=3)) == (0, 0)


def test_a_sigterm_during_the_drain_after_a_takeover_is_not_lost(fake, hanging):
    ask(fake.server)
    hanging.program.until(lambda: hanging.health()["busy"])
    with fake.client().subscribe("ops"):
        hanging.program.until(lambda: not hanging.health()["connected"])
        assert hanging.program.stop(timeout=5) == 0


def test_any_other_failure_ends_the_process_so_that_it_is_restarted(fake, example):
    agent = example()
    fake.rotate_token("bot")
    fake.end_streams()
    assert agent.program.process.wait(15) == 1
    assert "UnauthenticatedError" in agent.program.stderr
