"""Run a tool call only after the asker's yes, at most once, and exactly as it was shown: ``python approval.py TOPIC``.

    #1 Alice:                @helper restart web-1
    #2 helper (reply to #1): May I run this? Reply with yes or no.
                             restart {'host': 'web-1'}
    #3 Alice (reply to #2):  yes
    #4 helper (reply to #3): Done: web-1 is up again.

The yes must be a reply, so that it is clear what it approves. In the sandbox, type ``:reply 2 yes``.

No handler waits for the person, so the agent can be deployed or killed at any point. Keep approvals.sqlite on a
disk that outlives the process. Whoever asks may approve. If only some people may, check ``author_id`` in ``propose``.
"""

import json
import logging
import re
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from laichat_client import Agent, AuthorType, Client, Delivery

DATABASE = "approvals.sqlite"
WORDS = {"yes": True, "y": True, "да": True, "no": False, "n": False, "нет": False}
LIFETIME = 3600  # Seconds. What was right an hour ago may not be right now.
LONGEST_CALL = 2000  # The person must see the whole call in one message.
LONGEST_RESULT = 20_000  # A tool may return a whole log.
DEEPEST_REQUEST = 18  # A chain ends at 20, and the proposal and the yes each take a level.

TOOLS: dict[str, Callable[..., str]] = {"restart": lambda host: f"{host} is up again."}  # Put your tools here.


def choose_call(d: Delivery) -> tuple[str, dict[str, Any]]:
    """Return a tool's name, or "" for none, and its arguments. Put your model here, and give it d.chat_messages()."""
    found = re.search(r"restart (\S+)", d.message.content)
    return ("restart", {"host": found[1]}) if found else ("", {})


def sql(statement: str, *values: object) -> Any:
    """Run and commit one statement, and return its first row."""
    with closing(sqlite3.connect(DATABASE)) as db, db:
        return next(iter(db.execute(statement, values).fetchall()), None)


def ask(d: Delivery, call_id: str, text: str) -> None:
    """Post a text whose replies are about this call."""
    post = d.reply(text).message
    if post.content == text:  # Otherwise an earlier run has replied, and may have shown another call.
        sql("INSERT OR IGNORE INTO posts VALUES (?, ?)", post.id, call_id)


def propose(d: Delivery) -> None:
    request = d.message
    if not sql("SELECT 1 FROM calls WHERE id = ?", request.id):  # A replay does not ask the model again.
        row = (request.id, json.dumps(choose_call(d)), request.author_id, time.time() + LIFETIME)
        sql("INSERT OR IGNORE INTO calls VALUES (?, ?, ?, ?, NULL)", *row)
    name, arguments = json.loads(sql("SELECT call FROM calls WHERE id = ?", request.id)[0])
    shown = f"{name} {arguments!r}"  # repr() spells out line breaks and invisible characters.
    if name not in TOOLS:
        d.reply("I have no tool for that.")
    elif len(shown) > LONGEST_CALL:
        d.reply("That call is too long to show, so I will not run it.")
    elif request.reply_depth > DEEPEST_REQUEST:
        d.reply("This thread is too deep for an approval. Please ask in a new one.")
    else:
        ask(d, request.id, f"May I run this? Reply with yes or no.\n```\n{shown}\n```")


def decide(d: Delivery, call_id: str) -> None:
    call, asker = sql("SELECT call, asker FROM calls WHERE id = ?", call_id)
    approved = WORDS.get(re.sub(r"^\s*@\S+", "", d.message.content).strip().rstrip(".!").casefold())
    if d.message.author_id != asker:
        return ask(d, call_id, "Only the person who asked can decide.")
    if approved is None:
        return ask(d, call_id, "Please reply with just yes or no. For another call, mention me in a new message.")

    # Only one UPDATE can find the outcome empty. If the process dies during the call, this outcome stays.
    outcome = "I began the call, but have no result. Check whether it ran." if approved else "I will not run it."
    claim = "UPDATE calls SET outcome = ? WHERE id = ? AND outcome IS NULL AND expires > ? RETURNING id"
    if not sql(claim, outcome, call_id, time.time()):
        (earlier,) = sql("SELECT outcome FROM calls WHERE id = ?", call_id)
        outcome = f"This was decided before. {earlier}" if earlier else "This has expired. Please ask again."
    elif approved:
        outcome = run(*json.loads(call))
        sql("UPDATE calls SET outcome = ? WHERE id = ?", outcome, call_id)
    d.reply(outcome)


def run(name: str, arguments: dict[str, Any]) -> str:
    try:
        result = str(TOOLS[name](**arguments))
    except Exception:  # It may have half worked, so a person must decide what comes next.
        logging.exception("the call of %s failed", name)
        return "The call failed. Check what it did, and ask again if you want another try."
    return "Done: " + result[:LONGEST_RESULT].encode(errors="replace").decode()  # SQLite refuses half an emoji.


def build_agent(client: Client, topic: str) -> Agent:
    sql("CREATE TABLE IF NOT EXISTS calls (id TEXT PRIMARY KEY, call TEXT, asker TEXT, expires REAL, outcome TEXT)")
    sql("CREATE TABLE IF NOT EXISTS posts (id TEXT PRIMARY KEY, call_id TEXT)")
    # A conversation's messages take turns, so even the quickest yes finds its proposal in the table.
    agent = Agent(client, topics=[topic], workers=8)

    # No skip_answered: after a kill between a post and its INSERT, the handler must run again.
    @agent.on_message(to_me=True, when=lambda d: d.message.author_type is AuthorType.HUMAN)
    def handle(d: Delivery) -> None:
        if post := sql("SELECT call_id FROM posts WHERE id = ?", d.message.reply_to_message_id):
            decide(d, post[0])
        else:
            propose(d)

    return agent


if __name__ == "__main__":
    with Client.from_env() as client:
        build_agent(client, sys.argv[1]).run()
