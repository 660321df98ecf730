"""The rules at the heads of ``machine.py``, ``acks.py`` and ``probes.py``, with plain values on a fake clock."""

import math
from logging import WARNING

import pytest
from pytest import approx

from laichat_client import errors
from laichat_client._subscription.rules.events import (
    AckAnswered,
    Acknowledge,
    Backfilled,
    Cancel,
    Fail,
    Log,
    Open,
    PositionLost,
    Probe,
    ProbeAnswered,
    ProbeKind,
    Ready,
    StreamEnded,
    Trigger,
)
from laichat_client._subscription.rules.ledger import Ledger
from laichat_client._subscription.rules.machine import Inputs, Machine, MachineSettings, Phase
from laichat_client._transport.status import RetryPolicy

from ..support.model import SteadyBackoff

TIMEOUT = 10
PROBE_INTERVAL = 15
DOWN = errors.UnavailableError("down")
NO_CONNECTION = errors.UnavailableError("failed to connect to all addresses")
ABORTED = errors.RpcError("replaced", "ABORTED")
AMBIGUOUS = errors.RpcError("oops", "INTERNAL")
STALE = errors.FailedPreconditionError("stale")
REFUSED = errors.UnauthenticatedError("refused")
DENIED = errors.PermissionDeniedError("denied")
TOO_LATE = errors.DeadlineExceededError("no answer")


class Rig:
    """Plays the threads' part, and keeps each action with its time."""

    def __init__(self, position=None, token_rotates=False, borrowed=False, **settings):
        settings = {"probe_interval": PROBE_INTERVAL, "first_timeout": TIMEOUT, **settings}
        self.ledger = Ledger(position=position, borrowed=borrowed)
        self.machine = Machine(
            MachineSettings("ops", TIMEOUT, reconnect=SteadyBackoff(1, 8), **settings),
            self.ledger,
            RetryPolicy(token_rotates),
        )
        self.now = 1000.0
        self.actions = []
        self.frame_at = 0.0
        self.reader_blocked = False
        self.topic_count = 1
        self.tell(Trigger.TICK)

    @property
    def phase(self):
        return self.machine.phase

    def tell(self, event):
        actions = self.machine.handle(event, self.now, Inputs(self.frame_at, self.reader_blocked, self.topic_count))
        self.actions += actions
        return [type(action) for action in actions if not isinstance(action, Log)]

    def is_stored(self, sequence):
        return self.machine.is_stored(sequence, self.reader_blocked)

    def is_ready_for_fork(self):
        return self.machine.is_ready_for_fork(self.reader_blocked)

    def all(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def last(self, kind):
        return self.all(kind)[-1]

    def warnings(self):
        return [log.text for log in self.all(Log) if log.level == WARNING]

    def wait(self, seconds):
        end = self.now + seconds
        while self.machine.next_deadline <= end:
            self.tick()
        self.now = end

    def tick(self):
        assert self.machine.next_deadline < math.inf, "no timer is set"
        self.now = max(self.now, self.machine.next_deadline)
        return self.tell(Trigger.TICK)

    def time_to(self, *kinds):
        """Let time pass until such a action comes, and return how long that took."""
        began = self.now
        while not set(kinds) & set(self.tick()):
            assert self.now < began + 3600
        return self.now - began

    def ready(self, head=0):
        self.tell(Ready(self.last(Open).stream))
        if self.ledger.position is None:
            self.answer_probe(head)
        return self

    def end_stream(self, error=DOWN):
        return self.tell(StreamEnded(self.last(Open).stream, error))

    def frame(self, sequence):
        self.frame_at = self.now
        if not self.ledger.reached_seam:
            self.ledger.catch_up(sequence, f"id {sequence}", f"stream {self.last(Open).stream}")

    def deliver(self, *sequences):
        for sequence in sequences:
            self.frame(sequence)
            self.ledger.hand_out(sequence, f"id {sequence}", 0.0)
        return self

    def mark(self, sequence):
        self.ledger.mark(sequence)
        return self.tell(Trigger.MARKED) if self.machine.wants_marks else []

    def answer_ack(self, error=None):
        ack = self.last(Acknowledge)
        return self.tell(AckAnswered(ack, 0 if error else ack.sequence, error))

    def answer_probe(self, sequence=0, error=None):
        return self.tell(ProbeAnswered(self.last(Probe), sequence, error))

    def process(self, sequence):
        self.deliver(sequence).mark(sequence)
        self.answer_ack()
        self.wait(0.1)
        return self

    def block_reader(self):
        self.reader_blocked = True
        self.tell(Trigger.MARKED)


def live(**options):
    return Rig(**options).ready()


def acknowledging(**options):
    """The ACK of 5 is in flight, and 6 and 7 are in hand."""
    rig = live(**options).deliver(5, 6, 7)
    assert rig.mark(5) == [Acknowledge]
    return rig


def rejected(error=STALE, **options):
    rig = acknowledging(**options)
    assert rig.answer_ack(error) == [] and rig.phase is Phase.REJECTED
    return rig


def suspect():
    rig = live().deliver(5)
    rig.time_to(Probe)
    return rig


# Opening and ending


def test_pauses_double_up_to_the_maximum_with_one_warning():
    rig = live()
    pauses = []
    for _ in range(6):
        rig.end_stream()
        pauses.append(rig.time_to(Open))
    assert pauses == [1, 2, 4, 8, 8, 8] and len(rig.warnings()) == 1


@pytest.mark.parametrize(("life", "acknowledged", "pause"), [(1.4, False, 8), (1.5, False, 1), (0, True, 1)])
def test_the_backoff_starts_over_after_a_confirmed_ack_or_a_second_and_a_half(life, acknowledged, pause):
    rig = Rig()
    for _ in range(4):
        rig.end_stream()
        rig.time_to(Open)
    rig.ready().wait(life)
    if acknowledged:
        rig.process(5)
    rig.end_stream()
    assert rig.time_to(Open) == approx(pause)


def test_a_stream_that_is_not_ready_in_time_is_replaced_and_the_wait_counts_as_the_pause():
    rig = Rig(first_timeout=25)
    assert rig.time_to(Cancel) == 25 and len(rig.all(Open)) == 2
    rig.ready().end_stream()
    rig.time_to(Open)
    assert rig.time_to(Cancel) == TIMEOUT


@pytest.mark.parametrize(
    ("error", "at_first", "later"),
    [(DOWN, True, True), (AMBIGUOUS, False, True), (errors.TokenError("none"), False, True), (DENIED, False, False)],
)
def test_which_endings_are_retried(error, at_first, later):
    rigs = Rig(), live(), Rig(first_timeout=None)
    assert [Fail not in rig.end_stream(error) for rig in rigs] == [at_first, later, later]


def test_a_takeover_is_terminal_even_if_its_stream_was_just_cancelled():
    rig = suspect()
    rig.time_to(Cancel)
    assert rig.end_stream(ABORTED) == [Cancel, Fail] and rig.machine.next_deadline == math.inf
    assert isinstance(rig.last(Fail).error, errors.SubscriptionReplacedError)


def test_a_takeover_can_be_answered_with_a_reconnect():
    rig = live(reconnect_when_replaced=True)
    assert rig.end_stream(ABORTED) == [Cancel] and rig.time_to(Open) == 1


def test_late_events_of_a_cancelled_stream_change_nothing():
    rig = acknowledging()
    rig.end_stream()
    rig.time_to(Open)
    for event in Ready(1), StreamEnded(1, DENIED), AckAnswered(rig.last(Acknowledge), error=STALE):
        assert rig.tell(event) == [] and rig.phase is Phase.OPENING


def test_after_stop_marks_are_acknowledged_but_no_stream_is_opened():
    rig = live().deliver(5)
    assert [rig.tell(Trigger.STOP), rig.mark(5), rig.end_stream()] == [[], [Acknowledge], [Cancel]]
    assert rig.phase is Phase.ENDED


def test_stop_between_streams_ends_at_once():
    rig = live()
    rig.end_stream()
    rig.tell(Trigger.STOP)
    assert rig.phase is Phase.ENDED


def test_a_refused_static_token_is_terminal():
    assert live().end_stream(REFUSED) == [Cancel, Fail]


def test_a_provider_gets_30_seconds_for_each_rotation():
    rig = live(token_rotates=True)
    for _ in range(2):
        began = rig.now
        while rig.now < began + 22:
            assert rig.end_stream(REFUSED) == [Cancel]
            rig.time_to(Open)
        rig.ready().wait(2)
    began = rig.now
    while rig.now < began + 30:
        assert rig.end_stream(REFUSED) == [Cancel]
        rig.time_to(Open)
    assert rig.end_stream(REFUSED) == [Cancel, Fail]


# ACKs


@pytest.mark.parametrize(("topics", "spacing"), [(1, 0.05), (25, 0.05), (1000, 2.0)])
def test_a_lone_mark_goes_at_once_and_later_ones_are_spaced(topics, spacing):
    rig = live().deliver(5, 6, 7, 8)
    rig.topic_count = topics
    assert [rig.mark(5), rig.answer_ack(), rig.mark(6), rig.mark(7)] == [[Acknowledge], [], [], []]
    assert rig.time_to(Acknowledge) == approx(spacing) and rig.last(Acknowledge)[:3] == (1, 7, "stream 1")
    rig.answer_ack()
    rig.wait(1.1 * spacing)
    assert rig.mark(8) == [Acknowledge]


def test_one_ack_is_in_flight_at_a_time():
    rig = acknowledging()
    rig.mark(6)
    rig.tell(Trigger.FLUSH)
    rig.wait(5)
    assert len(rig.all(Acknowledge)) == 1 and rig.answer_ack() == [Acknowledge]


def test_a_flush_skips_the_spacing_but_not_the_pause_after_a_failure():
    rig = acknowledging()
    rig.answer_ack()
    assert [rig.mark(6), rig.tell(Trigger.FLUSH), rig.answer_ack(DOWN)] == [[], [Acknowledge], []]
    assert not rig.is_stored(6)
    rig.time_to(Acknowledge)
    rig.answer_ack()
    assert rig.is_stored(6)


@pytest.mark.parametrize("error", [DOWN, AMBIGUOUS, errors.TokenError("none")])
def test_a_failing_ack_is_repeated_on_its_stream_with_growing_pauses_and_one_warning(error):
    rig = acknowledging(probe_interval=100)
    for failures in range(20):
        rig.answer_ack(error)
        longest = min(0.02 * 2**failures, 1.0)
        assert 0.499 * longest < rig.time_to(Acknowledge) < 1.001 * longest
        assert len(rig.warnings()) == (failures >= 7)
    assert {ack[:3] for ack in rig.all(Acknowledge)} == {(1, 5, "stream 1")} and rig.phase is Phase.LIVE


def test_a_blocked_reader_has_the_last_ack_repeated_every_two_seconds():
    rig = acknowledging()
    rig.answer_ack()
    rig.block_reader()
    for _ in range(3):
        assert rig.time_to(Acknowledge) == approx(2) and rig.last(Acknowledge).sequence == 5
        rig.answer_ack()
    rig.reader_blocked = False
    rig.wait(8)
    assert len(rig.all(Acknowledge)) == 4


def test_an_ack_that_fails_for_five_seconds_beside_a_blocked_reader_counts_as_rejected():
    rig = acknowledging()
    rig.block_reader()
    began = rig.now
    while rig.now < began + 5:
        rig.answer_ack(AMBIGUOUS)
        assert rig.phase is Phase.LIVE
        rig.time_to(Acknowledge)
    rig.answer_ack(AMBIGUOUS)
    assert rig.phase is Phase.REJECTED


def test_only_a_sticky_server_is_waited_for_beside_a_blocked_reader():
    rig = acknowledging()
    assert not rig.last(Acknowledge).brief
    rig.block_reader()
    for sticky in (False, True, False):
        rig.tell(AckAnswered(rig.last(Acknowledge), 5, shared_refused=sticky))
        rig.time_to(Acknowledge)
        assert rig.last(Acknowledge).brief is not sticky


@pytest.mark.parametrize(
    ("error", "shared_refused", "phase"),
    [(TOO_LATE, True, Phase.LIVE), (TOO_LATE, False, Phase.REJECTED), (AMBIGUOUS, True, Phase.REJECTED)],
)
def test_a_sticky_servers_answer_that_is_held_back_is_no_rejection(error, shared_refused, phase):
    rig = acknowledging()
    rig.tell(AckAnswered(rig.last(Acknowledge), 5, shared_refused=True))
    rig.block_reader()
    for _ in range(2):
        rig.time_to(Acknowledge)
        rig.wait(6)
        rig.tell(AckAnswered(rig.last(Acknowledge), error=error, shared_refused=shared_refused))
    assert rig.phase is phase


def test_a_forgotten_mark_gets_one_warning_after_five_minutes():
    rig = live().deliver(5)
    counts = []
    rig.tell(Trigger.TICK)
    for _ in range(60):
        rig.time_to(Probe)
        rig.answer_probe()
        counts.append(len(rig.warnings()))
    assert counts == [0] * 19 + [1] * 41 and "sequence 5 " in rig.warnings()[0]


def test_steady_progress_gets_no_warning():
    rig = live().deliver(1)
    for sequence in range(2, 100):
        rig.deliver(sequence).mark(sequence - 1)
        rig.answer_ack()
        rig.wait(10)
    assert rig.warnings() == []


# A rejected ACK


def test_after_a_rejected_ack_nothing_is_handed_out_and_the_status_decides():
    rig = rejected()
    assert not rig.machine.delivering and rig.ledger.current_generation is None and not rig.all(Cancel)
    assert rig.end_stream(ABORTED) == [Cancel, Fail]


def test_a_rejected_ack_that_is_then_accepted_leads_to_a_reconnect():
    rig = rejected()
    assert rig.time_to(Acknowledge) < 0.021 and rig.last(Acknowledge)[:3] == (1, 5, "stream 1")
    assert rig.answer_ack() == [Cancel] and rig.time_to(Open) == approx(1)
    assert rig.warnings() == [] and rig.is_stored(5)


@pytest.mark.parametrize(("frames_for", "wait"), [(0, 30), (100, 130), (math.inf, 600)])
def test_the_wait_for_the_status_ends_after_30_silent_seconds_or_ten_minutes(frames_for, wait):
    rig = rejected()
    began = rig.now
    probes = rig.all(Probe)
    while Cancel not in rig.tick():
        rig.frame_at = min(rig.now, began + frames_for)
        rig.answer_ack(STALE)
    assert rig.now - began == approx(wait) and rig.phase is Phase.BACKOFF
    assert "keeps rejecting" in rig.warnings()[-1] and rig.all(Probe) == probes


@pytest.mark.parametrize(("answer", "phase"), [(REFUSED, Phase.ENDED), (None, Phase.REJECTED), (DOWN, Phase.REJECTED)])
def test_only_a_cheap_call_can_show_that_the_token_is_refused(answer, phase):
    rig = rejected(REFUSED)
    rig.time_to(Acknowledge)
    assert rig.answer_ack(REFUSED) == [Probe] and rig.last(Probe).kind is ProbeKind.PING
    rig.answer_probe(error=answer)
    assert rig.phase is phase and rig.all(Fail) == [Fail(REFUSED)] * (answer is REFUSED)


def test_an_ack_waits_for_a_token_that_is_being_rotated():
    rig = acknowledging(token_rotates=True)
    rig.answer_ack(REFUSED)
    rig.time_to(Acknowledge)
    rig.answer_ack()
    assert rig.phase is Phase.LIVE and rig.is_stored(5)


# Probes


def test_a_probe_asks_for_a_message_after_the_head_at_ready_or_the_newest_delivery():
    rig = Rig().ready(head=40)
    assert rig.time_to(Probe) == PROBE_INTERVAL and rig.last(Probe)[1:3] == (ProbeKind.NEXT, 40)
    rig.answer_probe()
    rig.wait(10)
    rig.deliver(41, 45)
    assert rig.time_to(Probe) == PROBE_INTERVAL and rig.last(Probe)[1:3] == (ProbeKind.NEXT, 45)


def test_a_head_that_could_not_be_had_is_asked_for_again():
    rig = Rig()
    rig.tell(Ready(1))
    rig.answer_probe(error=DOWN)
    rig.time_to(Probe)
    assert rig.last(Probe).kind is ProbeKind.HEAD


def test_a_stream_that_withholds_a_message_is_dropped_within_the_timeout():
    rig = suspect()
    rig.answer_probe(6)
    assert rig.time_to(Cancel) == TIMEOUT and rig.last(Cancel).silent and "silent" in rig.warnings()[0]


def test_a_frame_clears_the_suspicion():
    rig = suspect()
    rig.answer_probe(6)
    rig.wait(TIMEOUT - 1)
    rig.deliver(6)
    assert rig.time_to(Probe, Cancel) == PROBE_INTERVAL and not rig.all(Cancel)


@pytest.mark.parametrize("history", [DENIED, TOO_LATE])
@pytest.mark.parametrize("ping", [None, DOWN, DENIED, TOO_LATE])
def test_if_history_fails_any_answer_to_a_cheap_call_will_do(history, ping):
    rig = suspect()
    assert rig.last(Probe).deadline == rig.now + TIMEOUT / 2
    assert rig.answer_probe(error=history) == [Probe] and rig.last(Probe).kind is ProbeKind.PING
    rig.answer_probe(error=ping)
    assert rig.phase is Phase.LIVE


def test_a_cheap_call_that_runs_out_of_time_is_no_answer():
    rig = suspect()
    rig.answer_probe(error=TOO_LATE)
    rig.wait(TIMEOUT - 0.01)
    rig.answer_probe(error=TOO_LATE)
    assert rig.time_to(Cancel) == approx(0.01)


@pytest.mark.parametrize("blocked", [False, True])
def test_failing_to_connect_is_no_answer(blocked):
    rig = suspect()
    rig.reader_blocked = blocked
    began = rig.now
    rig.answer_probe(error=NO_CONNECTION)
    while rig.phase is Phase.SUSPECT:
        rig.answer_probe(error=NO_CONNECTION)
        assert rig.time_to(Probe, Cancel) == 1
    assert rig.now - began == TIMEOUT and rig.last(Cancel).silent


def test_a_reader_that_waits_for_room_is_not_silent():
    rig = suspect()
    rig.block_reader()
    rig.answer_probe(6)
    assert rig.phase is Phase.LIVE


@pytest.mark.parametrize(("ping", "outage"), [(AMBIGUOUS, True), (DOWN, True), (DENIED, False), (None, False)])
def test_a_cheap_call_that_fails_too_shows_an_outage_and_leaves_the_stream_open(ping, outage):
    rig = suspect()
    rig.answer_probe(error=AMBIGUOUS)
    assert rig.answer_probe(error=ping) == [] and bool(rig.machine.probes.outage_at) is outage
    assert rig.tell(Trigger.PROBE_NOW) == ([] if outage else [Probe])
    if outage:
        rig.wait(1)
        assert rig.tell(Trigger.PROBE_NOW) == [Probe]
    rig.answer_probe()
    assert not rig.machine.probes.outage_at


def test_no_ack_waits_behind_a_probe():
    assert suspect().mark(5) == [Acknowledge]


def time_to_drop(rig):
    """Let the stream withhold a message, and then reconnect."""
    began = rig.now
    while Cancel not in rig.tick():
        rig.answer_probe(99)
    waited = rig.now - began
    rig.time_to(Open)
    rig.ready()
    return waited


def test_patience_doubles_up_to_15_minutes_while_new_streams_bring_no_message():
    rig = live()
    assert [time_to_drop(rig) for _ in range(8)] == approx([25, 50, 100, 200, 400, 800, 900, 900])


def test_a_new_message_resets_the_patience_but_a_replay_does_not():
    rig = live()
    assert [time_to_drop(rig.deliver(sequence)) for sequence in (5, 5, 5)] == [25, 50, 100]
    rig.deliver(6).mark(6)
    rig.answer_ack()
    assert time_to_drop(rig) == approx(25)


def test_a_probe_that_finds_nothing_waiting_resets_the_patience():
    rig = live()
    time_to_drop(rig)
    assert rig.time_to(Probe) == 2 * PROBE_INTERVAL
    rig.answer_probe()
    assert rig.time_to(Probe) == PROBE_INTERVAL


@pytest.mark.parametrize("make", [suspect, rejected])
def test_the_silence_of_a_suspended_process_is_not_held_against_the_stream(make):
    rig = make()
    rig.now += 300
    assert Cancel not in rig.tell(Trigger.TICK)


# A position


def backfilled(*sequences, **options):
    rig = Rig(position=4, **options).ready()
    for sequence in sequences:
        rig.ledger.hand_out(sequence, f"id {sequence}", 0.0)
    rig.tell(Backfilled(1, sequences[-1]))
    rig.answer_probe(sequences[-1])
    return rig


def test_a_backfill_is_not_silence():
    rig = Rig(position=4).ready()
    for _ in range(3):
        rig.time_to(Probe)
        rig.answer_probe(99)
        assert rig.phase is Phase.LIVE


def test_a_stream_that_stalls_while_it_repeats_the_backfill_is_probed_from_there():
    rig = backfilled(5, 6, 7)
    rig.frame(5)
    rig.time_to(Probe)
    assert rig.last(Probe)[1:3] == (ProbeKind.NEXT, 5)


def test_a_flush_does_not_wait_for_a_backfill_that_no_stream_has_repeated():
    rig = backfilled(5)
    assert rig.mark(5) == [] and rig.is_stored(5)


def test_a_flush_waits_for_the_next_stream_unless_its_backfill_waits_for_room():
    rig = backfilled(5)
    rig.frame(5)
    rig.end_stream()
    assert rig.ledger.mark_late(1, 5, "id 5") and not rig.is_stored(5)
    rig.time_to(Open)
    assert not rig.ready().is_stored(5)
    rig.block_reader()
    assert rig.is_stored(5)


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_lost_position_is_terminal_unless_it_was_borrowed(borrowed):
    rig = backfilled(5, borrowed=borrowed)
    rig.mark(5)
    rig.end_stream()
    rig.time_to(Open)
    assert rig.last(Open)[1:3] == (5, "id 5")
    assert (Fail in rig.tell(PositionLost(rig.last(Open).stream, errors.ConfigError("gone")))) is not borrowed
    if borrowed:
        rig.time_to(Open)
        assert rig.last(Open)[1:3] == (0, "")


# Fork


def fork(rig):
    return [rig.tell(trigger) for trigger in (Trigger.FORK_BEGINS, Trigger.FORK_PAUSES, Trigger.FORK_ENDS)]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_fork_replaces_the_stream_at_once_and_keeps_the_generation(stopped):
    rig = live().deliver(5)
    rig.tell(Trigger.STOP if stopped else Trigger.TICK)
    assert fork(rig) == [[], [Cancel], [Open]] and rig.last(Open).reuse_token
    assert rig.ready().mark(5) == [] and rig.ledger.current_generation == 1
    rig.frame(5)
    rig.time_to(Acknowledge)
    assert rig.last(Acknowledge)[:3] == (3, 5, "stream 3")


@pytest.mark.parametrize("answered", [False, True])
def test_a_fork_waits_for_one_more_ack(answered):
    rig = acknowledging()
    if answered:
        rig.answer_ack()
    assert rig.tell(Trigger.FORK_BEGINS) == [Acknowledge] and not rig.is_ready_for_fork()
    assert rig.last(Acknowledge).sequence == 5 and rig.last(Acknowledge).reuse_token
    assert rig.answer_ack() == [] and rig.is_ready_for_fork()


def test_a_fork_waits_for_an_opening_stream_and_lets_none_open():
    rig = Rig()
    rig.tell(Trigger.FORK_BEGINS)
    assert not rig.is_ready_for_fork()
    rig.end_stream()
    rig.wait(5)
    assert rig.is_ready_for_fork() and len(rig.all(Open)) == 1
    assert rig.tell(Trigger.FORK_ENDS) == [Open]


def test_a_fork_after_a_rejected_ack_assumes_a_takeover():
    rig = rejected()
    assert fork(rig) == [[], [Cancel, Fail], []]
    assert isinstance(rig.last(Fail).error, errors.SubscriptionReplacedError)


def test_a_stream_that_never_reaches_the_seam_ends_the_generation():
    rig = live().deliver(5, 6)
    fork(rig)
    rig.ready().frame(5)
    assert rig.time_to(Cancel) == PROBE_INTERVAL and rig.ledger.current_generation is None


def test_an_old_stream_s_answer_does_not_outweigh_a_newer_stream_s_first_frame():
    rig = acknowledging()
    rig.end_stream()
    rig.time_to(Open)
    fork(rig.ready().deliver(3))
    rig.answer_ack()
    assert not rig.is_stored(3)
