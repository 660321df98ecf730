"""Running the ``laichat`` command as a user does."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "laichat_client"]
# Python would otherwise turn the C locale into UTF-8 by itself.
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


def run(env, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run([*COMMAND, *map(str, arguments)], env=env, timeout=60, **options)
    return done.returncode, _text(done.stdout), _text(done.stderr)


def _text(written):
    return (written or b"").decode().replace(os.linesep, "\n")


def output(service, *arguments, **options):
    status, out, errors = run(service.environment(), *arguments, **options)
    assert (status, errors) == (0, "")
    return out


def failure(env, *arguments, **options):
    status, _, errors = run(env, *arguments, **options)
    assert status > 0 and errors.startswith("laichat: ") and errors.count("\n") == 1, errors
    return errors
