"""``Agent``: what it costs to hand a message to a handler, and to answer it."""

import asyncio
import contextlib
import inspect
import itertools
import time
from functools import partial

import grpc

from laichat_client import Agent, AuthorType

from . import loops
from .rows import HEADLINES, STUB, Row
from .stage import METADATA, TEXT, generated


def read(d):
    return d.message.content


async def _read_async(d):
    return d.message.content


def _serve(agent):
    asyncio.run(agent.serve())


def run_agent(client, backlog, work=read, run=Agent.run, hook=None, filters=None, command=None, **options):
    """Handle the whole backlog."""
    agent = Agent(client, [backlog.topic], **options)
    handled = itertools.count(1)

    def handle(d, argument=None):
        work(d)
        if next(handled) == backlog.count:
            agent.stop()

    async def handle_async(d):
        await work(d)
        if next(handled) == backlog.count:
            agent.stop()

    register = agent.on_command(command) if command else agent.on_message(**filters or {})
    register(handle_async if inspect.iscoroutinefunction(work) else handle)
    if hook:
        agent.around(hook)
    run(agent)
    if next(handled) <= backlog.count:  # The agent took the signal that was meant to end the benchmark.
        raise KeyboardInterrupt


def agent_rate(stage, backlog, work=read, **options):
    def consume():
        with stage.client() as client:
            run_agent(client, backlog, work, **options)

    return stage.rate([backlog], consume, acknowledged=True)


def agent(stage):
    backlogs = stage.backlogs(15_000)
    ours = partial(agent_rate, stage, backlogs[0])
    stub = partial(loops.stub_backlogs, stage, backlogs)
    by_author = partial(ours, workers=8, order_by=lambda d: d.message.author_id)
    guarded = partial(ours, hook=lambda d: contextlib.nullcontext(), filters={"skip_answered": True, "max_age": 10**9})
    yield Row("Agent, no-op handler", ours, STUB, stub, 0.5, place=HEADLINES)
    yield Row("Agent, no-op, 8 workers", partial(ours, workers=8), STUB, stub, 0.5)
    yield Row("Agent, no-op, 8 workers and order_by", by_author, STUB, stub, 0.5)
    yield Row("Agent, no-op, hook, skip_answered and max_age", guarded, STUB, stub)

    backlogs = stage.backlogs(5000)
    ours = partial(agent_rate, stage, backlogs[0], _read_async)
    stub = partial(_aio_stub_rate, stage, backlogs[0])
    yield Row("Agent, async no-op handler", ours, "stub on grpc.aio", stub)
    yield Row("Agent, async no-op under serve()", partial(ours, run=_serve), "stub on grpc.aio", stub)

    backlogs = stage.backlogs(2000, size=100_000)
    ours = partial(agent_rate, stage, backlogs[0])
    yield Row("Agent, no-op, 100 KB messages", ours, STUB, partial(loops.stub_backlogs, stage, backlogs), 0.9)


def workers(stage):
    async def wait(d):
        await asyncio.sleep(0.1)

    threads = partial(agent_rate, stage, *stage.backlogs(4800), lambda d: time.sleep(0.01), workers=32)
    yield Row("Agent, 32 handlers of 10 ms at once", threads, "the ideal", lambda: 32 / 0.01, 0.9, rounds=3)
    tasks = partial(agent_rate, stage, *stage.backlogs(5000), wait, workers=200)
    name = "Agent, 200 async handlers of 100 ms at once"
    yield Row(name, tasks, "the ideal", lambda: 200 / 0.1, 0.9, rounds=3, place=HEADLINES)


def _reply_request(message):
    return generated().pb.AgentPostMessageRequest(
        topic_id=message.topic_id, content=TEXT, reply_to_message_id=message.id, idempotency_key=f"reply-{message.id}"
    )


def _aio_stub_rate(stage, backlog, *, answer=False):
    async def consume():
        async with grpc.aio.insecure_channel(stage.address) as channel:
            stub = generated().Stub(channel)
            stream = stub.Subscribe(generated().pb.SubscribeRequest(topic_id=backlog.topic), metadata=METADATA)
            await stream.read()
            for _ in range(backlog.count * (2 if answer else 1)):
                message = (await stream.read()).message
                loops.content(message)
                if answer and message.author_type == AuthorType.HUMAN:
                    await stub.AgentPostMessage(_reply_request(message), timeout=10, metadata=METADATA)
            stream.cancel()

    return stage.rate([backlog], lambda: asyncio.run(consume()), acknowledged=False)


def replies(stage):
    """Each side answers every message of a backlog, and receives its own answers too."""

    def answered(rate, *arguments, **options):
        backlog = stage.new_backlog(1500)
        result = rate(stage, backlog, *arguments, **options)
        assert stage.peer.size(backlog.topic) == 2 * backlog.count
        return result

    async def reply_async(d):
        await d.aio.reply(TEXT)

    stub = partial(answered, _stub_replies)
    yield Row("d.reply in the loop", partial(answered, _loop_replies), STUB, stub, 0.9)
    in_handler = partial(answered, agent_rate, lambda d: d.reply(TEXT))
    yield Row("d.reply in a handler", in_handler, STUB, stub, 0.9, place=HEADLINES)
    aio_stub = partial(answered, _aio_stub_rate, answer=True)
    yield Row("d.aio.reply in a handler", partial(answered, agent_rate, reply_async), "stub on grpc.aio", aio_stub, 0.9)


def _loop_replies(stage, backlog):
    def consume():
        with stage.client() as client, client.subscribe(backlog.topic) as sub:
            for d in itertools.islice(sub, 2 * backlog.count):
                if d.message.author_type is AuthorType.HUMAN:
                    d.reply(TEXT)
                sub.mark_processed(d)

    return stage.rate([backlog], consume, acknowledged=True)


def _stub_replies(stage, backlog):
    def consume():
        with stage.stub() as stub:
            for delivery in itertools.islice(loops.stub_stream(stub, backlog.topic), 2 * backlog.count):
                if delivery.message.author_type == AuthorType.HUMAN:
                    stub.AgentPostMessage(_reply_request(delivery.message), timeout=10, metadata=METADATA)

    return stage.rate([backlog], consume, acknowledged=False)
