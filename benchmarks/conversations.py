"""Gathering a message's context, and waiting for answers."""

import functools
import queue
import statistics
import time
from contextlib import ExitStack, closing
from functools import partial

from laichat_client import Agent, Client
from tests.support.link import Link
from tests.support.waiting import until

from . import loops
from .agents import run_agent
from .calls import compare_calls
from .rows import HEADLINES, RESOURCES, Row
from .stage import AGENT, METADATA, NEWEST, TEXT, TOKEN, Backlog, generated, in_fresh_process, per_second

_ASKS = 30
_MANY_ASKS = 400
_WAITERS = 50


def _stub_chain(stub, message, known):
    chain = [message]
    while parent_id := chain[-1].reply_to_message_id:
        request = generated().pb.GetMessageRequest(message_id=parent_id)
        chain.append(known.get(parent_id) or stub.GetMessage(request, timeout=10, metadata=METADATA))
    return chain


def stub_context(stub, topic, message):
    """The 20 messages before it, its ancestors, and their authors. The page has room for later answers."""
    pb = generated().pb
    request = pb.HistoryRequest(topic_id=topic, before_sequence=NEWEST, limit=40)
    page = {one.id: one for one in stub.History(request, timeout=10, metadata=METADATA).messages}
    recent = [one for one in page.values() if one.sequence < message.sequence][:20]
    wanted = {one.id: one for one in [*recent, *_stub_chain(stub, message, page)]}
    messages = sorted(wanted.values(), key=lambda one: one.sequence)
    request = pb.BatchGetParticipantsRequest(author_ids={one.author_id for one in messages})
    found = stub.BatchGetParticipants(request, timeout=10, metadata=METADATA).participants
    authors = {one.author_id: one for one in found}
    return [(one, authors[one.author_id]) for one in messages]


def context(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())

    def last_of_a_hundred(**content):
        """Return the message, and a function that gathers its context with the stub."""
        topic = stage.topic()
        stage.peer.say(topic, 100, **content)
        message = next(client.history(topic, limit=1))
        by_hand = partial(stub_context, stub, topic, next(loops.stub_history(stub, topic, page_size=1)))
        assert [one.id for one, _ in client.get_context(message)] == [one.id for one, _ in by_hand()]
        return message, by_hand

    large, by_hand = last_of_a_hundred(size=100_000)
    yield compare_calls("get_context, 100 KB messages", partial(client.get_context, large), by_hand, stage.scaled(15))

    message, by_hand = last_of_a_hundred()
    topic = message.topic_id
    count = stage.scaled(150)
    row = compare_calls("get_context", partial(client.get_context, message), by_hand, count)
    yield row

    def in_a_handler():
        rates = []

        def repeat(d):
            for _ in range(count):
                d.context()

        def work(d):
            if d.message == message:
                rates.append(per_second(count, partial(repeat, d)))

        stage.peer.rewind(AGENT, topic)
        run_agent(client, Backlog(topic, 100, message.sequence), work)
        return rates[0]

    yield row._replace(name="d.context in a handler", ours=in_a_handler)
    yield from _deep_conversation(stage.variant(round_trip=0.02))


def _deep_conversation(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())
    topic = stage.topic()
    parent = 0
    for _ in range(21):
        stage.peer.say(topic, 5, author="bystander")
        (parent,) = stage.peer.say(topic, reply_to=parent)
    message = next(client.history(topic, limit=1))
    raw = next(loops.stub_history(stub, topic))
    baseline = "stub, a call for each parent"
    ours = partial(per_second, 1, partial(client.get_context, message))
    theirs = partial(per_second, 1, partial(stub_context, stub, topic, raw))
    yield Row("get_context, depth 20, 20 ms round trip", ours, baseline, theirs, 5, rounds=3, place=HEADLINES)
    ours = partial(per_second, 1, partial(client.get_reply_chain, message))
    theirs = partial(per_second, 1, partial(_stub_chain, stub, raw, {}))
    yield Row("get_reply_chain, depth 20, 20 ms round trip", ours, baseline, theirs, 5, rounds=3)


def _mutual_asks(stage):
    """Return the asks a second of two agents that ask each other about every message, with one worker each."""
    topic = stage.topic()
    count = stage.scaled(200)
    answers = queue.SimpleQueue()
    with ExitStack() as running:
        for name, other in [("ann", "bob"), ("bob", "ann")]:
            agent = Agent(running.enter_context(stage.client(f"tok-{name}")), [topic], join=True)
            agent.on_delegation()(lambda d: d.reply(TEXT))
            agent.on_message()(lambda d, other=other: answers.put(d.ask({other: TEXT}, timeout=60)[other]))
            running.enter_context(agent)

        def work():
            stage.peer.say(topic, count)
            assert all(answers.get(timeout=120) for _ in range(2 * count))

        return per_second(2 * count, work)


def asks(stage):
    yield Row("ask, two agents that ask each other", partial(_mutual_asks, stage), rounds=3)


def _waiting_asks(stage):
    """Return the History calls a second while the asks wait, and the median milliseconds after an answer."""
    topic = stage.topic()
    answered_at = queue.SimpleQueue()
    with stage.client() as client, stage.client("tok-dba") as specialist:
        specialist.sync_topic_memberships([topic])
        agent = Agent(client, [topic], workers=_ASKS)

        @agent.on_message()
        def ask(d):
            if d.ask({"dba": "why?"}, timeout=120)["dba"]:
                answered_at.put(time.perf_counter())

        with agent:
            stage.peer.say(topic, _ASKS)
            until(lambda: stage.peer.size(topic) == 2 * _ASKS)
            time.sleep(stage.shortened(1))  # Each ask begins with a poll, which is no part of waiting.
            before = stage.peer.calls("History")
            seconds = stage.shortened(10)  # One whole interval between polls.
            time.sleep(seconds)
            polls = (stage.peer.calls("History") - before) / seconds
            delays = []
            for task in list(specialist.history(topic, limit=_ASKS)):
                time.sleep(stage.shortened(0.03))
                began = time.perf_counter()
                specialist.reply(task, TEXT)
                delays.append(answered_at.get(timeout=30) - began)
    return polls, 1000 * statistics.median(delays)


def _processor_use_of_asks(address, topic, count, seconds):
    """Return the percentage of a core that an agent takes while it waits in an ask for each message."""
    with Client(address, TOKEN, insecure=True) as client:
        agent = Agent(client, [topic], workers=count, after=0)
        agent.on_message()(lambda d: d.ask({"dba": "why?"}, timeout=600))
        with agent:
            until(lambda: agent.health().processed == count, timeout=60)  # It has seen each of its own tasks.
            time.sleep(seconds / 20)  # Each ask begins with a poll, which is no part of waiting.
            began = time.process_time()
            time.sleep(seconds)
            return 100 * (time.process_time() - began) / seconds


def _many_asks(stage):
    backlog = stage.new_backlog(_MANY_ASKS)
    with stage.client("tok-dba") as specialist:
        specialist.sync_topic_memberships([backlog.topic])
    seconds = stage.shortened(20)  # One whole interval between polls. The first ones read the most.
    return in_fresh_process(_processor_use_of_asks, stage.address, backlog.topic, backlog.count, seconds)


def _megabytes(stage, work):
    with closing(Link(stage.address)) as link, Client(link.address, TOKEN, insecure=True) as client:
        work(client)
        return link.bytes_from_server / 1e6


def _busy_waiters(stage):
    """Return what the waiters fetch while 100 messages a second go by, and what one read each takes."""
    topic = stage.topic()
    seconds = stage.shortened(15)

    def wait(client):
        questions = [client.post_message(topic, TEXT).message for _ in range(_WAITERS)]
        stage.peer.drip(topic, round(100 * seconds), every=0.009)
        answers = loops.side_by_side(partial(client.wait_for_reply, timeout=seconds), questions)
        assert not any(answers)

    fetched = _megabytes(stage, wait)
    return fetched, _WAITERS * _megabytes(stage, lambda client: list(client.history(topic)))


def waiting(stage):
    waits = functools.cache(partial(_waiting_asks, stage))
    once = partial(Row, rounds=1, place=RESOURCES)
    yield once(f"History calls while {_ASKS} asks wait", lambda: waits()[0], target=4, unit="a second")
    yield once("Delay of ask after the answer", lambda: waits()[1], target=100, unit="ms", place=HEADLINES)
    yield once(f"{_MANY_ASKS} waiting asks", partial(_many_asks, stage), target=8, unit="% of a core")
    waiters = functools.cache(partial(_busy_waiters, stage))
    name = f"{_WAITERS} wait_for_reply calls on a busy topic"
    yield once(name, lambda: waiters()[0], "one read each", lambda: waiters()[1], 3, "MB")
