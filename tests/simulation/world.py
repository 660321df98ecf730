"""The story of one seed, and what must hold whichever application runs in it.

Applications start, and start again whenever they end, as under a supervisor. Meanwhile people post, and
things go wrong. Then the faults end, and every message must get handled and acknowledged. At last the
applications stop, and must leave nothing behind.

A world is **calm** until the network or the service has failed. More is promised in a calm world: nothing is
handed out twice, nothing times out, and nothing takes long.
"""

import math
import random
import sys
import uuid
from types import SimpleNamespace

from laichat_client import AuthorType, Backoff, Client, ClosedError, RpcError, SubscriptionReplacedError

from . import kernel, process
from .network import ADDRESS, Call, Network
from .private import Refusal, pb
from .scheduler import place, require, sim
from .stalls import BUDGET, stalls
from .stand_ins import Thread, owner

TIMEOUT = 4.0
PROMPT = BUDGET + 0.8
"""The longest that anything takes in a calm world. It is less than the SDK's own limits, which would hide a delay."""
PATIENT = 200.0
OUTAGES = ["UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "INTERNAL"]


def spawn(name, target, *args):
    """Start a thread of the scenario's own."""
    thread = Thread(target=target, name=name, args=args)
    thread.is_the_sdks = False
    thread.start()
    return thread


def new_client(agent):
    return Client(ADDRESS, agent, insecure=True, timeout=TIMEOUT)


def since(moment):
    """Return the seconds since then that no stall can explain."""
    return sim.now - moment - stalls.seconds


class World:
    def __init__(self, seed):
        self.dice = random.Random(f"world {seed}")
        self.network = Network(seed, self)
        self.service = self.network.service
        self.applications = {}
        self.is_calm = True
        self.has_forked = False
        self.has_lost_frames = False
        self.was_restored = False
        self.oldest_backup = 0
        """A restore goes back no further than this."""
        self.is_ending = False
        self.progress = 0
        """It grows whenever an application or a cursor gets further."""
        self._rivals = {}
        self._errands = []
        process.dial_with(self.network.open_channel)

    # The story

    def play(self, events, *, patience=PROMPT):
        """Let some of these events happen. ``patience`` is how long a calm world may go without progress."""
        applications = self.applications.values()
        supervisors = [spawn(application.name, application.supervise) for application in applications]
        settling = self.dice.choice([0, 0.1, 0.5])
        for _ in range(self.dice.randint(2, 14)):
            self.wait_for_a_moment()
            event = self.dice.choice(events)
            sim.note(f"EVENT {event.__name__}")
            event()
            if self.is_calm and self.dice.random() < settling:  # Otherwise the next event could hide a hang.
                self.wait_until_all_is_done(patience)
        sim.note("the faults end")
        self.network.heal()
        self._join(self._errands)
        self.wait_until_all_is_done(patience)
        self.is_ending = True
        for application in applications:
            application.stop()
        self._join(supervisors)
        self._require_nothing_left()

    def wait_for_a_moment(self):
        """Most faults matter only while something else is half done, so prefer a stall or a call."""
        kind = self.dice.random()
        if kind < 0.5:
            self.pause()
        if kind > 0.25:
            before = stalls.count, self.network.calls_begun
            sim.until(lambda: (stalls.count, self.network.calls_begun) != before, self.dice.choice([0.1, 4]))

    def race(self, first, second):
        """Begin one event, trap a thread somewhere in its work, and let another event happen meanwhile."""
        sim.note(f"RACE of {first.__name__} and {second.__name__}")
        events = self.dice.randrange(self.dice.choice([1, 8, 30]))
        stalls.set_trap(events, statements=self.dice.randrange(self.dice.choice([3, 20, 80])))
        first()
        sim.until(lambda: not stalls.has_trap, 0.3)
        stalls.remove_trap()
        second()

    def pause(self):
        sim.sleep(self.dice.choice([0.001, 0.01, 0.1, 0.4]) * self.dice.random())

    def errand(self, name, work):
        """Do something that blocks, while the story goes on."""
        self._errands.append(spawn(name, work))

    def advance(self, text):
        self.progress += 1
        sim.note(text)

    def _join(self, threads):
        for thread in threads:
            thread.join(PATIENT)
            require(not thread.is_alive(), f"{thread.name} hangs at {place(thread)}")

    def wait_until_all_is_done(self, patience=PROMPT):
        while left := self._what_is_left():
            before = self.progress
            if not sim.until(lambda before=before: self.progress != before, patience if self.is_calm else PATIENT):
                require(not self._what_is_left(), f"no progress, although {left}")

    def _what_is_left(self):
        if any(not rival.ending for rival in self._rivals):
            return "a takeover has not been noticed"
        for application in self.applications.values():
            for topic_id, log in self.service.logs.items():
                if waiting := [message.sequence for message in log if application.owes(message)]:
                    return f"{application.name} has not handled {waiting}"
                if log and self.cursor(application, topic_id) < log[-1].sequence:
                    return f"{application.name} has not acknowledged {log[-1].sequence}"
        return None

    def _require_nothing_left(self):
        def threads():
            return [thread for thread in sim.threads if thread.is_the_sdks and not thread.runs_a_loop]

        require(not self.network.channels, "a channel outlives its client")
        if not sim.until(lambda: not threads(), PROMPT):
            sim.fail(f"{threads()[0].name} outlives its client, at {place(threads()[0])}")
        require(sum(thread.runs_a_loop for thread in sim.threads) <= 1, "the SDK runs two event loops")
        sim.until(sim.is_at_rest, PROMPT)  # A callback that the loop has yet to run would look like a leak.

    # The service

    def add_topic(self):
        slug = f"t{len(self.service.topics)}"
        return self.service.add_topic(str(uuid.uuid4()), slug, slug)

    def say(self, content="hello", topic_id=None, parent_id=None):
        topic_id = topic_id or self.dice.choice(list(self.service.topics))
        self.service.skip_sequences(self.dice.choice([0, 0, 2]))
        message = self.service.append(topic_id, self.service.participant("alice", AuthorType.HUMAN), content, parent_id)
        sim.note(f"alice says {content!r} in {self.service.topics[topic_id].slug}, as {message.sequence}")
        return message

    def cursor(self, application, topic_id):
        return self.service.cursors.get((application.name, topic_id), 0)

    def roster(self, topic):
        return self.service.ListTopicParticipants("", pb.ListTopicParticipantsRequest(topic_id=topic.id)).participants

    def on_ack(self, agent, topic_id, sequence):
        self.advance(f"the cursor of {agent} moves to {sequence}")
        for message in self.service.logs[topic_id]:
            if message.sequence <= sequence and self.applications[agent].owes(message):
                sim.fail(f"{agent} acknowledged {sequence}, and has not handled {message.sequence}")

    def on_new_stream(self, run):
        require(not run.client_has_closed, "a stream was opened after the client's close()")
        # It could evict the subscriber that follows this one. Only a fork's pause must be undone.
        require(since(run.stopped_at) < 0.001 or self.has_forked, "a stream was opened after the stop")

    def on_subscribe(self, agent, topic_id, run):
        self.advance(f"{agent} subscribes to {self.service.topics[topic_id].slug}")
        victim = self._rivals.get(self.service.streams[topic_id].get(agent))
        # A fault or a fork can swallow the news of a takeover.
        if victim is run and self.is_calm and not self.has_forked:
            require(run.application.options["reconnect_when_replaced"], f"{agent} evicted its successor")

    # Events

    def takeover(self):
        """Another replica subscribes, and handles nothing."""
        streams = [stream for stream in self.network.streams() if stream.served and not stream.served.ending]
        if streams:
            stream = self.dice.choice(streams)
            stream.channel.owner.was_replaced = True
            request = pb.SubscribeRequest(topic_id=stream.served.topic_id)
            rival = self.service.open_stream(stream.served.agent, request)
            rival.wake = SimpleNamespace(set=lambda: None)
            self._rivals[rival] = stream.channel.owner

    def fork(self):
        def at_the_fork():
            sim.note("FORKS")
            require(not self.network.channels, "a channel spans a fork")
            require(not self.is_calm or since(began) < 1, "a fork had to wait for a timeout")
            sim.sleep(self.dice.choice([0, 0.005]))
            require(not self.network.channels, "a channel was opened during a fork")

        began = sim.now
        self.has_forked = True
        self.errand("forker", lambda: kernel.fork(at_the_fork))

    def fork_without_hooks(self):
        if sys.platform == "linux":  # Elsewhere, gRPC starts no threads in such a child.
            self.is_calm = False
            self.has_lost_frames = True
            kernel.fork_without_hooks()
            self.network.share_with_a_child()

    def restore(self):
        """The database goes back to a backup, and new messages take the lost ones' sequences."""
        self.was_restored = True
        self.reset_connections()
        newest = max((message.sequence for message in self.service.messages.values()), default=0)
        backup = max(newest - self.dice.randrange(8), self.oldest_backup)
        sim.note(f"the database goes back to {backup}")
        self.service.restore(backup)

    def restore_once(self):
        """For writers of long texts. Two restores during one post can make two writers each finish a text."""
        if not self.was_restored:
            self.restore()

    def faults(self):
        """Return a few kinds of fault, and often none. A seed that had all kinds would go deep into none."""
        kinds = [self.end_a_stream, self.reset_connections, self.outage, self.silence, self.fail_calls, self.slow_calls]
        kinds += [self.end_a_stream, self.fail_acks]
        return self.dice.sample(kinds, self.dice.choice([0, 0, 1, 2, 3]))

    def end_a_stream(self):
        self.is_calm = False
        if streams := self.service.active_streams():
            status = Refusal(self.dice.choice([*OUTAGES, "OK"]), "an injected fault")
            self.service.close_stream(self.dice.choice(streams), status)

    def reset_connections(self):
        self.is_calm = False
        self.network.reset()

    def outage(self):
        self.reset_connections()
        self.network.is_down = True
        sim.call_later(self.dice.choice([0.05, 0.5, 5]), self.network.heal)

    def silence(self):
        self.is_calm = False
        if self.network.channels:
            self.dice.choice(self.network.channels).is_silent = True

    def fail_calls(self):
        self._fail(self._some_method(), self.dice.choice(OUTAGES))

    def fail_acks(self):
        self._fail("Acknowledge", self.dice.choice([*OUTAGES, "FAILED_PRECONDITION"]))

    def _fail(self, method, code):
        self.is_calm = False
        self.network.fail_next(method, code, self.dice.choice([1, 2, 4]), after_commit=self.dice.random() < 0.5)

    def slow_calls(self):
        self.is_calm = False
        self.network.fail_next(self._some_method(), None, 2, delay=self.dice.choice([0.3, 1.5, 5]))

    def _some_method(self):
        return self.dice.choice(
            ["Acknowledge", "Acknowledge", "History", "Subscribe", "AgentPostMessage", "ListTopics"]
        )


class Run:
    """One life of an application, with a client of its own."""

    def __init__(self, application):
        self.application = application
        self.client = new_client(application.name)
        self.was_stopped = False
        self.stopped_at = math.inf
        """When ``stop`` returned."""
        self.was_replaced = False
        self.client_was_closed = False
        self.client_has_closed = False
        """Whether that call has returned."""

    def close_client(self):
        self.client.close()
        self.client_has_closed = True
        self._require_no_stream()

    def _require_no_stream(self):
        for stream in self.application.world.network.streams():
            require(stream.channel.owner is not self, "a stream outlives close()")

    def note_stop(self):
        self.stopped_at = min(self.stopped_at, sim.now)
        sim.note("stop() has returned")

    def threads(self):
        return [thread for thread in sim.threads if thread.owner is self and thread.is_the_sdks]

    def require_closed(self):
        """Call this when ``close`` or ``run`` has returned. A call that hangs may keep its thread a little longer."""

        def lingering():
            return [
                thread
                for thread in self.threads()
                if not isinstance(thread.blocked_on, Call) and not thread.runs_a_loop
            ]

        for thread in self.threads():
            require(not thread.has_read_a_stream, f"{thread.name} outlives close(), at {place(thread)}")
        self._require_no_stream()
        if not sim.until(lambda: not lingering(), PROMPT):
            sim.fail(f"{lingering()[0].name} outlives close(), at {place(lingering()[0])}")


class Application:
    """A consumer. A subclass says how it lives in ``live``, and how to end that in ``ask_to_stop``."""

    def __init__(self, world, name):
        self.world = world
        self.dice = world.dice
        self.name = name
        self.handled = set()
        self.run = None
        self.is_held_back = False
        """While this is set, a new run has its client but does not subscribe."""
        self.is_live = False
        self.options = {
            "max_queued": self.dice.choice([1, 2, 5, 1000]),
            "reconnect": Backoff(self.dice.choice([0.001, 0.1]), 0.4),
            "probe_interval": self.dice.choice([0.15, 2, 2, 15, 15]),
            "reconnect_when_replaced": self.dice.random() < 0.15,
        }
        world.applications[name] = self
        for topic_id in world.service.topics:
            world.service.rewind(name, topic_id)

    def owes(self, message):
        """Whether the message may not be acknowledged yet."""
        return message.id not in self.handled

    def supervise(self):
        while not self.world.is_ending:
            run = Run(self)
            owner.set(run)
            self.run = run
            run.was_stopped = self.world.is_ending
            sim.until(lambda: not self.is_held_back, PATIENT)
            self.world.advance(f"{self.name} starts")
            self.is_live = True
            self.live(run)
            run.require_closed()
            if not run.client_was_closed:  # A second close() would hide what the first has missed.
                run.close_client()
            self.is_live = False
            self.world.advance(f"{self.name} has ended")
            if not run.was_stopped:
                self.world.pause()

    def shut_down(self):
        """End the present run, and hold the next one back until ``start``."""
        self.is_held_back = True
        if self.is_live:
            self.stop()
        require(sim.until(lambda: not self.is_live, PATIENT), f"{self.name} does not stop")

    def start(self):
        self.is_held_back = False

    def stop(self):
        if run := self.run:
            run.was_stopped = True
            self.ask_to_stop(run)

    def close_client(self):
        if run := self.run:
            run.was_stopped = True
            run.client_was_closed = True
            self.world.errand("closer", run.close_client)

    def call(self):
        """Other threads of the application use its client too."""

        def list_topics():
            owner.set(run)
            count = self.dice.choice([1, 1, 8])
            try:
                for _ in range(count):
                    run.client.list_topics()
                    sim.sleep(self.dice.choice([0, 0.01]) * self.dice.random())
                require(sim.current.calls_begun == count or not self.world.is_calm, "a call was cut off and made again")
            except ClosedError:
                pass
            except RpcError as error:
                require(not self.world.is_calm, f"a call raised {error!r}")

        if run := self.run:
            for _ in range(2):
                self.world.errand("caller", list_topics)

    def is_explained(self, run, error):
        """Whether something has happened that may end a running subscription with this error."""
        if isinstance(error, SubscriptionReplacedError):
            # The SDK assumes a takeover if an ACK is rejected while a fork hides the stream's status.
            return run.was_replaced or (self.world.has_forked and not self.world.is_calm)
        return False

    def explains_failed_start(self, run, error):
        if isinstance(error, ClosedError):
            return run.client_was_closed
        return self.is_explained(run, error) or (isinstance(error, RpcError) and not self.world.is_calm)
