"""One subscription: backlogs, backfills and live messages, of several sizes and over several links."""

import statistics
import time
from functools import partial

from google.protobuf.json_format import MessageToDict

from . import loops
from .rows import HEADLINES, STUB, Row
from .stage import AGENT, per_second


def _against_stub(name, stage, backlogs, target=None, **row):
    ours = partial(loops.sdk_backlogs, stage, backlogs)
    return Row(name, ours, STUB, partial(loops.stub_backlogs, stage, backlogs), target, **row)


def _backfill(stage, backlog):
    """A new consumer's cursor starts at the head, so all of the backlog comes from History."""

    def consume():
        with stage.client(f"tok-new-{time.monotonic_ns()}") as client:
            loops.sdk_loop(client.subscribe(backlog.topic, after=0), backlog.count)

    return per_second(backlog.count, consume)


def loop(stage):
    backlogs = stage.backlogs(50_000)
    ours = partial(loops.sdk_backlogs, stage, backlogs)
    stub = partial(loops.stub_backlogs, stage, backlogs)
    yield Row("The loop, through a backlog", ours, STUB, stub, 2.1, place=HEADLINES)
    yield Row("get(timeout)", partial(ours, loops.sdk_get_loop), STUB, stub)
    yield Row("drain()", partial(ours, loops.sdk_drain_loop), STUB, stub)
    yield Row("batches(500)", partial(ours, loops.sdk_batch_loop), STUB, stub, 2.1, place=HEADLINES)
    yield Row("A backfill with after=0", partial(_backfill, stage, backlogs[0]), STUB, stub, 4.5, place=HEADLINES)
    # The stream sends the same messages again before an ACK can cover them.
    yield Row("A backfill with the cursor at the start", partial(ours, after=0), STUB, stub)
    yield _against_stub("The loop, a short backlog", stage, stage.backlogs(1000), rounds=11)


def _sdk_fields(m):
    ids = (m.id, m.sequence, m.topic_id, m.author_id, m.reply_to_message_id, m.root_message_id)
    return ids, m.author_type, m.source, m.content, m.reply_depth, m.created_at, m.delegation


def _stub_fields(m):
    ids = (m.id, m.sequence, m.topic_id, m.author_id, m.reply_to_message_id, m.root_message_id)
    return ids, m.author_type, m.source, m.content, m.reply_depth, m.created_at.ToDatetime(), m.delegation


def fields(stage):
    backlogs = stage.backlogs(20_000)
    for name, sdk_read, stub_read in [
        ("The loop, reading every field", _sdk_fields, _stub_fields),
        ("The loop, with to_dict()", lambda m: m.to_dict(), partial(MessageToDict, preserving_proto_field_name=True)),
    ]:
        ours = partial(loops.sdk_backlogs, stage, backlogs, read=sdk_read)
        yield Row(name, ours, STUB, partial(loops.stub_backlogs, stage, backlogs, stub_read), rounds=3)
    non_ascii = stage.backlogs(20_000, content="ошибка 错误 " * 80)
    yield _against_stub("The loop, 1.6 KB of non-ASCII text", stage, non_ascii, rounds=3)


def large(stage):
    backlogs = stage.backlogs(2000, size=100_000)
    ours = partial(loops.sdk_backlogs, stage, backlogs)
    stub = partial(loops.stub_backlogs, stage, backlogs)
    yield Row("The loop, 100 KB messages", ours, STUB, stub, 0.9, place=HEADLINES)
    yield Row("batches(500), 100 KB messages", partial(ours, loops.sdk_batch_loop), STUB, stub, 0.9)
    yield Row("A backfill, 100 KB messages", partial(_backfill, stage, backlogs[0]), STUB, stub, 0.9)
    yield _against_stub("The loop, 1 MB messages", stage, stage.backlogs(200, size=1_000_000), 0.9)


def links(stage):
    proxied = stage.variant(haproxy=True, tls=True)
    yield _against_stub("The loop, behind HAProxy with TLS", proxied, proxied.backlogs(30_000), place=HEADLINES)
    far = stage.variant(round_trip=0.02)
    yield _against_stub("The loop, 20 ms round trip", far, far.backlogs(50_000), rounds=3)
    yield _against_stub("The loop, 20 ms round trip, 100 KB messages", far, far.backlogs(3000, size=100_000), 0.9)


def live(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())

    def with_sdk(post, count, read=loops.content):
        topic = stage.topic()
        with client.subscribe(topic) as sub:
            post(topic, count)
            began = time.perf_counter()
            loops.sdk_loop(sub, count, read)
        seconds = time.perf_counter() - began
        assert stage.peer.cursor(AGENT, topic) == next(client.history(topic, limit=1)).sequence
        return count / seconds

    def with_stub(post, count, read=loops.content):
        topic = stage.topic()
        stream = loops.stub_stream(stub, topic)
        post(topic, count)
        rate = per_second(count, partial(loops.stub_loop, stream, count, read))
        stream.cancel()
        return rate

    def delay(consume, created_at):
        """The pause that speeds up a burst lasts milliseconds, so this shows whether a lone message meets it."""
        arrivals = []
        post = partial(stage.peer.drip, every=0.02)
        consume(post, stage.scaled(40), lambda message: arrivals.append((time.time(), message)))
        return 1e6 * statistics.median(at - created_at(message) for at, message in arrivals)

    # The peer starts to send when `say` returns.
    burst = (stage.peer.say, stage.scaled(30_000))
    yield Row("The loop, a live burst", partial(with_sdk, *burst), STUB, partial(with_stub, *burst), rounds=3)
    ours = partial(delay, with_sdk, lambda message: message.created_at.timestamp())
    theirs = partial(delay, with_stub, lambda message: message.created_at.ToMicroseconds() / 1e6)
    yield Row("Delay of a lone live message", ours, STUB, theirs, 1.5, "µs", place=HEADLINES)
