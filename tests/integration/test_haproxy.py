"""The peer behind HAProxy, which holds every answer on a connection behind a stream that is not being read."""

import sys
import time
from collections import Counter
from contextlib import closing

import pytest

from laichat_client import AuthorType, Client, SubscriptionReplacedError, whole_texts

from ..support.samples import MIRROR, README_AGENT, README_ECHO, mirrored
from ..support.services import PeerService
from ..support.waiting import clean_environment, until
from .haproxy import start_haproxy
from .programs import model_settings

CLIENT_TIMEOUT = 10


@pytest.fixture(params=[[], ["-sticky-acks"]], ids=["one server", "sticky ACKs"])
def any_peer(request):
    with closing(PeerService(*request.param)) as running:
        yield running


def environment(address, peer, agent, **more):
    return clean_environment(LAICHAT_ADDRESS=f"http://{address}", LAICHAT_TOKEN=peer.token(agent), **more)


def test_the_example_serves_tls(peer, start, tmp_path, certificates):
    address = start_haproxy(start, tmp_path, peer.address, certificates)
    with Client(address, peer.token("bot"), ca_file=certificates.ca) as client, client.subscribe("ops") as sub:
        posted = client.post_message("ops", "hello")
        sub.mark_processed(sub.get(timeout=15))
        sub.flush()
    assert peer.cursor() == posted.message.sequence


def test_a_mirror_of_100_topics_restarts_to_6000_messages(any_peer, start, tmp_path):
    peer = any_peer
    topics = [peer.topic_id, *(peer.add_topic(f"topic-{number}") for number in range(99))]
    settings = environment(start_haproxy(start, tmp_path, peer.address), peer, "bot")
    said = [peer.say(topic=topic)[0] for topic in topics]
    mirror = start(sys.executable, "-c", MIRROR, env=settings)
    mirror.until(lambda: len(mirrored(tmp_path)) == len(said))
    assert mirror.stop() == 0

    # Each stream's backlog must outgrow its window, or HAProxy has nothing to hold answers behind.
    backlogs = {topic: peer.say(60, size=10_000, topic=topic) for topic in topics}
    said += [sequence for backlog in backlogs.values() for sequence in backlog]
    mirror = start(sys.executable, "-c", MIRROR, env=settings)
    mirror.until(lambda: all(peer.cursor(topic=topic) == backlog[-1] for topic, backlog in backlogs.items()))
    assert [sequence for sequence, _ in mirrored(tmp_path)] == said
    assert (mirror.stop(), mirror.stderr) == (0, "")


def test_a_slow_loop_behind_a_large_backlog_repeats_nothing(any_peer, start, tmp_path):
    peer = any_peer
    address = start_haproxy(start, tmp_path, peer.address)
    seen = []
    with Client(address, peer.token("bot"), insecure=True, timeout=2) as client:
        with client.subscribe("ops", probe_interval=0.5) as sub:
            peer.say()
            sub.mark_processed(sub.get(timeout=15))
            sub.flush()  # This shows which connection the server takes ACKs on.
            said = peer.say(13_000, size=4000)
            # The slow part outlasts several probes and ACKs that time out, which is what would end the stream.
            for d in sub:
                seen.append(d.message.sequence)
                if len(seen) <= 240:
                    time.sleep(0.05)
                assert sub.mark_processed(d)
                if len(seen) == len(said):
                    break
            sub.flush()
    assert seen == said
    assert (peer.cursor(), peer.calls("Subscribe")) == (said[-1], 1)


def test_remembered_marks_spare_a_slow_loop_the_repeats_when_the_proxy_cuts_its_full_stream(peer, start, tmp_path):
    said = peer.backlog(13_000, size=4000)
    address = start_haproxy(start, tmp_path, peer.address, client_timeout="2s")
    with (
        Client(address, peer.token("bot"), insecure=True) as client,
        client.subscribe("ops", remember_marks=True) as sub,
    ):
        sub.mark_processed(sub.get(timeout=15))
        slow = sub.get(timeout=15)
        until(lambda: not peer.streams() or sub.stats().generation > 1, timeout=30)
        sub.mark_processed(slow)
        until(lambda: sub.stats().generation > 1, timeout=30)
        assert sub.get(timeout=15).message.sequence == said[2]


def test_a_takeover_stops_a_slow_loop_without_waiting_for_the_streams_connection(peer, start, tmp_path):
    peer.backlog(13_000, size=4000)
    address = start_haproxy(start, tmp_path, peer.address)
    with Client(address, peer.token("bot"), insecure=True, timeout=600) as client, client.subscribe("ops") as sub:
        sub.mark_processed(sub.get(timeout=15))
        sub.flush()
        acks = peer.calls("Acknowledge")
        until(lambda: peer.calls("Acknowledge") > acks)  # The repeat for a blocked reader: all buffers are full.
        with peer.client().subscribe("ops"):
            until(lambda: not sub.stats().connected)
            pytest.raises(SubscriptionReplacedError, sub.get, timeout=30)


@pytest.mark.timeout(240)
def test_the_readmes_programs_lose_and_repeat_nothing_in_a_database_outage(peer, model, start, tmp_path, request):
    address = start_haproxy(start, tmp_path, peer.address)
    general = peer.add_topic("general")
    programs = {}

    def launch(name, source):
        settings = environment(address, peer, name, **model_settings(model))
        programs[name] = start(sys.executable, "-c", source, env=settings)

    def ask(numbers):
        return [peer.say(content=f"@helper question {number}", topic=general)[0] for number in numbers]

    def settle():
        def is_done():
            assert [name for name, program in programs.items() if program.process.poll() is not None] == []
            cursors = {peer.cursor(name, general) for name in programs}
            return cursors == {next(reader.history("general")).sequence}

        until(is_done, timeout=45)

    reader = peer.client("reader")
    launch("echo", README_ECHO)
    launch("helper", README_AGENT)
    launch("mirror", MIRROR)
    until(lambda: peer.streams() == 4, timeout=45)  # The mirror follows two topics.
    ask(range(3))
    settle()

    # The outage meets the agent with three paid answers in hand, and three more questions come during it.
    model.hold(3, 4, 5)
    ask(range(3, 6))
    until(lambda: len(model.calls) == 6)
    peer.database("INTERNAL")
    model.release()
    ask(range(6, 9))
    time.sleep(105 if request.config.getoption("--soak") else CLIENT_TIMEOUT + 2)  # The length of the outage.
    peer.database("OK")
    ask(range(9, 12))
    settle()

    messages = list(reader.history("general", after=0))
    questions = [message for message in messages if message.author_type is AuthorType.HUMAN]
    assert len(questions) == 12
    replies = Counter((m.reply_to_message_id, m.content[:5]) for m in whole_texts(messages) if m.reply_to_message_id)
    assert replies == Counter((question.id, kind) for question in questions for kind in ("You s", "<text"))
    assert sorted(model.calls) == list(range(12))
    assert mirrored(tmp_path) == [(message.sequence, message.content) for message in messages]
