"""A team of three: a coordinator asks two specialists side by side, and gives the person one conclusion.

``python team_sandbox.py`` lets you talk to it at once. Against a real server, run each member with the
LAICHAT_* variables of the agent of that name:

    python team.py coordinator TOPIC
    python team.py dba TOPIC
    python team.py netops TOPIC

Without a model, a plain function answers. For a model at any OpenAI-compatible address:

    pip install openai
    export TEAM_MODEL=NAME OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=KEY
"""

import argparse
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from laichat_client import Agent, Client, Delivery, InvalidArgumentError, MessageTooLargeError

COORDINATOR = "You lead a team. Answer the last question with one conclusion. Say if a specialist gave no answer."
SPECIALISTS = {
    "dba": "You are a database specialist. Report what you find about the last question.",
    "netops": "You are a network specialist. Report what you find about the last question.",
}
FINDINGS = "\n\nFindings:\n"
MAX_AGE = 3600  # After a long stop, nobody is waiting for the old answers any more.
MAX_FINDING = 8000  # A model may refuse a long prompt with a 429, which would be retried for ever.

Model = Callable[[str, list[Any]], Awaitable[str]]

if os.environ.get("TEAM_MODEL"):
    import openai  # type: ignore[import-not-found, unused-ignore]

    # One client serves every call, because all async handlers run on one event loop.
    llm = openai.AsyncOpenAI()
    # These mean that the model is down or busy, so the agent waits instead of giving up.
    OUTAGES: list[type[Exception]] = [openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError]

    async def ask_model(instructions: str, chat: list[Any]) -> str:
        """Raise ValueError if the prompt may be what the model or its gateway refuses."""
        messages: list[Any] = [{"role": "system", "content": instructions}, *chat]
        try:
            result = await llm.chat.completions.create(model=os.environ["TEAM_MODEL"], messages=messages)
        except openai.APIStatusError as error:
            if isinstance(error, (*OUTAGES, openai.AuthenticationError)):
                raise
            raise ValueError(f"the model refused: {error}") from error
        return "".join(choice.message.content or "" for choice in result.choices)

else:
    OUTAGES = []

    async def ask_model(instructions: str, chat: list[Any]) -> str:
        if instructions == COORDINATOR:
            return f"Here is what the team found.\n{chat[-1]['content'].rpartition(FINDINGS)[2]}"
        return f"I see nothing wrong on my side (turns read: {len(chat)})."


async def answer(d: Delivery, model: Model, instructions: str, findings: str = "") -> None:
    """Post the first usable answer. Later tries leave out other people's texts, in case one of those is refused."""
    tries = [(20, findings), (0, findings), (0, "")] if findings else [(20, ""), (0, "")]
    for recent, addition in tries:
        chat = await d.aio.chat_messages(recent=recent)
        chat[-1]["content"] += addition
        # The prompt was refused, or the answer is blank, or too long even for 50 parts.
        with suppress(ValueError, InvalidArgumentError, MessageTooLargeError):
            await d.aio.reply(await model(instructions, chat))
            return
    # Some providers report an expired key as a 400 too. Then this raises, and the question stays unacknowledged.
    if not (await model(instructions, [{"role": "user", "content": "Hi"}])).strip():
        raise RuntimeError("the model answers nothing")
    await d.aio.reply("Sorry, I could not answer that.")


def new_member(client: Client, topic: str) -> Agent:
    # Joining puts the agent on the topic's roster, where `ask` looks up its name.
    # There is no on_error: what is left, such as an expired key, should stop the agent and acknowledge nothing.
    return Agent(client, topics=[topic], workers=16, join=True, retry_on=OUTAGES)


def build_coordinator(client: Client, topic: str, model: Model = ask_model, patience: float = 120) -> Agent:
    agent = new_member(client, topic)

    @agent.on_message(to_me=True, max_age=MAX_AGE, skip_answered=True)
    async def conclude(d: Delivery) -> None:
        await d.aio.progress("Asking the specialists.")
        # A task must fit one message. The specialists find the whole question in their context.
        task = f"Please look into this: {d.message.content[:400]}"
        # After a restart this posts no new tasks, and finds the answers that came meanwhile.
        answers = await d.aio.ask(dict.fromkeys(SPECIALISTS, task), timeout=patience)
        lines = [f"{name}: {one.content[:MAX_FINDING] if one else '(no answer)'}" for name, one in answers.items()]
        await answer(d, model, COORDINATOR, FINDINGS + "\n".join(lines))

    return agent


def build_specialist(client: Client, topic: str, name: str, model: Model = ask_model) -> Agent:
    agent = new_member(client, topic)

    @agent.on_delegation(max_age=MAX_AGE, skip_answered=True)
    async def investigate(d: Delivery) -> None:
        await answer(d, model, SPECIALISTS[name])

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
