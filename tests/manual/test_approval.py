"""examples/approval.py: a call runs at most once, only after its asker's yes, and as it was shown."""

import importlib.util
import threading
from pathlib import Path

import pytest

from laichat_client import AuthorType, SubscriptionReplacedError

from ..support.waiting import ROOT, until

DONE = ["Done: ok"]


class Chat:
    """A fresh copy of the example, whose one tool records its calls."""

    def __init__(self, server, folder):
        spec = importlib.util.spec_from_file_location("approval", ROOT / "examples/approval.py")
        self.example = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.example)
        self.example.DATABASE = str(folder / "approvals.sqlite")
        self.example.TOOLS["restart"] = self.restart
        self.server = server
        self.restarted = []

    def restart(self, host):
        self.restarted.append(host)
        return "ok"

    def agent(self):
        """Each one gets every message again, as if no ACK had ever been stored."""
        self.server.rewind("helper", "general")
        return self.example.build_agent(self.server.client("helper"), "general")

    def replies(self, message):
        self.server.wait_until_processed("helper", message, timeout=15)
        return [m for m in self.server.messages("general") if m.reply_to_message_id == message.id]

    def say(self, content, **options):
        """Return the texts of the agent's replies."""
        return [reply.content for reply in self.replies(self.server.say("general", content, **options))]

    def answer_to(self, content, **options):
        (answer,) = self.replies(self.server.say("general", content, **options))
        return answer

    def proposal(self, **options):
        return self.answer_to("@helper restart web-1", **options)


@pytest.fixture
def chat(chat_server, tmp_path):
    return Chat(chat_server, tmp_path)


@pytest.mark.parametrize("yes", ["yes", " Yes! ", "@helper YES.", "Да"], ids=ascii)
def test_the_call_waits_for_the_askers_yes(chat, yes):
    with chat.agent():
        proposal = chat.proposal()
        assert ("restart {'host': 'web-1'}" in proposal.content, chat.restarted) == (True, [])
        assert chat.say(yes, reply_to=proposal) == DONE
    assert chat.restarted == ["web-1"]


def test_any_tool_runs_with_the_arguments_that_were_shown(chat):
    arguments = {"to": ["Мира"], "body": "a\n```\n\u202eb\0\ud83d", "copies": 2}
    calls = []
    chat.example.TOOLS["mail"] = lambda **given: calls.append(given)
    chat.example.choose_call = lambda d: ("mail", arguments)
    with chat.agent():
        proposal = chat.proposal()
        chat.say("yes", reply_to=proposal)
    assert r"mail {'to': ['Мира'], 'body': 'a\n```\n\u202eb\x00\ud83d', 'copies': 2}" in proposal.content
    assert calls == [arguments]


@pytest.mark.parametrize("unclear", ["yes please", "yes?", "no, not web-1", "@helper no, restart web-2"])
def test_another_reply_gets_a_hint_and_a_reply_to_the_hint_counts(chat, unclear):
    with chat.agent():
        hint = chat.answer_to(unclear, reply_to=chat.proposal())
        assert (hint.content.startswith("Please reply with just yes or no."), chat.restarted) == (True, [])
        assert chat.say("yes", reply_to=hint) == DONE
    assert chat.restarted == ["web-1"]


def test_a_late_yes_runs_nothing(chat):
    with chat.agent():
        proposal = chat.proposal()
        chat.example.sql("UPDATE calls SET expires = expires - 3601")
        assert chat.say("yes", reply_to=proposal) == ["This has expired. Please ask again."]
    assert chat.restarted == []


def test_a_yes_from_a_stranger_an_agent_or_an_integration_does_nothing(chat):
    with chat.agent():
        proposal = chat.proposal()
        assert chat.say("yes", reply_to=proposal, author="Bob") == ["Only the person who asked can decide."]
        chat.say("yes", reply_to=proposal, author="ci", author_type=AuthorType.INTEGRATION)
        chat.replies(chat.server.client("dba").reply(proposal, "yes").message)
        assert chat.restarted == []
        assert chat.say("yes", reply_to=proposal) == DONE


def test_an_integration_gets_no_proposal_to_approve(chat):
    with chat.agent():
        assert chat.say("@helper restart web-1", author="ci", author_type=AuthorType.INTEGRATION) == []


def test_a_yes_elsewhere_does_not_count(chat):
    with chat.agent():
        proposal = chat.proposal()
        other = chat.answer_to("@helper hello")
        forged = chat.server.say("general", proposal.content, reply_to=other)
        for parent in (None, other, forged):
            chat.say("@helper yes", reply_to=parent)
    assert chat.restarted == []


@pytest.mark.parametrize("first, restarted", [("yes", ["web-1"]), ("no", []), ("нет", [])], ids=ascii)
def test_a_second_decision_changes_nothing(chat, first, restarted):
    with chat.agent():
        proposal = chat.proposal()
        chat.server.say("general", first, reply_to=proposal)
        assert chat.say("yes", reply_to=proposal)[0].startswith("This was decided before.")
    assert chat.restarted == restarted


def test_a_lost_response_to_the_proposal_leaves_it_open(chat):
    with chat.agent():
        chat.server.fail_next("AgentPostMessage", "UNAVAILABLE", after_commit=True)
        assert chat.say("yes", reply_to=chat.proposal()) == DONE


def test_restarts_and_a_model_that_changes_its_mind_leave_the_shown_call_to_run_once(chat):
    with chat.agent():
        proposal = chat.proposal()
    chat.example.sql("DELETE FROM posts")  # As if it was killed right after the post.
    chat.example.choose_call = lambda d: ("restart", {"host": "db-1"})
    yes = chat.server.say("general", "yes", reply_to=proposal)
    for _ in range(2):
        with chat.agent():
            assert [reply.content for reply in chat.replies(yes)] == DONE
    assert chat.restarted == ["web-1"]


def test_a_yes_to_an_earlier_runs_text_does_not_approve_this_runs_call(chat):
    with chat.agent():
        proposal = chat.proposal()
    Path(chat.example.DATABASE).unlink()
    chat.example.choose_call = lambda d: ("restart", {"host": "db-1"})
    with chat.agent():
        assert "db-1" in chat.answer_to("yes", reply_to=proposal).content  # It is a new proposal.
    assert chat.restarted == []


def test_a_successor_does_not_repeat_a_call_that_is_still_running(chat):
    finish = threading.Event()

    def slow(host):
        chat.restarted.append(host)
        finish.wait(15)

    chat.example.TOOLS["restart"] = slow
    with pytest.raises(SubscriptionReplacedError), chat.agent():
        yes = chat.server.say("general", "yes", reply_to=chat.proposal())
        until(lambda: chat.restarted)
        with chat.agent():
            assert "Check whether it ran" in chat.replies(yes)[0].content
        finish.set()
    assert chat.restarted == ["web-1"]


def test_a_call_that_fails_is_reported_and_not_repeated(chat):
    def failing(host):
        chat.restarted.append(host)
        raise OSError("no route to host")

    chat.example.TOOLS["restart"] = failing
    with chat.agent():
        assert chat.say("yes", reply_to=chat.proposal())[0].startswith("The call failed.")
    assert chat.restarted == ["web-1"]


@pytest.mark.parametrize("result", ["a\0b\ud83d", "x" * (5 << 20)], ids=["no text", "huge"])
def test_any_result_of_a_tool_is_reported(chat, result):
    chat.example.TOOLS["restart"] = lambda host: result
    with chat.agent():
        assert chat.say("yes", reply_to=chat.proposal())[0].startswith(f"Done: {result[0]}")


@pytest.mark.parametrize(
    "name, host, refusal", [("reboot", "web-1", "I have no tool"), ("restart", "x" * 2000, "too long")], ids=range(2)
)
def test_an_unknown_tool_and_a_call_that_one_message_cannot_show_are_refused(chat, name, host, refusal):
    chat.example.choose_call = lambda d: (name, {"host": host})
    with chat.agent():
        answer = chat.proposal()
        assert refusal in answer.content
        chat.say("yes", reply_to=answer)
    assert chat.restarted == []


def test_no_proposal_is_made_where_the_chain_has_no_room_for_the_yes(chat):
    chain = [chat.server.say("general", "root", author="Bob")]
    for _ in range(18):
        chain.append(chat.server.say("general", "more", author="Bob", reply_to=chain[-1]))
    with chat.agent():
        chat.say("yes", reply_to=chat.proposal(reply_to=chain[17]))
        assert chat.restarted == ["web-1"]
        assert "too deep" in chat.proposal(reply_to=chain[18]).content
