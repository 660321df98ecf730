"""Agents on the application's own event loop: ``async with`` and ``serve``."""

import asyncio
import contextlib
import gc
import signal
import threading

import anyio
import pytest

from laichat_client import Agent, HandlerError, NotFoundError, SubscriptionReplacedError
from laichat_client._process.event_loop import HandlerCall, LoopEndedError

from ..support.waiting import Child, until


async def soon(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.005)

    await asyncio.wait_for(poll(), 20)


class Held:
    """An agent whose async handler waits until it is released."""

    def __init__(self, fake):
        self.agent = Agent(fake.client(), ["ops"], workers=4, attempts=1)
        self.events = []
        self.released = False
        self.agent.on_message()(self.handle)
        self.agent.on_error(lambda d, error: self.events.append("on_error"))
        fake.backlog(1)

    async def handle(self, d):
        self.events.append("started")
        try:
            await soon(lambda: self.released)
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise
        await d.aio.reply("done")


def test_handlers_run_on_the_callers_loop_which_is_never_blocked(fake):
    agent = Agent(fake.client(), ["ops"], attempts=1)
    loops = []

    @agent.on_message()
    async def handle(d):
        loops.append(asyncio.get_running_loop())
        pytest.raises(RuntimeError, d.reply, "blocking").match("d.aio.reply")

    async def is_free_during(method):
        """This can run only if the loop is free while the agent waits for that call."""
        await soon(lambda: fake.calls(method))
        return not agent.health().connected

    async def main():
        fake.delay("Subscribe", 0.5)
        fake.delay("Acknowledge", 0.5)
        during_start = asyncio.create_task(is_free_during("Subscribe"))
        async with agent:
            assert during_start.done() and during_start.result()
            fake.say()
            await soon(lambda: agent.health().processed)
            during_flush = asyncio.create_task(is_free_during("Acknowledge"))
        assert during_flush.done()
        assert loops == [asyncio.get_running_loop()]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert fake.cursor() == 1


def test_serve_raises_what_run_would_and_can_be_used_again(fake):
    pytest.raises(NotFoundError, asyncio.run, Agent(fake.client(), ["opps"]).serve())
    agent = Agent(fake.client(), ["ops"], attempts=1)
    agent.on_message()(lambda d: 1 / 0)
    fake.backlog(1)
    for _ in range(2):
        pytest.raises(HandlerError, asyncio.run, agent.serve())


@pytest.mark.parametrize("cancellations", [1, 2])
def test_cancelling_serve_drains_and_cancelling_again_abandons(fake, cancellations):
    held = Held(fake)

    async def main():
        serving = asyncio.create_task(held.agent.serve())
        await soon(lambda: held.events)
        serving.cancel()
        await soon(lambda: not held.agent.health().connected)
        serving.cancel()  # So soon, it counts as a copy of the first.
        assert not (await asyncio.wait([serving], timeout=1.1))[0]
        if cancellations == 2:
            serving.cancel()
        else:
            held.released = True
        await asyncio.wait([serving], timeout=20)
        assert serving.cancelled()

    asyncio.run(main())
    expected = (["started"], 1) if cancellations == 1 else (["started", "cancelled"], 0)
    assert (held.events, fake.cursor()) == expected


def test_one_cancellation_spares_an_agent_that_is_draining_after_a_takeover(fake):
    held = Held(fake)

    async def main():
        serving = asyncio.create_task(held.agent.serve())
        await soon(lambda: held.events)
        await asyncio.to_thread(fake.client().subscribe, "ops")
        await soon(lambda: held.agent._runner._failure)
        serving.cancel()
        assert not (await asyncio.wait([serving], timeout=0.2))[0]
        held.released = True
        with pytest.raises(SubscriptionReplacedError):
            await serving

    asyncio.run(main())
    assert held.events == ["started"] and fake.server.messages("ops")[-1].content == "done"


@pytest.mark.parametrize("way", ["serve", "serve after a stop", "async with"])
def test_cancelling_an_anyio_task_group_drains(fake, way):
    held = Held(fake)
    ended_by = []

    async def run_agent():
        try:
            if way == "async with":
                async with held.agent:
                    await anyio.sleep_forever()
            await held.agent.serve()
            if way == "serve after a stop":
                # If the drain began first, its shield has kept the cancellation for the next await.
                await anyio.lowlevel.checkpoint()
        except asyncio.CancelledError:
            ended_by.append("cancellation")
            raise

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(run_agent)
            await soon(lambda: held.events)
            if way == "serve after a stop":
                held.agent.stop()
            group.cancel_scope.cancel()
            asyncio.get_running_loop().call_later(0.3, setattr, held, "released", True)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    anyio.run(main)
    assert (held.events, fake.cursor(), ended_by) == (["started"], 1, ["cancellation"])


def test_cancelling_a_start_leaves_nothing_running(fake):
    agent = Agent(fake.client(timeout=60), ["ops"])
    agent.on_message()(print)
    fake.delay("Subscribe", 60)

    async def main():
        entering = asyncio.create_task(agent.__aenter__())
        await soon(lambda: fake.calls("Subscribe"))
        entering.cancel()
        await asyncio.wait([entering], timeout=20)
        assert entering.cancelled() and not agent.health().running

    asyncio.run(main())


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("way", ["serve", "async with"])
def test_the_teardown_of_asyncio_run_is_no_failure_and_no_success(fake, way, swallows):
    agent = Agent(fake.client(), ["ops"], workers=4, attempts=1)
    parked = []
    agent.on_error(lambda d, error: parked.append(error))

    @agent.on_message()
    async def handle(d):
        with contextlib.suppress(*[asyncio.CancelledError] * swallows):
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(agent.serve() if way == "serve" else agent.__aenter__())
        await soon(lambda: agent.health().busy == 4)
        return task

    fake.backlog(8)
    asyncio.run(main())
    until(lambda: not agent.health().running)
    assert (parked, agent.health().failed, fake.cursor()) == ([], 0, 0)


@pytest.mark.parametrize("handler", ["at work", "not started"])
def test_a_closed_loop_stops_the_agent_and_blames_no_message(fake, handler):
    agent = Agent(fake.client(), ["ops"], attempts=1)
    parked = []
    agent.on_error(lambda d, error: parked.append(error))

    @agent.on_message()
    async def handle(d):
        await asyncio.Event().wait()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)  # Closing a loop with tasks is the application's mistake.
        loop.run_until_complete(agent.__aenter__())
        if handler == "at work":
            fake.say()
            loop.run_until_complete(soon(lambda: len(asyncio.all_tasks()) > 2 and agent.health().longest_handler > 0.1))
    fake.say()
    until(lambda: not agent.health().running)
    assert (parked, agent.health().failed, fake.cursor()) == ([], 0, 0)
    gc.collect()


@pytest.mark.parametrize(("has_ended", "error"), [(False, asyncio.CancelledError), (True, LoopEndedError)])
def test_a_handler_that_never_took_a_step_is_no_success(has_ended, error):
    async def cancel_at_once():
        task = HandlerCall(asyncio.sleep(0), asyncio.get_running_loop(), lambda: has_ended)
        task.cancel()
        await asyncio.to_thread(pytest.raises, error, task.wait)

    asyncio.run(cancel_at_once())


def test_a_handler_that_cancels_its_own_task_has_failed(fake):
    agent = Agent(fake.client(), ["ops"], attempts=1)

    @agent.on_message()
    async def handle(d):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    fake.backlog(1)
    pytest.raises(HandlerError, asyncio.run, agent.serve()).match("CancelledError")


def test_serve_leaves_a_signal_alone_that_somebody_else_has(fake):
    agent = Agent(fake.client(), ["ops"])
    seen = []
    agent.on_message()(lambda d: seen.append(signal.getsignal(signal.SIGTERM)) or agent.stop())
    fake.backlog(1)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can take signals")
    previous = signal.signal(signal.SIGTERM, print)
    try:
        asyncio.run(agent.serve())
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [print]


TWO_AGENTS = """
    import asyncio, signal, sys
    from laichat_client import Agent, Client
    agents = [Agent(Client.from_env(), [topic]) for topic in ("ops", "dev")]
    for agent in agents:
        @agent.on_message()
        async def handle(d, agent=agent):
            print("running")
            while agent.health().connected:
                await asyncio.sleep(0.01)
            await d.aio.reply("drained")
    async def main():
        await asyncio.gather(*(agent.serve() for agent in agents))
    asyncio.run(main())
    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_signal_drains_every_agent_that_is_serving(fake, number):
    topics = [fake.topic_id, fake.add_topic("dev")]
    for topic in topics:
        fake.say(topic=topic)
        fake.rewind(topic=topic)
    with Child.running(TWO_AGENTS, env=fake.environment()) as child:
        assert [child.line(), child.line()] == ["running", "running"]
        child.process.send_signal(number)
        assert child.succeed(20) == "True\n"
    assert [fake.server.messages(topic)[-1].content for topic in topics] == ["drained", "drained"]


def test_an_abandoned_handlers_thread_does_not_hold_up_the_exit(fake):
    source = """
        import asyncio, logging, time
        from laichat_client import Agent, Client
        logging.disable()
        agent = Agent(Client.from_env(), ["ops"], workers=40, drain_timeout=0)
        sleeping = []
        def sleep():
            sleeping.append(True)
            if len(sleeping) >= 40:
                agent.stop()
            time.sleep(600)
        agent.on_message()(lambda d: asyncio.to_thread(sleep))
        agent.run()
    """
    fake.backlog(40)
    with Child.running(source, env=fake.environment()) as child:
        child.succeed(30)
