import http.client
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support.waiting import until
from .programs import EXAMPLES, ask

API_KEY = "key-of-the-site"
POST = "AgentPostMessage"
GEVENT = ["--worker-class=gevent"]
THREADS = ["--threads=8"]
PRELOAD = ["--preload"]
USED_IN_MASTER = ["--preload", "--config=use_in_master.py"]

HOOKS = """
import sys

def when_ready(arbiter):
    site = sys.modules[arbiter.app.app_uri.partition(":")[0]]
    site.client.list_topics()
"""


class Site:
    def __init__(self, module, fake, start):
        self._module, self._fake, self._start = module, fake, start

    def serve(self, options, workers=2):
        # Requests wait in the listener's backlog until a worker is up.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            self.gunicorn = self._start(
                *(sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", "--no-control-socket"),
                *(f"--pythonpath={EXAMPLES}", f"--workers={workers}", *options, f"{self._module}:app"),
                env=self._fake.environment(SITE_TOPIC="ops", SITE_API_KEY=API_KEY),
                pass_fds=[listener.fileno()],
            )
        assert self.get("?limit=1")[0] == 200

    def get(self, query="", api_key=API_KEY):
        return self.request("GET", query, None, api_key)

    def post(self, content, key=None, api_key=API_KEY):
        return self.request("POST", "", json.dumps({"content": content}), api_key, key)

    def request(self, method, query, body, api_key=API_KEY, key=None):
        headers = {"Authorization": api_key and f"Bearer {api_key}", "Idempotency-Key": key}
        headers = {"Content-Type": "application/json", **{name: value for name, value in headers.items() if value}}
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request(method, f"/messages{query}", body, headers)
            with connection.getresponse() as response:
                return response.status, json.load(response)
        finally:
            connection.close()

    def assert_stops_cleanly(self, timeout=15):
        assert self.gunicorn.stop(timeout=timeout) == 0
        log = self.gunicorn.stderr
        assert [line for line in log.splitlines() if "[INFO]" not in line] == []


@pytest.fixture(params=["django_site", "flask_site"])
def site(request, fake, start, tmp_path):
    (tmp_path / "use_in_master.py").write_text(HOOKS)
    return Site(request.param, fake, start)


def stored(fake):
    return sorted(m.content for m in fake.server.messages("ops"))


@pytest.mark.parametrize(
    "options",
    [PRELOAD, USED_IN_MASTER, THREADS, THREADS + USED_IN_MASTER, GEVENT, GEVENT + PRELOAD, GEVENT + USED_IN_MASTER],
    ids=["preload", "used", "threads", "threads-used", "gevent", "gevent-preload", "gevent-used"],
)
def test_no_post_is_lost_or_doubled_under_lost_replies_and_resets(site, fake, options):
    site.serve(options)
    assert fake.calls("ListTopics") == ("--config=use_in_master.py" in options)
    contents = [f"post {number:02}" for number in range(60)]

    def visit(number):
        if number % 5 == 0:
            fake.fail(POST, "UNAVAILABLE", after_commit=True)
        if number % 20 == 12:
            fake.reset()
        # Half of the callers rely on the SDK's own key. The others bring one, and send their post twice.
        key = f"key-{number}" if number % 2 else None
        status, message = site.post(contents[number], key)
        assert (status, message.get("content")) == (201, contents[number])
        if key:
            assert site.post(contents[number], key) == (201, message)
        assert site.get(f"?limit=1&before={message['sequence'] + 1}") == (200, {"messages": [message]})

    with ThreadPoolExecutor(12) as callers:
        list(callers.map(visit, range(len(contents))))
    assert stored(fake) == contents
    assert fake.calls(POST) > 90, "the faults caused no retry"
    site.assert_stops_cleanly()


@pytest.mark.parametrize("options", [[], PRELOAD, USED_IN_MASTER], ids=["plain", "preload", "used"])
def test_slow_calls_overlap_in_one_gevent_worker(site, fake, options):
    site.serve(GEVENT + options, workers=1)
    contents = [f"post {number:02}" for number in range(40)]
    fake.delay(POST, 60)
    with ThreadPoolExecutor(len(contents)) as callers:
        posts = [callers.submit(site.post, content) for content in contents]
        until(lambda: fake.calls(POST) >= len(contents))
        assert site.get() == (200, {"messages": []})
        assert not any(post.done() for post in posts)
        fake.heal(POST)
        fake.reset()  # Ends the held calls, so that they are retried.
        assert [post.result()[0] for post in posts] == [201] * len(contents)
    assert stored(fake) == contents
    site.assert_stops_cleanly()


def test_workers_exit_when_the_master_was_patched_by_gevent_and_used_the_client(site, tmp_path):
    (tmp_path / "use_in_master.py").write_text("import gevent.monkey\ngevent.monkey.patch_all()\n" + HOOKS)
    site.serve(GEVENT + USED_IN_MASTER)
    assert site.post("hello")[0] == 201
    site.assert_stops_cleanly(timeout=6)


def test_bad_requests_are_refused_and_post_nothing(site, fake):
    site.serve(THREADS, workers=1)
    for api_key in (None, "wrong", "clé"):
        assert site.get(api_key=api_key)[0] == site.post("hello", api_key=api_key)[0] == 403
    for query in ("?limit=many", "?limit=0", "?limit=-1", "?before=-1", "?before="):
        assert site.get(query)[0] == 400, query
    for body in ("", "{", "[]", "{}", "null", b"\xff"):
        assert site.request("POST", "", body)[0] == 400, body
    for content in ("", " \n", 7, None, ["hello"], "\ud800"):
        assert site.post(content)[0] == 400, ascii(content)
    assert site.post("x" * 66_000)[0] == 413
    assert fake.calls(POST) == 0

    ask(fake.server, 101)
    assert len(site.get("?limit=1000000")[1]["messages"]) == 100


def test_chat_errors_become_statuses_without_their_details(site, fake):
    site.serve(THREADS, workers=1)
    for code, status in {"INVALID_ARGUMENT": 400, "UNAUTHENTICATED": 502, "NOT_FOUND": 502, "INTERNAL": 502}.items():
        fake.fail(POST, code, details="db7.internal")
        fake.fail("History", code, details="db7.internal")
        for response in (site.post("hello"), site.get()):
            assert response[0] == status
            assert "db7" not in str(response)
    assert "db7.internal" in site.gunicorn.stderr


def test_a_key_stores_one_post_across_an_outage_and_fits_no_other(site, fake):
    site.serve(THREADS, workers=1)
    fake.client().post_message("ops", "from elsewhere", idempotency_key="key")
    fake.fail(POST, "UNAVAILABLE", count=10_000, after_commit=True)
    assert site.post("hello", "key")[0] == 503
    fake.heal(POST)
    assert site.post("hello", "key")[0] == 201
    assert site.post("goodbye", "key")[0] == 409
    assert stored(fake) == ["from elsewhere", "hello"]
