"""What differs on macOS: ``subprocess`` forks without Python's hooks, and gRPC polls with ``poll``.

On Linux these tests simulate that. They have not been run on a Mac.
"""

import json
import sys

import pytest

from ..support.scripts import FORK, QUIET_FORK, script
from ..support.waiting import in_thread, until
from .test_fork import CONSUME, say_until

pytestmark = pytest.mark.posix

NO_CHOICE = """
import os
os.environ.pop("GRPC_ENABLE_FORK_SUPPORT", None)
"""
MACOS = """
os.environ["GRPC_POLL_STRATEGY"] = "poll"
sys.platform = "darwin"
"""


def on_macos(service, *lines):
    return script(service, MACOS, FORK, *lines, before=NO_CHOICE + QUIET_FORK)


def test_commands_beside_a_plaintext_stream_cost_no_message(service):
    said = service.backlog(1)
    source = """
import json, subprocess
print("ready")
# With group=, Linux too forks without the hooks.
statuses = {subprocess.run("true", group=os.getgid()).returncode for _ in range(100)}
print("done")
input()
print(json.dumps([seen, sorted(statuses), sub.stats().generation]))
"""
    with on_macos(service, CONSUME, source) as child:
        child.line()
        said += say_until(service, in_thread(child.line, 100))
        until(lambda: service.cursor() == said[-1])
        child.tell()
        assert json.loads(child.succeed()) == [said, [0], 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_grpc_starts_no_thread_in_a_child_that_skipped_the_hooks(service):
    """Such threads are what takes the parent's bytes. The test above sees that only if they win a race."""
    source = """
import ctypes
sub = client.subscribe("ops")
if (pid := ctypes.PyDLL(None).fork()) == 0:
    os._exit(len(os.listdir("/proc/self/task")))
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    with on_macos(service, source) as child:
        assert child.succeed(20) == "1\n"


CONNECT_IN_A_CHILD = """
topic = client.get_topic("ops")
sub = client.subscribe(topic)
def work():
    for connect in (client.list_topics, lambda: Client.from_env().subscribe(topic)):
        try:
            connect()
        except ConfigError as error:
            print("'spawn'" in str(error))
forked(work)
client.post_message(topic, "afterwards")
print(sub.get(10).message.content)
"""


def test_a_forked_child_is_told_to_use_spawn_and_the_parent_goes_on(service):
    with on_macos(service, CONNECT_IN_A_CHILD) as child:
        assert child.succeed(30) == "True\nTrue\nafterwards\n"


@pytest.mark.parametrize("value", ["0", "False"])
def test_a_child_is_told_the_same_wherever_the_user_has_turned_fork_support_off(service, value):
    turn_off = f"os.environ['GRPC_ENABLE_FORK_SUPPORT'] = {value!r}"
    with script(service, turn_off, FORK, CONNECT_IN_A_CHILD, before=QUIET_FORK) as child:
        assert child.succeed(30) == "True\nTrue\nafterwards\n"


def test_a_child_that_is_forked_before_the_first_call_connects(service):
    with on_macos(service, "forked(lambda: print(len(client.list_topics())))") as child:
        assert child.succeed(20) == "1\n"


@pytest.mark.parametrize("value", [None, "1"])
def test_the_variable_is_left_as_the_user_had_it(service, value):
    choose = f"os.environ['GRPC_ENABLE_FORK_SUPPORT'] = {value!r}" if value else ""
    with on_macos(service, choose, "client.list_topics()", "print(os.getenv('GRPC_ENABLE_FORK_SUPPORT'))") as child:
        assert child.succeed(20) == f"{value}\n"
