"""The SDK under OpenTelemetry's gRPC instrumentation, which wraps every channel and stream."""

import json
import sys

import pytest

from ..support.waiting import until
from .programs import EXAMPLES, ask, assert_all_answered_once

PROMPTLY = 3.0  # With the interpreter's exit on a busy machine. A close that waited for a timeout would take 10 s.

PRELUDE = """
import gc, signal
from laichat_client import AuthorType, Backoff, ChatError, Client
from monitoring import start_tracing, tracer

gc.disable()  # A socket must not depend on the collector to be closed.
start_tracing()
"""
PLAIN_LOOP = """
with Client.from_env() as client, client.subscribe("ops", reconnect=Backoff(initial=0.001, maximum=0.002)) as sub:
    signal.signal(signal.SIGTERM, lambda *_: sub.stop())
    for d in sub:
        if d.message.author_type is AuthorType.HUMAN:
            with tracer.start_as_current_span("answer"):
                d.reply(f"You said: {d.message.content}")
        sub.mark_processed(d)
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
def run_traced(fake, start):
    return lambda source: start(sys.executable, "-c", PRELUDE + source, env=fake.environment(PYTHONPATH=EXAMPLES))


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
