"""The feed, the machine and the ledger, through every order of a few events. `make soak` goes deeper.

``support/model.py`` checks three invariants in every state, and some smaller ones:

1. No ACK passes unprocessed work, or carries another stream's id.
2. No stream is opened after a takeover that the machine could have known of.
3. Once the faults end, all that is marked gets stored.

Each further message or event multiplies the states, so scenarios take a few at a time.
"""

import time

import pytest

from laichat_client._subscription.rules.feed import Feed
from laichat_client._subscription.rules.ledger import Ledger
from laichat_client._subscription.rules.machine import Machine

from ..support.model import DOWN, GAP, Scenario, Violation, explore

# The new topic's server cursor starts after its first message, which only History has.
MODES = {"default": {}, "remember": {}, "after": {}, "new topic": {"cursor": GAP}}
QUICK = {
    "a fault": {"faults": 1},
    "two faults, one message": {"backlog": 1, "faults": 2},
    "flush and a fault": {"backlog": 1, "faults": 1, "events": ("flush",)},
    "takeover and a fault": {"backlog": 1, "faults": 1, "events": ("takeover",)},
    "takeover and stop": {"backlog": 1, "posts": 1, "events": ("takeover", "stop")},
    "takeover, fork and stop": {"backlog": 1, "events": ("takeover", "fork", "stop")},
    "fork with a full inbox": {"room": 1, "events": ("fork",)},
    "restore": {"backlog": 1, "events": ("restore",)},
}
DEEP = {
    "restore, two messages": {"events": ("restore",)},
    "two faults": {"faults": 2},
    "three messages, a fault and a full inbox": {"backlog": 3, "room": 1, "faults": 1},
    "takeover and a fault, two messages": {"faults": 1, "events": ("takeover",)},
    "takeover, fork, stop and a fault": {"backlog": 1, "faults": 1, "events": ("takeover", "fork", "stop")},
    "takeover, fork, stop and restore": {"backlog": 1, "events": ("takeover", "fork", "stop", "restore")},
    "restore and a fault": {"backlog": 1, "faults": 1, "events": ("restore",)},
    "fork and restore": {"events": ("fork", "restore")},
    "fork and restore, with late probes": {"backlog": 1, "thorough": True, "events": ("fork", "restore")},
    "flush and restore": {"backlog": 1, "room": 1, "events": ("flush", "restore")},
}


def pytest_generate_tests(metafunc):
    if "options" in metafunc.fixturenames:
        chosen = QUICK | DEEP if metafunc.config.getoption("--soak") else QUICK
        metafunc.parametrize("options", chosen.values(), ids=list(chosen))


@pytest.fixture(scope="module")
def counts():
    found = []
    began = time.process_time()
    yield found
    print(f"\n{sum(found):,} states in {len(found)} scenarios, {time.process_time() - began:.0f} s of CPU")


@pytest.fixture
def count_states(request, counts):
    def count(scenario):
        counts.append(explore(scenario))
        print(f"\n{request.node.name}: {counts[-1]:,} states", end=" ")

    return count


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", MODES)
def test_every_order(count_states, options, mode):
    count_states(Scenario(mode, **MODES[mode], **options))


def test_a_position_ahead_of_the_cursor_or_behind_it(count_states):
    count_states(Scenario("after", position=GAP, faults=1))
    count_states(Scenario("after", backlog=3, position=GAP, cursor=2 * GAP, events=("restore",)))


class AcknowledgesTheNewestMark(Ledger):
    def mark(self, sequence):
        self.unmarked = {later: entry for later, entry in self.unmarked.items() if later > sequence}


class ReconnectsAfterARejectedAck(Machine):
    def _on_ack_failed(self, ack, error):
        super()._on_ack_failed(ack, error)
        if self.acks.rejected:
            self._lose_stream(DOWN)


class WaitsForEverForAFailedAck(Machine):
    def _on_ack_failed(self, ack, error):
        super()._on_ack_failed(ack, error)
        self.acks.in_flight = ack


class KeepsAnEndedStreamsFrames(Feed):
    def _drop_frames(self):
        self.accepting = False


@pytest.mark.parametrize(
    ("bug", "rule"),
    [
        ({"ledger": AcknowledgesTheNewestMark}, "an ACK passed unprocessed work"),
        ({"machine": ReconnectsAfterARejectedAck}, "a stream was opened after a takeover"),
        ({"machine": WaitsForEverForAFailedAck}, "the marks are never stored"),
        ({"feed": KeepsAnEndedStreamsFrames}, "the marks are never stored"),
    ],
    ids=["early ACK", "eviction", "stuck ACK", "stale frames"],
)
def test_a_planted_bug_is_caught(bug, rule):
    # Without the bug this scenario passes: `make soak` explores it.
    with pytest.raises(Violation) as caught:
        explore(Scenario("default", **DEEP["takeover and a fault, two messages"], **bug))
    assert caught.value.rule == rule
    print(f"\n{rule}, after {len(caught.value.steps)} steps: {', '.join(caught.value.steps)}")
