from collections.abc import Iterator
from contextlib import contextmanager

from django.core.management import BaseCommand
from django.db import DataError, OperationalError, close_old_connections

from laichat_client import ALL_TOPICS, Agent, Delivery

from ...chat import get_client
from ...models import Todo


class Command(BaseCommand):
    help = "Store the text of each /todo command. Give this agent a token of its own."

    def handle(self, **options: object) -> None:
        # Without retry_on, a database restart would use up a good message's
        # attempts and stop the agent.
        agent = Agent(get_client(), ALL_TOPICS, workers=4, retry_on=OperationalError)

        @agent.around
        @contextmanager
        def database(d: Delivery) -> Iterator[None]:
            # Django does this around each request. Without it, a worker would
            # keep a broken connection for ever.
            close_old_connections()
            try:
                yield
            finally:
                close_old_connections()

        @agent.on_command("todo")
        def note(d: Delivery, text: str) -> None:
            # A message may come twice. Its id keeps it to one row.
            todo, _ = Todo.objects.get_or_create(
                message_id=d.message.id,
                defaults={"text": text},
            )
            d.reply(f"Noted as number {todo.pk}.")

        @agent.on_error
        def apologize(d: Delivery, error: Exception) -> None:
            if not isinstance(error, DataError):
                raise error  # Not the text's fault: stop, and keep the message.
            # The message never comes again after this, so its author must know.
            d.reply("I could not note that.")

        agent.run()
