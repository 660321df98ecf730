"""The code under the stopwatch: each job as a user of the SDK writes it, and as a user of the stub does."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from google.protobuf.json_format import MessageToDict

from laichat_client import Agent

from .stage import METADATA, generated


def content(message):
    return message.content


def no_work(message):
    content(message)


def sdk_fields(m):
    ids = m.id, m.sequence, m.topic_id, m.author_id, m.reply_to_message_id, m.root_message_id
    return ids, m.author_type, m.source, m.content, m.reply_depth, m.created_at, m.delegation


def stub_fields(m):
    ids = m.id, m.sequence, m.topic_id, m.author_id, m.reply_to_message_id, m.root_message_id
    return ids, m.author_type, m.source, m.content, m.reply_depth, m.created_at.ToDatetime(), m.delegation


def sdk_dict(message):
    return message.to_dict()


def stub_dict(message):
    return MessageToDict(message, preserving_proto_field_name=True)


def side_by_side(work, items):
    if len(items) == 1:
        return work(items[0])
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def sdk_loop(sub, count, read=content):
    for d in itertools.islice(sub, count):
        read(d.message)
        sub.mark_processed(d)


def sdk_get_loop(sub, count, read=content):
    for _ in range(count):
        d = sub.get(timeout=30)
        read(d.message)
        sub.mark_processed(d)


def sdk_batch_loop(sub, count, read=content):
    for batch in sub.batches(500):
        for d in batch:
            read(d.message)
        sub.mark_processed(batch)
        if not (count := count - len(batch)):
            return


def sdk_drain_loop(sub, count, read=content):
    for d in sub.drain():
        read(d.message)
        sub.mark_processed(d)


def stub_stream(stub, topic):
    stream = stub.Subscribe(generated()[0].SubscribeRequest(topic_id=topic), metadata=METADATA)
    assert next(stream).ready
    return stream


def stub_loop(stream, count, read=content):
    for delivery in itertools.islice(stream, count):
        read(delivery.message)


def acknowledging_stub_loop(stub, stream, count, read=content):
    for delivery in itertools.islice(stream, count):
        message, subscription_id = delivery.message, delivery.subscription_id
        read(message)
        fields = {"topic_id": message.topic_id, "last_ack_sequence": message.sequence}
        stub.Acknowledge(
            generated()[0].AcknowledgeRequest(subscription_id=subscription_id, **fields), metadata=METADATA
        )


def sdk_backlogs(stage, backlogs, read=content, loop=sdk_loop, **options):
    def consume():
        with stage.client() as client:
            side_by_side(
                lambda backlog: loop(client.subscribe(backlog.topic, **options), backlog.count, read), backlogs
            )

    return lambda: stage.rate(backlogs, consume, acknowledged=True)


def stub_backlogs(stage, backlogs, read=content, options=()):
    def consume():
        with stage.stub(options) as stub:
            side_by_side(lambda backlog: stub_loop(stub_stream(stub, backlog.topic), backlog.count, read), backlogs)

    return lambda: stage.rate(backlogs, consume, acknowledged=False)


@contextmanager
def empty_hook(d):
    yield


def run_agent(client, backlog, work=no_work, workers=1, hook=None, **filters):
    agent = Agent(client, [backlog.topic], workers=workers)
    handled, finished = itertools.count(1), threading.Event()

    if hook:
        agent.around(hook)

    @agent.on_message(**filters)
    def handle(d):
        if next(handled) == backlog.count:
            finished.set()  # Leaving the agent waits for the handlers that are still at work.
        return work(d.message)  # If that is a coroutine, the agent awaits it.

    with agent:
        assert finished.wait(300)


def agent_backlog(stage, backlog, work=no_work, **options):
    def consume():
        with stage.client() as client:
            run_agent(client, backlog, work, **options)

    return lambda: stage.rate([backlog], consume, acknowledged=True)


def stub_history(stub, topic):
    request = generated()[0].HistoryRequest(topic_id=topic, before_sequence=2**63 - 1)
    while True:
        page = stub.History(request, timeout=10, metadata=METADATA)
        yield from page.messages
        if not page.has_more:
            return
        request.before_sequence = page.messages[-1].sequence
