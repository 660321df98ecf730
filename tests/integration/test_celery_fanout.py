import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
import redis

from laichat_client import AuthorType

from ..support.services import FakeService
from ..support.waiting import until
from .programs import EXAMPLES, ask, assert_all_answered_once, free_port, installed

POST = "AgentPostMessage"
POOL_SIZE = 2

# The worker imports this beside the example. It takes over the task's name.
CONSULTING_TASK = """
from celery_fanout import Message, app, client

app.tasks.unregister("fanout.answer")

@app.task(name="fanout.answer")
def consult(data):
    message = Message.from_dict(data)
    story = " / ".join(f"{author.name}: {earlier.content}" for earlier, author in client.get_context(message))
    question = client.reply(message, story, step="consult")
    client.reply(message, client.wait_for_reply(question, timeout=30).content)
"""


class Cluster:
    def __init__(self, fake, start):
        self._fake, self._start = fake, start
        port = free_port()
        server = start(installed("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "")
        server.wait_for_log("Ready to accept connections")
        self._url = f"redis://127.0.0.1:{port}"

    def worker(self, *options):
        worker = self._start(
            *(sys.executable, "-m", "celery", "--app=celery_fanout", "worker"),
            *("--pool=prefork", f"--concurrency={POOL_SIZE}", "--loglevel=INFO", "--without-mingle", *options),
            env=self._fake.environment(REDIS_URL=self._url, PYTHONPATH=EXAMPLES),
        )
        worker.wait_for_log(" ready.")
        return worker

    def subscriber(self, patience=60):
        environment = self._fake.environment(REDIS_URL=self._url, FANOUT_PATIENCE=patience)
        subscriber = self._start(sys.executable, EXAMPLES / "celery_fanout.py", "ops", env=environment)
        subscriber.wait_for_log("listening")
        return subscriber

    def redis(self):
        return redis.Redis.from_url(self._url)

    def queued_messages(self):
        with self.redis() as broker:
            tasks = map(json.loads, broker.lrange("celery", 0, -1))
        return [json.loads(base64.b64decode(task["body"]))[0][0] for task in tasks]


@pytest.fixture
def cluster(fake, start):
    return Cluster(fake, start)


def ask_and_hold_the_tasks(fake, worker):
    """Until ``heal``, each pool process has stored a reply, does not know it, and retries."""
    fake.fail(POST, "UNAVAILABLE", count=10_000, after_commit=True)
    questions = ask(fake.server, 10)
    worker.until(lambda: len(fake.server.messages("ops")) == len(questions) + POOL_SIZE)
    assert fake.cursor() < questions[0].sequence


def pool_processes(worker):
    pid = worker.process.pid
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        return list(map(int, children.read().split()))


def test_a_killed_pool_process_loses_nothing_and_doubles_no_reply(cluster, fake):
    worker, subscriber = cluster.worker(), cluster.subscriber(patience=3)
    ask_and_hold_the_tasks(fake, worker)
    os.kill(pool_processes(worker)[0], signal.SIGKILL)
    fake.heal(POST)
    assert_all_answered_once(fake.server)
    assert "overdue" in subscriber.stderr


def test_a_killed_worker_loses_nothing_and_doubles_no_reply(cluster, fake):
    worker, subscriber = cluster.worker(), cluster.subscriber(patience=4)
    ask_and_hold_the_tasks(fake, worker)
    worker.kill()
    fake.heal(POST)
    cluster.worker()
    assert_all_answered_once(fake.server)
    assert "overdue" in subscriber.stderr


def test_a_killed_subscriber_loses_nothing_and_doubles_no_reply(cluster, fake):
    worker, subscriber = cluster.worker(), cluster.subscriber()
    ask_and_hold_the_tasks(fake, worker)
    subscriber.kill()
    assert fake.cursor() == 0
    fake.heal(POST)
    ask(fake.server, 50)
    successor = cluster.subscriber()
    assert_all_answered_once(fake.server)
    assert successor.stop() == 0


def test_finished_tasks_leave_no_subscription_and_no_result_in_redis(cluster, fake):
    cluster.worker()
    cluster.subscriber()
    ask(fake.server, 100)
    assert_all_answered_once(fake.server)
    with cluster.redis() as broker:
        assert "cmdstat_subscribe" not in broker.info("commandstats")
        until(lambda: not broker.keys("celery-task-meta-*"))


def test_a_long_echo_comes_in_parts_and_one_that_needs_too_many_becomes_an_apology(start):
    with closing(FakeService(max_content=4000)) as fake:
        cluster = Cluster(fake, start)
        cluster.worker()
        cluster.subscriber()
        for size, answer in [(9000, "You said: " + "x" * 9000), (630_000, "Sorry, I cannot repeat that.")]:
            paste = fake.server.say("ops", "x" * size)
            assert fake.server.wait_for_reply(paste, timeout=30).content == answer
            fake.server.wait_until_processed("bot", paste, timeout=15)


def test_another_agents_parts_and_notes_start_no_task(cluster, fake):
    cluster.subscriber()
    head = fake.server.say("ops", "⟦1/…⟧\nHalf", author="dba", author_type=AuthorType.AGENT)
    for content in ("⟦⏳⟧ Thinking", "⟦2/2⟧\nand half"):
        last = fake.server.say("ops", content, author="dba", author_type=AuthorType.AGENT, reply_to=head)
    fake.server.wait_until_processed("bot", last, timeout=15)
    assert cluster.queued_messages() == []


def test_a_reconnect_sends_no_running_task_again(cluster, fake):
    worker, subscriber = cluster.worker(), cluster.subscriber()
    ask_and_hold_the_tasks(fake, worker)
    fake.end_streams()
    subscriber.until(lambda: fake.calls("Subscribe") == 2)
    fake.heal(POST)
    assert_all_answered_once(fake.server)
    assert worker.stderr.count("] received") == 10


def test_a_task_that_keeps_failing_holds_the_cursor_and_is_named(cluster, fake):
    cluster.worker()
    subscriber = cluster.subscriber(patience=0.5)
    fake.fail(POST, "PERMISSION_DENIED", count=10_000)
    [question] = ask(fake.server)
    assert subscriber.process.wait(30) == 1
    assert "in state FAILURE" in subscriber.stderr
    assert f"giving up on message {question.id}" in subscriber.stderr
    assert fake.cursor() < question.sequence

    fake.heal(POST)
    cluster.subscriber()
    assert_all_answered_once(fake.server)


def test_an_outage_uses_up_no_attempts(cluster, fake):
    worker, subscriber = cluster.worker(), cluster.subscriber(patience=1)
    ask_and_hold_the_tasks(fake, worker)
    fake.down()
    with pytest.raises(subprocess.TimeoutExpired):
        subscriber.process.wait(7)  # Five attempts would take five seconds.
    fake.heal(POST)
    fake.up()
    assert_all_answered_once(fake.server)


def test_without_workers_a_bounded_number_of_messages_is_sent_before_giving_up(cluster, fake):
    subscriber = cluster.subscriber(patience=0.2)
    questions = ask(fake.server, 200)
    assert subscriber.process.wait(30) == 1
    assert f"giving up on message {questions[0].id}" in subscriber.stderr
    assert {data["id"]: data for data in cluster.queued_messages()} == {m.id: m.to_dict() for m in questions[:32]}
    assert fake.cursor() == 0


def test_a_task_can_read_the_context_and_wait_for_a_reply(cluster, fake, tmp_path):
    (tmp_path / "consulting.py").write_text(CONSULTING_TASK)
    root = fake.server.say("ops", "The disk is full.", author="Alice")
    cluster.worker("--include=consulting")
    cluster.subscriber()
    message = fake.server.say("ops", "Which one?", author="Bob", reply_to=root)
    question = fake.server.wait_for_reply(message, timeout=15)
    assert question.content == "Alice: The disk is full. / Bob: Which one?"

    polls = fake.calls("History")
    until(lambda: fake.calls("History") > polls)
    fake.client("dba").reply(question, "The second.")
    fake.server.wait_until_processed("bot", message, timeout=15)
    replies = [m.content for m in fake.server.messages("ops") if m.reply_to_message_id == message.id]
    assert replies == [question.content, "The second."]
    assert fake.calls("Subscribe") == 1, "the worker must not evict the subscriber"
