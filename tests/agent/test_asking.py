"""Agents that wait for each other: a handler in ``ask`` lends its slot, and the stream wakes it."""

import contextlib
import threading

import pytest

from laichat_client import Agent, AuthorType, Backoff, ClosedError, SubscriptionReplacedError
from laichat_client._agent import waiting_asks
from laichat_client._calls import outage_meter
from laichat_client._subscription.api import intake

from ..support.waiting import QUICK, until


@pytest.fixture
def make_agent(fake):
    def make(name, **options):
        client = fake.client(name)
        client.sync_topic_memberships(["ops"])
        return Agent(client, ["ops"], attempts=1, reconnect=QUICK, **options)

    return make


@pytest.fixture
def dba(fake):
    """A specialist that the test plays by hand."""
    client = fake.client("dba")
    client.sync_topic_memberships(["ops"])
    return client


def tasks(fake, count, author="bot"):
    """Wait for this many tasks of the author's, and return them."""
    author_id = fake.client(author).get_my_participant().author_id

    def posted():
        return [
            message for message in fake.server.messages("ops") if message.delegation and message.author_id == author_id
        ]

    until(lambda: len(posted()) >= count)
    return posted()


def wants_its_slot_back(agent):
    return agent._runner._workers._slots._reclaiming


def answer_to(fake, question):
    return fake.server.wait_for_reply(
        question, 20, when=lambda reply: reply.author_type is AuthorType.AGENT and not reply.delegation
    ).content


def poll_every(monkeypatch, seconds):
    """Set how often an ask polls if nothing wakes it."""
    monkeypatch.setattr(waiting_asks, "_POLL_INTERVAL_WITH_A_STREAM", seconds)
    monkeypatch.setattr(waiting_asks, "_SHORTEST_POLL_INTERVAL", seconds)


@pytest.mark.parametrize("count", [1, 3])
def test_agents_that_ask_each_other_get_their_answers(fake, make_agent, count):
    all_asking = threading.Barrier(2 * count)
    with contextlib.ExitStack() as running:
        for name, other in (("ann", "bob"), ("bob", "ann")):
            agent = make_agent(name, workers=count)
            agent.on_delegation()(lambda d, name=name: d.reply(f"from {name}"))

            @agent.on_message(name)
            def coordinate(d, other=other):
                all_asking.wait(20)
                d.reply(d.ask({other: "well?"}, timeout=60)[other].content)

            running.enter_context(agent)
        questions = [fake.server.say("ops", name) for name in ["ann", "bob"] * count]
        assert [answer_to(fake, question) for question in questions] == ["from bob", "from ann"] * count


@pytest.mark.parametrize("count", [1, 8])
def test_a_specialist_can_ask_back_at_any_depth(fake, make_agent, count):
    with contextlib.ExitStack() as running:
        for name, other in (("ann", "bob"), ("bob", "ann")):
            agent = make_agent(name, workers=count)

            @agent.on_message(name)
            @agent.on_delegation()
            def relay(d, other=other):
                depth = d.message.reply_depth
                deeper = d.ask({other: "and you?"}, timeout=60)[other].content if depth < 5 else ""
                d.reply(f"{depth}{deeper}")

            running.enter_context(agent)
        assert answer_to(fake, fake.server.say("ops", "ann")) == "012345"


def test_only_tasks_borrow_a_slot(fake, make_agent, dba):
    agent = make_agent("bot")
    started = []
    agent.on_message()(lambda d: started.append(d.message.content) or d.ask({"dba": "disk?"}, timeout=60))
    agent.on_delegation()(lambda d: started.append(d.message.content))
    with agent:
        fake.say(content="first")
        (task,) = tasks(fake, 1)
        fake.say(content="second")
        dba.post_message("ops", "a task", delegate_to="bot")
        until(lambda: len(started) == 2)
        assert started == ["first", "a task"]
        dba.reply(task, "full")
        until(lambda: started[2:] == ["second"])


def test_a_task_lends_only_to_deeper_tasks_so_that_no_backlog_opens(fake, make_agent, dba):
    agent = make_agent("bot", workers=2)
    agent.on_delegation("ask")(lambda d: d.ask({"dba": "disk?"}, timeout=60))
    agent.on_delegation()(lambda d: d.reply("at once"))
    with agent:
        for _ in range(10):
            dba.post_message("ops", "ask", delegate_to="bot")
        first, _ = tasks(fake, 2)
        assert answer_to(fake, dba.reply(first, "which one?", delegate_to="bot")) == "at once"
        assert len(tasks(fake, 2)) == 2


def test_a_task_never_starts_beside_a_running_job_of_its_conversation(fake, make_agent, dba):
    agent = make_agent("bot", workers=2)
    events = []
    finish = threading.Event()
    agent.on_message("ask")(lambda d: d.ask({"dba": "disk?"}, timeout=60))
    agent.on_message("slow")(lambda d: finish.wait(30) and events.append("slow"))
    agent.on_delegation()(lambda d: events.append(d.message.content))
    with agent:
        slow = fake.server.say("ops", "slow")
        fake.say(content="ask")
        tasks(fake, 1)
        dba.reply(slow, "in its conversation", delegate_to="bot")
        dba.post_message("ops", "elsewhere", delegate_to="bot")
        until(lambda: events)
        finish.set()
        until(lambda: len(events) == 3)
    assert events == ["elsewhere", "slow", "in its conversation"]


def test_the_asker_resumes_when_the_borrower_is_done_and_before_the_next_task(fake, make_agent, dba):
    agent = make_agent("bot")
    events = []
    finish = threading.Event()
    agent.on_message()(lambda d: d.ask({"dba": "disk?"}, timeout=60) and events.append("asker"))
    agent.on_delegation()(lambda d: events.append("begins") or (finish.wait(30) and events.append("ends")))
    with agent:
        fake.say()
        (task,) = tasks(fake, 1)
        for _ in range(2):
            dba.post_message("ops", "a task", delegate_to="bot")
        until(lambda: events)
        dba.reply(task, "full")
        until(lambda: wants_its_slot_back(agent))
        finish.set()
        until(lambda: len(events) == 5)
    assert events == ["begins", "ends", "asker", "begins", "ends"]


def test_a_lock_that_is_held_across_ask_delays_the_asker_only_until_its_timeout(fake, make_agent, dba):
    agent = make_agent("bot")
    lock = threading.Lock()

    @agent.on_message()
    def coordinate(d):
        with lock:
            dba.post_message("ops", "a task", delegate_to="bot")
            until(lambda: agent.stats()["ops"].unmarked == 2)
            d.ask({"dba": "disk?"}, timeout=0.5)

    @agent.on_delegation()
    def investigate(d):
        with lock:
            d.reply("done")

    with agent:
        fake.say()
        assert answer_to(fake, *tasks(fake, 1, author="dba")) == "done"


def test_a_stop_ends_the_wait_for_a_borrower(fake, make_agent, dba):
    agent = make_agent("bot")
    errors = []
    finish = threading.Event()
    agent.on_message()(lambda d: errors.append(pytest.raises(ClosedError, d.ask, {"dba": "disk?"}, timeout=600)))
    agent.on_delegation()(lambda d: finish.wait(30))
    with agent:
        fake.say()
        (task,) = tasks(fake, 1)
        dba.post_message("ops", "a task", delegate_to="bot")
        until(lambda: agent.health().busy == 2)
        dba.reply(task, "full")
        until(lambda: wants_its_slot_back(agent))
        agent.stop()
        until(lambda: errors)
        finish.set()
    assert fake.cursor() == 0


def test_the_stream_wakes_an_ask_and_other_traffic_causes_no_poll(fake, make_agent, dba, monkeypatch):
    poll_every(monkeypatch, 600)
    agent = make_agent("bot", workers=2)
    agent.on_message("why")(lambda d: d.reply(d.ask({"dba": "disk?"}, timeout=600)["dba"].content))
    with agent:
        before = fake.calls("History")
        question = fake.server.say("ops", "why?")
        (task,) = tasks(fake, 1)
        elsewhere = fake.server.say("ops", "lunch?")
        fake.server.say("ops", "yes", reply_to=elsewhere)
        until(lambda: task.age > 0.5)
        assert fake.calls("History") == before + 1
        remark = fake.server.say("ops", "any news?", reply_to=question)
        until(lambda: remark.age > 0.3 and fake.calls("History") > before + 1)
        assert fake.calls("History") == before + 2
        dba.reply(task, "full")
        assert answer_to(fake, question) == "full"


def test_an_answer_amid_a_burst_wakes_its_ask(fake, make_agent, dba, monkeypatch):
    def burst(d):
        """This runs on the thread that takes the messages, so the next three are taken together."""
        if d.message.content == "now":
            fake.say()
            dba.reply(task, "full")
            fake.say()
            until(lambda: agent.stats()["ops"].queued == 3)

    poll_every(monkeypatch, 600)
    agent = make_agent("bot", order_by=burst)
    agent.on_message("why")(lambda d: d.reply(d.ask({"dba": "disk?"}, timeout=600)["dba"].content))
    with agent:
        question = fake.server.say("ops", "why?")
        (task,) = tasks(fake, 1)
        until(lambda: task.age > 0.2)  # Its first poll is over.
        fake.server.say("ops", "now")
        assert answer_to(fake, question) == "full"


@pytest.mark.parametrize("trouble", ["down", "held", "silent"])
def test_an_ask_polls_when_the_stream_cannot_wake_it(fake, make_agent, dba, monkeypatch, trouble):
    poll_every(monkeypatch, 0.2 if trouble == "silent" else 600)
    if trouble == "held":
        monkeypatch.setattr(intake, "MAX_UNMARKED", 1)
    if trouble == "silent":
        monkeypatch.setattr(waiting_asks.WaitingAsks, "wake_for", lambda *_: None)
    agent = make_agent("bot")
    agent.on_message()(lambda d: d.reply(d.ask({"dba": "disk?"}, timeout=600)["dba"].content))
    with agent:
        before = fake.calls("History")
        question = fake.server.say("ops", "why?")
        (task,) = tasks(fake, 1)
        until(lambda: fake.calls("History") > before)
        if trouble == "down":
            fake.fail("Subscribe", "UNAVAILABLE", count=100_000)
            fake.end_streams()
        dba.reply(task, "full")
        assert answer_to(fake, question) == "full"


def test_ask_warns_of_silence_and_of_an_earlier_task_with_other_text(fake, make_agent, dba, caplog):
    agent = make_agent("bot")
    agent.on_message()(lambda d: d.ask({"dba": "new words"}, timeout=0))
    fake.backlog(1)
    (question,) = fake.server.messages("ops")
    agent.client.reply(question, "old words", step=f"ask:{dba.get_my_participant().author_id}", delegate_to="dba")
    with agent:
        fake.server.wait_until_processed("bot", question)
    assert caplog.text.count("'dba' did not answer") == 1
    assert caplog.text.count("other text for 'dba'") == 1


def test_later_tasks_of_a_conversation_do_not_pass_one_that_is_retried(fake, make_agent, dba):
    agent = make_agent("bot", retry_on=OSError, retry=Backoff(0.2, 0.2))
    runs = []
    agent.on_message()(lambda d: d.ask({"dba": "disk?"}, timeout=60))

    @agent.on_delegation()
    def investigate(d):
        until(lambda: runs or agent.stats()["ops"].unmarked == 5)
        runs.append(d.message.content)
        if runs == ["1", "2"]:
            raise OSError

    with agent:
        fake.say()
        (task,) = tasks(fake, 1)
        for text in "1234":
            dba.reply(task, text, step=text, delegate_to="bot")
        until(lambda: len(runs) == 5)
    assert runs == ["1", "2", "2", "3", "4"]


def test_an_ask_back_gets_a_thread_although_an_ask_that_timed_out_works_on_beside_its_borrower(fake, make_agent, dba):
    agent = make_agent("bot", workers=2)
    working = []
    finish = threading.Event()

    @agent.on_message("impatient")
    def give_up(d):
        dba.reply(d.message, "slow", delegate_to="bot")
        until(lambda: agent.stats()["ops"].unmarked == 2)
        d.ask({"dba": "disk?"}, timeout=0.2)
        work(d)

    @agent.on_delegation("slow")
    def work(d):
        working.append(d)
        finish.wait(30)

    agent.on_message()(lambda d: d.ask({"dba": "disk?"}, timeout=60))
    agent.on_delegation()(lambda d: d.reply("this one"))
    with agent:
        fake.say(content="impatient")
        until(lambda: len(working) == 2)
        fake.say()
        _, task = tasks(fake, 2)
        try:
            assert answer_to(fake, dba.reply(task, "which disk?", delegate_to="bot")) == "this one"
        finally:
            finish.set()


def test_an_asker_resumes_as_soon_as_its_borrower_asks_too(fake, make_agent, dba):
    agent = make_agent("bot")
    may_ask = threading.Event()
    agent.on_message()(lambda d: d.reply(d.ask({"dba": "disk?"}, timeout=600)["dba"].content))
    agent.on_delegation()(lambda d: may_ask.wait(30) and d.ask({"dba": "memory?"}, timeout=600))
    with agent:
        question = fake.server.say("ops", "why?")
        (task,) = tasks(fake, 1)
        dba.post_message("ops", "a task", delegate_to="bot")
        until(lambda: agent.health().busy == 2)
        dba.reply(task, "full")
        until(lambda: wants_its_slot_back(agent))
        may_ask.set()
        assert answer_to(fake, question) == "full"


@pytest.mark.parametrize("outage", ["chat", "database"])
def test_asks_are_answered_after_an_outage_that_is_longer_than_their_timeout(service, outage):
    """The specialist keeps its default pauses, so it comes back later than the asker does."""
    asker = Agent(service.client(retry=QUICK), ["ops"], workers=8, join=True, reconnect=QUICK)
    specialist = Agent(service.client("dba"), ["ops"], workers=8, join=True)
    received = []
    answers = []
    may_answer = threading.Event()
    asker.on_message()(lambda d: answers.append(d.ask({"dba": "disk?"}, timeout=3)["dba"]))
    specialist.on_delegation()(lambda d: received.append(d.message) or (may_answer.wait(30) and d.reply("full")))
    with specialist, asker:
        service.say(8)
        until(lambda: received and specialist.stats()["ops"].unmarked >= 8 and service.calls("AgentPostMessage") == 8)
        service.down() if outage == "chat" else service.database("INTERNAL")
        may_answer.set()
        until(lambda: received[0].age > 3.6)
        service.up() if outage == "chat" else service.database("OK")
        until(lambda: len(answers) == 8, timeout=30)
    assert [answer and answer.content for answer in answers] == ["full"] * 8


def test_an_outage_of_the_database_that_ends_just_before_the_timeout_extends_it(service):
    asker = Agent(service.client(retry=QUICK), ["ops"], join=True)
    specialist = service.client("dba")
    specialist.sync_topic_memberships(["ops"])
    answers = []
    asker.on_message()(lambda d: answers.append(d.ask({"dba": "disk?"}, timeout=4)["dba"]))
    with asker:
        service.say()
        (task,) = until(lambda: [message for message in specialist.history("ops") if message.delegation])
        until(lambda: task.age > 0.5)  # The ask's first poll is over.
        service.database("INTERNAL")
        until(lambda: task.age > 3)
        service.database("OK")
        until(lambda: task.age > 4.5)
        specialist.reply(task, "full")
        until(lambda: answers)
    assert answers[0].content == "full"


def test_an_ask_times_out_although_every_poll_fails_at_first(fake, make_agent, dba, monkeypatch):
    poll_every(monkeypatch, 0.05)
    monkeypatch.setattr(outage_meter, "_TIME_TO_RECONNECT", 0.2)
    wait_for_poll = waiting_asks.WaitingAsk.wait_for_poll

    def fail_the_next_poll(*arguments):
        wait_for_poll(*arguments)
        fake.fail("History", "UNAVAILABLE")

    monkeypatch.setattr(waiting_asks.WaitingAsk, "wait_for_poll", fail_the_next_poll)
    agent = make_agent("bot")
    agent.on_message()(lambda d: d.reply(str(d.ask({"dba": "disk?"}, timeout=0.2))))
    with agent:
        assert answer_to(fake, fake.server.say("ops", "why?")) == "{'dba': None}"


@pytest.mark.parametrize("ended_by", ["answer", "stop", "takeover"])
def test_a_waiting_ask_sleeps_until_it_is_woken(fake, make_agent, dba, monkeypatch, ended_by):
    poll_every(monkeypatch, 600)
    monkeypatch.setattr(waiting_asks, "_CHECK_INTERVAL", 600)
    looks = []
    monkeypatch.setattr(intake.Intake, "is_flowing", lambda *_: looks.append(1) or True)
    agent = make_agent("bot", drain_timeout=1)
    agent.on_message()(lambda d: d.ask({"dba": "disk?"}, timeout=600))
    with contextlib.suppress(SubscriptionReplacedError), agent:
        fake.say()
        (task,) = tasks(fake, 1)
        until(lambda: looks and task.age > 0.2)
        assert len(looks) == 1
        endings = {
            "answer": lambda: dba.reply(task, "full"),
            "stop": agent.stop,
            "takeover": lambda: fake.client().subscribe("ops"),
        }
        endings[ended_by]()
        until(lambda: not agent.health().busy)
    assert not agent.health().busy  # The agent's own error would hide a failure inside the block.


def test_many_waiting_asks_share_a_limit_on_their_polls(fake, make_agent, dba, monkeypatch):
    poll_every(monkeypatch, 0.01)
    agent = make_agent("bot", workers=10)
    agent.on_message()(lambda d: d.ask({"dba": "disk?"}, timeout=600))
    with agent:
        fake.say(10)
        until(lambda: tasks(fake, 10)[-1].age > 0.2)
        start = fake.client().post_message("ops", "a stopwatch").message
        before = fake.calls("History")
        until(lambda: start.age > 0.3)
        assert fake.calls("History") - before <= 2 * 10 + 20 * start.age
