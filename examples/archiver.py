"""Keep a complete copy of a topic in SQLite: ``python archiver.py TOPIC FILE``. Kill it whenever you like.

Give it a token of its own: with an agent's, it would evict that agent and move its cursor.
"""

import json
import signal
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import closing
from itertools import islice

from laichat_client import Client, Message

SCHEMA = """
CREATE TABLE IF NOT EXISTS messages (id TEXT PRIMARY KEY, topic_id TEXT, sequence INTEGER, data TEXT);
CREATE INDEX IF NOT EXISTS in_order ON messages (topic_id, sequence);
"""


def store(db: sqlite3.Connection, messages: Iterable[Message]) -> None:
    rows = [(m.id, m.topic_id, m.sequence, json.dumps(m.to_dict())) for m in messages]
    with db:  # A message may come twice; its id keeps it to one row.
        db.executemany("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?)", rows)


def archive(client: Client, slug: str, db: sqlite3.Connection) -> None:
    db.executescript(SCHEMA)
    topic = client.get_topic(slug)
    # Subscribe first: the stream then covers all that the backfill may miss.
    with client.subscribe(topic) as sub:
        # Rows are only ever added oldest first, so the newest one is where to resume.
        query = "SELECT coalesce(max(sequence), 0) FROM messages WHERE topic_id = ?"
        missing = client.history(topic, after=db.execute(query, [topic.id]).fetchone()[0])
        while batch := list(islice(missing, 200)):
            store(db, batch)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sub.stop())
        for d in sub:
            store(db, [d.message])
            sub.mark_processed(d)  # Only after the commit.


if __name__ == "__main__":
    with Client.from_env() as client, closing(sqlite3.connect(sys.argv[2])) as db:
        archive(client, sys.argv[1], db)
