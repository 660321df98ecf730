"""The ledger, with plain values."""

import sys
from itertools import takewhile

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from laichat_client._subscription.rules.ledger import Ledger
from laichat_client._subscription.rules.remembered_marks import NOT_MARKED

steps = st.lists(
    st.tuples(st.sampled_from(["deliver"] * 5 + ["mark"] * 5 + ["confirm", "reconnect"]), st.integers(0, 40)),
    min_size=20,
    max_size=100,
)


def receive(ledger, *sequences, era="old"):
    """Pass frames on as the reader and the inbox do, and return those that are handed out."""
    handed_out = []
    for sequence in sequences:
        message_id = f"{era} {sequence}"
        if not ledger.reached_seam:
            assert ledger.catch_up(sequence, message_id, f"stream {ledger.generation}")
            if sequence <= ledger.seam:
                continue
        if not ledger.skip_if_marked(sequence, message_id):
            ledger.hand_out(sequence, message_id, 0.0)
            handed_out.append(sequence)
    return handed_out


def reconnect(ledger):
    ledger.end()
    ledger.begin()
    return ledger


def delivered(*sequences, marked=(), **options):
    ledger = reconnect(Ledger(**options))
    receive(ledger, *sequences)
    for sequence in marked:
        ledger.mark(sequence)
    return ledger


@pytest.mark.parametrize("remember", [False, True])
@seed(104)
@settings(max_examples=100, deadline=None, database=None)
@given(steps=steps)
def test_the_ledger_agrees_with_a_list_of_everything(remember, steps):
    ledger = delivered(remember=remember)
    log = [0]
    cursor = 0
    order = []
    marked = set()
    in_hand = []
    for step, number in steps:
        if step == "deliver":
            if log[-1] == max([cursor, *order]):
                log.append(log[-1] + 1 + number)
            order.append(log[log.index(max([cursor, *order])) + 1])
            handed_out = receive(ledger, order[-1])
            assert handed_out == ([] if order[-1] in marked else order[-1:])
            in_hand += [(ledger.generation, sequence) for sequence in handed_out]
        elif step == "mark" and in_hand:
            generation, sequence = in_hand[-1 - number % len(in_hand)]
            if generation == ledger.current_generation:
                ledger.mark(sequence)
                marked.add(sequence)
            elif remember:
                assert ledger.mark_late(generation, sequence, f"old {sequence}")
                marked.add(sequence)
        elif step == "confirm" and ledger.due:
            cursor = ledger.due
            ledger.confirm(cursor)
        elif step == "reconnect":
            if not remember and ledger.due:  # Otherwise the ledger would begin to remember.
                cursor = ledger.due
                ledger.confirm(cursor)
            reconnect(ledger)
            order = []
            marked = marked if remember else set()
        ackable = max(takewhile(marked.__contains__, order), default=0)
        assert (ledger.ackable, ledger.due) == (ackable, ackable if ackable > cursor else 0)
        assert list(ledger.unmarked) == [sequence for sequence in order if sequence not in marked]


def test_an_ack_follows_the_order_of_delivery():
    ledger = delivered(100, 104, 111)
    assert [ledger.mark(sequence) or ledger.due for sequence in (104, 100, 111)] == [0, 104, 111]


def test_the_number_lines_at_the_head_of_the_ledger_are_true():
    def read(names):
        return [getattr(ledger, name) for name in names.split()]

    ledger = delivered(30, 40, 50, 60, 70, 80, 90, marked=[30, 40, 50, 60, 80])
    assert read("stream_first server_cursor stored last_handed_out") == [30, 0, 29, 90]
    ledger.confirm(40)
    assert read("server_cursor stored repeatable ackable due marked_up_to") == [40, 40, 40, 60, 60, 60]
    ledger.end()
    assert read("server_cursor stored unconfirmed_ack marked_up_to") == [40, 40, 60, 60]
    assert list(ledger.awaiting_replay) == [70, 90]

    ledger = delivered(position=30)
    for sequence in (40, 50, 60, 70, 80):
        ledger.hand_out(sequence, f"old {sequence}", 0.0)
    for sequence in (40, 50, 60, 70):
        ledger.mark(sequence)
    ledger.end_backfill(90)
    assert receive(ledger, 20, 30, 40, 50) == []
    assert read("stream_first position ceiling due ackable marked_up_to") == [20, 30, 50, 50, 70, 70]
    assert read("last_handed_out seam") == [80, 90]


def test_no_ack_passes_a_delivery_that_came_out_of_order():
    ledger = delivered(100, 104, 102, 111, marked=[100, 104, 111])
    assert ledger.due < 102
    ledger.mark(102)
    assert ledger.due == 111


def test_a_cursor_that_the_server_moved_back_is_advanced_again():
    ledger = delivered(5, marked=[5])
    ledger.confirm(5)
    receive(reconnect(ledger), 3)
    ledger.mark(3)
    assert (ledger.due, ledger.stored, ledger.repeatable) == (3, 2, 0)


@pytest.mark.parametrize(("first_again", "unconfirmed", "stored"), [(5, 5, 4), (6, 0, 5)])
def test_a_stream_that_resumes_past_an_unanswered_ack_confirms_it(first_again, unconfirmed, stored):
    ledger = reconnect(delivered(5, marked=[5]))
    receive(ledger, first_again)
    assert (ledger.unconfirmed_ack, ledger.stored) == (unconfirmed, stored)


def test_by_default_a_late_mark_does_not_count():
    ledger = reconnect(delivered(5))
    assert not ledger.mark_late(1, 5, "old 5")
    assert receive(ledger, 5) == [5] and ledger.due == 0


# Remembering marks


def test_the_replay_of_a_marked_message_is_acknowledged_and_not_handed_out():
    ledger = reconnect(delivered(5, 6, 7, 8, marked=[5, 8], remember=True))
    assert ledger.mark_late(1, 6, "old 6")
    assert (ledger.due, ledger.marked_up_to) == (0, 6)
    assert receive(ledger, 5) == [] and (ledger.due, ledger.subscription_id) == (5, "stream 2")
    assert receive(ledger, 6, 7, 8) == [7] and ledger.due == 6
    ledger.mark(7)
    assert ledger.due == 8


def test_a_late_mark_counts_for_a_replay_that_is_in_hand():
    ledger = reconnect(delivered(5, remember=True))
    assert receive(ledger, 5) == [5]
    assert ledger.mark_late(1, 5, "old 5") and ledger.due == 5


def test_a_restored_database_s_new_messages_are_not_taken_for_marked_ones():
    ledger = reconnect(delivered(5, 6, 7, marked=[5, 6, 7], remember=True))
    assert receive(ledger, 5) + receive(ledger, 6, era="new") == [6]
    ledger.mark(6)
    assert ledger.marked_up_to == 6


def test_a_late_mark_does_not_count_for_the_message_that_took_its_sequence():
    ledger = reconnect(delivered(5, remember=True))
    receive(ledger, 5, era="new")
    assert not ledger.mark_late(1, 5, "old 5") and ledger.due == 0


def test_marks_are_forgotten_once_the_cursor_has_passed_them():
    ledger = delivered(5, 6, marked=[5, 6], remember=True)
    ledger.confirm(5)
    assert ledger.remembered_marks.get(5) == NOT_MARKED != ledger.remembered_marks.get(6)


def test_a_million_marks_are_kept_compactly_and_later_ones_do_not_count():
    ledger = delivered(1, remember=True)
    million = 1_000_000
    for sequence in range(2, million + 2):
        ledger.hand_out(sequence, "old 2", 0.0)
        ledger.mark(sequence)
    reconnect(ledger)
    assert sys.getsizeof(ledger.remembered_marks._pairs) < 18 * million
    assert not ledger.mark_late(1, million + 1, "old 2")
    assert ledger.mark_late(1, 1, "old 1") and ledger.marked_up_to == million
    assert [ledger.skip_if_marked(sequence, "old 2") for sequence in (million, million + 1)] == [True, False]


def test_a_message_that_is_marked_late_twice_turns_remembering_on():
    ledger = reconnect(delivered(5))
    assert not ledger.mark_late(1, 5, "old 5")
    assert not ledger.mark_late(1, 5, "old 5")  # The same delivery again proves nothing.
    assert receive(ledger, 5) == [5]
    assert reconnect(ledger).mark_late(2, 5, "old 5")
    assert receive(ledger, 5) == [] and ledger.due == 5


def test_a_mark_whose_ack_is_lost_twice_turns_remembering_on():
    ledger = delivered()
    runs = 0
    while receive(ledger, 5) and runs < 10:
        ledger.mark(5)
        reconnect(ledger)
        runs += 1
    assert runs == 3 and ledger.due == 5


def test_late_marks_of_different_messages_leave_the_default_alone():
    ledger = delivered()
    for sequence in (5, 6, 7):
        receive(ledger, sequence)
        assert not reconnect(ledger).mark_late(ledger.generation - 1, sequence, f"old {sequence}")


def test_a_borrowed_position_remembers_its_marks_until_the_cursor_takes_over():
    ledger = delivered(5, 6, 7, marked=[5, 6], position=0, borrowed=True)
    ledger.forget_past_messages()
    ledger.restart_backfill()
    assert receive(reconnect(ledger), 5, 6, 7) == [7]
    ledger.mark(7)
    ledger.give_back_position(7)
    ledger.confirm(7)
    assert ledger.position is None and ledger.remembered_marks.highest == 0


# Two sources in one generation


def test_after_a_fork_nothing_is_acknowledged_until_the_last_message_has_come_again():
    ledger = delivered(5, 6, marked=[5, 6])
    ledger.start_stream(6, "old 6")
    assert receive(ledger, 5) == [] and ledger.due == 0
    assert receive(ledger, 6, 7) == [7] and ledger.due == 6


@pytest.mark.parametrize("sequence", [6, 7])
def test_a_restore_during_a_fork_shows_at_the_seam(sequence):
    ledger = delivered(5, 6, marked=[5, 6])
    ledger.start_stream(6, "old 6")
    receive(ledger, 5)
    assert not ledger.catch_up(sequence, f"new {sequence}", "stream 1") and ledger.due == 0


def test_a_backfill_is_acknowledged_only_as_far_as_the_stream_has_repeated_it():
    ledger = delivered(position=4)
    for sequence in (5, 6):
        ledger.hand_out(sequence, f"old {sequence}", 0.0)
        ledger.mark(sequence)
    ledger.start_stream(6)
    assert [ledger.due] + [receive(ledger, sequence) or ledger.due for sequence in (3, 5, 6)] == [0, 3, 5, 6]


def test_the_next_backfill_starts_before_the_first_unmarked_message_and_checks_the_last():
    ledger = delivered(5, 6, 7, marked=[5, 7], position=4)
    ledger.end()
    assert (ledger.position, ledger.position_id) == (5, "old 7")
