"""How to test agents. The ``chat_server`` fixture comes with laichat-client; run ``pytest``."""

import pytest
from team import build_coordinator, build_specialist

from laichat_client import HandlerError, whole_texts


async def echo(instructions, chat):
    """As the coordinator's model, this shows in the conclusion what a real one would have read."""
    return chat[-1]["content"]


def specialist(chat_server, name, finding):
    async def model(instructions, chat):
        return finding

    return build_specialist(chat_server.client(name), "general", name, model)


def conclusions(chat_server, question):
    """Wait for the coordinator, and return its replies. Its tasks are replies too, so leave them out."""
    chat_server.wait_until_processed("coordinator", question, timeout=15)
    replies = [m for m in whole_texts(chat_server.messages("general")) if m.reply_to_message_id == question.id]
    return [m.content for m in replies if not m.delegation]


@pytest.fixture
def specialists(chat_server):
    with specialist(chat_server, "dba", "A lock is held."), specialist(chat_server, "netops", "No packet loss."):
        yield


def test_the_conclusion_draws_on_the_conversation_and_both_specialists(chat_server, specialists):
    with build_coordinator(chat_server.client("coordinator"), "general", echo):
        chat_server.say("general", "The site is slow.", author="Bob")
        question = chat_server.say("general", "@coordinator why?", author="Alice")
        (conclusion,) = conclusions(chat_server, question)

    assert conclusion.startswith('<message from="Bob">The site is slow.</message>')
    assert '<message from="Alice">@coordinator why?</message>' in conclusion
    assert conclusion.endswith("dba: A lock is held.\nnetops: No packet loss.")


def test_a_silent_specialist_does_not_hold_up_the_conclusion(chat_server):
    chat_server.client("netops").sync_topic_memberships(["general"])  # On the roster, but not running.
    coordinator = build_coordinator(chat_server.client("coordinator"), "general", echo, patience=2)

    with specialist(chat_server, "dba", "A lock is held."), coordinator:
        (conclusion,) = conclusions(chat_server, chat_server.say("general", "@coordinator why?"))

    assert conclusion.endswith("dba: A lock is held.\nnetops: (no answer)")


def test_a_question_from_yesterday_is_left_alone(chat_server, specialists):
    with build_coordinator(chat_server.client("coordinator"), "general", echo):
        question = chat_server.say("general", "@coordinator why?", age=24 * 3600)

        assert conclusions(chat_server, question) == []


def test_a_blank_answer_leads_to_an_apology(chat_server, specialists):
    async def speechless(instructions, chat):
        return " " if "why?" in chat[-1]["content"] else "Hello."

    with build_coordinator(chat_server.client("coordinator"), "general", speechless):
        question = chat_server.say("general", "@coordinator why?")

        assert conclusions(chat_server, question) == ["Sorry, I could not answer that."]


def test_an_expired_key_stops_the_agent_and_the_question_waits(chat_server, specialists):
    async def expired(instructions, chat):
        raise PermissionError("the key has expired")

    chat_server.rewind("coordinator", "general")
    question = chat_server.say("general", "@coordinator why?")
    with pytest.raises(HandlerError, match="expired"):
        build_coordinator(chat_server.client("coordinator"), "general", expired).run()

    assert chat_server.cursor("coordinator", "general") < question.sequence
