"""What a bot does with texts: long answers, notes, prompts, mentions, commands and digests."""

import inspect
import itertools
import time
import uuid
from datetime import datetime, timedelta, timezone
from functools import partial

from laichat_client import whole_texts

from . import loops
from .agents import agent_rate, read, run_agent
from .calls import compare_calls
from .conversations import stub_context
from .rows import HEADLINES, RESOURCES, STUB, Row
from .stage import AGENT, METADATA, TEXT, Backlog, generated, per_second

_LIMIT = 4000
_HOUR = 3600
# Prose in two scripts, with an emoji and a code block, as a model writes it.
_PARAGRAPH = "The disk on web-1 is full, диск заполнен 💥. " * 6 + "\n\n```sh\ndu -sh /var/log/* | sort -h\n```\n\n"


def _prose(length):
    return (_PARAGRAPH * (length // len(_PARAGRAPH) + 1))[:length].strip()


def _stub_post(stub, message, text):
    request = generated().pb.AgentPostMessageRequest(
        topic_id=message.topic_id, content=text, reply_to_message_id=message.id, idempotency_key=uuid.uuid4().hex
    )
    stub.AgentPostMessage(request, timeout=10, metadata=METADATA)


def _stub_slices(stub, message, text):
    """The least that could work: it knows the limit, and cuts anywhere."""
    for start in range(0, len(text), _LIMIT):
        _stub_post(stub, message, text[start : start + _LIMIT])


def _last_message(stage, client, count=1, **content):
    topic = stage.topic()
    stage.peer.say(topic, count, **content)
    return next(client.history(topic, limit=1))


def _in_a_handler(stage, client, message, count, call):
    """Return the calls a second of ``call(d)``, which may be async, in the handler of a topic's last message."""
    rates = []

    def repeat(d):
        began = time.perf_counter()
        for _ in range(count):
            call(d)
        rates.append(count / (time.perf_counter() - began))

    async def repeat_async(d):
        began = time.perf_counter()
        for _ in range(count):
            await call(d)
        rates.append(count / (time.perf_counter() - began))

    work = repeat_async if inspect.iscoroutinefunction(call) else repeat
    backlog = Backlog(message.topic_id, 1, message.sequence)
    run_agent(client, backlog, work, after=lambda topic: message.sequence - 1)
    return rates[0]


def _handler_rows(stage, client, name, message, calls, by_hand, count, **row):
    """Yield a row for a delivery's plain call, and one for its ``d.aio`` form. ``message`` makes the message."""
    theirs = compare_calls(name, by_hand, by_hand, count).theirs
    for prefix, call in zip(("d.", "d.aio."), calls, strict=True):

        def ours(call=call):
            return _in_a_handler(stage, client, message(), count, call)

        yield Row(prefix + name, ours, STUB, theirs, **row)
        row = {}


def parts(stage):
    limited = stage.variant(flags=("-content-max", str(_LIMIT)))
    client = limited.enter_context(limited.client())
    stub = limited.enter_context(limited.stub())
    question = partial(_last_message, limited, client)
    steps = map(str, itertools.count())

    async def progress(d):
        await d.aio.progress(TEXT)

    by_hand = partial(_stub_post, stub, question(), TEXT)
    calls = (lambda d: d.progress(TEXT), progress)
    yield from _handler_rows(limited, client, "progress", question, calls, by_hand, stage.scaled(400))

    for length, count in [(12_000, 60), (120_000, 8)]:
        text = _prose(length)
        count = stage.scaled(count)
        by_hand = partial(_stub_slices, stub, question(), text)

        def reply(d, text=text):
            d.reply(text, step=next(steps))

        async def reply_async(d, text=text):
            await d.aio.reply(text, step=next(steps))

        name = f"reply, {length:,} characters"
        yield from _handler_rows(limited, client, name, question, (reply, reply_async), by_hand, count)
        split = partial(client.post_message, limited.topic(), text, split=True)
        yield compare_calls(f"post_message(split=True), {length:,} characters", split, by_hand, count, target=None)


def prompts(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())

    async def chat_messages(d):
        await d.aio.chat_messages()

    def stub_prompt(topic, raw):
        pairs = stub_context(stub, topic, raw)
        return [{"role": "user", "content": f"{author.display_name}: {one.content}"} for one, author in pairs]

    for name, size, count in [("chat_messages", 200, 150), ("chat_messages, 50 KB messages", 50_000, 15)]:
        message = _last_message(stage, client, 100, content=_prose(size)[: size * 3 // 4])
        by_hand = partial(stub_prompt, message.topic_id, next(loops.stub_history(stub, message.topic_id, page_size=1)))
        calls = (lambda d: d.chat_messages(), chat_messages)
        yield from _handler_rows(stage, client, name, lambda m=message: m, calls, by_hand, stage.scaled(count))


def routing(stage):
    """Every message goes to the handler, so each pays for the whole filter."""
    for suffix, size, count in [("", 200, 15_000), (", 50 KB messages", 50_000, 1000)]:
        mentions = stage.backlogs(count, content=f"{_prose(size)} @{AGENT}")
        stub = partial(loops.stub_backlogs, stage, mentions)
        yield Row(f"Agent, to_me{suffix}", partial(agent_rate, stage, *mentions, filters={"to_me": True}), STUB, stub)

        commands = stage.backlogs(count, content=f"/deploy {_prose(size)}")
        stub = partial(loops.stub_backlogs, stage, commands)
        ours = partial(agent_rate, stage, *commands, read, command="deploy", order_by=lambda d: d.command)
        yield Row(f"Agent, on_command and d.command{suffix}", ours, STUB, stub)


def digests(stage):
    client = stage.enter_context(stage.client())
    stub = stage.enter_context(stage.stub())
    (backlog,) = stage.backlogs(50_000)

    def whole_topic(messages):
        def walk():
            assert sum(1 for message in messages() if message.content) == backlog.count

        return per_second(backlog.count, walk)

    ours = partial(whole_topic, lambda: whole_texts(client.history(backlog.topic, after=0)))
    theirs = partial(whole_topic, partial(loops.stub_history, stub, backlog.topic))
    yield Row("whole_texts of a whole topic", ours, "stub, default page size", theirs, 0.9)

    topic = stage.topic()
    a_day = stage.scaled(1000)
    for days in reversed(range(100)):
        stage.peer.say(topic, a_day, age=(24 * days + 12) * _HOUR)
    until = datetime.now(timezone.utc) - timedelta(days=30)
    since = until - timedelta(days=1)

    def by_hand():
        start, end = since.timestamp(), until.timestamp()
        newer = itertools.takewhile(lambda one: one.created_at.seconds >= start, loops.stub_history(stub, topic, 1000))
        return [one for one in newer if one.created_at.seconds < end]

    def one_day(find):
        def walk():
            assert len(list(find())) == a_day

        return per_second(a_day, walk)

    ours = partial(one_day, partial(client.history, topic, since=since, until=until))
    name = "history(since=, until=), a day a month ago"
    yield Row(name, ours, "stub, paging back", partial(one_day, by_hand), 1, place=HEADLINES)


def _huge_text(stage, megabytes):
    """Return the milliseconds a megabyte to post a text in 30 parts or so, to join it, and to make a prompt of it."""
    length = round(stage.shortened(megabytes * 1_000_000))
    text = _prose(length)
    limited = stage.variant(flags=("-content-max", str(max(length // 20, _LIMIT))))
    costs = {}

    def timed(name, work):
        began = time.perf_counter()
        result = work()
        costs[name] = 1000 * (time.perf_counter() - began) / megabytes
        return result

    with limited, limited.client() as client:
        topic = limited.topic()
        timed("post", partial(client.post_message, topic, text, split=True))
        stored = list(client.history(topic, after=0))
        (joined,) = timed("join", lambda: list(whole_texts(stored)))
        assert joined.content == text
        (sequence,) = limited.peer.say(topic, reply_to=stored[0].sequence)
        with client.subscribe(topic, after=sequence - 1) as sub:
            timed("prompt", sub.get(timeout=30).chat_messages)
    return costs


def huge(stage):
    """Work that is linear in the text costs the same for each megabyte, whatever the text's size."""
    for key, name in [("post", "Posting in parts"), ("join", "whole_texts"), ("prompt", "d.chat_messages")]:

        def cost(megabytes, key=key):
            return _huge_text(stage, megabytes)[key]

        sides = (partial(cost, 10), "a text of 1 MB", partial(cost, 1))
        yield Row(f"{name}, a text of 10 MB", *sides, 2, "ms a MB", rounds=3, place=RESOURCES)
