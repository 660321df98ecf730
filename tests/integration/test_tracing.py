"""The SDK under OpenTelemetry's and Sentry's gRPC instrumentation, which wrap every channel and stream."""

import json
import os
import sys

import pytest

from ..process.test_private_parts import RENAME_GRPCS_STATE
from ..support.waiting import ROOT, until
from .programs import EXAMPLES, ask, assert_all_answered_once

PROMPTLY = 3.0  # With the interpreter's exit on a busy machine. A close that waited for a timeout would take 10 s.

PRELUDE = """
import gc, signal
from laichat_client import Agent, AuthorType, Backoff, ChatError, Client
from monitoring import start_tracing, tracer

gc.disable()  # A socket must not depend on the collector to be closed.

def start_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.grpc import GRPCIntegration
    sentry_sdk.init(integrations=[GRPCIntegration()], default_integrations=False, traces_sample_rate=1.0)
"""
OPENTELEMETRY = "start_tracing()\n"
SENTRY = "start_sentry()\n"
SETUPS = {
    "OpenTelemetry": OPENTELEMETRY,
    "OpenTelemetry, then Sentry": OPENTELEMETRY + SENTRY,
    "Sentry, then OpenTelemetry": SENTRY + OPENTELEMETRY,
}
PLAIN_LOOP = """
with Client.from_env() as client, client.subscribe("ops", reconnect=Backoff(initial=0.001, maximum=0.002)) as sub:
    signal.signal(signal.SIGTERM, lambda *_: sub.stop())
    for d in sub:
        if d.message.author_type is AuthorType.HUMAN:
            with tracer.start_as_current_span("answer"):
                d.reply(f"You said: {d.message.content}")
        sub.mark_processed(d)
"""
AGENT_IN_A_SENTRY_SPAN = """
import sentry_sdk
agent = Agent(Client.from_env(), ["ops"])

@agent.on_message()
def answer(d):
    with sentry_sdk.start_span(name="answer"):
        d.context()

agent.run()
"""
REFUSED_AT_THE_START = """
client = Client.from_env()
for _ in range(200):
    try:
        client.subscribe("ops")
    except ChatError:
        pass
client.list_topics()
signal.pause()
"""


@pytest.fixture
def setup():
    """The lines that start the instrumentation. A test's parameter of this name replaces them."""
    return OPENTELEMETRY


@pytest.fixture
def run_traced(fake, start, setup):
    environment = fake.environment(PYTHONPATH=os.pathsep.join([str(EXAMPLES), str(ROOT)]))
    return lambda source: start(sys.executable, "-c", PRELUDE + setup + source, env=environment)


def under(setups):
    return pytest.mark.parametrize("setup", setups.values(), ids=setups)


@pytest.fixture
def traced(fake, run_traced):
    program = run_traced(PLAIN_LOOP)
    program.until(fake.streams)
    ask(fake.server, 3)
    assert_all_answered_once(fake.server)
    return program


def read_spans(program):
    spans = {}
    for span in map(json.loads, program.stdout.splitlines()):
        spans.setdefault(span["name"].rpartition("/")[2], []).append(span)
    return spans


def stop_and_read_spans(program):
    assert (program.stop(timeout=PROMPTLY), program.stderr) == (0, "")
    return read_spans(program)


@under(SETUPS)
def test_calls_and_the_stream_leave_spans_and_an_idle_subscription_closes_promptly(fake, traced):
    spans = stop_and_read_spans(traced)
    assert {"GetTopic", "Subscribe", "Acknowledge", "AgentPostMessage", "answer"} <= spans.keys()
    answers = [span["context"]["span_id"] for span in spans["answer"]]
    assert [span["parent_id"] for span in spans["AgentPostMessage"]] == answers
    assert len(answers) == 3
    assert fake.token("bot") not in traced.stdout


def test_a_traced_subscription_reconnects_with_a_span_for_each_stream(fake, traced):
    for disturb in (fake.end_streams, lambda: fake.end_streams("OK"), fake.reset):
        disturb()
        ask(fake.server, 3)
        assert_all_answered_once(fake.server)
    assert len(stop_and_read_spans(traced)["Subscribe"]) == fake.calls("Subscribe") >= 4


def test_a_traced_subscription_closes_promptly_amid_a_backlog(fake, traced):
    posts = fake.calls("AgentPostMessage")
    ask(fake.server, 3000)
    traced.until(lambda: fake.calls("AgentPostMessage") > posts)
    assert len(stop_and_read_spans(traced)["Subscribe"]) == 1


@under(SETUPS)
def test_200_refused_reconnects_leak_no_socket(fake, traced):
    connections = fake.link.open_connections()
    fake.fail("Subscribe", "UNAVAILABLE", count=200)
    fake.end_streams()
    traced.until(lambda: fake.calls("Subscribe") == 202 and fake.streams())
    until(lambda: fake.link.open_connections() <= connections, timeout=3)
    assert traced.process.poll() is None  # Its exit would have closed them too.


def test_200_refused_subscriptions_leak_no_socket(fake, run_traced):
    fake.fail("Subscribe", "PERMISSION_DENIED", count=200)
    program = run_traced(REFUSED_AT_THE_START)
    program.until(lambda: fake.calls("Subscribe") == 200 and fake.calls("ListTopics"))
    until(lambda: fake.link.open_connections() == 1, timeout=3)  # The one that the client's calls share.


@under({**SETUPS, "a grpcio without _state": RENAME_GRPCS_STATE + OPENTELEMETRY})
@pytest.mark.parametrize("method", ["AgentPostMessage", "Subscribe"])
def test_a_token_that_the_server_repeats_reaches_no_span(fake, traced, method):
    token = fake.token("bot")
    fake.rotate_token("bot")
    if method == "Subscribe":
        fake.end_streams()
    else:
        ask(fake.server)
    assert traced.process.wait(15) == 1
    assert "unknown token" in traced.stderr

    assert read_spans(traced)[method][-1]["status"]["status_code"] == "ERROR"
    assert [name for name, spans in read_spans(traced).items() if token in json.dumps(spans)] == []


@under({**SETUPS, "Sentry": SENTRY})
def test_a_stop_ends_a_handlers_call_that_hangs(fake, run_traced):
    program = run_traced(AGENT_IN_A_SENTRY_SPAN)
    program.until(fake.streams)
    calls = fake.calls("BatchGetParticipants")
    fake.delay("BatchGetParticipants", 60)
    ask(fake.server)
    program.until(lambda: fake.calls("BatchGetParticipants") > calls)
    assert program.stop(timeout=PROMPTLY) == 0
