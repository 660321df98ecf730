"""Real programs on loopback, and what every example that answers people must achieve."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

from laichat_client import AuthorType

from ..support.waiting import ROOT, until

EXAMPLES = ROOT / "examples"
STARTUP = 45.0


class Program:
    """A process in a group of its own, so that its children can be killed with it. Its output goes to files."""

    def __init__(self, command, files, **options):
        self._stdout = files.with_suffix(".out")
        self._stderr = files.with_suffix(".err")
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=files.parent,
                start_new_session=True,
                **options,
            )
        self._killed = False

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def until(self, condition, timeout=STARTUP):
        """Wait for a condition, but fail at once if the program ends first."""

        def reached():
            status = self.process.poll()
            value = condition()
            assert value or status is None, f"ended with {status}: {self.stderr}"
            return value

        return until(reached, timeout)

    def wait_for_log(self, text, count=1):
        self.until(lambda: (self.stdout + self.stderr).count(text) >= count)

    def stop(self, signum=signal.SIGTERM, timeout=15):
        """Signal the leader alone, and return its exit status."""
        self.process.send_signal(signum)
        return self.process.wait(timeout)

    def kill(self):
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def installed(name):
    # A plain user's PATH lacks the folder of Debian's servers.
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    assert found, f"{name} is missing; `make integration` prints the command that installs it"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def model_settings(model):
    """The variables that lead the samples to a ``ModelServer``."""
    return {
        "OPENAI_BASE_URL": model.url,
        "OPENAI_API_KEY": "unused",
        "MODEL": "counter",
        "TEAM_MODEL": "counter",
        "PYDANTIC_AI_NO_BANNER": 1,
    }


def ask(server, count=1):
    return [server.say("ops", f"question {number}") for number in range(count)]


def assert_all_answered_once(server):
    """Wait until the cursor is past every question and every answer, then compare the two."""
    questions = [m for m in server.messages("ops") if m.author_type is AuthorType.HUMAN]
    server.wait_until_processed("bot", questions[-1], timeout=30)
    messages = server.messages("ops")
    answers = [(m.reply_to_message_id, m.content) for m in messages if m.author_type is AuthorType.AGENT]
    assert sorted(answers) == sorted((m.id, f"You said: {m.content}") for m in questions)
    server.wait_until_processed("bot", messages[-1], timeout=30)
