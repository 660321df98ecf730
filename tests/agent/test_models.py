"""What protects a handler's paid work: async handlers, patient calls, skipping, hooks and health."""

import asyncio
import contextlib
import contextvars
import logging
import os
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial

import pytest

from laichat_client import (
    ALL_TOPICS,
    Agent,
    AgentHealth,
    Client,
    ClosedError,
    HandlerError,
    ReplyDepthError,
    RpcError,
    SubscriptionReplacedError,
    UnavailableError,
)
from laichat_client._agent.record import JobRecord
from laichat_client._transport.status import RetryPolicy

from ..support.link import Link
from ..support.waiting import QUICK, until
from .test_failures import outcome
from .test_running import Gate

if sys.version_info < (3, 11):
    from exceptiongroup import ExceptionGroup

request_id = contextvars.ContextVar("request_id", default="unset")


@pytest.fixture
def agent(fake):
    return Agent(fake.client(), ["ops"], workers=4, retry=QUICK, reconnect=QUICK)


def process(fake, content="hello", **options):
    message = fake.server.say("ops", content, **options)
    fake.server.wait_until_processed("bot", message, timeout=20)
    return message


def contents(fake):
    return [message.content for message in fake.server.messages("ops")]


# Async handlers


def test_async_handlers_share_one_loop_that_survives_what_they_raise(fake):
    loops, parked = set(), []

    async def exit_in_a_task():
        sys.exit(2)

    async def handle(d):
        loops.add(asyncio.get_running_loop())
        match d.message.content:
            case "exit":
                sys.exit(2)
            case "exit in a task":
                await asyncio.create_task(exit_in_a_task())
            case "block":
                d.reply("blocking")
        await d.aio.reply("done")

    async def park(d, error):
        parked.append(str(error))

    async def forget_to_await(d):
        return handle(d)

    for handler in (handle, lambda d: handle(d), forget_to_await):
        agent = Agent(fake.client(), ["ops"], attempts=1)
        agent.on_message()(handler), agent.on_error(park)
        with agent:
            for content in ("exit", "exit in a task", "block"):
                process(fake, content)
            assert fake.server.wait_for_reply(process(fake)).content == "done"
    assert len(loops) == 1
    assert ["SystemExit(2)" in text for text in parked] == [True, True, False] * 3 and "d.aio.reply" in parked[2]


def test_workers_bound_async_handlers_and_a_drain_that_is_given_up_cancels_them(fake):
    agent, started, cancelled = Agent(fake.client(), ["ops"], workers=3, drain_timeout=0.05), [], []

    @agent.on_message()
    async def handle(d):
        started.append(d)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        cancelled.append(d)

    with agent:
        fake.say(5)
        until(lambda: len(started) == 3 and agent.stats()["ops"].unmarked == 5)
    assert (len(started), len(cancelled), fake.cursor()) == (3, 3, 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_each_attempt_has_a_fresh_copy_of_the_starters_context(fake, is_async):
    agent, seen = Agent(fake.client(), ["ops"]), []

    def handle(d):
        seen.append(request_id.get())
        request_id.set("leaked")

    async def handle_async(d):
        handle(d)

    @agent.around
    def hook(d):
        request_id.set(request_id.get() + " and hooked")
        return contextlib.nullcontext()

    def run():
        request_id.set("started")
        with agent:
            process(fake), process(fake)

    agent.on_message()(handle_async if is_async else handle)
    contextvars.copy_context().run(run)
    assert seen == ["started and hooked"] * 2


# Calls that wait


@pytest.mark.parametrize("outage", ["down", "INTERNAL"])
def test_a_handlers_calls_wait_out_an_outage_and_it_runs_once(fake, outage):
    agent, runs = Agent(fake.client(timeout=0.3, retry=QUICK), ["ops"], reconnect=QUICK), []

    @agent.on_message()
    def handle(d):
        runs.append(d.context())
        fake.down() if outage == "down" else fake.fail("AgentPostMessage", outage, count=10_000)
        d.reply("paid for")

    with agent:
        question = fake.server.say("ops", "why?")
        until(lambda: fake.connections() + fake.calls("AgentPostMessage") > 70)
        assert agent.health().longest_handler < 0.3
        fake.up(), fake.heal("AgentPostMessage")
        fake.server.wait_until_processed("bot", question, timeout=20)
    assert (len(runs), contents(fake), agent.health().failed) == (1, ["why?", "paid for"], 0)


def test_what_may_be_the_messages_own_fault_is_an_outage_for_30_seconds():
    is_outage = partial(JobRecord().is_outage, new_policy=partial(RetryPolicy, token_rotates=False))
    assert [is_outage(RpcError("", "INTERNAL"), now) for now in (100, 129, 131)] == [True, True, False]
    assert is_outage(UnavailableError(), 10_000) and is_outage(RpcError("", "INTERNAL"), 10_001)


def test_the_timeout_of_ask_ends_it_only_after_a_poll_has_succeeded(fake):
    agent, dba = Agent(fake.client(retry=QUICK), ["ops"]), fake.client("dba")
    target = dba.get_my_participant()
    agent.on_message("why")(lambda d: d.reply(d.ask({target: "disk?"}, timeout=0.01)[target].content))
    with agent:
        fake.fail("History", "UNAVAILABLE", count=10_000)
        question = fake.server.say("ops", "why?")
        until(lambda: fake.calls("History") > 10)
        dba.reply(fake.server.messages("ops")[-1], "full")
        fake.heal("History")
        fake.server.wait_until_processed("bot", question)
    assert (contents(fake), agent.health().failed) == (["why?", "disk?", "full", "full"], 0)


def test_stopping_ends_the_clients_wait_in_a_handler_and_no_hook_takes_that_for_success(fake, agent):
    committed = []

    @agent.around
    @contextmanager
    def transaction(d):
        yield
        committed.append(d)

    @agent.on_message()
    def confirm(d):
        with contextlib.suppress(ClosedError):
            agent.client.wait_for_reply(d.reply("Sure?", step="confirm"), timeout=600)

    with agent:
        polls = fake.calls("History")
        fake.say()
        until(lambda: fake.calls("History") > polls)
        agent.stop()
        until(lambda: not agent.health().running, timeout=5)
    assert (committed, fake.cursor()) == ([], 0)


def test_a_task_that_outlives_its_handler_may_use_the_client_after_the_agent_has_stopped(fake, agent):
    contexts = []
    agent.on_message()(lambda d: contexts.append(contextvars.copy_context()))
    with agent:
        message = process(fake)
    assert contexts[0].run(agent.client.wait_for_reply, message, timeout=0.05) is None


def test_stop_iteration_in_an_async_call_is_a_failure_and_no_hang(fake):
    agent, dba = Agent(fake.client(), ["ops"], attempts=1), Agent(fake.client("dba"), ["ops"], join=True)
    dba.on_delegation()(lambda d: d.reply("full"))
    agent.on_message()(lambda d: d.aio.ask({"dba": "disk?"}, timeout=60, when=lambda reply: next(iter([]))))
    with dba:
        fake.backlog(1)
        pytest.raises(HandlerError, agent.run).match("StopIteration")


def test_a_failure_that_cannot_be_logged_stops_the_agent(fake, agent, caplog):
    caplog.handler.addFilter(broken := lambda record: record.exc_info is None or 1 / 0)
    agent.on_message()(lambda d: {}["key"])
    fake.backlog(1)
    pytest.raises(ZeroDivisionError, agent.run)
    caplog.handler.removeFilter(broken)
    assert fake.cursor() == 0


def test_a_log_record_factory_may_set_the_fields_of_a_failure(fake, caplog):
    def factory(*args, **keywords):
        record = logging.LogRecord(*args, **keywords)
        record.message_id = "the application's"
        return record

    logging.setLogRecordFactory(factory)
    try:
        outcome(fake, [KeyError()])
    finally:
        logging.setLogRecordFactory(logging.LogRecord)
    assert [record.message_id for record in caplog.records] == [fake.server.messages("ops")[0].id]


def test_large_replies_on_a_slow_link_get_growing_deadlines(fake):
    said, runs = fake.backlog(4), []
    with closing(Link(fake.server.address, rate=400_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot"), timeout=0.5) as client:
            agent = Agent(client, ["ops"], workers=4)
            agent.on_message()(lambda d: runs.append(d.message.sequence) or d.reply("x" * 60_000))
            with agent:
                until(lambda: fake.cursor() >= said[-1], timeout=60)
    assert sorted(runs) == said


@pytest.mark.parametrize("waits_for", ["an answer", "an outage", "a silent server"])
@pytest.mark.parametrize("ended_by", ["stop", "takeover"])
def test_stopping_ends_a_wait_and_voids_the_attempt_even_if_the_handler_catches_it(fake, waits_for, ended_by):
    agent, errors = Agent(fake.client(timeout=60), ["ops"], attempts=1), []
    agent.on_error(lambda d, error: errors.append("parked"))
    dba = fake.client("dba").get_my_participant()

    @agent.on_message()
    def handle(d):
        errors.append(pytest.raises(ClosedError, d.ask, {dba: "disk?"}, timeout=600).type)
        for post in (d.reply, partial(agent.client.reply, d.message), partial(agent.client.post_message, "ops")):
            errors.append(pytest.raises(ClosedError, post, "no idea").type)

    with contextlib.suppress(SubscriptionReplacedError), agent:
        polls = fake.calls("History")
        if waits_for != "an answer":
            fake.fail("History", "UNAVAILABLE", count=10_000) if waits_for == "an outage" else fake.delay("History", 60)
        fake.say(content="why?")
        until(lambda: fake.calls("History") > polls)
        agent.stop() if ended_by == "stop" else fake.client().subscribe("ops")
        until(lambda: not agent.health().running, timeout=5)
    assert (errors, contents(fake), fake.cursor()) == ([ClosedError] * 4, ["why?", "disk?"], 0)


def test_a_handler_that_finishes_during_the_drain_still_answers(fake, agent):
    fake.delay("AgentPostMessage", 0.6)
    fake.client("dba").sync_topic_memberships(["ops"])
    fake.delay("ListTopicParticipants", 1), fake.delay("BatchGetParticipants", 0.3)
    agent.on_message()(lambda d: agent.stop() or d.reply(f"read {len(d.context())}", delegate_to="dba"))
    (question,) = fake.backlog(1, content="why?")
    agent.run()
    assert contents(fake) == ["why?", "read 1"] and fake.cursor() == question


def test_the_clients_post_in_a_handler_is_retried_during_the_drain(fake, agent):
    fake.fail("AgentPostMessage", "UNAVAILABLE")
    agent.on_message()(lambda d: agent.stop() or agent.client.reply(d.message, "paid for"))
    (question,) = fake.backlog(1, content="why?")
    agent.run()
    assert contents(fake) == ["why?", "paid for"] and fake.cursor() == question


# Messages that need no run


def test_skip_answered_runs_only_what_has_no_answer_and_walks_history_once(fake, agent):
    fake.backlog(0)
    bot, other = fake.client(), fake.client("other")
    questions = [fake.server.say("ops", f"question {number}") for number in range(60)]
    bot.reply(questions[0], "a task", delegate_to=other.get_my_participant())
    other.reply(questions[1], "not ours")
    for question in questions[2:]:
        bot.post_message("ops", "answered", reply_to=question)
    runs, hooked = [], []
    agent.on_message(skip_answered=True)(lambda d: runs.append(d.message.content))
    agent.around(lambda d: contextlib.nullcontext(hooked.append(d)))
    before = fake.calls("History")
    with agent:
        until(lambda: fake.cursor() >= questions[-1].sequence)
        walked = fake.calls("History")
        process(fake, "live")
    assert sorted(runs) == ["live", "question 0", "question 1"] and len(hooked) == 3
    assert fake.calls("History") == walked <= before + 5


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL"])
def test_an_outage_during_the_walk_runs_no_answered_message(fake, code):
    last = fake.backlog(8)[-1]
    for question in fake.server.messages("ops"):
        fake.client().reply(question, "answered")
    agent, runs = Agent(fake.client(timeout=0.5, retry=QUICK), ["ops"], workers=4, reconnect=QUICK), []
    agent.on_message(skip_answered=True)(runs.append)
    fake.fail("History", code, count=10_000)
    with agent:
        until(lambda: fake.calls("History") > 30)
        fake.fail("Subscribe", "UNAVAILABLE", count=30), fake.end_streams()
        until(lambda: fake.calls("Subscribe") > 4)
        fake.heal("History"), fake.fail("Subscribe", "UNAVAILABLE", count=10)
        until(lambda: fake.cursor() >= last)
    assert runs == []


def test_in_doubt_the_handler_runs_and_it_may_name_no_step(fake, agent):
    fake.backlog(1)
    fake.client().reply(*fake.server.messages("ops"), "answered")
    fake.fail("History", "PERMISSION_DENIED", count=100)
    agent.on_message(skip_answered=True)(lambda d: d.reply("on it", step="receipt"))
    pytest.raises(HandlerError, agent.run).match("ValueError: .*skip_answered")


def test_max_age_counts_to_the_arrival_and_a_later_handler_may_take_the_rest(fake):
    agent, fresh, stale = Agent(fake.client(), ["ops"], reconnect=QUICK), [], []
    agent.on_message("^waited|^old", max_age=1)(lambda d: fresh.append(d.message.content))
    agent.on_message("^old")(lambda d: stale.append(d.message.content))
    gate = Gate(agent)
    with agent:
        *_, waiting = (fake.server.say("ops", text) for text in ("slow", "waited"))
        old = fake.server.say("ops", "old", age=5)
        until(lambda: waiting.age > 1.1)
        fake.end_streams()
        until(lambda: agent.stats()["ops"].generation == 2)
        gate.open()
        fake.server.wait_until_processed("bot", old)
    assert (fresh, stale) == (["waited"], ["old"])


def test_max_age_does_not_count_the_wait_behind_a_full_schedule(fake):
    agent, fresh = Agent(fake.client(), ["ops"], max_queued_bytes=20_000), []
    agent.on_message("^waited", max_age=1)(fresh.append)
    gate = Gate(agent)
    with agent:
        *_, last = (fake.server.say("ops", text) for text in ["slow"] + ["waited"] * 60)
        until(lambda: last.age > 1.1 and agent.stats()["ops"].queued)
        gate.open()
        fake.server.wait_until_processed("bot", last)
    assert len(fresh) == 60


def test_max_age_counts_an_outage_that_follows_a_full_schedule(fake):
    agent, fresh = Agent(fake.client(), ["ops"], workers=2, max_queued_bytes=20_000, reconnect=QUICK), []
    long_job = threading.Event()
    agent.on_message("^stale", max_age=1)(fresh.append)
    agent.on_message("^long")(lambda d: long_job.wait(30))
    gate = Gate(agent)
    with agent:
        first, *_ = (fake.server.say("ops", text) for text in ["long", "slow"] + ["burst"] * 60)
        until(lambda: agent.stats()["ops"].queued > 10 and first.age > 0.2)
        gate.open()
        until(lambda: agent.health().processed == 61)
        fake.say()
        until(lambda: agent.health().processed == 62)
        fake.down()
        stale = fake.server.say("ops", "stale")
        until(lambda: stale.age > 1.1)
        fake.up()
        until(lambda: agent.health().processed == 63)
        long_job.set()
    assert fresh == []


def test_max_age_does_not_count_the_wait_behind_a_large_message_across_a_reconnect(fake):
    agent, fresh = Agent(fake.client(), ["ops"], max_queued_bytes=2000, reconnect=QUICK), []
    agent.on_message("^waited", max_age=1)(fresh.append)
    gate = Gate(agent)
    with agent:
        _, waiting = (fake.server.say("ops", text) for text in ("slow", "waited"))
        until(lambda: waiting.age > 1.1)
        fake.end_streams()
        until(lambda: agent.stats()["ops"].generation == 2)
        gate.open()
        fake.server.wait_until_processed("bot", waiting)
    assert len(fresh) == 1


def test_replies_that_run_no_handler_do_not_count_as_a_loop(fake, agent):
    runs, other = [], fake.client("other")
    agent.on_message(include_agents=True, when=lambda d: d.message.content == "done")(runs.append)
    with agent:
        task = agent.client.post_message("ops", "report your progress")
        *_, last = (other.post_message("ops", text, reply_to=task) for text in ["working"] * 60 + ["done"])
        fake.server.wait_until_processed("bot", last)
    assert len(runs) == 1


def test_the_work_for_a_message_does_not_grow_with_idle_topics(fake):
    package = f"{os.sep}_agent{os.sep}"

    def calls_into_the_sdk(topics):
        agent, calls = Agent(fake.client(f"bot-{len(topics)}"), topics), []
        agent.on_message()(lambda d: None)
        threading.setprofile(lambda frame, event, _: package in frame.f_code.co_filename and calls.append(event))
        with agent:
            threading.setprofile(None)
            for _ in range(20):
                fake.server.wait_until_processed(f"bot-{len(topics)}", fake.server.say("ops", "x"))
        return len(calls)

    many = ["ops", *(fake.add_topic(f"topic-{number}") for number in range(40))]
    assert 0 < calls_into_the_sdk(many) < 1.5 * calls_into_the_sdk(["ops"])


def test_agents_that_answer_each_other_twice_come_to_rest_until_a_person_speaks(fake, caplog, monkeypatch):
    monkeypatch.setattr("laichat_client._agent.directory.LOOP_LIMIT", 10)
    names = ["ann", "bob", "cat"]
    with contextlib.ExitStack() as running:
        for name in names:
            agent = running.enter_context(Agent(fake.client(name), ["ops"]))
            agent.on_message(include_agents=True)(lambda d: [d.reply(step, step=step) for step in ("on it", "done")])
        root, totals = None, []
        for _ in range(2):
            message = fake.server.say("ops", "hello", reply_to=root)
            root = root or message
            until(lambda: min(map(fake.cursor, names)) == len(contents(fake)), timeout=60)
            totals.append(len(contents(fake)))
    # Each agent also answers as many messages that are not replies to it, so it posts about 50.
    assert 20 < totals[0] < 100 * len(names) and totals[1] > totals[0] + 20
    assert caplog.text.count("answered each other") == 2 * len(names)


def test_after_a_restore_every_new_message_is_handled(service, client):
    agent = Agent(client, ["ops"], reconnect=QUICK)
    gate = Gate(agent)
    with agent:
        said = service.say(100)
        until(lambda: service.cursor() == 100)
        service.down(), service.restore(40), service.up()
        said += service.say(50)
        until(lambda: service.cursor() == 90)
    assert gate.runs == said


@pytest.mark.parametrize("failed_lookups", [0, 1])
def test_a_message_that_a_restore_removes_under_its_handler_is_dropped(service, client, caplog, failed_lookups):
    agent, runs, restored = Agent(client, ["ops"], attempts=1, retry=QUICK, reconnect=QUICK), [], threading.Event()

    @agent.on_message()
    def handle(d):
        runs.append(d.message.content)
        assert restored.wait(30)
        d.reply("done")

    (kept,) = service.say()
    with agent:
        service.say(content="removed")
        until(lambda: runs)
        service.down(), service.restore(kept), service.up()
        (new,) = service.say(content="new")
        until(lambda: agent.stats()["ops"].generation > 1)
        if failed_lookups:
            service.fail("GetMessage", "INTERNAL")
        restored.set()
        until(lambda: service.cursor() > new)
    assert runs == ["removed", "new"] and "no longer has" in caplog.text


# Failures and hooks


@pytest.mark.parametrize("error", [OSError(), ExceptionGroup("tools", [KeyError(), UnavailableError()])], ids=repr)
def test_retry_on_and_an_outage_inside_a_group_use_up_no_attempt(fake, error):
    runs, parked = outcome(fake, [error] * 4, attempts=1, retry_on=(OSError,))
    assert (len(runs), parked) == (5, [])


def test_a_depth_error_beside_another_one_is_a_failure(fake):
    _, parked = outcome(fake, [ExceptionGroup("tools", [ReplyDepthError(), KeyError()])], attempts=1)
    assert len(parked) == 1


def test_hooks_wrap_each_attempt_and_on_error_but_no_message_that_filters_rule_out(fake, caplog):
    agent, steps = Agent(fake.client(), ["ops"], attempts=1), []
    for name in ("outer", "inner"):

        @agent.around
        @contextmanager
        def hook(d, name=name):
            steps.append(name)
            with contextlib.suppress(ZeroDivisionError):  # Swallowing it makes no success of it.
                yield
            steps.append(f"/{name} on {threading.current_thread().name}")

    agent.on_message("hello", when=lambda d: steps.append("when") or True)(lambda d: 1 / 0)
    agent.on_error(lambda d, error: steps.append("on_error"))
    with agent:
        process(fake, "unmatched")
        message = process(fake)
    leaving = ["/inner on laichat-worker-0", "/outer on laichat-worker-0"]
    assert steps == ["outer", "inner", "when", *leaving, "outer", "inner", "on_error", *leaving]
    (record,) = caplog.records
    fields = record.exc_info[0], record.topic, record.sequence, record.message_id
    assert fields == (ZeroDivisionError, "ops", message.sequence, message.id)


@pytest.mark.parametrize(("hook", "cause"), [(lambda d: None, "not a context manager"), (lambda d: 1 / 0, "ZeroDiv")])
def test_a_broken_hook_fails_the_attempt(fake, agent, hook, cause):
    fake.backlog(1)
    gate = Gate(agent)
    agent.around(hook)
    pytest.raises(HandlerError, agent.run).match(cause)
    assert (gate.runs, fake.cursor(), agent.health().failed) == ([], 0, 3)


# Membership and health


def test_an_agent_joins_each_topic_once_it_is_ready(service, client):
    agent, seen = Agent(client, ALL_TOPICS, join=True), []
    agent.on_message(topic="dev")(lambda d: seen.append(d.topic.slug))
    with agent:
        assert [member.agent_id for member in client.list_topic_participants("ops")] == ["bot"]
        service.delay("Subscribe", 1)
        service.say(topic=service.add_topic("dev"))
        until(lambda: client.list_topic_participants("dev"))
        assert service.streams() == 2 and client.list_topic_participants("ops")
        until(lambda: seen == ["dev"])


def test_health_follows_the_agent_without_any_call(fake, agent):
    assert agent.health() == AgentHealth(False, False, 0, 0.0, 0.0, 0, 0)
    gate = Gate(agent)
    with agent:
        process(fake)
        fake.server.say("ops", "slow", age=60)
        until(lambda: agent.health().longest_handler > 0.1)
        assert agent.health().connected
        fake.down()
        until(lambda: not agent.health().connected)
        health = agent.health().to_dict()
        assert (health["running"], health["busy"], health["processed"]) == (True, 1, 1) and health["lag"] > 60
        gate.open()
    assert not agent.health().running
