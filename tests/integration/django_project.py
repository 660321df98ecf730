"""Databases for examples/django_mirror."""

import subprocess
import sys
import uuid
from contextlib import contextmanager

from ..support.waiting import clean_environment
from .postgres import Postgres
from .programs import EXAMPLES, STARTUP

PROJECT = EXAMPLES / "django_mirror"
MANAGE = (sys.executable, PROJECT / "manage.py")
USER, PASSWORD = "visitor", "password-of-the-visitor"


@contextmanager
def migrated_postgres():
    """A server with the database ``migrated``, which has the project's tables and one user."""
    with Postgres() as postgres:
        postgres.execute("CREATE DATABASE migrated")
        environment = clean_environment(**postgres.environment("migrated"), DJANGO_SUPERUSER_PASSWORD=PASSWORD)
        for command in (["migrate"], ["createsuperuser", "--no-input", f"--username={USER}", "--email=a@example.com"]):
            subprocess.run([*MANAGE, *command, "--verbosity=0"], env=environment, check=True, timeout=STARTUP)
        yield postgres


class Database:
    """A copy of the migrated database, for one test."""

    def __init__(self, postgres):
        postgres.start()  # An earlier test may have left it stopped.
        self._postgres, self._name = postgres, f"mirror_{uuid.uuid4().hex}"
        postgres.execute(f"CREATE DATABASE {self._name} TEMPLATE migrated")
        self.environment = {**postgres.environment(self._name), "DJANGO_SECRET_KEY": "key-of-the-test"}

    def connect(self):
        return self._postgres.connect(self._name)

    def execute(self, statement):
        return self._postgres.execute(statement, self._name)

    def count(self, table="mirror_message"):
        return self.execute(f"SELECT count(*) FROM {table}")[0][0]
