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
from contextlib import suppress

from laichat_client import Agent, Client, Delivery, InvalidArgumentError

COORDINATOR = "You lead a team. Answer the last question with one conclusion. Say if a specialist gave no answer."
SPECIALISTS = {
    "dba": "You are a database specialist. Report what you find about the last question.",
    "netops": "You are a network specialist. Report what you find about the last question.",
}
MAX_AGE = 3600  # After a long stop, nobody is waiting for the old answers any more.
MAX_TEXT = 4000  # Of one message. `laichat verify` finds what your server takes.
MAX_TRANSCRIPT = 20_000  # A model may refuse a long prompt with a 429, which would be retried for ever.

Model = Callable[[str, str], Awaitable[str]]

if os.environ.get("TEAM_MODEL"):
    import openai  # type: ignore[import-not-found, unused-ignore]
    import pydantic_ai  # type: ignore[import-not-found, unused-ignore]

    # One client serves every call, because all async handlers run on one event loop.
    llm = pydantic_ai.Agent(f"openai-chat:{os.environ['TEAM_MODEL']}")
    # These mean that the model is down or busy, so the agent waits instead of giving up.
    OUTAGES: list[type[Exception]] = [openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError]

    async def ask_model(instructions: str, prompt: str) -> str:
        """Raise ValueError if the prompt may be what the model or its gateway refuses."""
        try:
            return str((await llm.run(prompt, instructions=instructions)).output)
        except pydantic_ai.ModelHTTPError as error:
            if error.status_code in (401, 429) or error.status_code >= 500:  # A bad key, or an outage.
                raise
            raise ValueError(f"the model refused: {error}") from error
        except pydantic_ai.UnexpectedModelBehavior as error:
            raise ValueError("the model's answer is empty or filtered") from error

else:
    OUTAGES = []

    async def ask_model(instructions: str, prompt: str) -> str:
        if instructions == COORDINATOR:
            return "Here is what the team found.\n" + prompt.rpartition("Findings:\n")[2]
        return f"I see nothing wrong on my side (lines read: {len(prompt.splitlines())})."


def cut(text: str) -> str:
    """Keep both ends, since the question may stand before or after a pasted log."""
    if len(text) <= MAX_TEXT:
        return text
    end = MAX_TEXT // 2 - 10
    return f"{text[:end]}\n[cut: too long]\n{text[-end:]}"


async def transcript(d: Delivery) -> str:
    lines = [f"{author.name}: {cut(message.content)}" for message, author in await d.aio.context()]
    return "\n".join(lines)[-MAX_TRANSCRIPT:]


async def answer(d: Delivery, model: Model, instructions: str, *prompts: str) -> None:
    """Post the first usable answer. The last try is the question alone, in case another's text is what is refused."""
    for prompt in (*prompts, cut(d.message.content)):
        with suppress(ValueError, InvalidArgumentError):  # The prompt was refused, or the answer cannot be posted.
            await d.aio.reply(cut(await model(instructions, prompt)))
            return
    # Some providers report an expired key as a 400 too. Then this raises, and the question stays unacknowledged.
    if not (await model(instructions, "Hi")).strip():
        raise RuntimeError("the model answers nothing")
    await d.aio.reply("Sorry, I could not answer that.")


def new_member(client: Client, topic: str) -> Agent:
    # Joining puts the agent on the topic's roster, where `ask` looks up its name.
    # There is no on_error: what is left, such as an expired key, should stop the agent and acknowledge nothing.
    return Agent(client, topics=[topic], workers=16, join=True, retry_on=OUTAGES)


def build_coordinator(client: Client, topic: str, model: Model = ask_model, patience: float = 120) -> Agent:
    agent = new_member(client, topic)

    @agent.on_message(mentioned=True, max_age=MAX_AGE, skip_answered=True)
    @agent.on_message(reply_to_me=True, max_age=MAX_AGE, skip_answered=True)
    async def conclude(d: Delivery) -> None:
        # After a restart this posts no new tasks, and finds the answers that came meanwhile.
        answers = await d.aio.ask(dict.fromkeys(SPECIALISTS, cut(d.message.content)), timeout=patience)
        findings = "\n".join(f"{name}: {cut(one.content) if one else '(no answer)'}" for name, one in answers.items())
        prompts = [f"{text}\n\nFindings:\n{findings}" for text in (await transcript(d), cut(d.message.content))]
        await answer(d, model, COORDINATOR, *prompts)

    return agent


def build_specialist(client: Client, topic: str, name: str, model: Model = ask_model) -> Agent:
    agent = new_member(client, topic)

    @agent.on_delegation(max_age=MAX_AGE, skip_answered=True)
    async def investigate(d: Delivery) -> None:
        await answer(d, model, SPECIALISTS[name], await transcript(d))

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
