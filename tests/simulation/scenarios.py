"""Which applications meet which events. Each scenario has its own seeds, so a new one takes none from the others."""

from laichat_client import Backoff

from .agents import Member
from .scheduler import require, sim
from .subscribers import Reading, Subscriber
from .texts import Texts, Writer
from .world import PATIENT, PROMPT, TIMEOUT, since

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


def slow_acks(world):
    """While the server sits on one topic's ACK, the others' must go out on time."""
    topics = [world.add_topic().id for _ in range(world.dice.choice([2, 3]))]
    subscriber = Subscriber(world, [Reading.loop])

    def hold_an_ack():
        world.wait_until_all_is_done()
        held, *others = world.dice.sample(topics, len(topics))
        world.network.fail_next("Acknowledge", None, 1, delay=TIMEOUT * 0.49)
        message = world.say(topic_id=held)
        sim.until(lambda: world.cursor(subscriber, held) == message.sequence, PROMPT)
        answered_at = sim.now + TIMEOUT * 0.49
        for _ in range(world.dice.randint(1, 5)):
            message = world.say(topic_id=world.dice.choice(others))
            sim.sleep(0.06 * world.dice.random())
        began = sim.now
        sim.until(lambda: world.cursor(subscriber, message.topic_id) == message.sequence, TIMEOUT)
        require(since(began) < 0.7, "a slow ACK held up another topic's")
        sim.sleep(answered_at - sim.now + 0.1)

    world.play([world.say, world.say, hold_an_ack])


def probes(world):
    """Timers are short and streams keep ending, so that timers fall due while calls are in flight."""
    subscriber, events = _subscriber(world, [Reading.loop], position_chance=0.8)
    subscriber.options.update(probe_interval=world.dice.choice([0.05, 0.1]), reconnect=Backoff(0.001, 0.01))
    world.play([events[0], world.end_a_stream, world.end_a_stream, world.end_a_stream])


def restores(world):
    subscriber, events = _subscriber(world, EVERY_WAY)

    def restore_amid_a_flush():
        subscriber.flush()
        world.wait_for_a_moment()
        world.restore()
        subscriber.flush()
        world.pause()
        world.say()

    world.play([*events, world.restore, restore_amid_a_flush])


def lost_marks(world):
    """The only consumer is in ``flush`` when a restore removes what it has marked. New messages then pile up."""
    subscriber, (burst, *_) = _subscriber(world, [Reading.flush])
    subscriber.options["remember_marks"] = True

    def restore_amid_an_ack():
        world.wait_until_all_is_done()
        burst()
        sim.until(lambda: world.network.is_calling("Acknowledge"), PROMPT)
        world.restore()
        for _ in range(world.dice.randrange(4)):
            world.pause()
            world.say()

    world.play([burst, restore_amid_an_ack])


def takeovers(world):
    _, events = _subscriber(world, EVERY_WAY)
    world.play([*events, world.takeover, world.takeover])


def forks(world):
    subscriber, events = _subscriber(world, EVERY_WAY)
    rarely = world.dice.choice([[], [], [world.takeover], [world.restore]])
    world.play([*events, *rarely, world.fork, world.fork, subscriber.call])


def forks_without_hooks(world):
    _, events = _subscriber(world, EVERY_WAY)

    def speak_in_every_topic():
        sim.sleep(0.2)
        for topic_id in world.service.topics:
            world.say(topic_id=topic_id)

    def fork_amid_messages():
        world.fork_without_hooks()
        # If the child takes a new stream's whole backlog, only the topic's next message shows that.
        world.errand("alice", speak_in_every_topic)
        for _ in range(world.dice.randrange(5)):
            sim.sleep(0.01 * world.dice.random())
            world.say()

    rarely = world.dice.choice([[], [world.takeover], [world.restore], [world.fork]])
    world.play([*events, *rarely, fork_amid_messages, fork_amid_messages])


def _races(world, application, work, others):
    """Return events that are races: of a start with whatever can disturb it, and of any two things after that."""
    dice = world.dice
    disturbances = [application.stop, application.close_client, application.call, world.fork]

    def race_at_the_start():
        application.shut_down()
        world.race(*dice.sample([application.start, dice.choice(disturbances)], 2))

    def race_in_a_new_client():
        application.shut_down()
        world.race(application.call, dice.choice(disturbances))
        application.start()

    def race_at_work():
        world.wait_until_all_is_done()
        world.race(dice.choice([work, work, *disturbances]), dice.choice([work, *disturbances, *others]))

    return [race_at_the_start, race_at_the_start, race_in_a_new_client, race_at_work]


def races(world):
    subscriber, _ = _subscriber(world, EVERY_WAY)
    world.play(_races(world, subscriber, world.say, [subscriber.flush, world.takeover, world.end_a_stream]))


def all_topics(world):
    subscriber, events = _subscriber(world, EVERY_WAY, all_topics=True)

    def new_topic():
        world.say(topic_id=world.add_topic().id)

    def meet_a_new_topic():
        new_topic()
        sim.until(lambda: world.network.is_calling("ListTopics"), NEW_TOPIC_INTERVAL)
        world.dice.choice([subscriber.stop, subscriber.close, world.fork, world.takeover])()

    world.play([*events, new_topic, new_topic, meet_a_new_topic], patience=PROMPT + NEW_TOPIC_INTERVAL)


def _team(world, names, kind=Member, **options):
    """Add topics with a few questions. Return their agents, and the events that every team meets."""
    for _ in range(world.dice.choice([1, 1, 2])):
        world.add_topic()
    members = [kind(world, name, **options) for name in names]

    def questions():
        for _ in range(world.dice.choice([1, 1, 2, 4]) if len(names) == 1 else 1):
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


def agent_races(world):
    (ann,), (questions, *_) = _team(world, ["ann"], is_async=world.dice.random() < 0.3)
    world.play(_races(world, ann, questions, [world.takeover, world.end_a_stream]))


def agent_replays(world):
    """A stream is replaced while a worker is somewhere between a message's arrival and its mark."""
    (ann,), (questions, *_) = _team(world, ["ann"])
    ann.workers = 3  # Only an idle worker could take the replayed message.
    ann.options["reconnect"] = Backoff(0.001, 0.01)

    def replay_amid_the_work():
        world.wait_until_all_is_done()
        world.race(questions, world.end_a_stream)

    world.play([replay_amid_the_work])


def agent_async(world):
    names = world.dice.choice([["ann"], ["ann", "bob"]])
    members, events = _team(world, names, is_async=True, asks=len(names) > 1, fails=world.dice.random() < 0.3)
    world.play([*events, world.dice.choice([events[0], members[0].stop, world.takeover])])


def agent_all_topics(world):
    (ann,), events = _team(world, ["ann"], all_topics=True)

    def new_topic():
        # An agent that starts later would not read the topic's first message.
        sim.until(lambda: ann.shift and ann.shift.has_begun, PATIENT)
        topic = world.add_topic()
        world.say("ann 1", topic.id)
        if world.dice.random() < 0.3:
            require(sim.until(lambda: world.roster(topic), PATIENT), "the agent has not joined a new topic")
            require((ann.name, topic.id) in world.service.cursors, "the agent joined a topic before it subscribed")

    world.play([*events, new_topic], patience=PROMPT + NEW_TOPIC_INTERVAL)


def agents_ask(world):
    names = ["ann", "bob", "cat"][: world.dice.choice([2, 2, 2, 3])]
    members, events = _team(world, names, asks=True, fails=world.dice.random() < 0.3)
    world.play([*events, world.dice.choice([events[0], events[0], members[0].stop, world.end_a_stream])])


def long_texts(world):
    texts = Texts(world)
    asks = world.dice.random() < 0.4
    members, events = _team(world, ["ann", "bob"], Writer, texts=texts, asks=asks, is_async=world.dice.random() < 0.2)
    # If a restore removes a task, its ask waits until the timeout.
    restore = [] if asks else [world.restore_once]
    rarely = world.dice.choice([members[0].stop, members[0].close_client, world.takeover, *restore])
    world.play([*events, rarely, *(member.second_writer for member in members)])
    texts.require_one_each()


def rival_writers(world):
    """Several replicas answer one question at the same moment, each with its own text."""
    world.add_topic()
    texts = Texts(world, long_and_alike=world.dice.random() < 0.5)

    def answer_together():
        question = world.say("a question")

        def answer():
            texts.answer_as_a_replica("ann", question)

        answer()
        if world.dice.random() < 0.5:
            answer()
        else:
            world.race(answer, answer)

    faults = world.faults()
    world.play([answer_together, answer_together, *faults, world.dice.choice([world.pause, world.restore_once])])
    texts.require_one_each()


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in [
        *(loop, batches, drain, flush, slow_acks, probes, restores, takeovers, forks, forks_without_hooks, all_topics),
        *(agent, agent_retries, agent_stops, agent_async, agent_all_topics, agents_ask, long_texts),
        *(lost_marks, races, agent_races, agent_replays, rival_writers),
    ]
}
