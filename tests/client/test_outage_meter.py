"""How much longer an ask waits after an outage, on a clock of the test's."""

import pytest

from laichat_client import NotFoundError, UnavailableError
from laichat_client._calls import outage_meter
from laichat_client._transport.scope import FOREVER, Scope


class Polls:
    """Plays the transport and the clock of a meter."""

    timeout = 10

    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr(outage_meter, "monotonic", lambda: self.now)
        self.meter = outage_meter.OutageMeter(self)

    def poll(self, at, answered_at, first_error=None):
        """Return the extra time after this poll."""
        self.now = at
        self._answered_at = answered_at
        self._first_error = first_error
        assert self.meter.call("History", "request", Scope(FOREVER)) == "page"
        return self.meter.extra_time

    def require_open(self):
        pass

    def call_once(self, *_):
        if self._first_error:
            raise self._first_error
        return self.call()

    def call(self, *_):
        self.now = self._answered_at
        return "page"


@pytest.fixture
def polls(monkeypatch):
    return Polls(monkeypatch)


def test_a_slow_poll_is_no_outage(polls):
    assert polls.poll(at=1, answered_at=9) == 0


def test_a_refusal_is_raised_and_not_tried_again(polls):
    pytest.raises(NotFoundError, polls.poll, 1, 2, NotFoundError())


def test_each_outage_counts_in_full_and_the_time_to_recover_counts_once(polls):
    assert polls.poll(10, 310, UnavailableError()) == 300 + 11
    assert polls.poll(320, 380, UnavailableError()) == 360 + 11


def test_a_short_outage_adds_little(polls):
    polls.poll(100, 100)
    assert polls.poll(101, 101.5, UnavailableError()) == 0.5 + 3 + 1
