"""How to test an agent. The fixtures come with laichat-client; run ``pytest``."""

from support_agent import build_agent, build_investigator


def echo_model(instruction, transcript):
    return transcript


def test_a_mention_is_answered_with_the_conversation_as_context(chat_server, chat_client):
    with build_agent(chat_client, "general", echo_model):
        report = chat_server.say("general", "The site is slow.", author="Bob")
        question = chat_server.say("general", "@мира, why?", author="Alice", reply_to=report)
        chat_server.wait_until_processed("helper", question)

    *_, answer = chat_server.messages("general")
    assert answer.reply_to_message_id == question.id
    assert answer.content == "Bob: The site is slow.\nAlice: @мира, why?"


def test_an_investigation_is_delegated_and_concluded(chat_server, chat_client):
    investigator = build_investigator(chat_server.client("investigator"), "general", lambda *_: "The disk is full.")

    with investigator, build_agent(chat_client, "general", echo_model):
        chat_server.say("general", "@Mira please investigate")
        for turn in ("helper", "investigator", "helper"):
            chat_server.wait_until_processed(turn, chat_server.messages("general")[-1])

    _, task, findings, conclusion = chat_server.messages("general")
    assert task.delegation.target_author_id == findings.author_id
    assert conclusion.content.endswith("investigator: The disk is full.")


def test_a_lost_reply_is_not_posted_twice(chat_server, chat_client):
    chat_server.fail_next("AgentPostMessage", "UNAVAILABLE", after_commit=True)
    with build_agent(chat_client, "general"):
        chat_server.wait_until_processed("helper", chat_server.say("general", "@Mira hello"))

    assert len(chat_server.messages("general")) == 2


def test_a_broken_model_leads_to_an_apology(chat_server, chat_client):
    with build_agent(chat_client, "general", lambda instruction, transcript: 1 / 0):
        chat_server.wait_until_processed("helper", chat_server.say("general", "@Mira hello"), timeout=15)

    assert chat_server.messages("general")[-1].content.startswith("Sorry")
