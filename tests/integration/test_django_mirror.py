import re
import signal
from collections import Counter
from contextlib import contextmanager

import pytest

from ..support.waiting import clean_environment
from .django_project import MANAGE, PROJECT, Database, migrated_postgres
from .programs import ask


@pytest.fixture(scope="module")
def postgres():
    with migrated_postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    return Database(postgres)


@pytest.fixture
def manage(fake, database, start):
    return lambda command: start(*MANAGE, command, env=fake.environment(**database.environment))


def assert_mirrored(mirror, fake, database, topics=("ops",)):
    said = sorted((m.sequence, slug, m.id, m.content) for slug in topics for m in fake.server.messages(slug))
    mirror.until(lambda: database.count() >= len(said))
    assert database.execute("SELECT sequence, topic, id::text, data->>'content' FROM mirror_message ORDER BY 1") == said


@contextmanager
def insert_held_up(mirror, fake, database):
    """Inside, the mirror is in the middle of a batch that it cannot commit."""
    blocker = database.connect()
    try:
        blocker.execute("BEGIN; LOCK mirror_message IN SHARE MODE")
        first = ask(fake.server, 700)[0]
        mirror.until(lambda: database.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        yield
        assert fake.cursor() < first.sequence
    finally:
        blocker.close()


@pytest.mark.parametrize("command", [["makemigrations", "--check"], ["test", PROJECT]], ids=["migrations", "tests"])
def test_djangos_own_checks_pass_without_chat_settings(database, start, command):
    program = start(*MANAGE, *command, env=clean_environment(**database.environment))
    assert program.process.wait(90) == 0
    assert re.search(r"No changes detected|Ran [1-9]\d* tests", program.stdout + program.stderr)


def test_one_process_stores_every_message_through_outages_and_a_new_topic(manage, fake, database, postgres):
    ask(fake.server, 1200)
    mirror = manage("mirror")
    assert_mirrored(mirror, fake, database)

    with insert_held_up(mirror, fake, database):
        postgres.stop()
        mirror.wait_for_log("starting again", count=2)
    postgres.start()
    assert_mirrored(mirror, fake, database)

    connections = fake.connections()
    fake.down()
    ask(fake.server, 300)
    mirror.until(lambda: fake.connections() > connections)
    fake.add_topic("new")
    fake.say(30, topic="new")
    fake.up()
    assert_mirrored(mirror, fake, database, ["ops", "new"])

    last = fake.say()[0]
    mirror.until(lambda: fake.cursor() == last)
    assert mirror.stop() == 0
    assert "Traceback" not in mirror.stderr


@pytest.mark.parametrize("signum, status", [(signal.SIGTERM, 0), (signal.SIGKILL, -9)], ids=["SIGTERM", "SIGKILL"])
def test_a_signal_in_the_middle_of_a_batch_loses_nothing(manage, fake, database, signum, status):
    mirror = manage("mirror")
    mirror.wait_for_log("mirroring")
    with insert_held_up(mirror, fake, database):
        mirror.process.send_signal(signum)
    assert mirror.process.wait(15) == status
    assert database.count() < 700
    fake.add_topic("new")  # The server keeps no cursor for this one.
    fake.say(30, topic="new")
    assert_mirrored(manage("mirror"), fake, database, ["ops", "new"])


def test_a_batch_that_cannot_be_stored_ends_the_mirror_and_is_not_marked(manage, fake, database):
    database.execute("ALTER TABLE mirror_message ADD CHECK (data->>'content' <> 'poison')")
    mirror = manage("mirror")
    mirror.wait_for_log("mirroring")
    fake.say(content="poison")
    assert mirror.process.wait(15) == 1
    assert "IntegrityError" in mirror.stderr
    assert fake.cursor() == 0


def test_the_mirror_refuses_a_restored_service_whose_topic_has_grown_again(manage, fake, database):
    said = fake.say(5)
    mirror = manage("mirror")
    assert_mirrored(mirror, fake, database)
    mirror.kill()
    fake.restore(said[1])
    fake.say(6)
    mirror = manage("mirror")
    assert mirror.process.wait(30) == 1
    assert "The service has lost message" in mirror.stderr
    assert database.count() == 5


def test_the_mirror_waits_for_the_chat_and_the_database_and_can_be_stopped_meanwhile(manage, fake, postgres):
    postgres.stop()
    fake.down()
    mirror = manage("mirror")
    mirror.wait_for_log("UNAVAILABLE")
    fake.up()
    mirror.wait_for_log("connection failed")
    assert mirror.stop(timeout=5) == 0


def test_the_orm_agent_stores_everything_through_a_database_restart(manage, fake, database, postgres):
    def say_todos(numbers):
        return [fake.server.say("ops", f"/todo task {number}") for number in numbers]

    def most_failures_of_one_message():
        return max(Counter(re.findall(r"(<Delivery .*?>)", agent.stderr)).values(), default=0)

    fake.server.rewind("bot", "ops")
    agent = manage("todos")
    todos = say_todos(range(15))
    agent.until(lambda: fake.cursor() >= todos[-1].sequence)

    # The restart breaks connections that are in use, and lasts for more than a message's three attempts.
    blocker = database.connect()
    try:
        blocker.execute("BEGIN; LOCK mirror_todo")
        todos += say_todos(range(15, 30))
        agent.until(lambda: database.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        postgres.stop()
    finally:
        blocker.close()
    agent.until(lambda: most_failures_of_one_message() > 3 or "on_error" in agent.stderr)
    postgres.start()
    todos += say_todos(range(30, 45))
    agent.until(lambda: fake.cursor() >= todos[-1].sequence)

    rows = database.execute("SELECT message_id::text, text, id FROM mirror_todo")
    assert sorted(row[:2] for row in rows) == sorted((m.id, m.content.removeprefix("/todo ")) for m in todos)
    replies = [(m.reply_to_message_id, m.content) for m in fake.server.messages("ops") if m.reply_to_message_id]
    assert sorted(replies) == sorted((message_id, f"Noted as number {number}.") for message_id, _, number in rows)

    # What is the message's own fault still reaches on_error.
    database.execute("ALTER TABLE mirror_todo ALTER text TYPE varchar(20)")
    paste = fake.server.say("ops", "/todo " + "x" * 630_000)
    assert fake.server.wait_for_reply(paste, timeout=15).content == "I could not note that."

    # What is not stops the agent, and the message waits.
    database.execute("DROP TABLE mirror_todo")
    innocent = fake.server.say("ops", "/todo task")
    assert agent.process.wait(30) == 1
    assert fake.server.messages("ops")[-1] == innocent
    assert fake.cursor() < innocent.sequence


ASYNC_AGENT = """
from asgiref.sync import sync_to_async
from django.db import OperationalError, close_old_connections
from laichat_client import Agent, Client
from mirror.models import Todo

agent = Agent(Client.from_env(), ["ops"], retry_on=(OperationalError,))

@agent.on_message()
async def note(d):
    await sync_to_async(close_old_connections)()
    await Todo.objects.aget_or_create(message_id=d.message.id)

agent.run()
"""


def test_an_async_handler_recovers_from_a_database_restart_as_the_manual_says(start, fake, database, postgres):
    fake.server.rewind("bot", "ops")
    environment = fake.environment(**database.environment)
    agent = start(*MANAGE, "shell", "--command", f"exec({ASYNC_AGENT!r}, {{}})", env=environment)
    for _ in range(2):
        (sequence,) = fake.say()
        agent.until(lambda sequence=sequence: fake.cursor() == sequence)
        postgres.restart()
    assert database.count("mirror_todo") == 2
