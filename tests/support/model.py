"""The real machine and ledger between a model server and a model application, on a fake clock.

A ``World`` is one state. Each of its steps is what one thread does under one hold of the lock, and the
comments name the code that it mirrors. ``explore`` tries every order of the steps, breadth first, so
the trace of a failure is a shortest one.

Two worlds count as one state if they differ only in past times and in counts of failures. So every
trace is real, but the rules that need minutes to pass are left to ``test_machine.py``.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from laichat_client import Backoff, ConfigError, SubscriptionReplacedError
from laichat_client._subscription.events import (
    AckAnswered,
    Acknowledge,
    Backfilled,
    Cancel,
    Fail,
    Notice,
    Open,
    PositionLost,
    Probe,
    ProbeAnswered,
    Question,
    Ready,
    StreamEnded,
)
from laichat_client._subscription.ledger import Ledger
from laichat_client._subscription.machine import Machine, Phase, Rules
from laichat_client._transport.status import RetryPolicy
from laichat_client.errors import DeadlineExceededError, FailedPreconditionError, RpcError, UnavailableError

ABORTED, DOWN = RpcError("replaced", "ABORTED"), UnavailableError("down")
STALE, TOO_LATE = FailedPreconditionError("stale"), DeadlineExceededError("no answer")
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


class Message(NamedTuple):
    sequence: int
    id: str


class Connection(NamedTuple):
    """A stream, and how far its reader has got. Its number serves as the subscription id."""

    command: Open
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
        self.rule, self.steps, trace = rule, [], world.trace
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
        self.scenario, self.trace, self.now = scenario, None, 1000.0
        self.faults, self.events, self.posts = scenario.faults, scenario.events, scenario.posts
        # The server.
        self.log = tuple(Message(GAP * n, f"old {GAP * n}") for n in range(1, scenario.backlog + 1))
        self.cursor, self.active, self.restored, self.shift = scenario.cursor, None, False, 0
        # The threads.
        self.connection, self.frames, self.fork_stage, self.stopped = None, (), "", False
        self.acks, self.replies, self.probes = (), (), ()
        # The application.
        self.held, self.flushing = (), None
        # What only the invariants need.
        self.handed = self.processed = self.counted = self.passed = frozenset()
        self.handed_in, self.done_by_rival = 0, None
        self.must_yield = self.ever_confirmed = self.streamed = False

        borrowed = scenario.mode == "new topic"
        self.has_position = borrowed or scenario.mode == "after"
        rules = Rules(
            "ops", 4, 3, SteadyBackoff(0.1, 0.1), first_timeout=None if borrowed else 4, borrowed_position=borrowed
        )
        self.ledger = scenario.ledger(scenario.mode == "remember", scenario.position if self.has_position else None)
        self.machine = scenario.machine(rules, self.ledger, RetryPolicy(token_rotates=False))
        self.tell(Notice.TICK)

    def copy(self):
        world = shallow_copy(self)
        ledger = world.ledger = shallow_copy(self.ledger)
        ledger.unmarked, ledger.awaiting_replay = ledger.unmarked.copy(), ledger.awaiting_replay.copy()
        ledger._lost_marks = ledger._lost_marks.copy()
        if ledger.finished:
            ledger.finished = shallow_copy(ledger.finished)
            ledger.finished._pairs, ledger.finished.unpacked = (
                ledger.finished._pairs[:],
                ledger.finished.unpacked.copy(),
            )
        machine = world.machine = shallow_copy(self.machine)
        machine.stream, machine._ledger = shallow_copy(machine.stream), ledger
        return world

    def key(self):
        ledger, machine, stream = self.ledger, self.machine, self.machine.stream
        wait = machine.next_deadline() - self.now
        if machine.phase is Phase.ENDED:
            return hash((self.flushing, self.passed, ledger.stored, ledger.marked_up_to))
        return hash((
            (self.faults, self.events, self.posts, self.log, self.cursor, self.active, self.restored, self.shift),
            (self.connection, self.frames, self.fork_stage, self.stopped, self.held, self.flushing),
            (self.handed, self.processed, self.counted, self.streamed, self.passed, self.must_yield),
            (self.ever_confirmed, self.streamed, self.done_by_rival, self.handed_in),
            tuple([(ack[:3], ack is stream.ack) for ack in self.acks]),
            tuple([(ack[:3], ack is stream.ack, *answer) for ack, *answer in self.replies]),
            tuple([(probe[:3], probe is stream.probe, queued) for probe, queued in self.probes]),
            tuple([value for value in vars(ledger).values() if type(value) in (int, str, type(None))]),
            (tuple(ledger.unmarked.items()), tuple(ledger._lost_marks.items())),
            ledger.finished and (ledger.finished._pairs.tobytes(), tuple(ledger.finished.unpacked.items())),
            (machine.phase, machine.reader_blocked, machine._paused, wait <= SHORT_WAIT, round(min(wait, 99))),
            (stream.number, stream.backfilling, stream.head, stream.head_asked, stream.question, stream.flush_to),
            (bool(stream.ack_at), bool(stream.ack_failures), bool(stream.fork_ack), bool(stream.rejected)),
            machine.phase is Phase.SUSPECT and machine.frame_at > stream.suspected_at,
        ))  # fmt: skip

    def require(self, condition, rule):
        if not condition:
            raise Violation(rule, self)

    # Which steps are possible

    def network_steps(self):
        connection, steps = self.connection, []
        cut_off = connection.command.stream if connection and connection.silent == "connection" else None
        if connection and not cut_off and not self.machine.reader_blocked:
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
        steps = network = self.network_steps()
        if self.fork_stage in ("pause_for_fork", "resume_after_fork"):
            steps = [(self.fork_stage,), *steps]
        steps = steps + [("mark", n) for n in range(len(self.held))]
        steps += [("take",)] * bool(self.frames and not self.stopped) + [("post",)] * bool(self.posts)
        wait = self.next_time() - self.now
        if wait <= SHORT_WAIT or (wait < math.inf and not network and not self.fork_stage):
            steps.append(("tick",))
        elif self.fork_stage == "waiting" and not network:
            steps.append(("fork_anyway",))
        return steps

    def steps(self):
        if self.machine.phase is Phase.ENDED:
            return []
        steps, connection = self.ordinary_steps(), self.connection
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
        if self.fork_stage == "waiting" and self.machine.ready_for_fork:
            self.fork_stage = "pause_for_fork"  # Other topics may take longer, so the pause is a step of its own.
        self.check_flush()
        return self

    # The driver

    def tell(self, event):
        for command in self.machine.handle(event, self.now):
            match command:
                case Open():
                    self.require(not self.must_yield, "a stream was opened after a takeover")
                    self.require(not self.stopped or self.ledger.live, "a stream was opened after stop")
                    self.require(self.fork_stage != "resume_after_fork", "a stream was opened during a fork")
                    self.connection = Connection(command)
                case Acknowledge(_, sequence, subscription_id):
                    ours = self.connection
                    self.require(subscription_id == str(ours.command.stream), "an ACK carries another stream's id")
                    self.require(0 < sequence <= ours.read, "an ACK covers what its stream has not delivered")
                    self.acks += (command,)
                case Probe():
                    self.probes += ((command, self.frames[-1].sequence if self.frames else 0),)
                case Cancel():  # ACKs that are on their way may still arrive.
                    self.connection, self.probes = None, ()
                case Fail(error):
                    replaced = isinstance(error, SubscriptionReplacedError) and (self.active == RIVAL or self.forked)
                    lost = isinstance(error, ConfigError) and self.restored and self.scenario.mode == "after"
                    self.require(replaced or lost, "the subscription failed for no reason")
        if self.ledger.live is None and self.scenario.mode == "default":
            self.counted = self.promised()  # A mark behind an unmarked message dies with its generation.
        if not self.machine.delivering:
            self.frames, self.machine.reader_blocked = (), False
            if self.connection and self.connection.page:
                self.update(page=())

    @property
    def forked(self):
        return "fork" in self.scenario.events and self.events.count("fork") < self.scenario.events.count("fork")

    def wake(self):
        if self.machine.wants_marks:
            self.tell(Notice.MARKED)

    def next_time(self):
        calls = [*self.acks, *(entry[0] for entry in self.probes + self.replies)]
        return min([self.machine.next_deadline(), *(call.deadline for call in calls)])

    def tick(self):
        self.now = max(self.now, self.next_time())
        late = [ack for ack in (*self.acks, *(reply[0] for reply in self.replies)) if ack.deadline <= self.now]
        events = [AckAnswered(ack, error=TOO_LATE) for ack in late]
        events += [ProbeAnswered(probe, error=TOO_LATE) for probe, _ in self.probes if probe.deadline <= self.now]
        self.acks = tuple(ack for ack in self.acks if ack not in late)
        self.replies = tuple(reply for reply in self.replies if reply[0] not in late)
        self.probes = tuple(entry for entry in self.probes if entry[0].deadline > self.now)
        for event in events or [Notice.TICK]:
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
        probe, queued = self.pop("probes", n)
        after = max(probe.after, queued)
        found = {Question.HEAD: self.log[-1:], Question.NEXT: self.log_after(after), Question.PING: ()}[probe.question]
        self.tell(ProbeAnswered(probe, found[0].sequence if found else 0))

    # The reader

    def update(self, **changes):
        self.connection = self.connection._replace(**changes)

    def subscribe(self):
        number, after, after_id, _ = self.connection.command
        if self.connection.status:
            self.read_status()
        elif after and (after > self.head or (after_id and all(after_id != m.id for m in self.log))):
            self.tell(PositionLost(number, ConfigError("the position is gone")))
        else:
            self.active = number
            self.update(stage="begin", wire=self.log_after(self.cursor))

    def begin(self):
        command = self.connection.command
        self.update(stage="read" if command.after is None else "backfill")
        self.tell(Ready(command.stream))

    def backfill(self):
        if self.active is None:  # The restore has cut this connection.
            self.read_status()
            return
        after = self.connection.command.after
        page = self.log_after(after)
        self.update(stage="read", page=page, backfilled=page[-1].sequence if page else after or -1)
        self.put()

    def read(self):
        connection, ledger = self.connection, self.ledger
        message = connection.wire[0]
        self.update(wire=connection.wire[1:], read=message.sequence)
        self.note_frame()
        if not self.machine.delivering:
            return
        self.streamed |= self.active is not None
        catching_up = not ledger.joined
        if catching_up and not ledger.catch_up(*message, str(connection.command.stream)):
            self.must_yield = False  # The stream is cut before its status, and no ACK is safe to test it with.
            self.tell(StreamEnded(connection.command.stream, DOWN))
            return
        if not catching_up or message.sequence > ledger.seam:
            self.update(page=(message,))
            self.put()
        if catching_up:
            self.wake()

    def read_status(self):
        self.tell(StreamEnded(self.connection.command.stream, self.connection.status))

    # The inbox

    def note_frame(self):
        self.now = self.machine.frame_at = self.now + 1e-6

    def put(self):
        self.note_frame()
        while self.connection and self.connection.page:
            if len(self.frames) >= self.scenario.room:
                self.machine.reader_blocked = True
                self.wake()
                return
            self.frames += self.connection.page[:1]
            self.update(page=self.connection.page[1:])
            self.skip_finished()
        if self.connection and (up_to := self.connection.backfilled):
            self.update(backfilled=0)
            self.tell(Backfilled(self.connection.command.stream, max(up_to, 0)))

    def skip_finished(self):
        ledger, skipped = self.ledger, False
        while self.frames and ledger.finished and ledger.finished.highest > ledger.newest:
            if not ledger.skip_if_finished(*self.frames[0]):
                break
            self.pop("frames")
            self.machine.reader_blocked, skipped = False, True
        if skipped:
            self.wake()

    # The application

    def take(self):
        message, generation = self.pop("frames"), self.ledger.live
        if generation != self.handed_in:
            undisturbed = self.faults == self.scenario.faults and not self.restored
            self.require(not (undisturbed and message in self.handed), "a message was handed out twice")
            self.handed_in, self.handed = generation, frozenset()
            if self.scenario.mode == "default":
                self.counted = frozenset()
        self.require(message not in self.handed, "a message was handed out twice")
        self.require(message not in self.counted or self.restored, "a remembered message was handed out again")
        self.require(message.sequence > self.scenario.position, "a message before the position was handed out")
        self.handed |= {message}
        self.counted -= {message}
        self.held += ((generation, message),)
        self.ledger.deliver(*message, 0.0)
        self.machine.reader_blocked = False
        self.skip_finished()

    def mark(self, n):
        generation, message = self.pop("held", n)
        self.processed |= {message}
        if generation == self.ledger.live:
            self.ledger.mark(message.sequence)
            self.counted |= {message}
        elif self.ledger.mark_late(generation, *message):
            if self.scenario.mode != "default":
                self.counted |= {message}
            self.skip_finished()
        else:
            self.require(self.scenario.mode == "default" or self.restored, "a late mark did not count")
        self.wake()

    def flush(self):
        self.flushing = self.ledger.marked_up_to, self.promised()
        self.tell(Notice.FLUSH)

    def stop(self):
        self.stopped = True
        self.tell(Notice.STOP)

    def fork(self):
        # Only an ACK can reveal a takeover whose status is still on its way, and there may be none to send.
        read = self.connection.read if self.connection else 0
        can_ask = read and (
            self.ever_confirmed or (self.marks_count and any(m.sequence <= read for m in self.promised()))
        )
        self.must_yield &= bool(can_ask and not self.restored) or self.machine.phase is Phase.REJECTED
        self.fork_stage = "waiting"
        self.tell(Notice.FORK_BEGINS)

    def fork_anyway(self):
        self.fork_stage = "pause_for_fork"

    def pause_for_fork(self):
        self.fork_stage = "resume_after_fork"
        self.tell(Notice.FORK_PAUSES)

    def resume_after_fork(self):
        self.fork_stage = ""
        self.tell(Notice.FORK_ENDS)

    # The server

    @property
    def head(self):
        return self.log[-1].sequence if self.log else 0

    def log_after(self, sequence):
        return tuple([message for message in self.log if message.sequence > sequence])

    def post(self):
        sequence = self.head + GAP - self.shift
        message = Message(sequence, f"{'new' if self.restored else 'old'} {sequence}")
        self.log, self.posts, self.shift = (*self.log, message), max(self.posts - 1, 0), 0
        if self.connection and self.connection.command.stream == self.active and not self.connection.status:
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
        self.cursor, self.passed = max(self.cursor, sequence), self.passed.union(passed)

    def takeover(self, rival_works):
        # Nothing can reveal a takeover that follows the ACK which was to test for one.
        cleared = self.machine.phase is Phase.REJECTED and any(not error for _, _, error in self.replies)
        self.active, self.must_yield = RIVAL, not (cleared or self.fork_stage)
        self.update(status=ABORTED)
        for message in self.log_after(self.cursor)[:rival_works]:
            self.processed, self.done_by_rival = self.processed | {message}, message
            self.move_cursor(message.sequence)

    def restore(self, kept, shift):
        """Keep some messages. The next one takes a sequence that was in use, or one between two such."""
        self.posts += len(self.log) - kept
        self.log, self.restored, self.shift = self.log[:kept], True, shift
        self.cursor, self.active = min(self.cursor, self.head), None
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
        return self.scenario.mode != "default" or self.handed_in == self.ledger.live

    def is_done(self, message):
        return message in self.processed or message.sequence <= self.scenario.position

    def promised(self):
        """The marked messages that directly follow the cursor, and that the server has never seen acknowledged."""
        run, start = [], self.scenario.position if self.has_position else self.cursor
        for message in self.log:
            if message in self.counted and not (self.restored and message in self.frames):
                run.append(message)
            elif message.sequence > start or message == self.done_by_rival:
                break
        unstored = [message for message in run if message.sequence > self.cursor and message not in self.passed]
        # Until a stream has delivered, nobody can know whether the cursor is behind the backfill.
        return frozenset(unstored if self.streamed else ())

    def check_flush(self):
        if self.machine.stream.backfilling and self.machine.reader_blocked:
            return  # No ACK can go before the application reads on, so flush does not wait.
        if self.counted and self.machine.is_stored(self.ledger.marked_up_to):
            self.require(not self.promised(), "flush would report marks as stored that are not")
        if self.flushing and self.machine.is_stored(self.flushing[0]):
            promised, self.flushing = self.flushing[1], None
            self.require(promised & set(self.log) <= self.passed, "flush reported marks as stored that are not")

    def is_at_rest(self):
        """Whether a sound stream has nothing left to do but wait for the application."""
        connection = self.connection
        return (
            self.machine.phase is Phase.LIVE
            and not (connection.status or connection.silent or self.fork_stage or self.machine.reader_blocked)
            and not (self.machine.stream.ack_at or self.network_steps())
        )

    def check_rest(self):
        if self.counted and self.marks_count and self.is_at_rest() and not self.restored:
            self.require(not self.promised(), "a mark waits for the application's next call")

    def has_recovered(self):
        if self.machine.phase is Phase.ENDED:
            return True
        if self.held or self.posts or self.fork_stage or self.must_yield:
            return self.stopped and self.machine.reader_blocked and not (self.held or self.fork_stage)
        if self.stopped:
            return self.is_at_rest() or not self.promised()
        return self.cursor >= self.head and all(map(self.is_done, self.log))

    def recovery_step(self):
        steps, connection = self.ordinary_steps(), self.connection
        self.require(steps, "nothing more can happen")
        if steps == [("tick",)] and connection and connection.silent == "stream":
            # Before a stream's first frame and after a restore, only a message with a new sequence shows it to be dead.
            known = max(self.machine.stream.head or 0, self.ledger.newest, self.ledger.seam, connection.read)
            if self.head <= known and (self.restored or not connection.read):
                return ("post",)
        return steps[0]


def check_recovery(start, key, recovers):
    """With no further fault, all gets handed out, marked and stored. ``recovers`` has the states known to get there."""
    world, path = start.copy(), []
    while key not in recovers and not world.has_recovered():
        start.require(len(path) < LONGEST_RECOVERY, "the marks are never stored")
        path.append(key)
        key = world.step(world.recovery_step()).key()
    recovers.update(path)


def explore(scenario):
    """Return the number of states, or raise the first ``Violation``."""
    first = World(scenario)
    seen, recovers, line = {first.key()}, set(), deque([first])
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
