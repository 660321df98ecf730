"""The examples that need no other server. tests/integration runs the rest."""

import shutil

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


def test_the_cron_job_fails_when_its_marks_are_not_stored(service):
    service.backlog(1)
    service.fail("Acknowledge", "PERMISSION_DENIED", count=100)
    with Child(EXAMPLES / "cron_job.py", "ops", env=service.environment()) as child:
        assert child.finish()[:2] == (1, "")
