"""Context, waiting for replies and asking other agents, outside an agent."""

import asyncio
import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from laichat_client import (
    Agent,
    AuthorType,
    Backoff,
    Client,
    NotFoundError,
    PermissionDeniedError,
    ReplyDepthError,
    UnavailableError,
)
from laichat_client._calls.following import Follower
from laichat_client._calls.keys import reply_key, task_step

from ..support.link import Link
from ..support.waiting import in_thread, take, until

READS = ("History", "GetMessage", "BatchGetParticipants")


def thread(fake, depth, between=0):
    chain = [fake.server.say("ops", "root", author="Bob")]
    for _ in range(depth):
        fake.say(between)
        chain.append(fake.server.say("ops", "deeper", reply_to=chain[-1]))
    return chain


def test_context_is_the_ancestors_the_recent_messages_and_the_message_in_two_calls(fake):
    chain = thread(fake, 20, between=8)
    fake.say(3)
    context = fake.client().get_context(chain[-1], recent=12)
    before = [m for m in fake.server.messages("ops") if m.sequence < chain[-1].sequence]
    assert [message for message, _ in context] == sorted({*chain, *before[-12:]}, key=lambda m: m.sequence)
    assert [author.name for _, author in context[:2]] == ["Bob", "Alice"]
    assert list(map(fake.calls, READS)) == [1, 0, 1]


@pytest.mark.parametrize(("between", "most_calls"), [(0, 1), (30, 3), (250, 12)])
def test_a_reply_chain_takes_few_calls_however_far_apart_its_messages_are(fake, between, most_calls):
    chain, client = thread(fake, 10, between), fake.client()
    assert client.get_reply_chain(chain[-1]) == chain and sum(map(fake.calls, READS)) <= most_calls
    assert [message for message, _ in client.get_context(chain[-1].id, recent=0)] == chain
    for code in ("PERMISSION_DENIED", "INTERNAL"):
        fake.fail("History", code)
        assert client.get_reply_chain(chain[-1]) == chain


def test_large_messages_near_a_thread_do_not_make_it_time_out_on_a_slow_link(fake):
    fake.say(50, size=100_000)
    chain = thread(fake, 4)
    with closing(Link(fake.server.address, rate=200_000)) as link:
        with Client(f"http://{link.address}", fake.token("bot"), timeout=3) as client:
            assert client.get_reply_chain(chain[-1]) == chain
            assert [message for message, _ in client.get_context(chain[-1], recent=2)] == chain


def test_an_unknown_author_gets_a_stub(fake):
    message = fake.server.say("ops", "hello")
    del fake.server._service._participants[message.author_id]
    ((_, author),) = fake.client().get_context(message)
    assert (author.author_id, author.author_type, author.name) == (
        message.author_id,
        AuthorType.HUMAN,
        message.author_id[:8],
    )


def test_which_replies_count(service, client):
    expert, bystander = service.client("expert"), service.client("bystander")
    question = client.post_message("ops", "anyone?")
    task = client.post_message("ops", "look", delegate_to=expert.get_my_participant())
    for message in (question, task):
        client.reply(message, "own")
        expert.reply(message, "passed on", step="on", delegate_to=bystander.get_my_participant())
        expert.reply(bystander.reply(message, "bystander"), "not direct")
        expert.reply(message, "receipt", step="receipt"), expert.reply(message, "answer")
    service.say(450)
    assert client.wait_for_reply(question, timeout=0).content == "bystander"
    assert client.wait_for_reply(task.message.id, timeout=0).content == "receipt"
    assert client.wait_for_reply(task, timeout=0, when=lambda reply: reply.content != "receipt").content == "answer"
    assert client.wait_for_reply(task, timeout=0.1, when=lambda reply: False) is None
    assert service.calls("Subscribe") == 0


def test_replies_that_when_rejects_cost_no_call_each(fake):
    client, expert = fake.client(), fake.client("expert")
    question = client.post_message("ops", "anyone?")
    for _ in range(30):
        expert.post_message("ops", "receipt", reply_to=question)
    assert client.wait_for_reply(question, timeout=0, when=lambda reply: False) is None and fake.calls("History") == 1


def test_an_answer_that_comes_while_when_runs_past_the_timeout_counts(fake):
    client, expert = fake.client(), fake.client("expert")
    question = client.post_message("ops", "anyone?")
    expert.reply(question, "receipt", step="receipt")

    def is_answer(reply):
        answer = expert.reply(question, "answer").message
        until(lambda: answer.age > 1)
        return reply == answer

    assert client.wait_for_reply(question, timeout=1, when=is_answer).content == "answer"


def test_an_outage_neither_ends_the_wait_nor_looks_like_silence(service):
    client = service.client(timeout=1)
    question = client.post_message("ops", "anyone?", timeout=10)
    service.fail("History", "INTERNAL", count=10_000)
    waiting = in_thread(lambda: client.wait_for_reply(question, timeout=30))
    until(lambda: service.calls("History") > 2)
    answer = service.client("expert").reply(question, "me").message
    service.heal("History")
    assert waiting.result(10) == answer
    service.fail("History", "PERMISSION_DENIED")
    pytest.raises(PermissionDeniedError, client.wait_for_reply, question, timeout=30)
    service.down()
    pytest.raises(UnavailableError, client.wait_for_reply, question, timeout=0.5)


class Followed:
    """A topic in memory, a clock that a poll moves on by a second, and a count of the reads of each message."""

    def __init__(self):
        self.stored = set()
        self.reads = Counter()
        self.now = 0
        self.follower = Follower(self.read_after, 10, lambda: self.now)

    def read_after(self, floor):
        found = sorted(sequence for sequence in self.stored if sequence > floor)
        self.reads.update(found)
        return (SimpleNamespace(sequence=sequence, content="") for sequence in found)

    def poll(self, *committed, last=False):
        self.stored.update(committed)
        self.now += 1
        return [message.sequence for message in self.follower.poll(last=last)]


def test_following_finds_a_late_commit_once_within_five_seconds_or_at_the_last_poll():
    topic = Followed()
    assert [topic.poll(14), topic.poll(12, 16), topic.poll(), topic.poll()] == [[14], [16], [], []]
    assert [topic.poll(), topic.poll(15, last=True), topic.poll(last=True)] == [[12], [15], []]


def test_following_reads_a_message_three_times_at_most_and_most_of_a_backlog_once():
    topic = Followed()
    assert len(topic.poll(*range(11, 5011))) == 5000
    for first in range(5011, 5611, 20):
        assert topic.poll(*range(first, first + 20)) == list(range(first, first + 20))
    assert max(topic.reads.values()) == 3
    assert topic.reads.total() < 5000 + 3 * 1100


@pytest.fixture
def team(fake):
    members = {name: fake.client(name) for name in ("bot", "dba", "netops")}
    for member in members.values():
        member.sync_topic_memberships(["ops"])
    return SimpleNamespace(**members)


def delivered(team, message):
    with team.bot.subscribe("ops", after=message.sequence - 1) as sub:
        return take(sub, 1)[0]


def tasks(fake):
    return [message for message in fake.server.messages("ops") if message.delegation]


def test_ask_gathers_answers_side_by_side_and_a_second_run_posts_nothing(fake, team):
    question, netops = fake.server.say("ops", "why?"), team.netops.get_my_participant()
    asking = in_thread(lambda: delivered(team, question).ask({"dba": "disk?", netops: "net?"}, timeout=30))
    for_dba, for_netops = until(lambda: len(found := tasks(fake)) == 2 and found)
    answers = {netops: team.netops.reply(for_netops, "fine").message, "dba": team.dba.reply(for_dba, "full").message}
    assert asking.result(10) == answers
    again = delivered(team, question)
    assert again.ask({"dba": "other words", netops: "more"}, timeout=0) == answers and len(tasks(fake)) == 2
    pytest.raises(ValueError, again.ask, {"dba": "and now?"}, timeout=0).match("step")
    assert again.ask({"dba": "and now?"}, timeout=0, step="second") == {"dba": None} and len(tasks(fake)) == 3


def test_the_key_of_a_task_never_changes(fake, team):
    parent, target = "0b6f6c1e-6d0c-4a53-9a43-1c2f5f0e7a11", "f4b8e6d2-0c3a-4e7f-9d15-8a2b6c7d8e55"
    assert reply_key(parent, task_step("ask", target)) == "reply-8b29d1b40372bb1dd7cbeb886c679623"
    question, dba = fake.server.say("ops", "why?"), team.dba.get_my_participant()
    delivered(team, question).ask({"dba": "disk?"}, timeout=0)
    assert team.bot.reply(question, "disk?", step=f"ask:{dba.author_id}").duplicated


@pytest.mark.parametrize("depth", [18, 19, 20])
def test_a_person_can_be_served_at_any_depth_and_an_agent_only_with_room(fake, team, depth):
    *_, parent, question = thread(fake, depth)
    assert delivered(team, question).ask({"dba": "disk?"}, timeout=0) == {"dba": None}
    answer = team.dba.reply(*tasks(fake), "full").message
    assert delivered(team, question).ask({"dba": "disk?"}, timeout=0) == {"dba": answer}
    from_agent = delivered(team, team.netops.reply(parent, "why?").message)
    if depth > 18:
        pytest.raises(ReplyDepthError, from_agent.ask, {"dba": "disk?"}, timeout=0)
    else:
        assert from_agent.ask({"dba": "disk?"}, timeout=0) == {"dba": None}


def test_ask_waits_for_a_name_to_reach_the_roster(fake, team):
    d = delivered(team, fake.server.say("ops", "why?"))
    asking = in_thread(lambda: d.ask({"late": "disk?"}, timeout=0))
    until(lambda: fake.calls("ListTopicParticipants") > 1)
    fake.client("late").sync_topic_memberships(["ops"])
    assert asking.result(10) == {"late": None}
    pytest.raises(NotFoundError, d.reply, "x", delegate_to="nobody")


def test_a_bad_ask_is_named_and_posts_nothing(fake, team):
    d, dba = delivered(team, fake.server.say("ops", "why?")), team.dba.get_my_participant()
    for bad, error, cause in [
        ({}, ValueError, "no tasks"),
        (["dba"], TypeError, "tasks"),
        ({"dba": "x", "netops": " "}, ValueError, "task for 'netops' is empty"),
        ({"dba": "x", "bot": "x"}, ValueError, "itself"),
        ({"dba": "x", dba.author_id: "y"}, ValueError, "same agent"),
    ]:
        pytest.raises(error, d.ask, bad, timeout=1).match(cause)
    assert fake.calls("AgentPostMessage") == 0


def test_long_async_calls_starve_nobody_and_cancelling_ends_them(fake, team):
    d = delivered(team, fake.server.say("ops", "why?"))

    async def main():
        asks = [asyncio.create_task(d.aio.ask({"dba": "x"}, timeout=600, step=str(n))) for n in range(40)]
        await asyncio.sleep(0)
        assert (await d.aio.reply("meanwhile")).message.content == "meanwhile"
        assert len(await d.aio.context()) == 1 and not any(ask.done() for ask in asks)

    asyncio.run(main())  # It cancels the asks.
    until(lambda: not [thread for thread in threading.enumerate() if thread.name == "laichat-call"])


def texts(context):
    return [message.content for message, _ in context]


@pytest.mark.parametrize("later", [0, 300])
def test_a_follow_ups_context_holds_the_answer_that_came_after_it_and_ends_with_the_message(fake, team, later):
    first = fake.server.say("ops", "first")
    follow_up = fake.server.say("ops", "follow-up")
    fake.say(later)
    team.bot.reply(first, "answer")
    team.bot.reply(first, "a later task", step="task", delegate_to="dba")
    team.bot.reply(follow_up, "a receipt for the message itself")
    team.dba.reply(first, "another agent's")
    team.bot.post_message("ops", "no reply")
    assert texts(team.bot.get_context(follow_up)) == ["first", "answer", "follow-up"]
    assert list(map(fake.calls, READS)) == [2 if later else 1, 0, 1]


def test_a_context_holds_the_recent_messages_of_its_own_conversation(fake, team):
    root = fake.server.say("ops", "root")
    for text in ("oldest", "older", "old"):
        fake.server.say("ops", text, reply_to=root)
    fake.say(50, content="noise")
    context = team.bot.get_context(fake.server.say("ops", "new", reply_to=root), recent=2)
    assert texts(context) == ["root", "older", "old", "noise", "noise", "new"]
    assert list(map(fake.calls, READS)) == [1, 0, 1]


def test_at_the_depth_limit_the_answer_to_a_message_is_not_in_its_context(fake, team):
    *_, question = thread(fake, 20)
    team.bot.reply(question, "answer")
    assert "answer" not in texts(team.bot.get_context(question))


def test_a_handlers_context_is_whole_after_an_outage(fake):
    agent = Agent(fake.client(timeout=0.5, retry=Backoff(0.01, 0.02)), ["ops"])
    contexts = []
    agent.on_message("follow-up")(
        lambda d: fake.fail("History", "UNAVAILABLE", count=60) or contexts.append(d.context())
    )
    fake.backlog(1, content="first")
    fake.say(content="follow-up")
    agent.client.reply(fake.server.messages("ops")[0], "answer")
    with agent:
        until(lambda: contexts)
    assert texts(contexts[0]) == ["first", "answer", "follow-up"]


def test_the_page_that_a_handlers_context_reads_ahead_waits_out_no_outage(fake):
    agent = Agent(fake.client(timeout=0.4), ["ops"])
    contexts = []
    agent.on_message("deeper")(lambda d: contexts.append(d.context(recent=0)))
    fake.backlog(0)
    thread(fake, 1)
    fake.fail("History", "UNAVAILABLE", count=10_000)
    with agent:
        until(lambda: contexts)
    assert texts(contexts[0]) == ["root", "deeper"]
