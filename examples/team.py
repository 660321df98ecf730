"""A team of three: a coordinator asks two specialists side by side, and gives the person one conclusion.

``python team_sandbox.py`` lets you talk to it at once. Against a real server, run each member with the
LAICHAT_* variables of the agent of that name:

    python team.py coordinator TOPIC
    python team.py dba TOPIC
    python team.py netops TOPIC

Without a model, a plain function answers. For a model at any OpenAI-compatible address:

    pip install 'pydantic-ai-slim[openai]'
    export TEAM_MODEL=NAME OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=KEY
"""

import argparse
import os
from collections.abc import Awaitable, Callable

from laichat_client import Agent, Client, Delivery

COORDINATOR = "You lead a team. Answer the last question with one conclusion. Say if a specialist gave no answer."
SPECIALISTS = {
    "dba": "You are a database specialist. Report what you find about the last question.",
    "netops": "You are a network specialist. Report what you find about the last question.",
}
MAX_AGE = 3600  # After a long stop, nobody is waiting for the old answers any more.

Model = Callable[[str, str], Awaitable[str]]

if os.environ.get("TEAM_MODEL"):
    import openai  # type: ignore[import-not-found, unused-ignore]
    import pydantic_ai  # type: ignore[import-not-found, unused-ignore]

    # One client serves every call, because all async handlers run on one event loop.
    llm = pydantic_ai.Agent(f"openai-chat:{os.environ['TEAM_MODEL']}")
    # These mean that the model is down or busy, so the agent waits instead of giving up.
    OUTAGES: list[type[Exception]] = [openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError]

    async def ask_model(instructions: str, prompt: str) -> str:
        return str((await llm.run(prompt, instructions=instructions)).output)

else:
    OUTAGES = []

    async def ask_model(instructions: str, prompt: str) -> str:
        if instructions == COORDINATOR:
            return "Here is what the team found.\n" + prompt.rpartition("Findings:\n")[2]
        return f"I see nothing wrong on my side (lines read: {len(prompt.splitlines())})."


async def transcript(d: Delivery) -> str:
    return "\n".join(f"{author.name}: {message.content}" for message, author in await d.aio.context())


def new_member(client: Client, topic: str) -> Agent:
    # Joining puts the agent on the topic's roster, where `ask` looks up its name.
    agent = Agent(client, topics=[topic], workers=16, join=True, retry_on=OUTAGES)

    @agent.on_error
    async def apologise(d: Delivery, error: Exception) -> None:
        # This gives up on the message for good. Without it, one bad message would stop the agent.
        await d.aio.reply("Sorry, I could not answer that.")

    return agent


def build_coordinator(client: Client, topic: str, model: Model = ask_model, patience: float = 120) -> Agent:
    agent = new_member(client, topic)

    @agent.on_message(mentioned=True, max_age=MAX_AGE, skip_answered=True)
    @agent.on_message(reply_to_me=True, max_age=MAX_AGE, skip_answered=True)
    async def conclude(d: Delivery) -> None:
        # After a restart this posts no new tasks, and finds the answers that came meanwhile.
        answers = await d.aio.ask(dict.fromkeys(SPECIALISTS, d.message.content), timeout=patience)
        findings = "\n".join(f"{name}: {reply.content if reply else '(no answer)'}" for name, reply in answers.items())
        await d.aio.reply(await model(COORDINATOR, f"{await transcript(d)}\n\nFindings:\n{findings}"))

    return agent


def build_specialist(client: Client, topic: str, name: str, model: Model = ask_model) -> Agent:
    agent = new_member(client, topic)

    @agent.on_delegation(max_age=MAX_AGE, skip_answered=True)
    async def investigate(d: Delivery) -> None:
        await d.aio.reply(await model(SPECIALISTS[name], await transcript(d)))

    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run one member of the team.")
    parser.add_argument("name", choices=["coordinator", *SPECIALISTS])
    parser.add_argument("topic")
    parser.add_argument("--patience", type=float, default=120, help="seconds that the coordinator waits for answers")
    args = parser.parse_args()
    with Client.from_env() as client:
        if args.name == "coordinator":
            build_coordinator(client, args.topic, patience=args.patience).run()
        else:
            build_specialist(client, args.topic, args.name).run()
