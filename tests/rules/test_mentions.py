"""Commands that name an agent, and the spellings of a name."""

import pytest

from laichat_client import Agent
from laichat_client._texts import mentions
from laichat_client.testing import FakeChatServer


def is_mentioned(name, content):
    return mentions.mentions(mentions.prose(content), [name])


@pytest.mark.parametrize(
    "content",
    [
        "/ask@helper",
        "/ask@Helper what is up?",
        "try /ask@helper.",
        "hello\n/restart_db2@helper now",
        "(/code-review@helper)",
        "**/ask@helper**",
        "/спроси@helper",
        "/ask@other /ask@helper",
    ],
)
def test_a_command_that_names_the_agent_is_a_mention(content):
    assert is_mentioned("helper", content)


@pytest.mark.parametrize(
    "content",
    [
        "/ask@other",
        "/ask",
        "/helper@other",
        "/ask@helper_bot",
        "/ask@helper.example",
        "/home/ask@helper",
        "./ask@helper",
        "~/ask@helper",
        "actions/checkout@helper",
        "/ask@helper/file",
        "/ask me@helper",
        "ssh://git@helper",
        "`/ask@helper`",
        "> /ask@helper",
    ],
)
def test_a_command_for_another_and_a_path_with_an_at_sign_are_none(content):
    assert not is_mentioned("helper", content)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Алёна", "Алена"),
        ("Ёжик", "ЕЖИК"),
        ("Але\u0308на", "Алена"),
        ("Ми\u0301ра", "Мира"),
        ("Ελένη", "ΕΛΕΝΗ"),
        ("أحمد", "احمد"),
        ("مُحَمَّد", "محمد"),
        ("علی", "علي"),
        ("שָׂרָה", "שרה"),
        ("O’Brien", "O'Brien"),
        ("Марʼяна", "Мар'яна"),
        ("on\N{NON-BREAKING HYPHEN}call", "on-call"),
        ("Sun☀\ufe0f", "Sun☀"),
    ],
)
def test_either_spelling_of_a_name_mentions_the_other(one, other):
    assert is_mentioned(one, f"@{other}, hi")
    assert is_mentioned(other, f"@{one}, hi")


@pytest.mark.parametrize(("one", "other"), [("Алёна", "Аленка"), ("Май", "Маи"), ("Hà", "Hạ"), ("\ufe0f", "x")])
def test_other_letters_make_another_name(one, other):
    assert not is_mentioned(one, f"@{other}")
    assert not is_mentioned(other, f"@{one}")


def test_an_agent_takes_commands_and_spellings_that_are_meant_for_it():
    with FakeChatServer() as server:
        server.add_topic("ops")
        client = server.client("helper")
        client.update_profile(display_name="Helper", aliases={"ru": "Алёна"})
        agent = Agent(client, ["ops"], workers=1)
        seen = []

        @agent.on_message(mentioned=True)
        def record(d):
            seen.append(d.message.content)

        with agent:
            for content in ("/ask@other", "/ask@helper", "@Алена"):
                server.wait_until_processed("helper", server.say("ops", content))
    assert seen == ["/ask@helper", "@Алена"]
