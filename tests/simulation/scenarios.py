"""Which applications meet which events. Each scenario has its own seeds, so a new one takes none from the others."""

from .agents import Member
from .scheduler import sim
from .subscribers import Reading, Subscriber
from .texts import Texts, Writer
from .world import PROMPT

EVERY_WAY = [Reading.loop, Reading.poll, Reading.batches, Reading.drain, Reading.flush]
NEW_TOPIC_INTERVAL = 3.0


def _subscriber(world, ways, **options):
    """Add topics with a backlog. Return their subscriber, and the events that every subscriber meets."""
    for _ in range(world.dice.choice([1, 1, 2, 3])):
        world.add_topic()
    subscriber = Subscriber(world, ways, **options)

    def burst():
        for _ in range(world.dice.choice([1, 1, 2, 8])):
            world.say()

    if world.dice.random() < 0.7:
        burst()
    endings = [subscriber.stop, subscriber.close, subscriber.close_client, subscriber.signal]
    events = [burst, burst, burst, world.dice.choice([subscriber.call, subscriber.look])]
    return subscriber, [*events, *world.faults(), *world.dice.sample(endings, world.dice.randrange(3))]


def loop(world):
    _, events = _subscriber(world, [Reading.loop, Reading.poll])
    world.play(events)


def batches(world):
    _, events = _subscriber(world, [Reading.batches, Reading.batches, Reading.loop])
    world.play(events)


def drain(world):
    _, events = _subscriber(world, [Reading.drain, Reading.drain, Reading.poll])
    world.play(events)


def flush(world):
    subscriber, events = _subscriber(world, [Reading.flush, Reading.flush, Reading.poll])
    world.play([*events, subscriber.flush])


def restores(world):
    subscriber, events = _subscriber(world, EVERY_WAY)
    world.play([*events, world.restore, subscriber.flush])


def takeovers(world):
    _, events = _subscriber(world, EVERY_WAY)
    world.play([*events, world.takeover, world.takeover])


def forks(world):
    subscriber, events = _subscriber(world, EVERY_WAY)
    rarely = world.dice.choice([[], [], [world.takeover], [world.restore]])
    world.play([*events, *rarely, world.fork, world.fork, subscriber.call])


def forks_without_hooks(world):
    _, events = _subscriber(world, EVERY_WAY)

    def fork_amid_messages():
        world.fork_without_hooks()
        for _ in range(world.dice.randrange(5)):
            sim.sleep(0.01 * world.dice.random())
            world.say()

    rarely = world.dice.choice([[], [world.takeover], [world.restore], [world.fork]])
    world.play([*events, *rarely, fork_amid_messages, fork_amid_messages])


def all_topics(world):
    subscriber, events = _subscriber(world, EVERY_WAY, all_topics=True)

    def new_topic():
        world.say(topic_id=world.add_topic().id)

    rarely = world.dice.choice([[], [], [world.takeover], [world.fork]])
    world.play([*events, *rarely, new_topic, new_topic, subscriber.stop], patience=PROMPT + NEW_TOPIC_INTERVAL)


def _team(world, names, kind=Member, **options):
    """Add topics with a few questions. Return their agents, and the events that every team meets."""
    for _ in range(world.dice.choice([1, 1, 2])):
        world.add_topic()
    members = [kind(world, name, **options) for name in names]

    def questions():
        for _ in range(world.dice.choice([1, 2, 4]) if len(names) == 1 else 1):
            world.say(f"{world.dice.choice(names)} {world.dice.randrange(3)}")

    questions()
    return members, [questions, questions, members[0].look, *world.faults()]


def agent(world):
    _, events = _team(world, ["ann"])
    world.play([*events, world.dice.choice([world.end_a_stream, world.end_a_stream, world.fork, world.restore])])


def agent_retries(world):
    _, events = _team(world, ["ann"], fails=True)
    world.play(events)


def agent_stops(world):
    (ann,), events = _team(world, ["ann"], fails=world.dice.random() < 0.5)
    world.play([*events, *world.dice.sample([ann.stop, ann.close_client, world.takeover], 2)])


def agent_async(world):
    names = world.dice.choice([["ann"], ["ann", "bob"]])
    members, events = _team(world, names, is_async=True, asks=len(names) > 1, fails=world.dice.random() < 0.3)
    world.play([*events, world.dice.choice([events[0], members[0].stop, world.takeover])])


def agents_ask(world):
    names = ["ann", "bob", "cat"][: world.dice.choice([2, 2, 2, 3])]
    members, events = _team(world, names, asks=True, fails=world.dice.random() < 0.3)
    world.play([*events, world.dice.choice([events[0], events[0], members[0].stop, world.end_a_stream])])


def long_texts(world):
    texts = Texts(world)
    asks = world.dice.random() < 0.4
    members, events = _team(world, ["ann", "bob"], Writer, texts=texts, asks=asks, is_async=world.dice.random() < 0.2)
    # If a restore removes a task, its ask waits until the timeout.
    restore = [] if asks else [world.restore]
    rarely = world.dice.choice([members[0].stop, members[0].close_client, world.takeover, *restore])
    world.play([*events, rarely, *(member.second_writer for member in members)])
    texts.require_one_each()


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in [
        *(loop, batches, drain, flush, restores, takeovers, forks, forks_without_hooks, all_topics),
        *(agent, agent_retries, agent_stops, agent_async, agents_ask, long_texts),
    ]
}
