"""The Django project and the Flask site under gunicorn. Django's own runner tests its pages."""

import http.client
import json
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.cookies import SimpleCookie
from urllib.parse import urlencode

import pytest

from laichat_client import AuthorType

from ..support.services import FakeService
from ..support.waiting import until
from .django_project import MANAGE, PASSWORD, PROJECT, USER, Database, migrated_postgres
from .programs import EXAMPLES, ask

API_KEY = "key-of-the-site"
POST = "AgentPostMessage"
GEVENT = ["--worker-class=gevent"]
THREADS = ["--threads=8"]
PRELOAD = ["--preload"]
USED_IN_MASTER = ["--preload", "--config=use_in_master.py"]
PATCHED_AND_USED_IN_MASTER = ["--preload", "--config=patch_and_use_in_master.py"]


class Site:
    """Subclasses give ``log_in``, ``send`` and ``read``, which are all that the tests of both need."""

    def __init__(self, fake, start, folder, client):
        self._fake, self._start = fake, start
        hook = f"def when_ready(arbiter):\n    {client}.list_topics()\n"
        (folder / "use_in_master.py").write_text(hook)
        (folder / "patch_and_use_in_master.py").write_text("import gevent.monkey\ngevent.monkey.patch_all()\n" + hook)

    def serve(self, options, workers=2):
        # Requests wait in the listener's backlog until a worker is up.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            self.gunicorn = self._start(
                *(sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", "--no-control-socket"),
                *(f"--workers={workers}", *options, *self.application),
                env=self._fake.environment(**self.settings),
                pass_fds=[listener.fileno()],
            )
        self.log_in()

    def exchange(self, method, path, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response, response.read().decode()
        finally:
            connection.close()

    def assert_stops_cleanly(self):
        assert self.gunicorn.stop(timeout=10) == 0
        log = self.gunicorn.stderr
        assert [line for line in log.splitlines() if "[INFO]" not in line] == []


class FlaskSite(Site):
    application = (f"--pythonpath={EXAMPLES}", "flask_site:app")

    def __init__(self, fake, start, folder):
        super().__init__(fake, start, folder, "from flask_site import client; client")
        self.settings = {"SITE_TOPIC": "ops", "SITE_API_KEY": API_KEY}

    def log_in(self):
        assert self.get("?limit=1")[0] == 200

    def send(self, content, key):
        status, message = self.post(content, key)
        assert (status, message.get("content")) == (201, content)

    def read(self):
        root = self._fake.server.messages("ops")[0]
        assert self.get(f"?limit=1&before={root.sequence + 1}") == (200, {"messages": [root.to_dict()], "before": None})

    def get(self, query="", api_key=API_KEY):
        return self.request("GET", query, None, api_key)

    def post(self, content, key=None, api_key=API_KEY):
        return self.request("POST", "", json.dumps({"content": content}), api_key, key)

    def request(self, method, query, body, api_key=API_KEY, key=None):
        headers = {"Authorization": api_key and f"Bearer {api_key}", "Idempotency-Key": key}
        headers = {"Content-Type": "application/json", **{name: value for name, value in headers.items() if value}}
        response, text = self.exchange(method, f"/messages{query}", body, headers)
        return response.status, json.loads(text)


class DjangoSite(Site):
    application = (f"--pythonpath={PROJECT}", "mirror.wsgi")

    def __init__(self, fake, start, folder, database):
        super().__init__(fake, start, folder, "from mirror.chat import get_client; get_client()")
        self.settings, self._cookies = database.environment, SimpleCookie()
        self._thread = f"/threads/{fake.server.messages('ops')[0].id}/"
        mirror = start(*MANAGE, "mirror", env=fake.environment(**self.settings))
        mirror.until(database.count)
        mirror.kill()  # Its calls would use up the faults that are meant for the site.

    def log_in(self):
        for form in (None, {"username": USER, "password": PASSWORD}):
            for cookie in self._visit("/login/", form)[0].headers.get_all("Set-Cookie"):
                self._cookies.load(cookie)
        assert "sessionid" in self._cookies

    def send(self, content, key):
        response, _ = self._visit(self._thread, {"text": content, "nonce": key or uuid.uuid4()})
        assert (response.status, response.headers["Location"]) == (302, self._thread)

    def read(self):
        assert "<b>Alice</b>" in self._visit(self._thread)[1]

    def _visit(self, path, form=None):
        headers = {"Cookie": "; ".join(f"{name}={cookie.value}" for name, cookie in self._cookies.items())}
        if form is None:
            return self.exchange("GET", path, None, headers)
        body = urlencode({**form, "csrfmiddlewaretoken": self._cookies["csrftoken"].value})
        return self.exchange("POST", path, body, {**headers, "Content-Type": "application/x-www-form-urlencoded"})


@pytest.fixture(scope="module")
def postgres():
    with migrated_postgres() as server:
        yield server


@pytest.fixture
def flask(fake, start, tmp_path):
    return FlaskSite(fake, start, tmp_path)


@pytest.fixture
def django(fake, start, tmp_path, postgres):
    return DjangoSite(fake, start, tmp_path, Database(postgres))


@pytest.fixture
def site(request, fake):
    """The site that the test names, with one message for it to show."""
    ask(fake.server)
    return request.getfixturevalue(request.param)


def stored(fake):
    """What the agent has posted, without the name that Django puts first."""
    posts = [m for m in fake.server.messages("ops") if m.author_type is AuthorType.AGENT]
    return sorted(m.content.removeprefix(f"{USER}: ") for m in posts)


@pytest.mark.parametrize(
    "site, options",
    [
        pytest.param("flask", PRELOAD, id="flask-preload"),
        pytest.param("flask", THREADS, id="flask-threads"),
        pytest.param("flask", THREADS + USED_IN_MASTER, id="flask-threads-used"),
        pytest.param("flask", GEVENT + PRELOAD, id="flask-gevent-preload"),
        pytest.param("flask", GEVENT + PATCHED_AND_USED_IN_MASTER, id="flask-gevent-patched-used"),
        pytest.param("django", USED_IN_MASTER, id="django-used"),
        pytest.param("django", THREADS + PRELOAD, id="django-threads-preload"),
        pytest.param("django", GEVENT, id="django-gevent"),
        # The ORM breaks under gevent if it was loaded before the patching, so the master must patch.
        pytest.param("django", GEVENT + PATCHED_AND_USED_IN_MASTER, id="django-gevent-patched-used"),
    ],
    indirect=["site"],
)
def test_no_post_is_lost_or_doubled_under_lost_replies_and_resets(site, fake, options):
    listed = fake.calls("ListTopics")
    site.serve(options)
    assert fake.calls("ListTopics") - listed == any("use_in_master" in option for option in options)
    contents = [f"post {number:02}" for number in range(40)]

    def visit(number):
        if number % 5 == 0:
            fake.fail(POST, "UNAVAILABLE", after_commit=True)
        if number % 20 == 12:
            fake.reset()
        # Half of the callers send their post once. The others bring a key, and send it twice.
        key = str(uuid.uuid4()) if number % 2 else None
        for _ in range(2 if key else 1):
            site.send(contents[number], key)
        site.read()

    with ThreadPoolExecutor(12) as callers:
        list(callers.map(visit, range(len(contents))))
    assert stored(fake) == contents
    assert fake.calls(POST) > 60, "the faults caused no retry"
    site.assert_stops_cleanly()


@pytest.mark.parametrize(
    "site, options",
    [
        pytest.param("flask", [], id="flask"),
        pytest.param("flask", USED_IN_MASTER, id="flask-used"),
        pytest.param("django", [], id="django"),
    ],
    indirect=["site"],
)
def test_slow_calls_overlap_in_one_gevent_worker(site, fake, options):
    site.serve(GEVENT + options, workers=1)
    contents = [f"post {number:02}" for number in range(20)]
    fake.delay(POST, 60)
    with ThreadPoolExecutor(len(contents)) as callers:
        posts = [callers.submit(site.send, content, None) for content in contents]
        until(lambda: fake.calls(POST) >= len(contents))
        site.read()
        assert not any(post.done() for post in posts)
        fake.heal(POST)
        fake.reset()  # Ends the held calls, so that they are retried.
        for post in posts:
            post.result()
    assert stored(fake) == contents
    site.assert_stops_cleanly()


def test_flask_refuses_bad_requests_and_posts_nothing(flask, fake):
    flask.serve(THREADS, workers=1)
    for api_key in (None, "wrong", "clé"):
        assert flask.get(api_key=api_key)[0] == flask.post("hello", api_key=api_key)[0] == 403
    for query in ("?limit=many", "?limit=0", "?limit=-1", "?before=-1", "?before="):
        assert flask.get(query)[0] == 400, query
    for body in ("", "{", "[]", "{}", "null", b"\xff"):
        assert flask.request("POST", "", body)[0] == 400, body
    for content in ("", " \n", 7, None, ["hello"]):
        assert flask.post(content)[0] == 400, ascii(content)
    assert flask.post("x" * 66_000)[0] == 413
    assert fake.calls(POST) == 0

    ask(fake.server, 101)
    assert len(flask.get("?limit=1000000")[1]["messages"]) == 100


def test_flask_turns_chat_errors_into_statuses_without_their_details(flask, fake):
    flask.serve(THREADS, workers=1)
    for code, status in {"INVALID_ARGUMENT": 400, "UNAUTHENTICATED": 502, "NOT_FOUND": 502, "INTERNAL": 502}.items():
        count = 2 if code == "INTERNAL" else 1  # The SDK repeats such a call once.
        fake.fail(POST, code, count=count, details="db7.internal")
        fake.fail("History", code, count=count, details="db7.internal")
        for response in (flask.post("hello"), flask.get()):
            assert response[0] == status
            assert "db7" not in str(response)
    assert "db7.internal" in flask.gunicorn.stderr


def test_a_key_given_to_flask_stores_one_post_across_an_outage(flask, fake):
    flask.serve(THREADS, workers=1)
    fake.client().post_message("ops", "from elsewhere", idempotency_key="key")
    fake.fail(POST, "UNAVAILABLE", count=10_000, after_commit=True)
    assert flask.post("hello", "key")[0] == 503
    fake.heal(POST)
    assert flask.post("hello", "key")[0] == 201
    assert flask.post("goodbye", "key")[0] == 201
    assert stored(fake) == ["from elsewhere", "goodbye", "hello"]


def test_flask_posts_any_text_once_and_its_pages_hold_only_whole_texts(start, tmp_path):
    with closing(FakeService(max_content=4000)) as fake:
        flask = FlaskSite(fake, start, tmp_path)
        flask.serve(THREADS, workers=1)
        long_text = "word " * 5000 + "end"
        for content in (long_text, "⟦⏳⟧ typed", "a\0b\ud800"):
            assert [flask.post(content, "key")[0] for _ in range(2)] == [201, 201]
        first = fake.server.messages("ops")[0]
        fake.server.say("ops", "⟦⏳⟧ Thinking", author_type=AuthorType.AGENT, author="dba", reply_to=first)

        pages = [flask.get("?limit=2")[1]]
        while pages[-1]["before"]:
            pages.append(flask.get(f"?limit=2&before={pages[-1]['before']}")[1])
    assert [m["content"] for page in pages for m in page["messages"]] == ["a\ufffdb\ufffd", "[⏳] typed", long_text]
