"""A subscription ends once, by a stop or by a failure, and the one never passes for the other."""

import gc
import itertools
import sys
import threading
import weakref

import pytest

from laichat_client import Agent, ClosedError, SubscriptionReplacedError
from laichat_client._subscription.threads import reader_turns

from ..support.waiting import in_thread, take, until

# For each way to read: how many messages must wait so that it returns, and a function that prepares one step.
WAYS = {
    "get(0)": (0, lambda sub: lambda: sub.get(0)),
    "batches": (1, lambda sub: sub.batches(1).__next__),
    "drain": (1, lambda sub: sub.drain().__next__),
}


def take_over(rival, sub):
    with rival.subscribe("ops"):
        until(lambda: sub.stats().last_error)


def call_with_takeover(step, moment, rival, sub):
    """Take over before one line of a step, of those where another thread could. Return whether it has that many."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if "._subscription." not in frame.f_globals["__name__"]:
            return None
        if event == "line" and not sub._driver.lock._is_owned():
            lines += 1
            if lines == moment:
                take_over(rival, sub)
        return trace

    sys.settrace(trace)
    try:
        step()
    except SubscriptionReplacedError:
        pass
    finally:
        sys.settrace(None)
    return lines >= moment


@pytest.mark.parametrize("way", WAYS)
def test_a_takeover_at_any_line_is_raised_and_never_ends_the_loop_quietly(service, client, way):
    waiting, prepare = WAYS[way]
    service.backlog(waiting)
    rival = service.client()
    for moment in itertools.count(1):
        with client.subscribe("ops") as sub:
            until(lambda sub=sub: sub.stats().queued == waiting)
            step = prepare(sub)
            if not call_with_takeover(step, moment, rival, sub):
                break
            pytest.raises(SubscriptionReplacedError, sub.get, 0)
    assert moment > 5


def test_a_takeover_while_an_agent_joins_is_raised(service, client):
    service.fail("SyncMyTopicMemberships", "UNAVAILABLE", count=10_000)
    agent = Agent(client, ["ops"], join=True)
    agent.on_message()(lambda d: None)
    running = in_thread(agent.run)
    until(lambda: service.calls("SyncMyTopicMemberships"))
    service.client().subscribe("ops")
    assert isinstance(running.exception(15), SubscriptionReplacedError)


def test_a_takeover_that_the_dispatcher_has_yet_to_see_is_no_request_to_stop(service, client):
    """Otherwise a first cancellation of ``serve`` would count as the second, and abandon the handlers."""
    busy = threading.Event()
    may_go_on = threading.Event()
    agent = Agent(client, ["ops"], order_by=lambda d: busy.set() or may_go_on.wait(15))
    agent.on_message()(lambda d: None)
    with pytest.raises(SubscriptionReplacedError), agent:
        service.say()
        assert busy.wait(15)
        service.client().subscribe("ops")
        until(agent._runner.is_stopping)
        was_told_to_stop = agent._runner.was_told_to_stop()
        may_go_on.set()
    assert not was_told_to_stop


def test_a_stop_does_not_hide_an_earlier_takeover(service, client):
    sub = client.subscribe("ops")
    take_over(service.client(), sub)
    sub.stop()
    pytest.raises(SubscriptionReplacedError, list, sub)
    sub.close()
    pytest.raises(SubscriptionReplacedError, sub.get)


def test_a_takeover_after_a_stop_is_raised_only_by_a_flush_that_it_has_spoiled(service, client):
    service.backlog(1)
    sub = client.subscribe("ops")
    (delivery,) = take(sub, 1)
    sub.stop()
    service.fail("Acknowledge", "UNAVAILABLE", count=10_000)
    sub.mark_processed(delivery)
    until(lambda: sub.stats().last_error)
    service.client().subscribe("ops")
    until(lambda: not sub.stats().connected)
    assert list(sub) == []
    pytest.raises(ClosedError, sub.get)
    pytest.raises(SubscriptionReplacedError, sub.flush)


def test_a_subscription_that_is_closed_while_it_holds_the_turn_is_freed(service, client):
    service.backlog(3)
    with client.subscribe("ops") as sub:
        feed = weakref.ref(sub._driver.feeds[0])
        until(lambda: reader_turns.of_this_process().holder is feed())
    del sub
    gc.collect()
    assert feed() is None
