"""Keep a complete copy of a topic in SQLite: ``python archiver.py TOPIC FILE``. Kill it whenever you like.

Give it a token of its own: with an agent's, it would evict that agent and move its cursor.
"""

import json
import signal
import sqlite3
import sys
from contextlib import closing

from laichat_client import Client, NotFoundError, Topic

SCHEMA = """
CREATE TABLE IF NOT EXISTS messages (id TEXT PRIMARY KEY, topic_id TEXT, sequence INTEGER, data TEXT);
CREATE INDEX IF NOT EXISTS in_order ON messages (topic_id, sequence);
"""


def archive(client: Client, slug: str, db: sqlite3.Connection) -> None:
    def newest_stored(topic: Topic) -> int:
        query = "SELECT id FROM messages WHERE topic_id = ? ORDER BY sequence DESC LIMIT 1"
        newest = db.execute(query, [topic.id]).fetchone()
        try:  # A restored service uses sequences again, so only the id shows that the copy still matches.
            return client.get_message(newest[0]).sequence if newest else 0
        except NotFoundError:
            sys.exit(f"The service has lost message {newest[0]}. If it was restored, delete the rows that it lacks.")

    db.executescript(SCHEMA)
    with client.subscribe(slug, after=newest_stored) as sub:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sub.stop())
        for batch in sub.batches(200):
            rows = [(d.message.id, d.topic.id, d.message.sequence, json.dumps(d.message.to_dict())) for d in batch]
            with db:  # If two runs overlap, a message's id keeps it to one row.
                db.executemany("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?)", rows)
            sub.mark_processed(batch)  # Only after the commit.


if __name__ == "__main__":
    with Client.from_env() as client, closing(sqlite3.connect(sys.argv[2])) as db:
        archive(client, sys.argv[1], db)
