"""The Django example's mirror on a real PostgreSQL, against the same loop with a commit for each message."""

import functools
import importlib
import logging.config
import os
import sys
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

from .rows import HEADLINES, Row
from .stage import AGENT


@contextmanager
def _mirror_command():
    """Yield the module of the example's command, with its tables in a new server."""
    # Imported here, so that the other groups run without these libraries.
    import django
    from django.core.management import call_command
    from django.db import connection

    from tests.integration.django_project import PROJECT
    from tests.integration.postgres import Postgres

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
    with command.connection.cursor() as cursor:
        cursor.execute("TRUNCATE mirror_message")
    stage.peer.rewind(AGENT, backlog.topic)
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


def mirror(stage):
    command = functools.cache(lambda: stage.enter_context(_mirror_command()))

    def rate(count, **options):
        return _rate(command(), stage, *stage.backlogs(count), **options)

    # The slow side gets fewer messages, so that both take about as long.
    batched = partial(rate, 15_000)
    one_by_one = partial(rate, 2000, batch_size=1)
    yield Row("The Django mirror on PostgreSQL", batched, "a commit for each", one_by_one, rounds=3, place=HEADLINES)
