"""examples/durable_workflow.py on the real DBOS, against a model server that counts its calls."""

import sys
from contextlib import closing

import pytest

from laichat_client import whole_texts

from ..support.services import FakeService
from .model_server import ModelServer
from .programs import EXAMPLES, model_settings

STEPS = ["Outline", "Write", "Correct"]
POST = "AgentPostMessage"


@pytest.fixture
def fake():
    with closing(FakeService(max_content=4000)) as running:
        yield running


@pytest.fixture
def model():
    with closing(ModelServer(lambda instructions, prompt: instructions.split()[0])) as server:
        yield server


@pytest.fixture
def launch(fake, model, start):
    fake.rewind()
    command = (sys.executable, EXAMPLES / "durable_workflow.py", "ops", "--grace=1")
    return lambda: start(*command, env=fake.environment(**model_settings(model)))


def replies(fake, question):
    return [m.content for m in whole_texts(fake.server.messages("ops")) if m.reply_to_message_id == question.id]


def test_kills_repeat_no_finished_step(fake, model, launch):
    question = fake.server.say("ops", "@bot why is the site slow?")
    for step in STEPS:  # A kill inside each step. The message is replayed each time, too.
        model.release()
        model.hold(step)
        program = launch()
        program.until(lambda step=step: step in model.calls)
        program.kill()
        fake.rewind()
    model.release()

    fake.fail(POST, "UNAVAILABLE", count=10_000)  # A kill before the post.
    program = launch()
    program.until(lambda: fake.calls(POST))
    program.kill()
    fake.heal(POST)

    fake.fail(POST, "UNAVAILABLE", count=10_000, after_commit=True)  # One after the post, before its step is stored.
    program = launch()
    program.until(lambda: replies(fake, question))
    program.kill()
    fake.heal(POST)

    fake.rewind()
    program = launch()
    program.until(lambda: fake.cursor() > question.sequence)
    assert program.stop() == 0
    # Each step has the call that the kill cut short, and the one that finished.
    assert model.calls == ["Outline", "Outline", "Write", "Write", "Correct", "Correct"]
    assert replies(fake, question) == ["<text 6>"]
    assert [model.prompts[f"<text {call}>"] for call in (2, 4, 6)] == [question.content, "<text 2>", "<text 4>"]


def test_a_report_outlives_an_expired_key_a_stop_and_a_refused_post(fake, model, launch):
    model.misbehave = lambda prompt: 401 if prompt == "<text 1>" else None
    question = fake.server.say("ops", "@bot why is the site slow?")
    program = launch()
    program.wait_for_log("AuthenticationError")
    assert program.stop() == 0

    model.misbehave = lambda prompt: None
    fake.fail(POST, "PERMISSION_DENIED")
    assert launch().until(lambda: replies(fake, question)) == ["<text 3>"]
    assert model.calls == STEPS


def test_a_backlog_is_written_eight_reports_at_a_time_and_survives_a_kill(fake, model, launch):
    model.hold("Outline")
    questions = [fake.server.say("ops", f"@bot question {number}") for number in range(20)]
    program = launch()
    program.until(lambda: fake.cursor() == questions[-1].sequence and len(model.calls) >= 8)
    program.kill()
    assert len(model.calls) == 8
    model.release()
    launch().until(lambda: all(replies(fake, question) for question in questions))
    assert len(model.calls) == 8 + 20 * len(STEPS)


def test_a_report_is_written_from_the_question_alone_if_the_outline_is_refused(fake, model, launch):
    model.misbehave = lambda prompt: 400 if prompt == "<text 1>" else None
    question = fake.server.say("ops", "@bot why is the site slow?")
    (report,) = launch().until(lambda: replies(fake, question))
    assert model.prompts.get(report) == question.content


@pytest.mark.parametrize("refusal", [" ", 403])
def test_a_report_waits_for_a_model_that_answers_nothing(fake, model, launch, refusal):
    model.misbehave = lambda prompt: refusal
    question = fake.server.say("ops", "@bot why is the site slow?")
    program = launch()
    program.until(lambda: "Retrying" in program.stderr or replies(fake, question))
    model.misbehave = lambda prompt: None
    assert program.until(lambda: replies(fake, question))[0].startswith("<text")


def test_the_person_is_told_whatever_the_model_answers(fake, model, launch):
    program = launch()

    def report(answer):
        model.misbehave = lambda prompt: 429 if len(prompt) > 40_000 else None if prompt == "Hi" else answer
        question = fake.server.say("ops", "@bot " + "x" * 630_000)
        return program.until(lambda: replies(fake, question))[0]

    for unusable in (" ", "x" * 300_000, 400, 403, 413, 422):
        assert report(unusable) == "Sorry, I could not write that report."
    assert report("half \ud83d") == "half ?"
    assert report("x" * 50_000) == "x" * 50_000
    assert report("a\0b") == "a\ufffdb"
