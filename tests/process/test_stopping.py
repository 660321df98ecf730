"""Stopping an agent with real signals, and what it says about starting and stopping."""

import logging
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from laichat_client import Agent
from laichat_client._agent.announcer import Announcer

from ..support.waiting import Child, in_thread, until

# The handler works until the test writes a line. The program says when a signal has stopped the agent.
BOT = """
import asyncio, os, signal, sys, threading, time
from laichat_client import Agent, Client
agent = Agent(Client.from_env(timeout=60), ["ops"])
in_block = threading.Event()

@agent.on_message()
def handle(d):
    if "with" in sys.argv[1]:
        in_block.wait()
    print("running")
    while agent.health().connected:
        time.sleep(0.005)
    print("draining")
    sys.stdin.buffer.raw.readline()

async def main():
    async with agent:
        while True:
            in_block.set()
            await asyncio.sleep(0.05)

async def cancel_on_sigterm(work):
    task = asyncio.ensure_future(work)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await asyncio.wait([task])

if "exiting" in sys.argv[1]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
before = signal.getsignal(signal.SIGTERM)
try:
    if "cancelled" in sys.argv[1]:
        asyncio.run(cancel_on_sigterm(main() if "with" in sys.argv[1] else agent.serve()))
    elif sys.argv[1] == "run":
        agent.run()
    elif sys.argv[1] == "serve":
        asyncio.run(agent.serve())
    elif sys.argv[1].startswith("with"):
        with agent:
            while True:  # Python notices a signal that comes just before a sleep only when that sleep ends.
                in_block.set()
                time.sleep(0.05)
    else:
        asyncio.run(main())
except KeyboardInterrupt:
    assert "with" in sys.argv[1]
print("returned", signal.getsignal(signal.SIGTERM) == before)
"""
ASYNC_WITH = pytest.param("async with", marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="ends the loop"))


class UnderUv(Child):
    """A program that ``uv run`` has started, in a process group of their own."""

    def __init__(self, source, *arguments, env, folder):
        import uv  # Here, since only the tests that need POSIX need it installed.

        script = folder / "bot.py"
        script.write_text(textwrap.dedent(source))
        command = [uv.find_uv_bin(), "run", "-q", "--no-project", "--no-config", "--offline"]
        command += ["--cache-dir", str(folder / "cache"), "--python", sys.executable, str(script), *arguments]
        super().__init__("-c", f"import os; os.execv({command[0]!r}, {command!r})", env=env, cwd=folder, own_group=True)

    def signal_group(self, number):
        os.killpg(self.process.pid, number)


def assert_keeps_running(child, seconds=0.5):
    pytest.raises(subprocess.TimeoutExpired, child.process.wait, seconds)


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("way", ["run", "serve"])
def test_one_signal_to_the_group_of_uv_run_lets_the_handler_finish(service, tmp_path, way, number):
    said = service.backlog(1)
    with UnderUv(BOT, way, env=service.environment(), folder=tmp_path) as child:
        child.line()
        child.signal_group(number)
        assert child.line() == "draining"
        assert_keeps_running(child)
        child.tell()
        assert child.succeed(20) == "returned True\n"
    assert [service.cursor()] == said


@pytest.mark.posix
@pytest.mark.parametrize("way", ["serve, cancelled", "async with, cancelled", "with, exiting"])
def test_the_copy_of_a_signal_that_the_application_handles_lets_the_handler_finish(service, way):
    said = service.backlog(1)
    with Child.running(BOT, way, env=service.environment()) as child:
        child.line()
        child.process.terminate()
        assert child.line() == "draining"
        child.process.terminate()
        assert_keeps_running(child)
        child.tell()
        child.succeed(20)
    assert [service.cursor()] == said


@pytest.mark.posix
@pytest.mark.parametrize("way", ["agent.run()", "asyncio.run(agent.serve())"])
def test_the_copy_of_ctrl_c_does_not_strike_the_cleanup_after_an_idle_agent(fake, tmp_path, way):
    source = f"""
        import asyncio, time
        from laichat_client import Agent, Client
        agent = Agent(Client.from_env(), ["ops"])
        agent.on_message()(lambda d: print("running"))
        {way}
        time.sleep(0.3)
        print("cleaned up")
    """
    fake.backlog(1)
    with UnderUv(source, env=fake.environment(), folder=tmp_path) as child:
        child.line()
        child.signal_group(signal.SIGINT)
        assert child.succeed(20) == "cleaned up\n"


@pytest.mark.posix
@pytest.mark.parametrize("way", ["run", "serve", "with", ASYNC_WITH])
def test_a_second_signal_abandons_the_handler_only_if_it_comes_later(service, way):
    service.backlog(1)
    with Child.running(BOT, way, env=service.environment()) as child:
        child.line()
        child.process.send_signal(signal.SIGINT)
        assert child.line() == "draining"
        child.process.send_signal(signal.SIGINT)
        assert_keeps_running(child, 1.1)
        child.process.send_signal(signal.SIGINT)
        assert child.finish(20)[:2] == (0, "returned True\n")
    assert service.cursor() == 0


@pytest.mark.posix
def test_a_signal_interrupts_a_slow_start(service, tmp_path):
    service.delay("Subscribe", 60)
    with UnderUv(BOT, "run", env=service.environment(), folder=tmp_path) as child:
        until(lambda: service.calls("Subscribe"), timeout=30)
        child.signal_group(signal.SIGTERM)
        assert child.succeed(20) == "returned True\n"


@pytest.mark.parametrize("way", ["agent.run()", "asyncio.run(agent.serve())"])
def test_the_signal_of_this_systems_supervisors_lets_the_handler_finish(fake, way):
    """On Windows that is Ctrl-Break."""
    source = f"""
        import asyncio, signal, time
        from laichat_client import Agent, Client
        agent = Agent(Client.from_env(), ["ops"])
        @agent.on_message()
        def handle(d):
            signal.raise_signal(getattr(signal, "SIGBREAK", signal.SIGTERM))
            while agent.health().connected:
                time.sleep(0.005)
        {way}
    """
    said = fake.backlog(1)
    with Child.running(source, env=fake.environment()) as child:
        child.succeed(60)
    assert [fake.cursor()] == said


@pytest.mark.posix
@pytest.mark.parametrize("moment", ["at once", "when busy"])
def test_terminate_ends_a_handlers_forked_child_that_is_busy_in_c(fake, moment):
    source = """
        import multiprocessing, signal, sys, time, warnings
        from laichat_client import Agent, Client
        warnings.filterwarnings("ignore", ".*multi-threaded")
        forking = multiprocessing.get_context("fork")
        agent = Agent(Client.from_env(), ["ops"])

        def compute(busy):
            signal.alarm(30)
            busy.set()
            sum(range(10**15))

        @agent.on_message()
        def handle(d):
            for _ in range(3):
                busy = forking.Event()
                child = forking.Process(target=compute, args=[busy])
                child.start()
                if sys.argv[1] == "when busy":
                    busy.wait()
                    time.sleep(0.05)
                child.terminate()
                child.join(5)
                print(child.exitcode, signal.pthread_sigmask(signal.SIG_BLOCK, []))
                child.kill()
            agent.stop()
        agent.run()
    """
    fake.backlog(1)
    with Child.running(source, moment, env=fake.environment()) as child:
        assert child.finish()[:2] == (0, "-15 set()\n" * 3)


@pytest.mark.posix
@pytest.mark.parametrize("imports", ["from gevent import monkey", "from gevent import monkey; import laichat_client"])
def test_under_gevent_commands_that_start_side_by_side_leave_no_signal_blocked(fake, imports):
    source = f"""
        import warnings; warnings.simplefilter("ignore")
        {imports}; monkey.patch_all()
        import gevent, signal, subprocess, sys
        from laichat_client import Agent, Client
        agent = Agent(Client.from_env(), ["ops"])
        show = "import signal; print(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))"

        @agent.on_message()
        def handle(d):
            commands = [gevent.spawn(subprocess.check_output, [sys.executable, "-S", "-c", show]) for _ in range(3)]
            print([int(command.get()) for command in commands])
            exec(show)
            agent.stop()
        agent.run()
    """
    fake.backlog(1)
    with Child.running(source, env=fake.environment()) as child:
        assert child.finish()[:2] == (0, "[0, 0, 0]\n0\n")


# What the agent says

READY = "Ready as bot, listening to ops."
DRAINING = "Stopping: waiting for 1 handler to finish. Press Ctrl-C again to stop at once."


@pytest.mark.posix
@pytest.mark.parametrize(
    ("way", "setup", "expected"),
    [
        ("run", "", [READY, DRAINING]),
        ("serve", "", [READY, DRAINING]),
        ("with", "", []),
        ("run", "logging.basicConfig()", []),
        ("run", "logging.basicConfig(level='INFO', format='log: %(message)s')", [f"log: {READY}", f"log: {DRAINING}"]),
    ],
)
def test_in_a_terminal_the_agent_says_that_it_is_ready_and_draining(fake, way, setup, expected):
    screen, terminal = os.openpty()
    redirect = f"import logging, os; os.dup2(os.open({os.ttyname(terminal)!r}, os.O_WRONLY | os.O_NOCTTY), 2)"
    fake.backlog(1)
    with open(screen) as shown, open(terminal, "w") as typed:
        lines = []
        reading = in_thread(lambda: [lines.append(line.strip()) for line in iter(shown.readline, "end\n")])
        try:
            with Child.running("\n".join([redirect, setup, BOT]), way, env=fake.environment()) as child:
                child.line()
                child.process.send_signal(signal.SIGINT)
                until(lambda: len(lines) >= len(expected))
                child.tell()
                child.succeed(20)
        finally:
            print("end", file=typed, flush=True)
            reading.result(15)
    assert lines == expected


def test_a_stop_without_a_signal_is_logged_without_the_advice_to_repeat_it(fake, caplog):
    caplog.set_level(logging.INFO, "laichat_client.agent")
    fake.add_topic("dev")
    agent = Agent(fake.client(), ["ops", "dev"])
    agent.on_message()(print)
    with agent:
        pass
    assert caplog.messages == ["Ready as bot, listening to ops, dev.", "Stopping."]


def test_the_ready_line_stays_one_short_line(caplog):
    caplog.set_level(logging.INFO, "laichat_client.agent")
    Announcer(may_print=True).ready("Mi\x1b[2J\nra", list("abcdefghijkl"))
    assert caplog.messages == ["Ready as Mi\\x1b[2J\\nra, listening to a, b, c, d, e, f, g, h, i, j and 2 more."]
