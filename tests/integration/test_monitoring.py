import json
import sys
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from .programs import EXAMPLES, ask, assert_all_answered_once, free_port

# Runs the example as it is, but with a Sentry transport that only collects.
WITH_COLLECTING_SENTRY = """
import functools, json, runpy, sys
import sentry_sdk

class Collect(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        with open("sentry.raw", "ab") as raw, open("sentry.jsonl", "a") as events:
            raw.write(envelope.serialize())
            if event := envelope.get_event():
                print(json.dumps(event), file=events)

sentry_sdk.init = functools.partial(sentry_sdk.init, transport=Collect())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Monitored:
    def __init__(self, program, port, folder):
        self.program, self._port, self.folder = program, port, folder

    def metrics(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics", timeout=5) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name.removeprefix("laichat_"): sample.value for one in families for sample in one.samples}

    def wait_for_metrics(self, **expected):
        self.program.until(lambda: expected.items() <= self.metrics().items())

    def spans(self, name):
        return [span for span in map(json.loads, self.program.stdout.splitlines()) if span["name"].endswith(name)]

    def reports(self):
        events = self.folder / "sentry.jsonl"
        return list(map(json.loads, events.read_text().splitlines())) if events.exists() else []


@pytest.fixture
def agent(fake, start, tmp_path):
    port = free_port()
    environment = {name: value for name, value in fake.environment().items() if not name.startswith("SENTRY_")}
    command = sys.executable, "-c", WITH_COLLECTING_SENTRY, EXAMPLES / "monitoring.py", "ops", f"--port={port}"
    program = start(*command, env=environment)
    program.until(fake.streams)
    return Monitored(program, port, tmp_path)


def test_the_metrics_follow_work_failures_and_an_outage(fake, agent):
    fake.fail("AgentPostMessage", "PERMISSION_DENIED")
    ask(fake.server, 3)
    assert_all_answered_once(fake.server)
    # The agent's own three replies are marked too, but take no attempt.
    agent.wait_for_metrics(
        processed_messages_total=6, failed_attempts_total=1, attempt_seconds_count=4, connected=1, lag_seconds=0
    )

    fake.delay("AgentPostMessage", 60)
    fake.server.say("ops", "an hour late", age=3600)
    agent.wait_for_metrics(busy_handlers=1)
    fake.down()
    agent.wait_for_metrics(connected=0, busy_handlers=1)
    assert agent.metrics()["lag_seconds"] >= 3600

    assert agent.program.stop() == 0
    assert len(agent.reports()) == 1  # Neither the outage nor the stop is reported.


@pytest.mark.parametrize("content", ["ping", "hello"], ids=["plain handler", "async handler"])
def test_each_attempt_has_a_span_that_parents_its_calls_and_a_failure_reaches_sentry(fake, agent, content):
    fake.fail("AgentPostMessage", "PERMISSION_DENIED")
    questions = [fake.server.say("ops", content) for _ in range(5)]
    fake.server.wait_until_processed("bot", questions[-1], timeout=15)
    assert agent.program.stop() == 0

    attempts = agent.spans("attempt")
    parents = [span["parent_id"] for span in agent.spans("/AgentPostMessage")]
    assert sorted(parents) == sorted(span["context"]["span_id"] for span in attempts)
    assert [span["parent_id"] for span in attempts] == [None] * 6
    assert {span["attributes"]["messaging.message.id"] for span in attempts} == {m.id for m in questions}

    (failed,) = [span for span in attempts if span["status"]["status_code"] == "ERROR"]
    (report,) = agent.reports()
    assert report["exception"]["values"][-1]["type"] == "PermissionDeniedError"
    assert report["tags"]["messaging.message.id"] == failed["attributes"]["messaging.message.id"]


def test_sentry_gets_the_exception_and_no_token(fake, agent):
    token = fake.token("bot")
    fake.rotate_token("bot")  # The open stream goes on, and the server repeats the old token in each refusal.
    ask(fake.server)
    assert agent.program.process.wait(30) == 1

    exceptions = [value for report in agent.reports() for value in report.get("exception", {}).get("values", [])]
    refusal = next(value for value in exceptions if value["type"] == "UnauthenticatedError")
    assert "unknown token" in refusal["value"]
    assert any(frame.get("vars") for frame in refusal["stacktrace"]["frames"])  # A token would show among these.
    assert token.encode() not in (agent.folder / "sentry.raw").read_bytes()
    assert token not in agent.program.stdout + agent.program.stderr
