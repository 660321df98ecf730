from itertools import takewhile

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from laichat_client.ledger import Ledger

steps = st.lists(
    st.tuples(st.sampled_from(["deliver"] * 4 + ["mark"] * 5 + ["confirm", "end", "begin"]), st.integers(0, 40)),
    min_size=20,
    max_size=120,
)


def delivered(*sequences):
    ledger = Ledger()
    ledger.begin()
    for sequence in sequences:
        ledger.deliver(sequence)
    return ledger


@seed(104)
@settings(max_examples=200, deadline=None, database=None)
@given(steps)
def test_the_ledger_agrees_with_a_list_of_everything(steps):
    ledger, generation, live, cursor = delivered(), 1, True, 0
    order, marked, ever_delivered = [], set(), []
    for step, number in steps:
        if step == "deliver" and live:
            order.append(max([cursor, *order]) + 1 + number)
            ever_delivered.append((generation, order[-1]))
            ledger.deliver(order[-1])
        elif step == "mark" and ever_delivered:
            its_generation, sequence = ever_delivered[-1 - number % len(ever_delivered)]
            counts = live and its_generation == generation
            assert ledger.mark(its_generation, sequence) is counts
            marked |= {sequence} if counts else set()
        elif step == "confirm" and ledger.due:
            cursor = ledger.due
            ledger.confirm(generation, cursor)
        elif step in ("end", "begin"):
            getattr(ledger, step)()
            order, marked, live, generation = [], set(), step == "begin", generation + (step == "begin")
        ackable = max(takewhile(marked.__contains__, order), default=0)
        unmarked = [sequence for sequence in order if sequence not in marked]
        assert (ledger.ackable, ledger.due) == (ackable, ackable if ackable > cursor else 0)
        assert (ledger.unmarked, ledger.blocking) == (len(unmarked), min(unmarked, default=None))


def test_100_104_111():
    ledger = delivered(100, 104, 111)
    assert [ledger.mark(1, sequence) and ledger.due for sequence in (104, 100, 111)] == [0, 104, 111]


def test_no_ack_passes_a_delivery_that_came_out_of_order():
    ledger = delivered(100, 104, 102, 111)
    for sequence in (100, 104, 111):
        ledger.mark(1, sequence)
    assert ledger.due < 102
    ledger.mark(1, 102)
    assert ledger.due == 111


def test_a_cursor_that_the_server_moved_back_is_advanced_again():
    ledger = delivered(5)
    ledger.confirm(1, 5)
    ledger.begin()
    ledger.deliver(3)
    ledger.mark(2, 3)
    assert ledger.due == 3


def test_a_stream_that_resumes_past_an_unanswered_ack_confirms_it():
    for first_again, voided, stored in [(5, 5, 0), (6, 0, 5)]:
        ledger = delivered(5)
        ledger.mark(1, 5)
        ledger.begin()
        ledger.deliver(first_again)
        assert (ledger.voided, ledger.stored) == (voided, stored)
