"""The short samples of docs/recipes.rst, run as they are written."""

import asyncio
import time
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pytest

from laichat_client import AuthorType
from laichat_client.testing import FakeChatServer

from ..support.samples import sample
from ..support.waiting import until


@pytest.fixture
def server(monkeypatch):
    with FakeChatServer(max_content=4000) as running:
        running.add_topic("general")
        running.rewind("helper", "general")
        monkeypatch.setenv("LAICHAT_ADDRESS", f"http://{running.address}")
        monkeypatch.setenv("LAICHAT_TOKEN", running.token("helper"))
        yield running


@pytest.fixture
def recipe(server):
    """Returns a recipe's agent. Keywords replace the recipe's global names."""
    agents = []

    def load(containing, **replaced):
        names = {"__name__": "recipe"}
        exec(sample("recipes", containing), names)
        names.update(replaced)
        agents.append(names["agent"])
        return names["agent"]

    yield load
    for agent in agents:
        agent.client.close()


def replies(server, message):
    server.wait_until_processed("helper", message, timeout=15)
    agents = [m for m in server.messages("general") if m.author_type is AuthorType.AGENT]
    return [m.content for m in agents if m.reply_to_message_id == message.id]


class Jobs:
    """Stands in for ``asyncio``, so that the recipe's long job lasts until the test ends it."""

    create_task = staticmethod(asyncio.create_task)
    wait = staticmethod(asyncio.wait)

    def __init__(self):
        self.started = 0
        self.may_finish = False

    async def sleep(self, seconds, result):
        self.started += 1
        while not self.may_finish:
            await asyncio.sleep(0.01)
        return result


def test_stop_cancels_its_authors_running_and_waiting_jobs_and_no_other(server, recipe):
    jobs = Jobs()
    with recipe("last_stop", asyncio=jobs):
        try:
            running = server.say("general", "/report")
            waiting = server.say("general", "/report")
            bobs = server.say("general", "/report", author="Bob")
            until(lambda: jobs.started == 2)
            server.say("general", "@helper /Stop", reply_to=running)
            assert replies(server, running) + replies(server, waiting) == ["Stopped."] * 2
        finally:
            jobs.may_finish = True
        assert replies(server, bobs) == ["Here is the report."]
    assert jobs.started == 2


def test_a_replayed_stop_cancels_the_job_before_it_and_spares_the_one_after(server, recipe):
    jobs = Jobs()
    before = server.say("general", "/report")
    server.say("general", "/stop")
    after = server.say("general", "/report")
    with recipe("last_stop", asyncio=jobs):
        try:
            assert replies(server, before) == ["Stopped."]
        finally:
            jobs.may_finish = True
        assert replies(server, after) == ["Here is the report."]


NO_PAUSE = SimpleNamespace(sleep=lambda seconds: None)


def test_a_burst_gets_one_answer_under_its_last_message_also_after_a_replay(server, recipe):
    typing = [("since noon", 59), ("@helper " + "x" * 630_000, 58), ("only in Europe", 57)]
    began = time.time()

    def say(content, age):
        """The age counts from the test's start, so that a slow machine does not stretch the burst."""
        return server.say("general", content, age=age + time.time() - began)

    burst = [say("@helper the site is slow", 60)]

    def pause(seconds):
        """The person writes one more message in each of the agent's pauses, and so does a bystander."""
        server.say("general", "lunch?", author="Bob")
        if typing:
            burst.append(say(*typing.pop(0)))

    with recipe("burst", time=SimpleNamespace(sleep=pause)):
        server.wait_until_processed("helper", burst[0], timeout=15)
        assert [replies(server, message) for message in burst] == [[], [], [], ["In sum: 4 messages."]]

    thanks = say("thanks", 30)
    question = say("@helper and now?", 0)
    server.rewind("helper", "general")
    with recipe("burst", time=NO_PAUSE):
        assert replies(server, question) == ["In sum: 1 messages."]
    assert [len(replies(server, message)) for message in (*burst, thanks)] == [0, 0, 0, 1, 0]
    assert server.calls("AgentPostMessage") == 3  # Each run answered the first burst once, and not for each mention.


def test_messages_that_are_far_apart_are_no_burst(server, recipe):
    said = [server.say("general", text, age=age) for text, age in [("@helper a", 90), ("b", 60), ("@helper c", 30)]]
    with recipe("burst", time=NO_PAUSE):
        assert [len(replies(server, message)) for message in reversed(said)] == [1, 0, 1]


def test_a_burst_is_answered_although_another_handler_has_answered_its_last_message(server, recipe):
    question = server.say("general", "@helper why?")
    command = server.say("general", "/status", age=question.age)
    server.client("helper").reply(command, "All green.")
    with recipe("burst", time=NO_PAUSE):
        assert replies(server, command) == ["All green.", "In sum: 2 messages."]


def test_an_old_question_does_not_read_the_whole_topic(server, recipe):
    question = server.say("general", "@helper why?")
    for _ in range(3000):
        server.say("general", "lunch?", author="Bob")
    with recipe("burst", time=NO_PAUSE):
        assert replies(server, question)
    assert server.calls("History") < 10  # The whole topic has 15 pages.


def test_the_digest_counts_yesterdays_texts_and_is_posted_once(server):
    midnight = datetime.combine(date.today(), datetime.min.time())

    def say(content, hours, **options):
        age = time.time() - (midnight + timedelta(hours=hours)).timestamp()
        return server.say("general", content, age=age, **options)

    say("the day before", -25)
    question = say("why?", -23)
    agent = {"author": "dba", "author_type": AuthorType.AGENT}
    say("⟦⏳⟧ Looking into it", -22, reply_to=question, **agent)
    head = say("⟦1/…⟧\nBecause", -1, reply_to=question, **agent)
    say("⟦2/2⟧\n of the disk.", -1, reply_to=head, **agent)
    today = server.say("general", "today")
    for _ in range(2):
        exec(sample("recipes", "digest"), {})
    assert [m.content for m in server.messages("general") if m.sequence > today.sequence] == ["2 messages yesterday."]
