"""The examples that need no other server. tests/integration runs the rest."""

import re
import shutil
import signal

import pytest

from laichat_client import AuthorType

from ..support.command import ASCII_LOCALE
from ..support.waiting import ROOT, Child, clean_environment

EXAMPLES = ROOT / "examples"


def test_the_demo_shows_a_replay_and_loses_nothing():
    with Child(EXAMPLES / "demo.py", env=clean_environment()) as child:
        output = child.succeed()
    assert "(replayed): answered before" in output
    assert output.endswith("cursor: 8\n4 questions, 4 answers: 0 lost, 0 answered twice.\n")


def run_pytest(folder):
    with Child("-m", "pytest", "-q", "-W", "error", env=clean_environment(), cwd=folder) as child:
        return child.succeed()


def test_the_teams_tests_pass_in_a_project_of_their_own(tmp_path):
    for name in ("team.py", "test_team.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    assert "5 passed" in run_pytest(tmp_path)


def test_the_plugin_costs_other_tests_no_import(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert 'pytest_laichat' in sys.modules\n"
        "    assert not {'grpc', 'google.protobuf', 'laichat_client'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path)


@pytest.mark.parametrize("key", ["Ctrl-D", pytest.param("Ctrl-C", marks=pytest.mark.posix)])
def test_a_person_talks_to_the_team_in_the_sandbox_and_leaves_nothing_running(key):
    with Child(EXAMPLES / "team_sandbox.py", env=clean_environment(TEAM_MODEL="", **ASCII_LOCALE)) as child:
        child.tell("@coordinator почему?")
        while not child.line().endswith("@coordinator почему?"):
            pass
        while "coordinator [agent] (reply to #1): Here is what the team found." not in child.line():
            pass
        if key == "Ctrl-D":
            child.process.stdin.close()
        else:
            child.process.send_signal(signal.SIGINT)
        # The sandbox shares the child's standard error, so this also waits for its end.
        assert re.fullmatch(r" +dba: I see .*\n +netops: I see .*\n", child.succeed(timeout=15))


def test_the_cron_job_answers_what_came_since_its_last_run(service):
    outputs = []
    for missed in (0, 3, 1):
        service.say(missed)
        with Child(EXAMPLES / "cron_job.py", "ops", env=service.environment()) as child:
            outputs.append(child.succeed())
    assert outputs == ["0 answered\n", "3 answered\n", "1 answered\n"]


def test_the_cron_job_does_not_answer_another_agents_parts_or_notes(fake):
    fake.rewind()
    head = fake.server.say("ops", "⟦1/…⟧\nHalf", author="dba", author_type=AuthorType.AGENT)
    for content in ("⟦⏳⟧ Thinking", "⟦2/2⟧\nand half"):
        fake.server.say("ops", content, author="dba", author_type=AuthorType.AGENT, reply_to=head)
    fake.server.say("ops", "Thanks.", reply_to=head)
    with Child(EXAMPLES / "cron_job.py", "ops", env=fake.environment()) as child:
        assert child.succeed() == "1 answered\n"


def test_the_cron_job_fails_when_its_marks_are_not_stored(service):
    service.backlog(1)
    service.fail("Acknowledge", "PERMISSION_DENIED", count=100)
    with Child(EXAMPLES / "cron_job.py", "ops", env=service.environment()) as child:
        assert child.finish()[:2] == (1, "")
