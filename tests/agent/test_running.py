import pickle
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent import futures

import pytest

from laichat_client import Agent, AuthorType, HandlerError, NotFoundError, SubscriptionReplacedError
from laichat_client._subscription.api import intake

from ..support.waiting import QUICK, Child, in_thread, until


class Gate:
    """A handler that records its runs, and holds those that say "slow" until it is opened."""

    def __init__(self, agent):
        self.runs, self._open = [], threading.Event()
        self.open = self._open.set
        agent.on_message()(self)

    def __call__(self, d):
        self.runs.append(d.message.sequence)
        assert d.message.content != "slow" or self._open.wait(30)


def test_one_worker_keeps_the_order_of_the_whole_topic(fake):
    fake.backlog(0)
    root = fake.server.say("ops", "root")
    said = [root] + [fake.server.say("ops", "x", reply_to=root if n % 3 else None) for n in range(30)]
    agent = Agent(fake.client(), ["ops"])
    gate = Gate(agent)
    with agent:
        fake.server.wait_until_processed("bot", said[-1])
    assert gate.runs == [message.sequence for message in said]


@pytest.mark.parametrize("room", [1, 10, intake.MAX_UNMARKED])
def test_conversations_keep_their_order_across_workers_failures_and_reconnects(fake, monkeypatch, room):
    monkeypatch.setattr(intake, "MAX_UNMARKED", room)
    dice, done, active, failed = random.Random(7), defaultdict(list), set(), set()
    agent = Agent(fake.client(), ["ops"], workers=8, retry=QUICK, reconnect=QUICK)

    @agent.on_message()
    def handle(d):
        root, sequence = d.message.root_message_id, d.message.sequence
        if sequence % 13 == 0 and sequence not in failed:
            failed.add(sequence)
            raise RuntimeError("once")
        overlapped = root in active
        active.add(root)
        time.sleep(sequence % 3 / 1000)
        active.discard(root)
        done[root].append(None if overlapped else sequence)

    with agent:
        roots = [fake.server.say("ops", "root") for _ in range(12)]
        for n in range(400):
            last = fake.server.say("ops", "x", reply_to=dice.choice(roots))
            if n % 50 == 49:
                until(lambda n=n: sum(map(len, list(done.values()))) > n - 30)
                fake.end_streams()
        fake.server.wait_until_processed("bot", last, timeout=20)
    said = fake.server.messages("ops")
    assert done == {root.id: [m.sequence for m in said if m.root_message_id == root.id] for root in roots}


def test_all_workers_run_side_by_side(service, client):
    agent, together = Agent(client, ["ops"], workers=8, attempts=1), threading.Barrier(8)
    agent.on_message()(lambda d: together.wait(15))
    with agent:
        last = service.say(16)[-1]
        until(lambda: service.cursor() == last)


def test_a_slow_conversation_holds_up_no_other_and_takes_one_worker(fake):
    agent = Agent(fake.client(), ["ops"], workers=2)
    gate = Gate(agent)
    with agent:
        slow = fake.server.say("ops", "slow")
        behind = [fake.server.say("ops", "x", reply_to=slow).sequence for _ in range(50)]
        others = fake.say(50)
        until(lambda: len(gate.runs) == 51)
        assert (sorted(gate.runs), fake.cursor()) == ([slow.sequence, *others], 0)
        assert agent.stats()["ops"].blocking_sequence == slow.sequence
        gate.open()
        until(lambda: fake.cursor() == others[-1])
    assert gate.runs[51:] == behind


@pytest.mark.parametrize(("jobs", "size"), [(20, 64 << 20), (5000, 88_000)])
def test_a_full_topic_is_bounded_and_takes_turns_with_the_others(service, client, monkeypatch, jobs, size):
    monkeypatch.setattr(intake, "MAX_UNMARKED", jobs)
    dev = service.add_topic("dev")
    agent = Agent(client, ["ops", "dev"], max_queued=1, max_queued_bytes=size)
    gate = Gate(agent)
    with agent:
        busy = service.say(content="slow") + service.say(200, size=1000)
        until(lambda: agent.stats()["ops"].unmarked >= 18)
        (other,) = service.say(topic=dev)
        # A delivery has a claim to a turn only once the dispatcher has taken it from the queue.
        until(lambda: (stats := agent.stats()["dev"]).unmarked == 1 and not stats.queued)
        assert agent.stats()["ops"].unmarked <= 22
        gate.open()
        until(lambda: service.cursor() == busy[-1])
    assert gate.runs.index(other) <= 2 and sorted(gate.runs) == [*busy, other]


def test_a_handler_that_outlasts_several_connections_runs_once_and_is_acknowledged(service, client):
    agent = Agent(client, ["ops"], workers=2, reconnect=QUICK)
    gate = Gate(agent)
    with agent:
        said = service.say(content="slow") + service.say(3)
        until(lambda: len(gate.runs) == 4)
        for generation in (2, 3, 4):
            service.reset()
            until(lambda generation=generation: agent.stats()["ops"].generation == generation)
        service.down()
        until(lambda: not agent.stats()["ops"].connected)
        gate.open()
        service.up()
        until(lambda: service.cursor() == said[-1])
    assert sorted(gate.runs) == said


def test_after_its_attempts_a_message_goes_to_on_error(service, client):
    agent, runs, parked = Agent(client, ["ops"], retry=QUICK), [], []

    @agent.on_message()
    def handle(d):
        runs.append(d.reply(f"attempt {len(runs)}").duplicated)
        raise KeyError(len(runs))

    agent.on_error(lambda d, error: parked.append((error.args, d.reply("sorry").duplicated)))
    with agent:
        (sequence,) = service.say()
        until(lambda: service.cursor() >= sequence)
    assert (runs, parked) == ([False, True, True], [((3,), False)])


@pytest.mark.parametrize("culprit", ["handler", "predicate", "on_error"])
def test_an_unhandled_failure_stops_the_agent_and_the_message_stays(service, client, culprit):
    said = service.backlog(3)
    agent, runs = Agent(client, ["ops"], attempts=2, retry=QUICK), []

    def fragile(d):
        runs.append(d.message.sequence)
        return 1 / (d.message.sequence - said[1])

    agent.on_message(when=fragile)(lambda d: None) if culprit == "predicate" else agent.on_message()(fragile)
    if culprit == "on_error":
        agent.on_error(lambda d, error: 1 / 0)
    error = pytest.raises(HandlerError, agent.run).value
    assert isinstance(error.__cause__, ZeroDivisionError) and error.message.id in str(error)
    assert pickle.loads(pickle.dumps(error)).message.sequence == said[1]
    assert (runs, service.cursor()) == ([said[0], said[1], said[1]], said[0])


def test_leaving_the_with_block_raises_what_run_would(service, client):
    agent = Agent(client, ["ops"], attempts=1)
    agent.on_message()(lambda d: 1 / 0)
    with pytest.raises(HandlerError), agent:
        service.say()
        until(lambda: not agent.stats()["ops"].connected)
    assert service.cursor() == 0


def test_an_outage_uses_up_no_attempt(service, client):
    agent, runs = Agent(client, ["ops"], attempts=1, retry=QUICK), []
    agent.on_message()(lambda d: runs.append(1) or d.reply(f"try {len(runs)}", timeout=0.2))
    service.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
    with agent:
        (sequence,) = service.say()
        until(lambda: len(runs) > 3)
        service.heal("AgentPostMessage")
        until(lambda: service.cursor() >= sequence)
    assert len(list(client.history("ops"))) == 2


def test_two_agents_that_answer_each_other_come_to_rest_and_keep_running(service):
    agents = [Agent(service.client(name), ["ops"], attempts=1) for name in ("ping", "pong")]
    for agent in agents:
        agent.on_message(include_agents=True)(lambda d: d.reply("and you?"))
    with agents[0], agents[1]:
        for total in (21, 42):
            agents[0].client.post_message("ops", "how are you?")
            until(lambda total=total: service.cursor("ping") == service.cursor("pong") == total)
    assert len(list(agents[0].client.history("ops"))) == 42


def test_stopping_lets_running_handlers_finish_and_starts_nothing_new(service, client):
    said = service.backlog(3, content="slow")
    agent = Agent(client, ["ops"])
    gate, run = Gate(agent), in_thread(agent.run)
    until(lambda: gate.runs)
    pytest.raises(RuntimeError, agent.run).match("already")
    agent.stop()
    pytest.raises(futures.TimeoutError, run.result, 0.3)
    gate.open()
    run.result(10)
    assert (gate.runs, service.cursor()) == (said[:1], said[0])
    with agent:
        until(lambda: service.cursor() == said[-1])
    until(lambda: not [t for t in threading.enumerate() if t.name.startswith(("laichat-worker", "laichat-disp"))])


def test_a_stop_that_outruns_run_is_not_lost(service, client):
    agent = Agent(client, ["ops"])
    for _ in range(2):
        agent.stop()
        in_thread(agent.run).result(10)
    assert service.calls("Subscribe") == 0
    with agent:
        assert agent.health().connected


def test_the_drain_timeout_gives_up_on_a_handler(service, client):
    agent = Agent(client, ["ops"], drain_timeout=0.05)
    gate = Gate(agent)
    with agent:
        service.say(content="slow")
        until(lambda: gate.runs)
    gate.open()
    assert service.cursor() == 0 and not agent.stats()["ops"].connected


def test_closing_the_client_ends_the_agent_without_blaming_the_message(service, client):
    service.backlog(1)
    agent, parked = Agent(client, ["ops"], attempts=1), []
    agent.on_message()(lambda d: client.close() or d.reply("too late"))
    agent.on_error(lambda d, error: parked.append(error))
    agent.run()
    assert (parked, service.cursor()) == ([], 0)


def test_being_replaced_on_one_topic_drains_all_and_then_raises(service, client):
    dev = service.add_topic("dev")
    agent = Agent(client, ["ops", "dev"])
    gate = Gate(agent)
    with pytest.raises(SubscriptionReplacedError, match="'ops'"), agent:
        running = service.say(content="slow", topic=dev)
        until(lambda: gate.runs)
        service.say(5)
        until(lambda: agent.stats()["ops"].unmarked == 5)
        newcomer = service.client().subscribe("ops")
        until(lambda: not agent.health().connected)
        gate.open()
    assert gate.runs == running == [service.cursor(topic=dev)] and newcomer.stats().connected


def test_a_failed_start_leaves_nothing_open(service, client):
    pytest.raises(NotFoundError, Agent(client, ["ops", "opps"]).run).match("opps")
    assert service.calls("Subscribe") == 0


def test_killed_again_and_again_an_agent_answers_every_message_exactly_once(service, client):
    source = """
        import os
        from laichat_client import Agent, Client
        agent = Agent(Client.from_env(), ["ops"], workers=8)
        agent.on_message()(lambda d: d.reply(f"from {os.getpid()}"))
        agent.run()
    """
    said, dice = service.backlog(1000), random.Random(9)
    for _ in range(8):
        posts = service.calls("AgentPostMessage") + dice.randrange(10, 90)
        with Child.running(source, env=service.environment()):
            until(lambda posts=posts: service.calls("AgentPostMessage") >= posts or service.cursor() >= said[-1], 60)
    with Child.running(source, env=service.environment()):
        until(lambda: service.cursor() >= said[-1], timeout=60)
    messages = list(client.history("ops"))
    replies = [m for m in messages if m.author_type is AuthorType.AGENT]
    assert Counter(m.reply_to_message_id for m in replies) == {m.id: 1 for m in messages if m.sequence <= said[-1]}
    assert len({reply.content for reply in replies}) > 2
