"""Signals, exit, fork and gevent, each in a process of its own."""

import ast
import dis
import signal
import sys
from types import CodeType

import pytest

from laichat_client import Agent

from ..support.scripts import FORK, GEVENT, QUIET_FORK, needs_a_child_that_connects, script
from ..support.waiting import ROOT, Child, until

BLOCKING_CALLS = {
    "call": ("ListTopics", "", "client.list_topics()"),
    "retry": ("GetMyParticipant", "", "client.get_my_participant()"),
    "subscribe": ("Subscribe", "", "client.subscribe('ops')"),
    "get": (None, "sub = client.subscribe('ops'); sub.get()", "sub.get()"),
    "loop": (None, "sub = client.subscribe('ops')", "list(sub)"),
    "drain": ("History", "client.post_message('ops', 'x'); sub = client.subscribe('ops')", "list(sub.drain(60))"),
    "flush": ("Acknowledge", "sub = client.subscribe('ops'); sub.mark_processed(sub.get())", "with sub: sub.flush()"),
    "close": ("Acknowledge", "sub = client.subscribe('ops'); sub.mark_processed(sub.get())", "sub.close()"),
    "exit hook": ("Acknowledge", "sub = client.subscribe('ops'); sub.mark_processed(sub.get())", "time.sleep(60)"),
}


@pytest.mark.posix
@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_ctrl_c_ends_every_blocking_call(service, name):
    method, setup, blocked = BLOCKING_CALLS[name]
    service.backlog(1)
    if name == "retry":
        service.fail(method, "UNAVAILABLE", count=10_000)
    elif method:
        service.delay(method, 60)
    calls = method and service.calls(method)
    with script(service, setup, "print('blocking')", blocked) as child:
        child.line()
        until(lambda: not method or service.calls(method) > calls)
        child.process.send_signal(signal.SIGINT)
        status, _, errors = child.finish(timeout=10)  # Uninterrupted, each would take 30 s or more.
    assert status == -signal.SIGINT and "KeyboardInterrupt" in errors


@pytest.mark.parametrize("action", ["sub.stop()", "sub.close()", "client.close()"])
def test_a_signal_handler_may_stop_or_close_at_any_line_of_the_loop(service, action):
    """A trace function stands in for the signal, so that every line gets its turn."""
    service.backlog(2000)
    source = f"""
from laichat_client import Client
import sys, threading
handled = 0
for moment in range(1, 70):
    client = Client.from_env(timeout=30)
    sub = client.subscribe("ops", max_queued=2)
    lines = 0
    marked = 0
    def interrupt(frame, event, argument):
        global lines
        lines += event == "line"
        if lines == moment:
            lines += 1
            {action}
        return interrupt
    sys.settrace(interrupt)
    for d in sub:
        handled = d.message.sequence
        marked = handled if sub.mark_processed(d) else marked
    sys.settrace(None)
    client.close()
    assert marked - 1 <= sub.stats().acked_sequence <= handled  # The last mark may be the interrupted one.
    assert threading.active_count() == 1, threading.enumerate()
"""
    with Child("-c", source, env=service.environment()) as child:
        child.succeed(timeout=100)


@pytest.mark.posix
@pytest.mark.parametrize("busy", [False, True])
def test_close_in_a_real_signal_handler_stores_the_marks(service, busy):
    service.backlog(3000 if busy else 1)
    with script(
        service,
        "sub = client.subscribe('ops')",
        "signal.signal(signal.SIGTERM, lambda *_: sub.close())",
        "for n, d in enumerate(sub):",
        "    if sub.mark_processed(d): last = d.message.sequence",
        "    if n == 0: print('running')",
        "print(last)",
    ) as child:
        child.line()
        child.process.terminate()
        last = int(child.succeed(timeout=20))
    assert service.cursor() in (last - 1, last)  # The signal may land inside the last mark.


@pytest.mark.parametrize("backlog", [10, 4000])
def test_a_script_that_just_ends_exits_silently_with_its_marks_stored(service, backlog):
    said = service.backlog(backlog)
    for run in range(3):
        with script(
            service, "sub = client.subscribe('ops')", "for _ in range(3): sub.mark_processed(sub.get())"
        ) as child:
            child.succeed(timeout=20)
        assert service.cursor() == said[3 * run + 2]


@pytest.mark.posix
@needs_a_child_that_connects
def test_a_used_client_works_in_forked_children_and_still_in_the_parent(service):
    with script(
        service,
        FORK,
        "def work():",
        "    with client, client.subscribe('ops') as sub:",
        "        assert client.post_message('ops', 'child').message == sub.get(10).message",
        "client.list_topics()",
        "for n in range(5):",
        "    client = Client.from_env(); client.list_topics()",
        "    forked(lambda: client.post_message('ops', 'child'))",
        "    client.post_message('ops', 'parent')",
        "forked(work)",
        "print(len(list(client.history('ops'))))",
        before=QUIET_FORK,
    ) as child:
        assert child.finish()[:2] == (0, "11\n")


def test_under_gevent_many_streams_and_calls_run_side_by_side(service):
    topics = [service.add_topic(f"topic-{n}") for n in range(30)]
    with script(
        service,
        "subs = [client.subscribe(f'topic-{n}') for n in range(15)]",
        "subs += [client.subscribe_many(f'topic-{n}' for n in range(15, 30))] * 15",
        "loops = [gevent.spawn(lambda sub: sub.mark_processed(sub.get()), sub) for sub in subs]",
        "posts = [gevent.spawn(client.post_message, f'topic-{n}', 'x') for n in range(30)]",
        "gevent.joinall(loops + posts, raise_error=True)",
        before=GEVENT,
    ) as child:
        child.succeed(timeout=25)
    assert all(service.cursor(topic=topic) for topic in topics)


@pytest.mark.posix
def test_under_gevent_a_signal_handler_may_close(service):
    (sequence,) = service.backlog(1)
    service.delay("Acknowledge", 0.3)
    with script(
        service,
        "sub = client.subscribe('ops')",
        "signal.signal(signal.SIGTERM, lambda *_: client.close())",
        "for d in sub: sub.mark_processed(d)",
        before=GEVENT,
    ) as child:
        until(lambda: service.calls("Acknowledge"))
        child.process.terminate()
        child.succeed(timeout=20)
    assert service.cursor() == sequence


@pytest.mark.parametrize(("handler", "status"), [("sub.close()", 0), ("sys.exit(7)", 7)])
def test_under_gevent_a_signal_that_strikes_the_reader_reaches_the_application(service, handler, status):
    with script(
        service,
        f"signal.signal(signal.SIGTERM, lambda *_: {handler})",
        "def token():",
        "    if 'sub' in globals(): signal.raise_signal(signal.SIGTERM)  # The reader asks when it reconnects.",
        "    return os.environ['LAICHAT_TOKEN']",
        "sub = Client.from_env(token=token, timeout=60).subscribe('ops')",
        "print('ready')",
        "list(sub)",
        "sub.close()",
        before=GEVENT,
    ) as child:
        child.line()
        service.end_streams()
        assert child.finish(20) == (status, "", "")


@pytest.mark.posix
@needs_a_child_that_connects
def test_under_gevent_a_forked_child_of_a_used_client_works_and_exits(service):
    lines = ["client.list_topics()", "for _ in range(3): forked(client.list_topics), forked(lambda: None)"]
    with script(service, FORK, *lines, before=f"{GEVENT}; {QUIET_FORK}") as child:
        assert child.finish()[0] == 0


def test_the_package_imports_beside_another_chat_proto(service):
    rival = """
from google.protobuf import descriptor_pb2, descriptor_pool
theirs = descriptor_pb2.FileDescriptorProto(name="chat.proto", package="chat", message_type=[{"name": "Message"}])
descriptor_pool.Default().Add(theirs)
"""
    with script(service, "print(client.get_topic('ops').slug)", before=rival) as child:
        assert child.succeed() == "ops\n"


def test_clients_of_the_fake_bypass_a_proxy_from_the_environment(fake):
    source = """
        from laichat_client.testing import FakeChatServer
        print(FakeChatServer().client("bot", timeout=2).list_topics())
    """
    fake.down()
    with Child.running(source, env=fake.environment(http_proxy=f"http://{fake.address}")) as child:
        assert child.succeed() == "[]\n"
    assert fake.connections() == 0


@pytest.mark.posix
def test_ctrl_c_at_any_moment_stays_a_keyboard_interrupt_and_loses_nothing(service):
    said = service.backlog(3000)
    source = f"""
import faulthandler, random
faulthandler.dump_traceback_later(30, exit=True)
sub = client.subscribe("ops", max_queued=3)
seen = []
armed = False
def interrupt(*_):
    if armed: raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
def consume():
    while True:
        if d := sub.get(timeout=1e-5):
            seen.append(d.message.sequence)
            sub.mark_processed(d)
random.seed(3)
for round in range(8000):
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-4), 0.5)  # Python may swallow one.
        consume()
    except KeyboardInterrupt:
        armed = False
        if round % 10 == 0:  # Another thread must be able to take the lock.
            other = threading.Thread(target=sub.stats)
            other.start()
            other.join()
signal.setitimer(signal.ITIMER_REAL, 0)
sub.close()
print(min(set(range(1, {said[-1]} + 2)) - set(seen)))
"""
    with script(service, source) as child:
        first_unprocessed = int(child.succeed())
    assert service.cursor() < first_unprocessed


@pytest.mark.posix
@pytest.mark.parametrize("resume", ["next(sub.batches(3))", "[sub.get() for _ in range(3)]", "list(sub.drain())"])
def test_an_exception_while_a_batch_gathers_loses_none_of_it(service, resume):
    said = service.say(3)
    source = f"""
sub = client.subscribe("ops", after=0)
while sub.stats().queued < 3: time.sleep(0.005)
def interrupt():
    while sub.stats().queued: time.sleep(0.005)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try: next(sub.batches(500, max_wait=60))
except KeyboardInterrupt: print([d.message.sequence for d in {resume}])
"""
    with script(service, source) as child:
        assert child.succeed(20) == f"{said}\n"


def unprotected_jumps(code):
    """Yield the lines at which a loop jumps back while no exception handler covers it."""
    handlers = dis.Bytecode(code).exception_entries
    for step in dis.get_instructions(code):
        if step.opname == "JUMP_BACKWARD" and not any(one.start <= step.offset < one.end for one in handlers):
            yield step.positions.lineno


@pytest.mark.skipif(sys.version_info < (3, 13), reason="older versions check for signals elsewhere")
def test_ctrl_c_cannot_leave_a_loop_with_a_lock_held():
    found = []
    locked_blocks = 0
    for path in (ROOT / "laichat_client").glob("_*/**/*.py"):
        for function in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(function, ast.FunctionDef):
                blocks = [node for node in ast.walk(function) if isinstance(node, ast.With)]
                locked = [block for block in blocks if ast.unparse(block.items[0]).endswith("lock")]
                locked_blocks += len(locked)
                constants = compile(ast.Module([function], []), path, "exec").co_consts if locked else ()
                for code in (one for one in constants if isinstance(one, CodeType)):
                    for line in unprotected_jumps(code):
                        found += [(path.name, line) for block in locked if is_in_loop_of(block, line)]
    assert locked_blocks > 0
    assert found == []


def is_in_loop_of(block, line):
    loops = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
    return any(isinstance(node, loops) and node.lineno <= line <= node.end_lineno for node in ast.walk(block))


def test_under_eventlet_subscribing_is_refused(service):
    source = """
        import warnings; warnings.simplefilter("ignore")
        import eventlet; eventlet.monkey_patch()
        from laichat_client import Client
        Client.from_env().subscribe("ops", timeout=2)
    """
    with Child.running(source, env=service.environment()) as child:
        assert "ConfigError: subscriptions do not work under eventlet; use gevent" in child.finish(20)[2]


def test_under_gevent_an_async_handler_is_refused(service):
    lines = ["async def handle(d): pass", "Agent(client, ['ops']).on_message()(handle)"]
    with script(service, *lines, before=GEVENT) as child:
        assert "ConfigError: the handler is async, which does not work under gevent" in child.finish(20)[2]


@pytest.mark.posix
def test_a_process_that_runs_out_of_descriptors_is_told_so(service):
    for number in range(40):
        service.add_topic(f"topic-{number}")
    lines = ["import resource", "resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))"]
    with script(service, *lines, "client.subscribe_many(ALL_TOPICS, timeout=1)") as child:
        assert "run out of file descriptors" in child.finish(20)[2].splitlines()[-1]


@pytest.mark.posix
def test_after_ctrl_c_not_even_grpcs_frames_show_the_token(service):
    service.delay("ListTopics", 60)
    source = """
import traceback
try: client.list_topics()
except KeyboardInterrupt as error:
    print(*traceback.TracebackException.from_exception(error, capture_locals=True).format())
"""
    with script(service, source) as child:
        until(lambda: service.calls("ListTopics"))
        child.process.send_signal(signal.SIGINT)
        report = child.succeed()
    assert "authorization" in report and service.token("bot") not in report


@pytest.mark.posix
@needs_a_child_that_connects
def test_a_handlers_forked_child_can_ask_and_reply(fake):
    source = """
import multiprocessing
agent = Agent(client, ["ops"], attempts=1)

def consult(d):
    signal.alarm(30)
    d.reply(d.ask({"dba": "Which disk?"}, timeout=20)["dba"].content)

@agent.on_message()
def handle(d):
    child = multiprocessing.get_context("fork").Process(target=consult, args=[d])
    child.start()
    child.join()
    print(child.exitcode)
    agent.stop()
agent.run()
"""
    dba = Agent(fake.client("dba"), ["ops"], join=True)
    dba.on_delegation()(lambda d: d.reply("The second."))
    with dba:
        fake.backlog(1, content="The disk is full.")
        with script(fake, source, before=QUIET_FORK) as child:
            assert child.finish()[:2] == (0, "0\n")
    assert [m.content for m in fake.server.messages("ops")[1:]] == ["Which disk?", "The second.", "The second."]
