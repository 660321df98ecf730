"""Run every sample of the README and the manual, and type-check them as a user would."""

import ast
import os
import re
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import laichat_client
from laichat_client import Agent, Backoff

from ..support.samples import PAGES, README_AGENT, blocks, samples
from ..support.waiting import ROOT, Child, clean_environment, in_thread, until

PYTHON = samples("python")
# test_walkthroughs.py runs the tutorial, whose files need each other.
STANDALONE = [name for name in PYTHON if not name.startswith("tutorial")]
COMMANDS = [line for block in samples("bash").values() for line in block.splitlines() if line]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"choices": [{"message": {"content": "pong"}}]}')


@pytest.fixture
def environment(chat_server):
    specialist = Agent(chat_server.client("dba"), ["general"], join=True)
    specialist.on_delegation()(lambda d: d.reply("The disk is full."))
    with specialist, HTTPServer(("127.0.0.1", 0), Model) as model:
        in_thread(model.serve_forever, 0.01)
        yield settings(chat_server, f"http://127.0.0.1:{model.server_port}")
        model.shutdown()


def settings(chat_server, model_address):
    chat_server.rewind("helper", "general")
    for content in ("/status", "@helper ping"):
        chat_server.say("general", content)
    return clean_environment(
        LAICHAT_ADDRESS=f"http://{chat_server.address}",
        LAICHAT_TOKEN=chat_server.token("helper"),
        OPENAI_BASE_URL=model_address,
        OPENAI_API_KEY="unused",
        MODEL="any",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )


def status_after_terminate(source):
    if sys.platform == "win32":
        return 1  # There terminate() sends no signal, and no program can catch it.
    return 0 if re.search(r"SIGTERM|agent\.run", source) else -signal.SIGTERM


def test_no_sample_escapes_these_tests():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        languages = {"python", "console", "text"} if page.stem == "tutorial" else {"python", "bash", "text"}
        assert set(re.findall(r"code-block:: (\w+)", text)) <= languages
        assert not re.search(r"^(?!\s*\.\. ).*::$", text, re.MULTILINE)
    assert len(PYTHON) >= 10 and COMMANDS


def test_code_fits_88_columns():
    """Furo shows that many on a laptop. A longer line makes the reader scroll sideways."""
    shown = [block.text for page in PAGES for block in blocks(page)]
    for page in PAGES:
        included = re.findall(r"literalinclude:: (.*)", page.read_text(encoding="utf-8"))
        shown += [(page.parent / path).read_text(encoding="utf-8") for path in included]
    assert [line for text in shown for line in text.splitlines() if len(line) > 88] == []


def test_the_readme_and_the_manual_stay_short():
    words = {page.stem: len(page.read_text(encoding="utf-8").split()) for page in PAGES}
    assert words["README"] <= 700
    assert sum(words.values()) <= 12_879
    assert len([line for line in README_AGENT.splitlines() if line]) <= 22


@pytest.mark.parametrize("name", STANDALONE)
def test_a_python_sample_runs(name, chat_server, environment, tmp_path):
    source = PYTHON[name]
    script = tmp_path / "test_sample.py"
    script.write_text(source, encoding="utf-8")
    arguments = ["-m", "pytest", "-q", "-W", "error"] if "def test_" in source else [script]
    with Child(*arguments, env=environment, cwd=tmp_path) as child:
        if not re.search(r"for \w+ in sub\b|agent\.run\(\)", source):
            child.succeed()
            return
        # Importing openai alone can take a slow machine many seconds.
        until(lambda: chat_server.cursor("helper", "general") >= 2 or child.process.poll() is not None, timeout=90)
        child.process.terminate()
        assert child.finish()[::2] == (status_after_terminate(source), "")
    assert len(chat_server.messages("general")) > 2 or not re.search("to_me=True|You said", source)


def test_no_sample_subscribes_when_a_spawned_child_imports_it():
    """The child of a ``spawn`` pool imports the main script again, and its stream would replace the parent's."""
    sources = {**PYTHON, **{path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")}}
    subscribing = re.compile(r"\.subscribe(_many)?\(|agent(\(.*\))?\.(run|serve)\(|with agent\b")
    guarded = set()
    for name, source in sources.items():
        for statement in ast.parse(source).body:
            code = ast.unparse(statement)
            if subscribing.search(code) and not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
                assert code.startswith("if __name__ == '__main__':"), name
                guarded.add(name)
    assert {"README_0", "README_1", "README_2", "tutorial_0"} <= guarded


def test_the_documented_alert_fires_for_a_message_that_is_retried_for_ever(chat_server):
    page = (ROOT / "docs/production.rst").read_text(encoding="utf-8")
    checks = re.findall(r"^(Live|Ready|Alert) +``(.*)``$", page, re.MULTILINE)
    agent = Agent(chat_server.client("helper"), ["general"], retry_on=ConnectionError, retry=Backoff(0.01, 0.01))

    @agent.on_message()
    def stuck(d):
        raise ConnectionError

    def passing():
        return [name for name, check in checks if eval(check, {"health": agent.health()})]

    with agent:
        assert passing() == ["Live", "Ready"]
        chat_server.say("general", "hello", age=601)
        until(lambda: agent.health().failed > 3)
        assert passing() == ["Live", "Ready", "Alert"]


@pytest.mark.posix  # The commands are written for sh.
def test_the_commands_run(chat_server, environment, tmp_path):
    script = []
    for command in COMMANDS:
        if command.startswith("make "):  # .ci/run runs those that take less than minutes.
            subprocess.run(f"{command} --dry-run", shell=True, cwd=ROOT, check=True, capture_output=True)
        elif command.startswith(("pip ", "python3 -m venv ")):  # `make package` runs these.
            assert command in (ROOT / "tools/check_package.sh").read_text(encoding="utf-8")
        elif " tests.simulation " in command:
            with Child(*command.split()[1:], env=environment, cwd=ROOT) as child:
                assert child.succeed()
        elif " tail " in command:
            with Child("-m", "laichat_client", *command.split()[1:], env=environment) as child:
                polls = chat_server.calls("History")
                until(lambda polls=polls: chat_server.calls("History") > polls)
                chat_server.say("general", "new")
                assert child.line().endswith("Alice: new")
        else:
            script.append(command)
    subprocess.run(
        ["sh", "-ec", "\n".join(script)], env=environment, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL
    )
    assert len((tmp_path / "general.jsonl").read_text(encoding="utf-8").splitlines()) == 5


def test_samples_and_examples_pass_mypy_strict(tmp_path):
    pytest.importorskip("mypy", reason="only the development environment has it")
    for name, source in PYTHON.items():
        file = "bot.py" if "def make_agent" in source else f"sample_{name}.py"  # The tutorial's test imports it.
        (tmp_path / file).write_text(source, encoding="utf-8")
    examples = [
        ROOT / "examples" / f"{name}.py"
        for name in ("approval", "cron_job", "demo", "plain_loop", "probes", "team", "team_sandbox")
    ]
    with Child("-m", "mypy", "--strict", *tmp_path.iterdir(), *examples, env=clean_environment(), cwd=ROOT) as child:
        child.succeed(timeout=110)


def test_the_manual_covers_every_exported_name():
    reference = (ROOT / "docs/api.rst").read_text(encoding="utf-8")
    errors = (ROOT / "docs/errors.rst").read_text(encoding="utf-8")
    assert [name for name in laichat_client.__all__ if not re.search(rf"\b{name}\b", reference)] == []
    assert [name for name in laichat_client.__all__ if name.endswith("Error") and f"``{name}``" not in errors] == []
