"""Forking beside live streams. The subscriber has a process of its own, apart from the server's."""

import json
import threading

import pytest

from laichat_client._process.fork import Gate

from ..support.scripts import FORK, GEVENT, QUIET_FORK, needs_a_child_that_connects, script
from ..support.waiting import in_thread, until

pytestmark = [pytest.mark.posix, needs_a_child_that_connects]

CONSUME = """
sub = client.subscribe("ops")
seen = []
def consume():
    for d in sub:
        seen.append(d.message.sequence)
        sub.mark_processed(d)
threading.Thread(target=consume, daemon=True).start()
"""


def forking(service, source, before=""):
    return script(service, FORK, source, before=f"{before}\n{QUIET_FORK}")


def say_until(service, future):
    """Keep posting until the future is done, and return the sequences."""
    said = []

    def say_one():
        said.extend(service.say())
        return future.done()

    until(say_one, 100)
    future.result()
    return said


def test_the_parent_of_many_forks_gets_every_message_once(service):
    topics = [service.add_topic(f"topic-{number}") for number in range(6)]
    source = """
import json
subs = [client.subscribe(f"topic-{n}") for n in range(3)] + [client.subscribe_many(f"topic-{n}" for n in (3, 4, 5))]
seen = []
counted = []
def consume(sub):
    for d in sub:
        seen.append(d.message.sequence)
        counted.append(sub.mark_processed(d))
for sub in subs: threading.Thread(target=consume, args=[sub], daemon=True).start()
print("ready")
for _ in range(30):
    if (pid := os.fork()) == 0: os._exit(len(client.list_topics()) != 7)
    assert os.waitpid(pid, 0)[1] == 0
print("forked")
input()
print(json.dumps([sorted(seen), all(counted), subs[0].stats().generation]))
"""
    with forking(service, source) as child:
        child.line()
        said = {topic: [] for topic in topics}
        forked = in_thread(child.line, 100)
        until(lambda: [said[topic].extend(service.say(topic=topic)) for topic in topics] and forked.done(), 100)
        until(lambda: all(service.cursor(topic=topic) == said[topic][-1] for topic in topics))
        child.tell()
        assert json.loads(child.succeed()) == [sorted(n for ours in said.values() for n in ours), True, 1]


@pytest.mark.parametrize("options", ["", ", after=0", ", max_queued=2"])
def test_a_handler_may_make_a_pool_for_each_message_also_after_stop(service, options):
    said = service.backlog(8)
    source = f"""
import multiprocessing
def slug(_): return client.get_topic("ops").slug
with client.subscribe("ops"{options}) as sub:
    for d in sub:
        if d.message.sequence == {said[-1]}: sub.stop()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(slug, range(2)) == ["ops", "ops"]
        assert sub.mark_processed(d)
        print(d.message.sequence)
"""
    with forking(service, source) as child:
        assert list(map(int, child.succeed().split())) == said
    assert service.cursor() == said[-1]


@pytest.mark.parametrize("before", ["", GEVENT], ids=["threads", "gevent"])
def test_a_child_disowns_the_parents_subscription_and_may_make_its_own(service, before):
    service.backlog(1)
    service.add_topic("dev")
    source = """
sub = client.subscribe("ops")
d = sub.get()
def work():
    assert sub.mark_processed(d) is False and not sub.stats().connected
    try: sub.get()
    except ConfigError as error: assert "belongs to the parent" in str(error)
    else: os._exit(1)
    d.reply("from the child")
    with client, client.subscribe("dev") as own:
        assert client.post_message("dev", "x").message == (got := own.get(10)).message and own.mark_processed(got)
for _ in range(3):
    forked(work)
    forked(lambda: None)
assert sub.get(10).message.content == "from the child"
assert sub.mark_processed(d) and sub.flush() is None
print(sub.stats().generation)
"""
    with forking(service, source, before) as child:
        assert child.succeed() == "1\n"


def test_a_token_provider_that_forks_does_not_loop(service):
    said = service.backlog(3)
    source = """
asked = []
def token():
    if (pid := os.fork()) == 0: os._exit(0)
    asked.append(os.waitpid(pid, 0))
    return os.environ["LAICHAT_TOKEN"]
with Client.from_env(token=token).subscribe("ops") as sub:
    for _ in range(3):
        d = sub.get()
        d.reply("hello")
        sub.mark_processed(d)
        sub.flush()
print(len(asked))
"""
    with forking(service, source) as child:
        assert int(child.succeed(20)) < 15
    assert service.cursor() == said[-1]


def test_a_fork_does_not_evict_a_successor_that_an_ack_can_reveal(service):
    service.backlog(50)
    source = """
sub = client.subscribe("ops", max_queued=2)
sub.mark_processed(sub.get())
sub.flush()
print("stalled")
input()
forked(lambda: None)
sub.get()
"""
    with forking(service, source) as child:
        child.line()
        successor = service.client().subscribe("ops")
        child.tell()
        assert "SubscriptionReplacedError" in child.finish()[2]
    assert successor.stats().connected and service.calls("Subscribe") == 3


def test_a_fork_waits_only_so_long_for_a_call_which_then_goes_on(service):
    service.delay("ListTopics", 60)
    source = """
call = threading.Thread(target=lambda: print(len(client.list_topics())))
call.start()
input()
forked(lambda: None)
call.join()
"""
    with forking(service, source) as child:
        until(lambda: service.calls("ListTopics"))
        service.heal("ListTopics")
        child.tell()
        assert child.succeed(20) == "1\n"


def test_a_batch_holds_no_message_twice_when_the_stream_after_a_fork_fails(service):
    said = service.backlog(3)
    source = """
sub = client.subscribe("ops")
while sub.stats().queued < 3: time.sleep(0.005)
def fork_while_gathering():
    while sub.stats().queued: time.sleep(0.005)
    print("gathering")
    input()
    if os.fork() == 0: os._exit(0)
threading.Thread(target=fork_while_gathering).start()
print([d.message.sequence for d in next(sub.batches(4, max_wait=60))])
"""
    with forking(service, source) as child:
        child.line()
        service.fail("Subscribe", "UNAVAILABLE")
        child.tell()
        until(lambda: service.calls("Subscribe") == 4)
        said += service.say()
        assert child.succeed() == f"{said}\n"


@pytest.mark.parametrize(
    "place", ["_before", "prepare_for_fork", "_close_channels", "_after_in_parent", "resume_after_fork"]
)
def test_a_signal_in_a_fork_hook_is_printed_and_dropped_and_the_hook_still_does_its_work(service, place):
    """A profile function sends the signal, so that it strikes at a known place."""
    service.backlog(1)
    source = f"""
sub = client.subscribe("ops")
d = sub.get()
def send_signal(frame, event, _):
    if frame.f_code.co_name == "{place}":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
def debugger(*_):
    pass
sys.settrace(debugger)
sys.setprofile(send_signal)
forked(client.list_topics)
print(sys.gettrace() is debugger)
client.post_message("ops", "afterwards")
print(sub.get(10).message.content, sub.mark_processed(d), sub.stats().generation)
"""
    with forking(service, source) as child:
        status, output, errors = child.finish(20)
    assert (status, output) == (0, "True\nafterwards True 1\n"), errors
    assert errors.count("KeyboardInterrupt") == 1
    assert service.calls("Subscribe") == 3  # The backlog's stream, and one on each side of the fork.


def test_real_signals_among_forks_cost_no_message_and_hang_nothing(service):
    said = service.backlog(1)
    source = """
import faulthandler, json, random
faulthandler.dump_traceback_later(60, exit=True)

def interrupt(_, frame):
    # Strike only in the SDK's hooks. Other modules' hooks do not survive it.
    while frame:
        if frame.f_globals["__name__"].startswith("laichat_client"):
            raise KeyboardInterrupt
        frame = frame.f_back
signal.signal(signal.SIGALRM, interrupt)
dropped = []
sys.unraisablehook = lambda report: dropped.append(report.exc_type.__name__)
random.seed(5)
print("ready")
while len(dropped) < 40:
    client.list_topics()
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
    if (pid := os.fork()) == 0:
        os._exit(len(client.list_topics()) != 1)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert os.waitpid(pid, 0)[1] == 0
print("forked")
input()
print(json.dumps([seen, sorted(set(dropped)), sub.stats().generation]))
"""
    with forking(service, CONSUME + source) as child:
        child.line()
        said += say_until(service, in_thread(child.line, 100))
        until(lambda: service.cursor() == said[-1])
        child.tell()
        assert json.loads(child.succeed()) == [said, ["KeyboardInterrupt"], 1]


def test_the_forking_thread_never_calls_grpc(service):
    source = """
sub = client.subscribe("ops")
client.list_topics()
packages = set()
sys.setprofile(lambda frame, *_: packages.add(frame.f_globals["__name__"].partition(".")[0]))
if os.fork() == 0:
    os._exit(0)
sys.setprofile(None)
print("laichat_client" in packages, "grpc" in packages)
"""
    with forking(service, source) as child:
        assert child.succeed(20) == "True False\n"


# Python runs a hook that was registered before the SDK's after it, so this one sees the moment of the fork.
# The two other modules' hooks take locks. Imported first, they run last, and so hold nothing up meanwhile.
AT_THE_FORK = """
import concurrent.futures.thread, logging, os
os.register_at_fork(before=lambda: at_the_fork())
"""


@pytest.mark.parametrize("setup", ["client.list_topics()", ""], ids=["connected", "not yet connected"])
def test_a_call_that_begins_during_a_fork_waits_until_it_is_over(service, setup):
    source = f"""
{setup}
call = threading.Thread(target=client.list_topics)
def at_the_fork():
    call.start()
    call.join(0.5)
    print("waiting" if call.is_alive() else "the call went through")
forked(lambda: os._exit(0))
call.join()
"""
    with forking(service, source, before=AT_THE_FORK) as child:
        assert child.succeed(20) == "waiting\n"


BEGIN_DURING_A_FORK = {
    "a subscription": ("pass", "subs.append(client.subscribe('dev'))"),
    "a topic that ALL_TOPICS finds": ("subs.append(client.subscribe_many(ALL_TOPICS))", "pass"),
}


@pytest.mark.parametrize("name", BEGIN_DURING_A_FORK)
def test_a_stream_that_is_to_begin_during_a_fork_waits_until_it_is_over(service, name):
    """A stream that opened now would miss the pause. The fork would wait for its reader, and then cut it off."""
    before, during = BEGIN_DURING_A_FORK[name]
    source = f"""
from laichat_client._process import fork
from laichat_client._subscription.threads import opening
opening._NEW_TOPIC_INTERVAL = 0.01
fork._LONGEST_STEP = 60
subs = []
client.list_topics()
{before}
def begin():
    {during}
subscriber = threading.Thread(target=begin)
def new_feeds():
    drivers = [owner for owner in fork.stream_owners() if owner is not slow]
    return [feed for owner in drivers for feed in owner.feeds if feed.topic.slug == "dev"]
class SlowToPause:
    def pause_for_fork(self, deadline):
        print("pausing")
        input()
        subscriber.start()
        while not new_feeds(): time.sleep(0.005)
        time.sleep(0.2)  # Time enough for a stream to open, if nothing holds it back.
    def do_nothing(self):
        pass
    prepare_for_fork = resume_after_fork = disown = do_nothing
fork.add_stream_owner(slow := SlowToPause())
forked(lambda: os._exit(0))
subscriber.join()
(feed,) = new_feeds()
while not feed.machine.probes.head_answered: time.sleep(0.005)
client.post_message("dev", "afterwards")
print(subs[0].get(10).message.content, feed.ledger.generation)
"""
    with forking(service, source) as child:
        child.line()
        service.add_topic("dev")
        child.tell()
        assert child.succeed(20) == "afterwards 1\n"


def test_a_call_in_flight_is_answered_before_a_fork_and_not_sent_again(service):
    service.delay("ListTopics", 0.5)
    source = """
from laichat_client._process import fork
fork._LONGEST_STEP = 30
call = threading.Thread(target=client.list_topics)
call.start()
input()
forked(lambda: os._exit(0))
call.join()
"""
    with forking(service, source) as child:
        until(lambda: service.calls("ListTopics"))
        child.tell()
        child.succeed(20)
    assert service.calls("ListTopics") == 1


def test_a_fork_closes_the_gate_before_it_looks_for_calls_in_flight(service):
    """In the other order, a call could begin after the look, and the fork would cut it off."""
    source = """
from laichat_client._process import fork
client.list_topics()
is_empty = fork.gate.is_empty
was_closed = set()
def look():
    was_closed.add(bool(fork.gate._closed_by))
    return is_empty()
fork.gate.is_empty = look
forked(lambda: os._exit(0))
print(was_closed)
"""
    with forking(service, source) as child:
        assert child.succeed(20) == "{True}\n"


def test_forks_in_a_row_let_a_waiting_caller_through(service):
    source = """
from laichat_client._process.fork import gate
passed = threading.Event()
def enter():
    with gate:
        passed.set()
caller = threading.Thread(target=enter)
def at_the_fork():
    if caller.ident is None:
        caller.start()
        while not gate.has_waiters():
            time.sleep(0.001)
client.list_topics()
sys.setswitchinterval(10)  # The caller now runs only while a fork waits, and cannot slip in by luck.
for _ in range(2):
    if os.fork() == 0:
        os._exit(0)
print(passed.is_set())
"""
    with forking(service, source, before=AT_THE_FORK) as child:
        assert child.succeed(20) == "True\n"


def test_a_thread_inside_the_closed_gate_may_enter_again_and_stays_inside_until_its_last_exit():
    gate = Gate()
    inside = threading.Event()
    closed = threading.Event()
    reentered = threading.Event()
    may_leave = threading.Event()

    def work():
        with gate:
            inside.set()
            closed.wait(15)
            with gate:
                pass
            reentered.set()
            may_leave.wait(15)

    worker = in_thread(work)
    assert inside.wait(15)
    gate.close()
    closed.set()
    try:
        assert reentered.wait(5)
        assert not gate.is_empty()
    finally:
        gate.open()
        may_leave.set()
    worker.result(15)
    assert gate.is_empty()


def test_threads_that_fork_side_by_side_take_turns(service):
    source = """
sub = client.subscribe("ops")
forking = []
most = 0
def at_the_fork():
    global most
    forking.append(None)
    time.sleep(0.1)
    most = max(most, len(forking))
    forking.pop()
threads = [threading.Thread(target=forked, args=[lambda: os._exit(0)]) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
client.post_message("ops", "afterwards")
print(most, sub.get(10).message.content, sub.stats().generation)
"""
    with forking(service, source, before=AT_THE_FORK) as child:
        assert child.succeed(20) == "1 afterwards 1\n"


def test_a_fork_that_waits_for_its_turn_during_the_first_connection_leaves_the_gate_open(service):
    """The fork ahead of it needs the gate open for the last ACKs."""
    source = """
from laichat_client._process import fork
def enter():
    with fork.gate:
        pass
in_line = threading.Event()
def fork_second():
    sys.setprofile(lambda frame, event, called: called is time.sleep and in_line.set())
    forked(lambda: os._exit(0))
second = threading.Thread(target=fork_second)
class Owner:
    def pause_for_fork(self, deadline):
        if second.ident is None:
            second.start()
            in_line.wait()
            ack = threading.Thread(target=enter)
            ack.start()
            ack.join(5)
            print("blocked" if ack.is_alive() else "passed")
            connected.set()
    def do_nothing(self):
        pass
    prepare_for_fork = resume_after_fork = disown = do_nothing
connecting = threading.Event()
connected = threading.Event()
def connect():
    with fork.gate:
        connecting.set()
        connected.wait()
threading.Thread(target=connect).start()
connecting.wait()
fork.add_stream_owner(Owner())
forked(lambda: os._exit(0))
second.join()
"""
    with forking(service, source) as child:
        assert child.succeed(20) == "passed\n"


def test_a_child_forgets_the_threads_that_were_inside_the_gate(service):
    """Otherwise each of its own forks would wait for them."""
    source = """
from laichat_client._process import fork
fork._LONGEST_STEP = 0.05
inside = threading.Event()
def stay():
    with fork.gate:
        inside.set()
        threading.Event().wait()
threading.Thread(target=stay, daemon=True).start()
inside.wait()
forked(lambda: print(fork.gate.is_empty()))
"""
    with forking(service, source) as child:
        assert child.succeed(20) == "True\n"


def test_a_fork_waits_for_a_thread_to_leave_grpc_after_its_channel_is_closed(service):
    source = """
from laichat_client._process import fork
fork._LONGEST_STEP = 1
inside = threading.Event()
closed = threading.Event()
class Channel:
    close = closed.set
channel = Channel()
fork.add_connection(channel)
def read():
    with fork.gate:
        inside.set()
        closed.wait()
        time.sleep(0.05)
threading.Thread(target=read).start()
inside.wait()
def at_the_fork():
    print(fork.gate.is_empty())
forked(lambda: os._exit(0))
"""
    with forking(service, source, before=AT_THE_FORK) as child:
        assert child.succeed(20) == "True\n"


def test_a_subscription_is_paused_once_for_each_fork_and_always_before_the_gate_closes(service):
    """The first try is interrupted after it has closed the gate, so the second must open it for the last ACKs."""
    source = """
from laichat_client._process import fork
def enter():
    with fork.gate:
        pass
class Owner:
    def pause_for_fork(self, deadline):
        ack = threading.Thread(target=enter)
        ack.start()
        ack.join(5)
        print("blocked" if ack.is_alive() else "paused")
    def do_nothing(self):
        pass
    prepare_for_fork = resume_after_fork = disown = do_nothing
client.list_topics()
fork.add_stream_owner(owner := Owner())
forked(lambda: os._exit(0))
print("with a signal")
def send_signal(frame, event, _):
    if frame.f_code.co_name == "_close_channels":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(send_signal)
forked(lambda: os._exit(0))
fork.remove_stream_owner(owner)
"""
    with forking(service, source) as child:
        assert child.finish(30)[:2] == (0, "paused\nwith a signal\npaused\npaused\n")


def test_no_connection_is_open_at_the_moment_of_a_fork(fake):
    source = """
sub = client.subscribe("ops")
client.list_topics()
def at_the_fork():
    print("forking")
    input()
forked(lambda: os._exit(0))
"""
    with forking(fake, source, before=AT_THE_FORK) as child:
        child.line()
        until(lambda: fake.link.open_connections() == 0)
        child.tell()
        child.succeed(20)


def test_a_process_that_has_not_connected_waits_for_nothing_in_a_fork(service):
    """Not even for another thread's fork, which a third party's hook holds up here."""
    source = """
held = threading.Event()
def at_the_fork():
    if threading.current_thread() is not threading.main_thread():
        held.set()
        threading.Event().wait()
threading.Thread(target=os.fork, daemon=True).start()
held.wait()
sys.addaudithook(lambda event, details: event == "os.listdir" and print("looked at", details))
forked(lambda: os._exit(0))
"""
    with forking(service, source, before=AT_THE_FORK) as child:
        assert child.succeed(20) == ""


def test_greenlets_may_run_commands_side_by_side_if_gevent_patched_after_the_imports(service):
    source = f"""
{GEVENT}
import subprocess
sub = client.subscribe("ops")
runs = gevent.joinall([gevent.spawn(subprocess.run, "true", stderr=subprocess.DEVNULL) for _ in range(2)])
print([run.value.returncode for run in runs], sub.stats().generation)
"""
    with forking(service, source, before="import warnings; warnings.filterwarnings('ignore', 'Monkey')") as child:
        assert child.finish(20)[:2] == (0, "[0, 0] 1\n")


def test_preexec_fn_makes_subprocess_close_the_stream_when_it_changes_the_group(service):
    source = """
import subprocess
sub = client.subscribe("ops")
subprocess.run("true", group=os.getgid(), preexec_fn=lambda: None, stderr=subprocess.DEVNULL, check=True)
client.post_message("ops", "afterwards")
print(sub.get(10).message.content, sub.stats().generation)
"""
    with forking(service, source) as child:
        assert child.finish(20)[:2] == (0, "afterwards 1\n") and service.calls("Subscribe") == 2


def test_the_applications_own_hook_may_wait_for_a_thread_that_makes_a_call(service):
    source = """
lock = threading.Lock()
holding = threading.Event()
forking = threading.Event()
os.register_at_fork(before=lambda: (forking.set(), lock.acquire()), after_in_parent=lock.release)
client = Client.from_env()
def call():
    with lock:
        holding.set()
        forking.wait()
        print(len(client.list_topics()))
threading.Thread(target=call).start()
holding.wait()
forked(lambda: os._exit(0))
"""
    with forking(service, source) as child:
        assert child.succeed(20) == "1\n"


def test_grpcs_restarted_threads_abort_no_command(service):
    source = """
import subprocess
client.list_topics()
print({subprocess.run("true", preexec_fn=lambda: None).returncode for _ in range(200)})
"""
    with forking(service, source) as child:
        assert child.succeed() == "{0}\n"
