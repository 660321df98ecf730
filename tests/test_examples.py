"""The examples that need no other server. tests/integration runs the rest."""

import json
import shutil
import sqlite3
from contextlib import closing, suppress

from laichat_client import Message

from .support.waiting import ROOT, Child, clean_environment, until

EXAMPLES = ROOT / "examples"


def test_the_demo_shows_a_replay_and_loses_nothing():
    with Child(EXAMPLES / "demo.py", env=clean_environment()) as child:
        output = child.succeed()
    assert "(replayed): answered before" in output
    assert output.endswith("cursor: 8\n4 questions, 4 answers: 0 lost, 0 answered twice.\n")


def run_pytest(folder):
    with Child("-m", "pytest", "-q", "-W", "error", env=clean_environment(), cwd=folder) as child:
        return child.succeed()


def test_the_support_agents_tests_pass_in_a_project_of_their_own(tmp_path):
    for name in ("support_agent.py", "test_support_agent.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    assert "4 passed" in run_pytest(tmp_path)


def test_the_plugin_costs_other_tests_no_import(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert 'pytest_laichat' in sys.modules\n"
        "    assert not {'grpc', 'google.protobuf', 'laichat_client'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path)


def test_the_support_agent_runs_as_a_script(service, client):
    service.backlog(1, content="@bot hello")
    with Child(EXAMPLES / "support_agent.py", "ops", env=service.environment()) as child:
        until(lambda: service.cursor())
        child.process.terminate()
        child.succeed()
    assert next(client.history("ops")).content == "Answer the last message. I have read 1 lines."


def test_the_cron_job_answers_what_came_since_its_last_run(service):
    outputs = []
    for missed in (0, 3, 1):
        service.say(missed)
        with Child(EXAMPLES / "cron_job.py", "ops", env=service.environment()) as child:
            outputs.append(child.succeed())
    assert outputs == ["0 answered\n", "3 answered\n", "1 answered\n"]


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


def test_the_archiver_subscribes_before_it_backfills_and_marks_only_what_it_stored(service, tmp_path):
    with Child(EXAMPLES / "archiver.py", "ops", tmp_path / "chat.db", env=service.environment()) as child:
        until(lambda: service.calls("History"))
        assert service.streams() == 1
        (stored,) = service.say()
        until(lambda: service.cursor() == stored)
        with closing(sqlite3.connect(tmp_path / "chat.db")) as db:
            db.execute("DROP TABLE messages")
        service.say()
        assert child.finish()[0] == 1
    assert service.cursor() == stored


def test_the_cron_job_fails_when_its_marks_are_not_stored(service):
    service.backlog(1)
    service.fail("Acknowledge", "PERMISSION_DENIED", count=100)
    with Child(EXAMPLES / "cron_job.py", "ops", env=service.environment()) as child:
        assert child.finish()[:2] == (1, "")
