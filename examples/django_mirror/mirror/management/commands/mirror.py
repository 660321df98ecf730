import logging
import signal
import time
from functools import partial

from django.core.management import BaseCommand, CommandError
from django.db import OperationalError, connection

from laichat_client import ALL_TOPICS, Client, ClosedError, Delivery, NotFoundError, RpcError, Topic

from ...chat import get_client
from ...models import Message

log = logging.getLogger(__name__)

OUTAGE_CODES = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "CANCELLED"}


def mirror(client: Client, topics=ALL_TOPICS, batch_size: int = 500) -> None:
    with client.subscribe_many(topics, after=partial(newest_stored, client)) as sub:
        log.info("mirroring %d topics", len(sub.stats()))
        for batch in sub.batches(batch_size, max_wait=0.2):
            store(batch)
            sub.mark_processed(batch)  # Only after the commit.


def newest_stored(client: Client, topic: Topic) -> int:
    newest = Message.objects.filter(topic=topic.slug).order_by("sequence").last()
    try:  # A restored service uses sequences again, so only the id shows that the copy still matches.
        return client.get_message(str(newest.id)).sequence if newest else 0
    except NotFoundError:
        raise CommandError(
            f"The service has lost message {newest.id}. If it was restored, delete the rows that it lacks."
        ) from None


def store(batch: list[Delivery]) -> None:
    # One transaction. During a deployment, the process before this one may still commit the same rows.
    Message.objects.bulk_create(map(row, batch), ignore_conflicts=True)


def row(d: Delivery) -> Message:
    """Keep the message as it came, since a batch may end amid a long text. The views join the parts."""
    return Message(
        id=d.message.id,
        topic=d.topic.slug,
        sequence=d.message.sequence,
        root_id=d.message.root_message_id,
        parent_id=d.message.reply_to_message_id,
        data=d.message.to_dict(),
    )


class Command(BaseCommand):
    help = "Copy every topic into the database, and keep following. The table is the position, so kill it any time."

    def handle(self, **options: object) -> None:
        client = get_client()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: client.close())
        while True:
            try:
                return mirror(client)
            except ClosedError:
                return
            # An open subscription waits out an outage of the chat by itself, but subscribing does not.
            except (OperationalError, RpcError) as error:
                if isinstance(error, RpcError) and error.code not in OUTAGE_CODES:
                    raise
                log.warning("starting again in a second: %s", error)
                connection.close()  # Outside a request, Django does not replace a broken connection.
                time.sleep(1)
