"""examples/team.py as three processes, against a model server that counts its calls."""

import re
import signal
import sys
import time
from collections import Counter
from contextlib import closing

import pytest

from laichat_client import whole_texts

from ..support.waiting import until
from .model_server import ModelServer
from .programs import EXAMPLES, STARTUP, model_settings

NAMES = ("coordinator", "dba", "netops")
CLIENT_TIMEOUT = 10.0
DAY = 24 * 3600


def name_call(instructions, prompt):
    """Return who is calling, and about which question. Earlier questions are in the prompt as context."""
    member = "dba" if "database" in instructions else "netops" if "network" in instructions else "coordinator"
    return member, int(re.findall(r"question (\d+)", prompt)[-1])


def one_call_each(numbers):
    return Counter((member, number) for member in NAMES for number in numbers)


class Team:
    def __init__(self, fake, model, start):
        self._fake, self._model, self._start = fake, model, start
        self.members = {}

    def launch(self, name, *flags):
        environment = self._fake.environment(name, **model_settings(self._model))
        self.members[name] = self._start(sys.executable, EXAMPLES / "team.py", name, "ops", *flags, env=environment)
        return self.members[name]

    def start(self, *flags):
        """Start all three, and wait until they have joined."""
        joins = self._fake.calls("SyncMyTopicMemberships")
        for name in NAMES:
            self.launch(name, *flags)
        self.until(lambda: self._fake.calls("SyncMyTopicMemberships") >= joins + len(NAMES))

    def until(self, condition):
        def reached():
            assert [name for name, member in self.members.items() if member.process.poll() is not None] == []
            return condition()

        return until(reached, STARTUP)

    def ask(self, number, **options):
        return self._fake.server.say("ops", f"@coordinator question {number}", **options)

    def messages(self):
        return list(whole_texts(self._fake.server.messages("ops")))

    def tasks(self):
        return [message for message in self.messages() if message.delegation]

    def conclusions(self, question):
        return [m for m in self.messages() if m.reply_to_message_id == question.id and not m.delegation]

    def settle(self):
        """Wait until every member has acknowledged every message, so that nothing more can come."""
        self.until(lambda: min(map(self._fake.cursor, NAMES)) == self._fake.server.messages("ops")[-1].sequence)

    def assert_concluded_once(self, questions):
        """Each question has two tasks, and one conclusion for which the model has read both answers."""
        self.settle()
        messages = self.messages()
        for question in questions:
            (conclusion,) = self.conclusions(question)
            tasks = {m.id for m in self.tasks() if m.content.endswith(f": {question.content}")}
            answers = [m.content for m in messages if m.reply_to_message_id in tasks]
            findings = self._model.prompts[conclusion.content].rpartition("Findings:")[2]
            assert (len(tasks), len(answers)) == (2, 2)
            assert sorted(re.findall(r"<text \d+>", findings)) == sorted(answers)

    def assert_stops_without_complaint(self):
        """Every failed attempt is logged, so an empty log means that there was none."""
        for member in self.members.values():
            member.process.terminate()
        assert [(member.process.wait(15), member.stderr) for member in self.members.values()] == [(0, "")] * 3


@pytest.fixture
def model():
    with closing(ModelServer(name_call)) as server:
        yield server


@pytest.fixture
def team(fake, model, start):
    return Team(fake, model, start)


def test_fifty_questions_get_one_conclusion_each_and_no_attempt_fails(team, model):
    team.start()
    team.assert_concluded_once([team.ask(number) for number in range(50)])
    assert Counter(model.calls) == one_call_each(range(50))
    team.assert_stops_without_complaint()


@pytest.mark.timeout(180)
def test_an_outage_right_after_the_model_has_answered_costs_no_extra_call(team, model, fake, request):
    held = {("coordinator", 0), ("dba", 1), ("netops", 1)}  # So the outage meets each member with an answer in hand.
    model.hold(*held)
    team.start()
    questions = [team.ask(0), team.ask(1)]
    team.until(lambda: held <= set(model.calls))

    fake.down()
    team.until(lambda: not fake.link.open_connections())
    before = team.messages()
    model.release()
    time.sleep(45 if request.config.getoption("--soak") else CLIENT_TIMEOUT + 2)  # The length of the outage.
    assert team.messages() == before
    fake.up()

    team.assert_concluded_once(questions)
    assert Counter(model.calls) == one_call_each([0, 1])


def test_after_sigkill_only_the_stuck_question_is_handled_again(team, model, fake):
    model.hold(("dba", 0))
    team.start()
    stuck = team.ask(0)
    team.until(lambda: ("dba", 0) in model.calls)
    later = [team.ask(number) for number in range(1, 51)]
    team.until(lambda: all(map(team.conclusions, later)))

    for member in team.members.values():
        member.kill()
    assert fake.cursor("coordinator") < stuck.sequence and fake.cursor("dba") < later[0].sequence
    calls, posts = len(model.calls), fake.calls("AgentPostMessage")
    model.release()
    team.start()

    team.assert_concluded_once([stuck, *later])
    assert model.calls[calls:] == [("dba", 0), ("coordinator", 0)]
    # The note and the two tasks, which the server knows already, the answer and the conclusion.
    assert fake.calls("AgentPostMessage") - posts == 5


@pytest.mark.parametrize("event", ["SIGTERM", "takeover"])
def test_a_waiting_coordinator_ends_promptly_and_the_next_one_carries_on(team, model, fake, event):
    model.hold(("dba", 0), ("netops", 0))
    team.start()
    question = team.ask(0)
    team.until(lambda: len(model.calls) == 2)
    first, tasks = team.members["coordinator"], team.tasks()

    if event == "SIGTERM":
        assert (first.stop(signal.SIGTERM, timeout=2), first.stderr) == (0, "")
        team.launch("coordinator")
    else:
        streams = fake.calls("Subscribe")
        team.launch("coordinator").until(lambda: fake.calls("Subscribe") > streams)
        assert first.process.wait(timeout=2) == 1
        assert "SubscriptionReplacedError" in first.stderr
    team.until(lambda: fake.calls("AgentPostMessage") == 6)  # The next one has asked too.
    model.release()

    team.assert_concluded_once([question])
    assert team.tasks() == tasks
    assert Counter(model.calls) == one_call_each([0])


def test_ten_investigations_in_one_thread_get_ten_conclusions(team, model, fake):
    team.start()
    # One after the other, each under the last conclusion. The last ones meet the depth limit.
    questions = [team.ask(0)]
    for number in range(1, 10):
        (conclusion,) = team.until(lambda: team.conclusions(questions[-1]))
        questions.append(fake.server.say("ops", f"and question {number}?", reply_to=conclusion))
    # And all at once, under one message.
    root = fake.server.say("ops", "The site is slow.")
    questions += [team.ask(number, reply_to=root) for number in range(10, 20)]

    team.assert_concluded_once(questions)
    assert Counter(model.calls) == one_call_each(range(20))
    team.assert_stops_without_complaint()


def test_of_300_day_old_questions_and_a_new_one_only_the_new_one_reaches_the_model(team, model, fake):
    fake.server.rewind("coordinator", "ops")
    for number in range(300):
        team.ask(number, age=DAY)
    team.start()
    team.assert_concluded_once([team.ask(300)])
    assert Counter(model.calls) == one_call_each([300])


def test_the_person_gets_a_conclusion_when_one_specialist_stays_silent(team, model):
    model.hold(("netops", 0))
    team.start("--patience=4")
    question = team.ask(0)
    (conclusion,) = team.until(lambda: team.conclusions(question))
    assert re.search(r"dba: <text \d>\nnetops: \(no answer\)$", model.prompts[conclusion.content])

    model.release()  # The late answer starts nothing.
    team.settle()
    assert team.conclusions(question) == [conclusion]
    assert Counter(model.calls) == one_call_each([0])


def test_a_model_that_is_down_is_waited_for(team, model):
    # The OpenAI client tries three times in each of the agent's three attempts. This outlasts that for a specialist.
    refusals = [503] * (2 * 3 * 3)
    model.misbehave = lambda prompt: refusals.pop() if refusals else None
    team.start()
    team.assert_concluded_once([team.ask(0)])
    assert Counter(model.calls) == one_call_each([0])
