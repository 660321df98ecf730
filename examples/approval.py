"""Restart a host only after the asker's yes, at most once, and exactly as it was shown: ``python approval.py TOPIC``.

    Alice:  @helper web-1 is stuck
    helper: May I restart web-1? Reply to this message with yes or no.
    Alice:  yes
    helper: Restarting web-1 (run 5f0c...).
    helper: Restarted web-1.

No handler waits for the person, and there is no store: the chat holds the proposal, the answer and the claim.
So the agent can be deployed or killed at any point. If it dies between the claim and the result, the action
may not have run. It then says so, and never runs it again.

Whoever asks may approve. If only some people may, check ``author_id`` in ``propose``.
"""

import logging
import re
import sys
import uuid
from collections.abc import Callable

from laichat_client import Agent, AuthorType, Client, Delivery, Message

HOSTS = ("web-1", "web-2", "db-1")
# The agent must post no other text that fits this, so never let it repeat what a person or a model wrote.
PROPOSAL = "May I restart {}? Reply to this message with yes or no."
DECISION = re.compile(r"\A\s*(?:@\S+\s+)?(yes|no)[.!]?\s*\Z", re.IGNORECASE)
DEEPEST_QUESTION = 17  # A chain ends at 20, and the proposal, the answer and the result each take a level.

log = logging.getLogger("approval")


def choose_host(request: str) -> str:
    """Put your model call here. Its answer is only a suggestion, and may differ each time.

    If the model fails, raise. Any text that is returned leads to a reply, and the request is then acknowledged.
    """
    return next((host for host in HOSTS if host in request), "")


def restart_host(host: str) -> None:
    """Put your action here."""
    log.info("restarting %s", host)


def proposed_host(proposal: Message) -> str | None:
    return next((host for host in HOSTS if proposal.content == PROPOSAL.format(host)), None)


def build_agent(
    client: Client, topic: str, choose: Callable[[str], str] = choose_host, act: Callable[[str], None] = restart_host
) -> Agent:
    agent = Agent(client, topics=[topic], workers=8)

    @agent.on_message(DECISION, reply_to_me=True, skip_answered=True)
    def decide(d: Delivery) -> None:
        *earlier, proposal, answer = client.get_reply_chain(d.message)
        host = proposed_host(proposal)  # From what the person saw, and never from the model again.
        if host is None or not earlier:
            return
        if answer.author_type is not AuthorType.HUMAN or answer.author_id != earlier[-1].author_id:
            d.reply("Only the person who asked can decide.")
            return

        # The server stores one reply to the proposal, whoever tries, so the first decision wins. The nonce shows
        # whether it is this run's. `duplicated` cannot: a lost response sets it for the winner too.
        # For a later decision, the SDK warns that its text was dropped. That is expected.
        approved = DECISION.findall(answer.content)[0].lower() == "yes"
        claim = f"Restarting {host} (run {uuid.uuid4().hex})." if approved else f"Leaving {host} alone."
        stored = client.reply(proposal, claim).message.content
        if stored != claim:
            d.reply("This is decided, and I will not act on it again. If I posted no result, check the host.")
        elif approved:
            d.reply(perform(host))

    def perform(host: str) -> str:
        try:
            act(host)
        except Exception:  # It may have half worked, so a person must decide what comes next.
            log.exception("the restart of %s failed", host)
            return f"The restart of {host} failed. Check the host, and ask again if you want another try."
        return f"Restarted {host}."

    @agent.on_message(mentioned=True, skip_answered=True)
    def propose(d: Delivery) -> None:
        if d.message.author_type is not AuthorType.HUMAN:
            return
        if d.message.reply_depth > DEEPEST_QUESTION:
            d.reply("This thread is too deep for an approval. Please ask in a new one.")
            return
        host = choose(d.message.content[:4000])
        d.reply(PROPOSAL.format(host) if host in HOSTS else f"I can restart only {', '.join(HOSTS)}.")

    return agent


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with Client.from_env() as client:
        build_agent(client, sys.argv[1]).run()
