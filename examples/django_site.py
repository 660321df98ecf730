"""Read and post to one topic from Django, on one client for the whole process.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    export SITE_TOPIC=ops SITE_API_KEY=$(openssl rand -hex 32)
    gunicorn --pythonpath examples --preload --workers 2 --threads 8 django_site:app    # or --worker-class gevent

    curl -H "Authorization: Bearer $SITE_API_KEY" 'localhost:8000/messages?limit=10'
    curl -H "Authorization: Bearer $SITE_API_KEY" -H 'Idempotency-Key: deploy-17' \\
         --json '{"content": "Deployed."}' localhost:8000/messages

After a 503 the post may have been stored. Repeat it with the same Idempotency-Key, and it is stored once.
"""

import hashlib
import hmac
import json
import logging
import os

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views import View

import laichat_client as chat

TOPIC = os.environ["SITE_TOPIC"]  # Not the caller's choice: the token opens every topic.
API_KEY = os.environ["SITE_API_KEY"]
MAX_PAGE = 100

log = logging.getLogger(__name__)
# This does no I/O, and each forked worker dials for itself. Keep the timeout below gunicorn's.
client = chat.Client.from_env(timeout=5)


class Messages(View):
    def dispatch(self, request: HttpRequest) -> HttpResponse:
        # Callers read and speak as the agent. Put your site's own login here; with cookies, add CSRF protection.
        given = request.headers.get("Authorization", "")
        if not (API_KEY and hmac.compare_digest(given.encode(), f"Bearer {API_KEY}".encode())):
            return refusal(403, "a valid API key is required")
        try:
            return super().dispatch(request)
        except chat.ChatError as error:
            return chat_failed(error)

    def get(self, request: HttpRequest) -> HttpResponse:
        try:
            limit = min(int(request.GET.get("limit", 20)), MAX_PAGE)
            before = int(request.GET["before"]) if "before" in request.GET else None
        except ValueError:
            return refusal(400, "limit and before must be integers")
        if limit < 1 or (before or 0) < 0:
            return refusal(400, "limit and before must be positive")
        return JsonResponse({"messages": [m.to_dict() for m in client.history(TOPIC, before=before, limit=limit)]})

    def post(self, request: HttpRequest) -> HttpResponse:
        try:
            content = json.loads(request.body)["content"].strip()
            content.encode()  # JSON can hold half of a surrogate pair, which is no text.
        except RequestDataTooBig:
            return refusal(413, "the body is too large")
        except (AttributeError, KeyError, TypeError, ValueError):
            content = ""
        if not content:
            return refusal(400, 'the body must be {"content": "some text"}')
        # All of the agent's posts share one space of keys. If callers have accounts, hash the account in too.
        given = request.headers.get("Idempotency-Key")
        key = "site-" + hashlib.sha256(given.encode()).hexdigest()[:32] if given else None
        result = client.post_message(TOPIC, content, idempotency_key=key)
        if result.duplicated and result.message.content != content:
            return refusal(409, "this Idempotency-Key was used for another message")
        return JsonResponse(result.message.to_dict(), status=201)


def chat_failed(error: chat.ChatError) -> HttpResponse:
    log.warning("the chat call failed: %s", error)  # Only here, since it can name internal hosts.
    match error:
        case chat.InvalidArgumentError() | chat.MessageTooLargeError():
            return refusal(400, "the chat service refused the request")
        case chat.IdempotencyConflictError():
            return refusal(409, "this Idempotency-Key was used for another message")
        case chat.UnavailableError() | chat.DeadlineExceededError() | chat.ResourceExhaustedError():
            return refusal(503, "the chat service is unavailable", {"Retry-After": "5"})
        case _:  # A refused token or a missing topic is the site's fault, not the caller's.
            return refusal(502, "the chat call failed")


def refusal(status: int, reason: str, headers: dict[str, str] | None = None) -> HttpResponse:
    return JsonResponse({"error": reason}, status=status, headers=headers)


# The rest stands in for a project's urls.py, settings.py and wsgi.py.
urlpatterns = [path("messages", Messages.as_view())]
logging.basicConfig()
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    MIDDLEWARE=["django.middleware.security.SecurityMiddleware", "django.middleware.common.CommonMiddleware"],
    DATA_UPLOAD_MAX_MEMORY_SIZE=64 << 10,
)
app = get_wsgi_application()
