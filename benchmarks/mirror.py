"""The Django example's mirror on a real PostgreSQL, against the same loop with a commit for each message."""

import importlib
import logging.config
import os
import sys
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import django
from django.core.management import call_command
from django.db import connection

from tests.integration.django_project import PROJECT
from tests.integration.postgres import Postgres

from .comparison import Comparison
from .stage import Stage


@contextmanager
def _mirror_command():
    """Yield the module of the example's command, with its tables in a new server."""
    with Postgres() as postgres, mock.patch.dict(os.environ, postgres.environment()):
        os.environ["DJANGO_SETTINGS_MODULE"] = "mirror.settings"
        sys.path.append(str(PROJECT))
        # The project's logging settings would stay in force for the groups that follow.
        with mock.patch.object(logging.config, "dictConfig"):
            django.setup()
        call_command("migrate", verbosity=0)
        try:
            yield importlib.import_module("mirror.management.commands.mirror")
        finally:
            connection.close()


def _rate(command, stage, backlog, **options):
    """Messages a second into an empty table, from connecting to closing."""
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE mirror_message")
    stage.server.rewind("bot", backlog.topic)
    store = command.store

    def store_and_stop_at_the_end(batch):
        store(batch)
        if batch[-1].message.sequence == backlog.last:
            client.close()

    began = time.perf_counter()
    with stage.client() as client, mock.patch.object(command, "store", store_and_stop_at_the_end):
        command.mirror(client, [backlog.topic], **options)
    seconds = time.perf_counter() - began
    assert command.Message.objects.count() == backlog.count
    return backlog.count / seconds


def mirror(peer):
    with Stage(peer) as stage, _mirror_command() as command:
        # The slow side gets fewer messages, so that both take a few seconds.
        batched = partial(_rate, command, stage, stage.backlog(20_000))
        one_by_one = partial(_rate, command, stage, stage.backlog(2000), batch_size=1)
        yield Comparison("the PostgreSQL mirror", batched, "a commit for each", one_by_one, 10)
        # A virtual disk may flush in no time. This makes PostgreSQL wait before each flush, as for a networked disk.
        with connection.cursor() as cursor:
            cursor.execute("SET commit_delay = 1000; SET commit_siblings = 0")
        yield Comparison("the same, if a flush takes 1 ms", batched, "a commit for each", one_by_one, 10)
