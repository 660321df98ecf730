"""A support agent: it answers mentions in context, and hands investigations to a second agent.

Replace ``ask_model`` and set the LAICHAT_* variables. ``test_support_agent.py`` shows how to test it.

    python support_agent.py TOPIC
    python support_agent.py TOPIC --investigator    # with the token of the agent "investigator"
"""

import sys
from collections.abc import Callable

from laichat_client import Agent, Client, Delivery

INVESTIGATOR = "investigator"


def ask_model(instruction: str, transcript: str) -> str:
    """Call your model here. It may take minutes. After a failure or a kill it runs again, but is posted once."""
    return f"{instruction} I have read {len(transcript.splitlines())} lines."


def build_agent(client: Client, topic: str, model: Callable[[str, str], str] = ask_model) -> Agent:
    client.update_profile(display_name="Mira", aliases={"ru": "Мира"}, role="Support")
    client.sync_topic_memberships([topic])
    agent = Agent(client, topics=[topic], workers=8)

    def transcript(d: Delivery) -> str:
        chain = client.get_reply_chain(d.message)
        authors = client.get_participants(message.author_id for message in chain)
        names = {author_id: author.display_name or author.agent_id for author_id, author in authors.items()}
        return "\n".join(f"{names.get(message.author_id) or 'Someone'}: {message.content}" for message in chain)

    @agent.on_message(r"(?i)\binvestigate\b", mentioned=True)
    def delegate(d: Delivery) -> None:
        d.reply(model("Describe the task for a colleague.", transcript(d)), delegate_to=INVESTIGATOR)

    @agent.on_message(mentioned=True)
    @agent.on_message(reply_to_me=True)
    def answer(d: Delivery) -> None:
        d.reply(model("Answer the last message.", transcript(d)))

    @agent.on_delegation_reply()
    def conclude(d: Delivery) -> None:
        d.reply(model("Sum up the findings.", transcript(d)))

    @agent.on_error
    def apologise(d: Delivery, error: Exception) -> None:
        d.reply("Sorry, I could not answer that.")  # The error is logged; the chat is no place for it.

    return agent


def build_investigator(client: Client, topic: str, model: Callable[[str, str], str] = ask_model) -> Agent:
    client.sync_topic_memberships([topic])  # Others find an agent_id on the topic's roster.
    agent = Agent(client, topics=[topic], workers=8)

    @agent.on_delegation()
    def investigate(d: Delivery) -> None:
        d.reply(model("Investigate.", d.message.content))

    return agent


if __name__ == "__main__":
    build = build_investigator if "--investigator" in sys.argv[2:] else build_agent
    with Client.from_env() as client:
        build(client, sys.argv[1]).run()
