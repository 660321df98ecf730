"""Long texts, and conversations to post them in, on the fake and on the peer."""

from laichat_client import AuthorType, whole_texts

from .services import FakeService, PeerService


def limited_service(config, limit=4000, *peer_flags):
    """A server that refuses a post of more characters than this."""
    if config.getoption("--peer"):
        return PeerService("-content-max", str(limit), *peer_flags)
    return FakeService(max_content=limit)


def essay(length, word="word"):
    """A text in which no two places look alike, so that a missing or foreign part shows."""
    words = (f"{word}{number}" + ("\n\n" if number % 50 == 49 else " ") for number in range(length // 4))
    return "".join(words)[:length].rstrip() + "."


def person_says(service, text="Tell me everything.", reply_to=None, author="Alice"):
    if isinstance(service, FakeService):
        return service.server.say("ops", text, reply_to=reply_to, author=author)
    parent = reply_to.sequence if reply_to else 0
    (sequence,) = service.peer.say(service.topic_id, content=text, author=author, reply_to=parent)
    with service.client("reader") as client:
        return next(client.history("ops", before=sequence + 1, limit=1))


def chain_to(service, depth):
    """Return an agent's message at this depth."""
    with service.client("reader") as client:
        message = client.post_message("ops", "root").message
        for _ in range(depth):
            message = client.post_message("ops", "deeper", reply_to=message).message
    return message


def stored(service):
    with service.client("reader") as client:
        return list(client.history("ops", after=0))


def texts_after(service, message):
    """What a reader sees of the agents' posts that came after a message."""
    texts = whole_texts(stored(service))
    return [text.content for text in texts if text.sequence > message.sequence and text.author_type is AuthorType.AGENT]


def marks_after(service, message):
    return [one.content.partition("\n")[0] for one in stored(service) if one.sequence > message.sequence]


def all_calls(service):
    reads = ("History", "GetMessage", "GetTopic", "BatchGetParticipants", "GetMyParticipant")
    return sum(map(service.calls, ("AgentPostMessage", *reads)))
