"""Commands that ``subprocess`` starts with a fork that runs no hooks, beside plaintext streams.

These tests really fork. ``test_history_relay.py`` goes through what may follow such a fork, one case at a time.
"""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.scripts import QUIET_FORK, script
from ..support.waiting import Child, in_thread, until

pytestmark = [pytest.mark.posix, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks like this")]


@pytest.fixture(scope="module")
def slow_reads(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = tmp_path_factory.mktemp("preload") / "slow_reads.so"
    source = Path(__file__).parents[1] / "support" / "slow_reads.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


COMMANDS_BESIDE_STREAMS = """
import os, signal, subprocess, sys, threading
from laichat_client import Backoff, Client

del os.environ["LD_PRELOAD"]
# A child can take the answer to a call, or a stream's last frame. Short waits make up for those sooner.
client = Client.from_env(timeout=1)
sub = client.subscribe_many(["a", "b", "c"], probe_interval=0.2, reconnect=Backoff(0.01, 0.05))
seen = open(sys.argv[2], "a", buffering=1)
def consume():
    for d in sub:
        print(d.message.sequence, file=seen)
        sub.mark_processed(d)
threading.Thread(target=consume, daemon=True).start()
print("ready")
input()
for _ in range(int(sys.argv[1])):
    signal.alarm(15)
    subprocess.run("true", group=os.getgid())
signal.alarm(0)
print("done")
input()
"""
# About one such command in 10,000 makes gRPC crash or hang the parent, with or without the SDK. The alarm ends a hang.
ENDED_BY_GRPC = ("SIGSEGV", "SIGABRT", "SIGALRM")


def test_commands_of_another_group_cost_busy_streams_no_message(service, slow_reads, request, tmp_path):
    """Without the cure, this loses messages on grpcio 1.80 and later."""
    commands = 800 if request.config.getoption("--soak") else 100
    said = {service.add_topic(slug): [] for slug in "abc"}
    seen = tmp_path / "seen"

    def drip():
        for topic, sequences in said.items():
            sequences += service.say(topic=topic)

    def all_acknowledged():
        return all(service.cursor(topic=topic) == sequences[-1] for topic, sequences in said.items())

    def run_commands():
        """Return whether the program got to its end. If it did not, the next one takes up the unmarked messages."""
        env = service.environment(LD_PRELOAD=slow_reads)
        with Child.running(COMMANDS_BESIDE_STREAMS, commands, seen, env=env, own_group=True) as child:
            child.line()
            drip()
            until(all_acknowledged)
            child.tell()
            done = in_thread(child.line, 100)
            until(lambda: drip() or done.done() or child.process.poll(), 100)
            until(lambda: all_acknowledged() or child.process.poll(), 60)
            if child.process.poll() in [-signal.Signals[name] for name in ENDED_BY_GRPC]:
                return False
            done.result()
            child.tell()
            status, _, errors = child.finish()
        assert status == 0, errors
        return True

    assert any(run_commands() for _ in range(5))
    assert set(map(int, seen.read_text().split())) == set().union(*said.values())


RUN_COMMAND = """
import subprocess
def run_command():
    subprocess.run("true", group=os.getgid(), stderr=subprocess.DEVNULL)
"""
# The kernel lists each attached segment among the process's mappings.
SEGMENTS = """
def segments():
    with open("/proc/self/maps") as maps:
        return [line.split()[4] for line in maps if "/SYSV" in line]
"""


def test_a_stream_outlives_such_a_fork_and_then_sees_a_takeover(service):
    service.backlog(1, content="before")
    source = """
sub = client.subscribe("ops")
sub.mark_processed(sub.get())
sub.flush()
run_command()
print("forked")
print(sub.get(15).message.content, sub.stats().generation)
sub.get(15)
"""
    with script(service, RUN_COMMAND, source) as child:
        child.line()
        history_calls = service.calls("History")
        service.say(content="after")
        assert child.line() == "after 1"
        assert service.calls("History") > history_calls
        successor = service.client().subscribe("ops")
        assert "SubscriptionReplacedError" in child.finish()[2]
    assert successor.stats().connected and service.calls("Subscribe") == 3


@pytest.mark.parametrize(
    ("action", "seen"),
    [
        ("run_command()", True),
        ("os.fork() or os._exit(0)", True),
        ("subprocess.run('true')", False),
        ("os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)", False),
        ("client.list_topics()", False),
    ],
    ids=["group", "os.fork", "vfork", "posix_spawn", "a call"],
)
def test_the_watch_sees_real_forks_and_nothing_else(service, action, seen):
    source = f"""
from laichat_client._process.fork_watch import watch_for_forks
watch = watch_for_forks()
{action}
print(watch.has_forked(), watch_for_forks() is not watch, watch_for_forks().has_forked())
"""
    with script(service, RUN_COMMAND, source, before=QUIET_FORK) as child:
        assert child.succeed() == f"{seen} {seen} False\n"


def test_streams_share_one_segment_which_goes_with_them_and_with_a_killed_process(service):
    for slug in "abc":
        service.add_topic(slug)
    source = """
with client.subscribe("ops"), client.subscribe_many(["a", "b", "c"]):
    print(len(segments()))
print(len(segments()))
client.subscribe("ops")
print(*segments())
input()
"""

    def segments_of_the_host():
        return [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]

    with script(service, SEGMENTS, source) as child:
        assert [child.line(), child.line()] == ["1", "0"]
        segment = child.line()
        assert segment in segments_of_the_host()
    assert segment not in segments_of_the_host()


def test_no_segment_is_taken_without_fork_support(service):
    source = "client.subscribe('ops'); print(segments())"
    with script(service, SEGMENTS, source, before="import os; os.environ['GRPC_ENABLE_FORK_SUPPORT'] = '0'") as child:
        assert child.succeed() == "[]\n"


def test_without_a_segment_one_warning_names_the_cure_and_messages_still_come(service):
    service.backlog(1, content="hello")
    service.add_topic("dev")
    source = """
from laichat_client._process import fork_watch
libc = fork_watch._libc()
shmget = libc.shmget
libc.shmget = lambda key, size, flags: shmget(key, 0, flags)  # The kernel refuses this size, as a full host does any.
print(client.subscribe_many(["ops", "dev"]).get(15).message.content)
"""
    with script(service, source) as child:
        status, output, errors = child.finish()
    assert (status, output) == (0, "hello\n")
    (warning,) = errors.splitlines()
    assert "Invalid argument" in warning and "preexec_fn" in warning
