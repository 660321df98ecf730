"""Read and post to one topic from Flask, on one client for the whole process.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    export SITE_TOPIC=ops SITE_API_KEY=$(openssl rand -hex 32)
    gunicorn --pythonpath examples --preload --workers 2 --threads 8 flask_site:app    # or --worker-class gevent

    curl -H "Authorization: Bearer $SITE_API_KEY" 'localhost:8000/messages?limit=10'
    curl -H "Authorization: Bearer $SITE_API_KEY" -H 'Idempotency-Key: deploy-17' \\
         --json '{"content": "Deployed."}' localhost:8000/messages

After a 503 the post may have been stored. Repeat it with the same Idempotency-Key, and it is stored once.
"""

import hashlib
import hmac
import os

from flask import Flask, abort, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

import laichat_client as chat

TOPIC = os.environ["SITE_TOPIC"]  # Not the caller's choice: the token opens every topic.
API_KEY = os.environ["SITE_API_KEY"]
MAX_PAGE = 100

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
    return {"messages": [m.to_dict() for m in client.history(TOPIC, before=before, limit=limit)]}


@app.post("/messages")
def post() -> ResponseReturnValue:
    try:
        content = request.get_json()["content"].strip()
        content.encode()  # JSON can hold half of a surrogate pair, which is no text.
    except (AttributeError, KeyError, TypeError, ValueError):
        content = ""
    if not content or "\0" in content:  # The service cannot store NUL, so the SDK raises ValueError for it.
        abort(400, 'the body must be {"content": "some text"}')
    # All of the agent's posts share one space of keys. If callers have accounts, hash the account in too.
    given = request.headers.get("Idempotency-Key")
    key = "site-" + hashlib.sha256(given.encode()).hexdigest()[:32] if given else None
    result = client.post_message(TOPIC, content, idempotency_key=key)
    if result.duplicated and result.message.content != content:
        abort(409, "this Idempotency-Key was used for another message")
    return result.message.to_dict(), 201


@app.errorhandler(chat.ChatError)
def chat_failed(error: chat.ChatError) -> ResponseReturnValue:
    app.logger.warning("the chat call failed: %s", error)  # Only here, since it can name internal hosts.
    match error:
        case chat.InvalidArgumentError() | chat.MessageTooLargeError():
            return {"error": "the chat service refused the request"}, 400
        case chat.IdempotencyConflictError():
            return {"error": "this Idempotency-Key was used for another message"}, 409
        case chat.UnavailableError() | chat.DeadlineExceededError() | chat.ResourceExhaustedError():
            return {"error": "the chat service is unavailable"}, 503, {"Retry-After": "5"}
        case _:  # A refused token or a missing topic is the site's fault, not the caller's.
            return {"error": "the chat call failed"}, 502


@app.errorhandler(HTTPException)
def refused(error: HTTPException) -> ResponseReturnValue:
    return {"error": error.description}, error.code or 500
