"""Each kind of consumer works through random faults, over real gRPC. `make soak` runs it long.

A round posts some messages, causes one fault, and waits until the consumer has met it. Work on some
messages lasts the whole round, so that an ACK that comes too early has something to pass.
"""

import json
import random
import sys
import time
from collections import Counter, deque
from functools import partial

import pytest

from .support.waiting import ROOT, Child, until

SEED = 111
BURST = 60
ENDINGS = ["UNAVAILABLE", "OK", "INTERNAL", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED"]
FAULTS = ["end_streams", "reset", "lose_ack", "lose_reply", "reject_ack", "takeover", "fork", "restore"]
if sys.platform != "linux":  # Elsewhere a forked child cannot connect.
    FAULTS.remove("fork")


class Chaos:
    """A message is its sequence and its content, since a restored database reuses sequences."""

    def __init__(self, service, shape, child, journal):
        self.service = service
        self.shape = shape
        self.child = child
        self.journal = journal
        self.dice = random.Random(f"{SEED} {shape}")
        self.topics = {"ops": service.topic_id}
        if shape != "single":
            self.topics |= {slug: service.add_topic(slug) for slug in ("dev", "db")}
        self.unstored = {slug: deque() for slug in self.topics}
        self.cursors = dict.fromkeys(self.topics, 0)
        self.unprocessed = set()
        self.partial_line = ""
        self.before = []
        self.round = 0
        self.said = 0
        self.newest = 0
        self.oldest_backup = 0
        for topic in self.topics.values():
            service.rewind(topic=topic)

    def call(self, *command):
        self.child.tell(json.dumps(command))
        return json.loads(self.child.line())

    def say(self, slug, count, slow=False):
        content = f"{self.round} slow" if slow else str(self.round)
        said = self.service.say(count, content=content, gap=self.dice.randrange(3), topic=self.topics[slug])
        messages = [(sequence, content) for sequence in said]
        self.unstored[slug] += messages
        self.unprocessed.update(messages)
        self.said = self.said + count
        self.newest = said[-1]

    def burst(self):
        """Post to every topic, and return how many of the messages are slow."""
        each = BURST // len(self.topics)
        slow = [slug for slug in self.topics if self.dice.random() < 0.7]
        for slug in self.topics:
            before = self.dice.randrange(1, each)
            self.say(slug, before)
            if slug in slow:
                self.say(slug, 1, slow=True)
            self.say(slug, each - before)
        return len(slow)

    def check(self):
        """Assert that no cursor has passed unprocessed work, and return how much of that there is."""
        # The cursors come first: all work that they cover must be in the journal by then.
        self.cursors = {slug: self.service.cursor(topic=topic) for slug, topic in self.topics.items()}
        *lines, self.partial_line = (self.partial_line + self.journal.read()).split("\n")
        for line in lines:
            sequence, content = line.split(" ", 1)
            self.unprocessed.discard((int(sequence), content))
        for slug, messages in self.unstored.items():
            while messages and messages[0][0] <= self.cursors[slug]:
                message = messages.popleft()
                assert message not in self.unprocessed, f"round {self.round}: the cursor of {slug} passed {message}"
        return len(self.unprocessed)

    def all_stored(self):
        return not self.check() and not any(self.unstored.values())

    def generations(self):
        self.check()
        state = self.call("state")
        assert not state["ended"], f"round {self.round}: the consumer ended with {self.call('wait_for_oldest')}"
        return state["generations"]

    def have_reconnected(self, generations, quantifier=all):
        return generations and quantifier(new > old for new, old in zip(generations, self.before, strict=True))

    def start(self):
        """Start a consumer. Its own position in a topic is the end of the unbroken run of processed messages."""
        self.check()
        positions = dict(self.cursors)
        for slug, messages in self.unstored.items():
            for message in messages:
                if message in self.unprocessed:
                    break
                positions[slug] = message[0]
        if self.shape == "after":
            # A position is only a number, so nothing shows that a restore has given it to another message.
            self.oldest_backup = max(positions.values())
        self.call("start", positions)

    def end_round(self):
        self.call("end_round", self.round)

    def play(self, fault):
        self.round += 1
        self.before = until(self.generations)
        allowed = self.burst() + self.dice.choice([0, 0, BURST // 2, 3 * BURST])
        until(lambda: self.check() <= allowed)
        getattr(self, fault)()
        self.check()
        self.end_round()

    # The faults

    def end_streams(self):
        self.service.end_streams(self.dice.choice(ENDINGS))
        until(lambda: self.have_reconnected(self.generations()))

    def reset(self):
        self.service.reset()
        until(lambda: self.have_reconnected(self.generations()))

    def fail_an_ack(self, code, **options):
        # One failure is absorbed by the repeat on the stream's connection.
        self.service.fail("Acknowledge", code, count=self.dice.choice([1, 2, 2, 4]), **options)
        acks = self.service.calls("Acknowledge")
        self.say("ops", 1)  # So that an ACK is sure to follow.
        self.end_round()
        until(lambda: self.service.calls("Acknowledge") > acks)

    def lose_ack(self):
        self.fail_an_ack(self.dice.choice(ENDINGS[2:]))

    def lose_reply(self):
        self.fail_an_ack(self.dice.choice(ENDINGS[2:]), after_commit=True)

    def reject_ack(self):
        # A lost reply that is left over would store the marks, and pass this rejection on to the next round.
        self.service.heal("Acknowledge")
        self.fail_an_ack("FAILED_PRECONDITION")
        # The rejection may have hit an ACK of a stream that had ended already.
        until(lambda: self.have_reconnected(self.generations(), any) or self.all_stored())

    def takeover(self):
        """A successor starts beside the running consumer, as in a rolling deploy."""
        self.start()
        until(self.generations)
        self.end_round()  # An agent waits for its handlers before it ends.
        assert self.call("wait_for_oldest") == "SubscriptionReplacedError"
        assert set(until(self.generations)) == {1}, "the successor was evicted"

    def fork(self):
        assert self.call("fork") == 0
        assert until(self.generations) == self.before, "a fork ended a generation"

    def restore(self):
        self.service.down()
        until(lambda: not self.service.streams())
        self.check()
        backup = max(self.newest - self.dice.randrange(3 * BURST), self.oldest_backup)
        self.service.restore(backup)
        self.unprocessed = {message for message in self.unprocessed if message[0] <= backup}
        for slug, messages in self.unstored.items():
            self.unstored[slug] = deque(message for message in messages if message[0] <= backup)
        self.end_round()
        self.round += 1  # New content, for the messages that take the lost ones' sequences.
        self.burst()
        self.service.up()
        until(lambda: (state := self.call("state"))["ended"] or self.have_reconnected(state["generations"]))
        if self.shape == "after" and self.call("state")["ended"]:  # It had handed out a message that is now lost.
            assert self.call("wait_for_oldest") == "ConfigError"
            self.start()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("shape", ["single", "group", "batches", "after", "agent"])
def test_no_cursor_passes_an_unprocessed_message_and_each_reaches_the_end(service, shape, request, tmp_path):
    faults = FAULTS * (150 if request.config.getoption("--soak") else 3)
    began = time.monotonic()
    path = tmp_path / "journal"
    path.touch()
    consumer = partial(Child, "-m", "tests.support.consumer", env=service.environment(), cwd=ROOT)
    with consumer(shape, path, SEED) as child, path.open() as journal:
        chaos = Chaos(service, shape, child, journal)
        chaos.burst()
        chaos.start()
        chaos.dice.shuffle(faults)
        for fault in faults:
            chaos.play(fault)
        until(chaos.all_stored)
        chaos.call("stop")
        assert chaos.call("wait_for_oldest") is None
        child.tell()
        assert child.finish()[0] == 0
    print(f"\n{shape}: {chaos.said} messages, {dict(Counter(faults))}, {time.monotonic() - began:.0f} s")
