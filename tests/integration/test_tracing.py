import json
import sys

import pytest

from .programs import EXAMPLES, ask, assert_all_answered_once

PROMPTLY = 3.0  # With the interpreter's exit on a busy machine. A close that waited for a timeout would take 10 s.


@pytest.fixture
def traced(fake, start):
    program = start(sys.executable, EXAMPLES / "tracing.py", "ops", env=fake.environment())
    program.until(fake.streams)
    ask(fake.server, 3)
    assert_all_answered_once(fake.server)
    return program


def stop_and_read_spans(program):
    assert (program.stop(timeout=PROMPTLY), program.stderr) == (0, "")
    spans = {}
    for span in map(json.loads, program.stdout.splitlines()):
        spans.setdefault(span["name"].rpartition("/")[2], []).append(span)
    return spans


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
