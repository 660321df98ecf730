import functools
import re
import threading
import unicodedata

import pytest

from laichat_client import Agent, Backoff
from laichat_client._agent import directory
from laichat_client._texts import mentions

from ..support.waiting import until


@pytest.fixture
def server(chat_server):
    chat_server.add_topic("ops")
    return chat_server


@pytest.fixture
def agent(server, chat_client):
    return Agent(chat_client, topics=["general", "ops"], attempts=1)


def recording(decorator):
    seen = []
    decorator(lambda d: seen.append(d.message.content))
    return seen


def settle(server):
    for topic in ("general", "ops"):
        for last in server.messages(topic)[-1:]:
            server.wait_until_processed("helper", last)


def test_filters_combine_and_the_first_match_wins(server, agent):
    strict = recording(agent.on_message(pattern="disk", topic="ops", when=lambda d: "!" in d.message.content))
    loose = recording(agent.on_message(re.compile("DISK", re.IGNORECASE)))
    with agent:
        for topic, content in [("ops", "a disk!"), ("ops", "disk"), ("general", "disk!"), ("ops", "unmatched")]:
            server.say(topic, content)
        settle(server)
    assert (strict, sorted(loose)) == (["a disk!"], ["disk", "disk!"])


def test_stacked_decorators_run_a_handler_once(server, agent):
    seen = []

    @agent.on_message("a")
    @agent.on_message("b")
    def handler(d):
        seen.append(d.message.content)

    with agent:
        for content in ("a", "b", "ab", "c"):
            server.say("ops", content)
        settle(server)
    assert seen == ["a", "b", "ab"]


def test_own_messages_reach_no_handler_and_other_agents_need_asking_for(server, agent):
    people, all_authors = recording(agent.on_message()), recording(agent.on_message(include_agents=True))
    with agent:
        agent.client.post_message("ops", "own", delegate_to=agent.client.get_my_participant())
        server.client("other").post_message("ops", "agent")
        server.say("ops", "person")
        settle(server)
    assert (people, all_authors) == (["person"], ["agent"])


def test_delegations_and_their_answers_reach_only_those_concerned(server, agent):
    tasks, answers = recording(agent.on_delegation()), recording(agent.on_delegation_reply())
    me, expert, bystander = agent.client, server.client("expert"), server.client("bystander")
    earlier = me.post_message("ops", "before the run", delegate_to=expert.get_my_participant())
    with agent:
        expert.post_message("ops", "for me", delegate_to=me.get_my_participant())
        theirs = bystander.post_message("ops", "for the expert", delegate_to=expert.get_my_participant())
        expert.reply(theirs, "answer to theirs")
        expert.reply(me.post_message("ops", "no task"), "answer to no task")
        bystander.reply(earlier, "not the target")
        server.say("ops", "a person", reply_to=earlier)
        expert.reply(earlier, "findings")
        settle(server)
    assert (tasks, answers) == (["for me"], ["findings"])


def test_parents_are_looked_up_only_when_unknown_and_the_cache_is_bounded(server, agent, monkeypatch):
    monkeypatch.setattr(directory, "REMEMBERED", 50)
    seen = recording(agent.on_message(reply_to_me=True))
    old = agent.client.post_message("ops", "before the run")
    with agent:
        for parent in (old, old, agent.client.post_message("ops", "new"), server.say("ops", "a person's")):
            server.say("ops", "reply", reply_to=parent)
        settle(server)
        assert (len(seen), server.calls("GetMessage")) == (3, 1)
        for _ in range(50):
            server.say("ops", "filler")
        server.say("ops", "reply", reply_to=old)
        settle(server)
    assert (len(seen), server.calls("GetMessage")) == (4, 2)


def test_routing_an_ordinary_message_costs_no_call(server, agent):
    for decorator in (
        agent.on_message(mentioned=True),
        agent.on_message(reply_to_me=True),
        agent.on_delegation_reply(),
    ):
        recording(decorator)
    with agent:
        for content in ["hello", "write to ann@example.com", "@helper hello"] * 10:
            server.say("ops", content)
        settle(server)
    assert (server.calls("GetMyParticipant"), server.calls("GetMessage")) == (1, 0)


def test_a_rename_from_anywhere_counts_for_the_very_next_message(server, agent):
    seen, elsewhere = recording(agent.on_message(mentioned=True)), server.client("helper")
    with agent:
        for name in ("Mira", "Vera"):
            elsewhere.update_profile(display_name=name)
            for content in ("@mira", "@vera"):
                server.say("ops", f"{content} when {name}")
            settle(server)
    assert seen == ["@mira when Mira", "@vera when Vera"]


def test_a_backlog_of_mentions_shares_its_lookups(fake):
    last = fake.backlog(500, content="@somebody hello")[-1]
    agent = Agent(fake.client(), ["ops"], workers=4)
    # A lookup serves only the messages that have arrived, so a slow stream would need more of them.
    all_arrived = threading.Event()
    agent.on_message(when=lambda d: not all_arrived.wait(60))(print)
    seen = recording(agent.on_message(mentioned=True))
    with agent:
        until(lambda: sum(topic.unmarked for topic in agent.stats().values()) == 500, timeout=60)
        all_arrived.set()
        fake.server.wait_until_processed("bot", fake.server.messages("ops")[-1], timeout=20)
    assert seen == [] and fake.cursor() == last and fake.calls("GetMyParticipant") < 50


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("ops", "(@OPS), hi", True),
        ("ops", "@opsgenie and @ops.", True),
        ("ops", "❤️@ops", True),
        ("ops", "@ops-lead @ops_2 @ops2 ops me@ops.example", False),
        ("Мира", "привет, @МИРА!", True),
        ("Мира", "@Мираж", False),
        ("Straße", "@STRASSE", True),
        ("Zoë", "@Zoe\u0308", True),
        ("Zoe", "@Zoe\u0308", False),
        ("İpek", "@ipek", True),
        ("राम", "@रामा", False),
        ("米拉", "＠米拉，你好", True),
        ("米拉", "请问@米拉さん", True),
        ("米拉", "@米拉拉", False),
        ("helper", "@helper님 안녕", True),
        ("C++ (bot)", "@c++ (BOT) hi", True),
        ("", "@ hi", False),
        ("ops", "run `@ops` or ``a ` @ops``", False),
        ("ops", "```py\n@ops\n```\n~~~\n@ops\n~~~", False),
        ("ops", "```\ncode\n``` and `x`, @ops `y`", True),
        ("ops", "it`s broken @ops\nisn`t it", True),
        ("ops", "```\n@ops", True),
        ("ops", "> @ops deploy\r\n  >> @ops", False),
        ("ops", "> deploy\n@ops do it, 2 > 1", True),
        ("ops", "https://blog.example/@ops https://x.example/?u=@ops blog.example/@ops", False),
        ("ops", "npm i @ops/core @ops@social.example @ops.smith me_@ops.example", False),
        ("ops", "_@ops_", True),
        ("ops", "**@ops**", True),
        ("ops", "@ops/@dba", True),
        ("ops", "@net/@dba/@ops", True),
        ("ops", "@ops... hello?", True),
        ("ops", "`p99` > 500 ms, @ops can you look?", True),
        ("ops", "> see ```\n@ops\n```\ncode\n```", True),
        ("ops", "**@dba**/@ops", True),
        ("ops", "@dba.eu/@ops", True),
        ("ops", "[log](https://x.example/a),@ops", True),
        ("ops", "```\n@ops\n````", False),
        ("ops", "````\n```\n@ops\n````", False),
    ],
)
def test_a_mention_is_a_whole_word_in_any_case_and_script(name, content, expected):
    assert mentions.mentions(mentions.prose(content), [name]) is expected


def test_a_topic_may_be_named_in_any_of_its_forms(server, chat_client):
    ops = chat_client.get_topic("ops")
    for followed, filtered in [
        ([ops.id, "general"], "Ops"),
        (["ops", ops, "general"], ops.id),
        (["ops", "general"], ops),
    ]:
        agent = Agent(chat_client, followed)
        seen = recording(agent.on_message(topic=filtered))
        with agent:
            server.say("ops", "here"), server.say("general", "elsewhere")
            settle(server)
            assert sorted(agent.stats()) == ["general", "ops"]
        assert seen == ["here"]


async def coroutine(d):
    pass


def generator(d):
    yield


class AsyncCallable:
    async def __call__(self, d):
        pass


@pytest.mark.parametrize(
    ("register", "error", "cause"),
    [
        (lambda a: a.on_delegation(when=functools.partial(coroutine)), TypeError, "when is async"),
        (lambda a: a.on_message(when=AsyncCallable()), TypeError, "when is async"),
        (lambda a: a.on_message(max_age="1h"), TypeError, "max_age"),
        (lambda a: a.on_message(mentioned="dba"), TypeError, "mentioned"),
        (lambda a: a.client.wait_for_reply("id", timeout=1, when=AsyncCallable()), TypeError, "when is async"),
        (lambda a: a.around(generator), TypeError, "hook.*@contextmanager"),
        (lambda a: a.around(coroutine), TypeError, "hook is async"),
        (lambda a: Agent(a.client, ["ops"], retry_on=[OSError()]), TypeError, "retry_on"),
        (lambda a: Agent(a.client, ["ops"], retry_on="OSError"), TypeError, "retry_on"),
        (lambda a: Agent(a.client, ["ops"], remember_marks=False), ValueError, "remember_marks"),
        (lambda a: a.on_message()(generator), TypeError, "generator"),
        (lambda a: a.on_message(when=coroutine), TypeError, "when is async"),
        (lambda a: a.on_message()(lambda: None), TypeError, r"\(delivery\)"),
        (lambda a: a.on_error(lambda d: None), TypeError, "delivery, error"),
        (lambda a: a.on_message(lambda d: None), TypeError, "parentheses"),
        (lambda a: a.on_message("("), ValueError, "regular expression"),
        (lambda a: a.on_message(re.compile(b"x")), TypeError, "pattern"),
        (lambda a: a.on_message(topic="dev"), ValueError, "does not follow the topic 'dev'"),
        (lambda a: Agent(a.client, "ops"), TypeError, "list"),
        (lambda a: Agent(a.client, []), ValueError, "topics"),
        (lambda a: Agent(a.client, ["ops"], workers=0), ValueError, "workers"),
        (lambda a: Agent(a.client, ["ops"], worker=2), TypeError, "keyword argument 'worker'"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_registered(server, agent, register, error, cause):
    pytest.raises(error, register, agent).match(cause)
    assert server.calls("GetTopic") == 0


def test_a_failed_lookup_routes_nothing_and_waiting_workers_share_it(server, chat_client):
    old = chat_client.post_message("ops", "before the run")
    agent = Agent(server.client("helper", timeout=0.5), ["ops"], workers=8, retry=Backoff(0.01, 0.01))
    seen = recording(agent.on_message(mentioned=True, reply_to_me=True))
    chat_client.update_profile(display_name="Mira")
    with agent:
        server.fail_next("GetMessage", "PERMISSION_DENIED")
        server.fail_next("GetMessage", "INTERNAL", count=3)
        server.say("ops", "@helper?", reply_to=old)
        settle(server)
        assert seen == ["@helper?"]
        lookups = server.calls("GetMyParticipant")
        server.delay("GetMyParticipant", 60)
        for _ in range(8):
            server.say("ops", "@Mira?")
        until(lambda: agent.health().busy == 8)
    assert server.calls("GetMyParticipant") - lookups <= 2 and server.cursor("helper", "ops") == 2


def test_no_handler_starts_once_the_agent_is_stopped_during_routing(server, agent):
    seen = recording(agent.on_message(when=lambda d: agent.stop() or True))
    server.rewind("helper", server.say("ops", "hello").topic_id)
    agent.run()
    assert (seen, server.cursor("helper", "ops")) == ([], 0)


@pytest.mark.parametrize("place", ["{} @ops", "@a{} @ops", "{}@ops", "@ops{} @ops"])
def test_only_short_pieces_of_a_text_are_normalised_which_is_quadratic(place, monkeypatch):
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text))
    assert mentions.mentions(mentions.prose(place.format("\u0315" * 60_000 + "\u0316" * 60_000)), ["ops"])
    assert sum(lengths) < 100


def test_a_handler_with_the_filters_of_an_earlier_one_is_warned_of(agent, caplog):
    cell = "@agent.on_message('x', when=lambda d: True)\ndef answer(d): pass"
    for word in ("a", "b"):
        recording(agent.on_message("y", when=lambda d, word=word: word in d.message.content))
    recording(agent.on_message(mentioned=True))
    exec(cell, {"agent": agent})
    assert caplog.text == ""
    exec(cell, {"agent": agent})
    recording(agent.on_message(mentioned=True, skip_answered=True))
    assert caplog.text.count("can never run") == 2


def test_live_messages_that_seem_too_old_get_one_warning_about_the_clock(server, agent, caplog):
    seen = recording(agent.on_message(max_age=120))
    server.rewind("helper", server.say("ops", "a replay may well be old", age=300).topic_id)
    with agent:
        settle(server)
        assert caplog.text == ""
        for _ in range(2):
            server.say("ops", "live", age=300)
        settle(server)
    assert seen == [] and caplog.text.count("clock") == 1


def test_skip_answered_refuses_a_named_step_and_warns_of_a_second_reply(server, agent, caplog):
    client = agent.client
    expert = server.client("expert").get_my_participant()
    agent.on_error(lambda d, error: [client.reply(d.message, step, step=step) for step in ("sorry", "again")])

    @agent.on_message(skip_answered=True)
    def handle(d):
        pytest.raises(ValueError, client.reply, d.message.id, "on it", step="receipt").match("skip_answered")
        d.reply("a task", step="task", delegate_to=expert)
        client.reply(client.post_message("ops", "elsewhere"), "a note", step="note")
        client.post_message("ops", "a receipt", reply_to=d.message)
        assert caplog.text == ""
        d.reply("the answer")
        raise KeyError

    with agent:
        server.wait_until_processed("helper", server.say("ops", "why?"))
    posted = [message.content for message in server.messages("ops")]
    assert posted == ["why?", "a task", "elsewhere", "a note", "a receipt", "the answer", "sorry", "again"]
    assert caplog.text.count("replied twice") == 1
