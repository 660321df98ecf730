"""Follow the tutorial and the README's first steps as a reader would, and compare what the terminals show."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from ..support.command import TIME
from ..support.samples import README_ECHO, blocks
from ..support.waiting import ROOT, Child, clean_environment, in_thread, until

pytestmark = pytest.mark.posix  # The second terminal is a pty.

PROGRAMS = {"laichat": ["-m", "laichat_client"], "pytest": ["-m", "pytest"], "python": []}


def arguments_of(command):
    program, *arguments = command.split()
    return [*PROGRAMS[program], *arguments]


def as_pattern(lines):
    """Any time and any port will do, and ``...`` stands for text that the page leaves out."""
    text = re.sub(r"(?<=127\.0\.0\.1:)\d+", "...", re.sub(TIME, "...", "\n".join(lines)))
    return re.compile(".+".join(map(re.escape, text.split("..."))), re.DOTALL)


class Sandbox:
    """The first terminal."""

    def __init__(self, child):
        self._child = child
        self.greeting = [child.line()]
        while not self.greeting[-1].endswith("Ctrl-D ends."):
            self.greeting.append(child.line())
        self.settings = dict(re.findall(r"^export (\w+)=(.*)", "\n".join(self.greeting), re.MULTILINE))

    def chat(self, transcript):
        """A line that begins with a time is the sandbox's. The reader types the others."""
        for line in transcript.splitlines():
            if re.match(TIME, line):
                assert re.sub(TIME, "", self._child.line()) == re.sub(TIME, "", line)
            else:
                self._child.tell(line)


class Terminal:
    """The second terminal. It has to be a real one, since only there does the agent print that it is ready."""

    def __init__(self, folder, settings):
        self._folder = folder
        self._environment = clean_environment(**settings, NO_COLOR=1)
        self._screen, self._device = os.openpty()
        self._unread = bytearray()
        self._reader = in_thread(self._read)
        self._process = None

    def follow(self, session):
        """Run each command or Ctrl-C in a block, and wait for the output that follows it."""
        for action, output in re.findall(r"^(\$ .*\n|\^C)((?:(?!\$ |\^C).*\n)*)", session, re.MULTILINE):
            self._unread.clear()
            if action == "^C":
                self._process.send_signal(signal.SIGINT)
            else:
                self.start(action.removeprefix("$ "))
            if not output.startswith("Ready"):  # A bot runs on, and everything else ends.
                assert self._process.wait(60) == 0, self._shown()
            expected = as_pattern(output.splitlines())
            try:
                until(lambda expected=expected: expected.fullmatch(self._shown()), timeout=30)
            except AssertionError:
                pytest.fail(f"after {action.strip()}, the terminal shows:\n{self._shown()}")

    def start(self, command):
        assert self._process is None or self._process.poll() is not None, "the last command is still running"
        self._process = subprocess.Popen(
            [sys.executable, *arguments_of(command)],
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._device,
            stderr=self._device,
        )

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        os.close(self._device)
        self._reader.exception(10)  # On Linux, the read ends with an error.
        os.close(self._screen)

    def _read(self):
        while chunk := os.read(self._screen, 4096):
            self._unread += chunk

    def _shown(self):
        return self._unread.decode(errors="replace").replace("\r\n", "\n").strip()


@pytest.fixture
def open_terminals(tmp_path):
    """Starts the sandbox with a command, and pastes its settings into a second terminal."""
    with ExitStack() as stack:

        def open_both(command):
            sandbox = Sandbox(stack.enter_context(Child(*arguments_of(command), env=clean_environment())))
            return sandbox, stack.enter_context(closing(Terminal(tmp_path, sandbox.settings)))

        yield open_both


def test_the_tutorial_works_from_its_first_step_to_its_last(open_terminals, tmp_path):
    first, *steps = blocks(ROOT / "docs/tutorial.rst")
    command, *greeting = first.text.splitlines()
    sandbox, terminal = open_terminals(command.removeprefix("$ "))
    assert as_pattern(greeting).fullmatch("\n".join(sandbox.greeting))

    for step in steps:
        if step.caption == "Terminal 1":
            sandbox.chat(step.text)
        elif step.caption == "Terminal 2":
            terminal.follow(step.text)
        else:
            (tmp_path / step.caption).write_text(step.text, encoding="utf-8")
    assert {step.caption for step in steps} == {"Terminal 1", "Terminal 2", "bot.py", "test_bot.py"}


def test_the_readmes_first_bot_answers_as_its_transcript_shows(open_terminals, tmp_path):
    installation, bot, transcript, *_ = blocks(ROOT / "README.rst")
    assert bot.text == README_ECHO
    sandbox, terminal = open_terminals(installation.text.splitlines()[-1])
    (tmp_path / "bot.py").write_text(bot.text, encoding="utf-8")
    terminal.start("python bot.py")
    sandbox.chat(transcript.text)
