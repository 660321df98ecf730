"""Which connection a subscription's ACKs, probes and backfills take, and what their failures mean."""

import threading
from collections import defaultdict

import pytest

from laichat_client import Backoff, UnavailableError
from laichat_client._process.clock import monotonic
from laichat_client._subscription.rules.events import Acknowledge
from laichat_client._subscription.threads import stream_calls, thread_set
from laichat_client.testing.service import Refusal

from ..support.waiting import Child, in_thread, is_full, sequences, take, until


class Routes:
    """Records whether each call reaches the fake on the stream's connection or on a shared one."""

    def __init__(self, fake, monkeypatch):
        self.taken = defaultdict(list)
        self.refused = {}
        """The status for the ACKs on a route."""
        self.silent = None
        """The route on which ACKs get no answer."""
        self._streams = set()
        self._admit = fake.server._frontend._admit
        monkeypatch.setattr(fake.server._frontend, "_admit", self._record)

    def _record(self, method, context):
        if method == "Subscribe":
            self._streams.add(context.peer())
        route = "stream" if context.peer() in self._streams else "shared"
        self.taken[method].append(route)
        if method == "Acknowledge" and route == self.silent:
            abandoned = threading.Event()
            context.add_callback(abandoned.set)
            abandoned.wait(60)
            raise Refusal("CANCELLED", "the caller has gone")
        if method == "Acknowledge" and route in self.refused:
            raise Refusal(self.refused[route], f"refused on the {route} connection")
        return self._admit(method, context)

    def next_probe(self):
        seen = len(self.taken["History"]) + 1  # One may be on its way already.
        until(lambda: len(self.taken["History"]) > seen)
        return self.taken["History"][seen]


@pytest.fixture
def routes(fake, monkeypatch):
    return Routes(fake, monkeypatch)


def mark_one(service, sub):
    (sequence,) = service.say()
    sub.mark_processed(take(sub, 1))
    return sequence


# ACKs


def test_an_ack_takes_the_shared_connection(fake, routes):
    sub = fake.client().subscribe("ops")
    mark_one(fake, sub)
    sub.flush()
    assert routes.taken["Acknowledge"] == ["shared"] and fake.connections() == 2


@pytest.mark.parametrize("code", ["FAILED_PRECONDITION", "UNAVAILABLE", "INTERNAL"])
def test_an_ack_that_fails_there_is_repeated_on_the_streams_connection(fake, routes, code):
    routes.refused["shared"] = code
    sub = fake.client().subscribe("ops")
    sequence = mark_one(fake, sub)
    sub.flush()
    assert routes.taken["Acknowledge"] == ["shared", "stream"]
    assert fake.cursor() == sequence and sub.stats().last_error is None


def test_only_the_answer_on_the_streams_connection_counts(fake, routes):
    routes.refused = {"shared": "FAILED_PRECONDITION", "stream": "UNAVAILABLE"}
    sub = fake.client().subscribe("ops")
    mark_one(fake, sub)
    assert "on the stream connection" in str(until(lambda: sub.stats().last_error))
    del routes.refused["stream"]
    sub.flush()
    assert sub.stats().generation == 1 and sub.stats().connected


def acknowledge_on(sub, *, brief):
    """Send an ACK of the stream's one message, as the driver would."""
    (stream,) = sub._driver.streams.calls.values()
    (d,) = take(sub, 1)
    subscription_id = sub._driver.feeds[0].ledger.subscription_id
    return stream.acknowledge(Acknowledge(1, d.message.sequence, subscription_id, monotonic() + 10, False, brief))


@pytest.mark.parametrize(("code", "is_refusal"), [("FAILED_PRECONDITION", True), ("UNAVAILABLE", False)])
def test_an_outage_of_the_shared_connection_does_not_make_a_server_sticky(fake, routes, code, is_refusal):
    routes.refused["shared"] = code
    fake.backlog(1)
    answer = acknowledge_on(fake.client().subscribe("ops"), brief=False)
    assert answer.error is None and answer.shared_refused is is_refusal


def test_the_refusal_counts_if_a_brief_repeat_gets_no_answer(fake, routes, monkeypatch):
    monkeypatch.setattr(stream_calls, "_BRIEF_WAIT", 0.05)
    routes.refused["shared"] = "FAILED_PRECONDITION"
    routes.silent = "stream"
    fake.backlog(1)
    answer = acknowledge_on(fake.client().subscribe("ops"), brief=True)
    assert answer.error.code == "FAILED_PRECONDITION"


def test_a_flush_outlasts_a_shared_connection_that_has_gone_silent(fake, routes):
    routes.silent = "shared"
    sub = fake.client(timeout=2).subscribe("ops")
    sequence = mark_one(fake, sub)
    sub.flush()
    assert fake.cursor() == sequence


def test_a_token_provider_that_fails_is_not_asked_again_for_the_repeat(fake):
    failures = []

    def token():
        if failures:
            raise failures.pop()
        return fake.token("bot")

    sub = fake.client(token=token).subscribe("ops")
    until(lambda: fake.calls("History"))
    failures.append(OSError())
    mark_one(fake, sub)
    sub.flush()
    assert "provider raised OSError" in str(sub.stats().last_error)


def test_the_ack_of_a_cancelled_stream_is_not_sent_and_asks_for_no_token(service):
    asked = []
    sub = service.client(token=lambda: asked.append(1) or service.token("bot")).subscribe("ops")
    (stream,) = sub._driver.streams.calls.values()
    sub.close()
    asked.clear()
    answer = stream.acknowledge(Acknowledge(1, 1, "id", monotonic() + 10, reuse_token=False))
    assert isinstance(answer.error, UnavailableError)
    assert service.calls("Acknowledge") == 0 and not asked


def test_replicas_behind_a_tcp_balancer_get_every_ack(start_peer):
    service = start_peer("-sticky-acks")
    said = service.backlog(3000)
    with service.client().subscribe("ops", max_queued=50) as sub:
        for sequence in said:
            (d,) = take(sub, 1)
            assert d.message.sequence == sequence and sub.mark_processed(d)
    assert service.cursor() == said[-1] and sub.stats().last_error is None


# Closing


def test_a_client_keeps_its_connection_until_the_flush_is_over(fake, routes):
    routes.refused["stream"] = "UNAVAILABLE"
    client = fake.client()
    sub = client.subscribe("ops")
    fake.delay("Acknowledge", 0.2)
    sequence = mark_one(fake, sub)
    client.close()
    assert fake.cursor() == sequence
    until(lambda: fake.link.open_connections() == 0)


@pytest.mark.posix
def test_under_gevent_a_close_in_a_signal_handler_keeps_the_connection_for_the_flush(fake, routes):
    routes.refused["stream"] = "UNAVAILABLE"
    (sequence,) = fake.backlog(1)
    fake.delay("Acknowledge", 0.5)
    source = """
        from gevent import monkey
        monkey.patch_all()
        import signal
        from laichat_client import Client
        client = Client.from_env()
        sub = client.subscribe("ops")
        signal.signal(signal.SIGTERM, lambda *_: client.close())
        for d in sub:
            sub.mark_processed(d)
    """
    with Child.running(source, env=fake.environment()) as child:
        until(lambda: fake.calls("Acknowledge"))
        child.process.terminate()
        child.succeed(timeout=20)
    assert fake.cursor() == sequence


def test_a_hung_ack_does_not_delay_a_close_after_ctrl_c(service, monkeypatch):
    monkeypatch.setattr(thread_set, "_JOIN_TIMEOUT", 60)
    sub = service.client(timeout=60).subscribe("ops")
    service.delay("Acknowledge", 60)
    mark_one(service, sub)
    until(lambda: service.calls("Acknowledge"))

    def interrupt():
        with sub:
            raise KeyboardInterrupt

    assert isinstance(in_thread(interrupt).exception(10), KeyboardInterrupt)


# Probes and backfills


def test_probes_take_the_streams_connection_unless_its_reader_waits_for_room(fake, routes):
    sub = fake.client().subscribe("ops", max_queued=1, probe_interval=0.01)
    assert routes.next_probe() == "stream"
    fake.say(2)
    until(lambda: is_full(sub))
    assert routes.next_probe() == "shared"
    take(sub, 2)
    assert routes.next_probe() == "stream"


def test_a_backfill_and_the_probes_beside_it_take_the_shared_connection(fake, routes):
    said = fake.say(3)
    fake.fail("History", "UNAVAILABLE", count=10_000)
    sub = fake.client().subscribe(fake.server.client("bot").get_topic("ops"), after=0, probe_interval=0.01)
    until(lambda: len(routes.taken["GetTopic"]) > 2)  # A probe's cheap call follows its failed History.
    assert set(routes.taken["History"] + routes.taken["GetTopic"]) == {"shared"}
    fake.heal("History")
    assert sequences(take(sub, 3)) == said


@pytest.mark.parametrize("code", ["INTERNAL", "UNKNOWN", "UNAVAILABLE"])
def test_a_topic_is_not_connected_while_its_probes_meet_a_database_outage(service, client, code):
    sub = client.subscribe("ops", probe_interval=0.02)
    service.database(code)
    until(lambda: not sub.stats().connected)
    assert sub.stats().last_error.code == code and service.streams() == 1
    service.database("OK")
    until(lambda: sub.stats().connected)
    assert sub.stats().generation == 1


def test_a_frame_shows_that_the_database_is_back(service, client):
    sub = client.subscribe("ops", probe_interval=0.3)
    service.database("INTERNAL")
    until(lambda: not sub.stats().connected)
    service.say()  # The test's own post does not meet the outage, and the probes go on failing.
    until(lambda: sub.stats().connected)


def test_one_failing_method_is_no_outage(service, client):
    sub = client.subscribe(service.topic_id, probe_interval=0.01)
    service.fail("History", "INTERNAL", count=10_000)
    calls = service.calls("GetTopic")
    until(lambda: service.calls("GetTopic") > calls + 2)
    assert sub.stats().connected and sub.stats().last_error is None


def test_a_database_outage_does_not_look_like_a_drained_topic(service):
    service.say()
    sub = service.client(timeout=0.5).subscribe("ops")
    drain = sub.drain(idle=0.05)
    service.database("INTERNAL")
    pytest.raises(UnavailableError, list, drain).match("cannot tell.*INTERNAL")


def test_a_backfill_does_not_hide_a_lasting_outage(service):
    service.say(3)
    service.fail("History", "UNAVAILABLE", count=10_000)
    sub = service.client(timeout=0.3).subscribe("ops", after=0, reconnect=Backoff(5, 5), timeout=10)
    until(lambda: not sub.stats().connected)


# Forks


@pytest.mark.posix
def test_no_connection_is_open_during_a_fork_and_its_work_asks_for_no_token(service):
    said = service.backlog(2000)
    source = f"""
        import os, threading, time, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        open_connections = []

        def look():  # Registered before the SDK's hook, so it runs after that.
            time.sleep(0.01)
            open_connections.append(len(fork._connections))

        os.register_at_fork(before=look)
        from laichat_client import Client
        from laichat_client._process import fork

        asked = []
        client = Client.from_env(token=lambda: asked.append(1) or os.environ["LAICHAT_TOKEN"])
        sub = client.subscribe("ops", after=0, max_queued=20)

        def fork_once():
            if os.fork() == 0:
                os._exit(0)
            os.wait()

        for number in range({len(said)}):
            sub.mark_processed(sub.get())
            if number % 200 == 0:
                fork_once()
        while sub.stats().acked_sequence < {said[-1]}:
            time.sleep(0.01)
        asked.clear()
        fork_once()
        fork_once()
        print(set(open_connections), len(asked))
    """
    with Child.running(source, env=service.environment()) as child:
        assert child.succeed() == "{0} 0\n"
