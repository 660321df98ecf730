"""The manual's mirror through kills, a failing store and a restore of the service."""

import sqlite3
from contextlib import closing

import pytest

from ..support.samples import MIRROR, mirrored
from ..support.waiting import Child, until


@pytest.fixture
def mirror(service, tmp_path):
    return lambda: Child("-c", MIRROR, env=service.environment(), cwd=tmp_path)


def rows(folder):
    return mirrored(folder, "sequence, id, content")


def test_the_mirror_has_no_gap_and_no_duplicate_across_kills(service, client, mirror, tmp_path):
    said = service.say(1) + service.say(1500, gap=1)
    service.delay("History", 0.05)
    for enough in (200, 800, 1530):  # Kills during the backfill, and one after it.
        with mirror():
            until(lambda enough=enough: said.extend(service.say()) or len(rows(tmp_path)) >= enough, timeout=60)
    with mirror():
        said += service.say()
        until(lambda: service.cursor() == said[-1], timeout=60)
    assert rows(tmp_path) == [(m.sequence, m.id, m.content) for m in client.history("ops", after=0)]


def test_the_mirror_marks_only_what_it_stored(service, mirror, tmp_path):
    with mirror() as child:
        until(lambda: service.streams())
        (stored,) = service.say()
        until(lambda: service.cursor() == stored)
        with closing(sqlite3.connect(tmp_path / "chat.db")) as db:
            db.execute("DROP TABLE chat")
        service.say()
        status, _, errors = child.finish()
    assert (status, "no such table" in errors) == (1, True)
    assert service.cursor() == stored


def test_the_mirror_keeps_refusing_a_restored_service_whose_topic_has_grown_again(service, mirror, tmp_path):
    with mirror():
        until(lambda: service.streams())
        said = service.say(5)
        until(lambda: service.cursor() == said[-1])
    before = rows(tmp_path)
    service.restore(said[1])
    service.say(6)
    for _ in range(2):
        with mirror() as child:
            status, _, errors = child.finish(timeout=30)
        assert (status, "NotFoundError" in errors) == (1, True)
    assert (rows(tmp_path), service.cursor() <= said[1]) == (before, True)
