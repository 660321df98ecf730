"""The loops under the stopwatch: each job as a user of the SDK writes it, and as a user of the stub does."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from .stage import METADATA, NEWEST, generated


def content(message):
    return message.content


def side_by_side(work, items):
    if len(items) == 1:
        return [work(items[0])]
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
    for batch in sub.batches(min(count, 500)):
        for d in batch:
            read(d.message)
        sub.mark_processed(batch)
        count -= len(batch)
        if not count:
            return


def sdk_drain_loop(sub, count, read=content):
    for d in sub.drain():
        read(d.message)
        sub.mark_processed(d)


def stub_stream(stub, topic):
    stream = stub.Subscribe(generated().pb.SubscribeRequest(topic_id=topic), metadata=METADATA)
    marker = next(stream)
    assert marker.ready
    return stream


def stub_loop(stream, count, read=content):
    for delivery in itertools.islice(stream, count):
        read(delivery.message)


def acknowledging_stub_loop(stub, stream, count, read=content):
    pb = generated().pb
    for delivery in itertools.islice(stream, count):
        message = delivery.message
        read(message)
        request = pb.AcknowledgeRequest(
            topic_id=message.topic_id, subscription_id=delivery.subscription_id, last_ack_sequence=message.sequence
        )
        stub.Acknowledge(request, timeout=10, metadata=METADATA)


def stub_history(stub, topic, page_size=0):
    """Page by hand, newest first. A size of 0 leaves it to the server."""
    request = generated().pb.HistoryRequest(topic_id=topic, before_sequence=NEWEST, limit=page_size)
    while True:
        page = stub.History(request, timeout=10, metadata=METADATA)
        yield from page.messages
        if not page.has_more:
            return
        request.before_sequence = page.messages[-1].sequence


def sdk_backlogs(stage, backlogs, loop=sdk_loop, read=content, **options):
    """Return the rate of a subscription for each backlog, each on a thread."""

    def consume():
        with stage.client() as client:
            side_by_side(lambda one: loop(client.subscribe(one.topic, **options), one.count, read), backlogs)

    return stage.rate(backlogs, consume, acknowledged=True)


def stub_backlogs(stage, backlogs, read=content):
    def consume():
        with stage.stub() as stub:
            side_by_side(lambda one: stub_loop(stub_stream(stub, one.topic), one.count, read), backlogs)

    return stage.rate(backlogs, consume, acknowledged=False)
