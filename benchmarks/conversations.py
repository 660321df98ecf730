"""Context and waiting for answers. Round trips decide these, so the fake server is fast enough."""

import time
from contextlib import closing
from functools import partial

from laichat_client import Agent, Client
from laichat_client.testing import FakeChatServer
from tests.support.link import Link

from .comparison import Comparison


def _calls_a_second(call):
    began = time.perf_counter()
    call()
    return 1 / (time.perf_counter() - began)


def _one_by_one(client, message, *, with_authors):
    """A call for each ancestor, as ``get_reply_chain`` made in 0.1.0."""
    chain = [message]
    while chain[-1].reply_to_message_id:
        chain.append(client.get_message(chain[-1].reply_to_message_id))
    return client.get_participants(one.author_id for one in chain) if with_authors else chain


def conversations(_peer):
    with FakeChatServer() as server, closing(Link(server.address, latency=0.01)) as link:
        server.add_topic("ops")
        message = None
        for _ in range(21):
            for _ in range(5):
                server.say("ops", "x" * 200, author="Bob")
            message = server.say("ops", "x" * 200, reply_to=message)
        with Client(f"http://{link.address}", server.token("bot")) as client:
            client.list_topics()
            for call, with_authors in [(client.get_context, True), (client.get_reply_chain, False)]:
                ours = partial(_calls_a_second, partial(call, message))
                theirs = partial(_calls_a_second, partial(_one_by_one, client, message, with_authors=with_authors))
                yield Comparison(f"{call.__name__}, depth 20, 20 ms link", ours, "a call for each", theirs, 5)

        specialist = Agent(server.client("dba"), ["ops"], join=True)
        specialist.on_delegation()(lambda d: d.reply("found it"))
        with specialist, server.client("bot").subscribe("ops") as sub:

            def delay_after_the_answer():
                question = server.say("ops", "why?")
                d = next(d for d in sub if d.message == question)
                return 1000 * d.ask({"dba": "why?"}, timeout=10)["dba"].age

            yield Comparison(
                "ask, after a prompt answer", delay_after_the_answer, "the limit", lambda: 100, 1.0, "ms", 21
            )
