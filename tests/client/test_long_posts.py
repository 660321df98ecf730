"""Posting a text that the server finds too long: whole, and once, whatever happens between its parts."""

import itertools
import threading
from contextlib import closing

import pytest

from laichat_client import (
    IdempotencyConflictError,
    InvalidArgumentError,
    PermissionDeniedError,
    ReplyDepthError,
    whole_texts,
)
from laichat_client._calls.keys import reply_key

from ..support.services import FakeService
from ..support.texts import all_calls, chain_to, essay, limited_service, marks_after, person_says, stored, texts_after
from ..support.waiting import QUICK, Child, in_thread, warnings_in

LONG = essay(13_000)
ALIKE = LONG[:9000] + essay(6000, "other")
UNLIKE = essay(9000, "other")
MARKS = ["⟦1/…⟧", "⟦2/…⟧", "⟦3/…⟧", "⟦4/4⟧"]


def pytest_generate_tests(metafunc):
    if "peer_flags" in metafunc.fixturenames:
        kinds = ["", "-key-first", "-trim -vague"] if metafunc.config.getoption("--peer") else [""]
        metafunc.parametrize("peer_flags", kinds)


@pytest.fixture
def service(request, peer_flags):
    with closing(limited_service(request.config, 4000, *peer_flags.split())) as running:
        yield running


def client_that(service, act, *, after_parts):
    """A client that calls ``act`` between two parts of a reply. Its token provider runs before every call."""
    calls = itertools.count()

    def token():
        if next(calls) == 1 + after_parts:  # The first call is the refused post of the whole text.
            act()
        return service.token("bot")

    return service.client(token=token, retry=QUICK)


def test_a_long_reply_is_posted_in_parts_and_only_once(service, client):
    question = person_says(service)
    first = client.reply(question, LONG)
    head, *later = stored(service)[1:]
    assert marks_after(service, question) == MARKS
    assert head.reply_to_message_id == question.id and {part.reply_to_message_id for part in later} == {head.id}
    assert (first.message.id, first.message.content, first.duplicated) == (head.id, LONG, False)

    for text in (LONG, ALIKE, "Short."):
        again = client.reply(question, text)
        assert (again.message, again.duplicated) == (first.message, True)
    assert marks_after(service, question) == MARKS


def test_a_text_that_fits_is_one_call_with_the_key_and_bytes_of_earlier_releases(service, client):
    question = person_says(service)
    before = all_calls(service)
    posted = client.reply(question, "Fine ⟦1/…⟧").message
    assert (all_calls(service) - before, posted.content) == (1, "Fine ⟦1/…⟧")
    assert client.post_message(
        "ops", "?", reply_to=question, idempotency_key=reply_key(question.id, "reply")
    ).duplicated
    assert client.reply(question, LONG).message == posted
    assert marks_after(service, question) == ["Fine ⟦1/…⟧"]


@pytest.mark.parametrize("limit", [500, 1500, 2000, 10_000])
def test_any_limit_from_500_up_works_within_seven_more_calls(request, service, peer_flags, limit):
    with closing(limited_service(request.config, limit, *peer_flags.split())) as service:
        question = person_says(service)
        with pytest.raises(KeyboardInterrupt):  # The worst case: another text has left a head behind.
            client_that(service, interrupt, after_parts=1 + [10_000, 2000, 1500, 500].index(limit)).reply(
                question, LONG
            )
        assert marks_after(service, question) == ["⟦1/…⟧"]
        before = all_calls(service)
        service.client().reply(question, UNLIKE + UNLIKE)
        calls = all_calls(service) - before
        assert texts_after(service, question) == [UNLIKE + UNLIKE]
        assert calls <= len(marks_after(service, question)) - 1 + 7


def interrupt():
    raise KeyboardInterrupt


def test_a_limit_in_bytes_holds_for_a_text_that_changes_script(start_peer, peer_flags):
    service = start_peer("-content-max-bytes", "4096", *peer_flags.split())
    for text in (essay(4500) + "猫" * 4000 + "🙂" * 2000, "猫" * 4000 + essay(4500)):
        question = person_says(service)
        service.client().reply(question, text)
        assert texts_after(service, question) == [text]


def test_a_text_over_the_size_of_a_grpc_message_is_posted_in_parts(fake):
    text = essay(5_000_000)
    assert fake.client().post_message("ops", text, split=True).message.content == text
    assert [one.content for one in whole_texts(stored(fake))] == [text]


def test_the_first_refusal_is_raised_if_no_parts_would_do(service, client):
    question = person_says(service)
    with pytest.raises(InvalidArgumentError, match="300,000 characters, whole and in up to 50 parts") as raised:
        client.reply(question, "x" * 300_000)
    assert raised.value.idempotency_key == reply_key(question.id, "reply")
    assert marks_after(service, question) == []


def test_each_part_gets_the_timeout_anew():
    with closing(FakeService(max_content=500)) as slow:
        slow.delay("AgentPostMessage", 0.1)
        text = essay(15_000)
        assert slow.client().post_message("ops", text, split=True, timeout=2).message.content == text
        assert slow.calls("AgentPostMessage") > 30


def test_a_post_is_split_only_on_request_and_a_task_never(service, client):
    question = person_says(service)
    dba = service.client("dba").get_my_participant()
    pytest.raises(InvalidArgumentError, client.post_message, "ops", LONG)
    pytest.raises(InvalidArgumentError, client.reply, question, LONG, delegate_to=dba).match("never split")
    with pytest.raises(ValueError, match="a task is never split"):
        client.post_message("ops", LONG, delegate_to=dba, split=True)
    with pytest.raises(TypeError, match="split must be True or False"):
        client.post_message("ops", LONG, split="no")
    assert client.post_message("ops", LONG, split=True).message.reply_to_message_id is None
    assert texts_after(service, question) == [LONG]


def test_an_error_from_a_later_part_carries_the_key_that_finishes_the_post(service, client):
    start = person_says(service)
    failing = client_that(service, lambda: service.fail("AgentPostMessage", "PERMISSION_DENIED"), after_parts=2)
    with pytest.raises(PermissionDeniedError) as raised:
        failing.post_message(service.topic_id, LONG, split=True)
    assert texts_after(service, start) == []
    key = raised.value.idempotency_key
    assert not client.post_message("ops", LONG, split=True, idempotency_key=key).duplicated
    assert marks_after(service, start) == MARKS
    with pytest.raises(IdempotencyConflictError):
        client.post_message("ops", LONG, split=True, idempotency_key=key, reply_to=start)


WRITERS = """
    import itertools, sys, threading
    from laichat_client import Client

    text = sys.stdin.readline().rstrip("\\n").replace("|", "\\n")
    paused = threading.Semaphore(0)

    def write(question, parts):
        calls = itertools.count()

        def token():
            if next(calls) == 2 + parts:  # The first two calls get the question, and the refusal.
                paused.release()
                threading.Event().wait()
            return sys.argv[1]

        Client.from_env(token=token).reply(question, text)

    for case in sys.argv[2:]:
        threading.Thread(target=write, args=[case[1:], int(case[0])]).start()
        paused.acquire()
    print("paused")
"""


def test_after_a_kill_at_any_part_exactly_one_text_finishes(service, client, caplog):
    cases = [(parts, text, person_says(service)) for parts in (1, 2, 3, 4) for text in (LONG, ALIKE, UNLIKE, "Short.")]
    arguments = [f"{parts}{question.id}" for parts, _, question in cases]
    with Child.running(WRITERS, service.token("bot"), *arguments, env=service.environment()) as child:
        child.tell(LONG.replace("\n", "|"))
        assert child.line() == "paused"
    assert len(stored(service)) == len(cases) + 4 * (1 + 2 + 3 + 4)

    for parts, text, question in cases:
        before = len(stored(service))
        result = client.reply(question, text)
        winner = LONG if parts == 4 else text
        assert (result.message.content, result.duplicated) == (winner, parts == 4)
        if text == LONG:
            assert len(stored(service)) - before == 4 - parts
        for other in (LONG, ALIKE, "Short."):
            assert client.reply(question, other).message == result.message
        assert client.wait_for_reply(question, timeout=0) is None  # Its own reply does not count.
        assert service.client("reader").wait_for_reply(question, timeout=0).content == winner
        conversation = [one for one in whole_texts(stored(service)) if one.root_message_id == question.id]
        assert [one.content for one in conversation[1:]] == [winner]
    assert any("a different text was dropped" in warning for warning in warnings_in(caplog))


@pytest.mark.parametrize("after_parts", range(4))
def test_a_lost_response_repeats_no_part(service, after_parts):
    def lose_the_next_response():
        service.fail("AgentPostMessage", "UNAVAILABLE", after_commit=True)

    question = person_says(service)
    assert (
        client_that(service, lose_the_next_response, after_parts=after_parts).reply(question, LONG).message.content
        == LONG
    )
    assert marks_after(service, question) == MARKS


@pytest.mark.parametrize("after_parts", range(4))
@pytest.mark.parametrize("rival", [LONG, ALIKE, UNLIKE, "Short."], ids=["same", "alike", "unlike", "short"])
def test_a_writer_that_is_overtaken_returns_the_text_that_finished(service, client, after_parts, rival):
    question = person_says(service)
    result = client_that(service, lambda: client.reply(question, rival), after_parts=after_parts).reply(question, LONG)
    assert (result.message.content, result.duplicated) == (rival, True)
    assert texts_after(service, question) == [rival]


def test_a_part_that_another_text_has_taken_meanwhile_is_not_mixed_in(service):
    def die_after_part_3():
        if marks_after(service, question)[-1] == "⟦3/…⟧":
            interrupt()
        return service.token("bot")

    def overtake():
        pytest.raises(KeyboardInterrupt, service.client(token=die_after_part_3).reply, question, ALIKE)

    question = person_says(service)
    assert client_that(service, overtake, after_parts=1).reply(question, LONG).message.content == LONG
    assert texts_after(service, question) == [LONG]


def test_of_three_writers_at_once_one_finishes(service):
    clients = [service.client() for _ in range(3)]
    for texts in [(LONG, LONG, LONG), (LONG, ALIKE, UNLIKE), (LONG, ALIKE, "Short.")] * 3:
        question = person_says(service)
        together = threading.Barrier(3)

        def write(client, text, question=question, together=together):
            together.wait()
            return client.reply(question, text).message.content

        results = [in_thread(write, *one) for one in zip(clients, texts, strict=True)]
        (winner,) = {result.result(30) for result in results}
        assert winner in texts and texts_after(service, question) == [winner]


@pytest.mark.parametrize(("after_parts", "kept"), [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_a_restore_amid_the_parts_leaves_one_whole_text(service, client, after_parts, kept):
    question = person_says(service)
    writer = client_that(service, lambda: service.restore(question.sequence + kept), after_parts=after_parts)
    assert writer.reply(question, LONG).message.content == LONG
    assert client.reply(question, ALIKE).message.content == LONG
    answers = [one.content for one in whole_texts(stored(service)) if one.reply_to_message_id == question.id]
    assert answers == [LONG]


def test_two_writers_finish_one_text_when_a_restore_removes_the_last_part_of_one(service):
    question = person_says(service)
    # The second writer's calls are for the whole text, the head, the stored parts and the last part.
    second = client_that(service, lambda: service.restore(question.sequence + 2), after_parts=3)
    first = client_that(service, lambda: second.reply(question, LONG), after_parts=3)
    assert first.reply(question, LONG).message.content == LONG
    assert marks_after(service, question) == MARKS


@pytest.mark.parametrize("depth", [18, 19, 20])
def test_a_long_answer_to_a_person_moves_up_to_make_room(service, client, depth):
    question = person_says(service, reply_to=chain_to(service, depth - 1))
    head = client.reply(question, LONG).message
    assert head.reply_depth == 19 and texts_after(service, question) == [LONG]
    assert client.reply(question, "Short.").message == head  # It would choose another parent.

    question = person_says(service, reply_to=chain_to(service, depth - 1))
    short = client.reply(question, "Short.").message
    assert client.reply(question, LONG).message == short


def test_without_room_a_task_gets_the_refusal_and_another_agent_the_depth_error(service, client):
    lead = service.client("lead")
    me = client.get_my_participant()

    def task_at(depth):
        return lead.post_message("ops", "Look.", reply_to=chain_to(service, depth - 1), delegate_to=me).message

    assert client.reply(task_at(18), LONG).message.content == LONG
    pytest.raises(InvalidArgumentError, client.reply, task_at(19), LONG)
    pytest.raises(ReplyDepthError, client.reply, task_at(20), LONG)
    deep = chain_to(service, 19)
    pytest.raises(ReplyDepthError, client.reply, deep, LONG)
    pytest.raises(ReplyDepthError, client.post_message, "ops", LONG, reply_to=deep.id, split=True)
    assert marks_after(service, deep) == []


def test_what_cannot_be_stored_is_repaired_in_a_reply_and_refused_in_a_plain_post(fake):
    client = fake.client()
    broken = "a\0b \ud83d c \ud83d\ude00"
    assert client.reply(person_says(fake), broken).message.content == "a\ufffdb \ufffd c 😀"
    assert client.post_message("ops", broken, split=True).message.content == "a\ufffdb \ufffd c 😀"
    pytest.raises(ValueError, client.post_message, "ops", broken)
    with pytest.raises(ValueError, match="content is empty"):
        client.reply(person_says(fake), " \n")


def test_a_mark_that_begins_the_applications_text_gets_square_brackets(caplog):
    with closing(FakeService(max_content=4000)) as service:
        client = service.client()
        question = person_says(service)
        assert client.post_message("ops", "⟦1/…⟧\nx").message.content == "[1/…]\nx"
        for _ in range(2):
            assert client.reply(question, " \n⟦⏳⟧ x").message.content == " \n[⏳] x"
        assert client.reply(question, f"⟦2/2⟧\n{LONG}", step="long").message.content == f"[2/2]\n{LONG}"
    assert warnings_in(caplog) == []
