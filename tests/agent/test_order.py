"""Which job runs when: ``order_by``, and jobs whose stream has ended."""

import threading

import pytest

from laichat_client import ALL_TOPICS, Agent, Backoff, HandlerError
from laichat_client._agent import record, workers
from laichat_client._subscription.api import intake

from ..support.waiting import QUICK, until
from .test_running import Gate


def test_order_by_keeps_one_key_in_order_and_lets_the_others_pass(fake):
    agent = Agent(fake.client(), ["ops"], workers=4, order_by=lambda d: d.message.author_id)
    gate = Gate(agent)
    with agent:
        slow, behind = (fake.server.say("ops", text) for text in ("slow", "a new conversation"))
        other = fake.server.say("ops", "the same conversation", author="Bob", reply_to=slow)
        until(lambda: agent.health().processed == 1 and len(gate.runs) == 2)
        assert sorted(gate.runs) == [slow.sequence, other.sequence]
        gate.open()
        fake.server.wait_until_processed("bot", other)
    assert gate.runs[2:] == [behind.sequence]


def test_a_key_of_none_waits_for_no_other_message_but_needs_a_worker(fake):
    agent = Agent(fake.client(), ["ops"], workers=2, order_by=lambda d: None)
    gate = Gate(agent)
    with agent:
        root = fake.server.say("ops", "slow")
        *_, last = (fake.server.say("ops", "slow", reply_to=root) for _ in range(2))
        until(lambda: len(gate.runs) == 2 and agent.stats()["ops"].unmarked == 3)
        assert agent.health().busy == 2
        gate.open()
        fake.server.wait_until_processed("bot", last)


def test_a_stop_does_not_wait_for_the_keys_of_a_backlog(fake):
    keyed = []

    def order_by(d):
        keyed.append(d.message.sequence)
        if len(keyed) == 1:
            said.extend(fake.say(10))
            until(lambda: agent.stats()["ops"].queued == 10)
        else:
            agent.stop()

    said = fake.backlog(1)
    agent = Agent(fake.client(), ["ops"], order_by=order_by)
    agent.on_message()(lambda d: None)
    agent.run()
    assert keyed == said[:2] and fake.cursor() < said[1]


@pytest.mark.parametrize("order_by", [lambda d: 1 / 0, lambda d: []], ids=["raises", "unhashable"])
def test_an_order_by_that_fails_is_logged_and_the_conversation_is_the_key(fake, caplog, order_by):
    agent = Agent(fake.client(), ["ops"], workers=4, order_by=order_by)
    gate = Gate(agent)
    with agent:
        slow = fake.server.say("ops", "slow")
        fake.server.say("ops", "behind", reply_to=slow)
        (other,) = fake.say()
        until(lambda: agent.health().processed == 1 and len(gate.runs) == 2)
        assert sorted(gate.runs) == [slow.sequence, other]
        gate.open()
    assert "order_by failed" in caplog.text


def test_order_by_runs_without_the_agents_lock(fake):
    entered = threading.Event()
    leave = threading.Event()
    agent = Agent(fake.client(), ["ops"], order_by=lambda d: entered.set() or leave.wait(30))
    agent.on_message()(lambda d: None)
    with agent:
        (sequence,) = fake.say()
        assert entered.wait(15)
        assert agent.health().processed == 0 and not leave.is_set()
        leave.set()
        until(lambda: fake.cursor() == sequence)


def test_reconnects_do_not_give_a_poison_message_new_attempts_and_its_follower_waits(fake):
    agent = Agent(fake.client(), ["ops"], retry=QUICK, reconnect=Backoff(0.1, 0.1))
    runs = []

    @agent.on_message()
    def handle(d):
        runs.append(d.message.content)
        if d.message.content == "poison":
            fake.end_streams()
            until(lambda: not agent.stats()["ops"].connected or agent.stats()["ops"].generation > len(runs))
            raise KeyError

    fake.backlog(1, content="poison")
    fake.say(content="follower")
    pytest.raises(HandlerError, agent.run)
    assert runs == ["poison"] * 3


@pytest.mark.parametrize("fails", ["before", "after"])
def test_a_failed_job_that_a_rival_has_acknowledged_does_not_run_again(service, client, fails):
    agent = Agent(client, ["ops"], retry_on=OSError, retry=QUICK, reconnect_when_replaced=True, reconnect=Backoff(1, 1))
    runs = []
    may_fail = threading.Event()

    @agent.on_message()
    def handle(d):
        runs.append(d.message.content)
        if d.message.content == "failing" and may_fail.wait(30):
            raise OSError

    with agent:
        service.say(content="failing")
        until(lambda: runs)
        with service.client().subscribe("ops") as rival:
            rival.mark_processed(rival.get(15))
        if fails == "before":
            until(lambda: not agent.stats()["ops"].connected)
            may_fail.set()
        (later,) = service.say(content="later")
        until(lambda: (stats := agent.stats()["ops"]).generation == 2 and (stats.unmarked or stats.acked_sequence))
        may_fail.set()
        until(lambda: service.cursor() == later)
    assert runs == ["failing", "later"]


@pytest.mark.parametrize("unnoticed", ["behind a backlog", "on a frozen stream"])
def test_an_agent_moves_on_when_a_restore_removes_the_message_in_hand(service, unnoticed):
    client = service.client(timeout=1)
    agent = Agent(client, ["ops"], attempts=1, max_queued=2, max_queued_bytes=4000, probe_interval=0.5)
    restored = threading.Event()
    agent.on_message("removed")(lambda d: restored.wait(30) and d.reply("too late"))
    agent.on_message("new")(lambda d: d.reply("answered"))
    (kept,) = service.say()
    with agent:
        service.say(content="removed")
        service.say(200 if unnoticed == "behind a backlog" else 0)
        until(lambda: agent.health().busy)
        if unnoticed == "behind a backlog":
            until(lambda: agent.stats()["ops"].queued)
            service.down()
            service.restore(kept)
            service.up()
        else:
            service.freeze()
            service.restore(kept)
        restored.set()
        service.say(content="new")
        reader = service.client("reader")
        until(lambda: "answered" in [message.content for message in reader.history("ops")], timeout=40)


def test_a_message_that_a_lagging_replica_denies_is_not_lost(fake):
    agent = Agent(fake.client(), ["ops"], attempts=1, reconnect=QUICK)
    agent.on_message()(lambda d: d.reply("answered"))
    fake.fail("AgentPostMessage", "NOT_FOUND")
    fake.fail("GetMessage", "NOT_FOUND")
    with agent:
        assert fake.server.wait_for_reply(fake.server.say("ops", "why?"), 15).content == "answered"


def test_a_message_that_is_stuck_on_an_outage_is_warned_of_again_with_its_age(fake, monkeypatch, caplog):
    monkeypatch.setattr(record, "_WARNING_INTERVAL", 0.2)
    agent = Agent(fake.client(), ALL_TOPICS, retry_on=ZeroDivisionError, retry=QUICK)
    agent.on_message()(lambda d: 1 / 0)
    with agent:
        fake.server.say("ops", "stuck", age=3000)
        until(lambda: len(caplog.records) >= 2 and agent.health().failed > len(caplog.records))
    assert all(" is 30" in record.getMessage() for record in caplog.records[:2])


def test_a_replay_that_comes_just_before_the_mark_starts_no_second_run(fake, monkeypatch):
    admit = workers.Workers.admit
    mark = intake.Intake.mark
    admitted = []
    replayed = threading.Event()

    def mark_after_a_replay(*arguments):
        if not replayed.is_set():
            replayed.set()
            fake.end_streams()
            until(lambda: len(runs) >= 2)
        return mark(*arguments)

    monkeypatch.setattr(workers.Workers, "admit", lambda self, new: admit(self, new) or admitted.extend(new))
    monkeypatch.setattr(intake.Intake, "mark", mark_after_a_replay)
    agent = Agent(fake.client(), ["ops"], workers=2, reconnect=QUICK)
    runs = []
    agent.on_message()(lambda d: runs.append(d.message.content))
    with agent:
        fake.say(content="first")
        until(lambda: len(admitted) == 2)
        fake.server.wait_until_processed("bot", fake.server.say("ops", "second"))
    assert runs == ["first", "second"]
