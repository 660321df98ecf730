"""A support agent: it answers mentions in context, and hands investigations to a second agent.

Replace ``ask_model``, set the LAICHAT_* variables, and run ``python support_agent.py TOPIC``.
``test_support_agent.py`` shows how to test it.
"""

import sys
from collections.abc import Callable

from laichat_client import Agent, Client, Delivery

INVESTIGATOR = "investigator"


def ask_model(instruction: str, transcript: str) -> str:
    """Call your model here. It may take minutes: nothing times out and nothing runs twice."""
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


if __name__ == "__main__":
    with Client.from_env() as client:
        build_agent(client, sys.argv[1]).run()
