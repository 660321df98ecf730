import json
import sqlite3
from contextlib import closing, suppress

from laichat_client import Message

from .support.waiting import ROOT, Child, until

EXAMPLES = ROOT / "examples"


def test_the_archiver_has_no_gap_and_no_duplicate_across_kills(service, client, tmp_path):
    def rows(query):
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(tmp_path / "chat.db")) as db:
            return [value for (value,) in db.execute(f"SELECT {query} FROM messages ORDER BY sequence")]
        return []

    def archiver():
        return Child(EXAMPLES / "archiver.py", "ops", tmp_path / "chat.db", env=service.environment())

    said = service.say(1) + service.say(1500, gap=1)
    service.delay("History", 0.05)
    for enough in (200, 800, 1530, 1560):  # Two kills during the backfill, two while it follows.
        with archiver():
            until(lambda enough=enough: said.extend(service.say()) or len(rows("id")) >= enough, timeout=60)
    with archiver() as child:
        said += service.say()
        until(lambda: service.cursor() == said[-1], timeout=60)
        child.process.terminate()
        child.succeed()
    assert [Message.from_dict(json.loads(data)) for data in rows("data")] == list(client.history("ops", after=0))


def test_the_archiver_marks_only_what_it_stored(service, tmp_path):
    with Child(EXAMPLES / "archiver.py", "ops", tmp_path / "chat.db", env=service.environment()) as child:
        until(lambda: service.streams())
        (stored,) = service.say()
        until(lambda: service.cursor() == stored)
        with closing(sqlite3.connect(tmp_path / "chat.db")) as db:
            db.execute("DROP TABLE messages")
        service.say()
        status, _, errors = child.finish()
    assert (status, "no such table" in errors) == (1, True)
    assert service.cursor() == stored


def test_the_archiver_refuses_a_restored_service_whose_topic_has_grown_again(service, tmp_path):
    def archiver():
        return Child(EXAMPLES / "archiver.py", "ops", tmp_path / "chat.db", env=service.environment())

    with archiver():
        until(lambda: service.streams())
        said = service.say(5)
        until(lambda: service.cursor() == said[-1])
    service.restore(said[1])
    service.say(6)
    with archiver() as child:
        status, _, errors = child.finish(timeout=30)
    assert (status, "The service has lost message" in errors) == (1, True)
    assert service.cursor() <= said[1]
