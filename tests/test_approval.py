"""examples/approval.py: an action runs at most once, only after its asker's yes, and as it was shown."""

import runpy
import threading

import pytest

from laichat_client import AuthorType, SubscriptionReplacedError

from .support.waiting import ROOT, until

EXAMPLE = runpy.run_path(str(ROOT / "examples/approval.py"))


class Chat:
    def __init__(self, server):
        self.server = server
        self.restarted = []
        server.rewind("helper", "general")

    def agent(self, **options):
        options.setdefault("act", self.restarted.append)
        return EXAMPLE["build_agent"](self.server.client("helper"), "general", **options)

    def replies(self, message):
        self.server.wait_until_processed("helper", message, timeout=15)
        return [m for m in self.server.messages("general") if m.reply_to_message_id == message.id]

    def say(self, content, **options):
        """Return the texts of the agent's replies."""
        return [reply.content for reply in self.replies(self.server.say("general", content, **options))]

    def proposal(self, **options):
        (proposal,) = self.replies(self.server.say("general", "@helper web-1 is stuck", **options))
        return proposal


@pytest.fixture
def chat(chat_server):
    return Chat(chat_server)


@pytest.mark.parametrize("yes", ["yes", " Yes! ", "@helper YES."])
def test_the_action_waits_for_the_askers_yes(chat, yes):
    with chat.agent():
        proposal = chat.proposal()
        assert (proposal.content.startswith("May I restart web-1?"), chat.restarted) == (True, [])
        assert chat.say(yes, reply_to=proposal) == ["Restarted web-1."]
    assert chat.restarted == ["web-1"]


def test_a_yes_from_a_stranger_an_agent_or_an_integration_does_nothing(chat):
    with chat.agent():
        proposal = chat.proposal()
        assert chat.say("yes", reply_to=proposal, author="Bob") == ["Only the person who asked can decide."]
        chat.say("yes", reply_to=proposal, author="ci", author_type=AuthorType.INTEGRATION)
        chat.replies(chat.server.client("dba").reply(proposal, "yes").message)
        assert chat.restarted == []
        assert chat.say("yes", reply_to=proposal) == ["Restarted web-1."]


def test_an_integration_gets_no_proposal_to_approve(chat):
    with chat.agent():
        assert chat.say("@helper web-1 is stuck", author="ci", author_type=AuthorType.INTEGRATION) == []


def test_only_a_plain_yes_under_the_proposal_counts(chat):
    with chat.agent():
        proposal = chat.proposal()
        (other,) = chat.replies(chat.server.say("general", "@helper hello"))
        forged = chat.server.say("general", proposal.content, reply_to=other)
        chat.say("yes, but not now", reply_to=proposal)
        chat.say("yes\n" + "x" * 630_000, reply_to=proposal)
        for parent in (None, other, forged):
            chat.say("yes", reply_to=parent)
    assert chat.restarted == []


@pytest.mark.parametrize("first, restarted", [("yes", ["web-1"]), ("no", [])])
def test_a_second_decision_changes_nothing(chat, first, restarted):
    with chat.agent():
        proposal = chat.proposal()
        chat.server.say("general", first, reply_to=proposal)
        assert chat.say("yes", reply_to=proposal)[0].startswith("This is decided")
    assert chat.restarted == restarted


def test_a_lost_response_to_the_claim_still_lets_the_action_run_once(chat):
    with chat.agent():
        proposal = chat.proposal()
        chat.server.fail_next("AgentPostMessage", "UNAVAILABLE", after_commit=True)
        assert chat.say("yes", reply_to=proposal) == ["Restarted web-1."]
    assert chat.restarted == ["web-1"]


def test_deploys_and_a_model_that_changes_its_mind_leave_the_shown_action_to_run_once(chat):
    def deploy():
        chat.server.rewind("helper", "general")  # As if no ACK had ever been stored.
        return chat.agent(choose=lambda request: "db-1")

    with chat.agent():
        proposal = chat.proposal()
    with deploy():
        chat.replies(proposal)
    yes = chat.server.say("general", "yes", reply_to=proposal)
    for _ in range(2):
        with deploy():
            assert [reply.content for reply in chat.replies(yes)] == ["Restarted web-1."]
    assert chat.restarted == ["web-1"]


def test_a_successor_does_not_repeat_an_action_that_is_still_running(chat):
    finish = threading.Event()

    def slow(host):
        chat.restarted.append(host)
        finish.wait(15)

    with pytest.raises(SubscriptionReplacedError), chat.agent(act=slow):
        yes = chat.server.say("general", "yes", reply_to=chat.proposal())
        until(lambda: chat.restarted)
        with chat.agent():
            assert "check the host" in chat.replies(yes)[0].content
        finish.set()
    assert chat.restarted == ["web-1"]


def test_an_action_that_fails_is_reported_and_not_repeated(chat):
    def failing(host):
        chat.restarted.append(host)
        raise OSError("no route to host")

    with chat.agent(act=failing):
        assert chat.say("yes", reply_to=chat.proposal())[0].startswith("The restart of web-1 failed")
    assert chat.restarted == ["web-1"]


@pytest.mark.parametrize("suggestion", ["", "a\0b", "\ud83d", "web-1; reboot", "x" * 5000], ids=range(5))
def test_a_models_suggestion_outside_the_list_is_not_proposed(chat, suggestion):
    with chat.agent(choose=lambda request: suggestion):
        assert chat.proposal().content.startswith("I can restart only")


def test_no_proposal_is_made_where_the_chain_has_no_room_for_the_answer(chat):
    chain = [chat.server.say("general", "root", author="Bob")]
    for _ in range(19):
        chain.append(chat.server.say("general", "more", author="Bob", reply_to=chain[-1]))
    with chat.agent():
        assert chat.say("yes", reply_to=chat.proposal(reply_to=chain[16])) == ["Restarted web-1."]
        assert "too deep" in chat.proposal(reply_to=chain[17]).content
        # This reply lands under Bob's message, so as a proposal it would be his to approve.
        chat.say("@helper web-1 is stuck", reply_to=chain[19])
    assert "too deep" in chat.server.messages("general")[-1].content
