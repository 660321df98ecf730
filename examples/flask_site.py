"""Read and post to one topic from Flask, on one client for the whole process.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    export SITE_TOPIC=ops SITE_API_KEY=$(openssl rand -hex 32)
    gunicorn --pythonpath examples --preload --workers 2 --threads 8 flask_site:app    # or --worker-class gevent

    curl -H "Authorization: Bearer $SITE_API_KEY" 'localhost:8000/messages?limit=10'
    curl -H "Authorization: Bearer $SITE_API_KEY" -H 'Idempotency-Key: deploy-17' \\
         --json '{"content": "Deployed."}' localhost:8000/messages

A page has whole texts, newest first. For the next page, pass its "before", until that is null.
After a 503 the post may have been stored. Send the same text with the same Idempotency-Key, and it is stored once.
"""

import hashlib
import hmac
import json
import os

from flask import Flask, abort, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

import laichat_client as chat

TOPIC = os.environ["SITE_TOPIC"]  # Not the caller's choice: the token opens every topic.
API_KEY = os.environ["SITE_API_KEY"]
MAX_PAGE = 100
LOOK_BACK = 100  # A long text may begin before the page on which it ends.

# This does no I/O, and each forked worker dials for itself. Keep the timeout below gunicorn's.
client = chat.Client.from_env(timeout=5)
app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 64 << 10


@app.before_request
def require_api_key() -> None:
    """Callers read and speak as the agent. Put your site's own login here."""
    given = request.headers.get("Authorization", "")
    if not (API_KEY and hmac.compare_digest(given.encode(), f"Bearer {API_KEY}".encode())):
        abort(403, "a valid API key is required")


@app.get("/messages")
def history() -> ResponseReturnValue:
    try:
        limit = min(int(request.args.get("limit", 20)), MAX_PAGE)
        before = int(request.args["before"]) if "before" in request.args else None
    except ValueError:
        abort(400, "limit and before must be integers")
    if limit < 1 or (before or 0) < 0:
        abort(400, "limit and before must be positive")
    stored = list(client.history(TOPIC, before=before, limit=limit + LOOK_BACK))
    start = stored[limit - 1].sequence if len(stored) > limit else 0
    texts = [text.to_dict() for text in chat.whole_texts(reversed(stored)) if text.sequence >= start]
    return {"messages": texts[::-1], "before": start or None}


@app.post("/messages")
def post() -> ResponseReturnValue:
    try:
        content = request.get_json()["content"].strip()
    except (AttributeError, KeyError, TypeError):
        content = ""
    if not content:
        abort(400, 'the body must be {"content": "some text"}')
    # All of the agent's posts share one space of keys. If callers have accounts, hash the account in too.
    given = request.headers.get("Idempotency-Key")
    key = "site-" + hashlib.sha256(json.dumps([given, content]).encode()).hexdigest()[:32] if given else None
    return client.post_message(TOPIC, content, idempotency_key=key, split=True).message.to_dict(), 201


@app.errorhandler(chat.ChatError)
def chat_failed(error: chat.ChatError) -> ResponseReturnValue:
    app.logger.warning("the chat call failed: %s", error)  # Only here, since it can name internal hosts.
    match error:
        case chat.InvalidArgumentError() | chat.MessageTooLargeError():
            return {"error": "the chat service refused the request"}, 400
        case chat.UnavailableError() | chat.DeadlineExceededError() | chat.ResourceExhaustedError():
            return {"error": "the chat service is unavailable"}, 503, {"Retry-After": "5"}
        case _:  # A refused token or a missing topic is the site's fault, not the caller's.
            return {"error": "the chat call failed"}, 502


@app.errorhandler(HTTPException)
def refused(error: HTTPException) -> ResponseReturnValue:
    return {"error": error.description}, error.code or 500
