"""The real feed, machine and ledger between a model server and a model application, on a fake clock.

A ``World`` is one state. Each of its steps is what one thread does under one hold of the lock. Only the
calls and the waiting are modelled; the rest is the SDK's own code. ``explore`` tries every order of the
steps, breadth first, so the trace of a failure is a shortest one.

Two worlds count as one state if they differ only in past times and in counts of failures. So every
trace is real, but the rules that need minutes to pass are left to ``test_machine.py``.
"""

import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from laichat_client import Backoff, ConfigError, Delivery, SubscriptionReplacedError, Topic
from laichat_client._proto import chat_pb2 as pb
from laichat_client._subscription.rules.events import (
    AckAnswered,
    Acknowledge,
    Backfilled,
    Cancel,
    Fail,
    Open,
    PositionLost,
    Probe,
    ProbeAnswered,
    ProbeKind,
    Ready,
    StreamEnded,
    Trigger,
)
from laichat_client._subscription.rules.feed import Bounds, Feed
from laichat_client._subscription.rules.ledger import Ledger
from laichat_client._subscription.rules.machine import Machine, MachineSettings, Phase
from laichat_client._transport.status import RetryPolicy
from laichat_client.errors import DeadlineExceededError, FailedPreconditionError, RpcError, UnavailableError

ABORTED = RpcError("replaced", "ABORTED")
DOWN = UnavailableError("down")
STALE = FailedPreconditionError("stale")
TOO_LATE = DeadlineExceededError("no answer")
NETWORK_FAULTS = ("end_stream", "lose_ack", "lose_reply", "reject_ack", "silence_stream", "silence_connection", "delay")
GAP = 10
SHORT_WAIT = 0.25  # A longer timer that fires before the network has done its part is a fault.
LONGEST_RECOVERY = 300  # In steps.
RIVAL = -1


class SteadyBackoff(Backoff):
    """The same pauses without jitter, for a fake clock."""

    def delay(self, failures):
        return min(self.initial * 2 ** (failures - 1), self.maximum)


@dataclass(frozen=True)
class Scenario:
    mode: str
    """``default``, ``remember``, ``after``, or ``new topic`` for one that ALL_TOPICS has found."""
    backlog: int = 2
    posts: int = 0
    faults: int = 0
    kinds: tuple[str, ...] = NETWORK_FAULTS
    events: tuple[str, ...] = ()
    """Each of these may happen once: ``takeover``, ``fork``, ``stop``, ``restore``, ``flush``."""
    room: int = 9
    """How many frames the inbox holds."""
    thorough: bool = False
    """Probes are answered at any later time, and a restore also shifts the sequences."""
    position: int = 0
    cursor: int = 0
    machine: type = Machine
    ledger: type = Ledger
    feed: type = Feed


class Message(NamedTuple):
    sequence: int
    id: str


@functools.cache
def decoded_frame(message, subscription_id=""):
    return pb.DeliveryMessage(message=message._asdict(), subscription_id=subscription_id)


@functools.cache
def frame(message):
    return decoded_frame(message).SerializeToString()


class Connection(NamedTuple):
    """A stream, and how far its reader has got. Its number serves as the subscription id."""

    action: Open
    stage: str = "subscribe"  # The reader's next step.
    wire: tuple[Message, ...] = ()
    status: RpcError | None = None
    silent: str = ""
    read: int = 0
    page: tuple[Message, ...] = ()
    """What the reader has in hand, and has yet to put into the inbox."""
    backfilled: int = 0


class Violation(AssertionError):
    def __init__(self, rule, world):
        self.rule = rule
        self.steps = []
        trace = world.trace
        while trace:
            trace, step = trace
            self.steps.insert(0, " ".join(map(str, step)))
        super().__init__("\n  ".join([f"{rule}, in {world.scenario}, after {len(self.steps)} steps:", *self.steps]))


def shallow_copy(original):
    copy = object.__new__(type(original))
    copy.__dict__ = original.__dict__.copy()
    return copy


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.trace = None
        self.now = 1000.0
        self.faults = scenario.faults
        self.events = scenario.events
        self.posts = scenario.posts

        # The server.
        self.log = tuple(Message(GAP * n, f"old {GAP * n}") for n in range(1, scenario.backlog + 1))
        self.cursor = scenario.cursor
        self.active = None
        self.restored = False
        self.shift = 0

        # The threads, and the calls that are on their way.
        self.connection = None
        self.fork_stage = ""
        self.stopped = False
        self.acks = ()
        self.replies = ()
        self.probes = ()

        # The application.
        self.held = ()
        self.flushing = None

        # What only the invariants need.
        self.handed = frozenset()
        self.processed = frozenset()
        self.counted = frozenset()
        self.passed = frozenset()
        self.handed_in = 0
        self.done_by_rival = None
        self.must_yield = False
        self.ever_confirmed = False
        self.streamed = False

        borrowed = scenario.mode == "new topic"
        self.has_position = borrowed or scenario.mode == "after"
        position = scenario.position if self.has_position else None
        self.ledger = scenario.ledger(scenario.mode == "remember", position, borrowed=borrowed)
        settings = MachineSettings("ops", 4, 3, SteadyBackoff(0.1, 0.1), first_timeout=None if borrowed else 4)
        self.machine = scenario.machine(settings, self.ledger, RetryPolicy(token_rotates=False))
        # All copies of a world share this list. Each step leaves it empty.
        self.marks_reported = []
        self.feed = scenario.feed(
            Topic(pb.Topic(slug="ops")),
            self.machine,
            self.ledger,
            bounds=Bounds(scenario.room, 1 << 20),
            driver=None,
            make_delivery=Delivery,
            wake_machine=self.marks_reported.append,
            wake_reader=lambda feed: None,
        )
        self.tell(Trigger.TICK)

    def copy(self):
        """Copy all that can change. ``copy.deepcopy`` would take most of the test's time."""
        ledger = shallow_copy(self.ledger)
        ledger.unmarked = ledger.unmarked.copy()
        ledger.awaiting_replay = ledger.awaiting_replay.copy()
        ledger._lost_marks = ledger._lost_marks.copy()
        if ledger.remembered_marks:
            ledger.remembered_marks = shallow_copy(ledger.remembered_marks)
            ledger.remembered_marks._pairs = ledger.remembered_marks._pairs[:]

        machine = shallow_copy(self.machine)
        machine.stream = shallow_copy(machine.stream)
        machine.acks = shallow_copy(machine.acks)
        machine.probes = shallow_copy(machine.probes)
        for part in (machine, machine.acks, machine.probes):
            part._ledger = ledger

        feed = shallow_copy(self.feed)
        feed.frames = feed.frames.copy()
        world = shallow_copy(self)
        for owner in (feed, world):
            owner.ledger = ledger
            owner.machine = machine
        world.feed = feed
        return world

    def key(self):
        ledger = self.ledger
        machine = self.machine
        acks = machine.acks
        probes = machine.probes
        wait = machine.next_deadline - self.now
        if machine.phase is Phase.ENDED:
            return hash((self.flushing, self.passed, ledger.stored, ledger.marked_up_to))
        return hash((
            (self.faults, self.events, self.posts, self.log, self.cursor, self.active, self.restored, self.shift),
            (self.connection, tuple(self.feed.frames), self.fork_stage, self.stopped, self.held, self.flushing),
            (self.handed, self.processed, self.counted, self.streamed, self.passed, self.must_yield),
            (self.ever_confirmed, self.done_by_rival, self.handed_in),
            tuple([(ack[:3], ack is acks.in_flight) for ack in self.acks]),
            tuple([(ack[:3], ack is acks.in_flight, *answer) for ack, *answer in self.replies]),
            tuple([(probe[:3], probe.shared, probe is probes.in_flight, after) for probe, after in self.probes]),
            tuple([value for value in vars(ledger).values() if type(value) in (int, str, type(None))]),
            (tuple(ledger.unmarked.items()), tuple(ledger._lost_marks.items())),
            ledger.remembered_marks and ledger.remembered_marks._pairs.tobytes(),
            (machine.phase, self.feed.reader_blocked, machine._paused_for_fork),
            (wait <= SHORT_WAIT, round(min(wait, 99))),
            (machine.stream.number, machine.stream.backfilling, probes.head, probes.head_answered, probes._next_kind),
            (acks._flush_to, bool(acks._look_at), bool(acks.failures), acks.sent_for_fork, bool(acks.rejected)),
            machine.phase is Phase.SUSPECT and self.feed.frame_at > probes.suspected_at,
        ))  # fmt: skip

    def require(self, condition, rule):
        if not condition:
            raise Violation(rule, self)

    # Which steps are possible

    def network_steps(self):
        connection = self.connection
        steps = []
        cut_off = connection.action.stream if connection and connection.silent == "connection" else None
        if connection and not cut_off and not self.feed.reader_blocked:
            if connection.page:
                steps.append(("put",))
            elif connection.stage == "backfill" or (connection.stage != "read" and not connection.silent):
                steps.append((connection.stage,))
            elif not connection.silent:
                steps += [("read",)] * bool(connection.wire) + [("read_status",)] * bool(connection.status)
        steps += [("serve_ack", n) for n, ack in enumerate(self.acks) if ack.stream != cut_off]
        steps += [("read_reply", n) for n, reply in enumerate(self.replies) if reply[0].stream != cut_off]
        steps += [("answer_probe", n) for n, (probe, _) in enumerate(self.probes) if probe.stream != cut_off]
        return steps

    def ordinary_steps(self):
        """The steps that must happen sooner or later, the most urgent first."""
        network = self.network_steps()
        steps = network
        if self.fork_stage in ("pause_for_fork", "resume_after_fork"):
            steps = [(self.fork_stage,), *steps]
        steps = steps + [("mark", n) for n in range(len(self.held))]
        steps += [("take",)] * bool(self.feed.frames and not self.stopped) + [("post",)] * bool(self.posts)
        wait = self.next_time() - self.now
        if wait <= SHORT_WAIT or (wait < math.inf and not network and not self.fork_stage):
            steps.append(("tick",))
        elif self.fork_stage == "waiting" and not network:
            steps.append(("fork_anyway",))
        return steps

    def steps(self):
        if self.machine.phase is Phase.ENDED:
            return []
        steps = self.ordinary_steps()
        connection = self.connection
        working = connection and connection.stage != "subscribe" and not connection.status and not connection.silent
        if not self.scenario.thorough and ("answer_probe", 0) in steps:
            return [("answer_probe", 0)]
        shifts = (0, GAP // 2) if self.scenario.thorough else (0,)
        for event in dict.fromkeys(self.events):
            if event == "restore":
                steps += [(event, kept, shift) for kept in range(len(self.log)) for shift in shifts]
            elif event == "takeover":
                steps += [(event, False), (event, True)] * bool(working)
            elif event != "fork" or not self.fork_stage:
                steps.append((event,))
        if self.faults:
            possible = {
                "end_stream": connection and connection.status is not DOWN and not connection.silent,
                "lose_ack": self.acks,
                "reject_ack": self.acks,
                "lose_reply": self.replies,
                "silence_stream": working and connection.stage == "read",
                "silence_connection": working,
                "delay": ("tick",) not in steps and ("fork_anyway",) not in steps,
            }
            steps += [(kind,) for kind in self.scenario.kinds if possible[kind]]
        return steps

    def step(self, step):
        self.trace = self.trace, step
        if step[0] in NETWORK_FAULTS:
            self.faults -= 1
        elif step[0] in self.events:
            at = self.events.index(step[0])
            self.events = self.events[:at] + self.events[at + 1 :]
        getattr(self, step[0])(*step[1:])
        self.pass_on_marks()
        if self.fork_stage == "waiting" and self.feed.ready_for_fork:
            self.fork_stage = "pause_for_fork"  # Other topics may take longer, so the pause is a step of its own.
        self.check_flush()
        return self

    # The driver

    def tell(self, event):
        self.pass_on_marks()
        for action in self.feed.handle(event, self.now):
            match action:
                case Open():
                    self.require(not self.must_yield, "a stream was opened after a takeover")
                    self.require(not self.stopped or self.ledger.current_generation, "a stream was opened after stop")
                    self.require(self.fork_stage != "resume_after_fork", "a stream was opened during a fork")
                    self.connection = Connection(action)
                case Acknowledge(_, sequence, subscription_id):
                    ours = self.connection
                    self.require(subscription_id == str(ours.action.stream), "an ACK carries another stream's id")
                    self.require(0 < sequence <= ours.read, "an ACK covers what its stream has not delivered")
                    self.acks += (action,)
                case Probe():
                    self.probes += ((action, self.feed.probe_after(action)),)
                case Cancel():  # ACKs that are on their way may still arrive.
                    self.connection = None
                    self.probes = ()
                case Fail(error):
                    replaced = isinstance(error, SubscriptionReplacedError) and (self.active == RIVAL or self.forked)
                    lost = isinstance(error, ConfigError) and self.restored and self.scenario.mode == "after"
                    self.require(replaced or lost, "the subscription failed for no reason")
        if self.ledger.current_generation is None and self.scenario.mode == "default":
            self.counted = self.promised()  # A mark behind an unmarked message dies with its generation.
        if not self.machine.delivering and self.connection and self.connection.page:
            self.update(page=())

    @property
    def forked(self):
        return "fork" in self.scenario.events and self.events.count("fork") < self.scenario.events.count("fork")

    def pass_on_marks(self):
        if self.marks_reported:
            self.marks_reported.clear()
            self.tell(Trigger.MARKED)

    def next_time(self):
        calls = [*self.acks, *(entry[0] for entry in self.probes + self.replies)]
        return min([self.machine.next_deadline, *(call.deadline for call in calls)])

    def tick(self):
        self.now = max(self.now, self.next_time())
        late = [ack for ack in (*self.acks, *(reply[0] for reply in self.replies)) if ack.deadline <= self.now]
        events = [AckAnswered(ack, error=TOO_LATE) for ack in late]
        events += [ProbeAnswered(probe, error=TOO_LATE) for probe, _ in self.probes if probe.deadline <= self.now]
        self.acks = tuple(ack for ack in self.acks if ack not in late)
        self.replies = tuple(reply for reply in self.replies if reply[0] not in late)
        self.probes = tuple(entry for entry in self.probes if entry[0].deadline > self.now)
        for event in events or [Trigger.TICK]:
            self.tell(event)

    def pop(self, name, n=0):
        items = getattr(self, name)
        setattr(self, name, items[:n] + items[n + 1 :])
        return items[n]

    def read_reply(self, n):
        ack, cursor, error = self.pop("replies", n)
        self.ever_confirmed |= not error
        self.tell(AckAnswered(ack, cursor, error))

    def answer_probe(self, n):
        probe, after = self.pop("probes", n)
        found = {ProbeKind.HEAD: self.log[-1:], ProbeKind.NEXT: self.log_after(after), ProbeKind.PING: ()}[probe.kind]
        self.tell(ProbeAnswered(probe, found[0].sequence if found else 0))

    # The reader

    def update(self, **changes):
        self.connection = self.connection._replace(**changes)

    def subscribe(self):
        number, after, after_id, _ = self.connection.action
        if self.connection.status:
            self.read_status()
        elif after and (after > self.head or (after_id and all(after_id != m.id for m in self.log))):
            self.tell(PositionLost(number, ConfigError("the position is gone")))
        else:
            self.active = number
            self.update(stage="begin", wire=self.log_after(self.cursor))

    def begin(self):
        action = self.connection.action
        self.update(stage="read" if action.after is None else "backfill")
        self.tell(Ready(action.stream))
        self.feed.begin_stream()

    def backfill(self):
        if self.active is None:  # The restore has cut this connection.
            self.read_status()
            return
        after = self.connection.action.after
        page = self.log_after(after)
        self.update(stage="read", page=page, backfilled=page[-1].sequence if page else after or -1)
        self.feed.on_backfill_page()
        self.put()

    def read(self):
        connection = self.connection
        message = connection.wire[0]
        self.update(wire=connection.wire[1:], read=message.sequence)
        self.now += 1e-6
        if self.machine.delivering:
            self.streamed |= self.active is not None
        try:
            stream = str(connection.action.stream)
            is_new = not self.feed.catching_up or self.feed.catch_up(decoded_frame(message, stream), self.now)
        except UnavailableError as error:
            self.must_yield = False  # The stream is cut before its status, and no ACK is safe to test it with.
            self.tell(StreamEnded(connection.action.stream, error))
            return
        if is_new:
            self.update(page=(message,))
            self.put()

    def read_status(self):
        self.tell(StreamEnded(self.connection.action.stream, self.connection.status))

    def put(self):
        self.now += 1e-6
        while self.connection.page:
            if not self.feed.append(frame(self.connection.page[0]), self.now):
                self.feed.block_reader()
                return
            self.update(page=self.connection.page[1:])
            self.feed.skip_marked()
        if up_to := self.connection.backfilled:
            self.update(backfilled=0)
            self.tell(Backfilled(self.connection.action.stream, max(up_to, 0)))

    # The application

    def take(self):
        delivery = self.feed.take()
        self.require(delivery, "a marked message was left at the front of the queue")
        message = Message(delivery.message.sequence, delivery.message.id)
        generation = delivery._origin.generation
        if generation != self.handed_in:
            undisturbed = self.faults == self.scenario.faults and not self.restored
            self.require(not (undisturbed and message in self.handed), "a message was handed out twice")
            self.handed_in = generation
            self.handed = frozenset()
            if self.scenario.mode == "default":
                self.counted = frozenset()
        self.require(message not in self.handed, "a message was handed out twice")
        self.require(message not in self.counted or self.restored, "a remembered message was handed out again")
        self.require(message.sequence > self.scenario.position, "a message before the position was handed out")
        self.handed |= {message}
        self.counted -= {message}
        self.held += ((generation, message),)

    def mark(self, n):
        generation, message = self.pop("held", n)
        self.processed |= {message}
        if not self.feed.mark(generation, message.sequence, message):
            self.require(self.scenario.mode == "default" or self.restored, "a late mark did not count")
        elif generation == self.ledger.current_generation or self.scenario.mode != "default":
            self.counted |= {message}

    def flush(self):
        self.flushing = self.ledger.marked_up_to, self.promised()
        self.tell(Trigger.FLUSH)

    def stop(self):
        self.stopped = True
        self.tell(Trigger.STOP)

    def fork(self):
        # Only an ACK can reveal a takeover whose status is still on its way, and there may be none to send.
        read = self.connection.read if self.connection else 0
        can_ask = read and (
            self.ever_confirmed or (self.marks_count and any(m.sequence <= read for m in self.promised()))
        )
        self.must_yield &= bool(can_ask and not self.restored) or self.machine.phase is Phase.REJECTED
        self.fork_stage = "waiting"
        self.tell(Trigger.FORK_BEGINS)

    def fork_anyway(self):
        self.fork_stage = "pause_for_fork"

    def pause_for_fork(self):
        self.fork_stage = "resume_after_fork"
        self.tell(Trigger.FORK_PAUSES)

    def resume_after_fork(self):
        self.fork_stage = ""
        self.tell(Trigger.FORK_ENDS)

    # The server

    @property
    def head(self):
        return self.log[-1].sequence if self.log else 0

    def log_after(self, sequence):
        return tuple([message for message in self.log if message.sequence > sequence])

    def post(self):
        sequence = self.head + GAP - self.shift
        message = Message(sequence, f"{'new' if self.restored else 'old'} {sequence}")
        self.log += (message,)
        self.posts = max(self.posts - 1, 0)
        self.shift = 0
        if self.connection and self.connection.action.stream == self.active and not self.connection.status:
            self.update(wire=(*self.connection.wire, message))

    def serve_ack(self, n):
        ack = self.pop("acks", n)
        if ack.subscription_id != str(self.active):
            self.replies += ((ack, 0, STALE),)
            return
        self.move_cursor(ack.sequence)
        self.replies += ((ack, self.cursor, None),)

    def move_cursor(self, sequence):
        passed = [message for message in self.log_after(self.cursor) if message.sequence <= sequence]
        self.require(all(map(self.is_done, passed)), "an ACK passed unprocessed work")
        self.cursor = max(self.cursor, sequence)
        self.passed = self.passed.union(passed)

    def takeover(self, rival_works):
        # Nothing can reveal a takeover that follows the ACK which was to test for one.
        cleared = self.machine.phase is Phase.REJECTED and any(not error for _, _, error in self.replies)
        self.active = RIVAL
        self.must_yield = not (cleared or self.fork_stage)
        self.update(status=ABORTED)
        for message in self.log_after(self.cursor)[:rival_works]:
            self.processed |= {message}
            self.done_by_rival = message
            self.move_cursor(message.sequence)

    def restore(self, kept, shift):
        """Keep some messages. The next one takes a sequence that was in use, or one between two such."""
        self.posts += len(self.log) - kept
        self.log = self.log[:kept]
        self.restored = True
        self.shift = shift
        self.cursor = min(self.cursor, self.head)
        self.active = None
        self.streamed &= not self.has_position
        if self.connection and self.connection.stage != "subscribe":
            self.end_stream()

    # Faults. Those that cut or hold up the connection can hide a takeover.

    def end_stream(self):
        self.update(status=DOWN)
        self.must_yield = False

    def silence_stream(self):
        """The stream is left behind on a dead connection, while calls go over a new one."""
        self.update(silent="stream")

    def silence_connection(self):
        self.update(silent="connection")

    def lose_ack(self):
        self.replies += ((self.pop("acks"), 0, DOWN),)
        self.must_yield &= not self.fork_stage

    def lose_reply(self):
        self.replies += ((self.pop("replies")[0], 0, DOWN),)
        self.must_yield &= not self.fork_stage

    def reject_ack(self):
        self.replies += ((self.pop("acks"), 0, STALE),)

    def delay(self):
        self.must_yield &= self.machine.phase in (Phase.LIVE, Phase.REJECTED) and not self.fork_stage
        if self.fork_stage == "waiting":
            self.fork_anyway()
        elif self.next_time() < math.inf:
            self.tick()

    # Invariants that no single step is to blame for

    @property
    def marks_count(self):
        return self.scenario.mode != "default" or self.handed_in == self.ledger.current_generation

    def is_done(self, message):
        return message in self.processed or message.sequence <= self.scenario.position

    def promised(self):
        """The marked messages that directly follow the cursor, and that the server has never seen acknowledged."""
        run = []
        start = self.scenario.position if self.has_position else self.cursor
        for message in self.log:
            if message in self.counted and not (self.restored and frame(message) in self.feed.frames):
                run.append(message)
            elif message.sequence > start or message == self.done_by_rival:
                break
        unstored = [message for message in run if message.sequence > self.cursor and message not in self.passed]
        # Until a stream has delivered, nobody can know whether the cursor is behind the backfill.
        return frozenset(unstored if self.streamed else ())

    def check_flush(self):
        if self.machine.stream.backfilling and self.feed.reader_blocked:
            return  # No ACK can go before the application reads on, so flush does not wait.
        if self.counted and self.feed.is_stored(self.ledger.marked_up_to):
            self.require(not self.promised(), "flush would report marks as stored that are not")
        if self.flushing and self.feed.is_stored(self.flushing[0]):
            promised = self.flushing[1]
            self.flushing = None
            self.require(promised & set(self.log) <= self.passed, "flush reported marks as stored that are not")

    def is_at_rest(self):
        """Whether a sound stream has nothing left to do but wait for the application."""
        connection = self.connection
        return (
            self.machine.phase is Phase.LIVE
            and not (connection.status or connection.silent or self.fork_stage or self.feed.reader_blocked)
            and not (self.machine.acks._look_at or self.network_steps())
        )

    def check_rest(self):
        if self.counted and self.marks_count and self.is_at_rest() and not self.restored:
            self.require(not self.promised(), "a mark waits for the application's next call")

    def has_recovered(self):
        if self.machine.phase is Phase.ENDED:
            return True
        if self.held or self.posts or self.fork_stage or self.must_yield:
            return self.stopped and self.feed.reader_blocked and not (self.held or self.fork_stage)
        if self.stopped:
            return self.is_at_rest() or not self.promised()
        return self.cursor >= self.head and all(map(self.is_done, self.log))

    def recovery_step(self):
        steps = self.ordinary_steps()
        connection = self.connection
        self.require(steps, "nothing more can happen")
        if steps == [("tick",)] and connection and connection.silent == "stream":
            # Before a stream's first frame and after a restore, only a message with a new sequence shows it to be dead.
            known = max(self.machine.probes.head or 0, self.ledger.last_handed_out, self.ledger.seam, connection.read)
            if self.head <= known and (self.restored or not connection.read):
                return ("post",)
        return steps[0]


def check_recovery(start, key, recovers):
    """With no further fault, all gets handed out, marked and stored. ``recovers`` has the states known to get there."""
    world = start.copy()
    path = []
    while key not in recovers and not world.has_recovered():
        start.require(len(path) < LONGEST_RECOVERY, "the marks are never stored")
        path.append(key)
        key = world.step(world.recovery_step()).key()
    recovers.update(path)


def explore(scenario):
    """Return the number of states, or raise the first ``Violation``."""
    first = World(scenario)
    seen = {first.key()}
    recovers = set()
    line = deque([first])
    while line:
        world = line.popleft()
        for step in world.steps():
            successor = world.copy().step(step)
            if (key := successor.key()) not in seen:
                seen.add(key)
                line.append(successor)
                successor.check_rest()
                if key not in recovers:
                    check_recovery(successor, key, recovers)
    return len(seen)
