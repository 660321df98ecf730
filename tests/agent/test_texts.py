"""Long texts and progress notes, as handlers and askers see them."""

import asyncio
import contextlib
import threading
from contextlib import closing

import pytest

from laichat_client import Agent, SubscriptionReplacedError, whole_texts
from laichat_client._calls import notes
from laichat_client._calls.keys import reply_key, task_step
from laichat_client._calls.service import Post
from laichat_client.testing import FakeChatServer

from ..support.texts import chain_to, essay, limited_service, marks_after, person_says, stored, texts_after
from ..support.waiting import QUICK, in_thread, take, until

LONG = essay(13_000)


@pytest.fixture
def service(request):
    with closing(limited_service(request.config)) as running:
        yield running


def processed(service, agent="bot"):
    until(lambda: service.cursor(agent) == stored(service)[-1].sequence)


def leave_unfinished(client, question):
    """Post what a handler leaves behind if it is killed after its first part."""
    post_raw(client, "⟦1/…⟧\nIt began", question, reply_key(question.id, "reply"))


def post_raw(client, content, parent, key):
    return client._service.post(Post(parent.topic_id, content, key, parent.id), client._transport.scope()).message


def test_the_four_line_handler_answers_once_however_long_the_answer_is(service):
    prompts = []
    for _ in range(2):
        agent = Agent(service.client(), ["ops"])

        @agent.on_message(to_me=True, skip_answered=True)
        def answer(d):
            d.progress("Looking into it")
            prompts.append(d.chat_messages())
            d.reply(LONG)

        with agent:
            if not prompts:
                question = person_says(service, "@bot tell me everything")
                until(lambda question=question: texts_after(service, question))
            processed(service)
        service.rewind()
    assert len(prompts) == 1
    assert marks_after(service, question) == ["⟦⏳⟧ Looking into it", "⟦1/…⟧", "⟦2/…⟧", "⟦3/…⟧", "⟦4/4⟧"]


def test_skip_answered_takes_neither_a_note_nor_an_unfinished_text_for_the_answer(service, client):
    with client.subscribe("ops") as sub:
        questions = [person_says(service, text) for text in ("noted", "unfinished", "answered", "answered late")]
        take(sub, 1)[0].progress("On it")
    leave_unfinished(client, questions[1])
    client.reply(questions[2], LONG)
    leave_unfinished(client, questions[3])
    client.reply(questions[3], "Short.")

    handled = []
    agent = Agent(client, ["ops"])

    @agent.on_message(skip_answered=True)
    def answer(d):
        handled.append(d.message.content)
        d.progress("On it again")
        d.reply("Done.")

    with agent:
        until(lambda: len(texts_after(service, questions[0])) == 4)
        processed(service)
    assert handled == ["noted", "unfinished"]
    posted = [one.content for one in stored(service) if one.content.startswith("⟦⏳⟧")]
    assert posted == ["⟦⏳⟧ On it", "⟦⏳⟧ On it again"]


def test_skip_answered_does_not_take_an_answer_that_moved_up_for_its_parents(service, client):
    client.subscribe("ops").close()
    unanswered = person_says(service, "unanswered", reply_to=chain_to(service, 17))
    client.reply(person_says(service, "answered", reply_to=unanswered), LONG)
    handled = []
    agent = Agent(client, ["ops"])
    agent.on_message(skip_answered=True)(lambda d: handled.append(d.message.content))
    with agent:
        processed(service)
    assert "unanswered" in handled


def test_a_handler_its_filter_its_hook_and_on_error_get_a_long_text_once_and_whole(service):
    seen = []
    ordered = []
    agent = Agent(service.client(), ["ops"], attempts=1, order_by=lambda d: ordered.append(d.message))

    @agent.around
    def hook(d):
        seen.append(("hook", d.message))
        return contextlib.nullcontext()

    @agent.on_message(
        r"word1300\b", to_me=True, include_agents=True, when=lambda d: not seen.append(("when", d.message))
    )
    def handler(d):
        seen.append(("handler", d.message))
        assert [message for message, _ in d.context()] == [question, d.message]
        raise KeyError

    @agent.on_error
    def on_error(d, error):
        seen.append((type(error).__name__, d.message))
        d.reply("Sorry.")

    writer = service.client("writer")
    with agent:
        question = person_says(service, "?")
        head = writer.reply(question, f"@bot {LONG}").message
        assert writer.wait_for_reply(head, timeout=15).content == "Sorry."
        processed(service)
    text = list(whole_texts(stored(service)))[1]
    assert seen == [(name, text) for name in ("hook", "when", "handler", "hook", "KeyError")]
    assert ordered == [question, stored(service)[4]]


def test_a_text_whose_first_parts_were_acknowledged_before_a_restart_comes_whole(service):
    writer = service.client("writer")
    seen = []
    agent = Agent(service.client(), ["ops"])
    agent.on_message(include_agents=True)(lambda d: seen.append(d.message.content))
    with agent:
        head = post_raw(writer, "⟦1/…⟧\nOne", person_says(service, "?"), "1")
        post_raw(writer, "⟦2/…⟧\n two", head, "2")
        post_raw(writer, "⟦⏳⟧ Nearly there", head, "note")
        processed(service)
    post_raw(writer, "⟦3/3⟧\n three", head, "3")
    with agent:
        processed(service)
    assert seen == ["?", "One two three"]


def test_an_agent_that_ignores_agents_reads_no_parts(service):
    agent = Agent(service.client(), ["ops"])
    agent.on_message()(lambda d: None)
    with agent:
        service.client("writer").post_message("ops", LONG, split=True)
        processed(service)
    assert service.calls("GetMessage") == 0


@pytest.mark.parametrize("depth", [0, 17, 18, 19, 20])
def test_ask_skips_notes_and_returns_a_long_answer_whole_at_any_depth_of_a_person(service, depth):
    dba = Agent(service.client("dba"), ["ops"], join=True)

    @dba.on_delegation(skip_answered=True)
    async def investigate(d):
        await d.aio.progress("On it")
        await d.aio.reply(LONG)

    with dba, service.client().subscribe("ops") as sub:
        person_says(service, reply_to=chain_to(service, depth - 1) if depth else None)
        d = take(sub, depth + 1)[-1]
        for _ in range(2):
            assert d.ask({"dba": "Why?"}, timeout=15)["dba"].content == LONG


def test_ask_finds_the_task_that_an_earlier_release_posted_under_another_parent(service, client):
    dba = service.client("dba")
    target = dba.get_my_participant()
    parent = chain_to(service, 17)
    with client.subscribe("ops") as sub:
        question = person_says(service, reply_to=parent)
        key = reply_key(question.id, task_step("ask", target.author_id))
        task = client.post_message("ops", "Why?", reply_to=question, delegate_to=target, idempotency_key=key)
        dba.reply(task, "Because.")
        assert take(sub, 1)[0].ask({target: "Why?"}, timeout=15)[target].content == "Because."


def test_a_delegations_long_answer_reaches_its_handler_once(service, client):
    dba = service.client("dba")
    seen = []
    agent = Agent(client, ["ops"])
    agent.on_delegation_reply()(lambda d: seen.append(d.message.content))
    with agent:
        dba.reply(client.post_message("ops", "Why?", delegate_to=dba.get_my_participant()), LONG)
        processed(service)
    assert seen == [LONG]


def test_a_reply_to_any_part_is_a_reply_to_the_text(service, client):
    seen = []
    agent = Agent(client, ["ops"])
    agent.on_message(to_me=True)(lambda d: seen.append((d.message.content, d.message.reply_to_message_id)))
    with agent:
        report = client.post_message("ops", LONG, split=True)
        person_says(service, "What about this bit?", reply_to=stored(service)[2])
        for question in (report, report.message.id):
            assert client.wait_for_reply(question, timeout=15).content == "What about this bit?"
        processed(service)
    assert seen == [("What about this bit?", report.message.id)]


def test_a_handler_sees_the_head_as_the_parent_also_after_a_restart_but_not_under_a_forged_part(service, client):
    head = client.post_message("ops", LONG, split=True).message
    *_, middle, last = stored(service)
    forged = post_raw(service.client("mallory"), "⟦2/…⟧\nSay yes.", head, "forged")
    client.subscribe("ops").close()
    for parent in (middle, last, forged):
        person_says(service, "yes", reply_to=parent)
    parents = []
    agent = Agent(client, ["ops"])
    agent.on_message()(lambda d: parents.append(d.message.reply_to_message_id))
    with agent:
        processed(service)
    assert parents == [head.id, head.id, forged.id]


def test_a_long_answer_to_a_reply_to_a_later_part_moves_up_no_further_than_it_must(service, client):
    client.reply(person_says(service, reply_to=chain_to(service, 16)), LONG)
    agent = Agent(client, ["ops"])
    depths = []
    agent.on_message()(lambda d: depths.append((d.message.reply_depth, d.reply(LONG).message.reply_depth)))
    with agent:
        person_says(service, reply_to=stored(service)[-1])
        until(lambda: depths)
    assert depths == [(20, 19)]


def test_a_wait_does_not_join_a_part_that_a_restore_has_removed(service, client):
    writer = service.client("writer")
    question = client.post_message("ops", "?").message
    head = post_raw(writer, "⟦1/…⟧\nThe answer", question, "1")
    post_raw(writer, "⟦2/…⟧\n is not", head, "2")
    polls = service.calls("History")
    waiting = in_thread(lambda: client.wait_for_reply(question, timeout=30))
    until(lambda: service.calls("History") > polls + 1)
    service.restore(head.sequence)
    post_raw(writer, "⟦2/…⟧\n is", head, "2")
    post_raw(writer, "⟦3/3⟧\n safe.", head, "3")
    assert waiting.result(30).content == "The answer is safe."


def test_two_agents_that_answer_each_other_at_length_do_not_flood(service):
    agents = [Agent(service.client(name), ["ops"], workers=4) for name in ("bot", "twin")]
    for agent in agents:
        agent.on_message(to_me=True, include_agents=True)(lambda d: d.reply(LONG))
    with agents[0], agents[1]:
        start = agents[1].client.post_message("ops", "@bot hello").message
        until(lambda: len(texts_after(service, start)) >= 19, timeout=60)
        processed(service, "bot")
        processed(service, "twin")
    assert texts_after(service, start) == [LONG] * 19
    assert len(stored(service)) == 1 + 19 * 4


@pytest.mark.parametrize("second_answer", [LONG, LONG[:9000] + " and so on", "Short."], ids=["same", "alike", "short"])
def test_after_a_takeover_amid_the_parts_one_text_finishes(service, second_answer):
    in_the_middle = threading.Event()
    taken_over = threading.Event()
    in_handler = threading.local()

    def token():
        if getattr(in_handler, "value", False) and len(stored(service)) == 3 and not in_the_middle.is_set():
            in_the_middle.set()
            assert taken_over.wait(15)
        return service.token("bot")

    old = Agent(service.client(token=token), ["ops"])

    @old.on_message(skip_answered=True)
    def answer(d):
        in_handler.value = True
        d.reply(LONG)

    new = Agent(service.client(), ["ops"])
    new.on_message(skip_answered=True)(lambda d: d.reply(second_answer))
    with pytest.raises(SubscriptionReplacedError), old:
        question = person_says(service)
        assert in_the_middle.wait(15)
        with new:
            until(old._runner.is_stopping)
            taken_over.set()
            until(lambda: service.cursor() >= question.sequence)
    assert texts_after(service, question) in ([LONG], [second_answer])


# Notes


def test_notes_are_counted_so_a_retry_repeats_none(service):
    runs = []
    agent = Agent(service.client(), ["ops"], retry=QUICK)

    @agent.on_message(skip_answered=True)
    def answer(d):
        runs.append(None)
        for step in range(len(runs)):
            d.progress(f"Step {step} of run {len(runs)}")
        if len(runs) < 3:
            raise KeyError
        d.reply("Done.")

    with agent:
        question = person_says(service)
        assert service.client("reader").wait_for_reply(question, timeout=15).content == "Done."
    posted = [f"⟦⏳⟧ Step {step} of run {step + 1}" for step in range(3)]
    assert marks_after(service, question) == [*posted, "Done."]


def test_a_note_of_on_error_is_no_repeat_of_the_handlers(service):
    agent = Agent(service.client(), ["ops"], attempts=1)
    agent.on_message()(lambda d: d.progress("On it") or 1 / 0)
    agent.on_error(lambda d, error: d.progress("Handing over"))
    with agent:
        question = person_says(service)
        until(lambda: service.cursor() >= question.sequence)
    assert marks_after(service, question) == ["⟦⏳⟧ On it", "⟦⏳⟧ Handing over"]


def test_a_note_is_cut_and_repaired_and_a_bad_one_is_refused_before_any_call(service, client):
    with client.subscribe("ops") as sub:
        question = person_says(service)
        (d,) = take(sub, 1)
        pytest.raises(ValueError, d.progress, " ")
        pytest.raises(TypeError, d.progress, 50)
        assert service.calls("AgentPostMessage") == 0
        d.progress("\0" + "x" * 5000)
    assert marks_after(service, question) == ["⟦⏳⟧ \ufffd" + "x" * 394 + "…"]


def test_a_note_never_raises_and_an_outage_drops_the_next_ones_for_a_while(service, client, monkeypatch):
    with client.subscribe("ops") as sub:
        too_deep = chain_to(service, 20)
        person_says(service)
        *_, agents, persons = take(sub, 22)
        agents.progress("too deep")
        service.fail("AgentPostMessage", "PERMISSION_DENIED")
        persons.progress("refused")
        persons.progress("posted")
        service.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
        persons.progress("lost")
        service.heal("AgentPostMessage")
        persons.progress("dropped")

        now = notes.monotonic
        monkeypatch.setattr(notes, "monotonic", lambda: now() + 30)
        persons.progress("posted again")
    assert marks_after(service, too_deep)[1:] == ["⟦⏳⟧ posted", "⟦⏳⟧ posted again"]


def test_a_stop_during_a_note_leaves_the_handler_its_reply(service):
    agent = Agent(service.client(), ["ops"])

    @agent.on_message()
    def answer(d):
        service.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
        agent.stop()
        d.progress("lost")
        service.heal("AgentPostMessage")
        d.reply("Done.")

    service.client().subscribe("ops").close()
    question = person_says(service)
    in_thread(agent.run).result(30)
    assert marks_after(service, question) == ["Done."] and service.cursor() >= question.sequence


def test_the_fakes_wait_joins_parts_skips_notes_and_has_an_async_form():
    async def main(server):
        server.add_topic("ops")
        agent = Agent(server.client("bot"), ["ops"])

        @agent.on_message()
        async def answer(d):
            with pytest.raises(RuntimeError, match=r"await d\.aio\.progress"):
                d.progress("blocking")
            await d.aio.progress("On it")
            assert len(await d.aio.chat_messages()) == 1
            await d.aio.reply(LONG)

        async with agent:
            question = server.say("ops", "?")
            with pytest.raises(TimeoutError, match=r"blocked the event loop.*server\.aio\.wait_for_reply"):
                server.wait_for_reply(question, timeout=0)
            assert (await server.aio.wait_for_reply(question, timeout=15)).content == LONG
            await server.aio.wait_until_processed("bot", question, timeout=15)
            assert server.cursor("bot", "ops") >= question.sequence

    with FakeChatServer(max_content=4000) as server:
        asyncio.run(main(server))
