"""Waiting for conditions, threads and child processes, always with a deadline."""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from laichat_client import Backoff

ROOT = Path(__file__).resolve().parents[2]
QUICK = Backoff(0.01, 0.02)


def until(condition, timeout=15.0):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: line {condition.__code__.co_firstlineno}"
        time.sleep(0.005)
    return value


def in_thread(work, *args):
    future = Future()

    def run():
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def take(sub, count):
    deliveries = [sub.get(timeout=15) for _ in range(count)]
    assert None not in deliveries
    return deliveries


def is_full(sub):
    """Whether every reader of a subscription waits for room."""
    return all(feed.reader_blocked for feed in sub._driver.feeds)


def reconnect(service, sub):
    """End a subscription's stream, and wait for the next."""
    generation = sub.stats().generation
    service.end_streams()
    until(lambda: sub.stats().generation > generation)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def sdk_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith(("laichat-reader", "laichat-driver"))}


def sequences(deliveries):
    return [d.message.sequence for d in deliveries]


def clean_environment(**settings):
    """The environment for a child: none of the developer's own settings, and no proxy."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("LAICHAT_") and not k.lower().endswith("_proxy")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling the SDK anew would take most of each child's time.
    return {**kept, "PYTHONUNBUFFERED": "1", **{name: str(value) for name, value in settings.items()}}


class Child:
    """A Python process whose output can be awaited line by line. It is killed on leaving ``with``.

    With ``own_group``, so are the processes that it has started.
    """

    def __init__(self, *arguments, env, cwd=None, own_group=False):
        self._own_group = own_group
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=own_group,
        )
        self._lines = queue.Queue()
        self._stdout = in_thread(lambda: [*map(self._lines.put, self.process.stdout), self._lines.put("")])
        self._stderr = in_thread(self.process.stderr.read)

    @classmethod
    def running(cls, source, *arguments, **options):
        return cls("-c", textwrap.dedent(source), *arguments, **options)

    def line(self, timeout=30):
        line = self._lines.get(timeout=timeout)
        assert line, f"the child ended with {self.process.wait()}: {self._stderr.result(5)}"
        return line.rstrip("\n")

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def finish(self, timeout=60):
        """Return the exit status, the rest of standard output, and standard error."""
        status = self.process.wait(timeout)
        return status, "".join(iter(lambda: self._lines.get(timeout=5), "")), self._stderr.result(5)

    def succeed(self, timeout=60):
        status, output, errors = self.finish(timeout)
        assert (status, errors) == (0, ""), f"status {status}\n{output}{errors}"
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._own_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self._stdout.result(10)
        self._stderr.result(10)
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            pipe.close()
