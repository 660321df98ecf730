"""A throwaway PostgreSQL server on loopback, for the integration tests and the benchmark."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from ..support.waiting import until
from .programs import STARTUP, free_port


class Postgres(ExitStack):
    """Runs inside ``with``. Its durability settings are the defaults, so a commit costs what it does in production."""

    def __enter__(self):
        found = list(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        assert found, "PostgreSQL is missing; `make integration` prints the command that installs it"
        self._programs = max(found, key=lambda path: float(path.parts[-3])).parent
        self._port, self._password, self._process = free_port(), secrets.token_hex(16), None
        try:
            # Not pytest's folder, which only its owner may enter.
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="laichat-postgres-")))
            self.callback(self.stop)
            self._initialize()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def environment(self, database="postgres"):
        """The variables that lead libpq to this server."""
        return {
            "PGHOST": "127.0.0.1",
            "PGHOSTADDR": "127.0.0.1",
            "PGPORT": str(self._port),
            "PGUSER": "postgres",
            "PGPASSWORD": self._password,
            "PGDATABASE": database,
        }

    def connect(self, database="postgres"):
        address = {"host": "127.0.0.1", "hostaddr": "127.0.0.1", "port": self._port, "connect_timeout": 5}
        return psycopg.connect(**address, user="postgres", password=self._password, dbname=database, autocommit=True)

    def execute(self, statement, database="postgres"):
        """Return the rows, if the statement has any."""
        with self.connect(database) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        """Return once it takes connections, on the same port as before. If it is running, do nothing."""
        if self._process is None:
            self._process = self._run("postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
            until(self._is_ready, STARTUP)

    def stop(self):
        """End every session, as a restart by the service manager does."""
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(STARTUP)
            self._process = None

    def restart(self):
        self.stop()
        self.start()

    def _initialize(self):
        (self._folder / "password").write_text(self._password)
        if os.geteuid() == 0:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "postgres")
        login = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256"]
        initdb = self._run("initdb", "data", *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        assert initdb.wait(STARTUP) == 0, self._log()

    def _run(self, program, *arguments):
        # PostgreSQL refuses to run as root. Debian's package makes this user.
        user = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, env={}, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **user
            )

    def _is_ready(self):
        assert self._process.poll() is None, self._log()
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False

    def _log(self):
        return (self._folder / "log").read_text(errors="replace")
